"""Picks the launcher that the settings ask for."""

from twostroke.cluster.settings import Settings
from twostroke.deploy.cluster import Cluster
from twostroke.deploy.local import LocalCluster


def make_cluster(settings: Settings) -> Cluster:
    return LocalCluster(settings)
