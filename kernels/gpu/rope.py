# Triton gives annotations a meaning of its own, so kernels have none but constexpr.
# mypy: allow-untyped-defs
"""Rotary positions, alone or fused with the write to the KV cache.

A page is [2 * kv heads, PAGE_TOKENS, size], keys before values; under MLA, [PAGE_TOKENS, rank + rotated].
"""

import triton
import triton.language as tl
from torch import Tensor

from twostroke.kernels.gpu import fp8
from twostroke.kernels.gpu.device import Device
from twostroke.kernels.gpu.launching import await_inputs
from twostroke.kernels.gpu.layout import PAGE_TOKENS
from twostroke.kernels.gpu.rowwise import BLOCK
from twostroke.kernels.interface import Heads, MLAHeads, Norm, Rotary, Rows


@triton.jit
def gains(query_gain, key_gain, column, inside, is_query, is_key):
    """The norm's weights for each head of a block; ones for a head that has no norm."""
    gain = tl.full((is_query.shape[0], column.shape[1]), 1.0, tl.float32)
    if query_gain is not None:
        gain = tl.where(is_query, tl.load(query_gain + column, inside, other=0.0), gain)
    if key_gain is not None:
        gain = tl.where(is_key, tl.load(key_gain + column, inside, other=0.0), gain)
    return gain


@triton.jit(do_not_specialize=["positions", "slot_mapping", "rows"])
def rope_kernel(
    qkv, qkv_stride, positions, slot_mapping, angles, angles_stride, query_gain, query_eps, key_gain, key_eps,
    cache, rows, QUERIES: tl.constexpr, KV: tl.constexpr, SIZE: tl.constexpr, HALF: tl.constexpr,
    HEADS: tl.constexpr, PAIRS: tl.constexpr, REST: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """A program takes HEADS heads of any kind, each in three parts: the two halves that rotate, and the rest."""
    if EARLY:
        await_inputs()
    item = tl.program_id(0) * HEADS + tl.arange(0, HEADS)[:, None]
    row, head = item // (QUERIES + 2 * KV), item % (QUERIES + 2 * KV)
    is_query, turns = head < QUERIES, head < QUERIES + KV
    is_key = turns & (head >= QUERIES)
    position = tl.load(positions + row, row < rows, other=0).to(tl.int64)
    entry = tl.load(slot_mapping + row, row < rows, other=-1).to(tl.int64)
    wanted = (row < rows) & (is_query | (entry >= 0))

    pair, tail = tl.arange(0, PAIRS)[None, :], 2 * HALF + tl.arange(0, REST)[None, :]
    in_pairs, in_tail = wanted & (pair < HALF), wanted & (tail < SIZE)
    source = qkv + row.to(tl.int64) * qkv_stride + head * SIZE
    first = tl.load(source + pair, in_pairs, other=0.0).to(tl.float32)
    second = tl.load(source + HALF + pair, in_pairs, other=0.0).to(tl.float32)
    rest = tl.load(source + tail, in_tail, other=0.0).to(tl.float32)
    cos = tl.load(angles + position * angles_stride + pair, in_pairs & turns, other=1.0)
    sin = tl.load(angles + position * angles_stride + HALF + pair, in_pairs & turns, other=0.0)

    if query_gain is not None or key_gain is not None:
        mean = (tl.sum(first * first + second * second, 1) + tl.sum(rest * rest, 1))[:, None] / SIZE
        scale = tl.full((HEADS, 1), 1.0, tl.float32)
        if query_gain is not None:
            scale = tl.where(is_query, tl.rsqrt(mean + query_eps), scale)
        if key_gain is not None:
            scale = tl.where(is_key, tl.rsqrt(mean + key_eps), scale)
        first *= scale * gains(query_gain, key_gain, pair, pair < HALF, is_query, is_key)
        second *= scale * gains(query_gain, key_gain, HALF + pair, pair < HALF, is_query, is_key)
        rest *= scale * gains(query_gain, key_gain, tail, tail < SIZE, is_query, is_key)
    first, second = first * cos - second * sin, second * cos + first * sin

    tl.debug_barrier()  # the queries change in place, and the compiler may have several threads load one value
    tl.store(source + pair, first, in_pairs & is_query)
    tl.store(source + HALF + pair, second, in_pairs & is_query)
    tl.store(source + tail, rest, in_tail & is_query)
    if KV > 0:
        is_cached = head >= QUERIES
        target = cache + ((entry // PAGE_TOKENS * (2 * KV) + head - QUERIES) * PAGE_TOKENS + entry % PAGE_TOKENS) * SIZE
        fp8.store(target + pair, first, in_pairs & is_cached)
        fp8.store(target + HALF + pair, second, in_pairs & is_cached)
        fp8.store(target + tail, rest, in_tail & is_cached)


@triton.jit(do_not_specialize=["positions", "slot_mapping", "rows"])
def mla_write_kernel(
    kv, kv_stride, positions, slot_mapping, angles, angles_stride, gain, eps, cache, rows,
    RANK: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, PAIRS: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    if EARLY:
        await_inputs()
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    position = tl.load(positions + row, row < rows, other=0).to(tl.int64)
    entry = tl.load(slot_mapping + row, row < rows, other=-1).to(tl.int64)
    column, pair = tl.arange(0, COLUMNS)[None, :], tl.arange(0, PAIRS)[None, :]
    in_rank, in_pairs = (entry >= 0) & (column < RANK), (entry >= 0) & (pair < HALF)
    source, target = kv + row * kv_stride, cache + entry * (RANK + 2 * HALF)

    latent = tl.load(source + column, in_rank, other=0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(latent * latent, 1) / RANK + eps)[:, None]
    fp8.store(target + column, latent * scale * tl.load(gain + column, column < RANK), in_rank)

    first = tl.load(source + RANK + pair, in_pairs).to(tl.float32)
    second = tl.load(source + RANK + HALF + pair, in_pairs).to(tl.float32)
    cos = tl.load(angles + position * angles_stride + pair, in_pairs)
    sin = tl.load(angles + position * angles_stride + HALF + pair, in_pairs)
    fp8.store(target + RANK + pair, first * cos - second * sin, in_pairs)
    fp8.store(target + RANK + HALF + pair, second * cos + first * sin, in_pairs)


@triton.jit(do_not_specialize=["x", "positions", "items", "back"])
def rotate_kernel(
    x, stride, positions, items, gain, eps, bias, angles, back, sign,
    HEADS: tl.constexpr, SIZE: tl.constexpr, FIRST: tl.constexpr, HALF: tl.constexpr, INTERLEAVED: tl.constexpr,
    ITEMS: tl.constexpr, COLUMNS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """An item is one head of one row. Each of its values is read twice: for itself, and as its pair's other."""
    if EARLY:
        await_inputs()
    item = tl.program_id(0).to(tl.int64) * ITEMS + tl.arange(0, ITEMS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    place = column - FIRST
    turns, inside = (place >= 0) & (place < 2 * HALF), (item < items) & (column < SIZE)
    if INTERLEAVED:
        pair, is_second = place // 2, place % 2 == 1
        other = column + tl.where(is_second, -1, 1)
    else:
        pair, is_second = tl.where(place < HALF, place, place - HALF), place >= HALF
        other = column + tl.where(is_second, -HALF, HALF)
    head = x + item // HEADS * stride + item % HEADS * SIZE
    values = tl.load(head + column, inside, other=0.0).to(tl.float32)
    others = tl.load(head + other, inside & turns, other=0.0).to(tl.float32)
    if bias is not None:
        mean = tl.sum(values, 1)[:, None] / SIZE
        values, others = tl.where(inside, values - mean, 0.0), others - mean
    if gain is not None:
        scale = tl.rsqrt(tl.sum(values * values, 1) / SIZE + eps)[:, None]
        values *= scale * tl.load(gain + column, column < SIZE, other=0.0)
        others *= scale * tl.load(gain + other, turns, other=0.0)
    if bias is not None:
        values += tl.load(bias + column, column < SIZE, other=0.0)
        others += tl.load(bias + other, turns, other=0.0)
    if angles is not None:
        position = tl.maximum(tl.load(positions + item // HEADS, item < items, other=0) - back, 0).to(tl.int64)
        cos = tl.load(angles + position * (2 * HALF) + pair, inside & turns, other=1.0)
        sin = tl.load(angles + position * (2 * HALF) + HALF + pair, inside & turns, other=0.0)
        values = values * cos + others * sin * tl.where(is_second, sign, -sign)
    tl.debug_barrier()  # the values change in place
    tl.store(head + column, values, inside)


def _gain(norm: Norm | None) -> tuple[Tensor | None, float]:
    return (None, 0.0) if norm is None else (norm.weight, float(norm.eps))


def rope_write(device: Device, qkv: Tensor, rows: Rows, heads: Heads, cache: Tensor) -> None:
    rotated = heads.rope.shape[1]
    block = max(BLOCK // triton.next_power_of_2(heads.size), 1)
    device.launch(
        rope_kernel, (triton.cdiv(len(rows) * (heads.queries + 2 * heads.kv), block),),
        qkv, qkv.stride(0), rows.positions, rows.slot_mapping, heads.rope, heads.rope.stride(0),
        *_gain(heads.query_norm), *_gain(heads.key_norm), cache, len(rows),
        QUERIES=heads.queries, KV=heads.kv, SIZE=heads.size, HALF=rotated // 2, HEADS=block,
        PAIRS=triton.next_power_of_2(max(rotated // 2, 1)), REST=triton.next_power_of_2(max(heads.size - rotated, 1)),
    )  # fmt: skip


def mla_write(device: Device, kv: Tensor, rotary: Tensor, rows: Rows, heads: MLAHeads, cache: Tensor) -> None:
    rope_write(device, rotary, rows, Heads(heads.queries, 0, heads.rotated, heads.scale, heads.rope), cache)
    columns = triton.next_power_of_2(heads.rank)
    block = max(BLOCK // columns, 1)
    device.launch(
        mla_write_kernel, (triton.cdiv(len(rows), block),),
        kv, kv.stride(0), rows.positions, rows.slot_mapping, heads.rope, heads.rope.stride(0), *_gain(heads.norm),
        cache, len(rows), RANK=heads.rank, HALF=heads.rotated // 2, ROWS=block, COLUMNS=columns,
        PAIRS=triton.next_power_of_2(heads.rotated // 2),
    )  # fmt: skip


def rotate(device: Device, x: Tensor, positions: Tensor, rotary: Rotary) -> None:
    heads, columns = x.shape[1] // rotary.size, triton.next_power_of_2(rotary.size)
    items, block = len(x) * heads, max(BLOCK // 2 // columns, 1)
    device.launch(
        rotate_kernel, (triton.cdiv(items, block),), x, x.stride(0), positions, items, *_gain(rotary.norm), rotary.bias,
        rotary.rope, rotary.back, -1.0 if rotary.inverse else 1.0, HEADS=heads, SIZE=rotary.size, FIRST=rotary.first,
        HALF=0 if rotary.rope is None else rotary.rope.shape[1] // 2, INTERLEAVED=rotary.interleaved,
        ITEMS=block, COLUMNS=columns,
    )  # fmt: skip
