"""bfloat16 for Triton's interpreter, which computes on such values as if they were integers, and truncates to them."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def widened(value):
    if not isinstance(value, TensorHandle) or value.dtype.scalar != tl.bfloat16:
        return value
    return TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def rounded(value):
    bits = torch.tensor(value.data, dtype=torch.float32).bfloat16().view(torch.uint16)
    return TensorHandle(bits.numpy(), tl.bfloat16)


def in_float32(method):
    def compute(builder, first, *rest):
        result = method(builder, widened(first), *map(widened, rest))
        return rounded(result) if first.dtype.scalar == tl.bfloat16 and result.data.dtype != bool else result

    return compute


def converting(method):
    def convert(builder, value, wanted, *rest):
        if wanted.scalar == tl.bfloat16:
            return rounded(widened(value))
        if value.dtype.scalar == tl.bfloat16 and wanted.scalar == tl.float32:
            return widened(value)
        return method(builder, widened(value), wanted, *rest)

    return convert


def multiplying(method):
    return lambda builder, left, right, *rest: method(builder, widened(left), widened(right), *rest)


def teach_interpreter():
    for wrap, names in {
        in_float32: ("unary_op", "binary_op"),
        converting: ("cast_impl", "create_fp_to_fp"),
        multiplying: ("create_dot",),
    }.items():
        for name in names:
            setattr(InterpreterBuilder, name, wrap(getattr(InterpreterBuilder, name)))
    # A GPU's `/` multiplies by the reciprocal, which can tip a tie the other way.
    InterpreterBuilder.create_fdiv = lambda builder, *both: builder.binary_op(*both, lambda a, b: a * (1 / b))
