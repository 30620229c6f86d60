"""Scratch buffers at fixed addresses, which is what lets a step be recorded and replayed."""

import torch
from torch import Tensor

from twostroke.kernels.interface import Kernels


class Workspace:
    def __init__(self, kernels: Kernels, rows: int) -> None:
        self.kernels = kernels
        self.rows = rows
        self.counting = torch.arange(rows + 1, dtype=torch.int32, device=kernels.device)
        self._constants: dict[int, Tensor] = {}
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

    def constant(self, value: int, rows: int) -> Tensor:
        if value not in self._constants:
            self._constants[value] = torch.full((self.rows,), value, dtype=torch.int32, device=self.kernels.device)
        return self._constants[value][:rows]

    def column(self, name: str, rows: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return self.take(name, rows, 1, dtype)[:, 0]
