"""The collectives between one worker's ranks. Those that take `kernels` are part of a step's recording."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from twostroke.cluster.parallel import ParallelLayout
from twostroke.cluster.settings import Settings
from twostroke.kernels.interface import Kernels

if TYPE_CHECKING:
    from twostroke.engine.distributed.one_shot import OneShot


class Ranks:
    """`host` is a Gloo group, and `gpus` an NCCL group where the ranks have GPUs. One rank alone needs neither.

    If they are `exact`, ranks split outputs and never a sum, so together they give the bits of a single rank.
    """

    def __init__(
        self,
        rank: int = 0,
        layout: ParallelLayout = ParallelLayout(),
        host: Any = None,
        gpus: Any = None,
        exact: bool = True,
    ) -> None:
        self.rank, self.size, self.first, self.layout, self.exact = rank, layout.tp, rank == 0, layout, exact
        self._host, self._group = host, gpus or host
        self.one_shot: OneShot | None = None

    @classmethod
    def of(cls, settings: Settings, rank: int, host: Any = None, gpus: Any = None) -> "Ranks":
        gpu_kernels = gpus is not None or settings.kernels == "gpu"
        return cls(rank, settings.layout(), host, gpus, exact=settings.reproducible or not gpu_kernels)

    @property
    def of_request(self) -> "Ranks":
        """Those that share a request's KV, and all the weights but the routed experts."""
        return ALONE if self.layout.dp_attention else self

    def all_reduce(self, kernels: Kernels, x: Tensor) -> None:
        """Replace contiguous `x` by its sum over the ranks: the same bits on each, but they depend on the batch."""
        if self.size > 1:
            kernels.call(partial(self._all_reduce, x))

    def all_gather(self, kernels: Kernels, own: Tensor, out: Tensor, widths: Sequence[int] = ()) -> None:
        """Put the ranks' columns side by side in `out`. Without `widths` they are equal, and `out` may end early."""
        if len(set(widths)) > 1:
            kernels.call(partial(self.exchange, [own] * self.size, out.split(list(widths), dim=1)))
        else:
            kernels.call(partial(self._gather_columns, own, out))

    def gather_rows(self, own: Tensor, out: Tensor) -> None:
        """Put the ranks' equal runs of rows one after another in contiguous `out`."""
        self._group._allgather_base(out, own.contiguous()).wait()

    def gathered(self, own: Tensor) -> Tensor:
        """[ranks, *own.shape]"""
        out = own.new_empty(self.size, *own.shape)
        self.gather_rows(own.flatten(), out.view(-1))
        return out

    def all_to_all(self, x: Tensor, out: Tensor) -> None:
        """Both are contiguous, with an equal run of rows for each rank: to it in `x`, and from it in `out`."""
        self._group.alltoall_base(out, x, [], []).wait()

    def swap(self, sent: Sequence[Tensor], sizes: Sequence[int]) -> Sequence[Tensor]:
        """Send each rank its tensor, and get one from each: flat, with so many elements."""
        out = sent[0].new_empty(sum(sizes))
        flat = torch.cat([each.flatten() for each in sent])
        self._group.alltoall_base(out, flat, list(sizes), [each.numel() for each in sent]).wait()
        return out.split(list(sizes))

    def exchange(self, sent: Sequence[Tensor], into: Sequence[Tensor]) -> None:
        """`swap`, into tensors of any strides."""
        for out, found in zip(into, self.swap(sent, [each.numel() for each in into]), strict=True):
            out.copy_(found.view(out.shape))

    def broadcast(self, x: Tensor) -> None:
        """Give every rank the first one's contiguous `x`."""
        self._group.broadcast([x]).wait()

    def least(self, value: int) -> int:
        return min(self.collect(value))

    def collect(self, value: int) -> list[int]:
        """Each rank's value."""
        if self.size == 1:
            return [value]
        values = torch.empty(self.size, dtype=torch.int64)
        self._host._allgather_base(values, torch.tensor([int(value)])).wait()
        return values.tolist()

    def _all_reduce(self, x: Tensor) -> None:
        if self.one_shot and self.one_shot.takes(x):
            self.one_shot(x)
        else:
            self._group.allreduce([x]).wait()

    def _gather_columns(self, own: Tensor, out: Tensor) -> None:
        parts, width = self.gathered(own), own.shape[1]
        if out.shape[1] == self.size * width:
            out.unflatten(1, (self.size, width)).copy_(parts.transpose(0, 1))
            return
        for part, columns in zip(parts, out.split(width, dim=1), strict=False):
            columns.copy_(part[:, : columns.shape[1]])


ALONE = Ranks()
