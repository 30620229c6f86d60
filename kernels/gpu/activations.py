# Triton gives annotations a meaning of its own, so kernels have none but constexpr.
# mypy: allow-untyped-defs
"""The activations that no GEMM has built in."""

import triton
import triton.language as tl
from torch import Tensor

from twostroke.kernels.activation import Activation
from twostroke.kernels.gpu.device import Device
from twostroke.kernels.gpu.launching import await_inputs
from twostroke.kernels.gpu.rowwise import blocks
from twostroke.kernels.interface import Norm


@triton.jit
def softplus(x):
    """Far below 0, adding 1 would round it away."""
    return tl.where(x < -9.0, tl.exp(tl.minimum(x, 0.0)), tl.maximum(x, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(x))))


@triton.jit(do_not_specialize=["gates", "gates_stride", "items"])
def gate_kernel(
    x, x_stride, gates, gates_stride, weight, eps, items,
    HEADS: tl.constexpr, SHARED: tl.constexpr, SILU: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """An item is one head of one row."""
    if EARLY:
        await_inputs()
    item = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    row, place, inside = item // HEADS, item % HEADS * WIDTH + column, (item < items) & (column < WIDTH)
    values = tl.load(x + row * x_stride + place, inside, other=0.0).to(tl.float32)
    own = tl.load(gates + row * gates_stride + (place * 0 if SHARED else place), inside, other=0.0).to(tl.float32)
    if weight is not None:
        values *= tl.rsqrt(tl.sum(values * values, 1) / WIDTH + eps)[:, None] * tl.load(weight + column, column < WIDTH)
    if SILU:
        values *= own
    tl.debug_barrier()  # the values change in place, and several threads may load one
    tl.store(x + row * x_stride + place, values / (1.0 + tl.exp(-own)), inside)


@triton.jit(do_not_specialize=["rows"])
def glu_kernel(
    gates, gates_stride, ups, ups_stride, out, out_stride, rows, slope, cubic, limit, up_offset,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    if EARLY:
        await_inputs()
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    gate = tl.load(gates + row * gates_stride + column, inside, other=0.0).to(tl.float32)
    up = tl.load(ups + row * ups_stride + column, inside, other=0.0).to(tl.float32)
    gate, up = tl.where(gate > limit, limit, gate), tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    opening = 1.0 + tl.exp(-gate * (slope + cubic * gate * gate))
    tl.store(out + row * out_stride + column, (up + up_offset) * gate / opening, inside)


@triton.jit(do_not_specialize=["rows"])
def soft_cap_kernel(
    x, stride, rows, cap, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, EARLY: tl.constexpr
):
    if EARLY:
        await_inputs()
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    places, inside = x + row * stride + column, (row < rows) & (column < WIDTH)
    values = tl.load(places, inside, other=0.0).to(tl.float32)
    tl.store(places, cap - 2.0 * cap / (1.0 + tl.exp(2.0 * values / cap)), inside)


def gate(device: Device, x: Tensor, gates: Tensor, silu: bool, norm: Norm | None) -> None:
    size, weight, eps = (x.shape[1], None, 0.0) if norm is None else (len(norm.weight), norm.weight, float(norm.eps))
    heads = x.shape[1] // size
    grid, sizes = blocks(len(x) * heads, size, whole_rows=norm is not None)
    arguments = x, x.stride(0), gates, gates.stride(0), weight, eps, len(x) * heads
    device.launch(gate_kernel, grid, *arguments, HEADS=heads, SHARED=gates.shape[1] == 1, SILU=silu, **sizes)


def activate(device: Device, gates: Tensor, ups: Tensor, activation: Activation, out: Tensor) -> None:
    grid, sizes = blocks(len(out), out.shape[1])
    numbers = map(float, (activation.slope, activation.cubic, activation.limit, activation.up_offset))
    tensors = gates, gates.stride(0), ups, ups.stride(0), out, out.stride(0)
    device.launch(glu_kernel, grid, *tensors, len(out), *numbers, **sizes)


def soft_cap(device: Device, x: Tensor, cap: float) -> None:
    grid, sizes = blocks(len(x), x.shape[1])
    device.launch(soft_cap_kernel, grid, x, x.stride(0), len(x), float(cap), **sizes)
