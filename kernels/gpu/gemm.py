# Triton gives annotations a meaning of its own, so kernels have none but constexpr.
# mypy: allow-untyped-defs
"""GEMM in Triton, with the bias, the gated activation and the residual sum fused in.

One program sums a whole output, in order along the inputs. So under one tile a row's bits depend on that row alone.
"""

from dataclasses import dataclass, replace
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from twostroke.kernels.gpu.device import Chip, Device
from twostroke.kernels.gpu.launching import await_inputs, prefetch
from twostroke.kernels.gpu.quantized import coded_constants, coded_tensors, widened
from twostroke.kernels.gpu.rowwise import swiglu
from twostroke.kernels.interface import Matrix

FEW_ROWS = 16  # up to here a GEMM is one row of tiles, and costs what reading the weights costs
WARP_OUTPUTS = 16 * 8  # of the smallest matrix instruction; warps beyond that would repeat each other
LINE = tl.constexpr(64)  # 16-bit values in a cache line
PREFETCHED_LINES = tl.constexpr(256)


@dataclass(frozen=True, slots=True)
class Tile:
    rows: int
    outputs: int  # rows of the weight, so half as many outputs of a gated one
    inputs: int
    warps: int
    stages: int

    def constants(self, chip: Chip, matrix: Matrix) -> dict[str, Any]:
        """Launch options for this tile, cut down to the matrix and to the chip's shared memory."""
        inputs = min(self.inputs, max(triton.next_power_of_2(matrix.inputs), 16))
        # Codes are staged beside the scales and zero points that widen them, and then as widened tiles.
        column_bytes = (self.rows + self.outputs) * (8 if matrix.coding else matrix.data.element_size())
        while inputs > 16 and 2 * inputs * column_bytes > chip.shared_bytes:
            inputs //= 2
        stages = min(self.stages, chip.most_stages, chip.shared_bytes // (inputs * column_bytes))
        columns = max(self.outputs // 2, 16) if matrix.gated else self.outputs
        sizes = {"OUTPUTS": matrix.outputs, "INPUTS": matrix.inputs, "GATED": matrix.gated}
        blocks = {"ROWS": self.rows, "COLUMNS": columns, "DEPTH": inputs}
        warps = min(self.warps, self.rows * columns // WARP_OUTPUTS)
        return sizes | blocks | coded_constants(matrix) | {"num_warps": warps, "num_stages": stages}


# Each keeps 48 KB or more of weights in flight, about twice what an H100's processor needs to cover the latency.
NARROW, WIDE = Tile(FEW_ROWS, 32, 256, 4, 5), Tile(FEW_ROWS, 64, 128, 4, 5)
FEW_ROW_TILES = NARROW, WIDE, Tile(FEW_ROWS, 32, 512, 4, 4), Tile(FEW_ROWS, 128, 128, 4, 3)
MEDIUM, LARGE = Tile(64, 64, 128, 4, 4), Tile(128, 128, 64, 8, 3)


def choose_tile(chip: Chip, matrix: Matrix, rows: int) -> Tile:
    if rows > 64:
        return LARGE
    if rows > FEW_ROWS:
        return MEDIUM
    return WIDE if matrix.data.shape[-2] >= 2 * chip.processors * WIDE.outputs else NARROW


def invariant_tile(chip: Chip, matrix: Matrix) -> Tile:
    """One tile for any number of rows: tall enough for prompts, and narrow enough to fill the chip when decoding."""
    wide = matrix.data.shape[-2] >= chip.processors * 128
    return replace(MEDIUM, outputs=128, inputs=64) if wide else MEDIUM


@triton.jit
def multiply(
    x_rows, live, weight, row_scales, scales, zeros, order, part, bias, out_rows, first_column,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    FORMAT: tl.constexpr, GROUP: tl.constexpr, STORED: tl.constexpr,
):  # fmt: skip
    """One tile of outputs. `x_rows` and `out_rows` point at the start of each row, and `live` says which exist.

    `weight` is that `part` of a stack. The four tensors after it are whole, and None for a plain weight.
    """
    column = first_column + tl.arange(0, COLUMNS)
    safe_column = tl.minimum(column, OUTPUTS - 1).to(tl.int64)
    depth = tl.arange(0, DEPTH)
    inputs = x_rows[:, None] + depth[None, :]
    gates = weight + safe_column[None, :] * INPUTS + depth[:, None]
    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    if GATED:
        ups = weight + (safe_column[None, :] + OUTPUTS) * INPUTS + depth[:, None]
        up = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for start in range(0, STORED, DEPTH):
        within = depth < (DEPTH if STORED % DEPTH == 0 else STORED - start)
        if FORMAT == "plain":
            x = tl.load(inputs + start, live[:, None] & within[None, :], other=0.0)
            gate_tile = tl.load(gates + start, within[:, None], other=0.0)
            if GATED:
                up_tile = tl.load(ups + start, within[:, None], other=0.0)
        else:
            position = start + depth
            index = position
            if order is not None:
                index = tl.load(order + part * STORED + position, within, other=-1)
            exists = (index >= 0) & (index < INPUTS)
            x = tl.load(x_rows[:, None] + index[None, :], live[:, None] & exists[None, :], other=0.0)
            gate_tile = widened(
                weight, row_scales, scales, zeros, part, safe_column[None, :], position[:, None], within[:, None],
                OUTPUTS * (1 + GATED), FORMAT, GROUP, STORED,
            ).to(x.dtype)  # fmt: skip
            if GATED:
                up_tile = widened(
                    weight, row_scales, scales, zeros, part, safe_column[None, :] + OUTPUTS, position[:, None],
                    within[:, None], 2 * OUTPUTS, FORMAT, GROUP, STORED,
                ).to(x.dtype)  # fmt: skip
        total = tl.dot(x, gate_tile, total, input_precision="ieee")
        if GATED:
            up = tl.dot(x, up_tile, up, input_precision="ieee")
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
    x, x_stride, x_part_stride, weight, weight_part_stride, row_scales, scales, zeros, order,
    bias, out, out_stride, rows,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    FORMAT: tl.constexpr, GROUP: tl.constexpr, STORED: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """The grid is row blocks (neighbours then share their weights in L2), column blocks, and a stack's matrices."""
    first_column, part = tl.program_id(1) * COLUMNS, tl.program_id(2).to(tl.int64)
    weight += part * weight_part_stride
    if EARLY and FORMAT == "plain":
        # Weights never change, so memory can start on them while the small kernel before this one still runs.
        line = tl.arange(0, PREFETCHED_LINES)
        column = tl.minimum(first_column + line // (PREFETCHED_LINES // COLUMNS), OUTPUTS - 1).to(tl.int64)
        prefetch(weight + column * INPUTS + tl.minimum(line % (PREFETCHED_LINES // COLUMNS) * LINE, INPUTS - 1))
    if EARLY:
        await_inputs()
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    x_rows, out_rows = x + row * x_stride + part * x_part_stride, out + row * out_stride + part * OUTPUTS
    multiply(
        x_rows, row < rows, weight, row_scales, scales, zeros, order, part, bias, out_rows, first_column,
        OUTPUTS, INPUTS, GATED, ADD, ROWS, COLUMNS, DEPTH, FORMAT, GROUP, STORED,
    )  # fmt: skip


def part_stride(x: Tensor, matrix: Matrix) -> int:
    """How far apart the inputs of a stack's matrices are in a row: not at all, when they share one."""
    return 0 if x.shape[1] == matrix.inputs else matrix.inputs


def gemm(device: Device, x: Tensor, matrix: Matrix, out: Tensor, add: bool, tile: Tile) -> None:
    """`matrix` may be a stack, whose outputs go side by side."""
    constants, rows = tile.constants(device.chip, matrix), len(x)
    parts = out.shape[1] // matrix.outputs
    grid = triton.cdiv(rows, tile.rows), triton.cdiv(matrix.outputs, constants["COLUMNS"]), parts
    device.launch(
        gemm_kernel, grid, x, x.stride(0), part_stride(x, matrix), matrix.data, matrix.data.stride(0),
        *coded_tensors(matrix), matrix.bias, out, out.stride(0), rows, ADD=add, **constants,
    )  # fmt: skip
