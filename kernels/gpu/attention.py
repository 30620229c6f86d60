# Triton gives annotations a meaning of its own, so kernels have none but constexpr.
# mypy: allow-untyped-defs
"""Paged attention over a ragged batch, GQA or MLA, for prompts, decoding and verification alike.

A program takes one item of `work_list.py` for one KV head, so that drafts and grouped heads read the keys once.
A second kernel merges the results of split tiles. Prompts and decoding want unlike tiles, and are launched apart.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from twostroke.kernels.gpu import fp8
from twostroke.kernels.gpu.device import Chip, Device
from twostroke.kernels.gpu.launching import await_inputs
from twostroke.kernels.gpu.layout import PAGE_TOKENS
from twostroke.kernels.gpu.work_list import (
    FIRST_ITEM,
    FIRST_LANE,
    FIRST_PART,
    LANE_COUNT,
    RECORD,
    SPLITS,
    Work,
    WorkLists,
    oldest_key,
)
from twostroke.kernels.interface import Rows

NO_SCORE = tl.constexpr(-1e30)  # finite, so that a lane that has seen no key yet computes no inf - inf
LOG2_E = tl.constexpr(math.log2(math.e))
NO_POSITION = tl.constexpr(2**30)
DECODING_LANES, VERIFYING_LANES, PROMPT_LANES = 16, 64, 128
DECODING_ROWS = 16  # a request with more is a prompt
USUAL_ROWS = 4  # of a request that decodes beside a prompt
SEGMENT = 64
REPRODUCIBLE_SEGMENT, REPRODUCIBLE_SPLITS = 512, 32
REPRODUCIBLE_SUMS = 2**26  # values; a batch whose partial results might not fit is taken in several launches
MERGED = 4096  # values that a program of the merge reads at a time
MERGE_UNITS = tl.constexpr(16)  # in a tile


@triton.jit
def add_block(scores, values, scale, peak, weight, total):
    """One step of the online softmax. A block that a lane cannot see leaves its sums as they were, bit for bit."""
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    fade, shares = tl.exp2(peak - new_peak), tl.exp2(scores * scale - new_peak[:, None])
    total = tl.dot(shares.to(values.dtype), values, total * fade[:, None], input_precision="ieee")
    return new_peak, weight * fade + tl.sum(shares, 1), total


@triton.jit
def add_product(queries, keys, scores):
    """Triton shares out a product that feeds another by rows alone, so on 64 lanes both warp groups would do it all.

    It doesn't see through this `fma`, nor through the branch that masks the scores.
    """
    return tl.fma(tl.dot(queries, tl.trans(keys), input_precision="ieee"), 1.0, scores)


@triton.jit
def decode_entries(stored, query, FP8: tl.constexpr):
    """MLA's entries, which are both keys and values.

    Without `wgmma`, Triton would decode FP8 for each product, in two layouts, and such a load gets no buffers.
    It doesn't see through this sum of one term.
    """
    entries = fp8.decode(stored, query.dtype, FP8)
    if stored.dtype == tl.uint8 and query.shape[0] < 64:
        entries = tl.sum(entries[:, :, None], 2)
    return entries


@triton.jit
def blocks_below(block, split, splits, BLOCKS: tl.constexpr):
    """How many of a split's blocks come before this one. A segment has BLOCKS."""
    rest = block % (splits * BLOCKS) - split * BLOCKS
    return block // (splits * BLOCKS) * BLOCKS + tl.minimum(tl.maximum(rest, 0), BLOCKS)


@triton.jit(do_not_specialize=["slots", "positions", "horizons", "window", "first_key"])
def attention_kernel(
    queries, queries_stride, rotary, rotary_stride, cache, pages, pages_stride, slots, positions, horizons,
    out, out_stride, counts, records, items, sums, weights, window, first_key, scale, sinks,
    KV: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, ROTATED: tl.constexpr, BLOCKS: tl.constexpr,
    LANES: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr, ROTARY_COLUMNS: tl.constexpr,
    FP8: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """With `rotary`, it is MLA: a key has ROTATED more columns, and its first SIZE are the value too."""
    if EARLY:
        await_inputs()
    # Later tiles of a prompt see more keys, so they go first.
    item, kv_head = tl.load(counts) - 1 - tl.program_id(0) // KV, tl.program_id(0) % KV
    if item < 0:
        return
    record = records + tl.load(items + item) * RECORD
    first_lane, count = tl.load(record + FIRST_LANE), tl.load(record + LANE_COUNT)
    split, splits = item - tl.load(record + FIRST_ITEM), tl.load(record + SPLITS)

    own = tl.arange(0, LANES)
    lane, live = first_lane + own, own < count
    row, head = (lane // GROUP).to(tl.int64), kv_head * GROUP + lane % GROUP
    table = pages + tl.load(slots + first_lane // GROUP).to(tl.int64) * pages_stride
    newest = tl.load(horizons + row, live, other=-1)
    oldest = oldest_key(tl.load(positions + row, live, other=0), window, first_key)
    low, high = tl.min(tl.where(live, oldest, NO_POSITION), 0), tl.max(newest, 0)
    all_from, all_to = tl.max(oldest, 0), tl.min(tl.where(live, newest, NO_POSITION), 0)  # keys that every lane sees

    column = tl.arange(0, COLUMNS)[None, :]
    filled = live[:, None] & (column < SIZE)
    query = tl.load(queries + (row * queries_stride + head * SIZE)[:, None] + column, filled, other=0.0)
    if rotary is not None:
        extra = tl.arange(0, ROTARY_COLUMNS)[None, :]
        turned = rotary + (row * rotary_stride + head * ROTATED)[:, None] + extra
        rotary_query = tl.load(turned, live[:, None] & (extra < ROTATED), other=0.0)

    peak = tl.full((LANES,), NO_SCORE, tl.float32)
    weight = tl.full((LANES,), 0.0, tl.float32)
    if sinks is not None:  # the first split starts from it
        peak = tl.where(split == 0, tl.load(sinks + head) * LOG2_E, peak)
        weight = tl.where(split == 0, 1.0, weight)
    total = tl.full((LANES, COLUMNS), 0.0, tl.float32)
    first_step = blocks_below(low // KEYS, split, splits, BLOCKS)
    for step in range(first_step, blocks_below(high // KEYS + 1, split, splits, BLOCKS)):
        start = ((step // BLOCKS * splits + split) * BLOCKS + step % BLOCKS) * KEYS
        key = start + tl.arange(0, KEYS)
        stored = (key >= low) & (key <= high)
        page = tl.load(table + key // PAGE_TOKENS, stored, other=0).to(tl.int64)
        if rotary is None:
            entry = cache + (((page * (2 * KV) + kv_head) * PAGE_TOKENS + key % PAGE_TOKENS) * SIZE)[:, None]
        else:
            entry = cache + ((page * PAGE_TOKENS + key % PAGE_TOKENS) * (SIZE + ROTATED))[:, None]
        present = stored[:, None] & (column < SIZE)
        keys = tl.load(entry + column, present, other=0)
        keys = fp8.decode(keys, query.dtype, FP8) if rotary is None else decode_entries(keys, query, FP8)
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee")
        if rotary is None:
            values = fp8.decode(tl.load(entry + KV * PAGE_TOKENS * SIZE + column, present, other=0), query.dtype, FP8)
        else:
            rotary_keys = tl.load(entry + SIZE + extra, stored[:, None] & (extra < ROTATED), other=0)
            rotary_keys = fp8.decode(rotary_keys, query.dtype, FP8)
            scores = add_product(rotary_query, rotary_keys, scores)
            values = keys
        if (start < all_from) | (start + KEYS - 1 > all_to):
            seen = (key[None, :] >= oldest[:, None]) & (key[None, :] <= newest[:, None])
            scores = tl.where(seen, scores, float("-inf"))
        peak, weight, total = add_block(scores, values, scale, peak, weight, total)

    total /= tl.where(weight > 0, weight, 1.0)[:, None]
    # Read anew, or every lane's addresses would hold registers all through the loop.
    lane, live = tl.load(record + FIRST_LANE, volatile=True) + own, own < tl.load(record + LANE_COUNT, volatile=True)
    row, head, filled = (lane // GROUP).to(tl.int64), kv_head * GROUP + lane % GROUP, live[:, None] & (column < SIZE)
    if splits == 1:
        tl.store(out + (row * out_stride + head * SIZE)[:, None] + column, total, filled)
    else:
        part = (tl.load(record + FIRST_PART) + own * splits + split) * KV + kv_head
        tl.store(weights + part, tl.where(weight > 0, peak + tl.log2(weight), NO_SCORE), live)
        tl.store(sums + part[:, None] * SIZE + column, total, filled)


@triton.jit
def merge_kernel(
    counts, records, split_tiles, sums, weights, out, out_stride,
    KV: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, LANES: tl.constexpr, PARTS: tl.constexpr,
    COLUMNS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """`sums` holds each split's own result, and `weights` the binary logarithm of its softmax denominator."""
    if EARLY:
        await_inputs()
    column, heads = tl.arange(0, COLUMNS), tl.load(counts + 1) * KV
    for unit in range(tl.program_id(0), heads * MERGE_UNITS, tl.num_programs(0)):
        record, kv_head = records + tl.load(split_tiles + unit % heads // KV) * RECORD, unit % KV
        count, splits = tl.load(record + LANE_COUNT), tl.load(record + SPLITS)
        own = unit // heads * LANES + tl.arange(0, LANES)
        first_part = tl.load(record + FIRST_PART) + own * splits
        peak, weight = tl.full((LANES,), NO_SCORE, tl.float32), tl.full((LANES,), 0.0, tl.float32)
        total = tl.full((LANES, COLUMNS), 0.0, tl.float32)
        for start in range(0, tl.where(unit // heads * LANES < count, splits, 0), PARTS):
            split = start + tl.arange(0, PARTS)[None, :]
            part, exists = (first_part[:, None] + split) * KV + kv_head, (own < count)[:, None] & (split < splits)
            logarithm = tl.load(weights + part, exists, other=NO_SCORE)
            results = tl.load(sums + part[:, :, None] * SIZE + column, exists[:, :, None] & (column < SIZE), other=0.0)
            new_peak = tl.maximum(peak, tl.max(logarithm, 1))
            fade, share = tl.exp2(peak - new_peak), tl.exp2(logarithm - new_peak[:, None])
            total = total * fade[:, None] + tl.sum(results * share[:, :, None], 1)
            peak, weight = new_peak, weight * fade + tl.sum(share, 1)
        lane = tl.load(record + FIRST_LANE) + own
        first = (lane // GROUP).to(tl.int64) * out_stride + (kv_head * GROUP + lane % GROUP) * SIZE
        tl.store(out + first[:, None] + column, total / weight[:, None], (own < count)[:, None] & (column < SIZE))


@dataclass(frozen=True, slots=True)
class Problem:
    """A layer's attention, whichever its kind."""

    queries: int
    kv: int
    size: int  # of a value
    scale: float
    first_key: int
    window: int = 0
    rotated: int = 0  # further columns of MLA's keys

    @property
    def group(self) -> int:
        return self.queries // self.kv


def columns_for(size: int) -> int:
    return max(triton.next_power_of_2(size), 16)  # the least that a matrix instruction takes


def lanes_for(chip: Chip, needed: int, size: int, value_bytes: int) -> int:
    lanes = next((lanes for lanes in (DECODING_LANES, VERIFYING_LANES) if needed <= lanes), PROMPT_LANES)
    most_bytes = 2**16 if chip.shared_bytes > 200_000 else 2**15  # of queries; their sums must fit the registers
    return max(min(lanes, most_bytes // (columns_for(size) * value_bytes)), DECODING_LANES)


def stages_for(chip: Chip, hops: int) -> int:
    """Enough for two buffers in flight. A load shares the stages with the `hops` loads that lead to its address."""
    return min(2 * (hops + 1) + 1, chip.most_stages)


def tile_options(chip: Chip, lanes: int, size: int, key_values: int, value_bytes: int) -> dict[str, Any]:
    """With a block of keys, of `key_values` each, that leaves room for three."""
    columns, keys = columns_for(size), 64
    while keys > 16 and (
        keys * key_values * value_bytes > 40_000
        or (lanes * (columns + 64) + 3 * keys * key_values) * value_bytes > chip.shared_bytes
    ):
        keys //= 2
    warps = 8 if lanes * columns >= 2**14 else 4
    return {"LANES": lanes, "KEYS": keys, "COLUMNS": columns, "num_warps": warps, "num_stages": stages_for(chip, 1)}


def plan_launches(chip: Chip, problem: Problem, rows: Rows, value_bytes: int, reproducible: bool) -> Iterator[Work]:
    def lanes(needed: int) -> int:
        return lanes_for(chip, needed, problem.size, value_bytes)

    group, every, any_rows = problem.group, range(len(rows)), range(1, len(rows) + 1)
    if reproducible:
        most = max(REPRODUCIBLE_SUMS // (problem.queries * problem.size * REPRODUCIBLE_SPLITS), 1)
        for first in every[::most]:
            part, own = every[first : first + most], lanes(VERIFYING_LANES)
            yield Work(part, any_rows, group, own, REPRODUCIBLE_SEGMENT, range(1, 2), REPRODUCIBLE_SPLITS)
        return
    # Decoding wants several programs on each processor, to keep loads in flight. A prompt's tile fills one alone.
    filling, decoding_rows = triton.cdiv(chip.processors, problem.kv), rows.longest
    if rows.longest > DECODING_ROWS:
        prompts = range(DECODING_ROWS + 1, len(rows) + 1) if len(rows.starts) > 2 else any_rows
        if prompts:
            yield Work(every, prompts, group, lanes(PROMPT_LANES), SEGMENT, range(filling, filling + 1))
        if prompts is any_rows:
            return
        decoding_rows = USUAL_ROWS
    own, shares = lanes(min(decoding_rows * group, VERIFYING_LANES)), range(3 * filling, 8 * filling + 1)
    yield Work(every, range(1, DECODING_ROWS + 1), group, own, SEGMENT, shares)


def attend(
    device: Device, lists: WorkLists, problem: Problem, queries: Tensor, rotary: Tensor | None, rows: Rows,
    cache: Tensor, out: Tensor, reproducible: bool, sinks: Tensor | None = None,
) -> None:  # fmt: skip
    """Padding rows of `out` are left as they were."""
    chip, pages, requests, value_bytes = device.chip, rows.state.pages, len(rows.starts) - 1, queries.element_size()
    sizes, columns = {"KV": problem.kv, "GROUP": problem.group, "SIZE": problem.size}, columns_for(problem.size)
    for work in plan_launches(chip, problem, rows, value_bytes, reproducible):
        listed = lists.get(work, rows, problem.window, problem.first_key)
        sums = device.scratch("attention sums", work.most_parts * problem.kv * problem.size, torch.float32)
        weights = device.scratch("attention weights", work.most_parts * problem.kv, torch.float32)
        tile = tile_options(chip, work.lanes, problem.size, columns + (problem.rotated or columns), value_bytes)
        device.launch(
            attention_kernel, (work.most_items(requests) * problem.kv,),
            queries, queries.stride(0), rotary, 0 if rotary is None else rotary.stride(0), cache, pages,
            pages.stride(0), rows.slots, rows.positions, rows.horizons, out, out.stride(0), listed.counts,
            listed.records, listed.items, sums, weights, problem.window, problem.first_key,
            problem.scale * LOG2_E.value, sinks, **sizes, ROTATED=problem.rotated, BLOCKS=work.segment // tile["KEYS"],
            ROTARY_COLUMNS=columns_for(problem.rotated), FP8=fp8.has_fp8(chip), **tile,
        )  # fmt: skip
        lanes, units = work.lanes // MERGE_UNITS.value, work.most_tiles(requests) * problem.kv * MERGE_UNITS.value
        device.launch(
            merge_kernel, (min(units, 4 * chip.processors),), listed.counts, listed.records, listed.split_tiles, sums,
            weights, out, out.stride(0), **sizes, LANES=lanes, PARTS=min(max(MERGED // (lanes * columns), 1), 32),
            COLUMNS=columns, num_stages=1,
        )  # fmt: skip
