"""Multi-head latent attention (MLA) over compressed pages, for a tile of one row's heads at a time.

A page is [PAGE_TOKENS][entry], and an entry is the latent and then the rotated key, each padded. An int8 entry ends
with a float32 scale for each of the two. The latent is stored once, and serves as both key and value.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from twostroke.cluster.pages import PAGE_TOKENS
from twostroke.kernels.cpu.attention import PAGE_SCORES, soften
from twostroke.kernels.cpu.compiler import inline, pasted
from twostroke.kernels.cpu.kv import narrow, normalise, padded, rotate
from twostroke.kernels.cpu.native import element_bytes, pointer_like, present
from twostroke.kernels.cpu.processor import PANEL, TILE
from twostroke.kernels.cpu.tape import NO_FLOATS, Call
from twostroke.kernels.cpu.tiles import mix_values
from twostroke.kernels.cpu.vector import WIDTH, fma, load, load_upto, spread, store, store_upto, total
from twostroke.kernels.interface import MLAHeads, Rows

KEYS_AT_ONCE = 4


def entry_elements(rank: int, rotated: int, dtype: torch.dtype) -> int:
    return padded(rank) + padded(rotated) + (8 if dtype == torch.int8 else 0)


class MLAWriteArgs(NamedTuple):
    kv: Any
    kv_stride: int
    rotary: Any
    rotary_stride: int
    positions: Any
    slot_mapping: Any
    rope: Any
    norm: Any
    eps: float
    cache: Any
    entry: int
    heads: int
    rank: int
    rotated: int
    key_at: int
    scales_at: int


def geometry(heads: MLAHeads, cache: Tensor) -> tuple[Tensor, int, int, int, int, int, int]:
    key_at = padded(heads.rank)
    return cache, cache.stride(1), heads.queries, heads.rank, heads.rotated, key_at, key_at + padded(heads.rotated)


def mla_write_call(kv: Tensor, rotary: Tensor, rows: Rows, heads: MLAHeads, cache: Tensor) -> Call:
    values: tuple[Any, ...] = (
        *(kv, kv.stride(0), rotary, rotary.stride(0), rows.positions, rows.slot_mapping),
        *(heads.rope, heads.norm.weight, float(heads.norm.eps), *geometry(heads, cache)),
    )
    return Call(mla_write, MLAWriteArgs(*values), len(rows))


def store_entries_call(x: Tensor, slot_mapping: Tensor, cache: Tensor, rotated: int) -> Call:
    """A write with no norm and no rope."""
    rank = x.shape[1] - rotated
    values: tuple[Any, ...] = (x, x.stride(0), NO_FLOATS, 0, slot_mapping, slot_mapping, NO_FLOATS, NO_FLOATS, 0.0)
    values += cache, cache.stride(1), 0, rank, rotated, padded(rank), padded(rank) + padded(rotated)
    return Call(mla_write, MLAWriteArgs(*values), len(x))


def mla_write(arguments: Any, item: int, previous: int, scratch: Any) -> None:
    a = arguments[0]
    angles, latent = a.rope + a.positions[item] * a.rotated, a.kv + item * a.kv_stride
    for head in range(a.heads):
        rotate(a.rotary + (item * a.rotary_stride + head * a.rotated), angles, a.rotated // 2)
    if a.slot_mapping[item] < 0:
        return
    normalise(latent, a.rank, a.norm, a.eps)
    rotate(latent + a.rank, angles, a.rotated // 2 if present(a.rope) else 0)
    entry = a.cache + a.slot_mapping[item] * a.entry
    latent_scale = narrow(latent, a.rank, a.key_at, entry)
    key_scale = narrow(latent + a.rank, a.rotated, a.scales_at - a.key_at, entry + a.key_at)
    if element_bytes(entry) == 1:
        scales = pointer_like(entry + a.scales_at, a.kv)
        scales[0], scales[1] = latent_scale, key_scale


class MLAAttentionArgs(NamedTuple):
    absorbed: Any
    absorbed_stride: int
    rotary: Any
    rotary_stride: int
    out: Any
    out_stride: int
    slots: Any
    horizons: Any
    pages: Any
    table_stride: int
    scale: float
    first_key: int
    sinks: Any
    cache: Any
    entry: int
    heads: int
    rank: int
    rotated: int
    key_at: int
    scales_at: int


def attention_args(
    absorbed: Tensor, rotary: Tensor, rows: Rows, heads: MLAHeads, cache: Tensor, pages: Tensor, out: Tensor
) -> MLAAttentionArgs:
    values: tuple[Any, ...] = (
        *(absorbed, absorbed.stride(0), rotary, rotary.stride(0), out, out.stride(0), rows.slots, rows.horizons),
        *(pages, pages.stride(0), float(heads.scale), heads.first_key),
        NO_FLOATS if heads.sinks is None else heads.sinks,
        *geometry(heads, cache),
    )
    return MLAAttentionArgs(*values)


def scratch_floats(a: MLAAttentionArgs, pages: int) -> int:
    return WIDTH + TILE * a.scales_at + pages * PAGE_SCORES


def mla_attention_call(
    absorbed: Tensor, rotary: Tensor, rows: Rows, heads: MLAHeads, cache: Tensor, out: Tensor
) -> Call:
    pages = rows.state.pages
    a = attention_args(absorbed, rotary, rows, heads, cache, pages, out)
    return Call(mla_attention, a, len(rows) * -(-heads.queries // TILE), 4 * scratch_floats(a, pages.shape[1]))


@inline
def stored_scale(a: Any, entry: Any, part: int) -> Any:
    return pointer_like(entry + a.scales_at, a.out)[part] if element_bytes(entry) == 1 else np.float32(1)


@inline
def dot_four(a: Any, query: Any, entries: Any, start: int, end: int) -> tuple[Any, Any, Any, Any]:
    first = second = third = fourth = spread(0.0)
    for at in range(start, end, WIDTH):
        values = load(query, at)
        first = fma(values, load(entries, at), first)
        second = fma(values, load(entries, at + a.entry), second)
        third = fma(values, load(entries, at + 2 * a.entry), third)
        fourth = fma(values, load(entries, at + 3 * a.entry), fourth)
    return total(first), total(second), total(third), total(fourth)


@inline
def score_page(a: Any, staged: Any, height: int, page: Any, scores: Any) -> None:
    for token in range(0, PAGE_TOKENS, KEYS_AT_ONCE):
        entries = page + token * a.entry
        for head in range(height):
            query = staged + head * a.scales_at
            latents, keys = dot_four(a, query, entries, 0, a.key_at), dot_four(a, query, entries, a.key_at, a.scales_at)
            for index in range(KEYS_AT_ONCE):
                entry = entries + index * a.entry
                score = latents[index] * stored_scale(a, entry, 0) + keys[index] * stored_scale(a, entry, 1)
                scores[head * PAGE_TOKENS + token + index] = score


@inline
def scale_weights(a: Any, cache: Any, pages: Any, count: int, weights: Any, height: int) -> None:
    for page in range(count):
        for token in range(PAGE_TOKENS):
            scale = stored_scale(a, cache + (pages[page] * PAGE_TOKENS + token) * a.entry, 0)
            for head in range(height):
                weights[page * PAGE_SCORES + head * PAGE_TOKENS + token] *= scale


@pasted
def attend(a: Any, row: int, tile: int, cache: Any, pages: Any, first: int, last: int, scratch: Any) -> None:
    """A tile of the row's heads, over the entries `first` to `last` of these pages."""
    first_head, height = tile * TILE, min(TILE, a.heads - tile * TILE)
    sums, staged, scores = scratch, scratch + WIDTH, scratch + (WIDTH + TILE * a.scales_at)
    for head in range(height):
        absorbed = a.absorbed + (row * a.absorbed_stride + (first_head + head) * a.rank)
        rotary = a.rotary + (row * a.rotary_stride + (first_head + head) * a.rotated)
        for at in range(0, a.key_at, WIDTH):
            store(staged, head * a.scales_at + at, load_upto(absorbed, at, a.rank, 0.0) * a.scale)
        for at in range(0, a.scales_at - a.key_at, WIDTH):
            store(staged, head * a.scales_at + a.key_at + at, load_upto(rotary, at, a.rotated, 0.0) * a.scale)

    count, page_stride = last // PAGE_TOKENS + 1, PAGE_TOKENS * a.entry
    for page in range(count):
        score_page(a, staged, height, cache + pages[page] * page_stride, scores + page * PAGE_SCORES)
    for head in range(height):
        sink = a.sinks[first_head + head] if present(a.sinks) else -np.inf
        sums[head] = soften(scores + head * PAGE_TOKENS, count, first, last, sink)
    if element_bytes(cache) == 1:
        scale_weights(a, cache, pages, count, scores, height)
    for at in range(0, a.key_at, PANEL):
        mix_values(height, scores, cache + at, (page_stride, a.entry, a.key_at), pages, count, staged + at)

    for head in range(height):
        out = a.out + (row * a.out_stride + (first_head + head) * a.rank)
        for at in range(0, a.rank, WIDTH):
            store_upto(out, at, a.rank, load(staged, head * a.key_at + at) / max(sums[head], 1.0))


def mla_attention(arguments: Any, item: int, previous: int, scratch: Any) -> None:
    a = arguments[0]
    row, tile = divmod(item, (a.heads + TILE - 1) // TILE)
    attend(a, row, tile, a.cache, a.pages + a.slots[row] * a.table_stride, a.first_key, a.horizons[row], scratch)
