"""Turns stored tensors into what the kernels take, keeping one rank's share of each."""

import ctypes
from dataclasses import dataclass, field

import torch
from torch import Tensor

from twostroke.engine.distributed.collectives import Ranks
from twostroke.engine.models.spec import Rope
from twostroke.engine.models.weights import Weights
from twostroke.kernels.interface import Kernels, Matrix, Norm

WHOLE = slice(None)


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
    int8: bool
    _tables: dict[Rope, Tensor] = field(default_factory=dict)

    def vector(self, name: str, size: int) -> Tensor:
        return self.weights.take(name, size).to(self.kernels.device, torch.float32, copy=True)

    def norm(self, name: str, size: int | None = None, eps: float | None = None) -> Norm:
        return Norm(self.vector(f"{name}.weight", size or self.hidden), eps or self.eps)

    def pack(self, weight: Tensor, bias: Tensor | None = None, gated: bool = False) -> Matrix:
        return self.kernels.matrix(weight.contiguous(), bias, gated, int8=self.int8)

    def whole(self, name: str, outputs: int, inputs: int, bias: bool = False) -> Matrix:
        """A matrix that every rank holds."""
        return self.joined({name: (outputs, WHOLE)}, inputs, bias)

    def joined(self, parts: dict[str, tuple[int, slice]], inputs: int, bias: bool, gated: bool = False) -> Matrix:
        """Matrices over one input as one. Each name has its number of outputs, and those that this rank keeps."""
        take = self.weights.take
        weight = torch.cat([take(f"{name}.weight", outputs, inputs)[kept] for name, (outputs, kept) in parts.items()])
        biases = [take(f"{name}.bias", outputs)[kept] for name, (outputs, kept) in parts.items() if bias]
        return self.pack(weight, torch.cat(biases) if bias else None, gated)

    def row_parallel(self, name: str, inputs: int, kept: slice, bias: bool) -> "RowParallelLinear":
        weight = self.weights.take(f"{name}.weight", self.hidden, inputs)[:, kept]
        offset = self.weights.take(f"{name}.bias", self.hidden).clone() if bias else None
        return RowParallelLinear(self.kernels, self.ranks, self.pack(weight, offset if self.ranks.first else None))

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
