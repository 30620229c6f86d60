"""Saving to one tier, in the background.

A request's pages are offered as they become final. They are not pinned for that: each is found by its hash when there
is room to pack it, and if the pool has evicted it by then, it stays unwritten.
"""

from collections import deque
from collections.abc import Callable, Sequence

from twostroke.cluster.kv_transfer.connector import TierConnector
from twostroke.cluster.kv_transfer.tier_orders import TierOrder, TierResult
from twostroke.cluster.messages import SHARED_TIERS, TierStats
from twostroke.cluster.pages import PageKey
from twostroke.engine.kv_cache.manager import KVCacheManager, Place
from twostroke.engine.kv_cache.tiers.visit import Device, Visit, by_group, fills_piece, size_of


class Saver:
    def __init__(
        self, cache: KVCacheManager, device: Device, connector: TierConnector, stats: TierStats, capacity: int
    ) -> None:
        self.on_change: Callable[[PageKey, bool], None] | None = None  # with whether the tier holds it now
        self._cache, self._device, self._connector, self._stats = cache, device, connector, stats
        self._name, self._capacity, self._moving_bytes = connector.name, capacity, 0
        self._offers: deque[tuple[Visit, deque[Place]]] = deque()
        self._moving: deque[tuple[list[PageKey], Callable[[bool], None] | None]] = deque()

    def offer(self, visit: Visit, places: Sequence[Place]) -> None:
        cache, pools, start = self._cache, self._cache.pools_of(visit.kv), 0
        if self._name not in visit.asking and self._name not in visit.stored:
            # Without a lookup, only what this worker has computed is likely to be new.
            start = cache.boundary(visit.kv.length) if visit.reserved and self._name in SHARED_TIERS else visit.kv.hit
        stored = visit.stored.get(self._name, ())
        keys = ((place, cache.key(visit.kv, place)) for place in places if cache.position(place) > start)
        wanted = deque(place for place, key in keys if key not in stored and key[1] in pools[key[0]].by_hash)
        if self._stats.pending_pages > sum(pool.total for pool in cache.pools):  # the tier hangs
            self._stats.unwritten += len(wanted)
        elif wanted:
            self._offers.append((visit, wanted))
            self._stats.pending_pages += len(wanted)

    def save(self, most_bytes: int) -> None:
        """Pack about so much of what is on offer, as far as there is room."""
        limit = min(self._moving_bytes + most_bytes, self._capacity)
        while self._offers and self._moving_bytes < limit and self._name not in self._offers[0][0].asking:
            if piece := sorted(self._next_piece(*self._offers[0])):
                keys = [key for _, _, key in piece]
                pools = self._cache.pools_of(self._offers[0][0].kv)
                pages = [pools[group].by_hash[page_hash] for group, page_hash in keys]
                order = TierOrder("save", keys, [stamp for _, stamp, _ in piece])
                self._connector.submit(order, self._device.pack(by_group(keys, pages), None))
                self._moving.append((keys, None))
                self._moving_bytes += size_of(self._cache.layout, keys)
            if not self._offers[0][1]:
                self._offers.popleft()

    def measure(self) -> None:
        """Learn what the tier holds, or that it can't be reached, without waiting for something to save."""
        self._connector.submit(TierOrder("measure"))
        self._moving.append(([], None))

    def clear(self, done: Callable[[bool], None]) -> None:
        """Remove this model's entries, after the saves in flight. `done` hears whether that worked."""
        self._connector.submit(TierOrder("clear"))
        self._moving.append(([], done))

    def on_result(self, result: TierResult) -> None:
        (keys, done), stats = self._moving.popleft(), self._stats
        self._moving_bytes -= size_of(self._cache.layout, keys)
        stats.pending_pages -= len(keys)
        stats.unwritten += len(keys) * bool(result.error)
        stats.written_bytes += result.size
        stats.evictions += result.evictions
        stats.held_bytes = stats.held_bytes if result.held_bytes is None else result.held_bytes
        if self.on_change:
            for key in () if result.error else keys:
                self.on_change(key, True)
            for key in result.evicted:
                self.on_change(key, False)
        if done:
            done(not result.error)

    def _next_piece(self, visit: Visit, places: deque[Place]) -> list[tuple[int, int, PageKey]]:
        """Each page's group, stamp and key."""
        cache, stored = self._cache, visit.stored.get(self._name, ())
        piece, size = [], 0
        while places and not fills_piece(cache.layout, size, self._capacity):
            place = places.popleft()
            group, page_hash = key = cache.key(visit.kv, place)
            if key not in stored and page_hash in cache.pools_of(visit.kv)[group].by_hash:
                piece.append((group, visit.stamp(cache.position(place)), key))
                size += cache.layout.groups[group].page_bytes
            else:
                self._stats.pending_pages -= 1
                self._stats.unwritten += key not in stored
        return piece
