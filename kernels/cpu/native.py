"""Pointers, atomics and the few libc calls that Numba code here needs."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload

from twostroke.kernels.cpu.compiler import INT16
from twostroke.kernels.cpu.processor import IS_X86

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()


def call(builder: Any, name: str, result: ir.Type, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def emit_prefetch(builder: Any, pointer: Any) -> None:
    call(builder, "llvm.prefetch.p0", ir.VoidType(), builder.bitcast(pointer, I8.as_pointer()), I32(0), I32(3), I32(1))


def emit_opaque(builder: Any, pointer: Any) -> Any:
    """The same pointer, though the optimiser no longer knows that."""
    return builder.asm(ir.FunctionType(pointer.type, [pointer.type]), "", "=r,0,~{memory}", [pointer], True)


def lowered(signature: Any, emit: Callable[..., Any]) -> tuple[Any, Callable[..., Any]]:
    """What an intrinsic returns, for an `emit(builder, *arguments)` that needs no more than that."""
    return signature, lambda context, builder, _, arguments: emit(builder, *arguments)


@intrinsic
def _advance(_: Any, pointer: Any, count: Any) -> Any:
    return lowered(pointer(pointer, types.int64), lambda builder, at, by: builder.gep(at, [by]))


@overload(operator.add, jit_options={"forceinline": True})
def _pointer_plus(pointer: Any, count: Any) -> Any:
    def plus(pointer: Any, count: Any) -> Any:
        return _advance(pointer, count)

    return plus if isinstance(pointer, types.CPointer) and isinstance(count, types.Integer) else None


@intrinsic
def pointer_like(_: Any, pointer: Any, model: Any) -> Any:
    """An address or a pointer, as a pointer of the same type as `model`."""

    def emit(builder: Any, at: Any, like: Any) -> Any:
        return (builder.inttoptr if isinstance(pointer, types.Integer) else builder.bitcast)(at, like.type)

    return lowered(model(pointer, model), emit)


@intrinsic
def present(_: Any, pointer: Any) -> Any:
    """False for an empty tensor, which is how an optional one is left out."""
    return lowered(types.boolean(pointer), lambda builder, at: builder.icmp_unsigned("!=", at, at.type(None)))


@intrinsic
def element_bytes(_: Any, pointer: Any) -> Any:
    return lowered(types.int64(pointer), lambda builder, at: I64(pointer.dtype.bitwidth // 8))


@intrinsic
def integer_limit(_: Any, pointer: Any) -> Any:
    """The largest value of an integer element, or 0 for a floating one."""
    limit = {types.int8: 127, INT16: 32767}.get(pointer.dtype, 0)
    return lowered(types.int64(pointer), lambda builder, at: I64(limit))


@intrinsic
def copy_bytes(_: Any, target: Any, source: Any, count: Any) -> Any:
    def emit(builder: Any, into: Any, at: Any, size: Any) -> None:
        cgutils.raw_memcpy(builder, into, at, size, 1)

    return lowered(types.void(target, source, types.int64), emit)


@intrinsic
def prefetch(_: Any, pointer: Any) -> Any:
    return lowered(types.void(pointer), emit_prefetch)


@intrinsic
def atomic_read(_: Any, pointer: Any) -> Any:
    return lowered(types.int64(pointer), lambda builder, at: builder.load_atomic(at, "seq_cst", 8))


@intrinsic
def atomic_add(_: Any, pointer: Any, amount: Any) -> Any:
    """Returns the value before."""
    return lowered(types.int64(pointer, types.int64), lambda b, at, by: b.atomic_rmw("add", at, by, "seq_cst"))


@intrinsic
def atomic_swap(_: Any, pointer: Any, value: Any) -> Any:
    return lowered(types.int64(pointer, types.int64), lambda b, at, new: b.atomic_rmw("xchg", at, new, "seq_cst"))


@intrinsic
def pause(_: Any) -> Any:
    def emit(builder: Any) -> None:
        if IS_X86:
            call(builder, "llvm.x86.sse2.pause", ir.VoidType())

    return lowered(types.void(), emit)


@intrinsic
def call_kernel(_: Any, address: Any, arguments: Any, item: Any, previous: Any, scratch: Any) -> Any:
    def emit(builder: Any, at: Any, *values: Any) -> None:
        signature = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.inttoptr(at, signature.as_pointer()), values)

    return lowered(types.void(types.int64, arguments, types.int64, types.int64, types.int64), emit)


@intrinsic
def nanoseconds(_: Any, clock: Any) -> Any:
    def emit(builder: Any, which: Any) -> Any:
        time = cgutils.alloca_once(builder, I64, size=2)
        call(builder, "clock_gettime", I32, which, time)
        return builder.add(builder.mul(builder.load(time), I64(10**9)), builder.load(builder.gep(time, [I32(1)])))

    return lowered(types.int64(types.int32), emit)


_WORDS = types.CPointer(types.int64)
sched_yield = types.ExternalFunction("sched_yield", types.int32())
usleep = types.ExternalFunction("usleep", types.int32(types.int32))
read = types.ExternalFunction("read", types.int64(types.int32, _WORDS, types.int64))
write = types.ExternalFunction("write", types.int64(types.int32, _WORDS, types.int64))
