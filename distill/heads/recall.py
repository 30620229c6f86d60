"""The bonus that a head gives to tokens of its context. `kernels.recall` serves it."""

import torch
from torch import Tensor, nn

from twostroke.distill.batches import Batch
from twostroke.distill.heads.base import DraftVocabulary
from twostroke.distill.heads.layers import linear
from twostroke.kernels.recall import LONGEST_MATCH, WINDOW

# By match length. These were fitted to a head that had been trained without any.
_FIRST_BONUSES = (0.3, 0.5, 1.0, 1.5, 2.2, 2.2, 2.4, 2.4, 4.4)


def matches(batch: Batch, token_ids: Tensor, vocab_size: int) -> Tensor:
    """uint8 [rows, tokens]: 0 for a token that the row's context lacks, or else 1 + its longest match."""
    columns = torch.full((vocab_size,), len(token_ids), device=token_ids.device)
    columns[token_ids] = torch.arange(len(token_ids), device=token_ids.device)
    found = torch.zeros(len(batch.tokens), len(token_ids) + 1, dtype=torch.uint8, device=token_ids.device)
    sizes = batch.contexts.bincount().tolist()
    for tokens, own in zip(batch.tokens.split(sizes), found.split(sizes), strict=True):
        equal = tokens[:, None] == tokens
        scores = torch.ones_like(equal, dtype=torch.uint8)  # [row, place of the token that it might copy]
        unbroken = torch.ones_like(equal)
        for back in range(min(LONGEST_MATCH, len(tokens) - 1)):
            unbroken[:back], unbroken[:, : back + 1] = False, False
            unbroken[back:, back + 1 :] &= equal[: len(tokens) - back, : -back - 1]
            scores += unbroken
        own.scatter_reduce_(1, columns[tokens].expand_as(scores), scores.tril().triu(1 - WINDOW), "amax")
    return found[:, :-1]


class RecallBonus(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.gate = linear(hidden, LONGEST_MATCH + 1, gain=0)
        self.bias = nn.Parameter(torch.tensor(_FIRST_BONUSES))

    def forward(self, states: Tensor, vocabulary: DraftVocabulary, found: Tensor) -> Tensor:
        """The logits, given these rows of `matches`."""
        bonuses = self.gate(states).float() + self.bias
        rows, columns = found.nonzero(as_tuple=True)
        earned = bonuses.flatten().index_select(0, rows * (LONGEST_MATCH + 1) + found[rows, columns] - 1)
        logits = vocabulary.logits(states).index_put((rows, columns), earned, accumulate=True)
        if vocabulary.only_recalled is None:
            return logits
        return logits.masked_fill(vocabulary.only_recalled & (found == 0), -torch.inf)
