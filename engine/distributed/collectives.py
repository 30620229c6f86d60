"""The collectives between one worker's ranks."""

import os
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from twostroke.cluster.settings import Settings
from twostroke.kernels.interface import Kernels


class Ranks:
    """`host` is a Gloo group, and `gpus` an NCCL group where the ranks have GPUs. One rank alone needs neither."""

    def __init__(self, rank: int = 0, size: int = 1, host: Any = None, gpus: Any = None, ordered: bool = True) -> None:
        self.rank, self.size, self.first = rank, size, rank == 0
        self._host, self._group = host, gpus or host
        # A library's all-reduce adds each part of a buffer in another order, so a row's sum would depend on its batch.
        self._ordered = ordered and size > 2

    def all_reduce(self, kernels: Kernels, x: Tensor) -> None:
        """Replace contiguous `x` by its sum over the ranks, the same bits on each."""
        if self.size > 1:
            kernels.call(partial(self._all_reduce, x))

    def all_gather(self, kernels: Kernels, own: Tensor, out: Tensor) -> None:
        """Put the ranks' equal runs of columns side by side in `out`, which may end before the last does."""
        kernels.call(partial(self._all_gather, own, out))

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

    def _all_reduce(self, x: Tensor) -> None:
        if not self._ordered:
            self._group.allreduce([x]).wait()
            return
        total, *others = self._gather(self._group, x)
        total = total.float()
        for part in others:
            total += part
        x.copy_(total)

    def _all_gather(self, own: Tensor, out: Tensor) -> None:
        parts = self._gather(self._group, own.contiguous())
        for part, columns in zip(parts, out.split(own.shape[1], dim=1), strict=False):
            columns.copy_(part[:, : columns.shape[1]])

    def _gather(self, group: Any, x: Tensor) -> list[Tensor]:
        parts = list(x.new_empty(self.size, *x.shape))
        group.allgather([parts], [x]).wait()
        return parts


ALONE = Ranks()


def init_group(settings: Settings, rank: int, place: str, on_gpu: bool) -> Ranks:
    """Form groups of the worker's own, through a file at `place` that is not needed afterwards."""
    store, timeout = dist.FileStore(place, -1), timedelta(seconds=settings.start_timeout)
    store.set_timeout(timeout)
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    options._timeout, options._threads = timeout, 1
    host = dist.ProcessGroupGloo(dist.PrefixStore("host", store), rank, settings.tp, options)  # type: ignore[call-overload]
    gpus = _init_gpu_group(dist.PrefixStore("gpus", store), rank, settings.tp, timeout) if on_gpu else None
    ranks = Ranks(rank, settings.tp, host, gpus, ordered=settings.reproducible or not on_gpu)
    ranks.collect(rank)  # once this returns, every rank has done with the file
    return ranks


def _init_gpu_group(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    os.environ.setdefault("TORCH_NCCL_ENABLE_MONITORING", "0")  # it polls the store
    torch.cuda.set_device(rank)
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    group: Any = dist.ProcessGroupNCCL(store, rank, size, options)
    # NCCL connects at its first collective, which must not be one that a CUDA graph is capturing.
    group.allreduce([torch.zeros(1, device=torch.device("cuda", rank))]).wait()
    torch.cuda.synchronize()
    return group
