# Triton gives annotations a meaning of its own, so kernels have none but constexpr.
# mypy: allow-untyped-defs
"""MLA over some entries of one or two caches.

A program takes a tile of one row's heads. Where that makes too few programs, splits take its blocks of entries in turn.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from twostroke.cluster.pages import PAGE_TOKENS
from twostroke.kernels.gpu import fp8
from twostroke.kernels.gpu.attention import (
    DECODING_LANES,
    LOG2_E,
    NO_SCORE,
    VERIFYING_LANES,
    add_block,
    add_product,
    columns_for,
    decode_entries,
    lanes_for,
    stages_for,
    tile_options,
)
from twostroke.kernels.gpu.device import Device
from twostroke.kernels.gpu.launching import await_inputs
from twostroke.kernels.interface import Entries, MLAHeads, Rows

FEW_ROWS = 16  # up to here, narrow tiles make more programs
MOST_SPLITS = tl.constexpr(16)
PAGE_BITS = tl.constexpr(PAGE_TOKENS.bit_length() - 1)


@triton.jit(do_not_specialize=["slots", "horizons", "first_key"])
def sparse_attention_kernel(
    queries, queries_stride, rotary, rotary_stride, slots, horizons, out, out_stride, scale, first_key, sinks,
    pages_stride, cache, pages, last_cache, last_pages, selected, sums, weights,
    HEADS: tl.constexpr, SIZE: tl.constexpr, ROTATED: tl.constexpr, RUN: tl.constexpr, ENTRY_BITS: tl.constexpr,
    TOP: tl.constexpr, LANES: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr, ROTARY_COLUMNS: tl.constexpr,
    WINDOW: tl.constexpr, FP8: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """The blocks of a window, then those of the last source, if it has a RUN. In one loop, loads never run dry."""
    if EARLY:
        await_inputs()
    TILES: tl.constexpr = (HEADS + LANES - 1) // LANES  # of a row, which are neighbours and so share its entries in L2
    row, head = (tl.program_id(0) // TILES).to(tl.int64), tl.program_id(0) % TILES * LANES + tl.arange(0, LANES)
    column, extra = tl.arange(0, COLUMNS)[None, :], tl.arange(0, ROTARY_COLUMNS)[None, :]
    live = (head < HEADS)[:, None]
    query = tl.load(queries + row * queries_stride + head[:, None] * SIZE + column, live & (column < SIZE), other=0.0)
    turned = rotary + row * rotary_stride + head[:, None] * ROTATED + extra
    rotary_query = tl.load(turned, live & (extra < ROTATED), other=0.0)
    peak, weight = tl.full((LANES,), NO_SCORE, tl.float32), tl.full((LANES,), 0.0, tl.float32)
    split, splits = tl.program_id(1), tl.num_programs(1)
    if sinks is not None:  # the first split starts from it
        peak = tl.where(split == 0, tl.load(sinks + head, head < HEADS, other=0.0) * LOG2_E, peak)
        weight = tl.where(split == 0, 1.0, weight)
    total = tl.full((LANES, COLUMNS), 0.0, tl.float32)
    end, own = tl.load(horizons + row) + 1, tl.load(slots + row).to(tl.int64) * pages_stride
    first, count = tl.maximum(first_key, end - WINDOW), end // RUN if RUN > 0 else 0
    if selected is not None:
        count = tl.minimum(count, TOP)
    recent = tl.cdiv(tl.maximum(end - first, 0), KEYS) if WINDOW > 0 else 0
    for block in range(split, recent + (count + KEYS - 1) // KEYS, splits):
        in_window = block < recent if WINDOW > 0 else tl.full((), 0, tl.int1)
        index = tl.where(in_window, first + block * KEYS, (block - recent) * KEYS) + tl.arange(0, KEYS)
        number = tl.where(index < tl.where(in_window, end, count), index, -1)
        again = number
        if selected is not None:  # a narrow tile spills if it holds this until its page's number has come
            listed, exists = selected + row * TOP + index, index < tl.where(in_window, 0, count)
            number = tl.where(in_window, number, tl.load(listed, exists, other=-1))
            again = tl.where(in_window, again, tl.load(listed, exists, other=0)) if LANES < 64 else number
        table, bits = tl.where(in_window, pages, last_pages) + own, tl.where(in_window, PAGE_BITS, ENTRY_BITS)
        page = tl.load(table + (number >> bits), number >= first_key, other=0)
        seen, place = page > 0, (page << bits | again & (1 << bits) - 1).to(tl.int64)  # page 0 is nobody's
        entry = tl.where(in_window, cache, last_cache) + place[:, None] * (SIZE + ROTATED)
        values = decode_entries(tl.load(entry + column, seen[:, None] & (column < SIZE), other=0), query, FP8)
        scores = tl.dot(query, tl.trans(values), input_precision="ieee")
        if ROTATED > 0:
            keys = tl.load(entry + SIZE + extra, seen[:, None] & (extra < ROTATED), other=0)
            scores = add_product(rotary_query, fp8.decode(keys, query.dtype, FP8), scores)
        if tl.min(page, 0) == 0:
            scores = tl.where(seen[None, :], scores, float("-inf"))
        peak, weight, total = add_block(scores, values, scale, peak, weight, total)
    total /= tl.where(weight > 0, weight, 1.0)[:, None]
    if splits == 1:
        tl.store(out + row * out_stride + head[:, None] * SIZE + column, total, live & (column < SIZE))
    else:
        part = (row * HEADS + head) * splits + split
        tl.store(weights + part, tl.where(weight > 0, peak + tl.log2(weight), NO_SCORE), head < HEADS)
        tl.store(sums + part[:, None] * SIZE + column, total, live & (column < SIZE))


@triton.jit(do_not_specialize=["splits"])
def merge_entries_kernel(
    sums, weights, splits, out, out_stride, SIZE: tl.constexpr, COLUMNS: tl.constexpr, EARLY: tl.constexpr
):
    """For one head of one row. `sums` and `weights` are as in `attention.merge_kernel`."""
    if EARLY:
        await_inputs()
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    split, column = tl.arange(0, MOST_SPLITS), tl.arange(0, COLUMNS)
    part, exists = (row * tl.num_programs(1) + head) * splits + split, split < splits
    logarithm = tl.load(weights + part, exists, other=NO_SCORE)
    results = tl.load(sums + part[:, None] * SIZE + column, exists[:, None] & (column < SIZE), other=0.0)
    share = tl.exp2(logarithm - tl.max(logarithm, 0))
    total = tl.sum(results * share[:, None], 0) / tl.sum(share, 0)
    tl.store(out + row * out_stride + head * SIZE + column, total, column < SIZE)


def sparse_attention(
    device: Device, absorbed: Tensor, rotary: Tensor, rows: Rows, heads: MLAHeads, sources: Sequence[Entries],
    out: Tensor, reproducible: bool,
) -> None:  # fmt: skip
    first, last, rotary = sources[0], sources[-1], rotary if heads.rotated else absorbed
    chip, value_bytes = device.chip, absorbed.element_size()
    needed = min(heads.queries, VERIFYING_LANES) if len(rows) > FEW_ROWS else DECODING_LANES
    needed = VERIFYING_LANES if reproducible else needed  # the same tile for any rank's share of the heads
    lanes, key_values = lanes_for(chip, needed, heads.rank, value_bytes), columns_for(heads.rank) + heads.rotated
    tile = tile_options(chip, lanes, heads.rank, key_values, value_bytes)
    # Beside the largest sums, a third buffer makes Triton 3.6 spill. FP8 entries need all the stages to get two.
    crowded = lanes * tile["COLUMNS"] >= 2**15 and last.cache.dtype != torch.uint8
    tile["num_stages"] = stages_for(chip, hops=1 + (last.selected is not None and not crowded))
    # With more warps, a thread holds fewer addresses. One that needs barely over 128 registers would be made to spill.
    if heads.rank > 256 and last.selected is not None:
        tile["num_warps"] = 8
    tiles = len(rows) * triton.cdiv(heads.queries, lanes)
    splits = 1 if reproducible else min(max(chip.processors // tiles, 1), MOST_SPLITS.value)
    sums = device.scratch("sparse sums", chip.processors * lanes * heads.rank, torch.float32)
    weights = device.scratch("sparse weights", chip.processors * lanes, torch.float32)
    device.launch(
        sparse_attention_kernel, (tiles, splits),
        absorbed, absorbed.stride(0), rotary, rotary.stride(0), rows.slots, rows.horizons, out, out.stride(0),
        heads.scale * LOG2_E.value, heads.first_key, heads.sinks, first.pages.stride(0),
        first.cache, first.pages, last.cache, last.pages, last.selected, sums, weights,
        HEADS=heads.queries, SIZE=heads.rank, ROTATED=heads.rotated, RUN=0 if last.window else last.tokens_per_entry,
        ENTRY_BITS=last.cache.shape[1].bit_length() - 1, TOP=0 if last.selected is None else last.selected.shape[1],
        ROTARY_COLUMNS=columns_for(heads.rotated), WINDOW=first.window, FP8=fp8.has_fp8(chip), **tile,
    )  # fmt: skip
    if splits > 1:
        device.launch(
            merge_entries_kernel, (len(rows), heads.queries), sums, weights, splits, out, out.stride(0),
            SIZE=heads.rank, COLUMNS=tile["COLUMNS"],
        )  # fmt: skip
