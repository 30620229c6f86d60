# Triton gives annotations a meaning of its own, so kernels have none but constexpr.
# mypy: allow-untyped-defs
"""A `QuantizedWeight` on a GPU: rows of codes, and scales by group, which stay in memory as they were stored.

A GEMM widens them a tile at a time. Where the chip multiplies FP8, it rounds its inputs to FP8 instead, with a scale
for each FP8_BLOCK of a row, so that a row's result still depends on that row alone.
"""

from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from twostroke.kernels.gpu import fp8
from twostroke.kernels.gpu.device import Chip, Device
from twostroke.kernels.gpu.launching import await_inputs
from twostroke.kernels.interface import Matrix
from twostroke.kernels.quantized import QuantizedWeight, row_scales_of, runs

FP8_BLOCK = tl.constexpr(128)
ROUNDED_BLOCKS = 16  # by one program


def pack(weight: QuantizedWeight, bias: Tensor | None, gated: bool, device: torch.device) -> Matrix:
    """Scales and zero points are [groups, rows]. A symmetric weight with one group has only its rows' scales."""
    if weight.format in ("int5", "int6"):
        raise ValueError(f"the gpu kernels have no {weight.format} weights")
    coding, regular, order = weight.in_groups()
    codes, scales = regular.codes.to(device), row_scales_of(regular).to(device)
    data = codes[:, 0::2] | codes[:, 1::2] << 4 if coding.bits == 4 else codes
    block, step = FP8_BLOCK.value, 1
    if order is None and torch.equal(weight.groups, weight.groups[::block][runs(len(weight.groups), block)]):
        coding, step = replace(coding, group=block), block // coding.group
    group_scales, zeros = (
        None if part is None else part[:, ::step].to(device).T.contiguous() for part in (regular.scales, regular.zeros)
    )
    if group_scales is not None and coding.symmetric and len(weight.groups.unique()) == 1:
        scales, group_scales = scales * group_scales[0], None
    outputs, inputs, order = len(weight) // (1 + gated), weight.shape[1], None if order is None else order.to(device)
    parts = scales.contiguous(), coding, group_scales, zeros, order
    return Matrix(data.contiguous(), outputs, inputs, gated, bias, *parts)


def multiplies_fp8(chip: Chip, matrix: Matrix, x: Tensor) -> bool:
    """float32 activations are there to be exact."""
    by_block = matrix.coding is not None and (matrix.coding.format, matrix.coding.group) == ("e4m3", FP8_BLOCK.value)
    return by_block and fp8.has_fp8(chip) and x.dtype != torch.float32


def coded_tensors(matrix: Matrix) -> tuple[Tensor | None, ...]:
    return matrix.scales, matrix.group_scales, matrix.zeros, matrix.order


def coded_constants(chip: Chip, matrix: Matrix) -> dict[str, Any]:
    """STORED counts a row's weights, with their padding."""
    if matrix.coding is None:
        return {"FORMAT": "plain", "GROUP": 1, "STORED": matrix.inputs, "FP8": False}
    stored = matrix.data.shape[-1] * (2 if matrix.coding.bits == 4 else 1)
    return {"FORMAT": matrix.coding.format, "GROUP": matrix.coding.group, "STORED": stored, "FP8": fp8.has_fp8(chip)}


@triton.jit
def by_group(table, row, exists, start, ALL_ROWS: tl.constexpr, GROUP: tl.constexpr, STORED: tl.constexpr,
             DEPTH: tl.constexpr):  # fmt: skip
    """[rows, groups, 1] for the DEPTH inputs from `start`."""
    group = start // GROUP + tl.arange(0, (DEPTH + GROUP - 1) // GROUP)[None, :]
    values = tl.load(table + group * ALL_ROWS + row[:, None], exists[:, None] & (group * GROUP < STORED), other=0)
    return values.to(tl.float32)[:, :, None]


@triton.jit
def widened(
    weight, scales, zeros, row, exists, start, dtype: tl.constexpr,
    ALL_ROWS: tl.constexpr, FORMAT: tl.constexpr, GROUP: tl.constexpr, STORED: tl.constexpr, DEPTH: tl.constexpr,
    FP8: tl.constexpr,
):  # fmt: skip
    """[rows, DEPTH] of the weight, but for its rows' scales."""
    PACKED: tl.constexpr = 2 if FORMAT == "int4" or FORMAT == "e2m1" else 1
    byte = start // PACKED + tl.arange(0, DEPTH // PACKED)[None, :]
    inside = exists[:, None] & (byte < STORED // PACKED)
    codes = tl.load(weight + row.to(tl.int64)[:, None] * (STORED // PACKED) + byte, inside, other=0)
    if PACKED == 2:
        codes = tl.interleave(codes & 15, codes >> 4)
    if FORMAT == "e4m3":
        values = fp8.decode(codes, tl.float32, FP8)
    elif FORMAT == "e2m1":  # the same bits in a float16 give the value, but for the exponent's bias
        bits = (codes.to(tl.uint16) & 8) << 12 | (codes.to(tl.uint16) & 7) << 9
        values = (bits.to(tl.float16, bitcast=True) * 16384).to(tl.float32)
    else:  # as the last bits of 2 ** 23, which takes a quarter of a conversion's time
        middle = 0 if zeros is not None else 8 if FORMAT == "int4" else 128
        values = (codes.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + middle)
    if scales is not None:
        SPAN: tl.constexpr = min(GROUP, DEPTH)
        grouped = tl.reshape(values, (row.shape[0], DEPTH // SPAN, SPAN))
        if zeros is not None:
            grouped -= by_group(zeros, row, exists, start, ALL_ROWS, GROUP, STORED, DEPTH)
        grouped *= by_group(scales, row, exists, start, ALL_ROWS, GROUP, STORED, DEPTH)
        values = tl.reshape(grouped, (row.shape[0], DEPTH))
    return values.to(dtype)


@triton.jit
def fp8_product(weight, scales, row, exists, start, x, x_scale, ALL_ROWS: tl.constexpr, STORED: tl.constexpr):
    """[rows of the weight, rows of x] over one block. FP8 units add coarsely, so blocks are summed outside them."""
    position = start + tl.arange(0, FP8_BLOCK)[None, :]
    codes = tl.load(weight + row.to(tl.int64)[:, None] * STORED + position, exists[:, None] & (position < STORED), 0)
    scale = x_scale[None, :]
    if scales is not None:
        scale *= tl.load(scales + start // FP8_BLOCK * ALL_ROWS + row, exists, other=0.0)[:, None]
    return tl.dot(codes.to(tl.float8e4nv, bitcast=True), tl.trans(x.to(tl.float8e4nv, bitcast=True))) * scale


@triton.jit
def coded_products(
    x, x_scales, x_first, live, weight, row_scales, scales, zeros, order, part, column,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, GATED: tl.constexpr, DEPTH: tl.constexpr,
    FORMAT: tl.constexpr, GROUP: tl.constexpr, STORED: tl.constexpr, FP8: tl.constexpr,
):  # fmt: skip
    """The gates' and the ups' [rows, columns]. Weights are the left operand, which may come from registers."""
    ALL_ROWS: tl.constexpr = OUTPUTS * (1 + GATED)
    exists, up_column = column < OUTPUTS, column + OUTPUTS
    if scales is not None:
        scales += part * (ALL_ROWS * ((STORED + GROUP - 1) // GROUP))
    if zeros is not None:
        zeros += part * (ALL_ROWS * ((STORED + GROUP - 1) // GROUP))
    total = tl.full((column.shape[0], live.shape[0]), 0.0, tl.float32)
    up = total
    for start in range(0, STORED, DEPTH):
        if x_scales is not None:
            for block in tl.static_range(0, DEPTH, FP8_BLOCK):
                first = start + block
                codes = tl.load(x + x_first[:, None] + first + tl.arange(0, FP8_BLOCK), live[:, None], other=0)
                x_scale = tl.load(x_scales + (x_first + first) // FP8_BLOCK, live, other=0.0)
                total += fp8_product(weight, scales, column, exists, first, codes, x_scale, ALL_ROWS, STORED)
                if GATED:
                    up += fp8_product(weight, scales, up_column, exists, first, codes, x_scale, ALL_ROWS, STORED)
        else:
            index = start + tl.arange(0, DEPTH)
            if order is not None:
                index = tl.load(order + part * STORED + index, index < STORED, other=-1)
                index = tl.where(index < 0, INPUTS, index)
            inputs = tl.trans(tl.load(x + x_first[:, None] + index, live[:, None] & (index < INPUTS), other=0.0))
            tile = widened(
                weight, scales, zeros, column, exists, start, inputs.dtype, ALL_ROWS, FORMAT, GROUP, STORED, DEPTH, FP8
            )
            total = tl.dot(tile, inputs, total, input_precision="ieee")
            if GATED:
                tile = widened(
                    weight, scales, zeros, up_column, exists, start, inputs.dtype, ALL_ROWS, FORMAT, GROUP, STORED,
                    DEPTH, FP8,
                )  # fmt: skip
                up = tl.dot(tile, inputs, up, input_precision="ieee")
    total *= tl.load(row_scales + part * ALL_ROWS + column, exists, other=0.0)[:, None]
    if GATED:
        up *= tl.load(row_scales + part * ALL_ROWS + up_column, exists, other=0.0)[:, None]
    return tl.trans(total), tl.trans(up)


@triton.jit(do_not_specialize=["count"])
def round_inputs_kernel(
    x, x_stride, codes, scales, count,
    PARTS: tl.constexpr, INPUTS: tl.constexpr, BLOCKS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """A row has PARTS runs of INPUTS, and each is padded to whole blocks. A NaN goes on in its block's scale."""
    if EARLY:
        await_inputs()
    EACH: tl.constexpr = (INPUTS + FP8_BLOCK - 1) // FP8_BLOCK
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    place = tl.arange(0, FP8_BLOCK)[None, :]
    run, position = block // EACH, block % EACH * FP8_BLOCK + place
    source = x + run // PARTS * x_stride + run % PARTS * INPUTS + position
    values = tl.load(source, (block < count) & (position < INPUTS), other=0.0).to(tl.float32)
    scale = (tl.maximum(tl.max(tl.abs(values), 1), 1e-30) / fp8.LARGEST + tl.sum(values * 0.0, 1))[:, None]
    tl.store(codes + block * FP8_BLOCK + place, fp8.encode(values / scale), block < count)
    tl.store(scales + block, scale, block < count)


def gemm_inputs(device: Device, x: Tensor, matrix: Matrix) -> tuple[Tensor, Tensor | None, int, int]:
    """The inputs, their scales if they are FP8, and how far apart their rows and a row's parts are.

    A stack's matrices may share one part, and those are then no distance apart.
    """
    parts = x.shape[1] // matrix.inputs
    if not multiplies_fp8(device.chip, matrix, x):
        return x, None, x.stride(0), matrix.inputs * (parts > 1)
    each = triton.cdiv(matrix.inputs, FP8_BLOCK.value)
    count, width = len(x) * parts * each, each * FP8_BLOCK.value
    codes = device.scratch("fp8 inputs", count * FP8_BLOCK.value, torch.uint8)
    scales = device.scratch("fp8 input scales", count, torch.float32)
    device.launch(
        round_inputs_kernel, (triton.cdiv(count, ROUNDED_BLOCKS),), x, x.stride(0), codes, scales, count,
        PARTS=parts, INPUTS=matrix.inputs, BLOCKS=ROUNDED_BLOCKS,
    )  # fmt: skip
    return codes, scales, parts * width, width * (parts > 1)
