"""A model's cache groups, with the size of each one's pages and pool."""

from collections.abc import Mapping
from dataclasses import dataclass

from twostroke.cluster.pages import PAGE_TOKENS, pages_for
from twostroke.engine.kv_cache.spec import CacheSpec, Paged, State

SNAPSHOT_TOKENS = 1024  # the grid on which windows and recurrent states are kept for the prefix cache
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
    nbytes: int  # of all pools


def plan_layout(page_bytes: Mapping[CacheSpec, int], pages: int, slots: int, rows: int, lookahead: int) -> KVLayout:
    """Size the pools for `pages * PAGE_TOKENS` tokens in `slots` requests.

    A step has up to `rows` rows, and writes up to `lookahead` positions past a request's last token.
    """
    specs = sorted(page_bytes, key=lambda spec: (isinstance(spec, State), isinstance(spec, Paged) and spec.window > 0))
    paged = [spec for spec in specs if isinstance(spec, Paged)]
    alignment = max(PAGE_TOKENS, *(spec.tokens_per_entry for spec in paged))
    recurrent = any(isinstance(spec, State) and spec.recurrent for spec in specs)
    groups, max_length = [], UNBOUNDED
    for spec in specs:
        if isinstance(spec, State):
            count = min(pages, pages * PAGE_TOKENS // SNAPSHOT_TOKENS + 3 * slots) if recurrent else pages
            groups.append(Group(spec, True, PAGE_TOKENS, page_bytes[spec], count, PAGE_TOKENS))
            continue
        page_tokens = max(PAGE_TOKENS, spec.tokens_per_entry)
        count = pages_for(pages * PAGE_TOKENS, page_tokens)
        sliding = pages_for(spec.window + 2 * alignment + 2 * lookahead, page_tokens)  # what one request holds
        if spec.window and not paged[0].window:  # every slot's window, as much again for the cache, and two steps
            count = min(count, 2 * (slots * sliding + pages_for(rows, page_tokens)))
        if not spec.window or count < sliding:
            max_length = min(max_length, count * page_tokens)
        groups.append(Group(spec, False, page_tokens, page_bytes[spec], count, spec.window or UNBOUNDED))
    nbytes = sum((group.pages + 1) * group.page_bytes for group in groups)
    return KVLayout(tuple(groups), alignment, recurrent, max_length, nbytes)
