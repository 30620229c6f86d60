"""Picks the kind of cluster that the settings ask for."""

import importlib.util
import os

from twostroke.cluster.errors import UserError
from twostroke.cluster.settings import Settings
from twostroke.deploy.cluster import Cluster, LocalCluster
from twostroke.deploy.slurm.cluster import SlurmCluster


def require_ray() -> None:
    if importlib.util.find_spec("ray") is None:
        raise UserError("Ray is not installed; install twostroke with its `ray` extra: pip install '.[ray]'")
    # Read as Ray is imported. By default it folds like lines of different workers into one, and colours log files.
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")
    os.environ.setdefault("RAY_COLOR_PREFIX", "0")


def make_cluster(settings: Settings) -> Cluster:
    if settings.slurm:
        return SlurmCluster(settings)
    if settings.ray:
        require_ray()
        from twostroke.deploy.ray.cluster import RayCluster

        return RayCluster(settings)
    return LocalCluster(settings)
