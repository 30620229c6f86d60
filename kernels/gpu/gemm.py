# Triton gives annotations a meaning of its own, so kernels have none but constexpr.
# mypy: allow-untyped-defs
"""GEMM in Triton, with the bias, the gated activation and the residual sum fused in.

One program sums a whole output, in order along the inputs. So under one tile a row's bits depend on that row alone.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from twostroke.kernels.gpu.device import Chip, Device
from twostroke.kernels.gpu.launching import await_inputs, prefetch
from twostroke.kernels.gpu.quantized import FP8_BLOCK, coded_constants, coded_products, coded_tensors, gemm_inputs
from twostroke.kernels.gpu.rowwise import swiglu
from twostroke.kernels.interface import Matrix

FEW_ROWS = 16  # up to here a GEMM is one row of tiles, and costs what reading the weights costs
WARP_OUTPUTS = 16 * 8  # of the smallest matrix instruction; warps beyond that would repeat each other
WGMMA_ROWS = 64  # of its left operand, which is the weight if that is quantized
WIDENED = 2048  # weights that a warp can hold in its registers
LINE = tl.constexpr(128)  # bytes in a cache line
PREFETCHED_LINES = tl.constexpr(256)


@dataclass(frozen=True, slots=True)
class Tile:
    rows: int
    outputs: int  # rows of the weight, so half as many outputs of a gated one
    inputs: int
    warps: int
    stages: int

    def constants(self, chip: Chip, matrix: Matrix, fp8_inputs: bool = False) -> dict[str, Any]:
        """Launch options for this tile, cut down to the matrix and to the chip's shared memory."""
        least, inputs, stages = 16, min(self.inputs, max(triton.next_power_of_2(matrix.inputs), 16)), self.stages
        halves = 1 + matrix.gated
        columns = max(self.outputs // halves, WGMMA_ROWS if matrix.coding and self.rows > FEW_ROWS else 16)
        warps = min(self.warps, self.rows * columns // WARP_OUTPUTS)
        column_bytes = (self.rows + halves * columns) * matrix.data.element_size()
        if matrix.coding:  # codes are smaller, so it takes more stages to keep as many bytes in flight
            stages += 3 if self.rows == FEW_ROWS else 1
            if self.rows == FEW_ROWS or not fp8_inputs:  # no two warps widen the same codes
                warps = min(warps, columns // 16)
            if fp8_inputs:  # a step takes whole blocks, and only such as exist
                least = FP8_BLOCK.value
                inputs = least * math.gcd(max(inputs // least, 1), triton.cdiv(matrix.inputs, least))
            else:
                inputs, column_bytes = min(inputs, WIDENED * warps // (halves * columns)), 2 * column_bytes
        while inputs > least and min(3, chip.most_stages) * inputs * column_bytes > chip.shared_bytes:
            inputs //= 2
        stages = min(stages, chip.most_stages, chip.shared_bytes // (inputs * column_bytes))
        sizes = {"OUTPUTS": matrix.outputs, "INPUTS": matrix.inputs, "GATED": matrix.gated}
        blocks = {"ROWS": self.rows, "COLUMNS": columns, "DEPTH": inputs}
        return sizes | blocks | coded_constants(chip, matrix) | {"num_warps": warps, "num_stages": stages}


# Each keeps 48 KB or more of weights in flight, about twice what an H100's processor needs to cover the latency.
NARROW, WIDE = Tile(FEW_ROWS, 32, 256, 4, 5), Tile(FEW_ROWS, 64, 128, 4, 5)
FEW_ROW_TILES = NARROW, WIDE, Tile(FEW_ROWS, 32, 512, 4, 4), Tile(FEW_ROWS, 128, 128, 4, 3)
MEDIUM, LARGE = Tile(64, 64, 128, 4, 4), Tile(128, 128, 64, 8, 3)
# For --reproducible. A tile sets the order of a sum, so it follows neither the rows nor a rank's share of outputs.
INVARIANT = MEDIUM


def choose_tile(chip: Chip, matrix: Matrix, rows: int) -> Tile:
    if rows > 64:
        return LARGE
    if rows > FEW_ROWS:
        return MEDIUM
    if matrix.coding and matrix.coding.format == "e4m3":  # Hopper multiplies FP8 with wgmma alone
        return replace(WIDE, outputs=WGMMA_ROWS * (1 + matrix.gated))
    return WIDE if matrix.data.shape[-2] >= 2 * chip.processors * WIDE.outputs else NARROW


@triton.jit
def plain_products(x_rows, live, weight, column, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, GATED: tl.constexpr,
                   DEPTH: tl.constexpr):  # fmt: skip
    depth = tl.arange(0, DEPTH)
    inputs = x_rows[:, None] + depth[None, :]
    gates = weight + column[None, :] * INPUTS + depth[:, None]
    ups = weight + (column[None, :] + OUTPUTS) * INPUTS + depth[:, None]
    total = tl.full((live.shape[0], column.shape[0]), 0.0, tl.float32)
    up = total
    for start in range(0, INPUTS, DEPTH):
        within = depth < (DEPTH if INPUTS % DEPTH == 0 else INPUTS - start)
        x = tl.load(inputs + start, live[:, None] & within[None, :], other=0.0)
        total = tl.dot(x, tl.load(gates + start, within[:, None], other=0.0), total, input_precision="ieee")
        if GATED:
            up = tl.dot(x, tl.load(ups + start, within[:, None], other=0.0), up, input_precision="ieee")
    return total, up


@triton.jit
def multiply(
    x, x_scales, x_first, live, weight, row_scales, scales, zeros, order, part, bias, out_rows, first_column,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    FORMAT: tl.constexpr, GROUP: tl.constexpr, STORED: tl.constexpr, FP8: tl.constexpr,
):  # fmt: skip
    """One tile of outputs. Each row starts at `x_first` and `out_rows`, and `live` says which exist.

    `weight` is that `part` of a stack. The four tensors after it are whole, and None for a plain weight.
    """
    column = first_column + tl.arange(0, COLUMNS)
    safe_column = tl.minimum(column, OUTPUTS - 1).to(tl.int64)
    if FORMAT == "plain":
        total, up = plain_products(x + x_first, live, weight, safe_column, OUTPUTS, INPUTS, GATED, DEPTH)
    else:
        total, up = coded_products(
            x, x_scales, x_first, live, weight, row_scales, scales, zeros, order, part, column,
            OUTPUTS, INPUTS, GATED, DEPTH, FORMAT, GROUP, STORED, FP8,
        )  # fmt: skip
    if bias is not None:
        total += tl.load(bias + safe_column).to(tl.float32)[None, :]
        if GATED:
            up += tl.load(bias + OUTPUTS + safe_column).to(tl.float32)[None, :]
    if GATED:
        total = swiglu(total, up)
    targets, inside = out_rows[:, None] + column[None, :], live[:, None] & (column < OUTPUTS)[None, :]
    if ADD:
        total += tl.load(targets, inside).to(tl.float32)
    tl.store(targets, total, inside)


@triton.jit(do_not_specialize=["rows"])
def gemm_kernel(
    x, x_scales, x_stride, x_part_stride, weight, weight_part_stride, row_scales, scales, zeros, order,
    bias, out, out_stride, rows,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    FORMAT: tl.constexpr, GROUP: tl.constexpr, STORED: tl.constexpr, FP8: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """The grid is row blocks (neighbours then share their weights in L2), column blocks, and a stack's matrices."""
    first_column, part = tl.program_id(1) * COLUMNS, tl.program_id(2).to(tl.int64)
    weight += part * weight_part_stride
    if EARLY:
        # Weights never change, so memory can start on them while the small kernel before this one still runs.
        BYTES: tl.constexpr = weight.dtype.element_ty.primitive_bitwidth // 8
        WIDTH: tl.constexpr = STORED // 2 if FORMAT == "int4" or FORMAT == "e2m1" else STORED
        line = tl.arange(0, PREFETCHED_LINES)
        column = tl.minimum(first_column + line // (PREFETCHED_LINES // COLUMNS), OUTPUTS - 1).to(tl.int64)
        prefetch(weight + column * WIDTH + tl.minimum(line % (PREFETCHED_LINES // COLUMNS) * LINE // BYTES, WIDTH - 1))
        await_inputs()
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    x_first, out_rows = row * x_stride + part * x_part_stride, out + row * out_stride + part * OUTPUTS
    multiply(
        x, x_scales, x_first, row < rows, weight, row_scales, scales, zeros, order, part, bias, out_rows, first_column,
        OUTPUTS, INPUTS, GATED, ADD, COLUMNS, DEPTH, FORMAT, GROUP, STORED, FP8,
    )  # fmt: skip


def gemm(device: Device, x: Tensor, matrix: Matrix, out: Tensor, add: bool, tile: Tile) -> None:
    """`matrix` may be a stack, whose outputs go side by side."""
    inputs, rows, parts = gemm_inputs(device, x, matrix), len(x), out.shape[1] // matrix.outputs
    constants = tile.constants(device.chip, matrix, fp8_inputs=inputs[1] is not None)
    grid = triton.cdiv(rows, tile.rows), triton.cdiv(matrix.outputs, constants["COLUMNS"]), parts
    device.launch(
        gemm_kernel, grid, *inputs, matrix.data, matrix.data.stride(0), *coded_tensors(matrix), matrix.bias,
        out, out.stride(0), rows, ADD=add, **constants,
    )  # fmt: skip
