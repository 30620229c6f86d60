# Triton gives annotations a meaning of its own, so kernels have none but constexpr.
# mypy: allow-untyped-defs
"""FP8 (E4M3) values, held as bytes: not every chip knows the type, and all must store the same codes."""

import triton
import triton.language as tl

from twostroke.kernels.gpu.device import Chip

LARGEST = tl.constexpr(448.0)


def has_fp8(chip: Chip) -> bool:
    """Whether it converts and multiplies E4M3 itself. gfx942's FP8 is another format."""
    return chip.arch == "gfx950" if chip.backend == "hip" else int(chip.arch) >= 89


@triton.jit
def encode(values):
    """The codes nearest to float32 values, the even one of two. Values beyond the largest get its code."""
    bits = values.to(tl.int32, bitcast=True)
    size = tl.minimum(bits & 0x7FFFFFFF, 0x43E00000)  # the bits of LARGEST
    normal = ((size + 0x7FFFF + (size >> 20 & 1)) >> 20) - (120 << 3)
    subnormal = (size.to(tl.float32, bitcast=True) + 16384.0).to(tl.int32, bitcast=True) & 15  # the sum rounds it
    return (tl.where(size < 0x3C800000, subnormal, normal) | (bits >> 24 & 128)).to(tl.uint8)


@triton.jit
def decode(stored, dtype: tl.constexpr, NATIVE: tl.constexpr):
    """Bytes are codes. Any other type is left as it is."""
    if stored.dtype == tl.uint8:
        if NATIVE:
            stored = stored.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(dtype)
        else:  # the same bits in a float16 give the value, but for the exponent's bias
            codes = stored.to(tl.uint16)
            stored = (((codes & 128) << 8 | (codes & 127) << 7).to(tl.float16, bitcast=True) * 256).to(dtype)
    return stored


@triton.jit
def store(pointers, values, mask):
    """`tl.store`, which encodes what goes into bytes."""
    if pointers.dtype.element_ty == tl.uint8:
        tl.store(pointers, encode(values.to(tl.float32)), mask)
    else:
        tl.store(pointers, values, mask)
