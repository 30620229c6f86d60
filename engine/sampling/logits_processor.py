"""Penalties, biases and masks: the work between a step's logits and its sampling.

Each row is processed from the slot's tokens up to its own position, drafts included, so the result is the same with
drafts on and off, and a replay has no state to rebuild but the grammar's. Only a grammar waits for the device.
"""

import torch
from torch import Tensor

from twostroke.cluster.sampling import SamplingParams
from twostroke.engine.sampling.grammar import Grammar

LARGEST = 1e30  # penalised logits stay within this, so that an extreme penalty can't make a NaN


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
        self.grammar: Grammar | None = None
        self._prompt_length = prompt_length
        bias = dict(params.logit_bias)
        self._biased = torch.tensor(list(bias), dtype=torch.int64).to(device, non_blocking=True)
        self._bias = torch.tensor(list(bias.values()), dtype=torch.float32).to(device, non_blocking=True)
        self._stops = torch.tensor(sorted(set(params.stop_token_ids)), dtype=torch.int64).to(device, non_blocking=True)

    def process(self, values: Tensor, positions: Tensor, tokens: Tensor) -> int:
        """Gives the number of rows that could be processed: a grammar ends at the first draft that it forbids.

        values:    [rows, vocabulary]  changed in place
        positions: [rows, 1]           of each row's input token
        tokens:    [n]                 the slot's, at least up to the last row's input
        """
        params = self.params
        if params.logit_bias:
            values[:, self._biased] += self._bias
        if params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty:
            self._penalise(values, positions, tokens)
        if self.grammar:
            return self._follow_grammar(self.grammar, values, int(positions[0]), tokens)
        if params.min_tokens:
            early = positions + 1 < self._prompt_length + params.min_tokens
            values[:, self._stops] = values[:, self._stops].masked_fill(early, -torch.inf)
        return len(values)

    def _penalise(self, values: Tensor, positions: Tensor, tokens: Tensor) -> None:
        params = self.params
        ids = tokens.long().expand(len(values), -1)
        places = torch.arange(len(tokens), device=tokens.device)
        earlier = places <= positions

        def occurrences(counted: Tensor) -> Tensor:
            return torch.zeros_like(values).scatter_add_(1, ids, counted.to(values.dtype)).gather(1, ids)

        # Only the logits of the tokens that occur are touched; a token that occurs twice is written twice, alike.
        picked = values.gather(1, ids)
        if params.repetition_penalty != 1:
            penalised = torch.where(picked > 0, picked / params.repetition_penalty, picked * params.repetition_penalty)
            picked = torch.where(occurrences(earlier) > 0, penalised.clamp(-LARGEST, LARGEST), picked)
        if params.frequency_penalty or params.presence_penalty:
            counts = occurrences(earlier & (places >= self._prompt_length))
            picked = picked - counts * params.frequency_penalty - counts.sign() * params.presence_penalty
        values.scatter_(1, ids, picked)

    def _follow_grammar(self, grammar: Grammar, values: Tensor, position: int, tokens: Tensor) -> int:
        masks = grammar.allowed(tokens[position + 1 : position + len(values)].tolist())
        for row, mask in enumerate(masks):
            if position + row + 1 < self._prompt_length + self.params.min_tokens:
                without_stops = mask.copy()
                without_stops[list(self.params.stop_token_ids)] = False
                if without_stops.any():  # a grammar that is complete ends, whatever `min_tokens` says
                    mask = without_stops
            values[row].masked_fill_(torch.from_numpy(~mask).to(values.device), -torch.inf)
        return len(masks)
