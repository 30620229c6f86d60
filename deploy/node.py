"""The roles that one host runs for a launcher on another. A Slurm task and a Ray actor each hold one `Node`."""

import socket
from dataclasses import replace

from twostroke.cluster.errors import UserError
from twostroke.cluster.settings import Settings
from twostroke.deploy.gpus import place_workers, usable_gpus
from twostroke.deploy.role import WORKER_ROLES, Role, numbered, workers_on_node
from twostroke.deploy.supervisor.process import NodeState, RoleSpec
from twostroke.deploy.supervisor.supervisor import WORKER_STOP_GRACE, Supervisor


class Node:
    def __init__(self, role: Role, name: str, settings: Settings, fill: bool = False) -> None:
        """With `fill`, as many workers as the GPUs hold. Routers are `settings.routers`, numbered from `name`."""
        self._role, self._error = role, ""
        self._restarts = 0
        self._supervisor = Supervisor()
        try:
            for spec in self._specs(role, name, settings, fill):
                self._supervisor.add(spec)
        except UserError as error:
            self._error = str(error)

    def _specs(self, role: Role, name: str, settings: Settings, fill: bool) -> list[RoleSpec]:
        if role == "router":
            first = int(name.rpartition("-")[2])
            return [RoleSpec(role, numbered(role, first + index), settings) for index in range(settings.routers)]
        if role not in WORKER_ROLES:
            return [RoleSpec(role, name, replace(settings, port=0))]
        gpus = self._supervisor.gpus = usable_gpus(settings)
        if not fill:
            return place_workers([(role, name)], settings, gpus)
        count = workers_on_node(settings, role, len(gpus))
        return place_workers([(role, f"{name}-{index}") for index in range(count)], settings, gpus)

    def state(self) -> NodeState:
        supervisor = self._supervisor
        try:
            supervisor.check()
        except UserError as error:
            self._error = self._error or str(error)
        phases = supervisor.phases()
        return NodeState(
            ready=not phases and not self._error,
            phase=" and ".join(dict.fromkeys(phases.values())) or "starting",
            error=self._error and f"on {socket.gethostname()}, {self._error}",
            address=next(iter(supervisor.addresses().values()), ""),
            restarts=self._restarts,
            restarting=supervisor.restarting,
            restart_failure=supervisor.restart_failure,
        )

    def restart(self) -> None:
        """Begin a rolling restart."""
        self._supervisor.restart_in_turn()
        self._restarts += 1

    def stop(self, hand_on: bool) -> None:
        """A router always gets its time to drain, and so do others with `hand_on`."""
        try:
            self._supervisor.stop(grace=None if hand_on or self._role == "router" else WORKER_STOP_GRACE)
        finally:
            self._supervisor.close()
