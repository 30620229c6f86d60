"""What loading and saving share: one request's use of the tiers, and the pieces in which pages move."""

import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Protocol

from torch import Tensor

from twostroke.cluster.messages import TierName
from twostroke.cluster.pages import PAGE_TOKENS, PageKey
from twostroke.engine.kv_cache.layout import KVLayout
from twostroke.engine.kv_cache.manager import GroupPages, RequestKV

PIECES = 16  # in a tier's bytes in flight, so that one is read while others are unpacked
STAMP_A_TOKEN = 10**6 // PAGE_TOKENS  # ns


class Device(Protocol):
    """The part of an `Executor` that moves pages."""

    def pack(self, pages: Sequence[GroupPages], slot: int | None) -> Tensor: ...

    def unpack(self, pages: Sequence[GroupPages], slot: int | None, payload: Tensor) -> None: ...


@dataclass(eq=False, slots=True)
class Visit:
    kv: RequestKV
    reserved: bool  # another worker computes its prompt
    since: int = field(default_factory=time.time_ns)

    asking: set[TierName] = field(default_factory=set)  # these have yet to answer its lookup
    stored: dict[TierName, set[PageKey]] = field(default_factory=dict)  # of those that have
    wait_until: dict[TierName, float] = field(default_factory=dict)  # for the answers that it waits for
    given_up: set[TierName] = field(default_factory=set)

    ordered: set[PageKey] = field(default_factory=set)  # on their way, or arrived
    empty: dict[PageKey, int] | None = None  # while it holds pages to load into: those still to be filled
    own_hit: int | None = None  # in the pools, before it loaded anything
    loaded: Counter[TierName] = field(default_factory=Counter)  # pages

    offered: int | None = None  # once it has its hit: the position up to which its pages were offered for saving

    def stamp(self, position: int) -> int:
        """A page is a millisecond older than the one before it, so a prefix is evicted from its end."""
        return self.since - STAMP_A_TOKEN * position


def fills_piece(layout: KVLayout, size: int, capacity: int) -> bool:
    """`capacity` is that of all replicas, but a piece is packed or unpacked on one."""
    return size * PIECES * layout.replicas >= capacity


def size_of(layout: KVLayout, keys: Iterable[PageKey]) -> int:
    return sum(layout.groups[group].page_bytes for group, _ in keys)


def by_group(keys: Sequence[PageKey], pages: Sequence[int]) -> list[GroupPages]:
    runs = groupby(zip(keys, pages, strict=True), lambda item: item[0][0])
    return [(group, [page for _, page in run]) for group, run in runs]
