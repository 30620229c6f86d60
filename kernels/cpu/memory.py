"""Anonymous memory: zeroed, aligned, and costing nothing until it is touched."""

import contextlib
import math
import mmap
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

HUGE_PAGE = 2 * 2**20
SLAB = 32 * HUGE_PAGE
LINE = 64


def lazy_bytes(size: int, huge: bool = False) -> Tensor:
    """A huge page is paid for whole, so the first bytes, which may be all that are ever used, are in small ones."""
    return _aligned(_region(size, huge, small=HUGE_PAGE), huge)[:size]


def _region(size: int, huge: bool, small: int = 0) -> mmap.mmap:
    region = mmap.mmap(-1, size + (HUGE_PAGE if huge else LINE), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if huge and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            region.madvise(mmap.MADV_HUGEPAGE, small + mmap.PAGESIZE if small else 0)
    return region


def _aligned(region: mmap.mmap, huge: bool) -> Tensor:
    whole = torch.frombuffer(region, dtype=torch.uint8)
    return whole[-whole.data_ptr() % HUGE_PAGE if huge else 0 :]


def lazy_zeros(shape: tuple[int, ...], dtype: torch.dtype, huge: bool = False) -> Tensor:
    return lazy_bytes(math.prod(shape) * dtype.itemsize, huge).view(dtype).view(shape)


class WeightStore:
    """Keeps weights end to end in huge pages, so that streaming them seldom misses the TLB."""

    def __init__(self) -> None:
        self._slab: Callable[[], mmap.mmap | None] = lambda: None  # weak, so that it goes with its last weight
        self._used = 0

    def keep(self, tensor: Tensor) -> Tensor:
        """A contiguous copy."""
        size, slab = tensor.nbytes, self._slab()
        if slab is None or self._used + size > len(slab) - HUGE_PAGE:
            slab = _region(max(size, SLAB), huge=True)
            self._slab, self._used = weakref.ref(slab), 0
        place = _aligned(slab, huge=True)[self._used :][:size]
        self._used += -(-size // LINE) * LINE
        return place.view(tensor.dtype).view(tensor.shape).copy_(tensor)
