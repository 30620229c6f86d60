"""Deals a step's draft rows to the likeliest drafts, on the device, once the head has stated its confidence.

The host plans ahead of the device, so it can choose only how many drafts a step verifies, not whose. That number fixes
the step's shape, and all that changes here is where one request's rows end and the next one's begin.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from twostroke.engine.runner.batch import Shape, StepInputs
from twostroke.engine.runner.plan import Limits, Plan, PlanEntry
from twostroke.kernels.interface import (
    RUN_COLUMNS,
    RUN_DRAFTS,
    RUN_KNOWN,
    RUN_ROW,
    RUN_SAMPLE,
    RUN_SLOT,
    Kernels,
    LocalKey,
)


def write_deal(entries: Sequence[PlanEntry], dealt: Sequence[list[float]]) -> None:
    """From their rows of `Dealer.dealt`."""
    for entry, (drafts, *confidences) in zip(entries, dealt, strict=True):
        if entry.most:
            entry.drafts, entry.confidences = int(drafts), confidences[: entry.most]


class Dealer:
    def __init__(self, kernels: Kernels, limits: Limits, inputs: StepInputs, confidence: Tensor) -> None:
        """`confidence` is [depth, drafting slot], as the head leaves it."""
        self._kernels, self._limits, self._parts, self._confidence = kernels, limits, inputs.parts, confidence
        depths, requests = confidence.shape
        self._claims = kernels.zeros(requests, 2, dtype=torch.int32)  # each entry's `most`, and its place in `drafting`
        self.dealt = kernels.zeros(requests, 1 + depths, dtype=torch.float32)  # its drafts, then their confidences

    def stage(self, plan: Plan, shape: Shape) -> None:
        places = {slot: place for place, slot in enumerate(plan.drafting)}
        claims = np.zeros((shape.requests, 2), np.int32)
        claims[: len(plan.entries)] = [(entry.most, places.get(entry.slot, 0)) for entry in plan.entries]
        self._kernels.upload(claims, self._claims[: shape.requests])

    def deal(self, shape: Shape) -> None:
        work = partial(self._deal, shape.requests, shape.rows)
        self._kernels.replay(LocalKey(("deal", shape.requests, shape.rows)), partial(self._kernels.call, work))

    def report(self, plan: Plan) -> Callable[[], None]:
        """The returned function waits for the deal, and writes it into the plan's entries."""
        download = self._kernels.download(self.dealt[: len(plan.entries)])
        return lambda: write_deal(plan.entries, download().tolist())

    def _deal(self, requests: int, rows: int) -> None:
        runs, (most, places) = self._parts["runs"].view(-1, RUN_COLUMNS)[:requests], self._claims[:requests].T
        confidence = self._confidence.index_select(1, places).T.nan_to_num(0.0).clamp(0, 1)
        offered = torch.arange(confidence.shape[1], device=runs.device) < most[:, None]
        survival = torch.where(offered, confidence.cumprod(1), -1.0).flatten()
        # The sort is stable, so a draft ranks after those before it, even where a confidence is 1 or 0.
        order = survival.argsort(descending=True, stable=True)
        ranks = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=runs.device))
        budget = (runs[:, RUN_DRAFTS] * (most > 0)).sum()
        drafts = torch.where(most > 0, (ranks.view(requests, -1) < budget).sum(1), runs[:, RUN_DRAFTS])
        self.dealt[:requests, 0].copy_(drafts)
        self.dealt[:requests, 1:].copy_(confidence)
        self._lay_out(runs, drafts, rows)

    def _lay_out(self, runs: Tensor, drafts: Tensor, rows: int) -> None:
        """As `StepInputs.stage` would have. Every row up to the last dealt one has logits, so the picks stay."""
        parts, limits = self._parts, self._limits
        counts = runs[:, RUN_KNOWN] + drafts
        ends = counts.cumsum(0)
        starts = ends - counts
        moved = starts - parts["starts"][: len(runs)]
        parts["starts"][: len(runs)].copy_(starts)
        runs[:, RUN_ROW].add_(moved)
        runs[:, RUN_SAMPLE].add_(moved)
        runs[:, RUN_DRAFTS].copy_(drafts)

        row = torch.arange(rows, device=runs.device)
        entry = torch.searchsorted(ends, row, right=True).clamp(max=len(runs) - 1)
        slot, offset = runs[entry, RUN_SLOT], row - starts[entry]
        draft = offset - runs[entry, RUN_KNOWN]
        columns = {"slots": slot, "offsets": offset, "previous": torch.where(offset > 0, limits.slots + row, slot)}
        if len(parts["draft_rows"]):
            columns["draft_rows"] = torch.where(draft >= 0, slot * limits.drafts + draft, -1)
        for name, values in columns.items():
            parts[name][:rows].copy_(torch.where(row < ends[-1], values, parts[name][:rows]))
