"""The activations that no GEMM has built in."""

from typing import Any, NamedTuple

from torch import Tensor

from twostroke.kernels.activation import Activation
from twostroke.kernels.cpu.native import present
from twostroke.kernels.cpu.tape import NO_FLOATS, Call
from twostroke.kernels.cpu.vector import WIDTH, exp, fma, load_upto, rms_factor, spread, store_upto, where_less
from twostroke.kernels.interface import Norm


class GateArgs(NamedTuple):
    x: Any
    stride: int
    width: int
    gates: Any
    gates_stride: int
    shared: bool  # one gate for the whole row
    silu: bool
    size: int
    norm: Any
    eps: float


def gate_call(x: Tensor, gates: Tensor, silu: bool, norm: Norm | None) -> Call:
    heads = (x.shape[1], NO_FLOATS, 0.0) if norm is None else (len(norm.weight), norm.weight, float(norm.eps))
    return Call(
        gate, GateArgs(x, x.stride(0), x.shape[1], gates, gates.stride(0), gates.shape[1] == 1, silu, *heads), len(x)
    )


def gate(arguments: Any, item: int, previous: int, scratch: Any) -> None:
    a = arguments[0]
    gates = a.gates + item * a.gates_stride
    for start in range(0, a.width, a.size):
        x = a.x + (item * a.stride + start)
        factor = rms_factor(x, a.size, a.eps) if present(a.norm) else 1.0
        for at in range(0, a.size, WIDTH):
            values, own = load_upto(x, at, a.size, 0.0), spread(gates[0])
            if not a.shared:
                own = load_upto(gates + start, at, a.size, 0.0)
            if present(a.norm):
                values = values * factor * load_upto(a.norm, at, a.size, 0.0)
            store_upto(x, at, a.size, (values * own if a.silu else values) / (1.0 + exp(0.0 - own)))


class ActivateArgs(NamedTuple):
    gates: Any
    gates_stride: int
    ups: Any
    ups_stride: int
    out: Any
    out_stride: int
    width: int
    slope: float
    cubic: float
    limit: float
    up_offset: float


def activate_call(gates: Tensor, ups: Tensor, activation: Activation, out: Tensor) -> Call:
    numbers = float(activation.slope), float(activation.cubic), float(activation.limit), float(activation.up_offset)
    arguments = ActivateArgs(gates, gates.stride(0), ups, ups.stride(0), out, out.stride(0), out.shape[1], *numbers)
    return Call(activate, arguments, len(out))


def activate(arguments: Any, item: int, previous: int, scratch: Any) -> None:
    a = arguments[0]
    for at in range(0, a.width, WIDTH):
        gates = load_upto(a.gates + item * a.gates_stride, at, a.width, 0.0)
        ups = load_upto(a.ups + item * a.ups_stride, at, a.width, 0.0)
        gates, ups = where_less(a.limit, gates, a.limit, gates), where_less(a.limit, ups, a.limit, ups)
        ups = where_less(ups, -a.limit, -a.limit, ups) + a.up_offset
        opening = 1.0 + exp(0.0 - gates * fma(gates * gates, a.cubic, a.slope))
        store_upto(a.out + item * a.out_stride, at, a.width, ups * gates / opening)


class SoftCapArgs(NamedTuple):
    x: Any
    stride: int
    width: int
    cap: float


def soft_cap_call(x: Tensor, cap: float) -> Call:
    return Call(soft_cap, SoftCapArgs(x, x.stride(0), x.shape[1], float(cap)), len(x))


def soft_cap(arguments: Any, item: int, previous: int, scratch: Any) -> None:
    a = arguments[0]
    x = a.x + item * a.stride
    for at in range(0, a.width, WIDTH):
        values = load_upto(x, at, a.width, 0.0)
        capped = a.cap - 2 * a.cap / (1.0 + exp(values * (2 / a.cap)))
        store_upto(x, at, a.width, fma(values, 0.0, capped))  # exp would hide a NaN
