"""Lays a weight out in panels of columns.

A plain one is [panel][inputs / n][PANEL][n], with n inputs sharing a lane. A `QuantizedWeight` is [panel][block], each
a `Block`.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from twostroke.kernels.cpu.coded_tiles import QUAD, VALUE_SCALES, Block
from twostroke.kernels.cpu.compiler import ELEMENTS
from twostroke.kernels.cpu.memory import WeightStore
from twostroke.kernels.cpu.processor import HAS_INT8_DOT, PANEL
from twostroke.kernels.cpu.tiles import BLOCK, GATED_RUN, STRIP, inputs_per_lane
from twostroke.kernels.interface import Matrix
from twostroke.kernels.quantized import QuantizedWeight, Weight, row_scales_of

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


def pack(store: WeightStore, weight: Weight, bias: Tensor | None, gated: bool, int8: bool) -> Matrix:
    outputs, inputs = len(weight) // (1 + gated), weight.shape[1]
    if bias is not None:
        bias = in_column_order(bias.float()[:, None], gated).flatten().clone()
    if isinstance(weight, Tensor):
        data, scales = _pack_plain(store, weight, gated, int8)
        return Matrix(data, outputs, inputs, gated, bias, scales)
    coding, weight, order = weight.in_groups()
    row_scales = row_scales_of(weight) * VALUE_SCALES.get(coding.format, 1.0)
    scales = store.keep(in_column_order(row_scales[:, None], gated).flatten())
    data = store.keep(_pack_blocks(Block(coding), weight, gated))
    return Matrix(data, outputs, inputs, gated, bias, scales, coding, order=order)


def _pack_plain(store: WeightStore, weight: Tensor, gated: bool, int8: bool) -> tuple[Tensor, Tensor | None]:
    weight, inputs = weight.contiguous(), weight.shape[1]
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
    return store.keep(words.unflatten(0, (-1, PANEL)).transpose(1, 2)).view(weight.dtype), scales


def _pack_blocks(layout: Block, weight: QuantizedWeight, gated: bool) -> Tensor:
    bits, codes, blocks = layout.coding.bits, weight.codes.contiguous(), weight.shape[1] // BLOCK
    if weight.format == "e4m3":
        parts = [codes]
    else:
        quads = codes.view(-1).view(torch.int32).view(len(codes), blocks * BLOCK // QUAD)
        parts = [quads] if bits == 8 else [_plane(quads, 0, 4)] + ([_plane(quads, 4, bits - 4)] if bits > 4 else [])
    parts += [weight.scales] if weight.zeros is None else [weight.scales, weight.zeros]
    columns = [in_column_order(part, gated) for part in parts]
    data, start = torch.zeros(len(columns[0]) // PANEL, blocks, layout.size, dtype=torch.uint8), 0
    for part in columns:
        source = part.reshape(len(data), PANEL, blocks, -1).permute(0, 2, 3, 1)
        end = start + source[0, 0].numel() * part.itemsize
        data.view(part.dtype)[..., start // part.itemsize : end // part.itemsize].view(source.shape).copy_(source)
        start = end
    return data


def _plane(quads: Tensor, lowest: int, bits: int) -> Tensor:
    """These bits of each code, with those of 8 / bits successive quads in one quad's bytes."""
    plane = (quads >> lowest if lowest else quads) & 0x01010101 * (2**bits - 1)
    parts = plane.unflatten(1, (-1, 8 // bits)).unbind(-1)
    merged = parts[0].clone()
    for place, part in enumerate(parts[1:], 1):
        merged |= part << place * bits
    return merged
