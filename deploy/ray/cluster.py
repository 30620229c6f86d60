"""A deployment whose workers Ray places by resources, and moves off a node that is lost."""

import contextlib
import dataclasses
import logging
import math
import signal
import time
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from twostroke.cluster.errors import UserError
from twostroke.cluster.settings import Settings
from twostroke.deploy.cluster import Cluster
from twostroke.deploy.config import changed_values
from twostroke.deploy.ray.actors import Scale, WorkerHost, connect
from twostroke.deploy.role import Role, worker_names
from twostroke.deploy.supervisor.supervisor import WORKER_STOP_GRACE

log = logging.getLogger(__name__)

RETRY_AFTER = 30.0  # seconds before a worker that could not start is placed anew


@dataclass
class _HostHandle:
    """A `WorkerHost`, and what it last said."""

    actor: Any
    created_at: float = field(default_factory=time.monotonic)
    question: Any = None  # the call to `state` that is under way
    placed: bool = False
    ready: bool = False
    error: str | None = None

    def refresh(self) -> None:
        """Take in the last answer and ask again, without waiting."""
        if self.question is not None and not ray.wait([self.question], timeout=0)[0]:
            return
        if self.question is not None:
            try:
                self.ready, self.error = ray.get(self.question)
                self.placed = True
            except ray.exceptions.ActorDiedError as error:  # for good: Ray restarts it in every other case
                self.ready, self.error = False, str(error).strip().splitlines()[-1]
            except ray.exceptions.RayError:
                self.ready = False
        self.question = self.actor.state.remote()


class RayCluster(Cluster):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._connection = contextlib.ExitStack()
        self._workers: dict[str, _HostHandle] = {}
        self._leaving: dict[str, tuple[Any, Any]] = {}  # name: (actor, its call to `stop`)
        self._to_restart: list[str] = []
        self._counts = {"prefill": settings.prefill, "decode": settings.decode}
        self._scale: Any = None
        self._need: dict[str, int] = {}
        self._demand: Any = None  # a placement group, which stands for the workers until they are created

    def _prepare(self) -> None:
        on_sigterm = signal.getsignal(signal.SIGTERM)
        self._connection.enter_context(connect(str(self.settings.ray)))
        with contextlib.suppress(ValueError):  # Ray installs a handler that exits at once, but only on the main thread
            signal.signal(signal.SIGTERM, on_sigterm)

        settings = self.settings
        on_gpus = settings.device == "cuda" or (settings.device == "auto" and "GPU" in ray.cluster_resources())
        self._need = {"GPU": settings.tp} if on_gpus else {"CPU": settings.tp * (settings.threads or 1)}
        self.settings = dataclasses.replace(
            settings,
            device="cuda" if on_gpus else "cpu",
            advertise=settings.advertise or ray.util.get_node_ip_address(),
        )
        deadline = time.monotonic() + settings.placement_timeout
        if shortage := self._shortage():
            log.info("waiting up to %g s for more nodes: %s", settings.placement_timeout, shortage)
            # An autoscaler adds nodes for a pending group. `request_resources` would do too, but it replaces the
            # requests of other jobs, and keeps its nodes running if this process is killed.
            self._demand = ray.util.placement_group([self._need] * sum(self._counts.values()))
        while shortage := self._shortage():
            if time.monotonic() > deadline:
                raise UserError(f"{shortage}; if nodes are still starting, raise --placement-timeout")
            time.sleep(0.5)

    def _shortage(self) -> str | None:
        ((kind, each),) = self._need.items()
        amounts = [int(node["Resources"].get(kind, 0)) for node in ray.nodes() if node["Alive"]]
        workers = sum(self._counts.values())
        if sum(amount // each for amount in amounts) >= workers:
            return None
        return (
            f"{workers} workers need {workers * each} {kind}s ({each} on one node for each), "
            f"but the Ray cluster has {sum(amounts)} (by node: {', '.join(map(str, amounts))})"
        )

    def _start_workers(self, settings: Settings) -> None:
        self._values = changed_values(settings)
        if self._demand is not None:
            ray.util.remove_placement_group(self._demand)
        self._match_counts()
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self._wait(lambda: [] if self.supervisor.bound else ["router"])
        assert self.supervisor.bound
        options = {"name": self.supervisor.bound[0], "num_cpus": 0, "scheduling_strategy": here}
        self._scale = ray.remote(Scale).options(**options).remote(self._counts)

    def _create(self, role: Role, name: str) -> _HostHandle:
        resources = {"num_cpus": self._need.get("CPU", 0), "num_gpus": self._need.get("GPU", 0)}
        host = ray.remote(WorkerHost).options(**resources, max_restarts=-1, scheduling_strategy="SPREAD")
        return _HostHandle(host.remote(role, name, self._values))

    def _match_counts(self) -> None:
        wanted = {name: role for role, name in worker_names(**self._counts)}
        for name in self._workers.keys() - wanted.keys():
            worker = self._workers.pop(name)
            self._leaving[name] = (worker.actor, worker.actor.stop.remote(True) if worker.ready else None)
        for name, (actor, call) in list(self._leaving.items()):
            if call is None or ray.wait([call], timeout=0)[0]:
                ray.kill(actor)
                del self._leaving[name]
        for name, role in wanted.items():
            if name not in self._workers and name not in self._leaving:
                self._workers[name] = self._create(role, name)

    def tend(self) -> list[str]:
        if self.url:
            self._read_scale()
        for name, worker in list(self._workers.items()):
            worker.refresh()
            self._deal_with_failure(name, worker)
        self._match_counts()
        waiting = super().tend() + [name for name, worker in self._workers.items() if not worker.ready]
        if self._to_restart and not waiting and (next_up := self._workers.get(self._to_restart.pop(0))):
            next_up.actor.restart.remote()
            next_up.ready, next_up.question = False, None
        return waiting

    def _read_scale(self) -> None:
        try:
            counts = ray.get(self._scale.update.remote({}), timeout=5)
        except ray.exceptions.GetTimeoutError:
            return
        except ray.exceptions.RayError:  # it lives on this node, so Ray has stopped here
            raise UserError("the Ray cluster has stopped") from None
        if counts != self._counts:
            self._counts = counts
            log.info("scaling to %(prefill)d prefill and %(decode)d decode workers", counts)
            if shortage := self._shortage():
                log.warning("%s; the rest start when nodes join", shortage)

    def _deal_with_failure(self, name: str, worker: _HostHandle) -> None:
        """Before the cluster serves, a failure ends the launch. Later it must not end the other workers."""
        age = time.monotonic() - worker.created_at
        if self.url:
            if worker.error and age > RETRY_AFTER:
                log.error("%s; placing %s anew", worker.error, name)
                ray.kill(self._workers.pop(name).actor)
        elif worker.error:
            raise UserError(worker.error)
        elif not worker.placed and age > max(self.settings.placement_timeout, RETRY_AFTER):
            ((kind, each),) = self._need.items()
            free, total = ray.available_resources().get(kind, 0), ray.cluster_resources().get(kind, 0)
            raise UserError(
                f"Ray did not place {name} in {age:.0f} s: it needs {each} {kind}s on one node, "
                f"and {math.floor(free)} of the cluster's {total:g} are free"
            )

    def restart_in_turn(self) -> None:
        super().restart_in_turn()
        self._to_restart = list(self._workers)

    def stop(self, drain: bool = True) -> None:
        with self._connection:  # leaving Ray ends every actor, and with it its worker
            super().stop(drain)
            if calls := [worker.actor.stop.remote(False) for worker in self._workers.values() if worker.ready]:
                ray.wait(calls, num_returns=len(calls), timeout=WORKER_STOP_GRACE + 1)
