"""The HTTP port, which the routers of one host share.

They share the listening socket itself, and so one queue of connections. With SO_REUSEPORT each would have its own, and
what waits there would be lost whenever its router ends, and be held up whenever it freezes.
"""

import asyncio
import contextlib
import errno
import logging
import os
import socket
import struct
import sys
import threading
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import uvicorn

from twostroke.cluster.errors import UserError
from twostroke.router.api.connection import HttpConnection
from twostroke.router.core.peers import Peers

log = logging.getLogger(__name__)

BACKLOG = 4096
LENDERS = 256  # names for each port: the most routers, each with a successor
BORROW_SECONDS = 0.3  # a router that has just bound the port may not lend it yet
LENDER_SECONDS = 2.0  # to answer
YIELD_SECONDS = 0.002  # a head start for a sibling with fewer connections
ACCEPTS_A_TURN = 16
OUT_OF_FILES_SECONDS = 0.1
IDLE_SECONDS = 5.0  # a connection that was used more lately is likely to be used again


class Listener:
    """Binds the port, or else borrows it from a router of the same user, over an abstract Unix socket."""

    def __init__(self, host: str, port: int, keyed: bool, tls: bool) -> None:
        self._guards = bytes([keyed, tls])
        self.borrowed = False
        self.has_joined = False  # this router can be found at its ZMQ address
        self._offer: socket.socket | None = None
        try:
            found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
            family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
            self._host, self.port = str(address[0]), port
            self.socket = self._open(family, address)
        except (OSError, UnicodeError) as error:
            reason = str(getattr(error, "strerror", None) or error).partition(" (")[0].lower()
            raise UserError(f"cannot listen on {host} port {port}: {reason}") from None
        self.socket.setblocking(False)
        self.port = self.socket.getsockname()[1]
        self.identity = f"{_this_boot()}:{os.fstat(self.socket.fileno()).st_ino}"
        if not self.borrowed:
            self.lend()

    def lend(self) -> None:
        """From now on, give the socket to routers that ask."""
        offer = socket.socket(socket.AF_UNIX)
        for name in self._names():
            with contextlib.suppress(OSError):
                offer.bind(name)
                offer.listen()
                self._offer = offer
                threading.Thread(target=self._answer, args=(offer,), name="lender", daemon=True).start()
                return
        offer.close()

    def lenders(self) -> list[bool]:
        """For each other router that lends the port, whether it `has_joined`. Ask before `lend`."""
        answers = []
        for lender in self._lenders():
            with contextlib.suppress(OSError):
                answers.append(lender.recv(3)[:1] == bytes([True]))
        return answers

    def close(self) -> None:
        if self._offer:
            self._offer.shutdown(socket.SHUT_RDWR)  # which wakes its thread
            self._offer.close()
        self.socket.close()

    def _open(self, family: socket.AddressFamily, address: Any) -> socket.socket:
        deadline = time.monotonic() + BORROW_SECONDS
        while True:
            try:
                return socket.create_server(address, family=family, backlog=BACKLOG, dualstack_ipv6=address[0] == "::")
            except OSError as error:
                if error.errno != errno.EADDRINUSE or time.monotonic() > deadline:
                    raise
            for lender in self._lenders():
                with contextlib.suppress(OSError):
                    answer, descriptors, *_ = socket.recv_fds(lender, 3, 1)
                    for descriptor in descriptors:
                        if answer[1:] != self._guards:
                            os.close(descriptor)
                            raise self._unlike(answer[1:])
                        os.set_inheritable(descriptor, False)
                        self.borrowed = True
                        return socket.socket(fileno=descriptor)
            time.sleep(0.02)

    def _unlike(self, guards: bytes) -> UserError:
        """Clients can't choose among a port's routers, so one without a key would open the port to all."""
        differences = " and ".join(
            f"{'with' if theirs else 'without'} {name}"
            for name, theirs, own in zip(("an API key", "TLS"), guards, self._guards, strict=False)
            if theirs != own
        )
        reason = f"a router serves it {differences}, and those that share a port must be alike in that"
        return UserError(f"cannot listen on {self._host} port {self.port}: {reason}")

    def _names(self) -> list[str]:
        if sys.platform != "linux":
            return []
        return [f"\0twostroke-{os.getuid()}-{self._host}-{self.port}-{index}" for index in range(LENDERS)]

    def _lenders(self) -> Iterator[socket.socket]:
        for name in self._names():
            with socket.socket(socket.AF_UNIX) as lender:
                lender.settimeout(LENDER_SECONDS)
                if lender.connect_ex(name) == 0 and _is_same_user(lender):
                    yield lender

    def _answer(self, offer: socket.socket) -> None:
        while offer.fileno() >= 0:
            try:
                with offer.accept()[0] as borrower:
                    if _is_same_user(borrower):
                        socket.send_fds(borrower, [bytes([self.has_joined]) + self._guards], [self.socket.fileno()])
            except OSError:
                time.sleep(0.02)


def _is_same_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    return bool(struct.unpack("iII", credentials)[1] == os.getuid())


@cache
def _this_boot() -> str:
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{socket.gethostname()}:{os.getpid()}"


class Connection(HttpConnection):
    """One that can be wound down without cutting off a request that is on its way."""

    last_answer = False  # the client is told to close it after the next
    used_at = 0.0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.used_at = time.monotonic()

    def on_headers_complete(self) -> None:
        before = self.cycle
        super().on_headers_complete()
        if self.last_answer and self.cycle is not before:
            self.cycle.keep_alive = False

    def on_response_complete(self) -> None:
        self.used_at = time.monotonic()
        super().on_response_complete()

    @property
    def in_use(self) -> bool:
        answering = self.cycle is not None and not self.cycle.response_complete
        return answering or time.monotonic() - self.used_at < IDLE_SECONDS


class Acceptor:
    """Takes connections from the shared queue, while this router is as fit to serve them as any sibling."""

    def __init__(self, listener: Listener, server: uvicorn.Server, peers: Peers) -> None:
        self._socket, self._server, self._peers = listener.socket, server, peers
        self._loop = asyncio.get_running_loop()
        self._opening: set[asyncio.Task[None]] = set()
        self._watching = self._resting = self._retiring = self._closed = False

    def connections(self) -> int:
        return len(self._server.server_state.connections) + len(self._opening)

    def in_use(self) -> bool:
        return bool(self._opening) or any(connection.in_use for connection in self._open())

    def adjust(self) -> None:
        wanted = self._peers.accepts and not self._resting and not self._closed
        if wanted and not self._watching:
            self._loop.add_reader(self._socket.fileno(), self._on_waiting)
        elif self._watching and not wanted:
            self._loop.remove_reader(self._socket.fileno())
        self._watching = wanted

    def retire(self) -> None:
        self._retiring = True
        for connection in self._open():
            connection.last_answer = True

    def close(self) -> None:
        self._closed = True
        self.adjust()

    def _open(self) -> list[Connection]:
        return [each for each in self._server.server_state.connections if isinstance(each, Connection)]

    def _on_waiting(self) -> None:
        if self._peers.count_connections(self.connections()):
            self._rest(YIELD_SECONDS)
        else:
            self._accept(1 + min(self.connections() // 8, ACCEPTS_A_TURN) if self._peers.siblings else BACKLOG)

    def _rest(self, seconds: float) -> None:
        self._resting = True
        self.adjust()
        self._loop.call_later(seconds, self._wake)

    def _wake(self) -> None:
        self._resting = False
        self.adjust()
        if self._watching:
            self._accept(ACCEPTS_A_TURN)

    def _accept(self, most: int) -> None:
        for _ in range(most):
            try:
                client, _ = self._socket.accept()
            except BlockingIOError:
                break
            except ConnectionError:
                continue
            except OSError as error:
                log.debug("cannot accept a connection: %s", error.strerror)
                self._rest(OUT_OF_FILES_SECONDS)
                break
            self._opening.add(task := self._loop.create_task(self._serve(client)))
            task.add_done_callback(self._opening.discard)
        self._peers.count_connections(self.connections())

    async def _serve(self, client: socket.socket) -> None:
        config, state = self._server.config, self._server.server_state
        connection = Connection(config=config, server_state=state, app_state={})
        connection.last_answer = self._retiring
        try:
            await self._loop.connect_accepted_socket(lambda: connection, client, ssl=config.ssl)
        except OSError:  # a handshake that failed
            client.close()
        connection.last_answer = self._retiring
