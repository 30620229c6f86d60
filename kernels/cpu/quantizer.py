"""Rounds a weight to integers of 4 to 6 bits, with a searched scale for each BLOCK of a row's inputs.

Each lane tries one grid, from one that leaves the block's largest value some room to one that clips it. The grid that
loses least, after a least-squares fit of its scale, wins. Every sum has a fixed order, so all processors agree.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from twostroke.kernels.cpu.compiler import inline
from twostroke.kernels.cpu.tape import Call
from twostroke.kernels.cpu.tiles import BLOCK
from twostroke.kernels.cpu.vector import (
    WIDTH,
    fma,
    lane,
    lane_numbers,
    lanes_at_least,
    larger,
    largest,
    load,
    rounded,
    spread,
    store,
    total,
    where_less,
)
from twostroke.kernels.quantized import middle

TINY = 1e-30
KEEPS_8_BITS = 2.0**16 + 1  # Veltkamp's factor, which rounds a float32 as bfloat16 does


class QuantizeArgs(NamedTuple):
    weight: Any
    blocks: int
    middle: float
    spacing: float  # of the grids, in steps that the largest value is from zero
    codes: Any
    scales: Any


def quantize_call(weight: Tensor, format: str) -> tuple[Call, Tensor, Tensor]:
    """The call, and the int8 codes and float32 scales that it will fill, for inputs padded to whole blocks."""
    weight = (pad(weight, (0, -weight.shape[1] % BLOCK)) if weight.shape[1] % BLOCK else weight).contiguous()
    codes, scales = torch.empty(weight.shape, dtype=torch.int8), torch.empty(len(weight), weight.shape[1] // BLOCK)
    half = float(middle(format))
    arguments = QuantizeArgs(weight, scales.shape[1], half, 0.2 * (half / 8) ** 0.5, codes, scales)
    return Call(quantize, arguments, len(weight), 4 * BLOCK), codes, scales


@inline
def on_grid(a: Any, values: Any) -> Any:
    raised = larger(rounded(values), -a.middle)
    return where_less(raised, a.middle, raised, a.middle - 1)


@inline
def best_scale(a: Any, values: Any) -> Any:
    high, low, zeros = spread(TINY), spread(TINY), spread(0.0)  # or NaN, which must reach the logits
    for at in range(0, BLOCK, WIDTH):
        run = load(values, at)
        high, low, zeros = larger(run, high), larger(0.0 - run, low), zeros + run * 0.0
    # The grid has one more step below zero than above, so the largest value goes there.
    peak = -largest(high) if largest(high) > largest(low) else largest(low)
    inverses = fma(lane_numbers() - 5.0, a.spacing, a.middle) / peak
    products, squares = spread(0.0), spread(TINY)
    for at in range(BLOCK):
        steps = on_grid(a, inverses * values[at])
        products, squares = fma(steps, values[at], products), fma(steps, steps, squares)
    scales = products / squares
    kept, winner = products * scales, 0
    best = lanes_at_least(kept, largest(kept))
    while best > 1 and not best & 1:
        best, winner = best >> 1, winner + 1
    scale = spread(lane(scales, winner)) + total(zeros)
    return scale * KEEPS_8_BITS - (scale * KEEPS_8_BITS - scale)


def quantize(arguments: Any, item: int, previous: int, scratch: Any) -> None:
    a = arguments[0]
    for block in range(item * a.blocks, (item + 1) * a.blocks):
        for at in range(0, BLOCK, WIDTH):
            store(scratch, at, load(a.weight, block * BLOCK + at))
        scale = best_scale(a, scratch)
        a.scales[block] = lane(scale, 0)
        for at in range(0, BLOCK, WIDTH):  # 0 / 0 ends at the grid's bottom, under a scale of 0
            store(a.codes, block * BLOCK + at, on_grid(a, load(scratch, at) / scale) + a.middle)
