"""One group's pages, and the prefix cache that lives in those that no request holds. Page numbers only."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence

NO_PAGE = 0  # in a page table; on the device it takes the writes that nobody will read


class PagePool:
    """Every page is free, used (by one request or, once published, by several) or cached (by none, but findable)."""

    def __init__(self, total: int, cache_limit: int | None = None, before: int = 0) -> None:
        """Its pages are numbered from `before` + 1."""
        self.total, self._before = total, before
        self.by_hash: dict[bytes, int] = {}  # the published pages
        self.evictions = 0
        self.on_change: Callable[[bytes], None] | None = None  # with a hash that has come or gone
        self._cache_limit = total if cache_limit is None else cache_limit
        # Pages are taken last-freed first, and fresh ones last: a CPU pays memory only for pages it has touched.
        self._free: list[int] = []
        self._touched = 0
        self._holders: dict[int, int] = {}
        self._cached: OrderedDict[int, None] = OrderedDict()  # the next to be evicted is first
        self._hash_of: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        return len(self._holders)

    @property
    def cached(self) -> int:
        return len(self._cached)

    @property
    def available(self) -> int:
        return self.total - len(self._holders)

    def unheld(self, pages: Iterable[int]) -> int:
        """How many of these pages would leave `available` by being shared."""
        return sum(page != NO_PAGE and page not in self._holders for page in pages)

    def share(self, pages: Iterable[int]) -> None:
        for page in filter(None, pages):
            self._cached.pop(page, None)
            self._holders[page] = self._holders.get(page, 0) + 1

    def allocate(self, count: int) -> list[int]:
        """Up to `count` pages: as many as are available."""
        pages = [self._take() for _ in range(min(count, self.available))]
        self._holders.update(dict.fromkeys(pages, 1))
        return pages

    def publish(self, page: int, page_hash: bytes) -> None:
        """Make a full page of verified entries findable. It must never be written again."""
        if page != NO_PAGE and page_hash not in self.by_hash:
            self.by_hash[page_hash] = page
            self._hash_of[page] = page_hash
            if self.on_change:
                self.on_change(page_hash)

    def discard(self, page: int) -> None:
        """Release a page, and unless others hold it, forget it."""
        if self._holders.get(page) == 1 and page in self._hash_of:
            self._forget(page)
        self.release([page])

    def reset(self) -> None:
        """Forget every page. Requests keep those that they hold."""
        for page in list(self._hash_of):
            self._forget(page)
        self._free += self._cached
        self._cached.clear()

    def release(self, pages: Iterable[int], evict_first: bool = False) -> None:
        """They will be evicted in this order: after all that are cached now, unless `evict_first`."""
        for page in filter(None, pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            del self._holders[page]
            if page in self._hash_of:
                self._cached[page] = None
                self._cached.move_to_end(page, last=not evict_first)
            else:
                self._free.append(page)
        while len(self._cached) > self._cache_limit:
            self._free.append(self._evict())

    def _take(self) -> int:
        if self._free:
            return self._free.pop()
        if self._touched < self.total:
            self._touched += 1
            return self._before + self._touched
        return self._evict()

    def _evict(self) -> int:
        page, _ = self._cached.popitem(last=False)
        self.evictions += 1
        self._forget(page)
        return page

    def _forget(self, page: int) -> None:
        page_hash = self._hash_of.pop(page)
        del self.by_hash[page_hash]
        if self.on_change:
            self.on_change(page_hash)


class PoolSet:
    """The replicas' pools of one group, as the worker reports them. It is also the collection of their hashes."""

    def __init__(self, pools: Sequence[PagePool]) -> None:
        self._pools, self.by_hash, self.total = pools, self, sum(pool.total for pool in pools)
        self.on_change: Callable[[bytes], None] | None = None
        for pool in pools:
            pool.on_change = self._changed

    @property
    def used(self) -> int:
        return sum(pool.used for pool in self._pools)

    @property
    def cached(self) -> int:
        return sum(pool.cached for pool in self._pools)

    @property
    def evictions(self) -> int:
        return sum(pool.evictions for pool in self._pools)

    def reset(self) -> None:
        for pool in self._pools:
            pool.reset()

    def __contains__(self, page_hash: object) -> bool:
        return any(page_hash in pool.by_hash for pool in self._pools)

    def __iter__(self) -> Iterator[bytes]:
        return (page_hash for pool in self._pools for page_hash in pool.by_hash)

    def __len__(self) -> int:
        return sum(len(pool.by_hash) for pool in self._pools)

    def _changed(self, page_hash: bytes) -> None:
        if self.on_change:
            self.on_change(page_hash)
