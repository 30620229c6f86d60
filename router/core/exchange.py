"""The router's ZMQ sockets, on the event loop: one frame to each member or router for each turn of the loop."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Protocol

import zmq

from twostroke.cluster import wire
from twostroke.cluster.errors import UserError
from twostroke.cluster.messages import Message, Routers
from twostroke.cluster.network import Network
from twostroke.cluster.settings import Settings
from twostroke.cluster.wire import BYTES_A_TURN, NOBLOCK, Socket
from twostroke.router.core.meeting_points import MeetingPoints, reachable

log = logging.getLogger(__name__)

MESSAGES_A_TURN = 512  # then the HTTP side gets its turn
# ZMQ reports a closed connection a moment before it forgets the peer, and doesn't say whose it was.
PROBE_DELAYS = (0.002, 0.02, 0.1, 0.3)
QUEUED_REPORTS = 64  # for a router that is away
EVENTS, READABLE = int(zmq.EVENTS), int(zmq.POLLIN)


class Inside(Protocol):
    def on_messages(self, sender: str, messages: list[Message]) -> None: ...

    def on_answer(self, address: str, message: Message) -> None:
        """From the router at that address."""

    def on_gone(self, sender: str) -> None: ...

    def senders(self) -> Iterable[str]:
        """The connections whose closing matters."""

    def directory(self) -> Routers: ...


class Exchange:
    def __init__(self, settings: Settings, inside: Inside) -> None:
        self.network = Network(settings)
        self._inside = inside
        self._points = MeetingPoints(settings.router_addresses, self.network)
        self._routers: dict[str, Socket | None] = {}  # by address; None if it is of no use
        self._for_routers: defaultdict[str, list[Message]] = defaultdict(list)
        self._loop = asyncio.get_running_loop()
        self._outgoing: defaultdict[str, list[Message]] = defaultdict(list)
        self._turn_due = self._probing = self._probe_again = False
        self._socket = self.network.socket(zmq.ROUTER)
        self._socket.router_mandatory = True  # a send to a closed connection fails, which tells who has died
        self._socket.router_handover = True
        try:
            bound, listed = self._points.bind_own(self._socket)
        except Exception:
            self._socket.close()
            self._points.close()
            raise
        self.address = reachable(bound, self.network.host)
        self.listed = [reachable(address, self.network.host) for address in self._points.others]
        # A listed address outlives this router.
        self.meeting_point = bound if listed or not self.listed else self.listed[0]
        # At a listed address that it takes over later, it only says where the routers are.
        self._signpost = self.network.socket(zmq.ROUTER)
        self._signpost.router_handover = True
        self._loop.add_reader(self._signpost.fileno(), self._point_the_way)
        self._monitor = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self._loop.add_reader(self._socket.fileno(), self.turn)
        self._loop.add_reader(self._monitor.fileno(), self._on_disconnect)
        self._on_disconnect()  # a ZMQ socket's descriptor signals only after the socket was found empty
        self._schedule_turn()

    def send(self, member: str, message: Message) -> None:
        self._outgoing[member].append(message)
        self._schedule_turn()

    def send_to_router(self, address: str, message: Message) -> None:
        self._for_routers[address].append(message)
        self._schedule_turn()

    def tend(self, routers: Collection[str]) -> None:
        """Call once a beat, with the addresses of other routers that are still of interest."""
        self._points.take_vacant(self._signpost)
        self._point_the_way()
        for address in [address for address, line in self._routers.items() if address not in routers or not line]:
            self._hang_up(address)

    def turn(self) -> None:
        if self._socket.closed:
            return
        self._turn_due = True
        try:
            self._receive()
        finally:
            self._flush()
            self._turn_due = False
            # The descriptor is edge-triggered, and a send can swallow its signal.
            if _readable(self._socket):
                self._schedule_turn()

    def close(self) -> None:
        if not self._socket.closed:
            self._flush()
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_reader(self._monitor.fileno())
            self._socket.disable_monitor()
            self._monitor.close()
            self._socket.close()
            self._loop.remove_reader(self._signpost.fileno())
            self._signpost.close()
            for address in list(self._routers):
                self._hang_up(address)
            self._points.close()

    def _schedule_turn(self) -> None:
        if not self._turn_due:
            self._turn_due = True
            self._loop.call_soon(self.turn)

    def _receive(self) -> None:
        count = size = 0
        while count < MESSAGES_A_TURN and size < BYTES_A_TURN and _readable(self._socket):
            sender, *frames = self._socket.recv_multipart(NOBLOCK)
            for frame in frames:
                messages = self.network.decode(frame)
                count, size = count + len(messages) + 1, size + len(frame)
                self._inside.on_messages(sender.decode("latin-1"), messages)

    def _flush(self) -> None:
        while self._outgoing:
            member = next(iter(self._outgoing))
            frame = wire.encode(self._outgoing.pop(member))
            try:
                self._socket.send_multipart([member.encode("latin-1"), frame], NOBLOCK)
            except zmq.Again:
                log.debug("dropped a frame for %s, which is far behind", member)
            except zmq.ZMQError as error:
                if error.errno != zmq.EHOSTUNREACH:
                    raise
                self._inside.on_gone(member)
        while self._for_routers:
            address, batch = self._for_routers.popitem()
            if line := self._routers[address] if address in self._routers else self._dial(address):
                wire.send(line, batch)
                self._loop.call_soon(self._take_answers, address)  # a send can swallow the descriptor's signal

    def _dial(self, address: str) -> Socket | None:
        line = self.network.socket(zmq.DEALER)
        line.sndhwm = QUEUED_REPORTS
        try:
            self._routers[address] = self.network.connect(line, address)
            self._loop.add_reader(line.fileno(), self._take_answers, address)
        except UserError as error:  # another process's mistake is no reason to end this one
            log.debug("cannot reach a router: %s", error)
            self._routers[address] = None
            line.close()
        return self._routers[address]

    def _hang_up(self, address: str) -> None:
        if line := self._routers.pop(address):
            self._loop.remove_reader(line.fileno())
            line.close()

    def _take_answers(self, address: str) -> None:
        while (line := self._routers.get(address)) and _readable(line):
            for message in self.network.decode(line.recv()):
                self._inside.on_answer(address, message)

    def _point_the_way(self) -> None:
        for _ in range(MESSAGES_A_TURN):
            if self._signpost.closed or not _readable(self._signpost):
                return
            sender, *_ = self._signpost.recv_multipart()
            self._signpost.send_multipart([sender, wire.encode([self._inside.directory()])], NOBLOCK)
        self._loop.call_soon(self._point_the_way)

    def _on_disconnect(self) -> None:
        while _readable(self._monitor):
            self._monitor.recv_multipart()
            self._probe_again = True
        if self._probe_again and not self._probing:
            self._probing = True
            self._probe(len(PROBE_DELAYS))

    def _probe(self, round_number: int) -> None:
        """Send every member an empty batch, at growing delays after the latest disconnection."""
        if self._probe_again:
            self._probe_again, round_number = False, 0
        for member in self._inside.senders():
            self._outgoing.setdefault(member, [])
        self._schedule_turn()
        self._probing = round_number < len(PROBE_DELAYS)
        if self._probing:
            self._loop.call_later(PROBE_DELAYS[round_number], self._probe, round_number + 1)


def _readable(socket: Socket) -> int:
    return socket.get(EVENTS) & READABLE  # type: ignore[operator]
