"""Turns stored tensors into what the kernels take, keeping one rank's share of each."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from twostroke.cluster.errors import UserError
from twostroke.engine.distributed.collectives import Ranks
from twostroke.engine.models.requantizing import format_for
from twostroke.engine.models.spec import Rope
from twostroke.engine.models.weights import Weights
from twostroke.kernels.interface import Kernels, Matrix, Norm, UnlikeMatrices
from twostroke.kernels.quantized import Weight, join, widen

WHOLE = slice(None)
Packed = dict[str, Matrix]  # by a name of the loader's choice


def return_freed_memory() -> None:
    """glibc keeps the temporaries of packing for reuse, and they add up to a good part of a second copy."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


@dataclass(frozen=True)
class WeightLoader:
    kernels: Kernels
    weights: Weights
    ranks: Ranks
    hidden: int
    eps: float
    positions: int
    quantize: str | None
    packed: Packed = field(default_factory=dict)  # what is here already is not read again
    _tables: dict[Rope, Tensor] = field(default_factory=dict)

    def vector(self, name: str, size: int) -> Tensor:
        return self.weights.take(name, size).to(self.kernels.device, torch.float32, copy=True)

    def norm(self, name: str, size: int | None = None, eps: float | None = None) -> Norm:
        return Norm(self.vector(f"{name}.weight", size or self.hidden), eps or self.eps)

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
                cause = ", which act-order does under --tp" * (self.ranks.size > 1)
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

    def joined(self, parts: dict[str, tuple[int, slice]], inputs: int, bias: bool, gated: bool = False) -> Matrix:
        """Matrices over one input as one. Each name has its number of outputs, and those that this rank keeps."""
        take, matrix = self.weights.take, self.weights.matrix
        biases = [take(f"{name}.bias", outputs)[kept] for name, (outputs, kept) in parts.items() if bias]

        def read() -> Weight:
            return join([matrix(f"{name}.weight", outputs, inputs)[kept] for name, (outputs, kept) in parts.items()])

        return self.pack(next(iter(parts)), read, torch.cat(biases) if bias else None, gated)

    def row_parallel(self, name: str, inputs: int, kept: slice, bias: bool) -> "RowParallelLinear":
        def read() -> Weight:
            return self.weights.matrix(f"{name}.weight", self.hidden, inputs)[:, kept]

        offset = self.weights.take(f"{name}.bias", self.hidden).clone() if bias else None
        return RowParallelLinear(self.kernels, self.ranks, self.pack(name, read, offset if self.ranks.first else None))

    def rope_table(self, rope: Rope) -> Tensor:
        if rope not in self._tables:
            angles = torch.arange(self.positions)[:, None] * torch.tensor(rope.frequencies, dtype=torch.float32)
            table = torch.cat([angles.cos(), angles.sin()], dim=1) * rope.magnitude
            self._tables[rope] = table.to(self.kernels.device)
        return self._tables[rope]


@dataclass(frozen=True)
class RowParallelLinear:
    """The product that ends a block, over this rank's share of the inputs."""

    kernels: Kernels
    ranks: Ranks
    matrix: Matrix

    def start(self, x: Tensor, residual: Tensor) -> None:
        """Only the first rank keeps the residual, so the sum over the ranks is the new residual."""
        self.kernels.linear(x, self.matrix, residual, add=self.ranks.first)

    def add(self, x: Tensor, residual: Tensor) -> None:
        self.start(x, residual)
        self.ranks.all_reduce(self.kernels, residual)
