"""Repetition, frequency and presence penalties: what the kernels take, and their definition in plain torch."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

LARGEST = 1e30  # penalised logits stay within this, so that an extreme penalty can't make a NaN


class Penalty(NamedTuple):
    """One request's. Each of its rows counts the slot's tokens up to the row's own position."""

    rows: slice  # of the step's logits
    slot: int
    reach: int  # no row counts more tokens than this
    prompt_length: int  # only the repetition penalty counts the prompt
    repetition: float
    frequency: float
    presence: float


@runtime_checkable
class FusesPenalties(Protocol):
    """A kernel set on which a launch costs more than the arithmetic."""

    def penalise(self, logits: Tensor, positions: Tensor, tokens: Tensor, penalties: Sequence[Penalty]) -> None: ...


def penalise(logits: Tensor, positions: Tensor, tokens: Tensor, penalties: Sequence[Penalty]) -> None:
    """logits:    [rows, vocabulary] float32, changed in place
    positions: [rows]             of each row's input token
    tokens:    [slots, width]
    """
    for penalty in penalties:
        _penalise(logits[penalty.rows], positions[penalty.rows, None], tokens[penalty.slot, : penalty.reach], penalty)


def _penalise(values: Tensor, positions: Tensor, tokens: Tensor, penalty: Penalty) -> None:
    ids = tokens.long().expand(len(values), -1)
    places = torch.arange(len(tokens), device=tokens.device)
    earlier = places <= positions

    def occurrences(counted: Tensor) -> Tensor:
        return torch.zeros_like(values).scatter_add_(1, ids, counted.to(values.dtype)).gather(1, ids)

    # Only the logits of the tokens that occur are touched; a token that occurs twice is written twice, alike.
    picked = values.gather(1, ids)
    if penalty.repetition != 1:
        penalised = torch.where(picked > 0, picked / penalty.repetition, picked * penalty.repetition)
        picked = torch.where(occurrences(earlier) > 0, penalised.clamp(-LARGEST, LARGEST), picked)
    if penalty.frequency or penalty.presence:
        counts = occurrences(earlier & (places >= penalty.prompt_length))
        picked = picked - counts * penalty.frequency - counts.sign() * penalty.presence
    values.scatter_(1, ids, picked)
