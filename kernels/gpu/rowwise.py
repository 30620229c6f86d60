# Triton gives annotations a meaning of its own, so kernels have none but constexpr.
# mypy: allow-untyped-defs
"""Operations that treat each row alone: copies by index, the norm, the activation, and the sum over experts."""

import triton
import triton.language as tl
from torch import Tensor

from twostroke.kernels.gpu import fp8
from twostroke.kernels.gpu.device import Device
from twostroke.kernels.gpu.launching import await_inputs
from twostroke.kernels.interface import Norm

BLOCK = 2048  # values that one program handles


@triton.jit(do_not_specialize=["index", "rows"])
def copy_kernel(
    source, source_stride, target, target_stride, index, rows,
    WIDTH: tl.constexpr, SCATTER: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    if EARLY:
        await_inputs()
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    indexed = tl.load(index + row, row < rows, other=0).to(tl.int64)
    if SCATTER:
        inside = inside & (indexed >= 0)
    values = tl.load(source + (row if SCATTER else indexed) * source_stride + column, inside)
    fp8.store(target + (indexed if SCATTER else row) * target_stride + column, values, inside)


@triton.jit(do_not_specialize=["rows"])
def norm_kernel(
    x, x_stride, weight, eps, out, out_stride, rows,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    if EARLY:
        await_inputs()
    gain = tl.load(weight + column, column < WIDTH, other=0.0)
    values = tl.load(x + row * x_stride + column, inside, other=0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values, 1) / WIDTH + eps)
    tl.store(out + row * out_stride + column, values * scale[:, None] * gain, inside)


@triton.jit
def swiglu(gate, up):
    return gate / (1.0 + tl.exp(-gate)) * up


@triton.jit(do_not_specialize=["rows"])
def activate_kernel(
    both, out, out_stride, rows, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, EARLY: tl.constexpr
):
    if EARLY:
        await_inputs()
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    gate = tl.load(both + row * (2 * WIDTH) + column, inside).to(tl.float32)
    up = tl.load(both + row * (2 * WIDTH) + WIDTH + column, inside).to(tl.float32)
    tl.store(out + row * out_stride + column, swiglu(gate, up), inside)


@triton.jit(do_not_specialize=["weights", "weights_stride", "rows"])
def mix_kernel(
    parts, parts_stride, weights, weights_stride, out, out_stride, rows,
    WIDTH: tl.constexpr, PARTS: tl.constexpr, ADD: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    if EARLY:
        await_inputs()
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for part in tl.static_range(PARTS):
        weight = tl.load(weights + row * weights_stride + part, row < rows)
        total += weight * tl.load(parts + row * parts_stride + part * WIDTH + column, inside).to(tl.float32)
    if ADD:
        total += tl.load(out + row * out_stride + column, inside).to(tl.float32)
    tl.store(out + row * out_stride + column, total, inside)


def blocks(rows: int, width: int, whole_rows: bool = False) -> tuple[tuple[int, int], dict[str, int]]:
    """The grid and block sizes that cover a matrix. They depend on its width alone, so a row's bits do too."""
    columns = triton.next_power_of_2(width)
    if not whole_rows:
        columns = min(columns, BLOCK)
    block_rows = max(BLOCK // columns, 1)
    grid = triton.cdiv(rows, block_rows), triton.cdiv(width, columns)
    return grid, {"WIDTH": width, "ROWS": block_rows, "COLUMNS": columns, "num_warps": 4 if columns <= BLOCK else 8}


def copy_rows(device: Device, source: Tensor, index: Tensor, target: Tensor, scatter: bool) -> None:
    rows = len(index)
    grid, sizes = blocks(rows, source.shape[1])
    arguments = source, source.stride(0), target, target.stride(0), index, rows
    device.launch(copy_kernel, grid, *arguments, SCATTER=scatter, **sizes)


def normalise(device: Device, x: Tensor, norm: Norm, out: Tensor) -> None:
    rows, width = x.shape
    grid, sizes = blocks(rows, width, whole_rows=True)
    device.launch(norm_kernel, grid, x, x.stride(0), norm.weight, float(norm.eps), out, out.stride(0), rows, **sizes)


def activate(device: Device, both: Tensor, out: Tensor) -> None:
    """out = silu(gate) * up, from contiguous rows of the gate followed by the up projection."""
    rows, width = out.shape
    grid, sizes = blocks(rows, width)
    device.launch(activate_kernel, grid, both, out, out.stride(0), rows, **sizes)


def mix(device: Device, parts: Tensor, weights: Tensor, out: Tensor, add: bool) -> None:
    rows, width = out.shape
    grid, sizes = blocks(rows, width)
    arguments = parts, parts.stride(0), weights, weights.stride(0), out, out.stride(0), rows
    device.launch(mix_kernel, grid, *arguments, PARTS=weights.shape[1], ADD=add, **sizes)
