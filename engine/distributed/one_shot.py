"""A small all-reduce as one kernel, in which each rank reads the others' memory: torch's symmetric memory.

Every rank adds in the order of the ranks, so all get the same bits. `--reproducible` has no all-reduce.
"""

import logging
from collections.abc import Callable
from itertools import permutations

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric
from torch import Tensor

log = logging.getLogger(__name__)

MOST_BYTES = 256 * 2**10  # beyond this, reading every rank's copy costs more than NCCL's longer start
VECTOR_BYTES = 16
DTYPES = torch.bfloat16, torch.float32  # torch has no kernel for float16


class OneShot:
    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self._name = group.group_name
        self._shared = symmetric.empty(MOST_BYTES, dtype=torch.uint8, device=device)
        symmetric.rendezvous(self._shared, group)

    def takes(self, x: Tensor) -> bool:
        aligned = x.nbytes % VECTOR_BYTES == 0 and x.storage_offset() * x.itemsize % VECTOR_BYTES == 0
        return x.dtype in DTYPES and x.nbytes <= MOST_BYTES and aligned

    def __call__(self, x: Tensor) -> None:
        shared = self._shared[: x.nbytes].view(x.dtype).view_as(x)
        torch.ops.symm_mem.one_shot_all_reduce_copy_out(shared, x, "sum", self._name, x)


def open_one_shot(group: dist.ProcessGroup, device: torch.device, least: Callable[[int], int]) -> OneShot | None:
    """None on every rank unless it adds a trial rightly on all. `least` gives the least of the ranks' values."""
    rank, size = group.rank(), group.size()
    if torch.version.hip or not all(torch.cuda.can_device_access_peer(*pair) for pair in permutations(range(size), 2)):
        return None
    one_shot, trial = None, torch.full((1024,), rank + 1, dtype=torch.bfloat16, device=device)
    try:
        one_shot = OneShot(group, device)
    except RuntimeError as error:
        log.info("all-reduces go through NCCL alone: %.200s", error)
    if not least(one_shot is not None) or one_shot is None:  # its kernel would wait for a rank that has none
        return None
    one_shot(trial)
    if not least(bool((trial == size * (size + 1) // 2).all())):
        return None
    log.info("small all-reduces go through symmetric memory")
    return one_shot
