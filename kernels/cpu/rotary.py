"""Norms and rotations of single heads, for the layers whose KV write has none built in."""

from typing import Any, NamedTuple

from torch import Tensor

from twostroke.kernels.cpu.kv import normalise
from twostroke.kernels.cpu.native import present
from twostroke.kernels.cpu.tape import NO_FLOATS, Call
from twostroke.kernels.interface import Rotary


class RotateArgs(NamedTuple):
    x: Any
    stride: int
    width: int
    positions: Any
    size: int
    norm: Any
    eps: float
    bias: Any
    rope: Any
    pairs: int
    first: int
    interleaved: bool
    inverse: bool
    back: int


def rotate_call(x: Tensor, positions: Tensor, rotary: Rotary) -> Call:
    norm = (NO_FLOATS, 0.0) if rotary.norm is None else (rotary.norm.weight, float(rotary.norm.eps))
    rope = (NO_FLOATS, 0) if rotary.rope is None else (rotary.rope, rotary.rope.shape[1] // 2)
    arguments = RotateArgs(
        *(x, x.stride(0), x.shape[1], positions, rotary.size, *norm, NO_FLOATS if rotary.bias is None else rotary.bias),
        *(*rope, rotary.first, rotary.interleaved, rotary.inverse, rotary.back),
    )
    return Call(rotate, arguments, len(x))


def rotate(arguments: Any, item: int, previous: int, scratch: Any) -> None:
    a = arguments[0]
    angles = a.rope + max(a.positions[item] - a.back, 0) * 2 * a.pairs
    step, apart = (2, 1) if a.interleaved else (1, a.pairs)
    for start in range(0, a.width, a.size):
        head = a.x + (item * a.stride + start)
        if present(a.bias):
            whole = 0.0
            for at in range(a.size):
                whole += head[at]
            for at in range(a.size):
                head[at] -= whole / a.size
        normalise(head, a.size, a.norm, a.eps)
        for at in range(a.size if present(a.bias) else 0):
            head[at] += a.bias[at]
        for pair in range(a.pairs):
            at, cos, sin = a.first + pair * step, angles[pair], angles[a.pairs + pair]
            first, second, sin = head[at], head[at + apart], -sin if a.inverse else sin
            head[at], head[at + apart] = first * cos - second * sin, second * cos + first * sin
