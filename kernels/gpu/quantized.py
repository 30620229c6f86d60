# Triton gives annotations a meaning of its own, so kernels have none but constexpr.
# mypy: allow-untyped-defs
"""A `QuantizedWeight` on a GPU: rows of codes, which a GEMM widens a tile at a time."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from twostroke.kernels.interface import Matrix
from twostroke.kernels.quantized import QuantizedWeight, row_scales_of


def pack(weight: QuantizedWeight, bias: Tensor | None, gated: bool, device: torch.device) -> Matrix:
    if weight.format in ("int5", "int6"):
        raise ValueError(f"the gpu kernels have no {weight.format} weights")
    coding, regular, order = weight.in_groups()
    codes = regular.codes.to(device)
    data = codes[:, 0::2] | codes[:, 1::2] << 4 if coding.bits == 4 else codes
    scales, group_scales = row_scales_of(regular).to(device).contiguous(), regular.scales.to(device).contiguous()
    zeros, order = (None if part is None else part.to(device).contiguous() for part in (regular.zeros, order))
    outputs, inputs = len(weight) // (1 + gated), weight.shape[1]
    return Matrix(data.contiguous(), outputs, inputs, gated, bias, scales, coding, group_scales, zeros, order)


def coded_tensors(matrix: Matrix) -> tuple[Tensor | None, ...]:
    return matrix.scales, matrix.group_scales, matrix.zeros, matrix.order


def coded_constants(matrix: Matrix) -> dict[str, Any]:
    """STORED counts a row's weights, with their padding."""
    if matrix.coding is None:
        return {"FORMAT": "plain", "GROUP": 1, "STORED": matrix.inputs}
    stored = matrix.data.shape[-1] * (2 if matrix.coding.bits == 4 else 1)
    return {"FORMAT": matrix.coding.format, "GROUP": matrix.coding.group, "STORED": stored}


@triton.jit
def as_float16(bits):
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def widened(
    weight, row_scales, scales, zeros, part, row, position, within,
    ALL_ROWS: tl.constexpr, FORMAT: tl.constexpr, GROUP: tl.constexpr, STORED: tl.constexpr,
):  # fmt: skip
    """The float32 values at these positions [depth, 1] of these rows [1, columns], in that part of a stack."""
    if FORMAT == "int4" or FORMAT == "e2m1":
        pairs = tl.load(weight + row * (STORED // 2) + position // 2, within, other=0).to(tl.int32)
        codes = pairs >> position % 2 * 4 & 15
    else:
        codes = tl.load(weight + row * STORED + position, within, other=0).to(tl.int32)
    group = (part * ALL_ROWS + row) * (STORED // GROUP) + position // GROUP
    # A small float's bits, moved to those of a float16, give its value but for the exponent's bias.
    if FORMAT == "e2m1":
        values = as_float16((codes & 8) << 12 | (codes & 7) << 9) * 16384
    elif FORMAT == "e4m3":
        values = as_float16((codes & 128) << 8 | (codes & 127) << 7) * 256
    elif zeros is not None:
        values = (codes - tl.load(zeros + group, within, other=0).to(tl.int32)).to(tl.float32)
    else:
        values = (codes - (8 if FORMAT == "int4" else 128)).to(tl.float32)
    scale = tl.load(scales + group, within, other=0.0).to(tl.float32)
    return values * scale * tl.load(row_scales + part * ALL_ROWS + row)
