"""Which pages each request holds in each cache group: match, allocate, grow, publish, free. No tensors.

Pages are given away as soon as they are released. A step in flight may still use them, but the device works in the
order of the calls, and no step writes the target's KV in a published page.
docs/kv-cache.md explains the rules.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from twostroke.cluster.messages import Segment
from twostroke.cluster.pages import PAGE_TOKENS, PageHashes, pages_for
from twostroke.engine.kv_cache.layout import SNAPSHOT_TOKENS, UNBOUNDED, Group, KVLayout
from twostroke.engine.kv_cache.pool import NO_PAGE, PagePool

GroupPages = tuple[int, list[int]]  # a group's number, and some of its pages


@dataclass(slots=True, eq=False)
class RequestKV:
    """One request's part of the cache. Entry i of a table stands for the positions from i * page_tokens on."""

    hashes: PageHashes = field(default_factory=PageHashes)
    tables: list[list[int]] = field(default_factory=list)  # by group; NO_PAGE where it holds none
    length: int = 0  # the tokens that it was admitted with
    branch: int = 0  # where it leaves the prefix that it has in common with earlier requests
    computed: int = 0  # leading tokens whose KV is final
    capacity: int = 0  # rows can be written below this position


class KVCacheManager:
    def __init__(self, layout: KVLayout, cache_pages: int | None = None, seed: bytes = b"") -> None:
        """`cache_pages` bounds the pages of a group that are kept for reuse alone."""
        self.layout = layout
        self.pools = [PagePool(group.pages, cache_pages) for group in layout.groups]
        # Whether a request can run over its cached prefix again, as scoring a prompt does.
        self.rewinds = not layout.recurrent and all(g.is_state or g.reads_back == UNBOUNDED for g in layout.groups)
        self._caching = cache_pages != 0
        self._seed = seed
        # A snapshot of a state is of use for as long as any of the pages before it are.
        longest = max(group.reads_back for group in layout.groups)
        self._keeps = [longest if group.is_state else group.reads_back for group in layout.groups]

    def new_request(self, cache_salt: str, family: str) -> RequestKV:
        """With the prefix cache off, only requests of one `family` find each other's pages."""
        return RequestKV(PageHashes(self._seed, cache_salt, *(() if self._caching else (family,))))

    def boundary(self, length: int) -> int:
        """The last position that a sequence of `length` tokens can be resumed at, and still give logits."""
        return (length - self.layout.recurrent) // self.layout.alignment * self.layout.alignment

    def match(self, kv: RequestKV, tokens: Sequence[int]) -> int:
        """The longest prefix that every group holds."""
        hit, agreed = self.boundary(len(tokens)), -1
        hashes = kv.hashes.extend(tokens, hit)
        # The first group keeps the most, so it shows a common prefix even where the others have lost its end.
        kv.branch = hit = self._longest_prefix(self.layout.groups[0], self.pools[0], hashes, hit)
        while hit != agreed:
            agreed = hit
            for group, pool in zip(self.layout.groups, self.pools, strict=True):
                hit = self._longest_prefix(group, pool, hashes, hit)
        return hit

    def allocate(self, kv: RequestKV, hit: int, length: int, end: int, rows: int, spare: int = 0) -> bool:
        """Take the pages of a hit, and fresh ones up to `end`; or nothing, if fewer than `spare` would be left.

        Of a window, it takes enough to go on in steps of `rows`. With no rows, the KV is to come from another worker.
        """
        start = hit if rows else self.boundary(length)
        plans = []
        for group, pool, keeps in zip(self.layout.groups, self.pools, self._keeps, strict=True):
            first, shared = _index(group, start - keeps), hit // group.page_tokens
            held = [pool.by_hash.get(_hash(group, kv.hashes.values, index), NO_PAGE) for index in range(first, shared)]
            last = pages_for(min(end, start + group.reads_back + rows) if rows else end, group.page_tokens)
            fresh = min(last - first, pool.total) - len(held)
            if not group.is_state and fresh + pool.unheld(held) + spare > pool.available:
                return False
            plans.append((first, held, fresh))
        kv.tables, kv.length, kv.computed = [], length, hit
        for group, pool, (first, held, fresh) in zip(self.layout.groups, self.pools, plans, strict=True):
            pool.share(held)
            table = [NO_PAGE] * first + held + ([] if group.is_state else pool.allocate(fresh))
            if group.is_state and not rows:  # `receive` finds room for the snapshots that come
                table += [NO_PAGE] * (length // PAGE_TOKENS - len(table))
            kv.tables.append(table)
        self.grow(kv, 0)
        return True

    def grow(self, kv: RequestKV, end: int) -> None:
        """Raise `capacity` towards `end`, as far as there are pages. A snapshot that finds no room is left out."""
        kv.capacity = UNBOUNDED
        for group, pool, table in zip(self.layout.groups, self.pools, kv.tables, strict=True):
            if group.is_state:
                for position in range((len(table) + 1) * PAGE_TOKENS, kv.capacity + 1, PAGE_TOKENS):
                    table += pool.allocate(self._takes_snapshot(kv, position)) or [NO_PAGE]
            else:
                table += pool.allocate(pages_for(end, group.page_tokens) - len(table))
                kv.capacity = min(kv.capacity, len(table) * group.page_tokens)

    def publish(self, kv: RequestKV, tokens: Sequence[int], computed: int) -> None:
        """The KV of the first `computed` tokens is final: offer it to others, and release what is out of reach."""
        before = kv.computed
        kv.computed = max(before, computed)
        if self.layout.recurrent or computed // PAGE_TOKENS > before // PAGE_TOKENS:
            hashes = kv.hashes.extend(tokens, computed)
            for group, pool, table in zip(self.layout.groups, self.pools, kv.tables, strict=True):
                for index in range(before // group.page_tokens, computed // group.page_tokens):
                    pool.publish(table[index], _hash(group, hashes, index))
            self._slide(kv, self.boundary(before), self.boundary(computed))

    def free(self, kv: RequestKV) -> None:
        for pool, table in zip(self.pools, kv.tables, strict=False):
            pool.release(reversed(table))  # so that a prefix is evicted from its end, and the rest can still match
        kv.tables, kv.computed, kv.capacity = [], 0, 0

    # Moving a prompt's KV

    def first_needed(self, kv: RequestKV) -> int:
        """No KV before this position is needed once the prompt is computed."""
        start = self.boundary(kv.length) - max(self._keeps)
        return max(start, 0) // self.layout.alignment * self.layout.alignment

    def segments(self, kv: RequestKV, start: int, end: int) -> tuple[Segment, ...]:
        """What the request holds of these positions, and will still need at the end of its prompt."""
        found = []
        for number, (group, table) in enumerate(zip(self.layout.groups, kv.tables, strict=True)):
            for held, run in groupby(self._indices(kv, number, start, end), lambda index: table[index] != NO_PAGE):  # noqa: B023
                if held:
                    indices = list(run)
                    found.append(Segment(number, indices[0] * group.page_tokens, (indices[-1] + 1) * group.page_tokens))
        return tuple(found)

    def receive(self, kv: RequestKV, start: int, end: int, segments: Sequence[Segment]) -> bool:
        """Find room for another worker's `segments` of these positions. False unless they are the right ones."""
        groups = self.layout.groups
        paged = self.segments(kv, start, end)  # it holds no snapshots there yet
        snapshots = segments[len(paged) :]
        if tuple(segments[: len(paged)]) != paged:
            return False
        for number, first, last in ((segment.group, segment.start, segment.end) for segment in snapshots):
            if not 0 <= number < len(groups) or not groups[number].is_state or (first | last) % PAGE_TOKENS:
                return False
            wanted = self._indices(kv, number, start, end)
            if not wanted.start <= first // PAGE_TOKENS < last // PAGE_TOKENS <= wanted.stop:
                return False
        for segment in snapshots:
            table, pool = kv.tables[segment.group], self.pools[segment.group]
            for index in range(segment.start // PAGE_TOKENS, segment.end // PAGE_TOKENS):
                table[index] = table[index] or next(iter(pool.allocate(1)), NO_PAGE)
        return True

    def pages_of(self, kv: RequestKV, segments: Sequence[Segment]) -> Iterator[GroupPages]:
        for segment in segments:
            size = self.layout.groups[segment.group].page_tokens
            yield segment.group, kv.tables[segment.group][segment.start // size : segment.end // size]

    def _indices(self, kv: RequestKV, number: int, start: int, end: int) -> range:
        group = self.layout.groups[number]
        first = _index(group, max(start, self.boundary(kv.length) - self._keeps[number]))
        return range(first, end // PAGE_TOKENS if group.is_state else pages_for(end, group.page_tokens))

    def _longest_prefix(self, group: Group, pool: PagePool, hashes: list[bytes], hit: int) -> int:
        while True:
            needed = range(_index(group, hit - group.reads_back), hit // group.page_tokens)
            missing = next((index for index in needed if _hash(group, hashes, index) not in pool.by_hash), None)
            if missing is None:
                return hit
            hit = missing * group.page_tokens // self.layout.alignment * self.layout.alignment

    def _takes_snapshot(self, kv: RequestKV, position: int) -> bool:
        """Any boundary of an answer may be its last. What each token replaces is small, and is kept at every one."""
        if position % self.layout.alignment:
            return False
        on_grid = position % SNAPSHOT_TOKENS == 0
        return not self.layout.recurrent or on_grid or position == kv.branch or position >= self.boundary(kv.length)

    def _in_snapshot(self, kv: RequestKV, group: Group, index: int) -> bool:
        """Whether a page is needed to resume on the grid, at the branch, or at the end of the prompt."""
        end = (index + 1) * group.page_tokens
        positions = pages_for(end, SNAPSHOT_TOKENS) * SNAPSHOT_TOKENS, kv.branch, self.boundary(kv.length)
        return any(end <= position < end + group.reads_back for position in positions)

    def _slide(self, kv: RequestKV, before: int, now: int) -> None:
        for group, pool, table, keeps in zip(self.layout.groups, self.pools, kv.tables, self._keeps, strict=True):
            behind = list(range(_index(group, before - keeps), _index(group, now - keeps)))
            if group.is_state and self.layout.recurrent:
                superseded = range(_index(group, before - PAGE_TOKENS), _index(group, now - PAGE_TOKENS))
                behind += [index for index in superseded if not self._in_snapshot(kv, group, index)]
            for index in behind:
                pool.release([table[index]], evict_first=not self._in_snapshot(kv, group, index))
                table[index] = NO_PAGE


def _index(group: Group, position: int) -> int:
    return max(position, 0) // group.page_tokens


def _hash(group: Group, hashes: list[bytes], index: int) -> bytes:
    return hashes[(index + 1) * group.page_tokens // PAGE_TOKENS - 1]
