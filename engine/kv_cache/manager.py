"""Which pages each request holds in each cache group: match, allocate, grow, publish, free. No tensors.

Pages are given away as soon as they are released. A step in flight may still use them, but the device works in the
order of the calls, and no step writes the target's KV in a published page.
docs/kv-cache.md explains the rules.
"""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from twostroke.cluster.messages import Segment
from twostroke.cluster.pages import PAGE_TOKENS, PageHashes, PageKey, pages_for
from twostroke.engine.kv_cache.layout import SNAPSHOT_TOKENS, UNBOUNDED, Group, KVLayout
from twostroke.engine.kv_cache.pool import NO_PAGE, PagePool, PoolSet
from twostroke.engine.kv_cache.spec import State

GroupPages = tuple[int, list[int]]  # a group's number, and some of its pages
Place = tuple[int, int]  # a group's number, and an index in a request's table
# A template may end a prompt with tokens that the next turn's lacks, such as <think>.
TEMPLATE_TAIL = 8


@dataclass(slots=True, eq=False)
class RequestKV:
    """One request's part of the cache. Entry i of a table stands for the positions from i * page_tokens on."""

    hashes: PageHashes = field(default_factory=PageHashes)
    tables: list[list[int]] = field(default_factory=list)  # by group; NO_PAGE where it holds none
    length: int = 0  # the tokens that it was admitted with
    branch: int = 0  # where it leaves the prefix that it has in common with earlier requests
    hit: int = 0  # where it resumed
    computed: int = 0  # leading tokens whose KV is final
    capacity: int = 0  # rows can be written below this position
    replica: int = 0  # whose pools it uses


class KVCacheManager:
    def __init__(self, layout: KVLayout, cache_pages: int | None = None, seed: bytes = b"") -> None:
        """`cache_pages` bounds the pages of a group that are kept for reuse alone."""
        self.layout = layout
        limit = cache_pages and -(-cache_pages // layout.replicas)
        self._pools = [
            [PagePool(group.pages, limit, replica * group.pages) for group in layout.groups]
            for replica in range(layout.replicas)
        ]
        self.pools = [each[0] if len(each) == 1 else PoolSet(each) for each in zip(*self._pools, strict=True)]
        # Whether a request can run over its cached prefix again, as scoring a prompt does.
        self.rewinds = not layout.recurrent and all(g.is_state or g.reads_back == UNBOUNDED for g in layout.groups)
        self._has_bulk = any(map(_is_bulky, layout.groups))
        self._caching = cache_pages != 0
        self._seed = seed
        # A snapshot is of use for as long as any of the pages before it are. Recurrent ones are too large to hold so.
        longest = 0 if layout.recurrent else max(group.reads_back for group in layout.groups)
        self._keeps = [max(longest * group.is_state, group.reads_back) for group in layout.groups]

    def new_request(self, cache_salt: str, family: str) -> RequestKV:
        """With the prefix cache off, only requests of one `family` find each other's pages."""
        return RequestKV(PageHashes(self._seed, cache_salt, *(() if self._caching else (family,))))

    def pools_of(self, kv: RequestKV) -> list[PagePool]:
        return self._pools[kv.replica]

    def boundary(self, length: int) -> int:
        """The last position that a sequence of `length` tokens can be resumed at, and still give logits."""
        return (length - self.layout.recurrent) // self.layout.alignment * self.layout.alignment

    def match(self, kv: RequestKV, tokens: Sequence[int], stored: Container[PageKey] = ()) -> int:
        """The longest prefix that every group holds, in its pool or else among the `stored` pages."""
        hit, agreed = self.boundary(len(tokens)), -1
        hashes = kv.hashes.extend(tokens, hit)
        # The first group keeps the most, so it shows a common prefix even where the others have lost its end.
        kv.branch = hit = self._longest_prefix(kv, 0, hashes, hit, stored)
        while hit != agreed:
            agreed = hit
            for number in range(len(self.layout.groups)):
                hit = self._longest_prefix(kv, number, hashes, hit, stored)
        return hit

    def allocate(
        self, kv: RequestKV, hit: int, length: int, end: int, rows: int, spare: int = 0, lacking: Sequence[Place] = ()
    ) -> bool:
        """Take the pages of a hit, and fresh ones up to `end`; or nothing, if fewer than `spare` would be left.

        Of a window, it takes enough to go on in steps of `rows`. With no rows, the KV is to come from another worker.
        What the pools are `lacking` of the hit gets fresh pages too, for a tier to fill.
        """
        start = hit if rows else self.boundary(length)
        plans, pools = [], self.pools_of(kv)
        for number, (group, pool, keeps) in enumerate(zip(self.layout.groups, pools, self._keeps, strict=True)):
            first, shared = _index(group, start - keeps), hit // group.page_tokens
            held = [pool.by_hash.get(_hash(group, kv.hashes.values, index), NO_PAGE) for index in range(first, shared)]
            last = pages_for(min(end, start + group.reads_back + rows) if rows else end, group.page_tokens)
            fresh = min(last - first, pool.total) - len(held)
            empty = [index for own, index in lacking if own == number]
            if not group.is_state and fresh + len(empty) + pool.unheld(held) + spare > pool.available:
                return False
            if empty and len(empty) + pool.unheld(held) > pool.available:
                return False
            plans.append((first, held, fresh, empty))
        kv.tables, kv.length, kv.computed, kv.hit = [], length, hit, hit
        for group, pool, (first, held, fresh, empty) in zip(self.layout.groups, pools, plans, strict=True):
            pool.share(held)
            table = [NO_PAGE] * first + held + ([] if group.is_state else pool.allocate(fresh))
            for index, page in zip(empty, pool.allocate(len(empty)), strict=True):
                table[index] = page
            if group.is_state and not rows:  # `receive` finds room for the snapshots that come
                table += [NO_PAGE] * (length // PAGE_TOKENS - len(table))
            kv.tables.append(table)
        self.grow(kv, min(end, start + rows) if rows and self.layout.recurrent else 0)
        return True

    def grow(self, kv: RequestKV, end: int) -> None:
        """Raise `capacity` towards `end`, as far as there are pages. A snapshot that finds no room is left out."""
        kv.capacity = UNBOUNDED
        for group, pool, table in zip(self.layout.groups, self.pools_of(kv), kv.tables, strict=True):
            if group.is_state:
                last = min(kv.capacity, end) if self.layout.recurrent else kv.capacity
                for position in range((len(table) + 1) * PAGE_TOKENS, last + 1, PAGE_TOKENS):
                    table += pool.allocate(self._takes_snapshot(kv, position)) or [NO_PAGE]
                kv.capacity = min(kv.capacity, (len(table) + 1) * PAGE_TOKENS - 1)
            else:
                table += pool.allocate(pages_for(end, group.page_tokens) - len(table))
                kv.capacity = min(kv.capacity, len(table) * group.page_tokens)

    def publish(self, kv: RequestKV, tokens: Sequence[int], computed: int) -> None:
        """The KV of the first `computed` tokens is final: offer it to others, and release what is out of reach."""
        before = kv.computed
        kv.computed = max(before, computed)
        if self.layout.recurrent or computed // PAGE_TOKENS > before // PAGE_TOKENS:
            hashes = kv.hashes.extend(tokens, computed)
            for group, pool, table in zip(self.layout.groups, self.pools_of(kv), kv.tables, strict=True):
                for index in range(before // group.page_tokens, computed // group.page_tokens):
                    pool.publish(table[index], _hash(group, hashes, index))
            self._slide(kv, self.boundary(before), self.boundary(computed))

    def free(self, kv: RequestKV) -> None:
        for pool, table in zip(self.pools_of(kv), kv.tables, strict=False):
            pool.release(reversed(table))  # so that a prefix is evicted from its end, and the rest can still match
        kv.tables, kv.computed, kv.capacity = [], 0, 0

    # For the tiers

    def key(self, kv: RequestKV, place: Place) -> PageKey:
        return place[0], _hash(self.layout.groups[place[0]], kv.hashes.values, place[1])

    def position(self, place: Place) -> int:
        """Where its page ends."""
        return (place[1] + 1) * self.layout.groups[place[0]].page_tokens

    def places(self, start: int, end: int) -> Iterator[Place]:
        """The pages that end after `start`, and by `end`."""
        for number, group in enumerate(self.layout.groups):
            yield from ((number, index) for index in range(_index(group, start), _index(group, end)))

    def lacking(self, kv: RequestKV, hit: int, reserved_length: int = 0) -> list[Place]:
        """What the pools lack to go on from `hit`; or to hold the rest of a prompt that another worker computes."""
        start, found = max(hit, self.boundary(reserved_length)), []
        for number, (group, pool) in enumerate(zip(self.layout.groups, self.pools_of(kv), strict=True)):
            needed = range(_index(group, max(hit - group.reads_back, start - self._keeps[number])), _index(group, hit))
            found += [(number, index) for index in needed if _hash(group, kv.hashes.values, index) not in pool.by_hash]
        return found

    def worth_keeping(self, kv: RequestKV, start: int, last: bool) -> list[Place]:
        """Of the final pages from `start` on: of windows and recurrent states, only snapshots.

        The `last` call adds the snapshot at the request's end.
        """
        found = []
        for number, group in enumerate(self.layout.groups):
            every = group.reads_back == UNBOUNDED or (group.is_state and not _is_bulky(group))
            ending = _index(group, self.boundary(kv.computed) - group.reads_back) if last and not every else UNBOUNDED
            for index in range(min(_index(group, start), ending), _index(group, kv.computed)):
                if every or index >= ending or self._in_snapshot(kv, group, index):
                    found.append((number, index))
        return found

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
            table, pool = kv.tables[segment.group], self.pools_of(kv)[segment.group]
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

    def _longest_prefix(
        self, kv: RequestKV, number: int, hashes: list[bytes], hit: int, stored: Container[PageKey]
    ) -> int:
        group, held = self.layout.groups[number], self.pools_of(kv)[number].by_hash
        while True:
            needed = range(_index(group, hit - group.reads_back), hit // group.page_tokens)
            unheld = (index for index in needed if _hash(group, hashes, index) not in held)
            missing = next((index for index in unheld if (number, _hash(group, hashes, index)) not in stored), None)
            if missing is None:
                return hit
            hit = missing * group.page_tokens // self.layout.alignment * self.layout.alignment

    def _takes_snapshot(self, kv: RequestKV, position: int) -> bool:
        """Any boundary of an answer may be its last. What each token replaces is small, and is kept at every one."""
        if position % self.layout.alignment:
            return False
        on_grid = position % SNAPSHOT_TOKENS == 0
        near_end = position >= self.boundary(kv.length - TEMPLATE_TAIL)
        return not self.layout.recurrent or on_grid or position == kv.branch or near_end

    def _in_snapshot(self, kv: RequestKV, group: Group, index: int) -> bool:
        """Whether a page is needed to resume on the grid, at the branch or the hit, or at the end of the prompt."""
        end = (index + 1) * group.page_tokens
        ends = self.boundary(kv.length), self.boundary(kv.length - TEMPLATE_TAIL * self._has_bulk)
        positions = pages_for(end, SNAPSHOT_TOKENS) * SNAPSHOT_TOKENS, kv.branch, kv.hit * self._has_bulk, *ends
        return any(end <= position < end + group.reads_back for position in positions)

    def _slide(self, kv: RequestKV, before: int, now: int) -> None:
        pools = self.pools_of(kv)
        for group, pool, table, keeps in zip(self.layout.groups, pools, kv.tables, self._keeps, strict=True):
            for index in range(_index(group, before - keeps), _index(group, now - keeps)):
                kept = self._in_snapshot(kv, group, index)
                if _is_bulky(group) and not kept:
                    pool.discard(table[index])
                else:
                    pool.release([table[index]], evict_first=not kept)
                table[index] = NO_PAGE


def _is_bulky(group: Group) -> bool:
    """Recurrent states and pending rows are so large that only the likeliest places to resume are worth them."""
    return group.spec.recurrent if isinstance(group.spec, State) else group.spec.run > 0


def _index(group: Group, position: int) -> int:
    return max(position, 0) // group.page_tokens


def _hash(group: Group, hashes: list[bytes], index: int) -> bytes:
    return hashes[(index + 1) * group.page_tokens // PAGE_TOKENS - 1]
