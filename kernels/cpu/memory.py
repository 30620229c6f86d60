"""Anonymous memory: zeroed, aligned, and costing nothing until it is touched."""

import contextlib
import math
import mmap

import torch
from torch import Tensor

HUGE_PAGE = 2 * 2**20
SLAB = 32 * HUGE_PAGE
LINE = 64


def lazy_bytes(size: int, huge: bool = False) -> Tensor:
    region = mmap.mmap(-1, size + (HUGE_PAGE if huge else LINE), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if huge and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            region.madvise(mmap.MADV_HUGEPAGE)
    whole = torch.frombuffer(region, dtype=torch.uint8)
    start = -whole.data_ptr() % HUGE_PAGE if huge else 0
    return whole[start : start + size]


def lazy_zeros(shape: tuple[int, ...], dtype: torch.dtype, huge: bool = False) -> Tensor:
    return lazy_bytes(math.prod(shape) * dtype.itemsize, huge).view(dtype).view(shape)


class WeightStore:
    """Keeps weights end to end in huge pages, so that streaming them seldom misses the TLB."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def keep(self, tensor: Tensor) -> Tensor:
        """A contiguous copy."""
        size = tensor.numel() * tensor.element_size()
        if size > len(self._free):
            self._free = lazy_bytes(max(size, SLAB), huge=True)
        place, self._free = self._free[:size], self._free[-(-size // LINE) * LINE :]
        return place.view(tensor.dtype).view(tensor.shape).copy_(tensor)
