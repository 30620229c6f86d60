# Triton gives annotations a meaning of its own, so kernels have none but constexpr.
# mypy: allow-untyped-defs
"""Attention's work list, made on the device, since only the device knows how long each context is.

A lane is one query head of one row, and a tile is some of one request's lanes that share a KV head. Keys come in
segments at fixed positions, and of a tile's n splits, number s % n takes segment s. An item is one split of one tile.
A tile gets as many splits as keep its items within a share of the whole launch's keys. Where a row's bits must not
depend on the batch, n is fixed instead, and only the splits that have no segment yet are left out.
"""

from collections.abc import Hashable
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from twostroke.kernels.gpu.device import Action, Device
from twostroke.kernels.gpu.launching import await_inputs
from twostroke.kernels.interface import Rows

# A tile's record. A tile with several splits has room for its partial results from FIRST_PART on.
FIRST_LANE, LANE_COUNT, SPLITS, FIRST_ITEM, FIRST_PART, RECORD = map(tl.constexpr, range(6))
LISTED = 512  # tiles at a time


@dataclass(frozen=True, slots=True)
class Work:
    """What one launch takes of a batch, and how it is cut."""

    rows: range
    request_rows: range  # only requests with this many rows
    group: int  # lanes in a row
    lanes: int  # in a tile
    segment: int  # keys
    shares: range  # the keys are cut into as many shares as there are tiles, within these bounds
    fixed_splits: int = 0  # in place of shares

    def most_tiles(self, requests: int) -> int:
        each = triton.cdiv(min(self.request_rows[-1], len(self.rows)) * self.group, self.lanes)
        return min(len(self.rows) * self.group // self.lanes + requests, requests * each)

    def most_items(self, requests: int) -> int:
        tiles = self.most_tiles(requests)
        return tiles * self.fixed_splits or tiles + min(max(tiles, self.shares[0]), self.shares[-1])

    @property
    def most_parts(self) -> int:
        """Lanes of all the items of split tiles. Such a tile has over one share, so under two items for each."""
        return len(self.rows) * self.group * self.fixed_splits or 2 * self.shares[-1] * self.lanes


@dataclass(frozen=True, slots=True)
class WorkList:
    counts: Tensor  # of items, and of tiles that are split
    records: Tensor  # [tiles, RECORD], flat
    items: Tensor  # each one's tile
    split_tiles: Tensor


@triton.jit
def oldest_key(position, window, first_key):
    return tl.maximum(first_key, tl.where(window > 0, position + 1 - window, 0))


@triton.jit
def last_up_to(values, stride, count, wanted):
    """A binary search for each of `wanted`, among rising values whose first is not above it."""
    found, span = tl.zeros_like(wanted), count
    while span > 1:
        found += tl.where(tl.load(values + (found + span // 2) * stride) <= wanted, span // 2, 0)
        span -= span // 2
    return found


@triton.jit(
    do_not_specialize=[
        "starts", "positions", "horizons", "requests", "first_row", "end_row", "fewest_rows", "most_rows", "window",
        "first_key", "fewest_shares", "most_shares", "fixed_splits", "group", "lanes", "segment",
    ]
)  # fmt: skip
def work_list_kernel(
    starts, positions, horizons, requests, first_row, end_row, fewest_rows, most_rows, window, first_key,
    fewest_shares, most_shares, fixed_splits, group, lanes, segment, first_tiles, counts, records, items, split_tiles,
    LISTED: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """One program, which goes from requests to tiles to items."""
    if EARLY:
        await_inputs()
    index, tiles = tl.arange(0, LISTED), 0
    for start in range(0, requests, LISTED):
        request = tl.minimum(start + index, requests - 1)
        first, end = tl.load(starts + request), tl.load(starts + request + 1)
        taken = (start + index < requests) & (end - first >= fewest_rows) & (end - first <= most_rows)
        own = tl.cdiv(tl.maximum(tl.minimum(end, end_row) - tl.maximum(first, first_row), 0) * group, lanes)
        own = tl.where(taken, own, 0)
        tl.store(first_tiles + request, tiles + tl.cumsum(own, 0) - own, start + index < requests)
        tiles += tl.sum(own, 0)
    tl.debug_barrier()

    total = 0
    for start in range(0, tiles, LISTED):
        tile = tl.minimum(start + index, tiles - 1)
        request = last_up_to(first_tiles, 1, requests, tile)
        first = tl.maximum(tl.load(starts + request), first_row) * group
        first += (tile - tl.load(first_tiles + request)) * lanes
        count = tl.minimum(tl.minimum(tl.load(starts + request + 1), end_row) * group - first, lanes)
        low = tl.where(fixed_splits > 0, 0, oldest_key(tl.load(positions + first // group), window, first_key))
        segments = tl.maximum(tl.load(horizons + (first + count - 1) // group) // segment + 1 - low // segment, 1)
        record, exists = records + tile * RECORD, start + index < tiles
        tl.store(record + FIRST_LANE, first, exists)
        tl.store(record + LANE_COUNT, count, exists)
        tl.store(record + SPLITS, segments, exists)
        total += tl.sum(tl.where(exists, segments, 0), 0)
    tl.debug_barrier()

    share = tl.maximum(tl.cdiv(total, tl.minimum(tl.maximum(tiles, fewest_shares), most_shares)), 1)
    item_count, split_count, parts = 0, 0, 0
    for start in range(0, tiles, LISTED):
        record, exists = records + (start + index) * RECORD, start + index < tiles
        segments = tl.load(record + SPLITS, exists, other=0)
        splits = tl.where(fixed_splits > 0, tl.minimum(segments, fixed_splits), tl.cdiv(segments, share))
        is_split = (splits > 1).to(tl.int32)
        room = is_split * splits * tl.load(record + LANE_COUNT, exists, other=0)
        tl.debug_barrier()  # the splits replace the segments
        tl.store(record + SPLITS, splits, exists)
        tl.store(record + FIRST_ITEM, item_count + tl.cumsum(splits, 0) - splits, exists)
        tl.store(record + FIRST_PART, parts + tl.cumsum(room, 0) - room, exists)
        tl.store(split_tiles + split_count + tl.cumsum(is_split, 0) - 1, start + index, splits > 1)
        item_count, split_count = item_count + tl.sum(splits, 0), split_count + tl.sum(is_split, 0)
        parts += tl.sum(room, 0)
    tl.debug_barrier()

    for start in range(0, item_count, LISTED):
        item = start + index
        tl.store(items + item, last_up_to(records + FIRST_ITEM, RECORD, tiles, item), item < item_count)
    tl.store(counts, item_count)
    tl.store(counts + 1, split_count)


class WorkLists:
    """Makes the lists. The layers of one recording share theirs, until its rows are laid out anew."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._sharing = False
        self._made: dict[Hashable, tuple[Rows, WorkList]] = {}  # the rows are held so that their ids stay theirs

    def share(self, calls: Action) -> None:
        """A graph can't rely on a list that another made, so none comes in or goes out."""
        self._sharing = True
        self.forget()
        try:
            calls()
        finally:
            self._sharing = False

    def forget(self) -> None:
        self._made.clear()

    def get(self, work: Work, rows: Rows, window: int, first_key: int) -> WorkList:
        if not self._sharing:
            self.forget()
        key = work, window, first_key, id(rows.starts), id(rows.positions), id(rows.horizons)
        if key not in self._made:
            self._made[key] = rows, self._make(f"work list {len(self._made)}", work, rows, window, first_key)
        return self._made[key][1]

    def _make(self, name: str, work: Work, rows: Rows, window: int, first_key: int) -> WorkList:
        requests = len(rows.starts) - 1
        tiles = work.most_tiles(requests)
        sizes = {
            "first tiles": requests, "counts": 2, "records": tiles * RECORD.value, "items": work.most_items(requests),
            "split tiles": tiles,
        }  # fmt: skip
        first_tiles, *parts = (self._device.scratch(f"{name} {of}", size, torch.int32) for of, size in sizes.items())
        self._device.launch(
            work_list_kernel, (1,), rows.starts, rows.positions, rows.horizons, requests, work.rows.start,
            work.rows.stop, work.request_rows[0], work.request_rows[-1], window, first_key, work.shares[0],
            work.shares[-1], work.fixed_splits, work.group, work.lanes, work.segment, first_tiles, *parts,
            LISTED=LISTED, num_warps=8,
        )  # fmt: skip
        return WorkList(*parts)
