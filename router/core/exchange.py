"""The router's ZMQ socket, on the event loop: one frame to each member for each turn of the loop."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable

import zmq

from twostroke.cluster import wire
from twostroke.cluster.messages import Message
from twostroke.cluster.network import Network
from twostroke.cluster.settings import Settings
from twostroke.cluster.wire import BYTES_A_TURN, NOBLOCK

log = logging.getLogger(__name__)

MESSAGES_A_TURN = 512  # then the HTTP side gets its turn
# ZMQ reports a closed connection a moment before it forgets the peer, and doesn't say whose it was.
PROBE_DELAYS = (0.002, 0.02, 0.1, 0.3)
EVENTS, READABLE = int(zmq.EVENTS), int(zmq.POLLIN)


class Exchange:
    def __init__(
        self,
        settings: Settings,
        on_messages: Callable[[str, list[Message]], None],
        on_gone: Callable[[str], None],
        members: Callable[[], Iterable[str]],
    ) -> None:
        self.network = Network(settings)
        self._on_messages = on_messages
        self._on_gone = on_gone
        self._members = members
        self._loop = asyncio.get_running_loop()
        self._outgoing: defaultdict[str, list[Message]] = defaultdict(list)
        self._turn_due = self._probing = self._probe_again = False
        self._socket = self.network.socket(zmq.ROUTER)
        self._socket.router_mandatory = True  # a send to a closed connection fails, which tells who has died
        self._socket.router_handover = True
        try:
            self.address = self.network.bind(self._socket, settings.router)
        except Exception:
            self._socket.close()
            raise
        self._monitor = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self._loop.add_reader(self._socket.fileno(), self.turn)
        self._loop.add_reader(self._monitor.fileno(), self._on_disconnect)
        self._on_disconnect()  # a ZMQ socket's descriptor signals only after the socket was found empty
        self._schedule_turn()

    def send(self, member: str, message: Message) -> None:
        self._outgoing[member].append(message)
        self._schedule_turn()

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
            if self._socket.get(EVENTS) & READABLE:  # type: ignore[operator]
                self._schedule_turn()

    def close(self) -> None:
        if not self._socket.closed:
            self._flush()
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_reader(self._monitor.fileno())
            self._socket.disable_monitor()
            self._monitor.close()
            self._socket.close()

    def _schedule_turn(self) -> None:
        if not self._turn_due:
            self._turn_due = True
            self._loop.call_soon(self.turn)

    def _receive(self) -> None:
        count = size = 0
        while count < MESSAGES_A_TURN and size < BYTES_A_TURN and self._socket.get(EVENTS) & READABLE:  # type: ignore[operator]
            sender, *frames = self._socket.recv_multipart(NOBLOCK)
            for frame in frames:
                messages = self.network.decode(frame)
                count, size = count + len(messages) + 1, size + len(frame)
                self._on_messages(sender.decode("latin-1"), messages)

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
                self._on_gone(member)

    def _on_disconnect(self) -> None:
        while self._monitor.get(EVENTS) & READABLE:  # type: ignore[operator]
            self._monitor.recv_multipart()
            self._probe_again = True
        if self._probe_again and not self._probing:
            self._probing = True
            self._probe(len(PROBE_DELAYS))

    def _probe(self, round_number: int) -> None:
        """Send every member an empty batch, at growing delays after the latest disconnection."""
        if self._probe_again:
            self._probe_again, round_number = False, 0
        for member in self._members():
            self._outgoing.setdefault(member, [])
        self._schedule_turn()
        self._probing = round_number < len(PROBE_DELAYS)
        if self._probing:
            self._loop.call_later(PROBE_DELAYS[round_number], self._probe, round_number + 1)
