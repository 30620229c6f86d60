"""The indexer of sparse attention: a row scores every key that it sees, and keeps the best in the order of position."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from twostroke.cluster.pages import PAGE_TOKENS
from twostroke.kernels.cpu.compiler import inline
from twostroke.kernels.cpu.kv import padded
from twostroke.kernels.cpu.native import element_bytes, pointer_like
from twostroke.kernels.cpu.tape import Call
from twostroke.kernels.cpu.vector import WIDTH, fma, larger, load, load_upto, spread, store, total, where_less
from twostroke.kernels.interface import Entries, Rows

KEYS_AT_ONCE = 4
LOWEST = -1e30  # a score that stands in for NaN
SIGN = 2**31


class SelectArgs(NamedTuple):
    queries: Any
    queries_stride: int
    weights: Any
    weights_stride: int
    heads: int
    head_room: int
    size: int
    padded: int
    slots: Any
    horizons: Any
    cache: Any
    entry: int
    pages: Any
    table_stride: int
    page_entries: int
    tokens_per_entry: int
    first_key: int
    out: Any
    out_stride: int
    top: int
    block: int = 1
    local: int = 0


def select_call(queries: Tensor, weights: Tensor, rows: Rows, keys: Entries, first_key: int, out: Tensor) -> Call:
    heads, cache, pages = weights.shape[1], keys.cache, keys.pages
    size, head_room = queries.shape[1] // heads, padded(heads)
    arguments = SelectArgs(
        *(queries, queries.stride(0), weights, weights.stride(0), heads, head_room, size, padded(size)),
        *(rows.slots, rows.horizons, cache, cache.stride(1), pages, pages.stride(0), cache.shape[1]),
        *(keys.tokens_per_entry, first_key, out, out.stride(0), out.shape[1]),
    )
    scores = pages.shape[1] * PAGE_TOKENS // keys.tokens_per_entry + KEYS_AT_ONCE
    return Call(select, arguments, len(rows), 4 * (size * head_room + KEYS_AT_ONCE * padded(size) + scores))


def select_blocks_call(query: Tensor, rows: Rows, keys: Entries, block: int, local: int, out: Tensor) -> Call:
    call = select_call(query, query[:, :1], rows, keys, 0, out)
    arguments = SelectArgs(*call.arguments)._replace(top=out.shape[1] // block, block=block, local=local)
    return call._replace(kernel=select_blocks, arguments=arguments)


@inline
def stage_keys(a: Any, pages: Any, first: int, last: int, staged: Any) -> None:
    for index in range(KEYS_AT_ONCE):
        page, place = divmod(min(first + index, last), a.page_entries)
        entry = a.cache + (pages[page] * a.page_entries + place) * a.entry
        scale = pointer_like(entry + a.padded, staged)[0] if element_bytes(entry) == 1 else np.float32(1)
        for at in range(0, a.padded, WIDTH):
            store(staged, index * a.padded + at, load(entry, at) * scale)


@inline
def score_keys(a: Any, queries: Any, weights: Any, keys: Any, scores: Any) -> None:
    """`queries` are [size][heads], so that a lane is a head. Eight sums keep the multipliers busy."""
    for index in range(KEYS_AT_ONCE):
        scores[index] = 0.0
    for head in range(0, a.heads, 2 * WIDTH):
        low0 = low1 = low2 = low3 = high0 = high1 = high2 = high3 = spread(0.0)
        for at in range(a.size):
            low, high = load(queries, at * a.head_room + head), load(queries, at * a.head_room + head + WIDTH)
            key0, key1, key2, key3 = keys[at], keys[a.padded + at], keys[2 * a.padded + at], keys[3 * a.padded + at]
            low0, low1, low2, low3 = (
                fma(low, key0, low0),
                fma(low, key1, low1),
                fma(low, key2, low2),
                fma(low, key3, low3),
            )
            high0, high1 = fma(high, key0, high0), fma(high, key1, high1)
            high2, high3 = fma(high, key2, high2), fma(high, key3, high3)
        low, high = load_upto(weights, head, a.heads, 0.0), load_upto(weights, head + WIDTH, a.heads, 0.0)
        lows, highs = (low0, low1, low2, low3), (high0, high1, high2, high3)
        for index in range(KEYS_AT_ONCE):
            scores[index] += total(fma(larger(lows[index], 0.0), low, larger(highs[index], 0.0) * high))
    for index in range(KEYS_AT_ONCE):
        scores[index] = scores[index] if scores[index] > LOWEST else LOWEST


@inline
def count_above(scores: Any, count: int, bound: float) -> int:
    above = spread(0.0)
    for at in range(0, count, WIDTH):
        above = above + where_less(bound, load_upto(scores, at, count, -np.inf), 1.0, 0.0)
    return int(total(above))


@inline
def ranked_float(a: Any, rank: int, spare: Any) -> Any:
    """The float32 at this place among all 2 ** 32, from the lowest."""
    pointer_like(spare, a.out)[0] = rank ^ SIGN if rank >= SIGN else ~rank
    return spare[0]


@inline
def keep_best(a: Any, scores: Any, count: int, spare: Any, out: Any) -> None:
    """Finds, bit by bit, the highest float that `top` scores are above. The next is the lowest score that is kept."""
    rank = 0
    for bit in range(31, -1, -1):
        if count_above(scores, count, ranked_float(a, rank | 1 << bit, spare)) >= a.top:
            rank |= 1 << bit
    lowest = ranked_float(a, rank + 1, spare)
    ties, kept = a.top - count_above(scores, count, lowest), 0
    for index in range(count):
        if scores[index] > lowest or (scores[index] == lowest and ties > 0):
            ties -= scores[index] == lowest
            out[kept] = a.first_key + index
            kept += 1


def select(arguments: Any, item: int, previous: int, scratch: Any) -> None:
    a = arguments[0]
    out, end = a.out + item * a.out_stride, (a.horizons[item] + 1) // a.tokens_per_entry
    count = end - a.first_key
    if count <= a.top:
        for index in range(a.top):
            out[index] = a.first_key + index if index < count else -1
        return
    queries, keys = a.queries + item * a.queries_stride, scratch + a.size * a.head_room
    scores, pages = keys + KEYS_AT_ONCE * a.padded, a.pages + a.slots[item] * a.table_stride
    for at in range(a.size):
        for head in range(a.head_room):
            scratch[at * a.head_room + head] = queries[head * a.size + at] if head < a.heads else 0.0
    for index in range(0, count, KEYS_AT_ONCE):
        stage_keys(a, pages, a.first_key + index, end - 1, keys)
        score_keys(a, scratch, a.weights + item * a.weights_stride, keys, scores + index)
    keep_best(a, scores, count, keys, out)


def select_blocks(arguments: Any, item: int, previous: int, scratch: Any) -> None:
    a = arguments[0]
    out, query, end = a.out + item * a.out_stride, a.queries + item * a.queries_stride, a.horizons[item] + 1
    count, scores = (end + a.block - 1) // a.block, scratch + KEYS_AT_ONCE * a.padded
    for block in range(a.top):
        out[block] = block
    if count > a.top:
        for block in range(count):
            scores[block] = LOWEST if block < count - a.local else -LOWEST
        scored = (count - a.local) * a.block
        for first in range(0, scored, KEYS_AT_ONCE):
            stage_keys(a, a.pages + a.slots[item] * a.table_stride, first, scored - 1, scratch)
            for index in range(min(KEYS_AT_ONCE, scored - first)):
                sums = spread(0.0)
                for at in range(0, a.size, WIDTH):
                    sums = fma(load_upto(query, at, a.size, 0.0), load(scratch, index * a.padded + at), sums)
                if scores[(first + index) // a.block] < total(sums):
                    scores[(first + index) // a.block] = min(total(sums), -LOWEST / 2)
        keep_best(a, scores, count, scratch, out)
    for place in range(a.top * a.block - 1, -1, -1):
        position = out[place // a.block] * a.block + place % a.block
        out[place] = position if position < end else -1
