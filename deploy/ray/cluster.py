"""A deployment whose workers Ray places by resources, and moves off a node that is lost."""

import contextlib
import dataclasses
import logging
import math
import signal
import time
from collections.abc import Iterator
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from twostroke.cluster.errors import UserError
from twostroke.cluster.settings import Settings
from twostroke.deploy.cluster import Cluster
from twostroke.deploy.ray.actors import Scale, connect
from twostroke.deploy.ray.placed import UNPLACED, Need, Placed
from twostroke.deploy.role import WORKER_ROLES, Role, hosts_of_worker, worker_names
from twostroke.deploy.supervisor.process import RoleSpec
from twostroke.deploy.supervisor.supervisor import STOP_MARGIN, WORKER_STOP_GRACE

log = logging.getLogger(__name__)

RETRY_AFTER = 30.0  # seconds before a worker that could not start is placed anew


class RayCluster(Cluster):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._connection = contextlib.ExitStack()
        self._roles: dict[str, Placed] = {}  # but those that the launcher runs itself
        self._leaving: dict[Placed, Any] = {}  # each with its call to `stop`
        self._to_restart: list[str] = []
        self._turn: Iterator[None] | None = None  # the restart of one role, a step at each `tend`
        self._restart_failure = ""
        self._counts = {"prefill": settings.prefill, "decode": settings.decode}
        self._scale: Any = None
        self._needs: dict[Role, Need] = {}
        self._demand: list[Any] = []  # placement groups, which stand for the workers until they are created

    def _prepare(self) -> None:
        on_sigterm = signal.getsignal(signal.SIGTERM)
        self._connection.enter_context(connect(str(self.settings.ray)))
        with contextlib.suppress(ValueError):  # Ray installs a handler that exits at once, but only on the main thread
            signal.signal(signal.SIGTERM, on_sigterm)

        settings = self.settings
        on_gpus = settings.device == "cuda" or (settings.device == "auto" and "GPU" in ray.cluster_resources())
        for role in WORKER_ROLES:
            hosts = hosts_of_worker(settings, role, max(_amounts("GPU")) if on_gpus else 0)
            ranks = settings.layout(role).tp // hosts
            self._needs[role] = (
                Need("GPU", ranks, hosts) if on_gpus else Need("CPU", ranks * (settings.threads or 1), hosts)
            )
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
            needs = self._workers_needs()
            if whole := [bundle for need in needs if need.hosts == 1 for bundle in need.bundles]:
                self._demand.append(ray.util.placement_group(whole))
            self._demand += [
                ray.util.placement_group(need.bundles, "STRICT_SPREAD") for need in needs if need.hosts > 1
            ]
        while shortage := self._shortage():
            if time.monotonic() > deadline:
                raise UserError(f"{shortage}; if nodes are still starting, raise --placement-timeout")
            time.sleep(0.5)

    def _workers_needs(self) -> list[Need]:
        """In the order in which they are placed: small ones would otherwise break up the room for a large one."""
        return [self._needs[role] for role, _ in self._wanted()]

    def _wanted(self) -> list[tuple[Role, str]]:
        return sorted(worker_names(**self._counts), key=lambda worker: -self._needs[worker[0]].each)

    def _shortage(self) -> str | None:
        needs = self._workers_needs()
        kind, amounts = needs[0].kind, _amounts(needs[0].kind)
        if fits(needs, amounts):
            return None
        return (
            f"{len(needs)} workers need {sum(need.each * need.hosts for need in needs)} {kind}s "
            f"({' or '.join(dict.fromkeys(map(str, needs)))} for each), "
            f"but the Ray cluster has {sum(amounts)} (by node: {', '.join(map(str, amounts))})"
        )

    def _other_hosts(self) -> list[str]:
        return [address for address in _addresses() if address != ray.util.get_node_ip_address()]

    def _start_on(self, host: str, spec: RoleSpec) -> None:
        self._roles[spec.name] = Placed(spec, node=host)

    def _start_workers(self, settings: Settings) -> None:
        self._worker_settings = settings
        for group in self._demand:
            ray.util.remove_placement_group(group)
        self._match_counts()
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self._wait(lambda: [] if self.supervisor.bound else ["router"])
        assert self.supervisor.bound
        options = {"name": self.supervisor.bound[0], "num_cpus": 0, "scheduling_strategy": here}
        self._scale = ray.remote(Scale).options(**options).remote(self._counts)

    def _match_counts(self) -> None:
        wanted = {name: role for role, name in self._wanted()}
        for name, placed in list(self._roles.items()):
            if placed.spec.role in WORKER_ROLES and name not in wanted:
                self._see_off(self._roles.pop(name))
        for placed, call in list(self._leaving.items()):
            if call is None or ray.wait([call], timeout=0)[0]:
                placed.remove()
                del self._leaving[placed]
        leaving = {placed.spec.name for placed in self._leaving}
        for name, role in wanted.items():
            if name not in self._roles and name not in leaving:
                self._roles[name] = Placed(RoleSpec(role, name, self._worker_settings), self._needs[role])

    def _see_off(self, placed: Placed) -> None:
        self._leaving[placed] = placed.stop(hand_on=True)

    def tend(self) -> list[str]:
        if self.url:
            self._read_scale()
        for placed in list(self._roles.values()):
            placed.refresh()
            self._deal_with_failure(placed)
        self._leave_lost_nodes()
        self._match_counts()
        waiting = super().tend() + [name for name, placed in self._roles.items() if not placed.state.ready]
        if self.supervisor.restart_failure or self._restart_failure:
            self._to_restart.clear()
        if self._turn and next(self._turn, "ended"):
            self._turn = None
        elif self._to_restart and not (self._turn or waiting or self._leaving or self.supervisor.restarting):
            self._turn = self._restart(self._to_restart.pop(0))
        return waiting

    def _leave_lost_nodes(self) -> None:
        """Ray moves a worker by itself, but not a router or a detokenizer, which is tied to its node."""
        silent = [placed for placed in self._roles.values() if placed.node and not placed.state.ready]
        alive = _addresses() if silent else []
        for placed in silent:
            if alive and placed.node not in alive:
                taken = [ray.util.get_node_ip_address()]
                taken += [other.node for other in self._roles.values() if other.spec.role == placed.spec.role]
                node = min(alive, key=taken.count)
                log.warning("%s is lost, so %s moves to %s", placed.node, placed.spec.name, node)
                placed.remove()
                self._start_on(node, placed.spec)

    def _phases(self) -> dict[str, str]:
        states = {name: placed.state for name, placed in self._roles.items()}
        return super()._phases() | {name: state.phase for name, state in states.items() if not state.ready}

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

    def _deal_with_failure(self, placed: Placed) -> None:
        """Before the cluster serves, a failure ends the launch. Later it must not end the other workers."""
        name, need, state, age = placed.spec.name, placed.need, placed.state, time.monotonic() - placed.created_at
        if self.url:
            if state.error and age > RETRY_AFTER:
                log.error("%s; placing %s anew", state.error, name)
                placed.remove()
                self._roles[name] = Placed(placed.spec, need, placed.node)
        elif state.error:
            raise UserError(state.error)
        elif state == UNPLACED and need.each and age > max(self.settings.placement_timeout, RETRY_AFTER):
            free, total = ray.available_resources().get(need.kind, 0), ray.cluster_resources().get(need.kind, 0)
            raise UserError(
                f"Ray did not place {name} in {age:.0f} s: it needs {need.each * need.hosts} {need.kind}s ({need}), "
                f"and {math.floor(free)} of the cluster's {total:g} are free"
            )

    def restart_in_turn(self) -> None:
        super().restart_in_turn()
        self._to_restart, self._restart_failure = list(self._roles), ""

    @property
    def restarting(self) -> bool:
        return super().restarting or bool(self._to_restart or self._turn)

    @property
    def restart_failure(self) -> str:
        return super().restart_failure or self._restart_failure

    def _restart(self, name: str) -> Iterator[None]:
        """A worker's successor takes spare resources if the cluster has them. Any other starts on the same hosts."""
        if (old := self._roles.get(name)) is None:
            return
        need = old.need
        if need.each and ray.available_resources().get(need.kind, 0) >= need.each * need.hosts:
            log.info("starting the successor of %s", name)
            new = Placed(old.spec, need)
            while not (new.state.ready or new.state.error or _is_left_out(new)):
                yield
                new.refresh()
            if new.state.ready and self._roles.get(name) is old:
                self._roles[name] = new
                self._see_off(old)
                while old in self._leaving:
                    yield
                return
            new.remove()
            if new.state != UNPLACED:
                self._restart_failure = new.state.error and f"the successor of {name} failed: {new.state.error}"
                return
        log.info("restarting %s where it is", name)
        old.restart()
        while self._roles.get(name) is old and old.state.restarting:
            yield
        self._restart_failure = old.state.restart_failure

    def _stop_routers(self, drain: bool) -> None:
        calls = self._stop_all([placed for placed in self._roles.values() if placed.spec.role == "router"])
        super()._stop_routers(drain)
        if calls and drain:
            ray.wait(calls, num_returns=len(calls), timeout=self.settings.drain_timeout + STOP_MARGIN)

    def stop(self, drain: bool = True) -> None:
        with self._connection:  # leaving Ray ends every actor, and with it its roles
            super().stop(drain)
            if calls := self._stop_all([placed for placed in self._roles.values() if placed.spec.role != "router"]):
                ray.wait(calls, num_returns=len(calls), timeout=WORKER_STOP_GRACE + 1)

    def _stop_all(self, roles: list[Placed]) -> list[Any]:
        return [call for placed in roles if (call := placed.stop(hand_on=False)) is not None]


def fits(needs: list[Need], amounts: list[int]) -> bool:
    """Whether nodes with these amounts hold the workers, each on the nodes that have most left."""
    left = list(amounts)
    for need in needs:
        left.sort(reverse=True)
        if len(left) < need.hosts or left[need.hosts - 1] < need.each:
            return False
        left[: need.hosts] = [amount - need.each for amount in left[: need.hosts]]
    return True


def _addresses() -> list[str]:
    return list(dict.fromkeys(node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]))


def _amounts(kind: str) -> list[int]:
    return [int(node["Resources"].get(kind, 0)) for node in ray.nodes() if node["Alive"]]


def _is_left_out(placed: Placed) -> bool:
    """Free resources may lie on too many nodes, or another job may have taken them."""
    return placed.state == UNPLACED and time.monotonic() - placed.created_at > RETRY_AFTER
