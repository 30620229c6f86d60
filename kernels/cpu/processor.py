"""What the processor offers. NUMBA_CPU_NAME and NUMBA_CPU_FEATURES narrow it, as they do for Numba itself."""

import os
import platform
from pathlib import Path

from llvmlite import binding
from numba import config


def _features() -> frozenset[str]:
    listed = config.CPU_FEATURES
    if listed is None and config.CPU_NAME is not None:
        # Numba would add the host's features to the named processor's; the name alone is what was asked for.
        listed = config.CPU_FEATURES = ""
    if listed is None:
        listed = binding.get_host_cpu_features().flatten()
    return frozenset(feature[1:] for feature in listed.split(",") if feature.startswith("+"))


FEATURES = _features()
NAME = f"{platform.machine()}/{config.CPU_NAME or binding.get_host_cpu_name()}"

# A tile's sums must fit the vector registers, beside two vectors of weights and one input.
LANES, TILE = (16, 12) if "avx512bw" in FEATURES else (8, 6)
PANEL = 2 * LANES

HAS_BF16_DOT = LANES == 16 and "avx512bf16" in FEATURES
FAST_BF16_DOT = HAS_BF16_DOT and "sse4a" in FEATURES  # AMD's doubles the rate of float32; Intel's does not
HAS_INT8_DOT = ("avx512vnni" if LANES == 16 else "avxvnni") in FEATURES
IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
HAS_INT16_DOT = IS_X86 and not HAS_INT8_DOT  # pmaddwd, at up to twice the rate of float32
# The dot product of unsigned codes with int8 inputs, if there is one
_X86_BYTE_DOT = "vnni" if HAS_INT8_DOT else "maddubs" if "avx2" in FEATURES else ""
BYTE_DOT = _X86_BYTE_DOT if IS_X86 else "sdot" if "dotprod" in FEATURES else ""


def allowed_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def quota_cores(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int | None:
    """Whole cores that the tightest cgroup above this process allows, in either cgroup version."""
    try:
        groups = [Path(line.split(":", 2)[2].lstrip("/")) for line in membership.read_text().splitlines()]
    except (OSError, IndexError):
        return None
    quotas = []
    for group in {parent for own in groups for parent in (own, *own.parents)}:
        old = root / "cpu" / group
        for files in ([root / group / "cpu.max"], [old / "cpu.cfs_quota_us", old / "cpu.cfs_period_us"]):
            try:
                quota, period = map(int, " ".join(file.read_text() for file in files).split())
            except (OSError, ValueError):  # no such controller, or "max"
                continue
            if quota > 0:
                quotas.append(max(1, round(quota / period)))
    return min(quotas, default=None)


def usable_cores() -> int:
    cores = len(allowed_cores())
    return min(cores, quota_cores() or cores)
