"""Keeps roles running on this host: it replaces the dead and the frozen, with back-off."""

import dataclasses
import logging
import selectors
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from urllib.parse import urlsplit

from twostroke.cluster.errors import UserError
from twostroke.deploy.supervisor.process import RoleProcess, RoleSpec, describe_exit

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


@dataclass
class _Child:
    """A role under one name, through all its restarts."""

    spec: RoleSpec
    process: RoleProcess | None
    after_failure: Callable[[RoleSpec], RoleSpec] | None
    ever_ready: bool = False
    failures: int = 0
    start_at: float = 0.0
    kill_at: float | None = None  # set once it has been asked to end
    retired: bool = False

    @property
    def ready(self) -> bool:
        return self.process is not None and self.process.ready_at is not None and self.kill_at is None


class Supervisor:
    """Works on a thread of its own. A role that cannot complete its first start is given up, and `check` raises."""

    def __init__(self) -> None:
        self.bound: tuple[str, str] | None = None  # the router's URL and ZMQ address
        self._children: dict[str, _Child] = {}
        self._to_restart: list[str] = []
        self._failure: Exception | None = None
        self._changed = threading.Condition()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="supervisor", daemon=True)
        self._thread.start()

    def add(self, spec: RoleSpec, after_failure: Callable[[RoleSpec], RoleSpec] | None = None) -> None:
        """Start a role. `after_failure` may change what is started in its place."""
        with self._changed:
            self._children[spec.name] = _Child(spec, RoleProcess(spec), after_failure)

    def check(self) -> None:
        if self._failure:
            raise self._failure

    def not_ready(self) -> list[str]:
        with self._changed:
            return [name for name, child in self._children.items() if not child.ready]

    def pids(self) -> dict[str, int]:
        with self._changed:
            return {name: child.process.pid for name, child in self._children.items() if child.process}

    def restart_in_turn(self) -> None:
        """Restart every role but the router, each only while all the others serve."""
        with self._changed:
            self._to_restart = [name for name, child in self._children.items() if child.spec.role != "router"]

    def restart_now(self) -> None:
        with self._changed:
            for child in self._children.values():
                self._ask_to_end(child, None)

    def stop(self, names: Collection[str] | None = None, grace: float | None = None) -> None:
        """SIGTERM these roles, or all, and wait. They are killed after `grace`, by default their time to drain."""
        with self._changed:
            leaving = [child for name, child in self._children.items() if names is None or name in names]
            for child in leaving:
                child.retired = True
                self._ask_to_end(child, grace)
            self._changed.wait_for(lambda: self._closed or all(child.process is None for child in leaving))
            for child in leaving:
                if child.process is None:
                    self._children.pop(child.spec.name, None)

    def hold_restarts(self) -> None:
        """Let the roles run on, but start none again."""
        with self._changed:
            self._to_restart.clear()
            for child in self._children.values():
                child.retired = True

    def close(self) -> None:
        """Kill whatever is left."""
        with self._changed:
            self._closed = True
            for child in self._children.values():
                if child.process:
                    child.process.close()
            self._children.clear()
            self._changed.notify_all()

    def _run(self) -> None:
        while not self._closed:
            began = time.monotonic()
            self._wait_for_reports()
            with self._changed:
                # If this thread was held up, so may the roles have been: silence then proves nothing.
                punctual = time.monotonic() - began < 4 * TICK
                for child in self._children.values():
                    try:
                        self._tend(child, punctual)
                    except Exception as error:
                        self._failure, child.retired = self._failure or error, True
                self._restart_next()
                self._changed.notify_all()

    def _wait_for_reports(self) -> None:
        with selectors.PollSelector() as selector:
            with self._changed:
                for child in self._children.values():
                    if child.process and not child.process.reports.closed:
                        selector.register(child.process.reports, selectors.EVENT_READ)
            selector.select(TICK)

    def _tend(self, child: _Child, punctual: bool) -> None:
        process, settings, now = child.process, child.spec.settings, time.monotonic()
        if process is None:
            if not child.retired and now >= child.start_at:
                self._start_again(child)
            return

        was_ready = process.ready_at is not None
        process.read_reports()
        if process.ready_at is not None and not was_ready:
            self._on_ready(child, process)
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
        elif process.ready_at is None and now - process.started_at > settings.start_timeout:
            process.error = f"it was not ready within --start-timeout ({settings.start_timeout:g} s)"
            self._on_end(child, process, "is late")

    def _start_again(self, child: _Child) -> None:
        try:
            child.process = RoleProcess(child.spec)
        except (OSError, UserError) as error:  # out of memory or disk, say: no reason to end the other roles
            child.failures += 1
            child.start_at = time.monotonic() + restart_delay(child.failures, had_served=False)
            log.error("cannot start %s: %s", child.spec.name, error)

    def _on_ready(self, child: _Child, process: RoleProcess) -> None:
        child.ever_ready = True
        log.info(
            "%s is ready after %.1f s (pid %d)", child.spec.name, time.monotonic() - process.started_at, process.pid
        )
        if process.bound:
            # A restarted router must be where clients and workers know it to be.
            url, router = self.bound = process.bound
            settings = child.spec.settings
            if settings.router and settings.router.startswith("tcp://"):
                router = f"{settings.router.rpartition(':')[0]}:{router.rpartition(':')[2]}"
            pinned = dataclasses.replace(settings, port=urlsplit(url).port or 0, router=router)
            child.spec = dataclasses.replace(child.spec, settings=pinned)

    def _on_end(self, child: _Child, process: RoleProcess, how: str) -> None:
        process.close()
        asked, child.process, child.kill_at = child.kill_at is not None, None, None
        if asked or child.retired:
            return
        now, name = time.monotonic(), child.spec.name
        stable = process.ready_at is not None and now - process.ready_at > STABLE_AFTER
        child.failures = 1 if stable else child.failures + 1
        if not child.ever_ready and process.error:
            raise UserError(process.error if child.spec.srun else f"{name} cannot start: {process.error}")
        if not child.ever_ready and child.failures >= FIRST_START_TRIES:
            where = f"in {child.spec.settings.log_dir}" if child.spec.settings.log_dir else "above"
            raise UserError(f"{name} {how} while starting, {child.failures} times in a row; its log is {where}")
        delay = restart_delay(child.failures, had_served=process.ready_at is not None)
        child.start_at = now + delay
        if child.after_failure:
            child.spec = child.after_failure(child.spec)
        reason = f"failed: {process.error}" if process.error else how
        log.warning("%s (pid %d) %s; restarting it%s", name, process.pid, reason, f" in {delay:g} s" if delay else "")

    def _restart_next(self) -> None:
        if not self._to_restart or not all(child.ready for child in self._children.values()):
            return
        if child := self._children.get(self._to_restart.pop(0)):
            log.info("restarting %s", child.spec.name)
            self._ask_to_end(child, None)

    def _ask_to_end(self, child: _Child, grace: float | None) -> None:
        if child.process is None:
            return
        if child.kill_at is None:
            child.process.terminate()
        child.kill_at = time.monotonic() + (child.spec.settings.drain_timeout + STOP_MARGIN if grace is None else grace)
