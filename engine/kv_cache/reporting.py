"""Tells the router which pages of the first cache group a worker holds, in its pool or in its host's memory."""

from twostroke.cluster.messages import CacheReport
from twostroke.cluster.pages import PageKey
from twostroke.engine.kv_cache.pool import PagePool, PoolSet


class CacheReporter:
    def __init__(self, pool: PagePool | PoolSet) -> None:
        self.serial = 0  # of the last report
        self.changed: set[bytes] = set()  # since then
        self._pool, self._on_host = pool, set[bytes]()
        pool.on_change = self.changed.add

    def on_host_change(self, key: PageKey, held: bool) -> None:
        if key[0] == 0:
            (self._on_host.add if held else self._on_host.discard)(key[1])
            self.changed.add(key[1])

    def report(self, whole: bool = False) -> CacheReport:
        pages = self._on_host.union(self._pool.by_hash) if whole else self.changed
        stored = {page for page in pages if page in self._pool.by_hash or page in self._on_host}
        self.serial += 1
        report = CacheReport(self.serial, b"".join(stored), b"".join(pages - stored), whole)
        self.changed.clear()
        return report
