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
from twostroke.kernels.interface import Kernels
from twostroke.kernels.reference.penalties import FusesPenalties, penalise

SCORED_ROWS = 64  # of a prompt at a time: a copy of a whole step's logits would take gigabytes that no plan allows for


class Logprobs:
    """Logprobs of some rows, on their way to the host: read them only once the step has been read."""

    def __init__(self, alternatives: int) -> None:
        self._alternatives = alternatives
        self._all: Tensor | None = None
        self._blocks: list[list[Tensor]] = []

    def hold(self, values: Tensor) -> None:
        """The next rows' logits, which may change before their tokens are picked."""
        self._all = torch.log_softmax(values, dim=1)

    def pick(self, tokens: Tensor) -> None:
        assert self._all is not None
        own = self._all.gather(1, tokens.long().clamp(min=0).unsqueeze(1)).squeeze(1)
        top, ids = self._all.topk(min(self._alternatives, self._all.shape[1]), dim=1)
        self._blocks.append([part.to("cpu", non_blocking=True) for part in (own, ids, top)])
        self._all = None

    def read(self) -> list[TokenLogprobs]:
        rows = (row for block in self._blocks for row in zip(*(part.tolist() for part in block), strict=True))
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

    @property
    def sampled_rows(self) -> slice:
        return slice(self.first_row + self.entry.scored, self.first_row + self.entry.logit_rows)


def add_sampling_hooks(
    plan: Plan, processors: Mapping[int, tuple[LogitsProcessor, int]], kernels: Kernels
) -> dict[int, Sampled]:
    """Both mappings are by slot. With each processor comes the end of its request's rows."""
    sampled, row = {}, 0
    for entry in plan.entries:
        if entry.slot in processors and entry.logit_rows:
            sampled[entry.slot] = Sampled(*processors[entry.slot], entry, row)
        row += entry.logit_rows
    if parts := list(sampled.values()):
        plan.before_sampling = partial(_before_sampling, parts, kernels)
        plan.after_sampling = partial(_after_sampling, parts)
    return sampled


def _before_sampling(parts: Sequence[Sampled], kernels: Kernels, logits: Logits) -> None:
    sampling, penalties = [part for part in parts if part.entry.sample], []
    for part in parts:
        if part.entry.scored:
            scored = slice(part.first_row, part.first_row + part.entry.scored)
            part.prompt_logprobs = Logprobs(part.processor.params.prompt_logprobs or 0)
            following = logits.tokens[part.entry.slot][logits.positions[scored].long() + 1]
            for block, tokens in zip(logits.values[scored].split(SCORED_ROWS), following.split(SCORED_ROWS)):
                part.prompt_logprobs.hold(block)
                part.prompt_logprobs.pick(tokens)
    for part in sampling:
        values, processor = logits.values[part.sampled_rows], part.processor
        if processor.params.logprobs is not None:
            part.logprobs = Logprobs(processor.params.logprobs)
            part.logprobs.hold(values)
        processor.add_biases(values)
        if penalty := processor.penalty(part.sampled_rows, part.entry.slot, part.reach):
            penalties.append(penalty)
    if penalties:
        apply = kernels.penalise if isinstance(kernels, FusesPenalties) else penalise
        apply(logits.values, logits.positions, logits.tokens, penalties)
    for part in sampling:
        part.processor.mask(logits.values[part.sampled_rows], logits.positions[part.sampled_rows, None])
        part.rows = part.entry.drafts + 1


def _after_sampling(parts: Sequence[Sampled], logits: Logits) -> None:
    for part in parts:
        if part.logprobs:
            part.logprobs.pick(logits.chosen[part.sampled_rows])
