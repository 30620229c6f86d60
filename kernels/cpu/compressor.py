"""Pools a run of pending rows into a compressed entry. It reads them all anew, however the steps were cut."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from twostroke.cluster.pages import PAGE_TOKENS
from twostroke.kernels.cpu.tape import Call
from twostroke.kernels.cpu.vector import WIDTH, exp, fma, larger, load_upto, spread, store_upto
from twostroke.kernels.interface import Compressor, Rows


class CompressArgs(NamedTuple):
    slots: Any
    positions: Any
    pages: Any
    table_stride: int
    pending: Any
    width: int  # of a row's values, and of its gates
    ratio: int
    overlap: bool
    bias: Any
    ends: Any
    out: Any
    out_stride: int
    size: int


def compress_call(rows: Rows, pending: Tensor, compressor: Compressor, ends: Tensor, out: Tensor) -> Call:
    values: tuple[Any, ...] = (
        *(rows.slots, rows.positions, rows.state.pages, rows.state.pages.stride(0), pending, pending.shape[2] // 2),
        *(compressor.ratio, compressor.overlap, compressor.bias, ends, out, out.stride(0), out.shape[1]),
    )
    return Call(compress, CompressArgs(*values), len(rows))


def compress(arguments: Any, item: int, previous: int, scratch: Any) -> None:
    a = arguments[0]
    if a.ends[item] < 0:
        return
    pages, end = a.pages + a.slots[item] * a.table_stride, a.positions[item] + 1
    for at in range(0, a.size, WIDTH):
        peak, weight, sums = spread(-np.inf), spread(0.0), spread(0.0)
        for position in range(max(end - a.ratio * (1 + a.overlap), 0), end):
            half = a.size * a.overlap if position >= end - a.ratio else 0
            row = a.pending + (
                (pages[position // PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS) * 2 * a.width + half
            )
            bias = load_upto(a.bias + (position % a.ratio * a.width + half), at, a.size, 0.0)
            gate = load_upto(row + a.width, at, a.size, 0.0) + bias
            higher = larger(gate, peak)
            fade, share, peak = exp(peak - higher), exp(gate - higher), higher
            weight, sums = fma(weight, fade, share), fma(sums, fade, share * load_upto(row, at, a.size, 0.0))
        store_upto(a.out + item * a.out_stride, at, a.size, sums / weight)
