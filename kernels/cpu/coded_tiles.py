"""The inner loops of a GEMM with a `QuantizedWeight`, whose codes are unpacked in registers.

With int8 inputs a group's sum is an exact integer, so every processor's dot product gives the same bits.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from twostroke.kernels.cpu.compiler import ELEMENTS, FLOAT16
from twostroke.kernels.cpu.native import I8, I16, I32, I64, call, emit_prefetch
from twostroke.kernels.cpu.processor import BYTE_DOT, LANES, PANEL, TILE
from twostroke.kernels.cpu.tiles import (
    BLOCK,
    FLOATS,
    HALVES,
    STEP_WORDS,
    Sums,
    at,
    dot_int8,
    each_height,
    halves,
    reader,
)
from twostroke.kernels.cpu.vector import constant, emit_fma, emit_raw_load, emit_spread, emit_widen
from twostroke.kernels.quantized import E2M1, Coding, middle

QUAD = 4  # inputs whose codes share a 32-bit lane
VECTOR_BYTES, CACHE_LINE = 4 * LANES, 64
WORDS, SHORTS, BYTES = ir.VectorType(I32, LANES), ir.VectorType(I16, 2 * LANES), ir.VectorType(I8, 4 * LANES)
E2M1_ZERO = 12  # its values, doubled and raised by this, are unsigned integers
# What the values that the loops multiply must be scaled by. An E4M3 code is read as a float16, whose bias is 8 more.
VALUE_SCALES = {"e2m1": 0.5, "e4m3": 256.0}


@dataclass(frozen=True)
class Block:
    """The bytes of BLOCK inputs of a panel: codes, then scales and zero points, each as [group][PANEL].

    Codes are [quad][PANEL][QUAD]. Below 8 bits, two quads share the nibbles of each byte, and the bits above the fourth
    follow all the nibbles, shared likewise. E4M3 codes, which are never multiplied as integers, are [input][PANEL].
    """

    coding: Coding

    @property
    def zero(self) -> int:
        """Of codes without zero points."""
        return E2M1_ZERO if self.coding.format == "e2m1" else middle(self.coding.format)

    @property
    def scale_type(self) -> torch.dtype:
        return getattr(torch, self.coding.scale_type)  # type: ignore[no-any-return]

    @property
    def scales_at(self) -> int:
        return BLOCK * PANEL * self.coding.bits // 8

    @property
    def zeros_at(self) -> int:
        return self.scales_at + BLOCK // self.coding.group * PANEL * self.scale_type.itemsize

    @property
    def size(self) -> int:
        end = self.zeros_at + (0 if self.coding.symmetric else BLOCK // self.coding.group * PANEL)
        return -(-end // VECTOR_BYTES) * VECTOR_BYTES


def takes_int8_inputs(coding: Coding) -> bool:
    """Only VNNI multiplies unsigned codes of all 8 bits without saturating."""
    return coding.format != "e4m3" and bool(BYTE_DOT) and (coding.bits < 8 or BYTE_DOT == "vnni")


def _x86(b: Any, wide: str, narrow: str, result: ir.Type, *arguments: Any) -> Any:
    return call(b, f"llvm.x86.avx512.{wide}.512" if LANES == 16 else f"llvm.x86.avx2.{narrow}", result, *arguments)


def _plane(b: Any, first: Any, quad: Any, half: int, bits: int) -> Any:
    """A quad's bits, from bytes that hold those of 8 / bits quads."""
    shared = 8 // bits
    place = at(b, at(b, first, b.udiv(quad, I64(shared)), QUAD * PANEL), half, VECTOR_BYTES)
    shift = emit_spread(b, b.trunc(b.mul(b.urem(quad, I64(shared)), I64(bits)), I32), LANES)
    words = b.lshr(emit_raw_load(b, place, I32, LANES), shift)
    return words if bits == 8 else b.and_(words, constant(I32, 0x01010101 * (2**bits - 1), LANES))


def _e2m1_values(b: Any, codes: Any) -> Any:
    table = [int(2 * value) + E2M1_ZERO for value in E2M1]
    codes = b.bitcast(codes, BYTES)
    if BYTE_DOT in ("vnni", "maddubs"):
        return b.bitcast(_x86(b, "pshuf.b", "pshuf.b", BYTES, BYTES(table * (LANES // 4)), codes), WORDS)

    def each(value: int) -> Any:
        return constant(I8, value, 4 * LANES)

    size = low = b.and_(codes, each(7))
    for bend in (4, 6, 6):  # the steps are 1 up to 4, then 2, then 4
        size = b.add(size, b.select(b.icmp_unsigned(">", low, each(bend)), b.sub(low, each(bend)), each(0)))
    return b.bitcast(b.add(b.select(b.icmp_unsigned(">", codes, each(7)), b.neg(size), size), each(E2M1_ZERO)), WORDS)


def _values(b: Any, coding: Coding, block: Any, quad: Any, half: int) -> Any:
    """For LANES columns, a quad of unsigned bytes each."""
    codes = _plane(b, block, quad, half, 8 if coding.bits == 8 else 4)
    if coding.bits in (5, 6):
        high = _plane(b, at(b, block, BLOCK * PANEL // 2), quad, half, coding.bits - 4)
        codes = b.or_(codes, b.shl(high, constant(I32, 4, LANES)))
    return _e2m1_values(b, codes) if coding.format == "e2m1" else codes


def _quads_at_once(coding: Coding) -> int:
    """Without VNNI, x86 sums products in 16 bits first, as many as can't overflow and as the registers can hold."""
    if BYTE_DOT != "maddubs":
        return 1
    return 2 if coding.bits == 6 or LANES == 8 else 4


def _dot(b: Any, values: Sequence[Any], inputs: Sequence[Any], sums: Any) -> Any:
    if BYTE_DOT == "vnni":
        return dot_int8(b, values[0], inputs[0], sums)
    if BYTE_DOT == "sdot":
        quarter, parts = ir.VectorType(I32, 4), []
        for lanes in (quarter([0, 1, 2, 3]), quarter([4, 5, 6, 7])):
            total, *operands = (b.shuffle_vector(each, each, lanes) for each in (sums, values[0], inputs[0]))
            operands = [b.bitcast(each, ir.VectorType(I8, 16)) for each in operands]
            parts.append(call(b, "llvm.aarch64.neon.sdot.v4i32.v16i8", quarter, total, *operands))
        return b.shuffle_vector(*parts, WORDS(list(range(LANES))))
    pairs = constant(I16, 0, 2 * LANES)
    for value, x in zip(values, inputs, strict=True):
        pairs = b.add(pairs, _x86(b, "pmaddubs.w", "pmadd.ub.sw", SHORTS, b.bitcast(value, BYTES), b.bitcast(x, BYTES)))
    return b.add(sums, _x86(b, "pmaddw.d", "pmadd.wd", WORDS, pairs, constant(I16, 1, 2 * LANES)))


@dataclass(frozen=True)
class _Group:
    """Emits the work on one group of inputs."""

    b: Any
    coding: Coding
    block: Any  # its bytes
    index: Any  # within the block
    staged: Any  # the block's inputs, [TILE][BLOCK]
    ahead: Any  # what to prefetch during the block
    pace: Any  # the bytes of that

    def scales(self) -> list[Any]:
        layout = Block(self.coding)
        kind, size = ELEMENTS[layout.scale_type], layout.scale_type.itemsize
        first = at(self.b, at(self.b, self.block, layout.scales_at), self.index, PANEL * size)
        return halves(self.b, self.b.bitcast(first, ir.IntType(8 * size).as_pointer()), kind)

    def zeros(self) -> list[Any]:
        b, layout = self.b, Block(self.coding)
        if self.coding.symmetric:
            return [constant(I32, layout.zero, LANES) for _ in HALVES]
        first = at(b, at(b, self.block, layout.zeros_at), self.index, PANEL)
        return [b.zext(emit_raw_load(b, at(b, first, half, LANES), I8, LANES), WORDS) for half in HALVES]

    def first_quad(self, turn: Any, quads: int) -> Any:
        """Of a turn of a loop that takes `quads` in each. It prefetches the turn's share too."""
        b, turns = self.b, BLOCK // QUAD // quads
        count = b.add(b.mul(self.index, I64(self.coding.group // QUAD // quads)), turn)
        lines = -(-Block(self.coding).size // (turns * CACHE_LINE))
        stride = b.udiv(b.add(self.pace, I64(turns * lines - 1)), I64(turns * lines))
        for line in range(lines):
            emit_prefetch(b, b.gep(self.ahead, [b.mul(b.add(b.mul(count, I64(lines)), I64(line)), stride)]))
        return b.mul(count, I64(quads))

    def add_integers(self, sums: Sums, steps: Any) -> None:
        b, coding, together = self.b, self.coding, _quads_at_once(self.coding)
        exact, offsets = Sums(b, len(sums.rows), lambda row: constant(I32, 0, LANES)), at(b, steps, 1)
        zeros = self.zeros()
        for row, registers in enumerate(exact.rows):
            offset = emit_spread(b, reader(b, at(b, offsets, self.index), STEP_WORDS, I32)(row), LANES)
            for register, zero in zip(registers, zeros, strict=True):
                b.store(offset if coding.symmetric else b.mul(offset, zero), register)
        sharing = {4: 2, 5: 8, 6: 4, 8: 1}[coding.bits]  # quads in one byte; unrolled, their shifts are constants
        unrolled = min(max(together, sharing), coding.group // QUAD)
        with cgutils.for_range(b, I64(coding.group // QUAD // unrolled)) as turn:
            first = self.first_quad(turn.index, unrolled)
            for start in range(0, unrolled, together):
                quads = [b.add(first, I64(start + each)) for each in range(together)]
                values = [[_values(b, coding, self.block, quad, half) for quad in quads] for half in HALVES]
                for row, registers in enumerate(exact.rows):
                    inputs = [reader(b, at(b, self.staged, quad, QUAD), BLOCK, I32)(row) for quad in quads]
                    inputs = [emit_spread(b, each, LANES) for each in inputs]
                    for register, own in zip(registers, values, strict=True):
                        b.store(_dot(b, own, inputs, b.load(register)), register)
        scales = self.scales()
        for row, (registers, of_group) in enumerate(zip(sums.rows, exact.rows, strict=True)):
            step = emit_spread(b, reader(b, steps, STEP_WORDS)(row), LANES)
            for register, whole, scale in zip(registers, of_group, scales, strict=True):
                b.store(emit_fma(b, b.fmul(b.sitofp(b.load(whole), FLOATS), scale), step, b.load(register)), register)

    def add_floats(self, sums: Sums) -> None:
        b, scales, zeros = self.b, self.scales(), self.zeros()
        with cgutils.for_range(b, I64(self.coding.group // QUAD)) as turn:
            quad = self.first_quad(turn.index, 1)
            for part in range(QUAD):
                position = b.add(b.mul(quad, I64(QUAD)), I64(part))
                columns = [b.fmul(self._float(quad, part, half, zeros[half]), scales[half]) for half in HALVES]
                sums.add(reader(b, at(b, self.staged, position), BLOCK), columns)

    def _float(self, quad: Any, part: int, half: int, zero: Any) -> Any:
        b = self.b
        if self.coding.format == "e4m3":
            place = at(b, at(b, self.block, quad, QUAD * PANEL), part * PANEL + half * LANES)
            codes = b.sext(emit_raw_load(b, place, I8, LANES), ir.VectorType(I16, LANES))
            return emit_widen(b, b.and_(b.shl(codes, constant(I16, 7, LANES)), constant(I16, ~0x4000, LANES)), FLOAT16)
        words = b.lshr(_values(b, self.coding, self.block, quad, half), constant(I32, 8 * part, LANES))
        return b.sitofp(b.sub(b.and_(words, constant(I32, 255, LANES)), zero), FLOATS)


def coded_loop(coding: Coding, inputs: types.Type) -> Callable[..., None]:
    """Emits `gemm.multiply` for a panel of `Block`s. `scales` are one for each column, and a step is a block."""
    whole = inputs == types.int8

    def emit(b: Any, rows: Any, staged: Any, steps: Any, panel: Any, scales: Any, *rest: Any) -> None:
        blocks, ahead, pace, out = rest
        for height in each_height(b, rows):
            sums = Sums(b, height)
            with cgutils.for_range(b, blocks) as block, cgutils.for_range(b, I64(BLOCK // coding.group)) as index:
                own, inputs = at(b, panel, block.index, Block(coding).size), at(b, staged, block.index, TILE * BLOCK)
                group = _Group(b, coding, own, index.index, inputs, b.gep(ahead, [b.mul(block.index, pace)]), pace)
                if whole:
                    group.add_integers(sums, at(b, steps, block.index, TILE * STEP_WORDS))
                else:
                    group.add_floats(sums)
            for registers in sums.rows:
                for register, scale in zip(registers, halves(b, scales, types.float32), strict=True):
                    b.store(b.fmul(b.load(register), scale), register)
            sums.write([at(b, out, half, LANES) for half in HALVES], I64(PANEL))

    return emit
