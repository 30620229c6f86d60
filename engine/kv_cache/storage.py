"""The tensors behind the cache groups, on one rank's device."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from twostroke.engine.kv_cache.layout import KVLayout
from twostroke.engine.kv_cache.manager import GroupPages
from twostroke.engine.kv_cache.page_map import PageMap, Strip, blocks_of_pages, recut
from twostroke.engine.kv_cache.spec import CacheSpec, Paged
from twostroke.kernels.interface import Kernels, Rows, Slots


class CachedLayer(Protocol):
    @property
    def cache_spec(self) -> CacheSpec: ...

    def make_cache(self, pages: int) -> Tensor:
        """Zeros, with pages as the first dimension."""


@runtime_checkable
class ShardedLayer(CachedLayer, Protocol):
    """Ranks share out its heads. Of any other layer, each holds all."""

    def strips(self, page_bytes: int) -> Sequence[Strip]:
        """In the order in which this rank's page, of that size, has them."""


@runtime_checkable
class StateLayer(CachedLayer, Protocol):
    live: Tensor  # each slot's present state; its pages are snapshots, which may be padded at their ends


@runtime_checkable
class RecurrentLayer(CachedLayer, Protocol):
    """Its state can't be rolled back, so it keeps what it needs of drafted rows until they are verified."""

    draft_width: int

    def commit(self, runs: Tensor, emitted: Tensor, cache: "LayerCache") -> None:
        """Apply the drafts that `Kernels.accept` has accepted."""


@dataclass(frozen=True, eq=False)
class PageTable:
    """One group's addressing. The slot mapping is that of the rows laid out last."""

    slots: Slots
    slot_mapping: Tensor
    tokens_per_entry: int

    def rows(self, rows: Rows) -> Rows:
        return replace(rows, state=self.slots, slot_mapping=self.slot_mapping[: len(rows)])


@dataclass(frozen=True)
class LayerCache:
    tensor: Tensor
    table: PageTable
    live: Tensor | None = None  # of a state: each slot's
    drafts: Tensor | None = None  # of a recurrent one: [slots * depth, draft_width]


Caches = Mapping[CachedLayer, LayerCache]


def first_table(caches: Caches) -> PageTable:
    return next(iter(caches.values())).table


def lay_out(kernels: Kernels, rows: Rows, offsets: Tensor, caches: Caches) -> None:
    """`Kernels.lay_out` for every group among the caches."""
    for table in dict.fromkeys(cache.table for cache in caches.values()):
        kernels.lay_out(table.rows(rows), offsets, table.tokens_per_entry)


def measure_pages(layers: Sequence[CachedLayer]) -> dict[CacheSpec, int]:
    """The bytes in a page of each group."""
    page_bytes: Counter[CacheSpec] = Counter()
    for layer in layers:
        page_bytes[layer.cache_spec] += layer.make_cache(1).nbytes
    return page_bytes


class KVStorage:
    def __init__(
        self,
        kernels: Kernels,
        layers: Sequence[CachedLayer],
        layout: KVLayout,
        slots: Sequence[Slots],
        rows: int,
        depth: int,
        rank: int = 0,
        ranks: int = 1,
    ) -> None:
        """`slots` has each group's page tables. A step has up to `rows` rows, and `depth` drafts for each slot."""
        self._kernels, self._layout = kernels, layout
        self.tables = [
            PageTable(
                own,
                kernels.zeros(rows, dtype=torch.int32),
                group.spec.tokens_per_entry if isinstance(group.spec, Paged) else group.page_tokens,
            )
            for group, own in zip(layout.groups, slots, strict=True)
        ]
        self.caches: dict[CachedLayer, LayerCache] = {}
        self._tensors: list[list[Tensor]] = [[] for _ in layout.groups]
        self._states: list[tuple[int, Tensor, Tensor]] = []  # group, live, snapshots
        self._recurrent: list[tuple[RecurrentLayer, LayerCache]] = []
        strips: list[list[tuple[int, Sequence[Strip]]]] = [[] for _ in range(len(layout.groups) + 1)]
        for layer in layers:
            number = [group.spec for group in layout.groups].index(layer.cache_spec)
            tensor = layer.make_cache(layout.groups[number].pages + 1)
            cache, count = LayerCache(tensor, self.tables[number]), len(slots[number].fields)
            if isinstance(layer, RecurrentLayer):
                drafts = kernels.zeros(count * max(depth, 1), layer.draft_width, dtype=kernels.dtype)
                cache = replace(cache, live=layer.make_cache(count), drafts=drafts)
                self._recurrent.append((layer, cache))
            elif isinstance(layer, StateLayer):
                cache = replace(cache, live=layer.live)
            self.caches[layer] = cache
            self._tensors[number].append(tensor)
            strips[number].append(_strips(layer, tensor[0].nbytes))
            if cache.live is not None:
                self._states.append((number, cache.live.flatten(1), tensor.flatten(1)))
                strips[-1].append(_strips(layer, cache.live[0].nbytes))
        self._state_bytes = sum(live[0].nbytes for _, live, _ in self._states)
        self.page_map = PageMap(strips, rank, ranks)

    def commit(self, runs: Tensor, emitted: Tensor) -> None:
        for layer, cache in self._recurrent:
            layer.commit(runs, emitted, cache)

    def clear_state(self, slot: int) -> None:
        for _, live, _ in self._states:
            live[slot].zero_()

    def restore_state(self, slot: int, group: int, page: int) -> None:
        for number, live, snapshots in self._states:
            if number == group:
                live[slot].copy_(snapshots[page, : live.shape[1]])

    def pack(self, pages: Sequence[GroupPages], slot: int | None) -> Tensor:
        parts = [self._kernels.pack_pages(self._tensors[group], own).flatten() for group, own in pages]
        if slot is not None:
            parts += [live[slot].view(torch.uint8).clone() for _, live, _ in self._states]
        if not parts:
            return torch.empty(0, dtype=torch.uint8, device=self._kernels.device)
        stored = parts[0] if len(parts) == 1 else torch.cat(parts)
        return recut(blocks_of_pages(pages, slot), [(stored, self.page_map.stored)], self.page_map.own)

    def unpack(self, pages: Sequence[GroupPages], slot: int | None, payload: Tensor) -> None:
        held = payload.to(self._kernels.device), self.page_map.own
        payload = recut(blocks_of_pages(pages, slot), [held], self.page_map.stored)
        sizes = [len(own) * self._layout.groups[group].page_bytes for group, own in pages]
        *parts, states = payload.split([*sizes, 0 if slot is None else self._state_bytes])
        for (group, own), part in zip(pages, parts, strict=True):
            self._kernels.unpack_pages(part.view(len(own), -1), self._tensors[group], own)
        for _, live, _ in self._states if slot is not None else ():
            live[slot].view(torch.uint8).copy_(states[: live[0].nbytes])
            states = states[live[0].nbytes :]


def _strips(layer: CachedLayer, size: int) -> tuple[int, Sequence[Strip]]:
    return size, layer.strips(size) if isinstance(layer, ShardedLayer) else [Strip(size)]
