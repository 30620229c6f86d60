"""A running deployment: a router and a detokenizer on this host, and the other roles wherever a subclass puts them."""

import asyncio
import contextlib
import dataclasses
import ipaddress
import itertools
import logging
import secrets
import shutil
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

from twostroke.cluster import addresses, files
from twostroke.cluster.errors import UserError
from twostroke.cluster.settings import Settings
from twostroke.deploy import checks
from twostroke.deploy.advertise import fits_any_host, is_loopback, resolve_advertise
from twostroke.deploy.gpus import place_workers, usable_gpus
from twostroke.deploy.role import ADVERTISED, numbered, with_addresses, worker_names
from twostroke.deploy.supervisor.process import RoleSpec
from twostroke.deploy.supervisor.supervisor import WORKER_STOP_GRACE, Supervisor

log = logging.getLogger(__name__)

NEWS_SECONDS, QUIET_SECONDS = 1.0, 10.0  # between two lines of progress, with a new phase and without
LONGEST_SOCKET_FOLDER = 60  # bytes; a Unix socket's whole path has about 100


class Cluster(ABC):
    """`with cluster:` returns once it serves, and leaves no process behind."""

    workers_are_local = False

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.acceptance = "real"  # or the label of synthetic acceptance
        self.url = ""
        self.supervisor = Supervisor()
        self._folder: Path | None = None
        self._restart_began: float | None = None

    @abstractmethod
    def _prepare(self) -> None:
        """Raise if the workers cannot be placed. May complete `settings`."""

    @abstractmethod
    def _start_workers(self, settings: Settings) -> None: ...

    def _other_hosts(self) -> list[str]:
        """Those that may have routers and detokenizers."""
        return []

    def _start_on(self, host: str, spec: RoleSpec) -> None:
        """Start a `Node` on one of `_other_hosts`."""
        raise NotImplementedError

    def __enter__(self) -> Self:
        try:
            self._start()
        except BaseException:
            self.stop(drain=False)
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def tend(self) -> list[str]:
        """Call about once a second. Raises if the cluster can't go on; returns the roles that are not ready."""
        self.supervisor.check()
        if self._restart_began is not None and not self.restarting:
            if self.restart_failure:
                log.error("the rolling restart has stopped: %s", self.restart_failure)
            else:
                log.info("the rolling restart is done after %.0f s", time.monotonic() - self._restart_began)
            self._restart_began = None
        return self.supervisor.not_ready()

    def restart_in_turn(self) -> None:
        """Begin a rolling restart, or begin the present one again."""
        self._restart_began = time.monotonic()
        if waiting := self._phases():
            log.warning("nothing is restarted until every role serves; now %s", _progress(waiting))
        self.supervisor.restart_in_turn()

    @property
    def restarting(self) -> bool:
        return self.supervisor.restarting

    @property
    def restart_failure(self) -> str:
        return self.supervisor.restart_failure

    def _stop_routers(self, drain: bool) -> None:
        """All at once, or each would leave its clients to the others."""
        self.supervisor.stop(["router"], grace=None if drain else 1.0)

    def stop(self, drain: bool = True) -> None:
        try:
            self.supervisor.hold_restarts()
            self._stop_routers(drain)
            self.supervisor.stop(grace=WORKER_STOP_GRACE if drain else 1.0)
        finally:
            self.supervisor.close()
            if self._folder:
                shutil.rmtree(self._folder, ignore_errors=True)
            if self.supervisor.bound and self.settings.address_file:
                files.remove(self.settings.address_file)

    def _start(self) -> None:
        self.acceptance = checks.check_settings(self.settings)
        if self.settings.rank_hosts:
            raise UserError("--rank-hosts is for a worker that is started by hand; --ray and --slurm choose the hosts")
        checks.check_port(self.settings.host, self.settings.port)
        self._prepare()
        log.info("finding %s", self.settings.model)
        self.settings = checks.fetch_model(self.settings, weights=self.workers_are_local)

        wanted_advertise = self.settings.advertise
        self.settings = self._with_network(self.settings)
        log.info("starting the router, the detokenizer and the workers")
        self.supervisor.add(RoleSpec("router", "router", self.settings))
        first, *others = self.settings.router_addresses
        if first.startswith("tcp://"):  # the port may be of the router's choosing
            self._wait(lambda: [] if self.supervisor.bound else ["router"])
            assert self.supervisor.bound
            first = self.supervisor.bound[1]
        here, self.settings = self.settings, dataclasses.replace(self.settings, router=",".join([first, *others]))

        # An interface or a subnet means something on other hosts too; an address does not.
        portable = wanted_advertise if fits_any_host(wanted_advertise) else None
        away = dataclasses.replace(self.settings, advertise=portable, address_file=None, secret_file=None)
        self._start_routers(here, away)
        self._start_detokenizers(_as_member(self.settings), _as_member(away))
        self._start_workers(_as_member(self.settings if self.workers_are_local else away))

        self._wait(self.tend)
        assert self.supervisor.bound
        self.url = self.supervisor.bound[0]
        self._wait(lambda: [] if is_healthy(self.url) else [f"{self.url}/health"])

    def _start_routers(self, here: Settings, away: Settings) -> None:
        """The rest of them: a run on each host, since those of one host share a port."""
        hosts = [] if is_loopback(here.host) else self._other_hosts()[: here.routers - 1]
        if hosts and here.response_store_bytes and not here.response_server:
            log.warning(
                "routers on several hosts share stored responses only through a Redis server: "
                "set --response-store or --kv-store to redis://HOST"
            )
        counts = [len(range(index, here.routers, len(hosts) + 1)) for index in range(len(hosts) + 1)]
        for index in range(1, counts[0]):
            self.supervisor.add(RoleSpec("router", numbered("router", index), here))
        listen = here.host if here.host in addresses.WILDCARDS else ADVERTISED
        for host, first, count in zip(hosts, itertools.accumulate(counts), counts[1:]):
            settings = dataclasses.replace(away, host=listen, routers=count)
            self._start_on(host, RoleSpec("router", numbered("router", first), settings))

    def _start_detokenizers(self, here: Settings, away: Settings) -> None:
        for index, host in zip(range(here.detokenizer_count), itertools.cycle(["", *self._other_hosts()])):
            spec = RoleSpec("detokenizer", numbered("detokenizer", index), away if host else here)
            self._start_on(host, spec) if host else self.supervisor.add(spec)

    def _with_network(self, settings: Settings) -> Settings:
        """Choose the router's address, and make up a secret if its sockets leave loopback without one."""
        self._folder = _private_folder()
        router = settings.router or f"ipc://{self._folder}/router"
        if settings.advertise and not settings.router:
            router = addresses.join_host_port(resolve_advertise(settings.advertise), 0)
        settings = with_addresses("router", dataclasses.replace(settings, router=router))

        router = settings.router_addresses[0]
        checks.check_router_address(router)
        on_every_interface = (
            not router.startswith("ipc://") and addresses.split_endpoint(router)[0] in addresses.WILDCARDS
        )
        if on_every_interface and not settings.advertise:
            raise UserError(f"--router {router} binds every interface, so say with --advertise which one workers use")
        exposed = on_every_interface or (
            settings.advertise and not ipaddress.ip_address(settings.advertise).is_loopback
        )
        if settings.secret or not exposed:
            return settings
        secret, secret_file = secrets.token_urlsafe(32), self._folder / "secret"
        files.write_text(secret_file, secret, mode=0o600)
        return dataclasses.replace(settings, secret=secret, secret_file=str(secret_file))

    def _phases(self) -> dict[str, str]:
        return self.supervisor.phases()

    def _wait(self, pending: Callable[[], list[str]]) -> None:
        began = reported_at = time.monotonic()
        told: set[tuple[str, str]] = set()  # a worker returns to a phase often, as between two kernels that it compiles
        while names := pending():
            self.supervisor.check()
            now = time.monotonic()
            if now - began > self.settings.start_timeout + 5:  # the margin lets a supervisor name the cause first
                raise UserError(f"not ready within --start-timeout ({now - began:.0f} s): {', '.join(names)}")
            known = self._phases()
            phases = {name: known.get(name, "starting") for name in names}
            if now - reported_at > (QUIET_SECONDS if phases.items() <= told else NEWS_SECONDS):
                told, reported_at = told | phases.items(), now
                log.info("%s (%.0f s)", _progress(phases), now - began)
            time.sleep(0.05 if self.workers_are_local else 0.25)


class LocalCluster(Cluster):
    """A whole deployment on this host."""

    workers_are_local = True

    def _prepare(self) -> None:
        self._gpus = self.supervisor.gpus = usable_gpus(self.settings)
        place_workers(worker_names(self.settings.prefill, self.settings.decode), self.settings, self._gpus)

    def _start_workers(self, settings: Settings) -> None:
        for spec in place_workers(worker_names(settings.prefill, settings.decode), settings, self._gpus):
            self.supervisor.add(spec)


def _as_member(settings: Settings) -> Settings:
    return dataclasses.replace(settings, api_key=None, address_file=None, secret_file=None, response_store=None)


def _progress(phases: dict[str, str]) -> str:
    by_phase: dict[str, list[str]] = {}
    for name, phase in phases.items():
        by_phase.setdefault(phase, []).append(name)
    return "; ".join(f"{', '.join(group)}: {phase}" for phase, group in by_phase.items())


def is_healthy(url: str) -> bool:
    return ask(f"{url}/health") is not None


def ask(url: str, api_key: str | None = None) -> bytes | None:
    """The body of a 200 from a server that this process started, whose certificate need not name that address."""
    import aiohttp  # slow to import, and `twostroke --help` can do without

    async def body() -> bytes | None:
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(10), headers=headers) as session,
            session.get(url, ssl=False, allow_redirects=False) as response,
        ):
            return await response.read() if response.status == 200 else None

    # On a thread of its own, since the caller's may be running an event loop.
    with ThreadPoolExecutor(1) as thread, contextlib.suppress(aiohttp.ClientError, OSError):
        return thread.submit(asyncio.run, body()).result()
    return None


def _private_folder() -> Path:
    usual = tempfile.gettempdir()
    return Path(
        tempfile.mkdtemp(prefix="twostroke-", dir=usual if len(usual.encode()) <= LONGEST_SOCKET_FOLDER else "/tmp")
    )
