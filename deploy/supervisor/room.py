"""Whether a role's successor can start on this host while the role still serves."""

import contextlib
import subprocess
from collections.abc import Sequence
from dataclasses import replace

import psutil

from twostroke.cluster.memory import host_memory
from twostroke.deploy.supervisor.process import RoleSpec

MARGIN = 1.25  # a start takes more memory than serving does


def successor_beside(spec: RoleSpec, pid: int, spare_gpus: Sequence[str]) -> RoleSpec | None:
    """What to start beside the process `pid`, which runs `spec`. None if there is no room."""
    if MARGIN * _private_bytes(pid) > _free_bytes():
        return None
    if not spec.gpus:
        return spec
    fraction = spec.settings.gpu_memory_fraction
    if not spec.settings.rank_hosts:  # on its other hosts, the ranks would take the same GPUs again
        # Another job may have a GPU that none of our roles has.
        idle = [gpu for gpu in spare_gpus if all(free >= fraction * total for free, total in _gpu_memory([gpu]))]
        if len(gpus := tuple(idle[: len(spec.gpus)])) == len(spec.gpus):
            return replace(spec, gpus=gpus, environment=dict.fromkeys(spec.environment, ",".join(gpus)))
    memory = _gpu_memory(spec.gpus)
    return spec if memory and all(free >= min(fraction * total, total - free) for free, total in memory) else None


def _private_bytes(pid: int | None) -> int:
    """Of a process and all beneath it, without the files that they map, as they do packed weights."""
    size = 0
    with contextlib.suppress(psutil.Error):
        parent = psutil.Process(pid)
        for process in (parent, *parent.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                info = process.memory_info()
                size += info.rss - getattr(info, "shared", 0)
    return size


def _free_bytes() -> int:
    return min(psutil.virtual_memory().available, host_memory(swap=False) - _private_bytes(None))


def _gpu_memory(gpus: Sequence[str]) -> list[tuple[int, int]]:
    """What is free of each, and its total. Empty if NVIDIA's driver doesn't say."""
    query = [
        "nvidia-smi",
        f"--id={','.join(gpus)}",
        "--query-gpu=memory.free,memory.total",
        "--format=csv,noheader,nounits",
    ]
    with contextlib.suppress(OSError, subprocess.SubprocessError, ValueError):
        lines = subprocess.run(query, capture_output=True, text=True, timeout=10, check=True).stdout.splitlines()
        return [(int(free), int(total)) for free, total in (line.split(",") for line in lines)]
    return []
