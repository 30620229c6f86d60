"""The KV links of a worker with several ranks: each rank moves its own share of a parcel to its twin."""

import itertools
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

from torch import Tensor

from twostroke.cluster.kv_transfer.connector import Arrived, Broken, Delivered, LinkEvent, Parcel
from twostroke.cluster.kv_transfer.link import LinkEnd
from twostroke.cluster.messages import Key
from twostroke.cluster.network import Network
from twostroke.cluster.settings import Settings
from twostroke.engine.executor.channel import Channel, Message
from twostroke.engine.executor.processes import Crew
from twostroke.engine.handoff import payload_bytes
from twostroke.engine.runner.runner import Runner

if TYPE_CHECKING:
    from twostroke.engine.executor.executor import Shares


def open_link_end(settings: Settings, network: Network, runner: Runner, wake: Callable[[], None]) -> LinkEnd:
    return LinkEnd(settings, network, runner.kernels.device, partial(payload_bytes, runner), wake)


class FollowerLinks:
    """Another rank's end. It reports its events to the first rank, with a ticket in place of each payload."""

    def __init__(
        self, settings: Settings, runner: Runner, rank: int, channel: Channel, payloads: dict[int, Tensor]
    ) -> None:
        self._rank, self._channel, self._payloads = rank, channel, payloads
        self._tickets = itertools.count(-1, -1)  # the first rank numbers exports upwards
        self._reporting = threading.Lock()
        self._end = open_link_end(settings, Network(settings), runner, self._report)
        channel.send("reply", self._end.address)

    def repeat(self, order: Message) -> None:
        match order:
            case ["send", peer, key, first_page, page_count, first_token, ticket]:
                parcel = Parcel(tuple(key), first_page, page_count, self._payloads[ticket], first_token)
                self._end.send((peer[self._rank],), parcel)
            case ["forget", key]:
                self._end.forget(tuple(key))
            case ["abandon", peers]:
                self._end.abandon(peers)

    def _report(self) -> None:
        with self._reporting:  # each link's thread calls this, and events must stay in order
            for event in self._end.events():
                match event:
                    case Arrived(parcel):
                        ticket = next(self._tickets)
                        self._payloads[ticket] = parcel.payload
                        details = parcel.first_page, parcel.page_count, ticket, parcel.first_token
                        self._channel.send("event", "arrived", parcel.key, *details)
                    case Delivered(key, size, last):
                        self._channel.send("event", "delivered", key, size, last)
                    case Broken(key):
                        self._channel.send("event", "broken", key)


@dataclass
class _Waiting:
    """One attempt's events, by rank, that some other rank has not matched yet."""

    events: list[deque[Arrived | Delivered]]
    since: float = field(default_factory=time.monotonic)


class RankLinks:
    """A parcel has arrived, or been delivered, once every rank's share has; and it is broken if any share is."""

    def __init__(self, own: LinkEnd, crew: Crew, shares: "Shares", wake: Callable[[], None]) -> None:
        self._own, self._crew, self._shares, self._wake = own, crew, shares, wake
        self._reported: queue.SimpleQueue[tuple[int, LinkEvent]] = queue.SimpleQueue()
        self._waiting: dict[Key, _Waiting] = {}
        crew.on_event = self._on_report
        crew.tell("open_links")
        self.addresses: tuple[str, ...] = (own.address, *crew.replies())

    def send(self, peer: tuple[str, ...], parcel: Parcel) -> None:
        details = parcel.key, parcel.first_page, parcel.page_count, parcel.first_token
        self._shares.tell(parcel.payload, "links", "send", peer, *details)
        self._own.send(peer[:1], parcel)

    def forget(self, key: Key) -> None:
        self._crew.tell("links", "forget", key)
        self._own.forget(key)
        self._drop(key)

    def abandon(self, peers: Iterable[str]) -> None:
        if peers := list(peers):
            self._crew.tell("links", "abandon", peers)
            self._own.abandon(peers)

    def events(self) -> list[LinkEvent]:
        self._shares.release()
        reports = [(0, event) for event in self._own.events()]
        reports += [self._reported.get() for _ in range(self._reported.qsize())]
        events = [whole for rank, event in reports if (whole := self._match(rank, event))]
        # Shares whose fellows were cancelled, or lost with no word, must not be held for ever.
        stale = time.monotonic() - self._own.timeout
        return events + [self._drop(key) for key, waiting in list(self._waiting.items()) if waiting.since < stale]

    def _on_report(self, rank: int, report: Message) -> None:
        name, key, *details = report
        event: LinkEvent = Broken(tuple(key))
        if name == "arrived":
            event = Arrived(Parcel(tuple(key), *details))
        elif name == "delivered":
            event = Delivered(tuple(key), *details)
        self._reported.put((rank, event))
        self._wake()

    def _match(self, rank: int, event: LinkEvent) -> LinkEvent | None:
        if isinstance(event, Broken):
            return self._drop(event.key)
        key = event.parcel.key if isinstance(event, Arrived) else event.key
        waiting = self._waiting.setdefault(key, _Waiting([deque() for _ in self.addresses]))
        waiting.events[rank].append(event)
        waiting.since = time.monotonic()
        if not all(waiting.events):
            return None
        shares = [events.popleft() for events in waiting.events]
        if not any(waiting.events):
            del self._waiting[key]
        if isinstance(event, Delivered):
            return replace(event, size=sum(shard.size for shard in shares if isinstance(shard, Delivered)))
        own, *others = (shard.parcel for shard in shares if isinstance(shard, Arrived))
        self._shares.tie(own.payload, [parcel.payload for parcel in others])
        same = all(replace(parcel, payload=None) == replace(own, payload=None) for parcel in others)
        return Arrived(own) if same else self._drop(key)

    def _drop(self, key: Key) -> Broken:
        waiting = self._waiting.pop(key, None)
        for rank, events in enumerate(waiting.events[1:] if waiting else (), start=1):
            for event in events:
                if isinstance(event, Arrived):
                    self._crew.tell_one(rank, "release", event.parcel.payload)
        return Broken(key)
