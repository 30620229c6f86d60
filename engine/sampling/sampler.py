"""The sampler's host side: hooks that run logits processors and gather logprobs around `Kernels.sample`.

A step whose requests need neither has no hooks, and is one recording from its first kernel to its last.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from twostroke.cluster.sampling import TokenLogprobs
from twostroke.engine.runner.plan import Logits, Plan, PlanEntry
from twostroke.engine.sampling.logits_processor import LogitsProcessor


class Logprobs:
    """Logprobs of some rows, on their way to the host: read them only once the step has been read."""

    def __init__(self, values: Tensor, alternatives: int) -> None:
        self._all: Tensor | None = torch.log_softmax(values, dim=1)
        self._alternatives = min(alternatives, values.shape[1])
        self._parts: list[Tensor] = []

    def pick(self, tokens: Tensor) -> None:
        assert self._all is not None
        own = self._all.gather(1, tokens.long().clamp(min=0).unsqueeze(1)).squeeze(1)
        top, ids = self._all.topk(self._alternatives, dim=1)
        self._parts = [part.to("cpu", non_blocking=True) for part in (own, ids, top)]
        self._all = None

    def read(self) -> list[TokenLogprobs]:
        rows = zip(*(part.tolist() for part in self._parts), strict=True)
        return [TokenLogprobs(own, tuple(zip(ids, top, strict=True))) for own, ids, top in rows]


def has_nan(logprobs: list[TokenLogprobs] | None) -> bool:
    """The sampler sees no NaN that a mask has covered, and none of a prompt's rows."""
    return any(math.isnan(entry.logprob) for entry in logprobs or ())


@dataclass(slots=True)
class Sampled:
    """One entry's part in a step's hooks, and what they found."""

    processor: LogitsProcessor
    reach: int  # the slot's tokens up to here cover every row's input
    entry: PlanEntry
    first_row: int  # within the step's logits
    rows: int = 0  # that were processed
    logprobs: Logprobs | None = None
    prompt_logprobs: Logprobs | None = None


def add_sampling_hooks(plan: Plan, processors: Mapping[int, tuple[LogitsProcessor, int]]) -> dict[int, Sampled]:
    """Both mappings are by slot. With each processor comes the end of its request's rows."""
    sampled, row = {}, 0
    for entry in plan.entries:
        if entry.slot in processors and entry.logit_rows:
            sampled[entry.slot] = Sampled(*processors[entry.slot], entry, row)
        row += entry.logit_rows
    if parts := list(sampled.values()):
        plan.before_sampling = partial(_before_sampling, parts)
        plan.after_sampling = partial(_after_sampling, parts)
    return sampled


def _before_sampling(parts: Sequence[Sampled], logits: Logits) -> None:
    for part in parts:
        entry, params = part.entry, part.processor.params
        tokens = logits.tokens[entry.slot]
        scored = slice(part.first_row, part.first_row + entry.scored)
        if entry.scored:
            part.prompt_logprobs = Logprobs(logits.values[scored], params.prompt_logprobs or 0)
            part.prompt_logprobs.pick(tokens[logits.positions[scored].long() + 1])
        if not entry.sample:
            continue
        sampled = slice(scored.stop, part.first_row + entry.logit_rows)
        values = logits.values[sampled]
        if params.logprobs is not None:
            part.logprobs = Logprobs(values, params.logprobs)
        part.rows = part.processor.process(values, logits.positions[sampled].unsqueeze(1), tokens[: part.reach])


def _after_sampling(parts: Sequence[Sampled], logits: Logits) -> None:
    for part in parts:
        if part.logprobs:
            end = part.first_row + part.entry.logit_rows
            part.logprobs.pick(logits.chosen[part.first_row + part.entry.scored : end])
