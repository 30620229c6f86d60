"""The main loop of a worker or detokenizer: it joins the router, feeds a state machine, and leaves on SIGTERM."""

import contextlib
import gc
import logging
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
from twostroke.cluster.messages import (
    PROTOCOL,
    Dismissed,
    Fingerprint,
    Heartbeat,
    Held,
    Inventory,
    Join,
    Leaving,
    Message,
    Output,
    Ping,
    Refused,
    Rejoin,
    Role,
    Stats,
)
from twostroke.cluster.network import Network
from twostroke.cluster.settings import Settings
from twostroke.cluster.wire import Socket, send

log = logging.getLogger(__name__)

STATS_SECONDS = 0.2
RETRY_SECONDS = 0.05  # between looks for a router that is not connected
STALL_SECONDS = 300.0  # a single step that takes this long has hung
ANSWER_SECONDS = 1.0  # how long a member that is leaving and holds nothing waits for the router


class Outbox(Protocol):
    def to_router(self, message: Message) -> None: ...

    def to_detokenizer(self, address: str, output: Output) -> None: ...


class StateMachine(Protocol):
    """A member without its sockets and clocks."""

    def handle(self, message: Message) -> None:
        """Take one message, which may be stale, repeated or meant for another role."""

    def step(self) -> None:
        """Do one round of work, if there is any."""

    def timeout(self) -> float | None:
        """Seconds that may pass before the next `step`; None to wait for a message."""

    def held(self) -> list[Held]: ...

    def held_count(self) -> int: ...

    def stats(self) -> Stats: ...


def beat_seconds(settings: Settings) -> float:
    """The time between pings, and between heartbeats."""
    return min(1.0, settings.heartbeat_timeout / 5)


class MemberLoop:
    """One process's place in the cluster. It is also the `Outbox` of that process's `StateMachine`."""

    def __init__(self, settings: Settings, role: Role) -> None:
        if not settings.router:
            raise UserError(f"a {role} process needs --router, the address that the router prints at its start")
        self.id = f"{(settings.worker_id or role)[:60]}-{secrets.token_hex(3)}"
        self.network = Network(settings)
        self._role = role
        self._settings = settings
        self._router_address = settings.router
        self._beat = beat_seconds(settings)
        self._router = self.network.socket(zmq.DEALER)
        self._router.routing_id = self.id.encode()
        self._router.immediate = True  # nothing piles up for a router that is away
        self.network.connect(self._router, settings.router)
        self._detokenizers: dict[str, Socket] = {}
        self._for_router: list[Message] = []
        self._for_detokenizers: defaultdict[str, list[Message]] = defaultdict(list)
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_reader.setblocking(False)
        self._wake_writer.setblocking(False)
        self._joined = self._dismissed = False
        self._turned_at = self._started_at = time.monotonic()
        self._join_due = self._stats_due = 0.0
        self._held_count = 0
        self._leaving_since: float | None = None
        self._said_leaving = False
        self._complained = False

    def to_router(self, message: Message) -> None:
        self._for_router.append(message)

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
        """Serve until dismissed. `inbox` is a second source of messages, beside the router."""
        poller = zmq.Poller()
        for source in (self._router, self._wake_reader.fileno(), *([inbox] if inbox else [])):
            poller.register(source, zmq.POLLIN)
        signal.signal(signal.SIGTERM, self._on_sigterm)
        signal.set_wakeup_fd(self._wake_writer.fileno(), warn_on_full_buffer=False)
        self._turned_at = self._started_at = time.monotonic()
        gc.freeze()  # a full collection would otherwise walk all of torch, in the middle of some stream
        sys.setswitchinterval(0.001)  # a link's thread needs the GIL several times for each hand-off
        threading.Thread(target=self._heartbeat, name="heartbeat", daemon=True).start()
        while not self._may_exit(machine):
            self._keep_in_touch(join)
            if (timeout := machine.timeout()) is None:
                timeout = max(self._join_due - time.monotonic(), 0.001)
            for source, _ in poller.poll(int(1000 * min(timeout, self._beat))):
                if isinstance(source, int):
                    self._wake_reader.recv(4096)
                else:
                    for message in self.network.receive(source):
                        self._handle(machine, message, from_router=source is self._router)
            self._flush()  # a reservation's answer doesn't wait for the step
            machine.step()
            self._turned_at = time.monotonic()
            self._report(machine)
            self._flush()
        log.info("%s has left", self.id)

    def _handle(self, machine: StateMachine, message: Message, from_router: bool) -> None:
        if not from_router:
            if isinstance(message, Output):
                machine.handle(message)
            return
        match message:
            case Ping():
                self._on_ping(machine, message)
            case Rejoin():
                self._join_due = 0.0
            case Refused():
                raise UserError(f"the router refused {self.id}: {message.reason}")
            case Dismissed():
                self._dismissed = self._leaving_since is not None
            case _:
                machine.handle(message)

    def _on_ping(self, machine: StateMachine, ping: Ping) -> None:
        if not self._joined:
            self._joined = True
            log.info("%s has joined the router at %s", self.id, self._router_address)
            status.report("ready")
        self._join_due = time.monotonic() + 2 * self._beat
        self._said_leaving = False
        for address in ping.gone:
            if lost := self._detokenizers.pop(address, None):
                lost.close()
        machine.handle(ping)
        self.to_router(Inventory(ping.serial, machine.held()))

    def _keep_in_touch(self, join: Join) -> None:
        now = time.monotonic()
        if now >= self._join_due:
            connected = self._router.poll(0, zmq.POLLOUT)
            self._join_due = now + (self._beat if connected else RETRY_SECONDS)
            self._said_leaving = False
            self._stats_due = 0.0
            self.to_router(join)
        if self._leaving_since is not None and not self._said_leaving:
            self._said_leaving = True
            self.to_router(Leaving())
        if not self._joined and not self._complained and now - self._started_at > 15:
            self._complained = True
            log.warning("no answer from %s: is the router up, with the same secret?", self._router_address)
        self._flush()

    def _report(self, machine: StateMachine) -> None:
        """Send the counters; at once if a request ended, so that they are in /metrics before its answer is out."""
        count, self._held_count = self._held_count, machine.held_count()
        resting = machine.timeout() is None and (count != self._held_count or not count)
        if self._turned_at >= self._stats_due or self._held_count < count or resting:
            self._stats_due = self._turned_at + STATS_SECONDS
            stats = machine.stats()
            stats.counters["malformed_frames"] = self.network.malformed_frames
            self.to_router(stats)

    def _flush(self) -> None:
        if self._for_router:
            send(self._router, self._for_router)
            self._for_router.clear()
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
        # With no router to hand them to, or to send their text on, its requests are of use to nobody.
        router_is_gone = not self._joined or not self._router.poll(0, zmq.POLLOUT)
        unneeded = router_is_gone or (waited > ANSWER_SECONDS and not machine.held_count())
        return self._dismissed or unneeded or waited > self._settings.drain_timeout

    def _heartbeat(self) -> None:
        heartbeat = self.network.socket(zmq.DEALER)
        heartbeat.immediate = True  # a heartbeat that can't leave now is worthless later
        self.network.connect(heartbeat, self._router_address)
        busy, turned_at = 0.0, self._turned_at
        while busy < STALL_SECONDS:
            send(heartbeat, [Heartbeat(self.id, int(busy))])
            status.report("heartbeat")
            time.sleep(self._beat)
            # Counted in beats, so that time spent stopped or suspended is no stall.
            busy, turned_at = busy + self._beat if turned_at == self._turned_at else 0.0, self._turned_at
        log.error("%s has been in one step for %.0f s, and exits", self.id, busy)
        os._exit(1)
