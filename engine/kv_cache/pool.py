"""The pool of KV pages, and the prefix cache that lives in the pages no request holds. Page numbers only."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from hashlib import blake2b

from twostroke.cluster.pages import PAGE_TOKENS


def extend_digests(digests: list[bytes], tokens: Sequence[int], pages: int) -> None:
    """Grow `digests` to `pages` entries. Each names its page's tokens and all before them."""
    for index in range(len(digests), pages):
        content = array("I", tokens[index * PAGE_TOKENS : (index + 1) * PAGE_TOKENS]).tobytes()
        digests.append(blake2b((digests[-1] if digests else b"") + content, digest_size=16).digest())


class PagePool:
    """Every page is free, used (by one request or, once full, by several) or cached (by none, but still findable)."""

    def __init__(self, total: int, cache_limit: int | None = None) -> None:
        self.total = total
        self.cache_limit = total if cache_limit is None else cache_limit
        # Pages are taken last-freed first, and fresh ones last: a CPU pays memory only for pages it has touched.
        self._free: list[int] = []
        self._touched = 0  # pages are numbered from 1
        self._holders: dict[int, int] = {}
        self._cached: OrderedDict[int, None] = OrderedDict()  # oldest first
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        return len(self._holders)

    @property
    def cached(self) -> int:
        return len(self._cached)

    @property
    def available(self) -> int:
        return self.total - len(self._holders)

    def match(self, digests: Iterable[bytes]) -> list[int]:
        """The pages of the longest known prefix. `share` takes them."""
        pages = []
        for digest in digests:
            page = self._page_of.get(digest)
            if page is None:
                break
            pages.append(page)
        return pages

    def unheld(self, pages: Iterable[int]) -> int:
        """How many of these pages would leave `available` by being shared."""
        return sum(page not in self._holders for page in pages)

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._cached.pop(page, None)
            self._holders[page] = self._holders.get(page, 0) + 1

    def allocate(self, count: int) -> list[int]:
        if count > self.available:
            raise ValueError(f"{count} pages were asked for, but {self.available} are available")
        pages = [self._take() for _ in range(count)]
        self._holders.update(dict.fromkeys(pages, 1))
        return pages

    def publish(self, page: int, digest: bytes) -> None:
        """Make a full page of verified entries findable. It must never be written again."""
        if digest not in self._page_of and self.cache_limit:
            self._page_of[digest] = page
            self._digest_of[page] = digest

    def release(self, pages: Sequence[int]) -> None:
        # Backwards, so that a prefix is evicted from its end and what stays of it can still be matched.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            del self._holders[page]
            if page in self._digest_of:
                self._cached[page] = None
            else:
                self._free.append(page)
        while len(self._cached) > self.cache_limit:
            self._free.append(self._evict())

    def _take(self) -> int:
        if self._free:
            return self._free.pop()
        if self._touched < self.total:
            self._touched += 1
            return self._touched
        return self._evict()

    def _evict(self) -> int:
        page, _ = self._cached.popitem(last=False)
        del self._page_of[self._digest_of.pop(page)]
        return page
