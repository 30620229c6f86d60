"""Keeps roles running on this host: it replaces the dead and the frozen, with back-off."""

import logging
import selectors
import signal
import threading
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import urlsplit

from twostroke.cluster.errors import UserError
from twostroke.deploy.role import Role
from twostroke.deploy.supervisor.process import RoleProcess, RoleSpec, describe_exit
from twostroke.deploy.supervisor.room import successor_beside

log = logging.getLogger(__name__)

TICK = 0.25  # seconds
FIRST_START_TRIES = 3
STABLE_AFTER = 30.0  # seconds of serving that clear a record of failures
FROZEN_MARGIN = 3.0  # beyond the heartbeat timeout, so that the router has moved the requests first
STOP_MARGIN = 5.0  # beyond the drain timeout
WORKER_STOP_GRACE = 5.0  # the router has drained by then, so workers have nothing left to do


def restart_delay(failures: int, had_served: bool) -> float:
    """Seconds before the next start: none after one failure, then doubling. A role that got to serve waits less."""
    if failures <= 1:
        return 0.0
    return min(0.25 * 2 ** min(failures - 1, 16), 2.0 if had_served else 30.0)


@dataclass(eq=False)
class _Child:
    """A role under one name, through all its failures. A rolling restart may give it a successor of the same name."""

    spec: RoleSpec
    after_failure: Callable[[RoleSpec], RoleSpec] | None = None
    elsewhere: Callable[[RoleSpec], RoleSpec | None] | None = None
    predecessor: "_Child | None" = None  # until this one serves
    process: RoleProcess | None = None
    ever_ready: bool = False
    failures: int = 0
    start_at: float = 0.0
    kill_at: float | None = None  # set once it has been asked to end
    retired: bool = False

    @property
    def ready(self) -> bool:
        return self.process is not None and self.process.serving and self.kill_at is None

    @property
    def changing(self) -> bool:
        return bool(self.predecessor or self.retired or self.kill_at or (self.process and self.process.restarting))


class Supervisor:
    """Works on a thread of its own. A role that cannot complete its first start is given up, and `check` raises."""

    def __init__(self) -> None:
        self.bound: tuple[str, str] | None = None  # the first router's URL and ZMQ address
        self.gpus: Sequence[str] = ()  # all that the roles may use
        self.restarting = False
        self.restart_failure = ""  # why the last rolling restart stopped short
        self._children: list[_Child] = []
        self._to_restart: list[str] = []
        self._in_turn: _Child | None = None
        self._failure: Exception | None = None
        self._changed = threading.Condition()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="supervisor", daemon=True)
        self._thread.start()

    def add(
        self,
        spec: RoleSpec,
        after_failure: Callable[[RoleSpec], RoleSpec] | None = None,
        elsewhere: Callable[[RoleSpec], RoleSpec | None] | None = None,
    ) -> None:
        """Start a role. `after_failure` may change what starts in its place; `elsewhere` finds a successor a host."""
        with self._changed:
            child = _Child(spec, after_failure, elsewhere)
            if not self._awaits_ports(child):
                child.process = RoleProcess(self._on_bound_ports(spec))
            self._children.append(child)

    def change(self, name: str, **settings: Any) -> None:
        """Kill a role that has other values of these settings, and start it with them."""
        with self._changed:
            for child in self._current():
                if (
                    child.spec.name == name
                    and (changed := replace(child.spec.settings, **settings)) != child.spec.settings
                ):
                    child.spec = replace(child.spec, settings=changed)
                    self._ask_to_end(child, 0)

    def check(self) -> None:
        if self._failure:
            raise self._failure

    def not_ready(self) -> list[str]:
        return list(self.phases())

    def phases(self) -> dict[str, str]:
        """What each role that is not ready is doing."""
        with self._changed:
            waiting = {child.spec.name: child.process for child in self._current() if not child.ready}
            return {name: process.phase if process else "about to start" for name, process in waiting.items()}

    def specs(self) -> list[RoleSpec]:
        """Of every role, with successors and those that are leaving."""
        with self._changed:
            return [child.spec for child in self._children]

    def addresses(self) -> dict[str, str]:
        """Of the rank hosts that are ready."""
        with self._changed:
            running = {child.spec.name: child.process for child in self._current() if child.ready}
            return {name: process.address for name, process in running.items() if process and process.address}

    def restart_in_turn(self) -> None:
        """Replace one role after another, each while all the rest serve. A rank host's ranks go with their worker."""
        with self._changed:
            specs = sorted((child.spec for child in self._current()), key=lambda spec: spec.role == "router")
            self._to_restart = [spec.name for spec in specs if spec.role != "ranks"]
            self.restarting, self.restart_failure = True, ""

    def stop(self, roles: Collection[Role] | None = None, grace: float | None = None) -> None:
        """SIGTERM these roles, or all, and wait. They are killed after `grace`, by default their time to drain."""
        with self._changed:
            leaving = [child for child in self._children if roles is None or child.spec.role in roles]
            for child in leaving:
                child.retired = True
                self._ask_to_end(child, grace)
            self._changed.wait_for(lambda: self._closed or all(child.process is None for child in leaving))

    def hold_restarts(self) -> None:
        """Let the roles run on, but start none again."""
        with self._changed:
            self._to_restart.clear()
            for child in self._children:
                child.retired, child.predecessor = True, None

    def close(self) -> None:
        """Kill whatever is left."""
        with self._changed:
            self._closed = True
            for child in self._children:
                if child.process:
                    child.process.close()
            self._children.clear()
            self._changed.notify_all()

    def _current(self) -> list[_Child]:
        return [child for child in self._children if not child.predecessor and not child.retired]

    def _run(self) -> None:
        while not self._closed:
            began = time.monotonic()
            self._wait_for_reports()
            with self._changed:
                # If this thread was held up, so may the roles have been: silence then proves nothing.
                punctual = time.monotonic() - began < 4 * TICK
                for child in self._children:
                    try:
                        self._tend(child, punctual)
                    except Exception as error:
                        self._failure, child.retired = self._failure or error, True
                self._children = [child for child in self._children if child.process or not child.retired]
                self._restart_next()
                self._changed.notify_all()

    def _wait_for_reports(self) -> None:
        with selectors.PollSelector() as selector:
            with self._changed:
                for child in self._children:
                    if child.process and not child.process.reports.closed:
                        selector.register(child.process.reports, selectors.EVENT_READ)
            selector.select(TICK)

    def _tend(self, child: _Child, punctual: bool) -> None:
        process, settings, now = child.process, child.spec.settings, time.monotonic()
        if process is None:
            if not child.retired and now >= child.start_at and not self._awaits_ports(child):
                self._start_again(child)
            return

        was_ready = process.ready_at is not None
        process.read_reports()
        if process.ready_at is not None and not was_ready:
            self._on_ready(child, process)
        if child.predecessor and child.ready:
            self._see_off(child.predecessor)
            child.predecessor = None
        if not punctual:
            process.heard_at = now

        # The router holds every open stream, and a node several workers, so these get longer to come back.
        factor = 4 if child.spec.role == "router" or child.spec.srun else 1
        timeout = factor * (settings.heartbeat_timeout + FROZEN_MARGIN)
        if (status := process.exit_status()) is not None:
            self._on_end(child, process, describe_exit(status))
        elif child.kill_at is not None:
            if now >= child.kill_at:
                process.kill()
        elif process.silent_for() > timeout:
            self._on_end(child, process, f"has been frozen for {timeout:g} s")
        elif (process.ready_at is None or child.predecessor) and now - process.started_at > settings.start_timeout:
            process.error = (
                f"it was not ready within --start-timeout ({settings.start_timeout:g} s), but {process.phase}"
            )
            self._on_end(child, process, "is late")

    def _start_again(self, child: _Child) -> None:
        try:
            child.process = RoleProcess(self._on_bound_ports(child.spec))
        except (OSError, UserError) as error:  # out of memory or disk, say: no reason to end the other roles
            if child.predecessor:
                return self._give_up_restart(child, f"cannot start: {error}")
            child.failures += 1
            child.start_at = time.monotonic() + restart_delay(child.failures, had_served=False)
            log.error("cannot start %s: %s", child.spec.name, error)

    def _on_ready(self, child: _Child, process: RoleProcess) -> None:
        child.ever_ready = True
        log.info(
            "%s is ready after %.1f s (pid %d)", child.spec.name, time.monotonic() - process.started_at, process.pid
        )
        self.bound = self.bound or process.bound

    def _awaits_ports(self, child: _Child) -> bool:
        """The routers of a host share the ports that the first of them binds."""
        routers = (other for other in self._children if other.spec.role == "router" and not other.spec.srun)
        return child.spec.role == "router" and not self.bound and next(routers, child) is not child

    def _on_bound_ports(self, spec: RoleSpec) -> RoleSpec:
        """A later router must be where clients and workers know the first to be."""
        if spec.role != "router" or spec.srun or not self.bound:
            return spec
        (url, bound), (first, *others) = self.bound, spec.settings.router_addresses
        if first.endswith(":0") and first.startswith("tcp://"):
            first = f"{first.rpartition(':')[0]}:{bound.rpartition(':')[2]}"
        return replace(
            spec, settings=replace(spec.settings, port=urlsplit(url).port or 0, router=",".join([first, *others]))
        )

    def _on_end(self, child: _Child, process: RoleProcess, how: str) -> None:
        process.close()
        asked, child.process, child.kill_at = child.kill_at is not None, None, None
        if asked or child.retired:
            return
        reason = f"failed: {process.error}" if process.error else how
        if child.predecessor:
            return self._give_up_restart(child, reason)
        now, name = time.monotonic(), child.spec.name
        stable = process.ready_at is not None and now - process.ready_at > STABLE_AFTER
        child.failures = 1 if stable else child.failures + 1
        if not child.ever_ready and process.error:
            raise UserError(process.error if child.spec.srun else f"{name} cannot start: {process.error}")
        if not child.ever_ready and child.failures >= FIRST_START_TRIES:
            where = f"in {child.spec.settings.log_dir}" if child.spec.settings.log_dir else "above"
            killed = how == describe_exit(-signal.SIGKILL)
            cause = f". It was {process.phase}, and may have run out of memory: see `twostroke inspect`" * killed
            raise UserError(f"{name} {how} while starting, {child.failures} times in a row; its log is {where}{cause}")
        delay = restart_delay(child.failures, had_served=process.ready_at is not None)
        child.start_at = now + delay
        if child.after_failure:
            child.spec = child.after_failure(child.spec)
        log.warning("%s (pid %d) %s; restarting it%s", name, process.pid, reason, f" in {delay:g} s" if delay else "")

    def _restart_next(self) -> None:
        awaited = (child for child in self._children if not (child.retired and child.spec.role == "router"))
        if not self.restarting or not all(child.ready and not child.changing for child in awaited):
            return
        if self._in_turn and self._in_turn.process and self._in_turn.process.node.restart_failure:
            self.restart_failure, self._to_restart = self._in_turn.process.node.restart_failure, []
        self._in_turn = None
        if not self._to_restart:
            self.restarting = False
            return
        name = self._to_restart.pop(0)
        for child in self._current():
            if child.spec.name == name:
                self._restart(child)

    def _restart(self, child: _Child) -> None:
        spec, process = child.spec, child.process
        assert process
        if spec.srun:
            successor = child.elsewhere(spec) if child.elsewhere else None
        else:
            taken = {gpu for other in self._children for gpu in other.spec.gpus}
            successor = successor_beside(spec, process.pid, [gpu for gpu in self.gpus if gpu not in taken])
        if successor:
            log.info("starting the successor of %s%s", spec.name, f" on {successor.node}" * bool(successor.node))
            self._children.append(_Child(successor, child.after_failure, child.elsewhere, predecessor=child))
        elif spec.srun:
            log.info("restarting %s on %s", spec.name, spec.node)
            self._in_turn = child
            process.restart_its_roles()
        else:
            log.warning("%s must leave before its successor starts, since there is no memory for both", spec.name)
            self._ask_to_end(child, None)

    def _see_off(self, predecessor: _Child) -> None:
        """A worker's requests move. A router's streams cannot, so it stays until they end, however long they are."""
        predecessor.retired = True
        if predecessor.spec.role == "router" and predecessor.ready and predecessor.process:
            predecessor.process.hand_over()
        else:
            self._ask_to_end(predecessor, None)

    def _give_up_restart(self, successor: _Child, reason: str) -> None:
        """Its predecessor serves on, as do the roles whose turn has not come."""
        successor.retired = True
        self.restart_failure, self._to_restart = f"the successor of {successor.spec.name} {reason}", []

    def _ask_to_end(self, child: _Child, grace: float | None) -> None:
        if child.process is None:
            return
        if child.kill_at is None:
            child.process.terminate()
        child.kill_at = time.monotonic() + (child.spec.settings.drain_timeout + STOP_MARGIN if grace is None else grace)
