"""MoE: routing, the GEMM with a stack of matrices, and the weighted sum of their results.

The rows that picked one matrix are gathered into tiles, so its weights are read once. A tile's other rows never
change a row's sums, so routing cannot make a result depend on the batch.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from twostroke.kernels.cpu.compiler import inline
from twostroke.kernels.cpu.gemm import (
    GemmArgs,
    Rounding,
    aligned,
    band_bytes,
    finish_row,
    gemm_args,
    lay_out_band,
    multiply_strip,
    stage_row,
)
from twostroke.kernels.cpu.native import pointer_like, present
from twostroke.kernels.cpu.tape import NO_FLOATS, NO_INTS, Call
from twostroke.kernels.cpu.vector import WIDTH, exp, fma, larger, largest, load_upto, spread, store_upto, total
from twostroke.kernels.interface import Matrix, Routing

LOWEST = -1e30  # a rank that stands in for NaN, and still beats an expert that may not be picked


class RouteArgs(NamedTuple):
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
    sqrt_softplus: bool
    expert_scales: Any
    table: Any
    repeats: Any
    tokens: Any


def route_call(logits: Tensor, routing: Routing, picks: Tensor, weights: Tensor, tokens: Tensor | None) -> Call:
    arguments = RouteArgs(
        *(logits, logits.stride(0), logits.shape[1], routing.bias, routing.sigmoid, routing.groups, routing.top_groups),
        *(routing.normalise, float(routing.scale), picks, picks.stride(0), weights, weights.stride(0), picks.shape[1]),
        sqrt_softplus=routing.sqrt_softplus,
        expert_scales=NO_FLOATS if routing.expert_scales is None else routing.expert_scales,
        table=NO_INTS if routing.table is None else routing.table,
        repeats=NO_FLOATS if routing.repeats is None else routing.repeats,
        tokens=NO_INTS if tokens is None else tokens,
    )
    return Call(route, arguments, len(logits), 4 * (2 * logits.shape[1] + routing.groups))


@inline
def score_experts(a: Any, logits: Any, scores: Any) -> None:
    if a.sqrt_softplus:
        for at in range(a.experts):
            logit = np.float64(logits[at])
            scores[at] = math.sqrt(max(logit, 0.0) + math.log1p(math.exp(-abs(logit))))
        return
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
        if present(a.table):
            picks[place] = a.table[a.tokens[item] * a.picked + place]
            scores[picks[place]] *= a.repeats[a.tokens[item] * a.picked + place]
        else:
            picks[place] = take_best(ranks, a.experts)
        picked += scores[picks[place]]
    for place in range(a.picked):
        weights[place] = scores[picks[place]] * (a.scale / picked if a.normalise else a.scale)
        if present(a.expert_scales):
            weights[place] *= a.expert_scales[picks[place]]


_PICKS = {"picks": Any, "picks_stride": int, "parts": int, "part_stride": int}
GroupedGemmArgs = NamedTuple("GroupedGemmArgs", [*GemmArgs.__annotations__.items(), *_PICKS.items()])  # type: ignore[misc]


def grouped_linear_call(x: Tensor, stack: Matrix, picks: Tensor | None, out: Tensor, rounding: Rounding) -> Call:
    """An item is one matrix, one band of the rows that picked it, and one strip of columns."""
    a = gemm_args(x, stack, out, None, add=False, rounding=rounding)
    picked = (NO_INTS, 0) if picks is None else (picks, picks.stride(0))
    parts = out.shape[1] // stack.outputs, stack.inputs if x.shape[1] > stack.inputs else 0
    items, scratch = len(stack.data) * -(-a.rows // a.band) * a.strips, 4 * (a.band + WIDTH) + band_bytes(a)
    return Call(grouped_linear, GroupedGemmArgs(*a, *picked, *parts), items, scratch)  # type: ignore[call-arg]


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


def grouped_linear(arguments: Any, item: int, previous: int, scratch: Any) -> None:
    a = arguments[0]
    group, strip = divmod(item, a.strips)
    matrix, number = divmod(group, (a.rows + a.band - 1) // a.band)
    members, fresh = pointer_like(scratch, a.int_type), previous < 0 or previous // a.strips != group
    if fresh:
        list_members(a, matrix, number, members)
    if members[0] == 0:
        return
    band = lay_out_band(a, np.int64(members[0]), scratch + aligned(a.band + 1))
    if fresh:
        for member in range(band.rows):
            row, part = divmod(members[1 + member], a.parts)
            stage_row(a, band, member, a.x + (row * a.x_stride + part * a.part_stride), matrix)
    multiply_strip(a, band, matrix * a.strips + strip)
    for member in range(band.rows):
        row, part = divmod(members[1 + member], a.parts)
        finish_row(a, band, member, strip, a.out + (row * a.out_stride + part * a.outputs))


class MixArgs(NamedTuple):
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
    return Call(mix, MixArgs(*sources, out, out.stride(0), out.shape[1], add), len(out))


def mix(arguments: Any, item: int, previous: int, scratch: Any) -> None:
    a = arguments[0]
    parts, weights = a.parts + item * a.parts_stride, a.weights + item * a.weights_stride
    out = a.out + item * a.out_stride
    for at in range(0, a.width, WIDTH):
        sums = spread(0.0)
        for part in range(a.picked):
            sums = fma(load_upto(parts + part * a.width, at, a.width, 0.0), weights[part], sums)
        store_upto(out, at, a.width, load_upto(out, at, a.width, 0.0) + sums if a.add else sums)
