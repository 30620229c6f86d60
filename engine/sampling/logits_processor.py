"""Penalties, biases and masks: the work between a step's logits and its sampling.

Each row is processed from the slot's tokens up to its own position, drafts included, so the result is the same with
drafts on and off, and a replay has no state to rebuild.
"""

import torch
from torch import Tensor

from twostroke.cluster.sampling import SamplingParams
from twostroke.kernels.reference.penalties import Penalty


def needs_processor(params: SamplingParams) -> bool:
    return bool(
        params.presence_penalty
        or params.frequency_penalty
        or params.repetition_penalty != 1
        or params.logit_bias
        or params.min_tokens
        or params.grammar is not None
        or params.logprobs is not None
        or params.prompt_logprobs is not None
    )


class LogitsProcessor:
    """Changes one request's rows of logits as its parameters ask."""

    def __init__(self, params: SamplingParams, prompt_length: int, device: torch.device) -> None:
        self.params = params
        self._prompt_length = prompt_length
        bias = dict(params.logit_bias)
        self._biased = torch.tensor(list(bias), dtype=torch.int64).to(device, non_blocking=True)
        self._bias = torch.tensor(list(bias.values()), dtype=torch.float32).to(device, non_blocking=True)
        self._stops = torch.tensor(sorted(set(params.stop_token_ids)), dtype=torch.int64).to(device, non_blocking=True)

    def add_biases(self, values: Tensor) -> None:
        if self.params.logit_bias:
            values[:, self._biased] += self._bias

    def penalty(self, rows: slice, slot: int, reach: int) -> Penalty | None:
        """It comes after the biases, and before the masks."""
        factors = self.params.repetition_penalty, self.params.frequency_penalty, self.params.presence_penalty
        return None if factors == (1, 0, 0) else Penalty(rows, slot, reach, self._prompt_length, *factors)

    def mask(self, values: Tensor, positions: Tensor) -> None:
        """Forbid the stop tokens before `min_tokens`.

        values:    [rows, vocabulary]  changed in place
        positions: [rows, 1]           of each row's input token
        """
        if self.params.min_tokens:
            early = positions + 1 < self._prompt_length + self.params.min_tokens
            values[:, self._stops] = values[:, self._stops].masked_fill(early, -torch.inf)
