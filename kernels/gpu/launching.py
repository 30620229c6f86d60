# Triton gives annotations a meaning of its own, so kernels have none but constexpr.
# mypy: allow-untyped-defs
"""Programmatic dependent launch, on Hopper and later: a kernel is set up while the one before it still runs.

A decoding step is some hundreds of kernels of a few microseconds each, so the gaps between them count. Every kernel
takes `EARLY`, and when it is set calls `await_inputs` before it touches any memory but weights.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def await_inputs():
    """Wait until the kernel before has ended, then let the one after be set up."""
    gdc_wait()
    gdc_launch_dependents()


@triton.jit
def prefetch(pointers):
    """Start reading these cache lines into L2."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [pointers.to(tl.int64)], tl.int32, is_pure=False, pack=1
    )
