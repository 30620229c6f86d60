"""A worker's KV links: one standalone process group and one thread for each peer, so that peers come and go.

A payload is announced over ZMQ, and only then is a receive of that size posted, into a buffer of its own. An idle link
therefore has nothing that could time out, and a late write reaches no page. A link that fails is never used again.
"""

import logging
import queue
import secrets
import threading
from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
import torch.distributed as dist
import zmq

from twostroke.cluster.kv_transfer.connector import Arrived, Broken, Delivered, LinkEvent, Parcel
from twostroke.cluster.kv_transfer.process_group import RECEIVER, SENDER, Group, MirroredStore, form_group
from twostroke.cluster.messages import Key, Pages, Rendezvous
from twostroke.cluster.network import Network, send
from twostroke.cluster.settings import Settings

log = logging.getLogger(__name__)


class _Link:
    """One process group's thread. Everything that it is given ends in exactly one event, or was cancelled."""

    def __init__(self, end: "LinkEnd", name: str, peer: str) -> None:
        self.name = name
        self.peer = peer
        self.store = MirroredStore(self._publish, end.timeout)
        self.thread = threading.Thread(target=self._run, name=f"link {peer}", daemon=True)
        self._end = end
        self._queue: queue.SimpleQueue[tuple[Pages, Parcel | None, torch.cuda.Event | None] | None] = (
            queue.SimpleQueue()
        )
        self._group: Group | None = None
        self._sequence = 0

    def put(self, pages: Pages, parcel: Parcel | None = None, ready: "torch.cuda.Event | None" = None) -> None:
        """Send `parcel`; or, without one, receive what `pages` announces."""
        self._queue.put((pages, parcel, ready))

    def abandon(self) -> None:
        self.store.abandon()
        self._queue.put(None)

    def _run(self) -> None:
        network = self._end.network
        with network.socket(zmq.PUSH) as self._socket:
            while (item := self._queue.get()) is not None:
                pages = item[0]
                try:
                    if self.store.abandoned:
                        self._end.emit(Broken((pages.request, pages.attempt)))
                    else:
                        self._transfer(*item)
                except Exception as error:  # torch, the sockets and the allocator each have their own
                    if not self.store.abandoned:
                        log.warning("request %s: the KV link with %s failed: %.200s", pages.request, self.peer, error)
                    self._end.retire(self)
                    self._end.emit(Broken((pages.request, pages.attempt)))
                del item  # an idle link holds no payload
        if self._group is not None:
            self._group.close()

    def _transfer(self, pages: Pages, parcel: Parcel | None, ready: "torch.cuda.Event | None") -> None:
        if parcel is None:
            self._receive(pages)
        elif self._end.wanted(parcel.key):
            self._send(pages, parcel, ready)

    def _send(self, pages: Pages, parcel: Parcel, ready: "torch.cuda.Event | None") -> None:
        if self._group is None:
            self._end.network.connect(self._socket, self.peer)
        send(self._socket, [replace(pages, link=self.name, sequence=self._sequence)])
        self._sequence += 1
        self._group = self._group or self._form(SENDER)
        if pages.size:
            self._group.send(parcel.payload, ready)
        self._end.emit(Delivered(parcel.key, pages.size, last=parcel.first_token is not None))

    def _receive(self, pages: Pages) -> None:
        if pages.sequence != self._sequence:
            raise RuntimeError(f"payload {pages.sequence} was announced in place of {self._sequence}")
        # Gloo aborts the process on a payload larger than its buffer, so both ends must agree before it is posted.
        if pages.size != self._end.payload_bytes(pages.page_count, pages.first_token is not None):
            raise RuntimeError(f"{pages.page_count} pages were announced as {pages.size} bytes")
        self._sequence += 1
        if self._group is None:
            self._end.network.connect(self._socket, self.peer)
            self._group = self._form(RECEIVER)
        payload = self._group.receive(pages.size) if pages.size else torch.empty(0, dtype=torch.uint8)
        key = (pages.request, pages.attempt)
        self._end.emit(Arrived(Parcel(key, pages.first_page, pages.page_count, payload, pages.first_token)))

    def _form(self, rank: int) -> Group:
        return form_group(self.store, rank, self._end.gloo_device, self._end.device, self._end.timeout)

    def _publish(self, key: str, value: bytes) -> None:
        send(self._socket, [Rendezvous(self.name, key, value)])


class LinkEnd:
    """One rank's end of all its links. `wake` is called, from any thread, when `events` has something new."""

    def __init__(
        self,
        settings: Settings,
        network: Network,
        device: torch.device,
        payload_bytes: Callable[[int, bool], int],
        wake: Callable[[], None],
    ) -> None:
        self.network = network
        self.device = device
        self.timeout = settings.transfer_timeout
        self.payload_bytes = payload_bytes
        self.gloo_device = dist.ProcessGroupGloo.create_device(hostname=network.host)
        self._wake = wake
        self._inbox = network.socket(zmq.PULL)
        self.address = network.bind(self._inbox)
        self._events: queue.SimpleQueue[LinkEvent] = queue.SimpleQueue()
        self._lock = threading.RLock()  # so that nothing is put on a link behind the mark that ends its thread
        self._links: dict[str, _Link] = {}  # by the peer's address
        self._sending: set[Key] = set()
        threading.Thread(target=self._listen, name="link announcements", daemon=True).start()

    @property
    def addresses(self) -> tuple[str, ...]:
        return (self.address,)

    def send(self, peer: tuple[str, ...], parcel: Parcel) -> None:
        ready = torch.cuda.current_stream(self.device).record_event() if self.device.type == "cuda" else None
        size = parcel.payload.numel()
        pages = Pages("", self.address, 0, *parcel.key, parcel.first_page, parcel.page_count, size, parcel.first_token)
        self._sending.add(parcel.key)
        with self._lock:
            link = self._links.get(peer[0]) or self._open(secrets.token_hex(8), peer[0])
            link.put(pages, parcel, ready)

    def forget(self, key: Key) -> None:
        """Send no more of this attempt's parcels."""
        self._sending.discard(key)

    def abandon(self, peers: Iterable[str]) -> None:
        for peer in peers:
            if link := self._links.get(peer):
                self.retire(link)

    def events(self) -> list[LinkEvent]:
        events = [self._events.get() for _ in range(self._events.qsize())]
        for event in events:
            if isinstance(event, Arrived) and event.parcel.payload.is_cuda:
                # The link's stream allocated it: the allocator must wait for the compute stream before reusing it.
                event.parcel.payload.record_stream(torch.cuda.current_stream(self.device))
        return events

    def wanted(self, key: Key) -> bool:
        return key in self._sending

    def emit(self, event: LinkEvent) -> None:
        self._events.put(event)
        self._wake()

    def retire(self, link: _Link) -> None:
        with self._lock:
            if self._links.get(link.peer) is link:
                del self._links[link.peer]
                link.abandon()

    def _open(self, name: str, peer: str) -> _Link:
        self.abandon([peer])
        link = self._links[peer] = _Link(self, name, peer)
        link.thread.start()
        return link

    def _listen(self) -> None:
        while True:
            for message in self.network.decode(self._inbox.recv()):
                with self._lock:
                    if isinstance(message, Pages):
                        self._on_announcement(message)
                    elif isinstance(message, Rendezvous):
                        for link in self._links.values():
                            if link.name == message.link:
                                link.store.learn(message.key, message.value)

    def _on_announcement(self, pages: Pages) -> None:
        link = self._links.get(pages.sender)
        if link is not None and link.name == pages.link:
            link.put(pages)
        elif pages.sequence == 0:
            self._open(pages.link, pages.sender).put(pages)
        else:
            self.emit(Broken((pages.request, pages.attempt)))
