"""The input batch on the device: each slot's lasting state, and the index arrays of one step.

The host gathers its writes to both, and they reach the device together before the step, but for long runs.
"""

import struct
from collections.abc import Sequence
from itertools import repeat
from typing import NamedTuple

import numpy as np
import torch

from twostroke.cluster.pages import PAGE_TOKENS
from twostroke.cluster.sampling import SamplingParams
from twostroke.engine.kv_cache.storage import PageTable
from twostroke.engine.models.workspace import Workspace
from twostroke.engine.runner.plan import Limits, Plan
from twostroke.kernels import interface as k
from twostroke.kernels.interface import FIELDS, RUN_COLUMNS, Kernels, Rows, Slots
from twostroke.kernels.noise import seed_words


class Shape(NamedTuple):
    """A step's sizes after padding. Steps of one shape make the same kernel calls."""

    rows: int
    requests: int
    longest: int
    logits: int
    drafting: int
    depth: int


def common_shape(kernels: Kernels, plans: Sequence[Plan]) -> Shape:
    """The smallest that all these fit."""

    def counts(plan: Plan) -> tuple[int, ...]:
        rows, logits = [each.known + each.drafts for each in plan.entries], sum(e.logit_rows for e in plan.entries)
        return sum(rows), len(rows), max(rows, default=0), logits, len(plan.drafting) * (plan.depth > 0)

    rows, requests, longest, logits, drafting = map(kernels.bucket, map(max, *map(counts, plans)))
    return Shape(rows, requests, longest, logits, drafting, max(plan.depth for plan in plans) if drafting else 0)


class StepInputs:
    def __init__(self, kernels: Kernels, limits: Limits, recurrent: bool = False) -> None:
        self._kernels, self._limits, self._recurrent = kernels, limits, recurrent
        rows, requests = kernels.bucket(limits.rows), kernels.bucket(limits.slots)
        sizes = {
            "slots": rows,
            "offsets": rows,  # from the slot's length
            "previous": rows,  # where the features of the position before are: the slot's own row, or the step's
            "picks": rows,  # the rows that need logits
            "starts": requests + 1,
            "runs": requests * RUN_COLUMNS,
            "drafting": requests,
            "draft_rows": rows * recurrent,
        }
        self._host = np.zeros(sum(sizes.values()), np.int32)
        self._device = kernels.zeros(len(self._host), dtype=torch.int32)
        self._host_parts = dict(zip(sizes, np.split(self._host, np.cumsum(list(sizes.values()))[:-1]), strict=True))
        self.parts = dict(zip(sizes, self._device.split(list(sizes.values())), strict=True))

    def stage(self, plan: Plan, firsts: Sequence[int] = (), padded: Shape | None = None) -> Shape:
        """Each entry's rows start at its slot's length, or that many `firsts` from it. Ranks may agree on a shape."""
        padding_slot, first_feature_row = self._limits.slots, self._limits.slots + 1
        slots: list[int] = []
        offsets: list[int] = []
        previous: list[int] = []
        picks: list[int] = []
        runs: list[int] = []
        starts, longest = [0], 0
        for entry, offset in zip(plan.entries, firsts or repeat(0), strict=False):
            first, count = len(slots), entry.known + entry.drafts
            end = first + count
            slots += [entry.slot] * count
            offsets += range(offset, offset + count)
            previous.append(entry.slot)
            previous += range(first_feature_row + first, first_feature_row + end - 1)
            sample = len(picks) + entry.scored if entry.sample else -1
            picks += range(end - entry.logit_rows, end)
            runs += entry.slot, first + entry.known - 1, entry.known, entry.drafts, sample, entry.forced
            starts.append(end)
            longest = max(longest, count)
        if len(slots) > self._limits.rows:
            raise ValueError(f"a step of {len(slots)} rows is over the limit of {self._limits.rows}")

        bucket = self._kernels.bucket
        drafting, depth = (len(plan.drafting), plan.depth) if plan.drafting and plan.depth else (0, 0)
        counts = bucket(len(slots)), bucket(len(plan.entries)), bucket(longest), bucket(len(picks)), bucket(drafting)
        shape = padded or Shape(*counts, depth)
        self._fill("slots", slots, shape.rows, padding_slot)
        self._fill("offsets", offsets, shape.rows, 0)
        self._fill("previous", previous, shape.rows, padding_slot)
        self._fill("picks", picks, shape.logits, 0)
        self._fill("starts", starts, shape.requests + 1, len(slots))
        self._fill("runs", runs, shape.requests * RUN_COLUMNS, 0)
        self._fill("drafting", list(plan.drafting), shape.drafting, padding_slot)
        if self._recurrent:
            self._fill("draft_rows", self._draft_rows(plan), shape.rows, -1)
        self._kernels.upload(self._host, self._device)
        return shape

    def rows(self, shape: Shape, table: PageTable, work: Workspace) -> Rows:
        """Of the step that was staged last. They are still to be laid out."""
        positions, tokens = work.column("positions", shape.rows), work.column("tokens", shape.rows)
        slots, starts = self.parts["slots"][: shape.rows], self.parts["starts"][: shape.requests + 1]
        mapping = table.slot_mapping[: shape.rows]
        draft_rows = self.parts["draft_rows"][: shape.rows] if self._recurrent else None
        return Rows(table.slots, slots, starts, shape.longest, positions, positions, tokens, mapping, draft_rows)

    def stage_drafting(self, slots: list[int], least: int = 0) -> int:
        count = self._kernels.bucket(max(len(slots), least))
        self._fill("drafting", slots, count, self._limits.slots)
        self._kernels.upload(self._host_parts["drafting"], self.parts["drafting"])
        return count

    def _draft_rows(self, plan: Plan) -> list[int]:
        found: list[int] = []
        for entry in plan.entries:
            first = entry.slot * self._limits.drafts
            found += [-1] * entry.known + list(range(first, first + entry.drafts))
        return found

    def _fill(self, name: str, values: list[int], padded: int, padding: int) -> None:
        part = self._host_parts[name]
        part[: len(values)] = values
        if padded > len(values):
            part[len(values) : padded] = padding


NEVER = 2**31 - 1
GATHERED = 256  # values; a longer run is copied at once
COLDEST = 1e-5  # a lower temperature is greedy; dividing by it could overflow


def slot_width(limits: Limits) -> int:
    """Positions in a slot: whole pages, with room for steps that were planned before the last token was read."""
    return -(-(limits.tokens + 3 * (limits.drafts + 1)) // PAGE_TOKENS) * PAGE_TOKENS


class SlotTable:
    def __init__(self, kernels: Kernels, limits: Limits, groups: int) -> None:
        self._kernels = kernels
        self._width = slot_width(limits)
        self._page_width = self._width // PAGE_TOKENS
        self._count = count = limits.slots + 1  # the last is for padding rows
        sizes = [count * FIELDS, count * self._width, *[count * self._page_width] * groups]
        self._arena = kernels.zeros(sum(sizes), dtype=torch.int32)
        self._tokens_at, self._pages_at = sizes[0], sizes[0] + sizes[1]
        fields, tokens, *tables = (part.view(count, -1) for part in self._arena.split(sizes))
        self.by_group = [Slots(fields, tokens, table) for table in tables]
        self.greedy = [True] * count
        self._mapped = [[0] * groups for _ in range(count)]
        self._writes = {limits.slots * FIELDS + k.WRITE_FROM: NEVER}

    def open(self, slot: int, tokens: Sequence[int], sampling: SamplingParams, length: int, write_from: int) -> None:
        for group, mapped in enumerate(self._mapped[slot]):
            self.map_pages(slot, group, 0, [0] * mapped)
            self._mapped[slot][group] = 0
        self.write_tokens(slot, 0, tokens)
        temperature = sampling.temperature if sampling.temperature >= COLDEST else 0.0
        self.greedy[slot] = temperature == 0
        floats = struct.unpack("3i", struct.pack("3f", temperature, sampling.top_p, sampling.min_p))
        top_k = min(max(sampling.top_k, 0), NEVER)
        self._write(slot * FIELDS, [length, write_from, *seed_words(sampling.seed, sampling.choice), top_k, *floats])

    def write_tokens(self, slot: int, position: int, tokens: Sequence[int]) -> None:
        if position + len(tokens) > self._width:
            raise ValueError(f"{position + len(tokens)} tokens do not fit a slot of {self._width}")
        self._write(self._tokens_at + slot * self._width + position, tokens)

    def map_pages(self, slot: int, group: int, first: int, pages: Sequence[int]) -> None:
        if first + len(pages) > self._page_width:
            raise ValueError(f"{first + len(pages)} pages do not fit a slot of {self._page_width}")
        self._write(self._pages_at + (group * self._count + slot) * self._page_width + first, pages)
        self._mapped[slot][group] = max(self._mapped[slot][group], first + len(pages))

    def flush(self) -> None:
        if self._writes:
            self._kernels.poke(list(self._writes), list(self._writes.values()), self._arena)
            self._writes.clear()

    def _write(self, at: int, values: Sequence[int]) -> None:
        if len(values) <= GATHERED:
            self._writes.update(enumerate(values, at))
        else:
            self.flush()  # or an earlier write to the same place would come after it
            self._kernels.upload(np.array(values, np.int32), self._arena[at : at + len(values)])
