"""A member's dealings with its routers, without sockets or clocks.

A request belongs to the router that sent it. That router alone hears of it, and when that router dies it is cancelled.
What describes the member itself, such as its counters and its cached pages, goes to all of them.
"""

import logging
import math
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import count
from typing import NamedTuple, Protocol

from twostroke.cluster import messages as m
from twostroke.cluster.errors import UserError

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.05  # between looks for a router that is not connected
SWEEP_SECONDS = 0.2  # between looks for one that has died
INTRODUCTION_SECONDS = 2.0  # that a new member waits for all the routers that it has heard of
FORGET_SECONDS = 30.0  # after which an address that nobody names is given up
REFUSED_SECONDS = 30.0  # before a router that has refused is asked again
RESETS_REMEMBERED = 1024


class Holder(Protocol):
    """What runs the requests."""

    def handle(self, message: m.Message) -> None:
        """Take one message, which may be stale, repeated or meant for another role."""

    def held(self) -> list[m.Held]: ...

    def held_count(self) -> int: ...


class Lines(Protocol):
    """The connections to routers, by address."""

    def connect(self, address: str) -> None: ...

    def disconnect(self, address: str) -> None: ...

    def is_connected(self, address: str) -> bool: ...

    def send(self, address: str, message: m.Message) -> None: ...


@dataclass(eq=False, slots=True)
class _Router:
    address: str
    listed: bool  # in --router, so it is never given up
    named_at: float = -math.inf  # when a router last said that one is here
    id: str = ""  # of the router that is here, or was last
    live: bool = False
    timeout: float = math.inf  # of silence, as it states it
    silence: float = 0.0
    join_due: float = 0.0
    told_of_leaving: bool = False
    requests: set[str] = field(default_factory=set)
    prompt_tokens: int = 0  # that it expects those to compute here
    # What it was last told
    load: m.Load | None = None
    stats: m.Stats | None = None


class _Owned(NamedTuple):
    router: _Router
    attempt: int
    prompt_tokens: int


class Switchboard:
    def __init__(self, machine: Holder, join: m.Join, addresses: Iterable[str], beat: float, lines: Lines) -> None:
        """`lines` is connected to `addresses` already."""
        self.leaving = False
        self.ready = False  # the routers have taken it in
        self.live: tuple[str, ...] = ()  # their addresses. Another thread may read it
        self._machine, self._join, self._beat, self._lines = machine, join, beat, lines
        self._routers = {address: _Router(address, listed=True) for address in addresses}
        self._owners: dict[str, _Owned] = {}
        self._gone: set[str] = set()
        self._resets: OrderedDict[int, tuple[_Router, int]] = OrderedDict()  # who asked, and with which serial
        self._reset_serials = count()
        self._speaker: _Router | None = None  # whose message is being handled
        self._swept_at = -math.inf
        self._joined_at = math.inf
        self._load_changed = False

    @property
    def due(self) -> float:
        """When `keep_in_touch` next has something to do, if no message comes."""
        return min(router.join_due for router in self._routers.values())

    def to_router(self, message: m.Message) -> None:
        if isinstance(message, m.Output | m.Reserved | m.Started | m.Decoding | m.Dropped | m.Failed):
            if owned := self._owners.get(message.request):
                self._lines.send(owned.router.address, message)
                if type(message) is m.Output and message.finish:
                    self._disown(message.request)
        elif isinstance(message, m.CacheReset):
            if asked := self._resets.pop(message.serial, None):
                self._lines.send(asked[0].address, replace(message, serial=asked[1]))
        else:
            for address in self.live:
                self._tell(self._routers[address], message)

    def handle(self, address: str, message: m.Message, now: float) -> None:
        if (router := self._routers.get(address)) is None:
            return
        match message:
            case m.Routers():
                if router.live and router.id and router.id not in message.addresses:
                    self._lose(router, "is gone")  # and another has taken its address, too soon for a sweep to notice
                self._learn(message, now)
            case m.Rejoin():
                router.join_due = 0.0
            case m.Refused():
                self._on_refusal(router, message.reason, now)
            case m.Dismissed():
                if self.leaving:
                    self._release(router)
            case m.Ping():
                self._on_ping(router, message, now)
            case _:
                self._hear(router)
                self._speaker = router
                self._on_order(router, message)
                self._speaker = None

    def keep_in_touch(self, now: float) -> None:
        """Call once a turn, after the messages that have come."""
        if now - self._swept_at >= min(SWEEP_SECONDS, self._beat):
            self._sweep(now)
        for router in self._routers.values():
            if now >= router.join_due:
                self._knock(router, now)
            if self.leaving and router.live and not router.told_of_leaving:
                router.told_of_leaving = True
                self._lines.send(router.address, m.Leaving())
        if self.live and not self.ready:
            awaited = any(not router.live and router.named_at > -math.inf for router in self._routers.values())
            self.ready = not awaited or now - self._joined_at > INTRODUCTION_SECONDS

    def report_load(self) -> None:
        """Tell each router what the others have here, if that has changed."""
        if len(self.live) > 1 and len(self._owners) != self._machine.held_count():
            self._held()
        if self._load_changed:
            self._load_changed = False
            prompt_tokens = sum(router.prompt_tokens for router in self._routers.values())
            for address in self.live:
                router = self._routers[address]
                load = m.Load(len(self._owners) - len(router.requests), prompt_tokens - router.prompt_tokens)
                if load != router.load:
                    router.load = load
                    self._lines.send(address, load)

    def _tell(self, router: _Router, message: m.Message) -> None:
        if isinstance(message, m.Stats):
            if message == router.stats:
                return
            router.stats = message
        elif isinstance(message, m.CacheReport) and message.whole and router is not self._speaker:
            message = m.CacheReport(message.serial)  # the others are up to date, and need only its place in the series
        self._lines.send(router.address, message)

    def _on_order(self, router: _Router, message: m.Message) -> None:
        match message:
            case m.Admit(job):
                wanted = self._own(router, job.request, job.attempt)
            case m.Prefill(job):
                wanted = self._own(router, job.request, job.attempt, message.prompt_tokens)
            case m.Open():
                wanted = self._own(router, message.request, message.attempt)
            case m.Cancel() | m.PrefillHere():
                owned = self._owners.get(message.request)
                wanted = owned is None or owned.router is router
                if wanted and owned and isinstance(message, m.Cancel) and owned.attempt == message.attempt:
                    self._disown(message.request)
            case m.ResetCache():
                message, wanted = self._begin_reset(router, message), True
            case _:
                wanted = True
        if wanted:
            self._machine.handle(message)

    def _own(self, router: _Router, request: str, attempt: int, prompt_tokens: int = 0) -> bool:
        if owned := self._owners.get(request):
            if owned.router is not router:
                log.error("request %s: ignored, since another router has one of that id here", request)
                return False
            attempt = max(attempt, owned.attempt)
            self._disown(request)
        self._owners[request] = _Owned(router, attempt, prompt_tokens)
        router.requests.add(request)
        router.prompt_tokens += prompt_tokens
        self._load_changed = True
        return True

    def _disown(self, request: str) -> None:
        owned = self._owners.pop(request)
        owned.router.requests.remove(request)
        owned.router.prompt_tokens -= owned.prompt_tokens
        self._load_changed = True

    def _held(self) -> list[m.Held]:
        """What the machine holds. Requests that have ended lose their owners, and any without an owner ends."""
        held = {each.request: each for each in self._machine.held()}
        for request in self._owners.keys() - held.keys():
            self._disown(request)
        for request in [request for request in held if request not in self._owners]:
            self._machine.handle(m.Cancel(request, held.pop(request).attempt))
        return list(held.values())

    def _begin_reset(self, router: _Router, order: m.ResetCache) -> m.ResetCache:
        if order.running_requests:
            for other in self._routers.values():
                if other is not router:
                    self._drop_requests(other, "preempted")
        serial = next(self._reset_serials)
        self._resets[serial] = router, order.serial
        if len(self._resets) > RESETS_REMEMBERED:
            self._resets.popitem(last=False)
        return replace(order, serial=serial)

    def _on_ping(self, router: _Router, ping: m.Ping, now: float) -> None:
        if ping.router != router.id:
            if router.id:
                self._release(router)  # another has taken its address
            router.id = ping.router
            if not self._is_only_line(router):
                return
            log.info("has joined the router at %s", router.address)
        self._hear(router)
        self._joined_at = min(self._joined_at, now)
        router.timeout, router.join_due = ping.timeout, now + 2 * self._beat
        # Any of these may have been lost.
        router.told_of_leaving, router.load, router.stats, self._load_changed = False, None, None, True
        self._gone.update(ping.gone)
        if router.address == self.live[0]:  # the machine counts time in pings, so it gets those of one router
            self._machine.handle(replace(ping, gone=tuple(sorted(self._gone))))
            self._gone.clear()
        held = [each for each in self._held() if each.request in router.requests]
        self._lines.send(router.address, m.Inventory(ping.serial, held))

    def _is_only_line(self, router: _Router) -> bool:
        """One router may turn up under two addresses, such as a host's name and its number. One line is closed."""
        twin = next((other for other in self._routers.values() if other is not router and other.id == router.id), None)
        if twin is not None:
            self._forget(twin if router.listed and not twin.listed else router)
        return router.address in self._routers

    def _hear(self, router: _Router) -> None:
        router.silence = 0.0
        if not router.live:
            router.live = True
            self.live += (router.address,)

    def _learn(self, named: m.Routers, now: float) -> None:
        by_id = {router.id: router for router in self._routers.values()}
        for router_id, address in named.addresses.items():
            router = by_id.get(router_id) or self._routers.get(address)
            if router is None:
                try:
                    self._lines.connect(address)
                except UserError as error:  # another process's mistake is no reason to end this one
                    log.debug("cannot reach a router: %s", error)
                    continue
                router = self._routers[address] = _Router(address, listed=False)
            router.named_at = now
            if not router.live and router.join_due <= now + self._beat:
                router.join_due = min(router.join_due, now + RETRY_SECONDS)

    def _on_refusal(self, router: _Router, reason: str, now: float) -> None:
        if not self.ready or not set(self.live) - {router.address}:
            raise UserError(f"the router refused {self._join.name}: {reason}")
        log.error("the router at %s refused this member, which goes on serving the others: %s", router.address, reason)
        self._release(router)
        router.join_due = now + REFUSED_SECONDS

    def _knock(self, router: _Router, now: float) -> None:
        connected = self._lines.is_connected(router.address)
        awaited = not self.live or now - router.named_at < 2 * self._beat
        router.join_due = now + (RETRY_SECONDS if awaited and not connected else self._beat)
        router.told_of_leaving = False
        if connected and not self.leaving:
            self._lines.send(router.address, self._join)

    def _sweep(self, now: float) -> None:
        # If this process was itself held up, it couldn't have heard anyone.
        passed, self._swept_at = min(now - self._swept_at, 2 * self._beat), now
        for router in list(self._routers.values()):
            router.silence += passed
            if router.live:
                closed = not self._lines.is_connected(router.address)
                if closed or router.silence > max(router.timeout, 3 * self._beat):
                    self._lose(router, "is gone" if closed else "has fallen silent")
            # With no router at all, any address may be the way back.
            elif self.live and not router.listed and min(router.silence, now - router.named_at) > FORGET_SECONDS:
                self._forget(router)

    def _lose(self, router: _Router, fate: str) -> None:
        level = logging.WARNING if router.requests else logging.INFO
        log.log(level, "the router at %s %s, with %d requests", router.address, fate, len(router.requests))
        self._release(router)

    def _release(self, router: _Router) -> None:
        self._drop_requests(router, "router_silent")
        router.live, router.join_due, router.load, router.stats = False, 0.0, None, None
        self.live = tuple(address for address in self.live if address != router.address)

    def _drop_requests(self, router: _Router, reason: m.DropReason) -> None:
        """If their router lives after all, it admits them again."""
        for held in self._held() if router.requests else ():
            if held.request in router.requests:
                self._machine.handle(m.Cancel(held.request, held.attempt))
                self._disown(held.request)
                self._lines.send(router.address, m.Dropped(held.request, held.attempt, reason))

    def _forget(self, router: _Router) -> None:
        self._release(router)
        del self._routers[router.address]
        self._lines.disconnect(router.address)
