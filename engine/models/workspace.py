"""Scratch buffers at fixed addresses, which is what lets a step be recorded and replayed."""

import torch
from torch import Tensor

from twostroke.kernels.interface import Kernels


class Workspace:
    def __init__(self, kernels: Kernels, rows: int, replicas: int = 1) -> None:
        """Under data-parallel attention, the experts take the rows of that many ranks."""
        self.kernels = kernels
        self.rows = rows
        self._replicas = replicas
        self.counting = torch.arange(rows + 1, dtype=torch.int32, device=kernels.device)
        self._constants: dict[int, Tensor] = {}
        self._factors: dict[tuple[float, int], Tensor] = {}
        self._buffers: dict[tuple[str, int, torch.dtype], Tensor] = {}

    def take(self, name: str, rows: int, width: int, dtype: torch.dtype | None = None) -> Tensor:
        """The first `rows` rows of the buffer with this name and width. Its contents are the last user's."""
        dtype = dtype or self.kernels.dtype
        key = name, width, dtype
        if key not in self._buffers:
            self._buffers[key] = self.kernels.zeros(self.rows, width, dtype=dtype)
        if rows > self.rows:
            raise ValueError(f"{rows} rows of {name} do not fit a workspace of {self.rows}")
        return self._buffers[key][:rows]

    def take_many(self, name: str, rows: int, width: int, dtype: torch.dtype | None = None) -> Tensor:
        """`take`, with room for the rows of all replicas."""
        return self.take(name, -(-rows // self._replicas), self._replicas * width, dtype).view(-1, width)[:rows]

    def constant(self, value: int, rows: int) -> Tensor:
        if value not in self._constants:
            self._constants[value] = torch.full((self.rows,), value, dtype=torch.int32, device=self.kernels.device)
        return self._constants[value][:rows]

    def factors(self, value: float, rows: int, width: int = 1) -> Tensor:
        """Equal weights for `Kernels.mix`."""
        if (value, width) not in self._factors:
            shape = self._replicas * self.rows, width
            self._factors[value, width] = torch.full(shape, value, device=self.kernels.device)
        return self._factors[value, width][:rows]

    def cleared(self, name: str, rows: int, width: int) -> Tensor:
        out = self.take(name, rows, width)
        self.kernels.gather(self.take("zeros", 1, width), self.constant(0, rows), out)
        return out

    def copy(self, source: Tensor, out: Tensor) -> None:
        self.kernels.gather(source, self.counting[: len(out)], out)

    def add(self, source: Tensor, out: Tensor) -> None:
        self.kernels.mix(source, self.factors(1.0, len(out)), out, add=True)

    def scale(self, x: Tensor, factor: float) -> None:
        if factor != 1:
            self.kernels.mix(x, self.factors(factor, len(x)), x)

    def column(self, name: str, rows: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return self.take(name, rows, 1, dtype)[:, 0]
