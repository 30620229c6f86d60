"""A model's cache groups, with the size of each one's pages and pool."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from twostroke.cluster.pages import PAGE_TOKENS, pages_for
from twostroke.engine.kv_cache.spec import CacheSpec, Paged, State

SNAPSHOT_TOKENS = 1024  # the grid on which windows and recurrent states are kept for the prefix cache
WINDOW_ROOM = 4
FEWEST_REQUESTS = 8  # whose windows and snapshots have room in any case
UNBOUNDED = 2**62


@dataclass(frozen=True, slots=True)
class Group:
    spec: CacheSpec
    is_state: bool
    page_tokens: int  # positions that one page stands for
    page_bytes: int  # of all its layers, on this rank
    pages: int  # in its pool, numbered from 1
    reads_back: int  # to go on from a position, the pages of this many positions before it are needed


@dataclass(frozen=True, slots=True)
class KVLayout:
    groups: tuple[Group, ...]  # the paged ones first, led by those without a window
    alignment: int  # a prefix can be resumed only at multiples of this
    recurrent: bool
    max_length: int  # the most tokens of a request that has the pools to itself
    nbytes: int  # of all pools, on this rank
    replicas: int = 1  # ranks that each have requests and such pools of their own; pages are numbered through all

    def crossing_bytes(self, tokens: int) -> int:
        """At most this much of so many tokens' KV is handed off, states apart."""
        paged = (group for group in self.groups if not group.is_state)
        return sum(min(tokens, g.reads_back + self.alignment) * g.page_bytes // g.page_tokens for g in paged)


def nominal_sizes(layers: Iterable[CacheSpec]) -> dict[CacheSpec, float]:
    """By group, the 16-bit words of a token's KV or of a float32 state. All ranks get the same."""
    sizes: dict[CacheSpec, float] = defaultdict(float)
    for spec in layers:
        sizes[spec] += (
            math.prod(spec.entry) / spec.tokens_per_entry if isinstance(spec, Paged) else 2 * math.prod(spec.shape)
        )
    return sizes


def plan_layout(
    page_bytes: Mapping[CacheSpec, int],
    pages: int,
    slots: int,
    rows: int,
    lookahead: int,
    sizes: Mapping[CacheSpec, float] | None = None,
) -> KVLayout:
    """Size the pools for `pages * PAGE_TOKENS` tokens in `slots` requests.

    A step has up to `rows` rows, and writes up to `lookahead` positions past a request's last token. By their nominal
    `sizes`, recurrent snapshots get at most the room of the KV without a window. Beside compressed KV, which is
    small, the windows get at most `WINDOW_ROOM` times its room.
    """
    specs = sorted(page_bytes, key=_order)
    paged = [spec for spec in specs if isinstance(spec, Paged)]
    alignment = max(PAGE_TOKENS, *(spec.tokens_per_entry for spec in paged))
    recurrent = any(isinstance(spec, State) and spec.recurrent for spec in specs)
    compresses = any(spec.tokens_per_entry > 1 for spec in paged)
    sizes = sizes or dict.fromkeys(specs, 1.0)
    full, windows = (sum(sizes[spec] for spec in paged if bool(spec.window) == kind) for kind in (False, True))
    states = sum(sizes[spec] for spec in specs if isinstance(spec, State) and spec.recurrent)
    groups, max_length = [], UNBOUNDED
    for spec in specs:
        if isinstance(spec, State):
            count, tokens = pages, pages * PAGE_TOKENS
            if recurrent:
                affordable = max(int(tokens * (full or windows) / states), FEWEST_REQUESTS)
                count = min(pages, tokens // SNAPSHOT_TOKENS + 4 * slots, affordable)
            groups.append(Group(spec, True, PAGE_TOKENS, page_bytes[spec], count, PAGE_TOKENS))
            continue
        page_tokens = max(PAGE_TOKENS, spec.tokens_per_entry)
        count = pages_for(pages * PAGE_TOKENS, page_tokens)
        sliding = pages_for(spec.window + 2 * alignment + 2 * lookahead, page_tokens)  # what one request holds
        if spec.window and not paged[0].window:  # every slot's window, as much again for the cache, and two steps
            steps = 2 * pages_for(rows, page_tokens)
            share = WINDOW_ROOM * full / windows if compresses else 1
            affordable = max(int(count * share), FEWEST_REQUESTS * sliding + steps)
            count = min(count, 2 * slots * sliding + steps, affordable)
        if not spec.window or count < sliding:
            max_length = min(max_length, count * page_tokens)
        reads_back = max(spec.window - spec.run, 1) if spec.window else UNBOUNDED
        groups.append(Group(spec, False, page_tokens, page_bytes[spec], count, reads_back))
    nbytes = sum((group.pages + 1) * group.page_bytes for group in groups)
    return KVLayout(tuple(groups), alignment, recurrent, max_length, nbytes)


def _order(spec: CacheSpec) -> tuple[int, int]:
    """The first group stands for the pool in reports, so its pages should be of the usual length."""
    return (2, 0) if isinstance(spec, State) else (spec.window > 0, spec.tokens_per_entry)
