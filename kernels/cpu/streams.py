"""The gates of hyper-connections. They are a few numbers for each row."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from twostroke.kernels.cpu.tape import Call
from twostroke.kernels.interface import StreamGates


class GateStreamsArgs(NamedTuple):
    mixes: Any
    stride: int
    width: int
    streams: int
    scales: Any
    biases: Any
    eps: float
    rounds: int
    out: Any
    out_stride: int


def gate_streams_call(mixes: Tensor, gates: StreamGates, out: Tensor) -> Call:
    own = gates.streams, gates.scales, gates.biases, float(gates.eps), gates.rounds
    arguments = GateStreamsArgs(mixes, mixes.stride(0), mixes.shape[1], *own, out, out.stride(0))
    return Call(gate_streams, arguments, len(mixes), 4 * mixes.shape[1])


def gate_streams(arguments: Any, item: int, previous: int, scratch: Any) -> None:
    a = arguments[0]
    count, out = a.streams, a.out + item * a.out_stride
    for at in range(a.width):
        scratch[at] = a.mixes[item * a.stride + at] * a.scales[at] + a.biases[at]
    for stream in range(count):
        out[stream] = 1 / (1 + math.exp(-1.0 * scratch[stream])) + a.eps
    if a.width == count:
        return
    matrix = scratch + 2 * count
    for stream in range(count):
        row, peak, whole = matrix + stream * count, matrix[stream * count], 0.0
        for at in range(count):
            peak = max(peak, row[at])
        for at in range(count):
            row[at] = math.exp(1.0 * row[at] - peak)
            whole += row[at]
        for at in range(count):
            row[at] = row[at] / whole + a.eps
    for turn in range(2 * a.rounds - 1):
        apart, step = (count, 1) if turn % 2 else (1, count)
        for line in range(count):
            whole = a.eps
            for at in range(count):
                whole += matrix[line * apart + at * step]
            for at in range(count):
                matrix[line * apart + at * step] /= whole
    for stream in range(count):
        own = out + (count + stream * (count + 1))
        for at in range(count):
            own[at] = matrix[at * count + stream]
        own[count] = 2 / (1 + math.exp(-1.0 * scratch[count + stream]))
