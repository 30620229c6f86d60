"""Lays a weight out for `tiles.multiply_panel`: [panel][inputs / n][PANEL][n], with n inputs sharing a lane."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from twostroke.kernels.cpu.compiler import ELEMENTS
from twostroke.kernels.cpu.memory import WeightStore
from twostroke.kernels.cpu.processor import HAS_INT8_DOT, PANEL
from twostroke.kernels.cpu.tiles import BLOCK, inputs_per_lane
from twostroke.kernels.interface import Matrix

GATED_RUN = 16  # a gated matrix alternates this many gate columns with as many up columns
STRIP = 2 * GATED_RUN  # columns in one item of work: one panel, or two
QUANTIZED_AT_ONCE = 256  # rows, so that the float32 temporaries stay small


def in_column_order(rows: Tensor, gated: bool) -> Tensor:
    """Order and pad the rows of [outputs, n] as the panels' columns."""
    if not gated:
        return pad(rows, (0, 0, 0, -len(rows) % STRIP)) if len(rows) % STRIP else rows
    parts = [pad(part, (0, 0, 0, -len(part) % GATED_RUN)).unflatten(0, (-1, GATED_RUN)) for part in rows.chunk(2)]
    return torch.stack(parts, dim=1).flatten(0, 2)


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """int8 values, and a scale for each BLOCK of a row's inputs."""
    blocks = weight.float().unflatten(1, (-1, BLOCK))
    scales = blocks.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127
    return (blocks / scales).round_().flatten(1).to(torch.int8), scales[..., 0]


def pack(store: WeightStore, weight: Tensor, bias: Tensor | None, gated: bool, int8: bool) -> Matrix:
    outputs, inputs = weight.shape
    if weight.dtype not in (torch.bfloat16, torch.float16):
        weight = weight.float()
    weight = in_column_order(pad(weight, (0, -inputs % BLOCK)) if inputs % BLOCK else weight, gated)
    scales = None
    if int8:
        weight, scales = map(torch.cat, zip(*map(quantize, weight.split(QUANTIZED_AT_ONCE)), strict=True))
        scales = store.keep(scales.unflatten(0, (-1, PANEL)).transpose(1, 2))
        if HAS_INT8_DOT:  # it wants one side unsigned
            weight = weight.view(torch.uint8) ^ 128
    words, per_lane = weight.contiguous(), inputs_per_lane(ELEMENTS[weight.dtype])
    if per_lane > 1:
        words = words.view(torch.int32 if per_lane * weight.itemsize == 4 else torch.int16)
    data = store.keep(words.unflatten(0, (-1, PANEL)).transpose(1, 2)).view(weight.dtype)
    if bias is not None:
        bias = in_column_order(bias.float()[:, None], gated).flatten().clone()
    return Matrix(data, outputs // 2 if gated else outputs, inputs, gated, bias, scales)
