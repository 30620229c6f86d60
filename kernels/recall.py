"""A draft's recall: tokens of its context get a bonus, by how far the text before them matches the latest text.

This is prompt lookup as a term of the logits. The plain torch here has static shapes, so a GPU can record it.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

LONGEST_MATCH = 8
WINDOW = 4096  # the latest tokens that are searched
RECALLED = 32  # columns for tokens outside the draft's vocabulary; a multiple of every vector width


@dataclass(frozen=True, slots=True)
class Recall:
    columns: Tensor  # [target's vocabulary] int32, each token's place in the draft's vocabulary, or -1
    output: Tensor  # [target's vocabulary, hidden] the target's output layer, in any floating type


def latest_tokens(tokens: Tensor, slots: Tensor, last: Tensor) -> Tensor:
    """Each slot's window, and what a match may read before it: backwards from position `last`, then -1."""
    places = last[:, None] - torch.arange(min(WINDOW, tokens.shape[1]) + LONGEST_MATCH, device=last.device)
    return torch.where(places >= 0, tokens[slots[:, None], places.clamp(min=0)], -1)


def add_recall(
    hidden: Tensor, bonuses: Tensor, latest_first: Tensor, recall: Recall, logits: Tensor, recalled: Tensor
) -> None:
    """`Kernels.recall`, given `latest_tokens`."""
    window, room = latest_first.shape[1] - LONGEST_MATCH, recalled.shape[1]
    before = latest_first[:, 1:].unfold(1, LONGEST_MATCH, 1)
    lengths = ((before == latest_first[:, None, :LONGEST_MATCH]) & (before >= 0)).cumprod(-1).sum(-1)

    there, tokens = latest_first[:, :window] >= 0, latest_first[:, :window].clamp(min=0).long()
    ranks = torch.where(there, (lengths + 1) * WINDOW - torch.arange(window, device=tokens.device), 0).int()
    best = ranks.new_zeros(len(tokens), len(recall.columns)).scatter_reduce_(1, tokens, ranks, "amax")
    counted = there & (best.gather(1, tokens) == ranks)
    earned, columns = bonuses.gather(1, lengths), recall.columns[tokens].long()
    logits[:, room:].scatter_add_(1, columns.clamp(min=0), torch.where(counted & (columns >= 0), earned, 0))

    top = torch.where(counted & (columns < 0), ranks, 0).topk(min(room, window))
    ids, used = tokens.gather(1, top.indices), top.values > 0
    scores = (recall.output[ids].float() * hidden[:, None].float()).sum(-1) + earned.gather(1, top.indices)
    logits[:, :room].fill_(-torch.inf)[:, :window] = torch.where(used, scores, -torch.inf)
    recalled.zero_()[:, :window] = torch.where(used, ids, 0)
