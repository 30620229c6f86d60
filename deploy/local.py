"""A whole deployment on this host."""

from twostroke.cluster.settings import Settings
from twostroke.deploy.cluster import Cluster
from twostroke.deploy.role import Role
from twostroke.deploy.supervisor.gpus import place_workers, usable_gpus


def worker_names(prefill: int, decode: int) -> list[tuple[Role, str]]:
    counts: dict[Role, int] = {"decode": decode, "prefill": prefill}
    return [(role, f"{role}-{index}") for role, count in counts.items() for index in range(count)]


class LocalCluster(Cluster):
    workers_are_local = True

    def _prepare(self) -> None:
        self._gpus = usable_gpus(self.settings)
        place_workers([], self.settings, self._gpus)

    def _start_workers(self, settings: Settings) -> None:
        for spec in place_workers(worker_names(settings.prefill, settings.decode), settings, self._gpus):
            self.supervisor.add(spec)
