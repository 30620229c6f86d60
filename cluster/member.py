"""The main loop of a worker or detokenizer: it joins the routers, feeds a state machine, and leaves on SIGTERM."""

import contextlib
import logging
import math
import os
import secrets
import signal
import socket
import sys
import threading
import time
from collections import defaultdict
from typing import Protocol

import zmq

from twostroke.cluster import status
from twostroke.cluster.errors import UserError
from twostroke.cluster.memory import return_freed_memory, settle
from twostroke.cluster.messages import PROTOCOL, Fingerprint, Heartbeat, Join, Message, Output, Ping, Role, Stats
from twostroke.cluster.network import Network
from twostroke.cluster.settings import Settings
from twostroke.cluster.switchboard import Holder, Switchboard
from twostroke.cluster.wire import Socket, send

log = logging.getLogger(__name__)

STATS_SECONDS = 0.2
STALL_SECONDS = 300.0  # a single step that takes this long has hung
IDLE_SECONDS = 0.5
ANSWER_SECONDS = 1.0  # how long a member that is leaving and holds nothing waits for the routers
COMPLAINT_SECONDS = 15.0
# A frame costs a router as much as several tokens. So a detokenizer with many sequences lets its input gather.
GATHER_SECONDS_A_SEQUENCE, MOST_GATHER_SECONDS = 20e-6, 0.005


class Outbox(Protocol):
    def to_router(self, message: Message) -> None: ...

    def to_detokenizer(self, address: str, output: Output) -> None: ...

    def flush(self) -> None:
        """Send now what would otherwise leave after the step."""


class StateMachine(Holder, Protocol):
    """A member without its sockets and clocks."""

    def step(self) -> None:
        """Do one round of work, if there is any."""

    def timeout(self) -> float | None:
        """Seconds that may pass before the next `step`; None to wait for a message."""

    def stats(self) -> Stats: ...


def beat_seconds(settings: Settings) -> float:
    """The time between pings, and between heartbeats."""
    return min(1.0, settings.heartbeat_timeout / 5)


class RouterSockets:
    """A switchboard's `Lines`: one frame to each router for each flush."""

    def __init__(self, network: Network, member: str, poller: zmq.Poller) -> None:
        self.addresses: dict[Socket, str] = {}
        self._network, self._member, self._poller = network, member, poller
        self._sockets: dict[str, Socket] = {}
        self._outgoing: defaultdict[str, list[Message]] = defaultdict(list)

    def connect(self, address: str) -> None:
        connection = self._sockets[address] = _dial(self._network, address, self._member)
        self.addresses[connection] = address
        self._poller.register(connection, zmq.POLLIN)

    def disconnect(self, address: str) -> None:
        connection = self._sockets.pop(address)
        del self.addresses[connection]
        self._poller.unregister(connection)
        connection.close()

    def is_connected(self, address: str) -> bool:
        return bool(self._sockets[address].poll(0, zmq.POLLOUT))

    def send(self, address: str, message: Message) -> None:
        self._outgoing[address].append(message)

    def flush(self) -> None:
        while self._outgoing:
            address, batch = self._outgoing.popitem()
            if connection := self._sockets.get(address):
                send(connection, batch)


def _dial(network: Network, address: str, member: str | None = None) -> Socket:
    connection = network.socket(zmq.DEALER)
    connection.immediate = True  # nothing piles up for a router that is away
    if member:
        connection.routing_id = member.encode()
    try:
        return network.connect(connection, address)
    except UserError:
        connection.close()
        raise


def _gather(sequences: int, woke_at: float) -> None:
    """After a turn, not before: output that comes after a pause goes on at once."""
    rest = woke_at + min(sequences * GATHER_SECONDS_A_SEQUENCE, MOST_GATHER_SECONDS) - time.monotonic()
    if rest > 0.0005:
        time.sleep(rest)


class MemberLoop:
    """One process's place in the cluster. It is also the `Outbox` of that process's `StateMachine`."""

    def __init__(self, settings: Settings, role: Role) -> None:
        if not settings.router:
            raise UserError(f"a {role} process needs --router, the address that the router prints at its start")
        self.id = f"{(settings.worker_id or role)[:60]}-{secrets.token_hex(3)}"
        self.network = Network(settings)
        self._role = role
        self._settings = settings
        self._beat = beat_seconds(settings)
        self._poller = zmq.Poller()
        self._routers = RouterSockets(self.network, self.id, self._poller)
        for address in settings.router_addresses:  # now, so that a bad one is found before the weights load
            self._routers.connect(address)
        self._detokenizers: dict[str, Socket] = {}
        self._for_detokenizers: defaultdict[str, list[Message]] = defaultdict(list)
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_reader.setblocking(False)
        self._wake_writer.setblocking(False)
        self._ready = False
        self._turned_at = self._started_at = time.monotonic()
        self._stats_due = 0.0
        self._trim_due = math.inf
        self._held_count = 0
        self._leaving_since: float | None = None
        self._complained = False

    def to_router(self, message: Message) -> None:
        self._switchboard.to_router(message)

    def to_detokenizer(self, address: str, output: Output) -> None:
        self._for_detokenizers[address].append(output)

    def wake(self) -> None:
        """Make the loop come round. Any thread may call it."""
        with contextlib.suppress(BlockingIOError):
            self._wake_writer.send(b"!")

    def introduction(self, fingerprint: Fingerprint, addresses: tuple[str, ...]) -> Join:
        name = self._settings.worker_id or self.id
        host = self._settings.advertise or socket.gethostname()
        return Join(PROTOCOL, self._role, name, os.getpid(), host, fingerprint, addresses)

    def run(self, machine: StateMachine, join: Join, inbox: Socket | None = None) -> None:
        """Serve until dismissed. `inbox` is a second source of messages, beside the routers."""
        board = Switchboard(machine, join, self._settings.router_addresses, self._beat, self._routers)
        self._switchboard = board
        for source in (self._wake_reader.fileno(), *([inbox] if inbox else [])):
            self._poller.register(source, zmq.POLLIN)
        signal.signal(signal.SIGTERM, self._on_sigterm)
        signal.set_wakeup_fd(self._wake_writer.fileno(), warn_on_full_buffer=False)
        self._turned_at = self._started_at = time.monotonic()
        settle()
        sys.setswitchinterval(0.001)  # a link's thread needs the GIL several times for each hand-off
        threading.Thread(target=self._heartbeat, name="heartbeat", daemon=True).start()
        while not self._may_exit(machine):
            if (timeout := machine.timeout()) is None:
                timeout = max(board.due - time.monotonic(), 0.001)
            sources = dict(self._poller.poll(int(1000 * min(timeout, self._beat))))
            woke_at = time.monotonic()
            for source in sources:
                if isinstance(source, int):
                    self._wake_reader.recv(4096)
                elif inbox and source is inbox:
                    for message in self.network.receive(source):
                        if isinstance(message, Output):
                            machine.handle(message)
                elif address := self._routers.addresses.get(source):
                    for message in list(self.network.receive(source)):  # one of them may close the socket
                        self._handle(address, message)
            self._keep_in_touch()
            self.flush()  # a reservation's answer doesn't wait for the step
            machine.step()
            self._turned_at = time.monotonic()
            self._report(machine)
            self.flush()
            self._trim_when_idle(machine)
            if inbox in sources and machine.timeout() is None:
                _gather(machine.held_count(), woke_at)
        log.info("%s has left", self.id)

    def _handle(self, address: str, message: Message) -> None:
        if isinstance(message, Ping):
            for gone in message.gone:
                if lost := self._detokenizers.pop(gone, None):
                    lost.close()
        self._switchboard.handle(address, message, time.monotonic())

    def _keep_in_touch(self) -> None:
        board, now = self._switchboard, time.monotonic()
        board.leaving = self._leaving_since is not None
        board.keep_in_touch(now)
        if board.ready and not self._ready:
            self._ready = True
            status.report("ready")
        if not self._ready and not self._complained and now - self._started_at > COMPLAINT_SECONDS:
            self._complained = True
            log.warning("no answer from %s: is the router up, with the same secret?", self._settings.router)

    def _report(self, machine: StateMachine) -> None:
        """Send the counters; at once if a request ended, so that they are in /metrics before its answer is out."""
        count, self._held_count = self._held_count, machine.held_count()
        resting = machine.timeout() is None and (count != self._held_count or not count)
        if self._turned_at >= self._stats_due or self._held_count < count or resting:
            self._stats_due = self._turned_at + STATS_SECONDS
            stats = machine.stats()
            stats.counters["malformed_frames"] = self.network.malformed_frames
            self.to_router(stats)

    def _trim_when_idle(self, machine: StateMachine) -> None:
        """Payloads that were freed stay in the heap. A busy worker reuses them, and an idle one gives them back."""
        if machine.held_count():
            self._trim_due = self._turned_at + IDLE_SECONDS
        elif self._turned_at >= self._trim_due:
            self._trim_due = math.inf
            return_freed_memory()

    def flush(self) -> None:
        self._switchboard.report_load()
        self._routers.flush()
        while self._for_detokenizers:
            address, batch = self._for_detokenizers.popitem()
            send(self._detokenizers.get(address) or self._connect_detokenizer(address), batch)

    def _connect_detokenizer(self, address: str) -> Socket:
        connection = self._detokenizers[address] = self.network.socket(zmq.PUSH)
        try:
            self.network.connect(connection, address)
        except UserError as error:  # another member's mistake is no reason to end this one
            log.error("cannot reach a detokenizer: %s", error)
        return connection

    def _on_sigterm(self, *_: object) -> None:
        self._leaving_since = self._leaving_since or time.monotonic()

    def _may_exit(self, machine: StateMachine) -> bool:
        if self._leaving_since is None:
            return False
        waited = time.monotonic() - self._leaving_since
        # All routers have dismissed it, or died: with none to send their text on, its requests are of use to nobody.
        unneeded = not self._switchboard.live or (waited > ANSWER_SECONDS and not machine.held_count())
        return unneeded or waited > self._settings.drain_timeout

    def _heartbeat(self) -> None:
        connections: dict[str, Socket] = {}
        busy, turned_at = 0.0, self._turned_at
        while busy < STALL_SECONDS:
            live = self._switchboard.live
            for address in connections.keys() - live:
                connections.pop(address).close()
            for address in live:
                with contextlib.suppress(UserError):  # its name doesn't resolve just now
                    if address not in connections:
                        connections[address] = _dial(self.network, address)
                        connections[address].poll(int(100 * self._beat), zmq.POLLOUT)
                    send(connections[address], [Heartbeat(self.id, int(busy))])
            status.report("heartbeat")
            time.sleep(self._beat)
            # Counted in beats, so that time spent stopped or suspended is no stall.
            busy, turned_at = busy + self._beat if turned_at == self._turned_at else 0.0, self._turned_at
        log.error("%s has been in one step for %.0f s, and exits", self.id, busy)
        os._exit(1)
