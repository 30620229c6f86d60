"""The layout of a KV page, and the kernel that rotates queries and keys and writes a page's entries.

For each KV head, a page holds keys as [size][PAGE_TOKENS], so that one vector scores a page, then values as
[PAGE_TOKENS][size]. The size is padded. int8 pages end with a float32 scale for each key and each value.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from twostroke.cluster.pages import PAGE_TOKENS
from twostroke.kernels.cpu.compiler import inline
from twostroke.kernels.cpu.native import element_bytes, pointer_like, present
from twostroke.kernels.cpu.tape import NO_FLOATS, Call
from twostroke.kernels.cpu.vector import (
    WIDTH,
    larger,
    largest,
    load_upto,
    magnitude,
    rms_factor,
    spread,
    store,
    store_upto,
    where_less,
)
from twostroke.kernels.interface import Heads, Rows

ROWS_PER_ITEM = 32
LARGEST = 65504.0  # of float16. A stale entry is multiplied by zero, so no entry may be infinite or NaN.


def padded(size: int) -> int:
    return -(-size // 32) * 32


def head_elements(size: int, dtype: torch.dtype) -> int:
    return 2 * PAGE_TOKENS * (padded(size) + (4 if dtype == torch.int8 else 0))


class RopeWriteArgs(NamedTuple):
    qkv: Any
    stride: int
    rows: int
    positions: Any
    slot_mapping: Any
    cache: Any
    head_stride: int
    queries: int
    kv: int
    size: int
    padded: int
    rope: Any
    rotated: int
    query_norm: Any
    query_eps: float
    key_norm: Any
    key_eps: float


def rope_write_call(qkv: Tensor, rows: Rows, heads: Heads, cache: Tensor) -> Call:
    norms = [(NO_FLOATS, 0.0) if n is None else (n.weight, float(n.eps)) for n in (heads.query_norm, heads.key_norm)]
    arguments = RopeWriteArgs(
        *(qkv, qkv.stride(0), len(rows), rows.positions, rows.slot_mapping, cache, cache.stride(1)),
        *(heads.queries, heads.kv, heads.size, padded(heads.size), heads.rope, heads.rope.shape[1]),
        *norms[0],
        *norms[1],
    )
    return Call(rope_write, arguments, heads.kv * -(-len(rows) // ROWS_PER_ITEM), 4 * padded(heads.size))


@inline
def normalise(x: Any, size: int, norm: Any, eps: float) -> None:
    if present(norm):
        factor = rms_factor(x, size, eps)
        for at in range(0, size, WIDTH):
            store_upto(x, at, size, load_upto(x, at, size, 0.0) * factor * load_upto(norm, at, size, 0.0))


@inline
def rotate(x: Any, angles: Any, half: int) -> None:
    for at in range(0, half, WIDTH):
        first, second = load_upto(x, at, half, 0.0), load_upto(x + half, at, half, 0.0)
        cos, sin = load_upto(angles, at, half, 0.0), load_upto(angles + half, at, half, 0.0)
        store_upto(x, at, half, first * cos - second * sin)
        store_upto(x + half, at, half, second * cos + first * sin)


@inline
def finite(values: Any) -> Any:
    return larger(where_less(values, LARGEST, values, LARGEST), -LARGEST)


@inline
def narrow(x: Any, size: int, padded_size: int, out: Any) -> float:
    """Store one key or value in the cache's type; returns the scale that int8 needs."""
    scale = np.float32(1)
    if element_bytes(out) == 1:
        peak = spread(1e-30)
        for at in range(0, size, WIDTH):
            peak = larger(magnitude(finite(load_upto(x, at, size, 0.0))), peak)
        scale = largest(peak) / np.float32(127)
    for at in range(0, padded_size, WIDTH):
        store(out, at, finite(load_upto(x, at, size, 0.0)) * (np.float32(1) / scale))
    return float(scale)


def rope_write(arguments: Any, item: int, previous: int, scratch: Any) -> None:
    a = arguments[0]
    head, chunk = divmod(item, (a.rows + ROWS_PER_ITEM - 1) // ROWS_PER_ITEM)
    group, narrowed = a.queries // a.kv, pointer_like(scratch, a.cache)
    for row in range(chunk * ROWS_PER_ITEM, min(a.rows, (chunk + 1) * ROWS_PER_ITEM)):
        heads, angles = a.qkv + row * a.stride, a.rope + a.positions[row] * a.rotated
        key, value = heads + (a.queries + head) * a.size, heads + (a.queries + a.kv + head) * a.size
        for member in range(group + 1):
            x = heads + (head * group + member) * a.size if member < group else key
            normalise(
                x, a.size, a.query_norm if member < group else a.key_norm, a.query_eps if member < group else a.key_eps
            )
            rotate(x, angles, a.rotated // 2)
        if a.slot_mapping[row] < 0:
            continue
        page, offset = divmod(a.slot_mapping[row], PAGE_TOKENS)
        keys = a.cache + (page * a.kv + head) * a.head_stride
        key_scale = narrow(key, a.size, a.padded, narrowed)
        for dimension in range(a.size):
            keys[dimension * PAGE_TOKENS + offset] = narrowed[dimension]
        value_scale = narrow(value, a.size, a.padded, keys + (PAGE_TOKENS + offset) * a.padded)
        if element_bytes(a.cache) == 1:
            scales = pointer_like(keys + 2 * PAGE_TOKENS * a.padded, a.qkv)
            scales[offset], scales[PAGE_TOKENS + offset] = key_scale, value_scale
