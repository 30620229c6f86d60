# Triton gives annotations a meaning of its own, so kernels have none but constexpr.
# mypy: allow-untyped-defs
"""Pools a run of pending rows into a compressed entry. It reads them all anew, however the steps were cut."""

import triton
import triton.language as tl
from torch import Tensor

from twostroke.kernels.gpu.device import Device
from twostroke.kernels.gpu.launching import await_inputs
from twostroke.kernels.gpu.layout import PAGE_TOKENS
from twostroke.kernels.interface import Compressor, Rows

BLOCK_COLUMNS = 32


@triton.jit(do_not_specialize=["slots", "positions", "ends"])
def compress_kernel(
    slots, positions, pages, pages_stride, pending, bias, ends, out, out_stride,
    SIZE: tl.constexpr, RATIO: tl.constexpr, RUNS: tl.constexpr, COLUMNS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """RUNS is 2 where runs overlap."""
    if EARLY:
        await_inputs()
    row = tl.program_id(0).to(tl.int64)
    if tl.load(ends + row) < 0:
        return
    index, column = tl.arange(0, RUNS * RATIO)[:, None], tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    position = tl.load(positions + row) + 1 - RUNS * RATIO + index
    table = pages + tl.load(slots + row).to(tl.int64) * pages_stride
    page = tl.load(table + position // PAGE_TOKENS, position >= 0, other=0).to(tl.int64)
    channel, inside = index // RATIO * SIZE + column, (position >= 0) & (column < SIZE)
    values = pending + (page * PAGE_TOKENS + position % PAGE_TOKENS) * (2 * RUNS * SIZE) + channel
    gates = tl.load(values + RUNS * SIZE, inside, other=-1e30)
    gates += tl.load(bias + index % RATIO * (RUNS * SIZE) + channel, inside, other=0.0)
    shares = tl.exp(gates - tl.max(gates, 0)[None, :])
    pooled = tl.sum(shares * tl.load(values, inside, other=0.0), 0) / tl.sum(shares, 0)
    tl.store(out + row * out_stride + column, pooled[None, :], column < SIZE)


def compress(device: Device, rows: Rows, pending: Tensor, compressor: Compressor, ends: Tensor, out: Tensor) -> None:
    pages, size = rows.state.pages, out.shape[1]
    device.launch(
        compress_kernel, (len(rows), triton.cdiv(size, BLOCK_COLUMNS)), rows.slots, rows.positions, pages,
        pages.stride(0), pending, compressor.bias, ends, out, out.stride(0),
        SIZE=size, RATIO=compressor.ratio, RUNS=1 + compressor.overlap, COLUMNS=BLOCK_COLUMNS,
    )  # fmt: skip
