"""Finds a row's largest logit while reading half the bytes, and changes no choice.

An int8 copy of the matrix gives every logit to within a proven bound. Only the strips of columns that could still hold
the largest are then multiplied exactly, by the code of `gemm.py`, so they get the bits that it would give them.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from twostroke.kernels.cpu.compiler import inline
from twostroke.kernels.cpu.gemm import (
    GemmArgs,
    Rounding,
    band_bytes,
    finish_row,
    gemm_args,
    lay_out_band,
    multiply_strip,
    stage_row,
)
from twostroke.kernels.cpu.packing import QUANTIZED_AT_ONCE, quantize
from twostroke.kernels.cpu.tape import Call
from twostroke.kernels.cpu.tiles import BLOCK, STRIP
from twostroke.kernels.cpu.vector import WIDTH, fma, larger, largest, load_upto, spread, total
from twostroke.kernels.interface import Matrix

MOST_WEIGHTS = 2**28  # a larger output layer is a small part of its model, and not worth a second copy
INPUT_ERROR = BLOCK**0.5 / 2 / 32767  # of a block that is rounded to int16, as a share of its length
SUM_ERROR = 2.0**-23  # that each term adds to the two float32 sums, as a share of |x| |w|
MARGIN = 1.01  # for the rounding of the bound itself

RefineArgs = NamedTuple("RefineArgs", [*GemmArgs.__annotations__.items(), ("errors", Any)])  # type: ignore[misc]


def strip_errors(weight: Tensor) -> Tensor:
    """For each strip, the most that int8 can move a logit, for an input of length 1 (by Cauchy-Schwarz)."""
    errors = []
    for rows in weight.split(QUANTIZED_AT_ONCE):
        part = pad(rows.float(), (0, -rows.shape[1] % BLOCK))
        values, scales = quantize(part)
        lost = (part - values * scales.repeat_interleave(BLOCK, dim=1)).norm(dim=1)
        errors.append(lost + (part.norm(dim=1) + lost) * (INPUT_ERROR + SUM_ERROR * part.shape[1]))
    return MARGIN * pad(torch.cat(errors), (0, -len(weight) % STRIP)).view(-1, STRIP).amax(1)


def refine_call(x: Tensor, matrix: Matrix, screen: Matrix, out: Tensor) -> Call:
    """Follows a GEMM with the int8 copy, which left its logits in `out`."""
    exact = gemm_args(x[:1], matrix, out, None, add=False, rounding=Rounding())
    return Call(refine, RefineArgs(*exact, screen.errors), len(x), band_bytes(exact))  # type: ignore[call-arg]


@inline
def length_of(x: Any, size: int) -> float:
    sums = spread(0.0)
    for at in range(0, size, WIDTH):
        values = load_upto(x, at, size, 0.0)
        sums = fma(values, values, sums)
    return float(total(sums) ** 0.5 + 1e-15)  # the squares of smaller values underflow


@inline
def strip_peak(logits: Any, strip: int, outputs: int) -> Any:
    left, right = (
        load_upto(logits, strip * STRIP, outputs, -np.inf),
        load_upto(logits, strip * STRIP + WIDTH, outputs, -np.inf),
    )
    return larger(left, right)


def refine(arguments: Any, item: int, previous: int, scratch: Any) -> None:
    a = arguments[0]
    x, logits = a.x + item * a.x_stride, a.out + item * a.out_stride
    band = lay_out_band(a, 1, scratch)
    stage_row(a, band, 0, x, 0)
    length, lows = length_of(x, a.inputs), spread(-np.inf)
    for strip in range(a.strips):
        lows = larger(strip_peak(logits, strip, a.outputs) - length * a.errors[strip], lows)
    reached = largest(lows)  # some logit is at least this
    for strip in range(a.strips):
        # Put so that a NaN has every strip multiplied exactly.
        if not largest(strip_peak(logits, strip, a.outputs)) + length * a.errors[strip] < reached:
            multiply_strip(a, band, strip)
            finish_row(a, band, 0, strip, logits)
