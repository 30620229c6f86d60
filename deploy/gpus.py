"""Hands a host's GPUs to its workers, without loading CUDA."""

import dataclasses
import itertools
import os
import subprocess
from collections.abc import Sequence

from twostroke.cluster.errors import UserError
from twostroke.cluster.settings import Settings
from twostroke.deploy.role import Role
from twostroke.deploy.supervisor.process import RoleSpec

VISIBLE = "CUDA_VISIBLE_DEVICES"


def usable_gpus(settings: Settings) -> list[str]:
    """The entries of CUDA_VISIBLE_DEVICES; without it, every GPU that the driver lists."""
    if settings.device == "cpu":
        return []
    if VISIBLE not in os.environ:
        return _installed_gpus()
    entries = (entry.strip() for entry in os.environ[VISIBLE].split(","))
    # Like CUDA, stop at the first entry that names no device, such as -1 or Slurm's NoDevFiles.
    gpus = list(itertools.takewhile(lambda entry: entry.isdecimal() or entry.startswith(("GPU-", "MIG-")), entries))
    if settings.device == "cuda" and not gpus:
        raise UserError(f"--device cuda needs a GPU, but {VISIBLE} is {os.environ[VISIBLE]!r}")
    return gpus


def _installed_gpus() -> list[str]:
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    return [str(index) for index in range(sum(line.startswith("GPU ") for line in listing.splitlines()))]


def place_workers(workers: Sequence[tuple[Role, str]], settings: Settings, gpus: Sequence[str]) -> list[RoleSpec]:
    """Give each (role, name) its own `tp` GPUs. When they run out, workers share GPUs and split their memory."""
    if not gpus:
        return [RoleSpec(role, name, settings) for role, name in workers]
    groups = len(gpus) // settings.tp
    if groups == 0:
        raise UserError(f"--tp {settings.tp} needs {settings.tp} GPUs for each worker, but {len(gpus)} are visible")
    specs = []
    for index, (role, name) in enumerate(workers):
        group = index % groups
        sharing = len(range(group, len(workers), groups))
        share = dataclasses.replace(settings, gpu_memory_fraction=settings.gpu_memory_fraction / sharing)
        own = gpus[group * settings.tp : (group + 1) * settings.tp]
        specs.append(RoleSpec(role, name, share, {VISIBLE: ",".join(own)}))
    return specs
