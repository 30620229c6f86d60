"""GEMM, with the norm before it and the bias, gate or residual after it.

A thread stages a band of rows in its scratch, cut into tiles, and multiplies each tile by a strip of columns.
`moe.py` and `screening.py` do so with the same helpers, which gives a row the same bits in all three.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from twostroke.kernels.cpu.coded_tiles import (
    UNPACKED_WORDS,
    Block,
    add_block,
    is_coded,
    offset_word,
    run_inputs,
    takes_int8_inputs,
    unpack_block,
)
from twostroke.kernels.cpu.compiler import inline, pasted
from twostroke.kernels.cpu.native import element_bytes, integer_limit, lowered, pointer_like, present
from twostroke.kernels.cpu.processor import HAS_INT16_DOT, PANEL, TILE
from twostroke.kernels.cpu.tape import NO_FLOATS, NO_INTS, Call
from twostroke.kernels.cpu.tiles import AHEAD_BYTES, BLOCK, GATED_RUN, STEP_WORDS, STRIP, plain_loop
from twostroke.kernels.cpu.vector import (
    WIDTH,
    exp,
    larger,
    largest,
    load,
    load_upto,
    magnitude,
    rms_factor,
    rounded,
    spread,
    store,
    store_upto,
    total,
)
from twostroke.kernels.interface import Matrix, Norm
from twostroke.kernels.quantized import Coding

BAND_BYTES = 384 * 1024  # of staged rows, which stay in the second-level cache while the weights pass


class Rounding(NamedTuple):
    """What a GEMM's inputs may be rounded to, for a faster dot product."""

    bfloat16: bool = False  # beside bfloat16 weights
    int8: bool = False  # beside a `QuantizedWeight`


class GemmArgs(NamedTuple):
    x: Any
    x_stride: int
    out: Any
    out_stride: int
    rows: int
    band: int  # rows staged at once; an item is one band by one strip of columns
    inputs: int
    outputs: int
    blocks: int
    strips: int
    weights: Any
    coding: Coding | None
    panel_size: int  # elements of the weights
    pace: int  # their bytes for one step of the inner loop
    scales: Any
    run: int  # staged int8 inputs that share a sum
    zero: int  # the code of 0, whose product with that sum is taken off
    order: Any
    bias: Any
    norm: Any
    eps: float
    gated: bool
    add: bool
    staged_type: Any
    int_type: Any


def staged_type(matrix: Matrix, rounding: Rounding) -> torch.dtype:
    if matrix.coding:
        return torch.int8 if rounding.int8 and takes_int8_inputs(matrix.coding) else torch.float32
    if matrix.data.dtype == torch.uint8:
        return torch.int8
    if matrix.data.dtype == torch.int8 and HAS_INT16_DOT:
        return torch.int16
    return torch.bfloat16 if rounding.bfloat16 and matrix.data.dtype == torch.bfloat16 else torch.float32


def tile_bytes(blocks: int, staged: torch.dtype) -> int:
    return TILE * blocks * (BLOCK * staged.itemsize + 4 * STEP_WORDS)


def gemm_args(x: Tensor, matrix: Matrix, out: Tensor, norm: Norm | None, add: bool, rounding: Rounding) -> GemmArgs:
    """With the tallest band that the cache allows."""
    rows, coding, staged = len(x), matrix.coding, staged_type(matrix, rounding)
    blocks = -(-(matrix.inputs if matrix.order is None else matrix.order.shape[-1]) // BLOCK)
    zero = 128 if coding is None else Block(coding).zero if coding.symmetric else 1  # each column then brings its own
    band = min(rows, TILE * max(4, BAND_BYTES // tile_bytes(blocks, staged)))
    strips = -(-matrix.outputs // (GATED_RUN if matrix.gated else STRIP))
    return GemmArgs(
        *(x, x.stride(0), out, out.stride(0), rows, band, matrix.inputs, matrix.outputs, blocks, strips),
        weights=matrix.data,
        coding=coding,
        panel_size=matrix.data.shape[-2] * matrix.data.shape[-1],
        pace=matrix.data.shape[-1] * matrix.data.element_size(),
        scales=NO_FLOATS if matrix.scales is None else matrix.scales,
        run=run_inputs(coding) if coding and staged == torch.int8 else BLOCK,
        zero=zero,
        order=NO_INTS if matrix.order is None else matrix.order,
        bias=NO_FLOATS if matrix.bias is None else matrix.bias,
        norm=NO_FLOATS if norm is None else norm.weight,
        eps=0.0 if norm is None else float(norm.eps),
        gated=matrix.gated,
        add=add,
        staged_type=torch.empty(0, dtype=staged),
        int_type=NO_INTS,
    )


def band_bytes(a: GemmArgs) -> int:
    """The scratch that `lay_out_band` divides."""
    floats = BLOCK + UNPACKED_WORDS + a.band * STRIP + WIDTH
    return 4 * floats + -(-a.band // TILE) * tile_bytes(a.blocks, a.staged_type.dtype)


def linear_call(x: Tensor, matrix: Matrix, out: Tensor, norm: Norm | None, add: bool, rounding: Rounding) -> Call:
    a = gemm_args(x, matrix, out, norm, add, rounding)
    bands = -(-a.rows // a.band)
    a = a._replace(band=-(-a.rows // bands))
    return Call(linear, a, -(-a.rows // a.band) * a.strips, band_bytes(a))


class Band(NamedTuple):
    """Rows in a thread's scratch, in tiles of about equal height."""

    rows: int
    tiles: int
    height: int
    spare: Any  # [BLOCK]
    unpacked: Any  # [UNPACKED_WORDS]
    sums: Any  # [row][STRIP]
    steps: Any  # [tile][block][TILE][STEP_WORDS], as `multiply` takes them
    staged: Any  # [tile][block][TILE][BLOCK]


@inline
def aligned(floats: int) -> int:
    return (floats + WIDTH - 1) // WIDTH * WIDTH


@inline
def lay_out_band(a: Any, rows: int, scratch: Any) -> Band:
    tiles, sums = (rows + TILE - 1) // TILE, scratch + (BLOCK + UNPACKED_WORDS)
    steps = sums + rows * STRIP
    staged = pointer_like(steps + aligned(tiles * a.blocks * STEP_WORDS * TILE), a.staged_type)
    return Band(rows, tiles, (rows + tiles - 1) // tiles, scratch, scratch + BLOCK, sums, steps, staged)


@inline
def gather_block(a: Any, x: Any, factor: float, order: Any, out: Any) -> None:
    for at in range(BLOCK):
        index = order[at]
        out[at] = 0.0 if index < 0 else x[index] * factor * a.norm[index] if present(a.norm) else x[index]


@inline
def stage_row(a: Any, band: Band, row: int, x: Any, matrix: int) -> None:
    """Normalise `x` and store it in the GEMM's own input type, as that row of the band, for that matrix of a stack."""
    tile, place = divmod(row, band.height)
    first = tile * a.blocks * TILE + place
    staged, steps, spare = band.staged + first * BLOCK, band.steps + first * STEP_WORDS, band.spare
    factor = rms_factor(x, a.inputs, a.eps) if present(a.norm) else 1.0
    zeros = spread(0.0)  # or NaN, which integers can't hold
    for block in range(a.blocks):
        into, peak = staged + block * TILE * BLOCK, spread(1e-30)
        if present(a.order):
            gather_block(a, x, factor, a.order + (matrix * a.blocks + block) * BLOCK, spare)
        for at in range(0, BLOCK, WIDTH):
            values = load(spare, at) if present(a.order) else load_upto(x, block * BLOCK + at, a.inputs, 0.0)
            if present(a.norm) and not present(a.order):
                values = values * factor * load_upto(a.norm, block * BLOCK + at, a.inputs, 0.0)
            if integer_limit(staged):
                store(spare, at, values)
                peak, zeros = larger(magnitude(values), peak), zeros + values * 0.0
            else:
                store(into, at, values)
        if integer_limit(staged):
            step, whole = largest(peak) / np.float32(integer_limit(staged)), spread(0.0)
            steps[block * STEP_WORDS * TILE] = step
            sums = pointer_like(steps, a.int_type) + (block * STEP_WORDS * TILE + 1)
            for at in range(0, BLOCK, WIDTH):
                values = rounded(load(spare, at) * (np.float32(1) / step))
                store(into, at, values)
                whole = whole + values
                if element_bytes(staged) == 1 and not (at + WIDTH) & (a.run - 1):
                    sums[0] = offset_word(whole * -a.zero)
                    sums, whole = sums + 1, spread(0.0)
    if integer_limit(staged):
        steps[0] += total(zeros)


@intrinsic
def multiply(
    _: Any, coding: Any, rows: Any, staged: Any, steps: Any, panel: Any, scales: Any, blocks: Any, ahead: Any,
    pace: Any, out: Any,
) -> Any:  # fmt: skip
    """out[rows][PANEL] = staged inputs @ a plain panel, while prefetching from `ahead`, `pace` bytes a step."""
    count = types.int64
    signature = types.void(coding, count, staged, steps, panel, scales, count, ahead, count, out)
    emit = plain_loop(staged.dtype, panel.dtype)
    return lowered(signature, lambda b, _, *values: None if coding.value else emit(b, *values))


@pasted
def multiply_plain(a: Any, band: Band, strip: int) -> None:
    for tile in range(band.tiles):
        height, first = min(band.height, band.rows - tile * band.height), tile * a.blocks * TILE
        staged, steps, size = band.staged + first * BLOCK, band.steps + first * STEP_WORDS, a.panel_size
        for part in range(STRIP // PANEL):
            panel, sums = strip * (STRIP // PANEL) + part, band.sums + (tile * band.height * STRIP + part * PANEL)
            weights, scales = a.weights + panel * size, a.scales + panel * a.blocks * PANEL
            ahead, pace = weights + AHEAD_BYTES // element_bytes(weights), a.pace
            if band.tiles > 1:  # only the first would wait for memory, so each fetches its share of the next panel
                ahead, pace = weights + (size + size * tile // band.tiles), pace // band.tiles + 1
            multiply(a.coding, height, staged, steps, weights, scales, a.blocks, ahead, pace, sums)


@pasted
def multiply_coded(a: Any, band: Band, strip: int) -> None:
    for at in range(0, band.rows * STRIP, WIDTH):
        store(band.sums, at, spread(0.0))
    codes = a.weights + strip * (STRIP // PANEL) * a.panel_size
    for column in range(0, STRIP, PANEL):
        for block in range(a.blocks):
            unpack_block(a.coding, band.staged, codes, band.unpacked)
            for tile in range(band.tiles):
                row, first = tile * band.height, (tile * a.blocks + block) * TILE
                staged, steps = band.staged + first * BLOCK, band.steps + first * STEP_WORDS
                height, sums = min(band.height, band.rows - row), band.sums + (row * STRIP + column)
                add_block(a.coding, height, staged, steps, codes, band.unpacked, sums)
            codes = codes + a.pace
    for at in range(0, band.rows * STRIP, WIDTH):
        store(band.sums, at, load(band.sums, at) * load(a.scales, strip * STRIP + (at & (STRIP - 1))))


@pasted
def multiply_strip(a: Any, band: Band, strip: int) -> None:
    """Fill `band.sums`. A stack's strips are numbered through all its matrices."""
    if is_coded(a.coding):
        multiply_coded(a, band, strip)
    else:
        multiply_plain(a, band, strip)


@inline
def strip_sums(a: Any, sums: Any, strip: int, row: int, column: int) -> Any:
    values = load(sums, row * STRIP + column)
    return values + load(a.bias, strip * STRIP + column) if present(a.bias) else values


@inline
def put(a: Any, out: Any, column: int, values: Any) -> None:
    store_upto(out, column, a.outputs, load_upto(out, column, a.outputs, 0.0) + values if a.add else values)


@inline
def finish_row(a: Any, band: Band, row: int, strip: int, out: Any) -> None:
    """Write the strip's columns of `out`, from the sums of that row of the band."""
    left, right = strip_sums(a, band.sums, strip, row, 0), strip_sums(a, band.sums, strip, row, WIDTH)
    if a.gated:
        put(a, out, strip * GATED_RUN, left / (1.0 + exp(0.0 - left)) * right)
    else:
        put(a, out, strip * STRIP, left)
        put(a, out, strip * STRIP + WIDTH, right)


def linear(arguments: Any, item: int, previous: int, scratch: Any) -> None:
    a = arguments[0]
    number, strip = divmod(item, a.strips)
    first_row = number * a.band
    band = lay_out_band(a, min(a.band, a.rows - first_row), scratch)
    if previous < 0 or previous // a.strips != number:  # each thread stages its own copy, which saves a barrier
        for row in range(band.rows):
            stage_row(a, band, row, a.x + (first_row + row) * a.x_stride, 0)
    multiply_strip(a, band, strip)
    for row in range(band.rows):
        finish_row(a, band, row, strip, a.out + (first_row + row) * a.out_stride)
