# Triton gives annotations a meaning of its own, so kernels have none but constexpr.
# mypy: allow-untyped-defs
"""Paged attention over a ragged batch, GQA or MLA, for prompts, decoding and verification alike.

A lane is one query head of one row. A program takes a tile of one request's lanes that share a KV head, so that drafts
and grouped heads read the keys once. When that makes too few programs, the keys are split among several, and a second
kernel merges their sums. Block b of the keys belongs to split b % splits: the splits are fixed by position, equally
loaded at any length, and their number does not grow with the context.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from twostroke.kernels.gpu.device import Chip, Device
from twostroke.kernels.gpu.launching import await_inputs
from twostroke.kernels.gpu.layout import PAGE_TOKENS
from twostroke.kernels.interface import Rows

NO_SCORE = tl.constexpr(-1e30)  # finite, so that a lane that has seen no key yet computes no inf - inf
NO_POSITION = tl.constexpr(2**30)
SEARCHED = tl.constexpr(512)  # requests at a time, in the search for a tile's owner
DECODING_LANES, VERIFYING_LANES, PROMPT_LANES = 16, 64, 128
MOST_SPLITS, REPRODUCIBLE_SPLITS = 32, 4
MERGED = 4096  # values that one program of the merge reads


@triton.jit(do_not_specialize=["slots", "starts", "positions", "horizons", "requests", "splits", "window", "first_key"])
def attention_kernel(
    queries, queries_stride, rotary, rotary_stride, cache, pages, pages_stride, slots, starts, positions, horizons,
    out, out_stride, sums, weights, requests, splits, window, first_key, scale,
    KV: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, ROTATED: tl.constexpr,
    LANES: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr, ROTARY_COLUMNS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """With `rotary`, it is MLA: a key has ROTATED more columns, and its first SIZE are the value too."""
    if EARLY:
        await_inputs()
    # Later tiles of a prompt see more keys, so they go first. Request i owns tiles from its first lane // LANES + i.
    tile, kv_head = (tl.num_programs(0) - 1 - tl.program_id(0)) // KV, tl.program_id(0) % KV
    split = tl.program_id(1)
    request = -1
    for searched in range(0, requests, SEARCHED):
        index = searched + tl.arange(0, SEARCHED)
        first_tile = tl.load(starts + index, index < requests, other=0) * GROUP // LANES + index
        request += tl.sum(((index < requests) & (first_tile <= tile)).to(tl.int32), 0)
    start, end = tl.load(starts + request), tl.load(starts + request + 1)
    first_lane = start * GROUP + (tile - start * GROUP // LANES - request) * LANES
    if first_lane >= end * GROUP:
        return

    lane = first_lane + tl.arange(0, LANES)
    row, head = (lane // GROUP).to(tl.int64), kv_head * GROUP + lane % GROUP
    live = lane < end * GROUP
    table = pages + tl.load(slots + start).to(tl.int64) * pages_stride
    newest = tl.load(horizons + row, live, other=-1)
    position = tl.load(positions + row, live, other=0)
    oldest = tl.maximum(first_key, tl.where(window > 0, position + 1 - window, 0))
    low, high = tl.min(tl.where(live, oldest, NO_POSITION), 0), tl.max(newest, 0)

    column = tl.arange(0, COLUMNS)[None, :]
    filled = live[:, None] & (column < SIZE)
    query = tl.load(queries + (row * queries_stride + head * SIZE)[:, None] + column, filled, other=0.0)
    if rotary is not None:
        extra = tl.arange(0, ROTARY_COLUMNS)[None, :]
        turned = rotary + (row * rotary_stride + head * ROTATED)[:, None] + extra
        rotary_query = tl.load(turned, live[:, None] & (extra < ROTATED), other=0.0)

    peak = tl.full((LANES,), NO_SCORE, tl.float32)
    weight = tl.full((LANES,), 0.0, tl.float32)
    total = tl.full((LANES, COLUMNS), 0.0, tl.float32)
    first_block = low // KEYS
    first_block += (split + splits - first_block % splits) % splits
    # A block that a lane cannot see leaves its sums as they were, bit for bit, whatever other lanes share its tile.
    for block in range(first_block, high // KEYS + 1, splits):
        key = block * KEYS + tl.arange(0, KEYS)
        stored = (key >= low) & (key <= high)
        page = tl.load(table + key // PAGE_TOKENS, stored, other=0).to(tl.int64)
        if rotary is None:
            entry = cache + (((page * (2 * KV) + kv_head) * PAGE_TOKENS + key % PAGE_TOKENS) * SIZE)[:, None]
        else:
            entry = cache + ((page * PAGE_TOKENS + key % PAGE_TOKENS) * (SIZE + ROTATED))[:, None]
        present = stored[:, None] & (column < SIZE)
        keys = tl.load(entry + column, present, other=0.0)
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee")
        if rotary is None:
            values = tl.load(entry + KV * PAGE_TOKENS * SIZE + column, present, other=0.0)
        else:
            rotary_keys = tl.load(entry + SIZE + extra, stored[:, None] & (extra < ROTATED), other=0.0)
            scores = tl.dot(rotary_query, tl.trans(rotary_keys), scores, input_precision="ieee")
            values = keys
        seen = (key[None, :] >= oldest[:, None]) & (key[None, :] <= newest[:, None])
        scores = tl.where(seen, scores * scale, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        fade, shares = tl.exp2(peak - new_peak), tl.exp2(scores - new_peak[:, None])
        weight = weight * fade + tl.sum(shares, 1)
        total = tl.dot(shares.to(values.dtype), values, total * fade[:, None], input_precision="ieee")
        peak = new_peak

    total /= tl.where(weight > 0, weight, 1.0)[:, None]
    if sums is None:
        tl.store(out + (row * out_stride + head * SIZE)[:, None] + column, total, filled)
    else:
        part = (row * (KV * GROUP) + head) * splits + split
        tl.store(weights + part, tl.where(weight > 0, peak + tl.log2(weight), NO_SCORE), live)
        tl.store(sums + part[:, None] * SIZE + column, total, filled)


@triton.jit(do_not_specialize=["starts", "requests"])
def merge_kernel(
    sums, weights, starts, requests, out, out_stride,
    HEADS: tl.constexpr, SIZE: tl.constexpr, SPLITS: tl.constexpr, LANES: tl.constexpr, COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    """`sums` holds each split's own result, and `weights` the binary logarithm of its softmax denominator."""
    if EARLY:
        await_inputs()
    lane = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    live = lane < tl.load(starts + requests) * HEADS
    part = lane[:, None] * SPLITS + tl.arange(0, SPLITS)[None, :]
    column = tl.arange(0, COLUMNS)
    logarithm = tl.load(weights + part, live[:, None], other=0.0)
    filled = live[:, None] & (column < SIZE)[None, :]
    results = tl.load(sums + part[:, :, None] * SIZE + column[None, None, :], filled[:, None, :], other=0.0)
    share = tl.exp2(logarithm - tl.max(logarithm, 1)[:, None])
    total = tl.sum(results * share[:, :, None], 1) / tl.sum(share, 1)[:, None]
    tl.store(out + (lane // HEADS * out_stride + lane % HEADS * SIZE)[:, None] + column[None, :], total, filled)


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


@dataclass(frozen=True, slots=True)
class Tiling:
    lanes: int
    keys: int
    splits: int
    stages: int


def _columns(size: int) -> int:
    return max(triton.next_power_of_2(size), 16)  # the least that a matrix instruction takes


def _count_splits(chip: Chip, programs: int, prompt: bool) -> int:
    # Decoding wants several programs on each processor, to keep loads in flight. A prompt's tile fills one alone.
    wanted = chip.processors // 2 if prompt else 3 * chip.processors
    return min(triton.next_power_of_2(max(triton.cdiv(wanted, programs), 1)), MOST_SPLITS)


def choose_tiling(chip: Chip, problem: Problem, rows: Rows, value_bytes: int, reproducible: bool) -> Tiling:
    group, columns = problem.queries // problem.kv, _columns(problem.size)
    needed = VERIFYING_LANES if reproducible else rows.longest * group
    lanes = next((lanes for lanes in (DECODING_LANES, VERIFYING_LANES) if needed <= lanes), PROMPT_LANES)
    lanes = min(lanes, 2**15 // (columns * value_bytes))  # the queries and sums of wide heads must fit the registers
    lanes = max(lanes, DECODING_LANES)

    query_bytes = (columns + problem.rotated) * value_bytes
    key_bytes = query_bytes if problem.rotated else 2 * query_bytes
    keys, stages = 64, min(3, chip.most_stages)
    while keys > 16 and (
        keys * key_bytes > 40_000 or lanes * query_bytes + stages * keys * key_bytes > chip.shared_bytes
    ):
        keys //= 2
    if reproducible:
        return Tiling(lanes, keys, REPRODUCIBLE_SPLITS, stages)
    programs = max(len(rows.starts) - 1, len(rows) * group // lanes) * problem.kv
    return Tiling(lanes, keys, _count_splits(chip, programs, lanes == PROMPT_LANES), stages)


def attend(
    device: Device, problem: Problem, queries: Tensor, rotary: Tensor | None, rows: Rows, cache: Tensor, out: Tensor,
    reproducible: bool,
) -> None:  # fmt: skip
    """Padding rows of `out` are left as they were."""
    tiling = choose_tiling(device.chip, problem, rows, cache.element_size(), reproducible)
    group, columns = problem.queries // problem.kv, _columns(problem.size)
    requests, lanes, pages = len(rows.starts) - 1, len(rows) * problem.queries, rows.state.pages
    sums = weights = None
    if tiling.splits > 1:
        sums = device.scratch("attention sums", lanes * tiling.splits * problem.size, torch.float32)
        weights = device.scratch("attention weights", lanes * tiling.splits, torch.float32)
    tiles = len(rows) * group // tiling.lanes + requests
    device.launch(
        attention_kernel, (tiles * problem.kv, tiling.splits),
        queries, queries.stride(0), rotary, 0 if rotary is None else rotary.stride(0), cache, pages, pages.stride(0),
        rows.slots, rows.starts, rows.positions, rows.horizons, out, out.stride(0), sums, weights,
        requests, tiling.splits, problem.window, problem.first_key, problem.scale * math.log2(math.e),
        KV=problem.kv, GROUP=group, SIZE=problem.size, ROTATED=problem.rotated,
        LANES=tiling.lanes, KEYS=tiling.keys, COLUMNS=columns, ROTARY_COLUMNS=_columns(problem.rotated),
        num_warps=8 if tiling.lanes * columns >= 2**14 else 4, num_stages=tiling.stages,
    )  # fmt: skip
    if tiling.splits > 1:
        block = max(MERGED // (tiling.splits * columns), 1)
        device.launch(
            merge_kernel, (triton.cdiv(lanes, block),), sums, weights, rows.starts, requests, out, out.stride(0),
            HEADS=problem.queries, SIZE=problem.size, SPLITS=tiling.splits, LANES=block, COLUMNS=columns,
        )  # fmt: skip
