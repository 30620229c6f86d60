"""The inner loops of a GEMM with a `QuantizedWeight`, one block of a panel at a time.

For int8 inputs, a block's codes are unpacked once for all tiles, into the first-level cache. A group's sum is then an
exact integer, so every processor's dot product gives the same bits.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from twostroke.kernels.cpu.compiler import ELEMENTS, FLOAT16
from twostroke.kernels.cpu.native import F32, I8, I16, I32, I64, call, emit_prefetch, lowered
from twostroke.kernels.cpu.processor import BYTE_DOT, LANES, PANEL, TILE
from twostroke.kernels.cpu.tiles import (
    AHEAD_BYTES,
    BLOCK,
    FLOATS,
    HALVES,
    STEP_WORDS,
    STRIP,
    Sums,
    at,
    dot_int8,
    each_height,
    halves,
    reader,
)
from twostroke.kernels.cpu.vector import (
    VECTOR,
    WIDTH,
    constant,
    emit_fma,
    emit_raw_load,
    emit_raw_store,
    emit_spread,
    emit_widen,
)
from twostroke.kernels.quantized import E2M1, Coding, middle

binding.initialize_native_asmparser()

QUAD = 4  # inputs whose codes share a 32-bit lane
UNROLLED = 4  # quads in a turn of the inner loop, and in the shortest run
UNPACKED_WORDS = (BLOCK // QUAD + TILE) * PANEL
VECTOR_BYTES, CACHE_LINE = 4 * LANES, 64
WORDS, SHORTS, BYTES = ir.VectorType(I32, LANES), ir.VectorType(I16, 2 * LANES), ir.VectorType(I8, 4 * LANES)
IN_HALVES = BYTE_DOT == "maddubs"  # it sums each half of a quad apart, in 16 bits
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
    if coding.format == "e4m3" or not BYTE_DOT:
        return False
    return BYTE_DOT == "vnni" or (coding.bits < 8 and run_inputs(coding) >= UNROLLED * QUAD)


def run_inputs(coding: Coding) -> int:
    """The inputs of a run, whose sums start from the offset that cancels the codes' zero point.

    Without VNNI, x86 sums a run in two halves of 16 bits. They may wrap on the way, if the result is sure to fit.
    """
    largest = Block(coding).zero if coding.symmetric else 2**coding.bits - 1
    fitting = 2 * (2**15 - 1) // (127 * largest) if IN_HALVES else coding.group
    return min(coding.group, 1 << (fitting.bit_length() - 1))


@intrinsic
def offset_word(_: Any, vector: Any) -> Any:
    """The sum of whole numbers, as the dot product keeps it in a 32-bit lane."""

    def emit(b: Any, floats: Any) -> Any:
        values = b.fptosi(floats, ir.VectorType(I32, WIDTH))
        values = b.trunc(values, ir.VectorType(I16, WIDTH)) if IN_HALVES else values
        for step in (8, 4, 1) if IN_HALVES else (8, 4, 2, 1):
            partners = ir.VectorType(I32, WIDTH)([lane ^ step for lane in range(WIDTH)])
            values = b.add(values, b.shuffle_vector(values, values, partners))
        if IN_HALVES:
            return b.bitcast(b.shuffle_vector(values, values, ir.VectorType(I32, 2)([0, 2])), I32)
        return b.extract_element(values, I32(0))

    return lowered(types.int32(VECTOR), emit)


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


def _dot(b: Any, values: Any, inputs: Any, sums: Any) -> Any:
    if BYTE_DOT == "vnni":
        return dot_int8(b, values, inputs, sums)
    if BYTE_DOT == "sdot":
        quarter, parts = ir.VectorType(I32, 4), []
        for lanes in (quarter([0, 1, 2, 3]), quarter([4, 5, 6, 7])):
            total, *operands = (b.shuffle_vector(each, each, lanes) for each in (sums, values, inputs))
            operands = [b.bitcast(each, ir.VectorType(I8, 16)) for each in operands]
            parts.append(call(b, "llvm.aarch64.neon.sdot.v4i32.v16i8", quarter, total, *operands))
        return b.shuffle_vector(*parts, WORDS(list(range(LANES))))
    # Left to itself, LLVM would sum the products in a tree, or move the sums about, and run out of registers.
    signature = ir.FunctionType(ir.LiteralStructType([WORDS, WORDS]), [WORDS] * 3)
    code = "vpmaddubsw $3, $2, $1; vpaddw $1, $0, $0"
    return b.extract_value(b.asm(signature, code, "=v,=&v,v,v,0", [values, inputs, sums], True), 0)


def _times(b: Any, offset: Any, zeros: Any) -> Any:
    if not IN_HALVES:
        return b.mul(offset, zeros)
    doubled = b.or_(zeros, b.shl(zeros, constant(I32, 16, LANES)))
    return b.bitcast(b.mul(b.bitcast(offset, SHORTS), b.bitcast(doubled, SHORTS)), WORDS)


def _whole(b: Any, sums: Any) -> Any:
    ones = constant(I16, 1, 2 * LANES)
    return _x86(b, "pmaddw.d", "pmadd.wd", WORDS, b.bitcast(sums, SHORTS), ones) if IN_HALVES else sums


@dataclass(frozen=True)
class _Group:
    """Emits the work of one tile on one group of inputs."""

    b: Any
    coding: Coding
    block: Any  # its bytes
    index: Any  # within the block
    height: int
    staged: Any  # the block's inputs, [TILE][BLOCK]
    sums: Any  # [height][STRIP]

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
        """Of a turn of a loop that takes `quads` in each. It prefetches the turn's share of a later block too."""
        b, turns = self.b, BLOCK // QUAD // quads
        count = b.add(b.mul(self.index, I64(self.coding.group // QUAD // quads)), turn)
        share = -(-Block(self.coding).size // turns)
        for line in range(0, share, CACHE_LINE):
            emit_prefetch(b, at(b, at(b, self.block, count, share), AHEAD_BYTES + line))
        return b.mul(count, I64(quads))

    def sum_run(self, run: int, steps: Any, unpacked: Any) -> Sums:
        b, coding, length = self.b, self.coding, run_inputs(self.coding)
        offsets = at(b, at(b, steps, 1 + run), self.index, coding.group // length)
        sums, zeros = Sums(b, self.height, lambda row: constant(I32, 0, LANES)), self.zeros()
        for row, registers in enumerate(sums.rows):
            offset = emit_spread(b, reader(b, offsets, STEP_WORDS, I32)(row), LANES)
            for register, zero in zip(registers, zeros, strict=True):
                b.store(offset if coding.symmetric else _times(b, offset, zero), register)
        turns = length // QUAD // UNROLLED
        for turn in _turns(b, turns):
            first = self.first_quad(b.add(I64(run * turns), turn), UNROLLED)
            for quad in (b.add(first, I64(each)) for each in range(UNROLLED)):
                values = [emit_raw_load(b, _place(b, unpacked, quad, half), I32, LANES) for half in HALVES]
                sums.add(reader(b, at(b, self.staged, quad, QUAD), BLOCK, I32), values, _dot)
        return sums

    def add_integers(self, steps: Any, unpacked: Any) -> None:
        """The sums of a group's earlier runs wait in memory, after the unpacked codes, for lack of registers."""
        b, runs = self.b, self.coding.group // run_inputs(self.coding)
        for run in range(runs):
            of_run = self.sum_run(run, steps, unpacked)
            scales = self.scales() if run == runs - 1 else []
            for row, registers in enumerate(of_run.rows):
                for half, register in enumerate(registers):
                    exact, earlier = _whole(b, b.load(register)), _place(b, unpacked, BLOCK // QUAD + row, half)
                    if run:
                        exact = b.add(exact, emit_raw_load(b, earlier, I32, LANES))
                    if not scales:
                        emit_raw_store(b, earlier, exact)
                        continue
                    scaled, step = b.fmul(b.sitofp(exact, FLOATS), scales[half]), reader(b, steps, STEP_WORDS)(row)
                    place = at(b, self.sums, row * STRIP + half * LANES)
                    before = emit_raw_load(b, place, F32, LANES)
                    emit_raw_store(b, place, emit_fma(b, scaled, emit_spread(b, step, LANES), before))

    def add_floats(self) -> None:
        b, scales, zeros, sums = self.b, self.scales(), self.zeros(), Sums(self.b, self.height)
        for row, registers in enumerate(sums.rows):
            for register, before in zip(registers, halves(b, at(b, self.sums, row, STRIP), types.float32), strict=True):
                b.store(before, register)
        with cgutils.for_range(b, I64(self.coding.group // QUAD)) as turn:
            quad = self.first_quad(turn.index, 1)
            for part in range(QUAD):
                position = b.add(b.mul(quad, I64(QUAD)), I64(part))
                columns = [b.fmul(self._float(quad, part, half, zeros[half]), scales[half]) for half in HALVES]
                sums.add(reader(b, at(b, self.staged, position), BLOCK), columns)
        sums.write([at(b, self.sums, half, LANES) for half in HALVES], I64(STRIP))

    def _float(self, quad: Any, part: int, half: int, zero: Any) -> Any:
        b = self.b
        if self.coding.format == "e4m3":
            place = at(b, at(b, self.block, quad, QUAD * PANEL), part * PANEL + half * LANES)
            codes = b.sext(emit_raw_load(b, place, I8, LANES), ir.VectorType(I16, LANES))
            return emit_widen(b, b.and_(b.shl(codes, constant(I16, 7, LANES)), constant(I16, ~0x4000, LANES)), FLOAT16)
        words = b.lshr(_values(b, self.coding, self.block, quad, half), constant(I32, 8 * part, LANES))
        return b.sitofp(b.sub(b.and_(words, constant(I32, 255, LANES)), zero), FLOATS)


def _turns(b: Any, count: int) -> Iterator[Any]:
    """Two instructions for each product leave no room for a loop's own."""
    if IN_HALVES:
        yield from map(I64, range(count))
        return
    with cgutils.for_range(b, I64(count)) as turn:
        yield turn.index


def _place(b: Any, unpacked: Any, quad: Any, half: int) -> Any:
    return at(b, at(b, unpacked, quad, PANEL), half, LANES)


@intrinsic
def is_coded(_: Any, coding: Any) -> Any:
    return lowered(types.boolean(coding), lambda b, _: cgutils.true_bit if coding.value else cgutils.false_bit)


@intrinsic
def unpack_block(_: Any, coding: Any, staged: Any, block: Any, unpacked: Any) -> Any:
    """Give each code a byte, if `staged` inputs are integers."""

    def emit(b: Any, _: Any, __: Any, codes: Any, out: Any) -> None:
        if coding.value and staged.dtype == types.int8:
            for half in HALVES:
                for first in range(0, BLOCK // QUAD, 8):  # these share their bytes, which a store would have read again
                    quads = [I64(quad) for quad in range(first, first + 8)]
                    for quad, values in [(quad, _values(b, coding.value, codes, quad, half)) for quad in quads]:
                        emit_raw_store(b, _place(b, out, quad, half), values)

    return lowered(types.void(coding, staged, block, unpacked), emit)


@intrinsic
def add_block(_: Any, coding: Any, rows: Any, staged: Any, steps: Any, block: Any, unpacked: Any, sums: Any) -> Any:
    """sums[rows][PANEL] += staged inputs @ a `Block`, after `unpack_block`."""
    whole = staged.dtype == types.int8

    def emit(b: Any, _: Any, rows: Any, staged: Any, steps: Any, block: Any, unpacked: Any, sums: Any) -> None:
        for height in each_height(b, rows) if coding.value else ():
            with cgutils.for_range(b, I64(BLOCK // coding.value.group)) as index:
                group = _Group(b, coding.value, block, index.index, height, staged, sums)
                if whole:
                    group.add_integers(steps, unpacked)
                else:
                    group.add_floats()

    return lowered(types.void(coding, types.int64, staged, steps, block, unpacked, sums), emit)
