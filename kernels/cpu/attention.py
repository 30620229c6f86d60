"""Paged attention for a tile of queries at a time: all scores, an exact softmax, then the weighted values.

Keys are walked by absolute position, and a key that a query may not see gets a weight of exactly zero. So a query's
result does not depend on which others share its tile.
"""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from twostroke.cluster.pages import PAGE_TOKENS
from twostroke.kernels.cpu.compiler import inline
from twostroke.kernels.cpu.kv import padded
from twostroke.kernels.cpu.native import element_bytes, pointer_like, present
from twostroke.kernels.cpu.processor import LANES, PANEL, TILE
from twostroke.kernels.cpu.tape import NO_FLOATS, Call
from twostroke.kernels.cpu.tiles import PAGES_AHEAD, mix_values, score_keys
from twostroke.kernels.cpu.vector import (
    WIDTH,
    exp,
    lane_numbers,
    larger,
    largest,
    load,
    load_upto,
    spread,
    store,
    store_upto,
    total,
    where_less,
)
from twostroke.kernels.interface import FIELDS, LENGTH, Heads, Rows

PAGE_SCORES = TILE * PAGE_TOKENS  # scores lie as [page][TILE][PAGE_TOKENS]


class AttentionArgs(NamedTuple):
    qkv: Any
    stride: int
    out: Any
    out_stride: int
    rows: int
    slots: Any
    positions: Any
    horizons: Any
    fields: Any
    pages: Any
    table_stride: int
    cache: Any
    head_stride: int
    kv: int
    group: int
    size: int
    padded: int
    scale: float
    window: int
    first_key: int
    sinks: Any


def attention_call(qkv: Tensor, rows: Rows, heads: Heads, cache: Tensor, out: Tensor) -> Call:
    pages = rows.state.pages
    arguments = AttentionArgs(
        *(qkv, qkv.stride(0), out, out.stride(0), len(rows), rows.slots, rows.positions, rows.horizons),
        *(rows.state.fields, pages, pages.stride(0), cache, cache.stride(1), heads.kv, heads.queries // heads.kv),
        *(heads.size, padded(heads.size), float(heads.scale), heads.window, heads.first_key),
        NO_FLOATS if heads.sinks is None else heads.sinks,
    )
    floats = WIDTH + TILE * padded(heads.size) + (pages.shape[1] + 1) * PAGE_SCORES
    return Call(attention, arguments, heads.kv * len(rows), 4 * floats)


@inline
def leads(a: Any, row: int) -> bool:
    """Whether a row starts a run of one request's rows that fills a tile; the rest of the run rides along."""
    slot = a.slots[row]
    if row == 0 or a.slots[row - 1] != slot:
        return True
    return bool((a.positions[row] - a.fields[slot * FIELDS + LENGTH]) % max(1, TILE // a.group) == 0)


@inline
def first_visible(a: Any, row: int) -> int:
    return int(max(a.first_key, a.positions[row] + 1 - a.window if a.window else 0))


@inline
def score_pages(height: int, queries: Any, size: int, keys: Any, stride: int, pages: Any, count: int, out: Any) -> None:
    """Scores against `count` pages, whose keys are at keys + page * stride."""
    last = count - 1
    for key in range(0, count * PAGE_TOKENS, PANEL):
        page, (other, offset) = key // PAGE_TOKENS, divmod(key + LANES, PAGE_TOKENS)
        runs = keys + pages[page] * stride, keys + (pages[min(other, last)] * stride + offset)
        ahead = (
            keys + pages[min(page + PAGES_AHEAD, last)] * stride,
            keys + pages[min(other + PAGES_AHEAD, last)] * stride,
        )
        score_keys(height, queries, size, runs, ahead, (out + page * PAGE_SCORES, out + (other * PAGE_SCORES + offset)))


@inline
def soften(scores: Any, count: int, first: int, last: int, sink: float) -> float:
    """Turn one query's scores into weights, zero outside keys first to last; returns their sum with the sink's."""
    peak = spread(sink)
    for page in range(count):
        values, start = load(scores, page * PAGE_SCORES), page * PAGE_TOKENS
        if start < first or start + PAGE_TOKENS > last + 1:
            values = where_less(lane_numbers(), first - start, -np.inf, values)
            values = where_less(last - start, lane_numbers(), -np.inf, values)
            store(scores, page * PAGE_SCORES, values)
        peak = larger(values, peak)
    top, sums = largest(peak), spread(0.0)
    for page in range(count):
        weights = exp(load(scores, page * PAGE_SCORES) - top)
        store(scores, page * PAGE_SCORES, weights)
        sums = sums + weights
    return float(total(sums) + largest(exp(spread(sink) - top)))


@inline
def apply_scales(a: Any, scales: Any, pages: Any, count: int, scores: Any, height: int) -> None:
    """int8 pages: multiply each key's scores or weights by its scale."""
    for page in range(count):
        scale = load(pointer_like(scales + pages[page] * a.kv * a.head_stride, scores), 0)
        for query in range(height):
            at = page * PAGE_SCORES + query * PAGE_TOKENS
            store(scores, at, load(scores, at) * scale)


@inline
def attend(a: Any, head: int, first_query: int, height: int, scratch: Any) -> None:
    """Queries are numbered row * group + member."""
    sums, staged, scores = scratch, scratch + WIDTH, scratch + (WIDTH + TILE * a.padded)
    first_row, horizon = first_query // a.group, 0
    for query in range(height):
        row, member = divmod(first_query + query, a.group)
        horizon = max(horizon, a.horizons[row])
        source = a.qkv + (row * a.stride + (head * a.group + member) * a.size)
        for at in range(0, a.padded, WIDTH):
            store(staged, at * TILE + query * WIDTH, load_upto(source, at, a.size, 0.0) * a.scale)

    first_page = min(first_visible(a, first_row), horizon) // PAGE_TOKENS
    count, start = horizon // PAGE_TOKENS + 1 - first_page, first_page * PAGE_TOKENS
    pages, page_stride = a.pages + (a.slots[first_row] * a.table_stride + first_page), a.kv * a.head_stride
    keys = a.cache + head * a.head_stride
    values, scales = keys + PAGE_TOKENS * a.padded, keys + 2 * PAGE_TOKENS * a.padded
    score_pages(height, staged, a.padded, keys, page_stride, pages, count, scores)
    if element_bytes(keys) == 1:
        apply_scales(a, scales, pages, count, scores, height)
    for query in range(height):
        row, member = divmod(first_query + query, a.group)
        first, last = first_visible(a, row) - start, a.horizons[row] - start
        sink = a.sinks[head * a.group + member] if present(a.sinks) else -np.inf
        sums[query] = soften(scores + query * PAGE_TOKENS, count, first, last, sink)
    if element_bytes(keys) == 1:
        apply_scales(a, scales + 4 * PAGE_TOKENS, pages, count, scores, height)
    for at in range(0, a.padded, PANEL):
        mix_values(height, scores, values + at, (page_stride, a.padded, a.padded), pages, count, staged + at)

    for query in range(height):
        row, member = divmod(first_query + query, a.group)
        out = a.out + (row * a.out_stride + (head * a.group + member) * a.size)
        for at in range(0, a.size, WIDTH):
            store_upto(out, at, a.size, load(staged, query * a.padded + at) / max(sums[query], 1.0))


def attention(arguments: Any, item: int, previous: int, scratch: Any) -> None:
    a = arguments[0]
    head, row = divmod(item, a.rows)
    if not leads(a, row):
        return
    end = row + 1
    while end < a.rows and not leads(a, end):
        end += 1
    for query in range(row * a.group, end * a.group, TILE):
        attend(a, head, query, min(TILE, end * a.group - query), scratch)
