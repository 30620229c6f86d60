"""Loading from the tiers, for as long as that is sooner than computing.

A request is looked up, which also renews the stamps of its prefix. What the pools lack of its longest hit is read at
once, and is unpacked when the request has got its pages.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from operator import itemgetter

from torch import Tensor

from twostroke.cluster.kv_transfer.connector import TierConnector
from twostroke.cluster.kv_transfer.tier_orders import TierOrder, TierResult
from twostroke.cluster.messages import SHARED_TIERS, TierName, TierStats
from twostroke.cluster.pages import PageKey
from twostroke.engine.kv_cache.manager import KVCacheManager, Place
from twostroke.engine.kv_cache.pool import NO_PAGE
from twostroke.engine.kv_cache.tiers.visit import Device, Visit, by_group, fills_piece, size_of

SLACK_SECONDS = 0.2  # by which reading may fall behind computing
FIRST_TOKEN_SECONDS = 0.002  # what a token is taken to cost, until a step has shown it
STEPS_REMEMBERED = 10


@dataclass(eq=False, slots=True)
class _Read:
    visit: Visit
    order: TierOrder
    worth: float  # seconds of computing that it may spare
    size: int = 0
    since: float = 0.0  # when it was ordered


@dataclass(eq=False, slots=True)
class _Source:
    connector: TierConnector
    stats: TierStats
    queued: deque[_Read] = field(default_factory=deque)
    moving: deque[_Read] = field(default_factory=deque)
    due: float = math.inf  # when computing would have got further than its reads
    latency: float = 0.0  # of its last lookup


class Loader:
    def __init__(
        self,
        cache: KVCacheManager,
        device: Device,
        connectors: Sequence[TierConnector],
        stats: Mapping[TierName, TierStats],
        capacity: int,
        clock: Callable[[], float],
    ) -> None:
        self._cache, self._device, self._capacity, self._clock = cache, device, capacity, clock
        self._sources = {each.name: _Source(each, stats[each.name]) for each in connectors}
        self._asking: set[Visit] = set()  # these wait for a lookup
        self._loading: dict[Visit, list[tuple[TierName, _Read, Tensor]]] = {}  # with what came before its pages
        self._seconds, self._tokens = FIRST_TOKEN_SECONDS, 1.0  # moving sums
        # A tier is late only by this, since its answers lie unread while a step runs.
        self._polled_at = clock()

    def timed(self, tokens: int, seconds: float) -> None:
        """A step has computed so many prompt tokens."""
        kept = 1 - 1 / STEPS_REMEMBERED
        self._seconds, self._tokens = kept * self._seconds + seconds, kept * self._tokens + tokens

    def look_up(self, visit: Visit, length: int, hit: int) -> None:
        """A reservation leaves the shared tiers to the prefill worker, which needs the prefix in any case."""
        now, end = self._clock(), self._cache.boundary(length)
        names = [name for name in self._on_time() if not (visit.reserved and name in SHARED_TIERS)]
        if end <= 0 or not names:
            return
        places, worth = list(self._cache.places(0, end)), (end - hit) * self._seconds / self._tokens
        keys = [self._cache.key(visit.kv, place) for place in places]
        order = TierOrder("look up", keys, [visit.stamp(self._cache.position(place)) for place in places])
        for name in names:
            visit.asking.add(name)
            if worth and self._sources[name].latency < worth + SLACK_SECONDS:
                visit.wait_until[name] = now + worth + SLACK_SECONDS
                self._asking.add(visit)
            self._submit(self._sources[name], _Read(visit, order, worth))

    def extend(self, visit: Visit, tokens: Sequence[int], hit: int) -> tuple[int, list[Place]]:
        """Lengthen the pools' `hit`, and start to read what they lack of that."""
        cache, kv = self._cache, visit.kv
        usable = [name for name in self._on_time() if visit.stored.get(name) and name not in visit.given_up]
        sources = {key: name for name in reversed(usable) for key in visit.stored[name]}  # the nearest
        if not sources or (longest := cache.match(kv, tokens, sources)) <= hit:
            return hit, []
        visit.own_hit = hit if visit.own_hit is None else visit.own_hit
        lacking = sorted(cache.lacking(kv, longest, len(tokens) * visit.reserved), key=cache.position)
        keys = [cache.key(kv, place) for place in lacking]
        byte_worth = (longest - hit) * self._seconds / self._tokens / (size_of(cache.layout, keys) or 1)
        for name in usable:
            for piece, size in self._pieces([key for key in keys if sources[key] == name and key not in visit.ordered]):
                self._sources[name].queued.append(_Read(visit, TierOrder("load", piece), byte_worth * size, size))
        visit.ordered.update(keys)
        self._loading.setdefault(visit, [])
        self._submit_queued()
        return longest, lacking

    def fill(self, visit: Visit, lacking: Sequence[Place]) -> None:
        """The request has got pages for what `extend` found lacking."""
        visit.empty = {self._cache.key(visit.kv, place): visit.kv.tables[place[0]][place[1]] for place in lacking}
        arrived, self._loading[visit] = self._loading[visit], []
        for name, read, payload in arrived:
            self._unpack(visit, name, read.order.keys, payload)
        self._submit_queued()

    def is_filled(self, visit: Visit) -> bool | None:
        """None while the rest is on its way; False once some of it is not."""
        if not visit.empty:
            return True
        return None if visit.empty.keys() <= visit.ordered else False

    def stop(self, visit: Visit) -> None:
        """It no longer waits, or holds pages to load into. What is on its way is dropped."""
        visit.wait_until.clear()
        self._asking.discard(visit)
        if self._loading.pop(visit, None) is not None:
            visit.empty = None
            visit.ordered.clear()
            for source in self._sources.values():
                source.queued = deque(read for read in source.queued if read.visit is not visit)

    def count_hit(self, visit: Visit) -> None:
        gained = max(visit.kv.hit - (visit.own_hit or 0), 0)
        for name, pages in visit.loaded.items():
            self._sources[name].stats.hit_tokens += gained * pages // visit.loaded.total()

    def on_result(self, name: TierName, result: TierResult, payload: Tensor | None) -> None:
        source = self._sources[name]
        read = source.moving.popleft()
        visit, keys = read.visit, read.order.keys
        in_hand = min(source.due, self._clock() + SLACK_SECONDS)  # a quick start is no excuse for a stall
        source.due = _due(source.moving[0], in_hand) if source.moving else math.inf
        source.stats.read_bytes += result.size
        if read.order.kind == "look up":
            source.latency = result.seconds
            visit.asking.remove(name)
            self._stop_asking(visit, name)
            if not result.error:
                visit.stored[name] = {key for key, found in zip(keys, result.found, strict=True) if found}
        elif result.error or payload is None:
            visit.ordered.difference_update(keys)
            self._give_up(visit, name)
        else:
            missing = [key for key, found in zip(keys, result.found, strict=True) if not found]
            visit.stored[name].difference_update(missing)
            visit.ordered.difference_update(missing)
            if visit.empty is not None:
                self._unpack(visit, name, keys, payload)
            elif visit in self._loading:
                self._loading[visit].append((name, read, payload))

    def go_on(self) -> bool:
        """After all results: order more reads, and give up on those that are late. True if any was."""
        now = self._polled_at = self._clock()
        late = [(visit, name) for visit, name, due in self._waits() if due <= now]
        for visit, name in late:
            self._sources[name].stats.abandoned += 1
            self._give_up(visit, name)
        self._submit_queued()
        return bool(late)

    def timeout(self) -> float | None:
        """Seconds until a request stops waiting for a tier; None if none waits."""
        first = min((due for _, _, due in self._waits()), default=None)
        return None if first is None else max(first - self._clock(), 0.0)

    def _waits(self) -> Iterator[tuple[Visit, TierName, float]]:
        for visit in self._asking:
            yield from ((visit, name, until) for name, until in visit.wait_until.items())
        for name, source in self._sources.items() if self._loading else ():
            for visit in {read.visit for read in (*source.moving, *source.queued) if read.size}:
                if visit.empty and name not in visit.given_up:
                    yield visit, name, source.due

    def _on_time(self) -> list[TierName]:
        return [name for name, source in self._sources.items() if source.due > self._polled_at]

    def _pieces(self, keys: list[PageKey]) -> Iterator[tuple[list[PageKey], int]]:
        start = size = 0
        for end, (group, _) in enumerate(keys, 1):
            size += self._cache.layout.groups[group].page_bytes
            if fills_piece(self._cache.layout, size, self._capacity) or end == len(keys):
                yield sorted(keys[start:end], key=itemgetter(0)), size
                start, size = end, 0

    def _submit_queued(self) -> None:
        """Requests that still wait for pages read ahead, as far as there is room to keep what they get."""
        for source in (source for source in self._sources.values() if source.queued):
            moving = sum(read.size for read in source.moving)
            # Not by the payloads, which have only the first rank's part.
            kept = sum(read.size for arrived in self._loading.values() for _, read, _ in arrived)
            queued, source.queued = source.queued, deque()
            for read in queued:
                if moving + kept * (read.visit.empty is None) < self._capacity:
                    moving += read.size
                    self._submit(source, read)
                else:
                    source.queued.append(read)

    def _submit(self, source: _Source, read: _Read) -> None:
        read.since = self._clock()
        if not source.moving:
            source.due = _due(read)
        source.moving.append(read)
        source.connector.submit(read.order)

    def _unpack(self, visit: Visit, name: TierName, keys: list[PageKey], payload: Tensor) -> None:
        assert visit.empty is not None
        # The pools may have gained some of it meanwhile.
        pages = [visit.empty.pop(key, NO_PAGE) if key in visit.stored[name] else NO_PAGE for key in keys]
        if filled := len(pages) - pages.count(NO_PAGE):
            self._device.unpack(by_group(keys, pages), None, payload)
            visit.loaded[name] += filled
        for (group, page_hash), page in zip(keys, pages, strict=True):
            self._cache.pools_of(visit.kv)[group].publish(page, page_hash)

    def _stop_asking(self, visit: Visit, name: TierName) -> None:
        visit.wait_until.pop(name, None)
        if not visit.wait_until:
            self._asking.discard(visit)

    def _give_up(self, visit: Visit, name: TierName) -> None:
        source = self._sources[name]
        visit.given_up.add(name)
        self._stop_asking(visit, name)
        for read in (*source.moving, *source.queued):
            if read.visit is visit and read.size:
                visit.ordered.difference_update(read.order.keys)
        source.queued = deque(read for read in source.queued if read.visit is not visit)


def _due(read: _Read, in_hand: float = -math.inf) -> float:
    """The reads before it have left time `in_hand` until then."""
    return max(in_hand, read.since + SLACK_SECONDS) + read.worth
