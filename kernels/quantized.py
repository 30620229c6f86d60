"""A quantized weight, between the checkpoint or quantizer that gives it and the kernel set that packs it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

import torch
from torch import Tensor
from torch.nn.functional import pad

BITS = {"int4": 4, "int5": 5, "int6": 6, "int8": 8, "e2m1": 4, "e4m3": 8}
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
GROUP_SIZES = (64, 32, 16)  # that kernels know; a larger group has its scale repeated
MOST_PADDING = 1.05  # before reordered inputs get smaller groups
WIDENED_ROWS = 256  # at a time


@dataclass(frozen=True, slots=True)
class Coding:
    """What a kernel is compiled for."""

    format: str
    group: int
    scale_type: str
    symmetric: bool

    @property
    def bits(self) -> int:
        return BITS[self.format]


@dataclass(frozen=True, slots=True)
class QuantizedWeight:
    """weight[o, i] = (the value of codes[o, i] - zeros[o, g]) * scales[o, g] * row_scales[o], where g = groups[i].

    A code has a byte to itself until it is packed, so that ranks can cut a weight anywhere.
    """

    format: str  # in `BITS`: an unsigned integer, or a small float
    codes: Tensor  # [outputs, inputs] uint8
    scales: Tensor  # [outputs, groups] in 16 or 32 bits
    groups: Tensor  # [inputs] int64
    zeros: Tensor | None = None  # [outputs, groups] uint8; without them, integers count from their middle
    row_scales: Tensor | None = None  # [outputs] float32

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, index: slice | Tensor | tuple[slice, slice]) -> QuantizedWeight:
        rows, columns = index if isinstance(index, tuple) else (index, slice(None))
        zeros, row_scales = (None if each is None else each[rows] for each in (self.zeros, self.row_scales))
        codes = self.codes[rows][:, columns]
        return QuantizedWeight(self.format, codes, self.scales[rows], self.groups[columns], zeros, row_scales)

    def in_groups(self) -> tuple[Coding, QuantizedWeight, Tensor | None]:
        """The same product as kernels take it: whole runs of 64 inputs, and a scale for each `Coding.group` in turn.

        If that takes reordering, as after GPTQ's act-order, the int32 tensor has each column's input, or -1.
        """
        padding, order = -len(self.groups) % GROUP_SIZES[0], None
        groups = torch.cat([self.groups, self.groups[-1:].expand(padding)])
        size = next((size for size in GROUP_SIZES if (groups.view(-1, size).diff() == 0).all()), 0)
        if size:
            codes = pad(self.codes, (0, padding)) if padding else self.codes
        else:
            size, order = _order_by_group(self.groups)
            codes, groups = self.codes[:, order], self.groups[order]
        firsts = groups[::size]
        zeros = None if self.zeros is None else self.zeros[:, firsts]
        regular = replace(self, codes=codes, scales=self.scales[:, firsts], zeros=zeros, groups=runs(len(groups), size))
        coding = Coding(self.format, size, str(self.scales.dtype).removeprefix("torch."), zeros is None)
        return coding, regular, None if order is None else order.int()


Weight = Tensor | QuantizedWeight


def runs(inputs: int, size: int) -> Tensor:
    """`QuantizedWeight.groups`, where each is `size` neighbours."""
    return torch.arange(inputs) // size


def middle(format: str) -> int:
    return 2 ** (BITS[format] - 1) if format.startswith("int") else 0


def widen(weight: Weight, dtype: torch.dtype = torch.float32) -> Tensor:
    """A plain weight is returned as it is."""
    if isinstance(weight, Tensor):
        return weight
    out = torch.empty(weight.shape, dtype=dtype)
    for first in range(0, len(weight), WIDENED_ROWS):
        part = weight[first : first + WIDENED_ROWS]
        if part.format == "e2m1":
            values = torch.tensor(E2M1)[part.codes.int()]
        else:
            values = part.codes.view(torch.float8_e4m3fn if part.format == "e4m3" else torch.uint8).float()
        values -= middle(part.format) if part.zeros is None else part.zeros[:, part.groups]
        scales = part.scales.float() if part.row_scales is None else part.scales * part.row_scales[:, None]
        out[first : first + WIDENED_ROWS] = values * scales[:, part.groups]
    return out


def join(parts: Sequence[Weight]) -> Weight:
    """One weight's rows after another's. Parts that differ in format or groups are widened, which loses nothing."""
    coded = [part for part in parts if isinstance(part, QuantizedWeight)]
    if len(coded) < len(parts) or not all(_alike(part, coded[0]) for part in coded):
        return torch.cat([widen(part) for part in parts])
    scale_type = reduce(torch.promote_types, (part.scales.dtype for part in coded))
    zeros = row_scales = None
    if any(part.zeros is not None for part in coded):
        zeros = torch.cat([_zeros_of(part) for part in coded])
    if any(part.row_scales is not None for part in coded):
        row_scales = torch.cat([row_scales_of(part) for part in coded])
    codes, scales = torch.cat([part.codes for part in coded]), torch.cat([part.scales.to(scale_type) for part in coded])
    return QuantizedWeight(coded[0].format, codes, scales, coded[0].groups, zeros, row_scales)


def row_scales_of(weight: QuantizedWeight) -> Tensor:
    return torch.ones(len(weight)) if weight.row_scales is None else weight.row_scales


def _zeros_of(weight: QuantizedWeight) -> Tensor:
    if weight.zeros is None:
        return torch.full(weight.scales.shape, middle(weight.format), dtype=torch.uint8)
    return weight.zeros


def _alike(first: QuantizedWeight, second: QuantizedWeight) -> bool:
    same_shape = first.format == second.format and first.scales.shape[1] == second.scales.shape[1]
    return same_shape and torch.equal(first.groups, second.groups)


def _order_by_group(groups: Tensor) -> tuple[int, Tensor]:
    members = groups.argsort(stable=True).split(groups.unique(return_counts=True)[1].tolist())
    for size in GROUP_SIZES:
        order = torch.cat([pad(each, (0, -len(each) % size), value=-1) for each in members])
        if len(order) <= MOST_PADDING * len(groups):
            break
    return size, pad(order, (0, -len(order) % GROUP_SIZES[0]), value=-1)
