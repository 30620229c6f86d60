"""How much memory the host allows, and giving back what a process needed only to start."""

import contextlib
import ctypes
import gc
import math
from pathlib import Path

import psutil


def host_memory(swap: bool = True, root: Path = Path("/")) -> int:
    """All the bytes that this process and its children could ever have: the host's, or its container's."""
    memory = min(psutil.virtual_memory().total, _limit(root, "memory.max"), _limit(root, "memory.limit_in_bytes"))
    if not swap:
        return int(memory)
    swapped = min(psutil.swap_memory().total, _limit(root, "memory.swap.max"))
    return int(min(memory + swapped, _limit(root, "memory.memsw.limit_in_bytes")))


def _limit(root: Path, name: str) -> float:
    """The least in this process's cgroup and those above it, of version 1 or 2. A container may see only the top."""
    least = math.inf
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controller, path = line.split(":", 2)
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents) if controller in ("", "memory") else ():
                with contextlib.suppress(OSError, ValueError):  # it may say "max"
                    least = min(least, int((root / "sys/fs/cgroup" / controller / folder / name).read_text()))
    return least


def return_freed_memory() -> None:
    """glibc keeps freed memory for reuse, and the temporaries of loading add up to a good part of a second copy."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def settle() -> None:
    """For a process that is ready. What it holds now is spared later collections, which would stall its streams."""
    gc.collect()
    return_freed_memory()
    gc.freeze()
