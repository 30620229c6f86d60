"""The collectives between one worker's ranks."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from twostroke.kernels.interface import Kernels


class Ranks:
    """`host` is a Gloo group, and `gpus` an NCCL group where the ranks have GPUs. One rank alone needs neither."""

    def __init__(self, rank: int = 0, size: int = 1, host: Any = None, gpus: Any = None, ordered: bool = True) -> None:
        self.rank, self.size, self.first = rank, size, rank == 0
        self._host, self._group = host, gpus or host
        # A library's all-reduce adds each part of a buffer in another order, so a row's sum would depend on its batch.
        self._ordered = ordered and size > 2

    def sum(self, kernels: Kernels, x: Tensor) -> None:
        """Replace contiguous `x` by its sum over the ranks, the same bits on each."""
        if self.size > 1:
            kernels.call(partial(self._sum, x))

    def join(self, kernels: Kernels, own: Tensor, out: Tensor) -> None:
        """Put the ranks' equal runs of columns side by side in `out`, which may end before the last does."""
        kernels.call(partial(self._join, own, out))

    def broadcast(self, x: Tensor) -> None:
        """Give every rank the first one's contiguous `x`."""
        self._group.broadcast([x]).wait()

    def least(self, value: int) -> int:
        return min(self.collect(value))

    def collect(self, value: int) -> list[int]:
        """Each rank's value."""
        if self.size == 1:
            return [value]
        return [int(part) for part in self._gather(self._host, torch.tensor([value]))]

    def _sum(self, x: Tensor) -> None:
        if not self._ordered:
            self._group.allreduce([x]).wait()
            return
        total, *others = self._gather(self._group, x)
        total = total.float()
        for part in others:
            total += part
        x.copy_(total)

    def _join(self, own: Tensor, out: Tensor) -> None:
        parts = self._gather(self._group, own.contiguous())
        for part, columns in zip(parts, out.split(own.shape[1], dim=1), strict=False):
            columns.copy_(part[:, : columns.shape[1]])

    def _gather(self, group: Any, x: Tensor) -> list[Tensor]:
        parts = list(x.new_empty(self.size, *x.shape))
        group.allgather([parts], [x]).wait()
        return parts


ALONE = Ranks()
