"""A Numba type for 16 float32 lanes, which LLVM lowers to AVX-512, AVX2 or NEON.

Nothing here is left to the automatic vectoriser, so the order of every sum is the one written.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model

from twostroke.kernels.cpu.compiler import BFLOAT16, FLOAT16, INT16, inline
from twostroke.kernels.cpu.native import F32, I16, I32, I64, call, lowered

WIDTH = 16
FLOATS = ir.VectorType(F32, WIDTH)


class VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("Vector")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, FLOATS)


VECTOR = VectorType()


# Emitters, for any number of lanes


def constant(element: ir.Type, value: float, lanes: int = WIDTH) -> Any:
    return ir.VectorType(element, lanes)([value] * lanes)


def emit_spread(b: Any, value: Any, lanes: int = WIDTH) -> Any:
    if isinstance(value.type, ir.VectorType):
        return value
    one = b.insert_element(ir.VectorType(value.type, lanes)(ir.Undefined), value, I32(0))
    return b.shuffle_vector(one, one, constant(I32, 0, lanes))


def emit_fma(b: Any, x: Any, y: Any, z: Any) -> Any:
    return call(b, f"llvm.fma.v{x.type.count}f32", x.type, x, y, z)


def emit_raw_load(b: Any, pointer: Any, element: ir.Type, lanes: int) -> Any:
    return b.load(b.bitcast(pointer, ir.VectorType(element, lanes).as_pointer()), align=1)


def emit_raw_store(b: Any, pointer: Any, value: Any) -> None:
    b.store(value, b.bitcast(pointer, value.type.as_pointer()), align=1)


def emit_widen(b: Any, stored: Any, kind: types.Type) -> Any:
    lanes = stored.type.count
    floats = ir.VectorType(F32, lanes)
    if kind == BFLOAT16:
        return b.bitcast(b.shl(b.zext(stored, ir.VectorType(I32, lanes)), constant(I32, 16, lanes)), floats)
    if kind == FLOAT16:
        return b.fpext(b.bitcast(stored, ir.VectorType(ir.HalfType(), lanes)), floats)
    return stored if kind == types.float32 else b.sitofp(stored, floats)


def emit_load(b: Any, pointer: Any, kind: types.Type, lanes: int = WIDTH) -> Any:
    element = F32 if kind == types.float32 else ir.IntType(kind.bitwidth)
    return emit_widen(b, emit_raw_load(b, pointer, element, lanes), kind)


def _emit_round(b: Any, value: Any) -> Any:
    return call(b, f"llvm.rint.v{WIDTH}f32", FLOATS, value)


def _emit_narrow(b: Any, value: Any, kind: types.Type) -> Any:
    """Round to nearest, ties to even."""
    if kind == BFLOAT16:
        bits = b.bitcast(value, ir.VectorType(I32, WIDTH))
        odd = b.and_(b.lshr(bits, constant(I32, 16)), constant(I32, 1))
        return b.trunc(
            b.lshr(b.add(b.add(bits, odd), constant(I32, 0x7FFF)), constant(I32, 16)), ir.VectorType(I16, WIDTH)
        )
    if kind == FLOAT16:
        return b.bitcast(b.fptrunc(value, ir.VectorType(ir.HalfType(), WIDTH)), ir.VectorType(I16, WIDTH))
    if kind in (types.int8, INT16):
        whole = b.fptosi(_emit_round(b, value), ir.VectorType(I32, WIDTH))
        return b.trunc(whole, ir.VectorType(ir.IntType(kind.bitwidth), WIDTH))
    return value


def _emit_larger(b: Any, x: Any, y: Any) -> Any:
    return b.select(b.fcmp_ordered(">", x, y), x, y)


def _emit_fold(b: Any, value: Any, combine: Callable[..., Any]) -> Any:
    for step in (8, 4, 2, 1):
        partners = ir.VectorType(I32, WIDTH)([lane ^ step for lane in range(WIDTH)])
        value = combine(b, value, b.shuffle_vector(value, value, partners))
    return b.extract_element(value, I32(0))


def _lanewise(result: types.Type, operands: tuple[Any, ...], emit: Callable[..., Any]) -> Any:
    """An intrinsic over vectors, in which a scalar stands for all lanes."""
    kinds = [VECTOR if operand == VECTOR else types.float32 for operand in operands]
    return lowered(result(*kinds), lambda b, *values: emit(b, *(emit_spread(b, value) for value in values)))


# What kernels call


def _define_operator(function: Callable[..., Any], instruction: str) -> None:
    @intrinsic
    def apply(_: Any, x: Any, y: Any) -> Any:
        return _lanewise(VECTOR, (x, y), lambda b, x, y: getattr(b, instruction)(x, y))

    def applied(x: Any, y: Any) -> Any:
        return apply(x, y)

    @overload(function, jit_options={"forceinline": True})
    def choose(x: Any, y: Any) -> Any:
        return applied if VECTOR in (x, y) else None


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@intrinsic
def spread(_: Any, value: Any) -> Any:
    return _lanewise(VECTOR, (value,), lambda b, x: x)


@intrinsic
def lane_numbers(_: Any) -> Any:
    return lowered(VECTOR(), lambda b: FLOATS([float(lane) for lane in range(WIDTH)]))


@intrinsic
def fma(_: Any, x: Any, y: Any, z: Any) -> Any:
    return _lanewise(VECTOR, (x, y, z), emit_fma)


@intrinsic
def larger(_: Any, x: Any, y: Any) -> Any:
    """The lanes' maximum; y where x is NaN."""
    return _lanewise(VECTOR, (x, y), _emit_larger)


@intrinsic
def where_less(_: Any, x: Any, y: Any, then: Any, otherwise: Any) -> Any:
    return _lanewise(VECTOR, (x, y, then, otherwise), lambda b, x, y, t, o: b.select(b.fcmp_ordered("<", x, y), t, o))


@intrinsic
def lanes_at_least(_: Any, x: Any, y: Any) -> Any:
    """A bit for each lane in which x >= y."""
    return _lanewise(types.int64, (x, y), lambda b, x, y: b.zext(b.bitcast(b.fcmp_ordered(">=", x, y), I16), I64))


@intrinsic
def lane(_: Any, vector: Any, index: Any) -> Any:
    return lowered(types.float32(VECTOR, types.int32), lambda b, x, at: b.extract_element(x, at))


@intrinsic
def total(_: Any, vector: Any) -> Any:
    return lowered(types.float32(VECTOR), lambda b, x: _emit_fold(b, x, lambda b, x, y: b.fadd(x, y)))


@intrinsic
def largest(_: Any, vector: Any) -> Any:
    return lowered(types.float32(VECTOR), lambda b, x: _emit_fold(b, x, _emit_larger))


@intrinsic
def rounded(_: Any, vector: Any) -> Any:
    return lowered(VECTOR(VECTOR), _emit_round)


@intrinsic
def exp(_: Any, vector: Any) -> Any:
    """Within two units in the last place; exactly 0 below -87, so that a masked key adds nothing."""

    def emit(b: Any, x: Any) -> Any:
        lowest, highest = constant(F32, -87.0), constant(F32, 88.0)
        clamped = _emit_larger(b, b.select(b.fcmp_ordered("<", x, highest), x, highest), lowest)
        power = _emit_round(b, b.fmul(clamped, constant(F32, 1.4426950408889634)))
        # ln 2 in two parts, the first short enough to multiply exactly
        rest = emit_fma(b, power, constant(F32, -0.693359375), clamped)
        rest = emit_fma(b, power, constant(F32, 2.1219444005469057e-4), rest)
        series = constant(F32, 1 / 5040)
        for factorial in (720, 120, 24, 6, 2, 1, 1):
            series = emit_fma(b, series, rest, constant(F32, 1 / factorial))
        exponent = b.shl(b.add(b.fptosi(power, ir.VectorType(I32, WIDTH)), constant(I32, 127)), constant(I32, 23))
        return b.select(
            b.fcmp_ordered(">=", x, lowest), b.fmul(series, b.bitcast(exponent, FLOATS)), constant(F32, 0.0)
        )

    return lowered(VECTOR(VECTOR), emit)


@intrinsic
def load(_: Any, pointer: Any, at: Any) -> Any:
    """16 elements from pointer[at] on, widened to float32."""
    return lowered(VECTOR(pointer, types.int64), lambda b, base, i: emit_load(b, b.gep(base, [i]), pointer.dtype))


@intrinsic
def store(_: Any, pointer: Any, at: Any, vector: Any) -> Any:
    def emit(b: Any, base: Any, index: Any, value: Any) -> None:
        emit_raw_store(b, b.gep(base, [index]), _emit_narrow(b, value, pointer.dtype))

    return lowered(types.void(pointer, types.int64, VECTOR), emit)


@intrinsic
def _with_lane(_: Any, vector: Any, index: Any, pointer: Any, at: Any) -> Any:
    def emit(b: Any, x: Any, into: Any, base: Any, offset: Any) -> Any:
        return b.insert_element(
            x, b.extract_element(emit_load(b, b.gep(base, [offset]), pointer.dtype, 1), I32(0)), into
        )

    return lowered(VECTOR(VECTOR, types.int32, pointer, types.int64), emit)


@inline
def load_upto(pointer: Any, at: int, end: int, fill: float) -> Any:
    """As `load`, but reads nothing from pointer[end] on, and has `fill` there."""
    if at + WIDTH <= end:
        return load(pointer, at)
    vector = spread(fill)
    for index in range(end - at):
        vector = _with_lane(vector, index, pointer, at + index)
    return vector


@inline
def store_upto(floats: Any, at: int, end: int, vector: Any) -> None:
    if at + WIDTH <= end:
        store(floats, at, vector)
    else:
        for index in range(end - at):
            floats[at + index] = lane(vector, index)


@inline
def magnitude(vector: Any) -> Any:
    return larger(vector, 0.0 - vector)


@inline
def rms_factor(x: Any, size: int, eps: float) -> float:
    squares = spread(0.0)
    for at in range(0, size, WIDTH):
        values = load_upto(x, at, size, 0.0)
        squares = fma(values, values, squares)
    return float((total(squares) / size + eps) ** -0.5)
