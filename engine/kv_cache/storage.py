"""The tensors behind the cache groups, on one rank's device."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from twostroke.engine.kv_cache.layout import KVLayout
from twostroke.engine.kv_cache.manager import GroupPages
from twostroke.engine.kv_cache.spec import CacheSpec, Paged
from twostroke.kernels.interface import Kernels, Rows, Slots


class CachedLayer(Protocol):
    @property
    def cache_spec(self) -> CacheSpec: ...

    def make_cache(self, pages: int) -> Tensor:
        """Zeros, with pages as the first dimension."""


@runtime_checkable
class StateLayer(CachedLayer, Protocol):
    live: Tensor  # each slot's present state; its pages are snapshots, which may be padded at their ends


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


def lay_out(kernels: Kernels, rows: Rows, offsets: Tensor, caches: Sequence[LayerCache]) -> None:
    """`Kernels.lay_out` for every group among the caches."""
    for table in dict.fromkeys(cache.table for cache in caches):
        kernels.lay_out(table.rows(rows), offsets, table.tokens_per_entry)


def measure_pages(layers: Sequence[CachedLayer]) -> dict[CacheSpec, int]:
    """The bytes in a page of each group."""
    page_bytes: Counter[CacheSpec] = Counter()
    for layer in layers:
        page_bytes[layer.cache_spec] += layer.make_cache(1).nbytes
    return page_bytes


class KVStorage:
    def __init__(
        self, kernels: Kernels, layers: Sequence[CachedLayer], layout: KVLayout, slots: Sequence[Slots], rows: int
    ) -> None:
        """`slots` has each group's page tables, and a step has up to `rows` rows."""
        self._kernels, self._layout = kernels, layout
        self.tables = [
            PageTable(
                own,
                kernels.zeros(rows, dtype=torch.int32),
                group.spec.tokens_per_entry if isinstance(group.spec, Paged) else group.page_tokens,
            )
            for group, own in zip(layout.groups, slots, strict=True)
        ]
        self.caches: list[LayerCache] = []  # by layer
        self._tensors: list[list[Tensor]] = [[] for _ in layout.groups]
        self._states: list[tuple[int, Tensor, Tensor]] = []  # group, live, snapshots
        for layer in layers:
            number = [group.spec for group in layout.groups].index(layer.cache_spec)
            tensor = layer.make_cache(layout.groups[number].pages + 1)
            self.caches.append(LayerCache(tensor, self.tables[number]))
            self._tensors[number].append(tensor)
            if isinstance(layer, StateLayer):
                self._states.append((number, layer.live.flatten(1), tensor.flatten(1)))
        self.state_bytes = sum(live[0].nbytes for _, live, _ in self._states)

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
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def unpack(self, pages: Sequence[GroupPages], slot: int | None, payload: Tensor) -> None:
        sizes = [len(own) * self._layout.groups[group].page_bytes for group, own in pages]
        *parts, states = payload.to(self._kernels.device).split([*sizes, 0 if slot is None else self.state_bytes])
        for (group, own), part in zip(pages, parts, strict=True):
            self._kernels.unpack_pages(part.view(len(own), -1), self._tensors[group], own)
        for _, live, _ in self._states if slot is not None else ():
            live[slot].view(torch.uint8).copy_(states[: live[0].nbytes])
            states = states[live[0].nbytes :]
