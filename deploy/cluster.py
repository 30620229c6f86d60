"""A running deployment: the router and the detokenizer on this host, and workers wherever a subclass puts them."""

import asyncio
import contextlib
import dataclasses
import ipaddress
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
from twostroke.deploy.advertise import fits_any_host, resolve_advertise
from twostroke.deploy.gpus import place_workers, usable_gpus
from twostroke.deploy.role import with_addresses, worker_names
from twostroke.deploy.supervisor.process import RoleSpec
from twostroke.deploy.supervisor.supervisor import WORKER_STOP_GRACE, Supervisor

log = logging.getLogger(__name__)

PROGRESS_INTERVAL = 10.0  # seconds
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

    @abstractmethod
    def _prepare(self) -> None:
        """Raise if the workers cannot be placed. May complete `settings`."""

    @abstractmethod
    def _start_workers(self, settings: Settings) -> None: ...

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
        return self.supervisor.not_ready()

    def restart_in_turn(self) -> None:
        self.supervisor.restart_in_turn()

    def stop(self, drain: bool = True) -> None:
        try:
            self.supervisor.hold_restarts()
            self.supervisor.stop(["router"], grace=None if drain else 1.0)
            self.supervisor.stop(grace=WORKER_STOP_GRACE if drain else 1.0)
        finally:
            self.supervisor.close()
            if self._folder:
                shutil.rmtree(self._folder, ignore_errors=True)
            if self.supervisor.bound and self.settings.address_file:
                files.remove(self.settings.address_file)

    def _start(self) -> None:
        self.acceptance = checks.check_settings(self.settings)
        checks.check_port(self.settings.host, self.settings.port)
        self._prepare()
        log.info("finding %s", self.settings.model)
        checks.fetch_model(self.settings, weights=self.workers_are_local)

        wanted_advertise = self.settings.advertise
        self.settings = self._with_network(self.settings)
        log.info("starting the router, the detokenizer and the workers")
        self.supervisor.add(RoleSpec("router", "router", self.settings))
        if str(self.settings.router).startswith("tcp://"):  # the port may be of the router's choosing
            self._wait(lambda: [] if self.supervisor.bound else ["router"])
            assert self.supervisor.bound
            self.settings = dataclasses.replace(self.settings, router=self.supervisor.bound[1])

        member = dataclasses.replace(self.settings, api_key=None, address_file=None, secret_file=None)
        self.supervisor.add(RoleSpec("detokenizer", "detokenizer", member))
        if not self.workers_are_local:  # an interface or a subnet means something on other hosts too; an address not
            portable = wanted_advertise if fits_any_host(wanted_advertise) else None
            member = dataclasses.replace(member, advertise=portable)
        self._start_workers(member)

        self._wait(self.tend)
        assert self.supervisor.bound
        self.url = self.supervisor.bound[0]
        self._wait(lambda: [] if is_healthy(self.url) else [f"{self.url}/health"])

    def _with_network(self, settings: Settings) -> Settings:
        """Choose the router's address, and make up a secret if its sockets leave loopback without one."""
        self._folder = _private_folder()
        router = settings.router or f"ipc://{self._folder}/router"
        if settings.advertise and not settings.router:
            router = addresses.join_host_port(resolve_advertise(settings.advertise), 0)
        settings = with_addresses("router", dataclasses.replace(settings, router=router))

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

    def _wait(self, pending: Callable[[], list[str]]) -> None:
        began = reported = time.monotonic()
        while names := pending():
            self.supervisor.check()
            now = time.monotonic()
            if now - began > self.settings.start_timeout + 5:  # the margin lets a supervisor name the cause first
                raise UserError(f"not ready within --start-timeout ({now - began:.0f} s): {', '.join(names)}")
            if now - reported > PROGRESS_INTERVAL:
                reported = now
                log.info("still waiting for %s (%.0f s)", ", ".join(names), now - began)
            time.sleep(0.05 if self.workers_are_local else 0.25)


class LocalCluster(Cluster):
    """A whole deployment on this host."""

    workers_are_local = True

    def _prepare(self) -> None:
        self._gpus = usable_gpus(self.settings)
        place_workers([], self.settings, self._gpus)

    def _start_workers(self, settings: Settings) -> None:
        for spec in place_workers(worker_names(settings.prefill, settings.decode), settings, self._gpus):
            self.supervisor.add(spec)


def is_healthy(url: str) -> bool:
    import aiohttp  # slow to import, and `twostroke --help` can do without

    async def status() -> int:
        async with aiohttp.request("GET", f"{url}/health", timeout=aiohttp.ClientTimeout(10)) as response:
            return response.status

    # On a thread of its own, since the caller's may be running an event loop.
    with ThreadPoolExecutor(1) as thread, contextlib.suppress(aiohttp.ClientError, OSError):
        return thread.submit(asyncio.run, status()).result() == 200
    return False


def _private_folder() -> Path:
    usual = tempfile.gettempdir()
    return Path(
        tempfile.mkdtemp(prefix="twostroke-", dir=usual if len(usual.encode()) <= LONGEST_SOCKET_FOLDER else "/tmp")
    )
