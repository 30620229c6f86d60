"""Picks the launcher that the settings ask for."""

import importlib.util

from twostroke.cluster.errors import UserError
from twostroke.cluster.settings import Settings
from twostroke.deploy.cluster import Cluster
from twostroke.deploy.local import LocalCluster
from twostroke.deploy.slurm_cluster import SlurmCluster


def require_ray() -> None:
    if importlib.util.find_spec("ray") is None:
        raise UserError("Ray is not installed; install twostroke with its `ray` extra: pip install '.[ray]'")


def make_cluster(settings: Settings) -> Cluster:
    if settings.slurm:
        return SlurmCluster(settings)
    if settings.ray:
        require_ray()
        from twostroke.deploy.ray_cluster import RayCluster

        return RayCluster(settings)
    return LocalCluster(settings)
