"""The matrix product, with the norm before it and the bias, gate or residual after it."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from twostroke.kernels.cpu.compiler import inline
from twostroke.kernels.cpu.native import element_bytes, integer_limit, pointer_like, present
from twostroke.kernels.cpu.packing import GATED_RUN, STRIP
from twostroke.kernels.cpu.processor import HAS_INT16_DOT, PANEL, TILE
from twostroke.kernels.cpu.tape import NO_FLOATS, NO_INTS, Call
from twostroke.kernels.cpu.tiles import BLOCK, multiply_panel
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

BAND_BYTES = 384 * 1024  # of staged rows, which stay in the second-level cache while the weights pass
AHEAD_BYTES = 4096
SUMS = TILE * STRIP


class Linear(NamedTuple):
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
    pace: int  # their bytes for one step of the inner loop
    scales: Any
    bias: Any
    norm: Any
    eps: float
    gated: bool
    add: bool
    staged_type: Any
    int_type: Any


def staged_type(matrix: Matrix, bf16_dot: bool) -> torch.dtype:
    if matrix.data.dtype == torch.uint8:
        return torch.int8
    if matrix.data.dtype == torch.int8 and HAS_INT16_DOT:
        return torch.int16
    return torch.bfloat16 if bf16_dot and matrix.data.dtype == torch.bfloat16 else torch.float32


def linear_call(x: Tensor, matrix: Matrix, out: Tensor, norm: Norm | None, add: bool, bf16_dot: bool) -> Call:
    rows, blocks, staged = len(x), -(-matrix.inputs // BLOCK), staged_type(matrix, bf16_dot)
    tile_bytes = TILE * blocks * (BLOCK * staged.itemsize + 8)
    bands = -(-rows // (TILE * max(4, BAND_BYTES // tile_bytes)))
    band = -(-rows // bands)
    strips = -(-matrix.outputs // (GATED_RUN if matrix.gated else STRIP))
    arguments = Linear(
        *(x, x.stride(0), out, out.stride(0), rows, band, matrix.inputs, matrix.outputs, blocks, strips),
        matrix.data,
        matrix.data.shape[-1] * matrix.data.element_size(),
        NO_FLOATS if matrix.scales is None else matrix.scales,
        NO_FLOATS if matrix.bias is None else matrix.bias,
        NO_FLOATS if norm is None else norm.weight,
        0.0 if norm is None else float(norm.eps),
        *(matrix.gated, add, torch.empty(0, dtype=staged), NO_INTS),
    )
    scratch = 4 * (SUMS + BLOCK + WIDTH) + -(-band // TILE) * tile_bytes
    return Call(linear, arguments, -(-rows // band) * strips, scratch)


@inline
def stage_row(a: Any, x: Any, staged: Any, steps: Any, spare: Any) -> None:
    """Normalise one row and store it in the product's own input type, at its place in a tile."""
    factor = rms_factor(x, a.inputs, a.eps) if present(a.norm) else 1.0
    for block in range(a.blocks):
        into, peak = staged + block * TILE * BLOCK, spread(1e-30)
        for at in range(0, BLOCK, WIDTH):
            values = load_upto(x, block * BLOCK + at, a.inputs, 0.0)
            if present(a.norm):
                values = values * factor * load_upto(a.norm, block * BLOCK + at, a.inputs, 0.0)
            if integer_limit(staged):
                store(spare, at, values)
                peak = larger(magnitude(values), peak)
            else:
                store(into, at, values)
        if integer_limit(staged):
            step, whole = largest(peak) / np.float32(integer_limit(staged)), spread(0.0)
            for at in range(0, BLOCK, WIDTH):
                values = rounded(load(spare, at) * (np.float32(1) / step))
                store(into, at, values)
                whole = whole + values
            steps[block * 2 * TILE] = step
            if element_bytes(staged) == 1:
                pointer_like(steps, a.int_type)[block * 2 * TILE + 1] = -128 * int(total(whole))


@inline
def strip_sums(a: Any, sums: Any, strip: int, row: int, column: int) -> Any:
    """16 of a strip's sums, which lie as [panel][TILE][PANEL]."""
    values = load(sums, column // PANEL * TILE * PANEL + row * PANEL + column % PANEL)
    return values + load(a.bias, strip * STRIP + column) if present(a.bias) else values


@inline
def put(a: Any, out: Any, column: int, values: Any) -> None:
    store_upto(out, column, a.outputs, load_upto(out, column, a.outputs, 0.0) + values if a.add else values)


@inline
def finish_tile(a: Any, sums: Any, strip: int, first_row: int, height: int) -> None:
    for row in range(height):
        out = a.out + (first_row + row) * a.out_stride
        left, right = strip_sums(a, sums, strip, row, 0), strip_sums(a, sums, strip, row, WIDTH)
        if a.gated:
            put(a, out, strip * GATED_RUN, left / (1.0 + exp(0.0 - left)) * right)
        else:
            put(a, out, strip * STRIP, left)
            put(a, out, strip * STRIP + WIDTH, right)


@inline
def multiply_tile(a: Any, panel: int, staged: Any, steps: Any, height: int, tile: int, tiles: int, out: Any) -> None:
    size, width = a.blocks * BLOCK * PANEL, element_bytes(a.weights)
    weights = a.weights + panel * size
    ahead, pace = weights + AHEAD_BYTES // width, a.pace
    if tiles > 1:  # only the first tile would wait for memory, so each fetches its share of the next panel
        ahead, pace = weights + (size + size * tile // tiles), pace // tiles + 1
    multiply_panel(height, staged, steps, weights, a.scales + panel * a.blocks * PANEL, a.blocks, ahead, pace, out)


def linear(arguments: Any, item: int, previous: int, scratch: Any) -> None:
    a = arguments[0]
    band, strip = divmod(item, a.strips)
    first_row = band * a.band
    rows = min(a.band, a.rows - first_row)
    tiles = (rows + TILE - 1) // TILE
    height = (rows + tiles - 1) // tiles
    sums, spare, steps = scratch, scratch + SUMS, scratch + (SUMS + BLOCK)
    tile_steps, tile_size = a.blocks * 2 * TILE, a.blocks * TILE * BLOCK
    staged = pointer_like(steps + (tiles * tile_steps + WIDTH - 1) // WIDTH * WIDTH, a.staged_type)
    if previous < 0 or previous // a.strips != band:  # each thread stages its own copy, which saves a barrier
        for row in range(rows):
            tile, place = divmod(row, height)
            x = a.x + (first_row + row) * a.x_stride
            stage_row(a, x, staged + (tile * tile_size + place * BLOCK), steps + (tile * tile_steps + 2 * place), spare)
    for tile in range(tiles):
        count = min(height, rows - tile * height)
        for part in range(STRIP // PANEL):
            panel, out = strip * (STRIP // PANEL) + part, sums + part * TILE * PANEL
            multiply_tile(a, panel, staged + tile * tile_size, steps + tile * tile_steps, count, tile, tiles, out)
        finish_tile(a, sums, strip, first_row + tile * height, count)
