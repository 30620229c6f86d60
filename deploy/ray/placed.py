"""A role as the launcher sees it under Ray: an actor, and for a worker that spans hosts one more on each other host."""

import dataclasses
import time
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from twostroke.deploy.config import changed_values
from twostroke.deploy.ray.actors import RoleHost
from twostroke.deploy.supervisor.process import NodeState, RoleSpec

UNPLACED = NodeState(phase="waiting for Ray to place it")


@dataclass(frozen=True)
class Need:
    """What a role reserves."""

    kind: str = "CPU"  # or GPU
    each: int = 0  # on each of its hosts
    hosts: int = 1

    @property
    def bundles(self) -> list[dict[str, float]]:
        return [{self.kind: self.each}] * self.hosts

    def __str__(self) -> str:
        return f"{self.each} on one node" if self.hosts == 1 else f"{self.each} on each of {self.hosts} nodes"


class _Actor:
    """A `RoleHost`, and what it last said."""

    def __init__(self, spec: RoleSpec, need: Need, strategy: Any, node: str = "") -> None:
        resources: dict[str, Any] = {"num_cpus": 0, f"num_{need.kind.lower()}s": need.each}
        if node:  # Ray gives each node this resource. Its node affinity gives way if a node has only just joined.
            resources["resources"] = {f"node:{node}": 0.001}
        host = ray.remote(RoleHost).options(**resources, max_restarts=-1, scheduling_strategy=strategy)
        self.handle: Any = host.remote(spec.role, spec.name, changed_values(spec.settings))
        self.state = UNPLACED
        self._question: Any = None  # the call to `state` that is under way

    def refresh(self) -> None:
        """Take in the last answer and ask again, without waiting."""
        if self._question is not None and not ray.wait([self._question], timeout=0)[0]:
            return
        if self._question is not None:
            try:
                self.state = ray.get(self._question)
            except ray.exceptions.ActorDiedError as error:  # for good: Ray restarts it in every other case
                self.state = NodeState(error=str(error).strip().splitlines()[-1])
            except ray.exceptions.RayError:
                self.state = NodeState()
        self._question = self.handle.state.remote()

    def restart(self) -> None:
        self.handle.restart.remote()
        self.state, self._question = dataclasses.replace(self.state, restarting=True), None


class Placed:
    def __init__(self, spec: RoleSpec, need: Need = Need(), node: str = "") -> None:
        """With `node`, an IP address, it runs only there."""
        self.spec, self.need, self.node = spec, need, node
        self.created_at = time.monotonic()
        self._group: Any = None
        self._first: _Actor | None = None
        self._others: list[_Actor] = []
        self._rank_hosts: tuple[str, ...] = ()
        if need.hosts == 1:
            self._first = _Actor(spec, need, "SPREAD", node)
            return
        # All of its hosts or none, so that two workers never wait for each other's half.
        self._group = ray.util.placement_group(need.bundles, strategy="STRICT_SPREAD")
        for index in range(1, need.hosts):
            ranks = RoleSpec("ranks", f"{spec.name}-ranks-{index}", spec.settings)
            self._others.append(_Actor(ranks, need, PlacementGroupSchedulingStrategy(self._group, index)))

    @property
    def state(self) -> NodeState:
        """That of the part which is furthest from serving."""
        states = [actor.state for actor in self._others] + [self._first.state if self._first else NodeState()]
        return min(reversed(states), key=lambda state: (not state.error, state != UNPLACED, state.ready))

    def refresh(self) -> None:
        for actor in self._actors():
            actor.refresh()
        rank_hosts = tuple(actor.state.address for actor in self._others)
        if all(rank_hosts) and rank_hosts != self._rank_hosts:  # a rank host that starts again has a new address
            if self._first:
                ray.kill(self._first.handle)
            spec = dataclasses.replace(
                self.spec, settings=dataclasses.replace(self.spec.settings, rank_hosts=rank_hosts)
            )
            self._first = _Actor(spec, self.need, PlacementGroupSchedulingStrategy(self._group, 0))
            self._first.state = NodeState()  # the group has its place already
            self._rank_hosts = rank_hosts

    def restart(self) -> None:
        """On the hosts that it has."""
        if self._first:
            self._first.restart()

    def stop(self, hand_on: bool) -> Any:
        """The call to wait for before `remove`; None if nothing runs that could drain."""
        return self._first.handle.stop.remote(hand_on) if self._first and self._first.state.ready else None

    def remove(self) -> None:
        for actor in self._actors():
            ray.kill(actor.handle)
        if self._group is not None:
            ray.util.remove_placement_group(self._group)

    def _actors(self) -> list[_Actor]:
        return [self._first, *self._others] if self._first else self._others
