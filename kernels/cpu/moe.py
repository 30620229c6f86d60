"""Routing, products with a stack of matrices, and the weighted sum of their results.

The rows that picked one matrix are gathered into tiles, so its weights are read once. A tile's other rows never
change a row's sums, so routing cannot make a result depend on the batch.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from twostroke.kernels.cpu.compiler import inline
from twostroke.kernels.cpu.linear import BAND_BYTES, SUMS, finish_tile, multiply_tile, stage_row, staged_type
from twostroke.kernels.cpu.native import pointer_like, present
from twostroke.kernels.cpu.packing import GATED_RUN, STRIP
from twostroke.kernels.cpu.processor import PANEL, TILE
from twostroke.kernels.cpu.tape import NO_FLOATS, NO_INTS, Call
from twostroke.kernels.cpu.tiles import BLOCK
from twostroke.kernels.cpu.vector import WIDTH, exp, fma, larger, largest, load_upto, spread, store_upto, total
from twostroke.kernels.interface import Matrix, Routing

LOWEST = -1e30  # a rank that stands in for NaN, and still beats an expert that may not be picked


class Route(NamedTuple):
    logits: Any
    stride: int
    experts: int
    bias: Any
    sigmoid: bool
    groups: int
    top_groups: int
    normalise: bool
    scale: float
    picks: Any
    picks_stride: int
    weights: Any
    weights_stride: int
    picked: int


def route_call(logits: Tensor, routing: Routing, picks: Tensor, weights: Tensor) -> Call:
    arguments = Route(
        *(logits, logits.stride(0), logits.shape[1], routing.bias, routing.sigmoid, routing.groups, routing.top_groups),
        *(routing.normalise, float(routing.scale), picks, picks.stride(0), weights, weights.stride(0), picks.shape[1]),
    )
    return Call(route, arguments, len(logits), 4 * (2 * logits.shape[1] + routing.groups))


@inline
def score_experts(a: Any, logits: Any, scores: Any) -> None:
    if a.sigmoid:
        for at in range(0, a.experts, WIDTH):
            store_upto(scores, at, a.experts, 1.0 / (1.0 + exp(0.0 - load_upto(logits, at, a.experts, 0.0))))
        return
    peak, sums = spread(-np.inf), spread(0.0)
    for at in range(0, a.experts, WIDTH):
        peak = larger(load_upto(logits, at, a.experts, -np.inf), peak)
    top = largest(peak)
    for at in range(0, a.experts, WIDTH):
        sums = sums + exp(load_upto(logits, at, a.experts, -np.inf) - top)
    for at in range(0, a.experts, WIDTH):
        store_upto(scores, at, a.experts, exp(load_upto(logits, at, a.experts, -np.inf) - top) / total(sums))


@inline
def take_best(ranks: Any, count: int) -> int:
    best = 0
    for index in range(1, count):
        if ranks[index] > ranks[best]:
            best = index
    ranks[best] = -np.inf
    return best


@inline
def keep_best_groups(a: Any, ranks: Any, group_ranks: Any) -> None:
    size = a.experts // a.groups
    for group in range(a.groups):
        first = second = np.float32(-np.inf)
        for index in range(group * size, (group + 1) * size):
            first, second = max(first, ranks[index]), max(second, min(first, ranks[index]))
        group_ranks[group] = first + second
    for _ in range(a.top_groups):
        take_best(group_ranks, a.groups)
    for index in range(a.experts):
        if group_ranks[index // size] > -np.inf:
            ranks[index] = -np.inf


def route(arguments: Any, item: int, previous: int, scratch: Any) -> None:
    a = arguments[0]
    scores, ranks = scratch, scratch + a.experts
    score_experts(a, a.logits + item * a.stride, scores)
    for at in range(0, a.experts, WIDTH):
        biased = load_upto(scores, at, a.experts, 0.0) + load_upto(a.bias, at, a.experts, 0.0)
        store_upto(ranks, at, a.experts, larger(biased, LOWEST))
    if a.top_groups < a.groups:
        keep_best_groups(a, ranks, scratch + 2 * a.experts)
    picks, weights, picked = a.picks + item * a.picks_stride, a.weights + item * a.weights_stride, 1e-20
    for place in range(a.picked):
        picks[place] = take_best(ranks, a.experts)
        picked += scores[picks[place]]
    for place in range(a.picked):
        weights[place] = scores[picks[place]] * (a.scale / picked if a.normalise else a.scale)


class GroupedLinear(NamedTuple):
    """From `inputs` on, the fields are those that the helpers of `linear.py` read."""

    x: Any
    x_stride: int
    part_stride: int
    picks: Any
    picks_stride: int
    parts: int
    rows: int
    band: int  # an item is one matrix, one band of the rows that picked it, and one strip of columns
    row_stride: int  # of `out`
    inputs: int
    outputs: int
    blocks: int
    strips: int
    out: Any
    out_stride: int
    weights: Any
    pace: int
    scales: Any
    bias: Any
    norm: Any
    eps: float
    gated: bool
    add: bool
    staged_type: Any
    int_type: Any


def grouped_linear_call(x: Tensor, stack: Matrix, picks: Tensor | None, out: Tensor, bf16_dot: bool) -> Call:
    rows, blocks, staged = len(x), -(-stack.inputs // BLOCK), staged_type(stack, bf16_dot)
    tile_bytes = TILE * blocks * (BLOCK * staged.itemsize + 8)
    band = min(rows, TILE * max(4, BAND_BYTES // tile_bytes))
    strips = -(-stack.outputs // (GATED_RUN if stack.gated else STRIP))
    values: tuple[Any, ...] = (
        *(x, x.stride(0), stack.inputs if x.shape[1] > stack.inputs else 0),
        *((NO_INTS, 0) if picks is None else (picks, picks.stride(0))),
        *(out.shape[1] // stack.outputs, rows, band, out.stride(0), stack.inputs, stack.outputs, blocks, strips),
        *(out, 1, stack.data, stack.data.shape[-1] * stack.data.element_size()),
        NO_FLOATS if stack.scales is None else stack.scales,
        *(NO_FLOATS, NO_FLOATS, 0.0, stack.gated, False, torch.empty(0, dtype=staged), NO_INTS),
    )
    scratch = 4 * (SUMS + BLOCK + band + 3 * WIDTH) + -(-band // TILE) * tile_bytes
    return Call(grouped_linear, GroupedLinear(*values), len(stack.data) * -(-rows // band) * strips, scratch)


@inline
def list_members(a: Any, matrix: int, band: int, members: Any) -> None:
    """members[0] counts this band's users of the matrix, and each follows as row * parts + part."""
    seen, count = 0, 0
    for row in range(a.rows):
        for part in range(a.parts):
            if (a.picks[row * a.picks_stride + part] if present(a.picks) else part) == matrix:
                if seen // a.band == band:
                    count += 1
                    members[count] = row * a.parts + part
                seen += 1
    members[0] = count


@inline
def aligned(floats: int) -> int:
    return (floats + WIDTH - 1) // WIDTH * WIDTH


def grouped_linear(arguments: Any, item: int, previous: int, scratch: Any) -> None:
    a = arguments[0]
    group, strip = divmod(item, a.strips)
    matrix, band = divmod(group, (a.rows + a.band - 1) // a.band)
    sums, spare, members = scratch, scratch + SUMS, pointer_like(scratch + (SUMS + BLOCK), a.int_type)
    fresh = previous < 0 or previous // a.strips != group
    if fresh:
        list_members(a, matrix, band, members)
    count = int(members[0])
    if count == 0:
        return
    tiles = (count + TILE - 1) // TILE
    height = (count + tiles - 1) // tiles
    tile_steps, tile_size = a.blocks * 2 * TILE, a.blocks * TILE * BLOCK
    steps = scratch + (SUMS + BLOCK + aligned(a.band + 1))
    staged = pointer_like(steps + aligned(tiles * tile_steps), a.staged_type)
    if fresh:
        for member in range(count):
            (tile, place), (row, part) = divmod(member, height), divmod(members[1 + member], a.parts)
            x = a.x + (row * a.x_stride + part * a.part_stride)
            stage_row(a, x, staged + (tile * tile_size + place * BLOCK), steps + (tile * tile_steps + 2 * place), spare)
    for tile in range(tiles):
        used = min(height, count - tile * height)
        for half in range(STRIP // PANEL):
            panel, out = (matrix * a.strips + strip) * (STRIP // PANEL) + half, sums + half * TILE * PANEL
            multiply_tile(a, panel, staged + tile * tile_size, steps + tile * tile_steps, used, tile, tiles, out)
        for place in range(used):
            row, part = divmod(members[1 + tile * height + place], a.parts)
            finish_tile(a, sums + place * PANEL, strip, row * a.row_stride + part * a.outputs, 1)


class Mix(NamedTuple):
    parts: Any
    parts_stride: int
    weights: Any
    weights_stride: int
    picked: int
    out: Any
    out_stride: int
    width: int
    add: bool


def mix_call(parts: Tensor, weights: Tensor, out: Tensor, add: bool) -> Call:
    sources = parts, parts.stride(0), weights, weights.stride(0), weights.shape[1]
    return Call(mix, Mix(*sources, out, out.stride(0), out.shape[1], add), len(out))


def mix(arguments: Any, item: int, previous: int, scratch: Any) -> None:
    a = arguments[0]
    parts, weights = a.parts + item * a.parts_stride, a.weights + item * a.weights_stride
    out = a.out + item * a.out_stride
    for at in range(0, a.width, WIDTH):
        sums = spread(0.0)
        for part in range(a.picked):
            sums = fma(load_upto(parts + part * a.width, at, a.width, 0.0), weights[part], sums)
        store_upto(out, at, a.width, load_upto(out, at, a.width, 0.0) + sums if a.add else sums)
