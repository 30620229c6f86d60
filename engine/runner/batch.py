"""Turns a plan into the index arrays of a step, in one host buffer that mirrors one on the device."""

from typing import NamedTuple

import numpy as np
import torch

from twostroke.engine.runner.plan import Limits, Plan
from twostroke.kernels.interface import RUN_COLUMNS, Kernels


class Shape(NamedTuple):
    """A step's sizes after padding. Steps of one shape make the same kernel calls."""

    rows: int
    requests: int
    longest: int
    logits: int
    drafting: int
    depth: int


class Staging:
    def __init__(self, kernels: Kernels, limits: Limits) -> None:
        self._kernels = kernels
        self._limits = limits
        rows, requests = kernels.bucket(limits.rows), kernels.bucket(limits.slots)
        sizes = {
            "slots": rows,
            "offsets": rows,  # from the slot's length
            "previous": rows,  # where the features of the position before are: the slot's own row, or the step's
            "picks": rows,  # the rows that need logits
            "starts": requests + 1,
            "runs": requests * RUN_COLUMNS,
            "drafting": requests,
        }
        self._host = np.zeros(sum(sizes.values()), np.int32)
        self._device = kernels.zeros(len(self._host), dtype=torch.int32)
        self._host_parts = dict(zip(sizes, np.split(self._host, np.cumsum(list(sizes.values()))[:-1]), strict=True))
        self.parts = dict(zip(sizes, self._device.split(list(sizes.values())), strict=True))

    def stage(self, plan: Plan) -> Shape:
        padding_slot, first_feature_row = self._limits.slots, self._limits.slots + 1
        slots: list[int] = []
        offsets: list[int] = []
        previous: list[int] = []
        picks: list[int] = []
        runs: list[int] = []
        starts, longest = [0], 0
        for entry in plan.entries:
            first, count = len(slots), entry.known + entry.drafts
            end = first + count
            slots += [entry.slot] * count
            offsets += range(count)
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
        shape = Shape(*counts, depth)
        self._fill("slots", slots, shape.rows, padding_slot)
        self._fill("offsets", offsets, shape.rows, 0)
        self._fill("previous", previous, shape.rows, padding_slot)
        self._fill("picks", picks, shape.logits, 0)
        self._fill("starts", starts, shape.requests + 1, len(slots))
        self._fill("runs", runs, shape.requests * RUN_COLUMNS, 0)
        self._fill("drafting", list(plan.drafting), shape.drafting, padding_slot)
        self._kernels.upload(self._host, self._device)
        return shape

    def stage_drafting(self, slots: list[int]) -> int:
        count = self._kernels.bucket(len(slots))
        self._fill("drafting", slots, count, self._limits.slots)
        self._kernels.upload(self._host_parts["drafting"], self.parts["drafting"])
        return count

    def _fill(self, name: str, values: list[int], padded: int, padding: int) -> None:
        part = self._host_parts[name]
        part[: len(values)] = values
        if padded > len(values):
            part[len(values) : padded] = padding
