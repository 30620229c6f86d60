"""Lays answers end to end for training, and picks the tokens worth scoring."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# Answers are short, and served contexts are not. So some batches chain several conversations into one context,
# with jumps in position between them.
_CHAINED_SHARE = 0.15
_CHAIN_LENGTH = 4
_LONGEST_JUMP = 1500


@dataclass(frozen=True, slots=True)
class TargetAnswer:
    """A prompt with the target's answer. The last token was never an input, so it has no states."""

    tokens: Tensor  # [n]
    prompt_length: int
    hidden: Tensor  # [n - 1, hidden], after the final norm
    aux_states: Tensor | None  # [n - 1, layers * hidden], auxiliary hidden states: the inputs of some layers
    greedy: bool = True

    @property
    def anchors(self) -> int:
        """How many of its tokens a draft can start from."""
        return len(self.hidden) - self.prompt_length


@dataclass(frozen=True, slots=True)
class Batch:
    """One row for each token that has states."""

    tokens: Tensor  # [rows]
    following: Tensor  # [rows] the token after each
    positions: Tensor  # [rows]
    contexts: Tensor  # [rows] rising from 0; a row sees only rows of its own context
    remaining: Tensor  # [rows] how many later rows its answer has
    hidden: Tensor  # [rows, hidden]
    features: Tensor  # [rows, width] what the head reads: the auxiliary hidden states, or else `hidden`
    anchors: Tensor  # the rows of generated tokens, rising


def collate(answers: Sequence[TargetAnswer], device: torch.device, rng: random.Random | None = None) -> Batch:
    """`rng` allows chained contexts."""
    chain = _CHAIN_LENGTH if rng and rng.random() < _CHAINED_SHARE else 1
    positions: list[Tensor] = []
    contexts, remaining, generated = [], [], []
    for number, answer in enumerate(answers):
        counting = torch.arange(len(answer.hidden))
        start = int(positions[-1][-1]) + rng.randint(1, _LONGEST_JUMP) if rng and number % chain else 0
        positions.append(start + counting)
        contexts.append(torch.full_like(counting, number // chain))
        remaining.append(counting.flip(0))
        generated.append(counting >= answer.prompt_length)

    def joined(parts: list[Tensor]) -> Tensor:
        return torch.cat(parts).to(device)

    hidden = joined([answer.hidden for answer in answers]).float()
    aux_states = [answer.aux_states for answer in answers if answer.aux_states is not None]
    return Batch(
        tokens=joined([answer.tokens[:-1] for answer in answers]).long(),
        following=joined([answer.tokens[1:] for answer in answers]).long(),
        positions=joined(positions),
        contexts=joined(contexts),
        remaining=joined(remaining),
        hidden=hidden,
        features=joined(aux_states).float() if aux_states else hidden,
        anchors=joined(generated).nonzero()[:, 0],
    )


def grouped(answers: Sequence[TargetAnswer], anchors: int) -> Iterator[list[TargetAnswer]]:
    """Consecutive groups of answers that have about `anchors` anchors each."""
    group: list[TargetAnswer] = []
    size = 0
    for answer in answers:
        if group and size + answer.anchors // 2 > anchors:
            yield group
            group, size = [], 0
        group.append(answer)
        size += answer.anchors
    if group:
        yield group


def schedule(answers: Sequence[TargetAnswer], anchors: int, epochs: int, seed: int) -> list[list[TargetAnswer]]:
    """The answers of every training step."""
    rng = random.Random(seed)
    return [group for _ in range(epochs) for group in grouped(rng.sample(answers, len(answers)), anchors)]


def rank_tokens(answers: Sequence[TargetAnswer], vocab_size: int) -> Tensor:
    """Every token id, the most useful to a draft first."""
    # Tokenizers number common tokens first, which is all that we know of those that no answer has.
    score = 4000 / (torch.arange(vocab_size, dtype=torch.float64) + 1000)
    for answer in answers:
        score[answer.tokens[answer.prompt_length :].long().unique()] += 1
    return score.argsort(descending=True, stable=True)


def candidate_tokens(batch: Batch, ranking: Tensor, size: int, seed: int) -> Tensor:
    """The tokens that one step's softmax covers: the batch's own, and a draw that favours common ones.

    The output layer is frozen, so the rest need no gradient, and scoring them all would cost more than the head.
    """
    noise = torch.rand(len(ranking), generator=torch.Generator().manual_seed(seed))
    urgency = torch.empty(len(ranking))
    urgency[ranking] = noise * torch.arange(1, len(ranking) + 1) ** 2.0
    own = batch.following.unique().cpu()
    urgency[own] = -1
    return urgency.topk(min(max(size, len(own)), len(ranking)), largest=False).indices.to(batch.tokens.device)
