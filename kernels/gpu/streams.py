# Triton gives annotations a meaning of its own, so kernels have none but constexpr.
# mypy: allow-untyped-defs
"""The gates of hyper-connections. The number of streams is a power of two."""

import triton
import triton.language as tl
from torch import Tensor

from twostroke.kernels.gpu.device import Device
from twostroke.kernels.gpu.launching import await_inputs
from twostroke.kernels.interface import StreamGates

BLOCK_ROWS = 8


@triton.jit
def mixed(mixes, scales, biases, column, inside):
    return tl.load(mixes + column, inside, other=0.0) * tl.load(scales + column) + tl.load(biases + column)


@triton.jit(do_not_specialize=["rows", "rounds"])
def gate_streams_kernel(
    mixes, stride, scales, biases, out, out_stride, rows, eps, rounds,
    STREAMS: tl.constexpr, WRITES: tl.constexpr, ROWS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    if EARLY:
        await_inputs()
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None, None]
    source, target = tl.arange(0, STREAMS)[None, :, None], tl.arange(0, STREAMS)[None, None, :]
    own, into, inside = mixes + row * stride, out + row * out_stride, row < rows
    tl.store(into + target, 1.0 / (1.0 + tl.exp(-mixed(own, scales, biases, target, inside))) + eps, inside)
    if WRITES:
        into += STREAMS + target * (STREAMS + 1)
        tl.store(into + STREAMS, 2.0 / (1.0 + tl.exp(-mixed(own, scales, biases, STREAMS + target, inside))), inside)
        matrix = mixed(own, scales, biases, (2 + source) * STREAMS + target, inside)
        matrix = tl.exp(matrix - tl.max(matrix, 2)[:, :, None])
        matrix = matrix / tl.sum(matrix, 2)[:, :, None] + eps
        matrix /= tl.sum(matrix, 1)[:, None, :] + eps
        for _ in range(rounds - 1):
            matrix /= tl.sum(matrix, 2)[:, :, None] + eps
            matrix /= tl.sum(matrix, 1)[:, None, :] + eps
        tl.store(into + source, matrix, inside)


def gate_streams(device: Device, mixes: Tensor, gates: StreamGates, out: Tensor) -> None:
    device.launch(
        gate_streams_kernel, (triton.cdiv(len(mixes), BLOCK_ROWS),), mixes, mixes.stride(0), gates.scales, gates.biases,
        out, out.stride(0), len(mixes), float(gates.eps), gates.rounds,
        STREAMS=gates.streams, WRITES=mixes.shape[1] > gates.streams, ROWS=BLOCK_ROWS,
    )  # fmt: skip
