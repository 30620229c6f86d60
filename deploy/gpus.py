"""Hands a host's GPUs to its workers, without loading CUDA or ROCm."""

import contextlib
import dataclasses
import itertools
import os
import subprocess
from collections import Counter
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from twostroke.cluster.errors import UserError
from twostroke.cluster.settings import Settings
from twostroke.deploy.fit import deal_gpus
from twostroke.deploy.role import Role
from twostroke.deploy.supervisor.process import RoleSpec

CUDA, HIP, ROCR = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"
AMD_NODES, RENDER_DEVICES = Path("/sys/class/kfd/kfd/topology/nodes"), Path("/dev/dri")


def usable_gpus(settings: Settings) -> list[str]:
    """The entries of the variable that torch goes by; without one, every GPU that the driver lists."""
    if settings.device == "cpu":
        return []
    rocm = _torch_has_rocm()
    variable = next((name for name in ((HIP, ROCR, CUDA) if rocm else (CUDA,)) if name in os.environ), None)
    if variable is None:
        return _numbered(_count_amd_gpus() if rocm else _count_nvidia_gpus())
    entries = (entry.strip() for entry in os.environ[variable].split(","))
    # Like CUDA, stop at the first entry that names no device, such as -1 or Slurm's NoDevFiles.
    gpus = list(itertools.takewhile(lambda entry: entry.isdecimal() or entry.startswith(("GPU-", "MIG-")), entries))
    if settings.device == "cuda" and not gpus:
        raise UserError(f"--device cuda needs a GPU, but {variable} is {os.environ[variable]!r}")
    return _numbered(len(gpus)) if variable == ROCR else gpus  # HIP numbers those that ROCR leaves it from 0


def _numbered(count: int) -> list[str]:
    return [str(index) for index in range(count)]


def _torch_has_rocm() -> bool:
    """Neither the hardware nor the variables tell: many processors hold an AMD GPU, and Slurm sets both makers'."""
    torch = find_spec("torch")
    return bool(torch and torch.origin and (Path(torch.origin).parent / "lib" / "libtorch_hip.so").exists())


def _count_nvidia_gpus() -> int:
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return 0
    return sum(line.startswith("GPU ") for line in listing.splitlines())


def _count_amd_gpus() -> int:
    """The driver's nodes include the processors, and the GPUs that a container was not given."""
    count = 0
    for path in AMD_NODES.glob("*/properties"):
        with contextlib.suppress(OSError):
            node = dict(line.partition(" ")[::2] for line in path.read_text().splitlines())
            count += os.access(RENDER_DEVICES / f"renderD{node.get('drm_render_minor')}", os.R_OK | os.W_OK)
    return count


def place_workers(workers: Sequence[tuple[Role, str]], settings: Settings, gpus: Sequence[str]) -> list[RoleSpec]:
    """Give each (role, name) a GPU for each of its ranks here. When they run out, workers share their memory."""
    if not gpus:
        return [RoleSpec(role, name, settings) for role, name in workers]
    sizes = [settings.for_role(role).local_ranks for role, _ in workers]
    for (role, _), size in zip(workers, sizes):
        if size > len(gpus):
            flag = f"--{role}-tp" if getattr(settings, f"{role}_tp") else "--tp"
            each = "on each host of a worker" if settings.rank_hosts else "for each worker"
            raise UserError(f"{flag} {settings.layout(role).tp} needs {size} GPUs {each}, but {len(gpus)} are visible")
    dealt = deal_gpus(sizes, len(gpus))
    sharing = Counter(index for own in dealt for index in own)
    specs = []
    for (role, name), own in zip(workers, dealt):
        fraction = settings.gpu_memory_fraction / max(sharing[index] for index in own)
        spec = RoleSpec(role, name, dataclasses.replace(settings, gpu_memory_fraction=fraction))
        specs.append(on_gpus(spec, [gpus[index] for index in own]))
    return specs


def on_gpus(spec: RoleSpec, gpus: Sequence[str]) -> RoleSpec:
    variables = (CUDA, HIP) if _torch_has_rocm() else (CUDA,)
    return dataclasses.replace(spec, gpus=tuple(gpus), environment=dict.fromkeys(variables, ",".join(gpus)))
