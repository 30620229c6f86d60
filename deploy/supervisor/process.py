"""One run of a role as a child process, and what it has reported."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import psutil

from twostroke.cluster.errors import UserError
from twostroke.cluster.settings import Settings
from twostroke.deploy.config import ENVIRONMENT, changed_values
from twostroke.deploy.role import Role


@dataclass(frozen=True)
class RoleSpec:
    """What to run under one name, at every restart."""

    role: Role
    name: str
    settings: Settings
    environment: Mapping[str, str] = field(default_factory=dict)
    srun: tuple[str, ...] = ()  # if given, this command starts a `Node` for the role on the host `node`
    node: str = ""
    program: str = "twostroke.deploy.supervisor.child"  # a module that calls `child.main`
    gpus: tuple[str, ...] = ()  # which each variable of `environment` lists


@dataclass(frozen=True)
class NodeState:
    """What a launcher knows of the roles that another host runs for it."""

    ready: bool = False
    phase: str = "starting"
    error: str = ""  # why a role was given up
    address: str = ""  # of a rank host
    restarts: int = 0  # rolling restarts that have begun
    restarting: bool = False
    restart_failure: str = ""  # why the last of them stopped short


def open_log(settings: Settings, name: str) -> contextlib.AbstractContextManager[IO[bytes] | None]:
    """The file for a child's standard error; None leaves it ours."""
    if settings.log_dir is None:
        return contextlib.nullcontext()
    try:
        Path(settings.log_dir).mkdir(parents=True, exist_ok=True)
        return open(Path(settings.log_dir, f"{name}.log"), "ab")
    except OSError as error:
        raise UserError(f"cannot write logs to {settings.log_dir}: {error.strerror}") from None


def environment_without_secrets() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in ENVIRONMENT.values()}


class RoleProcess:
    def __init__(self, spec: RoleSpec) -> None:
        self.started_at = self.heard_at = time.monotonic()
        self.ready_at: float | None = None
        self.serving = self.beating = False  # a router is up, with `ready_at`, before it serves
        self.address = ""  # of a rank host
        self.node = NodeState()
        self._restarts_asked = 0
        self.phase = "starting"
        self.bound: tuple[str, str] | None = None  # a router's URL and ZMQ address
        self.error: str | None = None
        self._spec = spec
        self._partial_line = b""
        with open_log(spec.settings, spec.name) as log:
            self._popen = subprocess.Popen(
                [*spec.srun, sys.executable, "-P", "-m", spec.program, spec.name],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
                env=environment_without_secrets() | dict(spec.environment),
                process_group=0,  # Ctrl-C reaches only the launcher, which stops the roles in order
            )
        assert self._popen.stdin and self._popen.stdout
        self.pid = self._popen.pid
        self._lifeline, self.reports = self._popen.stdin, self._popen.stdout
        os.set_blocking(self.reports.fileno(), False)
        values = changed_values(spec.settings) | {"worker_id": spec.name}
        self._tell(json.dumps({"role": spec.role, "settings": values}))

    def _tell(self, line: str) -> None:
        with contextlib.suppress(BrokenPipeError):  # a death shows in `exit_status`
            self._lifeline.write(line.encode() + b"\n")

    def read_reports(self) -> None:
        while not self.reports.closed and (data := self.reports.read(65536)) is not None:
            if not data:
                self.reports.close()
            *lines, self._partial_line = (self._partial_line + data).split(b"\n")
            for line in lines:
                with contextlib.suppress(ValueError, KeyError, TypeError):  # a start-up hook may print there too
                    self._take(json.loads(line))

    def _take(self, report: dict[str, str]) -> None:
        self.heard_at = time.monotonic()
        match report["event"]:
            case "bound":
                self.bound = (report["url"], report["router"])
                self.ready_at, self.phase = self.ready_at or self.heard_at, "waiting for workers"
            case "phase":
                self.phase = report["phase"]
            case "ready":
                self.ready_at, self.serving = self.ready_at or self.heard_at, True
                self.address = report.get("address", "")
            case "heartbeat":
                self.beating = True
                if "node" in report:
                    self.node = node = NodeState(**json.loads(report["node"]))
                    self.serving, self.phase, self.address = node.ready, node.phase, node.address
                    self.ready_at = self.ready_at or (self.heard_at if node.ready else None)
            case "failed":
                self.error = report["message"]

    def silent_for(self) -> float:
        """Seconds without a sign of life. Until it heartbeats, a process that is not stopped counts as alive."""
        if not (self.beating and self.ready_at) and not self._spec.srun:
            with contextlib.suppress(psutil.Error):
                if psutil.Process(self.pid).status() != psutil.STATUS_STOPPED:
                    self.heard_at = time.monotonic()
        return time.monotonic() - self.heard_at

    def exit_status(self) -> int | None:
        return self._popen.poll()

    def restart_its_roles(self) -> None:
        """Of a `Node`."""
        self._restarts_asked += 1
        self._tell("restart")

    @property
    def restarting(self) -> bool:
        return self.node.restarting or self.node.restarts < self._restarts_asked

    def hand_over(self) -> None:
        """Of a router, whose successor serves."""
        self._popen.send_signal(signal.SIGUSR1)

    def terminate(self) -> None:
        if self._spec.settings.slurm:  # see child.py
            self._tell("stop")
        else:
            self._popen.terminate()
        self._popen.send_signal(signal.SIGCONT)  # a stopped process would never see it

    def kill(self) -> None:
        """End the process and any ranks that it leaves."""
        if self._spec.srun and self._popen.poll() is None:
            self._popen.terminate()  # srun passes this on as SIGKILL; a SIGKILL of its own would leave the task running
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._popen.wait(0.5)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self._popen.wait()
        self.read_reports()
        self.reports.close()
        self._lifeline.close()


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"was ended by signal {-status} ({signal.strsignal(-status)})"
