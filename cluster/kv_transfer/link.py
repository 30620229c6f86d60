"""The connector between prefill and decode: one group of two and one thread for each peer.

A payload is announced over ZMQ, and only then is a receive of that size posted, into a buffer of its own. An idle link
therefore has nothing that could time out, and a late write reaches no page. A link that fails is never used again.
"""

import contextlib
import itertools
import logging
import queue
import secrets
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable

import torch
import torch.distributed as dist
import zmq
from torch import Tensor

from twostroke.cluster.kv_transfer.connector import Broken, Received, Sent, TransferEvent
from twostroke.cluster.kv_transfer.process_group import LinkGroup, form_group, own_stream
from twostroke.cluster.kv_transfer.rendezvous import RECEIVER, SENDER, MirroredStore
from twostroke.cluster.messages import Announcement, Key, KVChunk, Rendezvous
from twostroke.cluster.network import Network
from twostroke.cluster.settings import Settings
from twostroke.cluster.wire import send

log = logging.getLogger(__name__)

CLOSED = "closed"  # the key that an end tells last, so that the other need not wait for a timeout
CLOSING_MILLISECONDS = 1000  # for it to leave

Outgoing = tuple[Tensor, "torch.cuda.Event | None"]  # a payload, and the event after which it is filled


class _Link:
    """One group's thread. Everything that it is given ends in exactly one event, or was cancelled."""

    def __init__(self, end: "LinkConnector", name: str, peer: str) -> None:
        self.name = name
        self.peer = peer
        self.store = MirroredStore(self._publish, end.timeout)
        self.thread = threading.Thread(target=self._run, name=f"link {peer}", daemon=True)
        # With each chunk comes the announcement to receive by, or the ticket of the payload to send.
        self.queue: queue.SimpleQueue[tuple[KVChunk, Announcement | int] | None] = queue.SimpleQueue()
        self._end = end
        self._group: LinkGroup | None = None
        self._sequence = 0

    def abandon(self) -> None:
        """What is queued is let go here, since the thread may be in a wait that only its timeout ends."""
        self.store.abandon()
        with contextlib.suppress(queue.Empty):
            while item := self.queue.get_nowait():
                chunk, order = item
                if isinstance(order, Announcement) or self._end.take_outgoing(chunk, order):
                    self._end.emit(Broken((chunk.request, chunk.attempt)))
        self.queue.put(None)

    def _run(self) -> None:
        with self._end.network.socket(zmq.PUSH) as self._socket, own_stream(self._end.device):
            while (item := self.queue.get()) is not None:
                chunk, order = item
                try:
                    if isinstance(order, Announcement):
                        self._receive(order)
                    else:
                        self._send(chunk, order)
                except Exception as error:  # torch, the sockets and the allocator each have their own
                    if not self.store.abandoned:
                        reason = str(error)  # a log record that kept the error would keep the payload
                        log.warning("request %s: the KV link with %s failed: %.200s", chunk.request, self.peer, reason)
                    self._end.retire(self, Broken((chunk.request, chunk.attempt)))
            # Both this worker and the peer have heard of the end before the group closes, which may take long.
            self._socket.linger = CLOSING_MILLISECONDS
            self.store.tell(CLOSED)
            if self._group is not None:
                self._group.close()

    def _send(self, chunk: KVChunk, ticket: int) -> None:
        if (outgoing := self._end.take_outgoing(chunk, ticket)) is None:
            return
        payload, filled = outgoing
        if filled is not None:  # first, so that the receiver never waits for this worker's step
            self.store.poll(filled.query)
        self._connect()
        size = payload.numel()
        send(self._socket, [Announcement(self.name, self._end.addresses[0], self._sequence, size, chunk)])
        self._sequence += 1
        self._group = self._group or self._form(SENDER)
        if size:
            self._group.send(payload)
        self._end.emit(Sent(chunk, size))

    def _receive(self, announced: Announcement) -> None:
        if announced.sequence != self._sequence:
            raise RuntimeError(f"payload {announced.sequence} was announced in place of {self._sequence}")
        # Gloo aborts the process on a payload larger than its buffer, so both ends must agree before it is posted.
        if announced.size != (size := self._end.payload_bytes(announced.chunk)):
            raise RuntimeError(f"a chunk of {size} bytes was announced as {announced.size}")
        self._sequence += 1
        self._connect()
        self._group = self._group or self._form(RECEIVER)
        self._end.wait_for_room(self.store)
        payload = self._group.receive(size) if size else torch.empty(0, dtype=torch.uint8)
        self._end.emit(Received(announced.chunk, payload))

    def _connect(self) -> None:
        if self.store.abandoned:
            raise RuntimeError("the link was given up")
        if self._group is None:
            self._end.network.connect(self._socket, self.peer)

    def _form(self, rank: int) -> LinkGroup:
        group = form_group(self.store, rank, self._end.gloo_device, self._end.device)
        if self._end.device.type == "cuda":
            log.info("the KV link with %s uses %s", self.peer, group.name)
        return group

    def _publish(self, key: str, value: bytes) -> None:
        send(self._socket, [Rendezvous(self.name, key, value)])


class LinkConnector:
    """One rank's end of all its links. `wake` is called, from any thread, when `poll` has something new."""

    def __init__(
        self,
        settings: Settings,
        network: Network,
        device: torch.device,
        payload_bytes: Callable[[KVChunk], int],
        capacity: int,
        wake: Callable[[], None],
    ) -> None:
        self.network = network
        self.device = device
        self.timeout = settings.transfer_timeout
        self.payload_bytes = payload_bytes
        self.capacity = capacity
        self.gloo_device = dist.ProcessGroupGloo.create_device(hostname=network.host)
        self._wake = wake
        self._inbox = network.socket(zmq.PULL)
        self.addresses: tuple[str, ...] = (network.bind(self._inbox),)
        self._polled = threading.Condition()  # guards the next three
        self._events: list[TransferEvent] = []
        self._unpolled_bytes = 0
        self._held_bytes = 0
        self._lock = threading.RLock()  # so that nothing is put on a link behind the mark that ends its thread
        self._links: dict[str, _Link] = {}  # by the peer's address
        self._outgoing: defaultdict[Key, dict[int, Outgoing]] = defaultdict(dict)  # then by ticket
        self._tickets = itertools.count()
        threading.Thread(target=self._listen, name="link announcements", daemon=True).start()

    def save(self, peer: tuple[str, ...], chunk: KVChunk, payload: Tensor) -> None:
        ready = torch.cuda.current_stream(self.device).record_event() if self.device.type == "cuda" else None
        ticket = next(self._tickets)
        self._outgoing[chunk.request, chunk.attempt][ticket] = payload, ready
        with self._lock:
            link = self._links.get(peer[0]) or self._open(secrets.token_hex(8), peer[0])
            link.queue.put((chunk, ticket))

    def poll(self) -> list[TransferEvent]:
        if not self._events:
            return []
        with self._polled:
            events, self._events, self._unpolled_bytes = self._events, [], 0
            self._polled.notify_all()
        for event in events:
            if isinstance(event, Received) and event.payload.is_cuda:
                # The link's stream allocated it: the allocator must wait for the compute stream before reusing it.
                event.payload.record_stream(torch.cuda.current_stream(self.device))
        return events

    def hold(self, size: int) -> None:
        """Bytes that were polled go on counting against the cap, until the same call with their negative."""
        with self._polled:
            self._held_bytes += size
            self._polled.notify_all()

    def cancel(self, key: Key) -> None:
        self._outgoing.pop(key, None)

    def disconnect(self, peers: Iterable[str]) -> None:
        for peer in peers:
            if link := self._links.get(peer):
                self.retire(link)

    # For the links' threads

    def take_outgoing(self, chunk: KVChunk, ticket: int) -> Outgoing | None:
        return self._outgoing.get((chunk.request, chunk.attempt), {}).pop(ticket, None)

    def wait_for_room(self, store: MirroredStore) -> None:
        """A worker in a long step holds its senders up, rather than gather their payloads."""
        with self._polled:
            self._polled.wait_for(lambda: store.abandoned or self._unpolled_bytes + self._held_bytes < self.capacity)
        if store.abandoned:
            raise RuntimeError("the link was given up")

    def emit(self, event: TransferEvent) -> None:
        with self._polled:
            self._events.append(event)
            self._unpolled_bytes += event.payload.numel() if isinstance(event, Received) else 0
        self._wake()

    def retire(self, link: _Link, cause: Broken | None = None) -> None:
        with self._lock:
            if cause:
                self.emit(cause)
            if self._links.get(link.peer) is link:
                del self._links[link.peer]
                link.abandon()
        with self._polled:
            self._polled.notify_all()

    def _open(self, name: str, peer: str) -> _Link:
        self.disconnect([peer])
        link = self._links[peer] = _Link(self, name, peer)
        link.thread.start()
        return link

    def _listen(self) -> None:
        while True:
            for message in self.network.decode(self._inbox.recv()):
                with self._lock:
                    if isinstance(message, Announcement):
                        self._on_announcement(message)
                    elif isinstance(message, Rendezvous):
                        self._on_rendezvous(message)

    def _on_rendezvous(self, entry: Rendezvous) -> None:
        for link in [link for link in self._links.values() if link.name == entry.link]:
            if entry.key == CLOSED:
                self.retire(link)
            else:
                link.store.learn(entry.key, entry.value)

    def _on_announcement(self, announced: Announcement) -> None:
        link, chunk = self._links.get(announced.sender), announced.chunk
        if link is not None and link.name == announced.link:
            link.queue.put((chunk, announced))
        elif announced.sequence == 0:
            self._open(announced.link, announced.sender).queue.put((chunk, announced))
        else:
            self.emit(Broken((chunk.request, chunk.attempt)))
