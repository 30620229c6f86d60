"""Turns stored tensors into what the kernels take, keeping one rank's share of each."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from twostroke.cluster.errors import UserError
from twostroke.engine.distributed.collectives import Ranks
from twostroke.engine.models.projection import OutputProjection, Split
from twostroke.engine.models.requantizing import format_for
from twostroke.engine.models.spec import Rope
from twostroke.engine.models.weights import Weights
from twostroke.kernels.interface import Kernels, Matrix, Norm, UnlikeMatrices
from twostroke.kernels.quantized import Weight, join, widen

WHOLE = slice(None)
Packed = dict[str, Matrix]  # by a name of the loader's choice


@dataclass(frozen=True)
class WeightLoader:
    kernels: Kernels
    weights: Weights
    all_ranks: Ranks
    hidden: int
    eps: float
    positions: int
    quantize: str | None
    norm_offset: float = 0.0
    packed: Packed = field(default_factory=dict)  # what is here already is not read again
    _tables: dict[Rope, Tensor] = field(default_factory=dict)

    @property
    def ranks(self) -> Ranks:
        """Those that share out a layer, but for its routed experts."""
        return self.all_ranks.of_request

    def vector(self, name: str, size: int) -> Tensor:
        return self.weights.take(name, size).to(self.kernels.device, torch.float32, copy=True)

    def norm(self, name: str, size: int | None = None, eps: float | None = None) -> Norm:
        return Norm(self.vector(f"{name}.weight", size or self.hidden).add_(self.norm_offset), eps or self.eps)

    def weightless_norm(self, size: int) -> Norm:
        return Norm(torch.ones(size, device=self.kernels.device), self.eps)

    def exact(self, name: str, outputs: int, inputs: int, bias: Tensor | None = None) -> Matrix:
        """A small matrix on every rank that is never quantized: in a router, a small error picks another expert."""
        return self.kernels.matrix(self.weights.take(name, outputs, inputs), bias)

    def pack(self, name: str, read: Callable[[], Weight], bias: Tensor | None = None, gated: bool = False) -> Matrix:
        if name not in self.packed:
            weight, int8 = self._as_asked(name, read())
            self.packed[name] = self.kernels.matrix(weight, bias, gated, int8)
        return self.packed[name]

    def stack(self, name: str, read: Callable[[int], Weight], count: int, gated: bool = False) -> Matrix:
        if name not in self.packed:
            first, int8 = self._as_asked(name, read(0))
            weights = (self._as_asked(name, read(index))[0] if index else first for index in range(count))
            try:
                self.packed[name] = self.kernels.stack(weights, count, gated, int8)
            except UnlikeMatrices as error:
                cause = ", which act-order does under --tp" * (self.all_ranks.size > 1 and not self.all_ranks.exact)
                raise UserError(f"{name} in {self.weights.folder}: {error}{cause}") from None
        return self.packed[name]

    def screen(self, name: str, read: Callable[[], Weight]) -> Matrix | None:
        """For the matrix that was packed under that name."""
        matrix, key = self.packed[name], f"{name} screen"
        if self.quantize or matrix.coding or not self.kernels.screens(matrix):
            return None
        if key not in self.packed:
            self.packed[key] = self.kernels.screen(widen(read()))
        return self.packed[key]

    def _as_asked(self, name: str, weight: Weight) -> tuple[Weight, bool]:
        """The weight in the format that --quantize gives it, and whether packing is still to round it to int8."""
        format = format_for(self.quantize, name, weight)
        if format is None:
            return weight, False
        plain = widen(weight, self.weights.widened)
        return (plain, True) if format == "int8" else (self.kernels.quantize(plain, format), False)

    def whole(self, name: str, outputs: int, inputs: int, bias: bool = False) -> Matrix:
        """A matrix that every rank holds."""
        return self.joined({name: (outputs, WHOLE)}, inputs, bias)

    def joined(
        self, parts: Mapping[str, tuple[int, slice | Tensor]], inputs: int, bias: bool, gated: bool = False
    ) -> Matrix:
        """Matrices over one input as one. Each name has its number of outputs, and those that this rank keeps."""
        take, matrix = self.weights.take, self.weights.matrix
        biases = [take(f"{name}.bias", outputs)[kept] for name, (outputs, kept) in parts.items() if bias]

        def read() -> Weight:
            return join([matrix(f"{name}.weight", outputs, inputs)[kept] for name, (outputs, kept) in parts.items()])

        return self.pack(next(iter(parts)), read, torch.cat(biases) if bias else None, gated)

    def output_projection(self, name: str, inputs: list[slice], bias: bool) -> OutputProjection:
        """`inputs` are those that each rank computes."""
        split = Split(self.kernels, self.ranks, inputs, self.hidden)

        def read() -> Weight:
            return self.weights.matrix(f"{name}.weight", self.hidden, inputs[-1].stop)[split.rows, split.columns]

        offset = self.weights.take(f"{name}.bias", self.hidden)[split.rows].clone() if bias else None
        return OutputProjection(split, self.pack(name, read, offset if split.adds else None))

    def rope_table(self, rope: Rope) -> Tensor:
        if rope not in self._tables:
            angles = torch.arange(self.positions)[:, None] * torch.tensor(rope.frequencies, dtype=torch.float32)
            table = torch.cat([angles.cos(), angles.sin()], dim=1) * rope.magnitude
            self._tables[rope] = table.to(self.kernels.device)
        return self._tables[rope]
