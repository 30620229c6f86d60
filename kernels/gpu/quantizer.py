"""Rounds a weight as `--quantize` asks, in plain torch, on the device."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from twostroke.kernels.quantized import QuantizedWeight, middle, runs

GROUP = 64
ROUNDED_VALUES = 2**24  # at a time
# Steps from zero to a group's largest value, on each grid that is tried: the CPU's, from leaving room to clipping.
INT4_GRIDS = [7 + 0.2 * index for index in range(16)]
TINY = 1e-30


def quantize(weight: Tensor, format: str, device: torch.device) -> QuantizedWeight:
    """A GEMM reads whole bytes or their halves, so int5 and int6 get all the 8 bits that they would take."""
    format, inputs = format if format in ("int4", "e4m3") else "int8", weight.shape[1]
    chunks = (rows.to(device).float() for rows in weight.split(max(ROUNDED_VALUES // inputs, 1)))
    parts = [_to_fp8(rows) if format == "e4m3" else _to_integers(rows, format) for rows in chunks]
    codes, scales = (torch.cat(each) for each in zip(*parts, strict=True))
    return QuantizedWeight(format, codes, scales, runs(inputs, inputs if format == "e4m3" else GROUP))


def _to_fp8(rows: Tensor) -> tuple[Tensor, Tensor]:
    scales = rows.abs().amax(1, keepdim=True).clamp(min=TINY) / torch.finfo(torch.float8_e4m3fn).max
    return (rows / scales).to(torch.float8_e4m3fn).view(torch.uint8), scales


def _to_integers(rows: Tensor, format: str) -> tuple[Tensor, Tensor]:
    half, groups = middle(format), pad(rows, (0, -rows.shape[1] % GROUP)).view(len(rows), -1, GROUP)

    def on_grid(scales: Tensor) -> Tensor:
        return (groups / scales).nan_to_num().round().clamp(-half, half - 1)

    # The grid has one more step below zero than above, so the largest value goes there. A NaN goes on in the scale.
    peak = -groups.gather(2, groups.abs().argmax(2, keepdim=True))
    best, most_kept = peak / (half - 1), torch.zeros_like(peak)
    for grid in INT4_GRIDS if format == "int4" else ():
        steps = on_grid(peak / grid)
        products = (steps * groups).sum(2, keepdim=True)
        scales = products / steps.square().sum(2, keepdim=True).clamp(min=TINY)  # by least squares
        best, most_kept = scales.where(products * scales > most_kept, best), most_kept.maximum(products * scales)
    best = best.bfloat16()
    return (on_grid(best) + half).to(torch.uint8).flatten(1)[:, : rows.shape[1]], best[:, :, 0]
