# Triton gives annotations a meaning of its own, so kernels have none but constexpr.
# mypy: allow-untyped-defs
"""MoE: routing, and GEMMs grouped by expert. Grids follow from shapes alone, so graphs hold."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from twostroke.kernels.gpu.activations import softplus
from twostroke.kernels.gpu.device import Device
from twostroke.kernels.gpu.gemm import Tile, multiply
from twostroke.kernels.gpu.launching import await_inputs
from twostroke.kernels.gpu.quantized import coded_tensors, gemm_inputs
from twostroke.kernels.interface import Matrix, Routing

ROUTED = 256  # scores that one warp ranks
SCANNED = 1024  # picks at a time
LAST_RANK = tl.constexpr(-1e30)  # above -inf, which marks an expert as taken


@triton.jit
def best_of(ranks, expert, EXPERTS: tl.constexpr):
    """Each row's highest rank, and the first expert that has it."""
    best = tl.max(ranks, 1)[:, None]
    return best, tl.min(tl.where(ranks == best, expert, EXPERTS - 1), 1)[:, None]


@triton.jit
def within_best_groups(ranks, expert, EXPERTS: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr):
    group_of = expert // (EXPERTS // GROUPS)
    group_rank = tl.full(ranks.shape, 0.0, tl.float32)
    for group in range(GROUPS):
        members = tl.where(group_of == group, ranks, float("-inf"))
        best, first = best_of(members, expert, EXPERTS)
        second = tl.max(tl.where(expert == first, float("-inf"), members), 1)[:, None]
        group_rank = tl.where(group_of == group, best + second, group_rank)
    ahead = tl.full(ranks.shape, 0, tl.int32)
    for group in range(GROUPS):
        other = tl.max(tl.where(group_of == group, group_rank, float("-inf")), 1)[:, None]
        ahead += ((other > group_rank) | ((other == group_rank) & (group < group_of))).to(tl.int32)
    return ahead < TOP_GROUPS


@triton.jit(do_not_specialize=["rows", "tokens"])
def route_kernel(
    logits, logits_stride, bias, picks, picks_stride, weights, weights_stride, scale, rows,
    expert_scales, table, repeats, tokens, SQRT_SOFTPLUS: tl.constexpr,
    EXPERTS: tl.constexpr, PICKS: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr,
    SIGMOID: tl.constexpr, NORMALISE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, PLACES: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    if EARLY:
        await_inputs()
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    expert, place = tl.arange(0, COLUMNS)[None, :], tl.arange(0, PLACES)[None, :]
    exists = expert < EXPERTS
    values = tl.load(logits + row * logits_stride + expert, (row < rows) & exists, other=float("-inf"))
    if SQRT_SOFTPLUS:
        scores = tl.sqrt(softplus(values))
    elif SIGMOID:
        scores = 1.0 / (1.0 + tl.exp(-values))
    else:
        scores = tl.exp(values - tl.max(values, 1)[:, None])
        scores /= tl.sum(scores, 1)[:, None]
    ranks = scores + tl.load(bias + expert, exists, other=0.0)
    ranks = tl.where(ranks > LAST_RANK, ranks, LAST_RANK)  # a padding row may hold NaN, and must still pick apart
    ranks = tl.where(exists, ranks, float("-inf"))
    if TOP_GROUPS < GROUPS:
        ranks = tl.where(within_best_groups(ranks, expert, EXPERTS, GROUPS, TOP_GROUPS), ranks, float("-inf"))

    picked = tl.full((ROWS, PLACES), 0, tl.int32)
    shares = tl.full((ROWS, PLACES), 0.0, tl.float32)
    for index in range(PICKS):
        if table is None:
            first = best_of(ranks, expert, EXPERTS)[1]
        else:
            listed = tl.load(tokens + row, row < rows, other=0).to(tl.int64) * PICKS + index
            first = tl.load(table + listed)
            scores = tl.where(expert == first, scores * tl.load(repeats + listed), scores)
        picked = tl.where(place == index, first, picked)
        shares = tl.where(place == index, tl.sum(tl.where(expert == first, scores, 0.0), 1)[:, None], shares)
        ranks = tl.where(expert == first, float("-inf"), ranks)
    if NORMALISE:
        shares /= tl.sum(shares, 1)[:, None] + 1e-20
    if expert_scales is not None:
        shares *= tl.load(expert_scales + picked)
    inside = (row < rows) & (place < PICKS)
    tl.store(picks + row * picks_stride + place, picked, inside)
    tl.store(weights + row * weights_stride + place, shares * scale, inside)


@triton.jit(do_not_specialize=["rows"])
def list_kernel(
    picks, picks_stride, members, counts, rows, PICKS: tl.constexpr, SCANNED: tl.constexpr, EARLY: tl.constexpr
):
    """A program lists the picks (row * PICKS + place) of one expert, in order."""
    if EARLY:
        await_inputs()
    expert = tl.program_id(0)
    count = 0
    for start in range(0, rows * PICKS, SCANNED):
        pick = start + tl.arange(0, SCANNED)
        mine = tl.load(picks + pick // PICKS * picks_stride + pick % PICKS, pick < rows * PICKS, other=-1) == expert
        place = count + tl.cumsum(mine.to(tl.int32), 0) - 1
        tl.store(members + expert * rows + place, pick, mine & (place < rows))
        count += tl.sum(mine.to(tl.int32), 0)
    tl.store(counts + expert, tl.minimum(count, rows))


@triton.jit(do_not_specialize=["rows"])
def grouped_gemm_kernel(
    x, x_scales, x_stride, x_part_stride, weight, weight_stride, row_scales, scales, zeros, order,
    members, counts, out, out_stride, rows,
    EXPERTS: tl.constexpr, PICKS: tl.constexpr, COUNTS: tl.constexpr,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, GATED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    FORMAT: tl.constexpr, GROUP: tl.constexpr, STORED: tl.constexpr, FP8: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """The grid runs over every expert's tiles of rows in turn; what is left of it does nothing.

    A tile's blocks of columns are neighbours, so its inputs come from memory once, and then from L2.
    """
    if EARLY:
        await_inputs()
    BLOCKS: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    tile, index = tl.program_id(0) // BLOCKS, tl.arange(0, COUNTS)
    tiles = (tl.load(counts + index, index < EXPERTS, other=0) + ROWS - 1) // ROWS
    before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(before.to(tl.int32), 0)
    if expert >= EXPERTS:
        return
    place = (tile - tl.sum(tl.where(before, tiles, 0), 0)) * ROWS + tl.arange(0, ROWS)
    live = place < tl.load(counts + expert)
    pick = tl.load(members + expert * rows + place, live, other=0).to(tl.int64)
    row, part = pick // PICKS, pick % PICKS
    x_first, out_rows = row * x_stride + part * x_part_stride, out + row * out_stride + part * OUTPUTS
    matrix, first_column = weight + expert.to(tl.int64) * weight_stride, tl.program_id(0) % BLOCKS * COLUMNS
    multiply(
        x, x_scales, x_first, live, matrix, row_scales, scales, zeros, order, expert.to(tl.int64), None, out_rows,
        first_column, OUTPUTS, INPUTS, GATED, False, COLUMNS, DEPTH, FORMAT, GROUP, STORED, FP8,
    )  # fmt: skip


def route(
    device: Device, logits: Tensor, routing: Routing, picks: Tensor, weights: Tensor, tokens: Tensor | None
) -> None:
    (rows, experts), count = logits.shape, picks.shape[1]
    columns = triton.next_power_of_2(experts)
    block = max(ROUTED // columns, 1)
    device.launch(
        route_kernel, (triton.cdiv(rows, block),),
        logits, logits.stride(0), routing.bias, picks, picks.stride(0), weights, weights.stride(0),
        float(routing.scale), rows, routing.expert_scales, routing.table, routing.repeats, tokens,
        SQRT_SOFTPLUS=routing.sqrt_softplus, EXPERTS=experts, PICKS=count,
        GROUPS=routing.groups, TOP_GROUPS=routing.top_groups,
        SIGMOID=routing.sigmoid, NORMALISE=routing.normalise,
        ROWS=block, COLUMNS=columns, PLACES=triton.next_power_of_2(count), num_warps=1,
    )  # fmt: skip


def grouped_gemm(device: Device, x: Tensor, stack: Matrix, picks: Tensor, out: Tensor, tile: Tile) -> None:
    (rows, count), experts = picks.shape, len(stack.data)
    members = device.scratch("expert members", experts * rows, torch.int32)
    counts = device.scratch("expert counts", experts, torch.int32)
    device.launch(list_kernel, (experts,), picks, picks.stride(0), members, counts, rows, PICKS=count, SCANNED=SCANNED)
    inputs = gemm_inputs(device, x, stack)
    constants = tile.constants(device.chip, stack, fp8_inputs=inputs[1] is not None)
    most_tiles = min(experts, rows * count) + rows * count // tile.rows
    device.launch(
        grouped_gemm_kernel, (most_tiles * triton.cdiv(stack.outputs, constants["COLUMNS"]),),
        *inputs, stack.data, stack.data.stride(0), *coded_tensors(stack),
        members, counts, out, out.stride(0), rows,
        EXPERTS=experts, PICKS=count, COUNTS=triton.next_power_of_2(experts), **constants,
    )  # fmt: skip
