"""A worker's tiers, as its scheduler sees them."""

import logging
import time
from collections.abc import Callable, Sequence

from twostroke.cluster.kv_transfer.connector import TierConnector
from twostroke.cluster.kv_transfer.tier_orders import TierResult
from twostroke.cluster.messages import TierName, TierStats
from twostroke.cluster.pages import PAGE_TOKENS
from twostroke.engine.kv_cache.manager import KVCacheManager
from twostroke.engine.kv_cache.tiers.loading import Loader
from twostroke.engine.kv_cache.tiers.saving import Saver
from twostroke.engine.kv_cache.tiers.visit import Device, Visit

log = logging.getLogger(__name__)

OFFERED_TOKENS = 128  # of an answer at once


class TieredCache:
    """Call it from one thread, between steps."""

    def __init__(
        self,
        cache: KVCacheManager,
        device: Device,
        connectors: Sequence[TierConnector],
        capacity: int,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """The nearest tier comes first. `capacity` bounds the bytes on their way to each, and from each."""
        self.stats = {each.name: TierStats() for each in connectors}
        self.loader = Loader(cache, device, connectors, self.stats, capacity, clock)
        self.savers = {each.name: Saver(cache, device, each, self.stats[each.name], capacity) for each in connectors}
        self._cache, self._connectors, self._capacity = cache, connectors, capacity
        self._failing: set[tuple[TierName, bool]] = set()  # with whether it is writing that fails

    def start(self, visit: Visit) -> None:
        """The request has its hit."""
        self.loader.stop(visit)
        self.loader.count_hit(visit)
        visit.offered = 0

    def has_offer(self, visit: Visit) -> bool:
        """Whether enough of its pages have become final."""
        if visit.offered is None:
            return False
        in_prompt = visit.offered + PAGE_TOKENS <= visit.kv.length
        return visit.kv.computed >= visit.offered + (PAGE_TOKENS if in_prompt else OFFERED_TOKENS)

    def offer(self, visit: Visit, last: bool = False) -> None:
        places = sorted(self._cache.worth_keeping(visit.kv, visit.offered or 0, last), key=self._cache.position)
        visit.offered = visit.kv.computed - visit.kv.computed % PAGE_TOKENS
        for saver in self.savers.values():
            saver.offer(visit, places)

    def end(self, visit: Visit) -> None:
        """Call it before the request's pages are freed, which may evict some."""
        self.loader.stop(visit)
        if visit.offered is not None:
            self.offer(visit, last=True)
            self.save()

    def save(self) -> None:
        for saver in self.savers.values():
            saver.save(self._capacity // 2)  # so that one half is packed while the other is written

    def poll(self) -> bool:
        """Take the tiers' results. True if a waiting request may now be able to go on."""
        news = False
        for connector in self._connectors:
            for result, payload in connector.poll():
                self._count_faults(connector.name, result)
                if result.wrote:
                    self.savers[connector.name].on_result(result)
                else:
                    self.loader.on_result(connector.name, result, payload)
                    news = True
        return self.loader.go_on() or news

    def clear(self, done: Callable[[bool], None]) -> None:
        """Remove this model's entries from every tier. `done` hears whether that worked."""
        results: list[bool] = []

        def one_done(success: bool) -> None:
            results.append(success)
            if len(results) == len(self.savers):
                done(all(results))

        for saver in self.savers.values():
            saver.clear(one_done)

    def _count_faults(self, name: TierName, result: TierResult) -> None:
        self.stats[name].errors += bool(result.error)
        self.stats[name].damaged += result.damaged
        way, verb = (name, result.wrote), "written" if result.wrote else "read"
        if result.error and way not in self._failing:
            log.warning("the %s tier can't be %s, so more KV is computed: %s", name, verb, result.error)
            self._failing.add(way)
        elif not result.error and way in self._failing:
            log.info("the %s tier can be %s again", name, verb)
            self._failing.remove(way)
