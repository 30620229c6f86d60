"""The inner loops of every GEMM, and of attention: up to TILE rows by PANEL columns of sums, held in registers.

Each sum runs over its inputs in order, whatever the tile's height, which is what makes a row's bits its own.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from twostroke.cluster.pages import PAGE_TOKENS
from twostroke.kernels.cpu.compiler import BFLOAT16, INT16
from twostroke.kernels.cpu.native import F32, I8, I16, I32, I64, call, emit_opaque, emit_prefetch, lowered
from twostroke.kernels.cpu.processor import HAS_INT16_DOT, LANES, PANEL, TILE
from twostroke.kernels.cpu.vector import constant, emit_fma, emit_load, emit_raw_load, emit_raw_store, emit_spread

BLOCK = 64  # inputs are staged as [block][TILE][BLOCK], so that a tile's rows are at constant offsets
GATED_RUN = 16  # a gated matrix alternates this many gate columns with as many up columns
STRIP = 2 * GATED_RUN  # columns in one item of work: one panel, or two
STEP_WORDS = 5  # for a row's block of staged integers: their scale, and a sum for each of up to four runs
FLOATS = ir.VectorType(F32, LANES)
HALVES = range(2)
PAGES_AHEAD = 2
AHEAD_BYTES = 4096  # of weights


class Sums:
    def __init__(self, b: Any, height: int, initial: Callable[[int], Any] = lambda row: constant(F32, 0.0, LANES)):
        self.b = b
        self.rows = [[cgutils.alloca_once(b, start.type) for _ in HALVES] for start in map(initial, range(height))]
        for row, registers in enumerate(self.rows):
            for register in registers:
                b.store(initial(row), register)

    def add(
        self, inputs: Callable[[int], Any], columns: Sequence[Any], multiply: Callable[..., Any] = emit_fma
    ) -> None:
        """sums[row] += inputs(row) * columns"""
        for row, registers in enumerate(self.rows):
            spread = emit_spread(self.b, inputs(row), LANES)
            for column, register in zip(columns, registers, strict=True):
                self.b.store(multiply(self.b, column, spread, self.b.load(register)), register)

    def write(self, places: Sequence[Any], stride: Any) -> None:
        for row, registers in enumerate(self.rows):
            for place, register in zip(places, registers, strict=True):
                emit_raw_store(self.b, self.b.gep(place, [self.b.mul(I64(row), stride)]), self.b.load(register))


def each_height(b: Any, rows: Any) -> Iterator[int]:
    """Emit the loop's body once for each height; `rows` picks one at run time."""
    end = b.append_basic_block("tile.end")
    switch = b.switch(rows, end)
    for height in range(1, TILE + 1):
        block = b.append_basic_block(f"tile.{height}")
        switch.add_case(I64(height), block)
        b.position_at_end(block)
        yield height
        b.branch(end)
    b.position_at_end(end)


def at(b: Any, pointer: Any, index: Any, stride: int = 1) -> Any:
    return b.gep(pointer, [I64(index * stride) if isinstance(index, int) else b.mul(index, I64(stride))])


def halves(b: Any, pointer: Any, kind: types.Type) -> list[Any]:
    return [emit_load(b, at(b, pointer, half, LANES), kind, LANES) for half in HALVES]


def reader(b: Any, first: Any, stride: int, element: ir.Type = F32) -> Callable[[int], Any]:
    return lambda row: b.load(b.bitcast(at(b, first, row, stride), element.as_pointer()))


def _dot_bf16(b: Any, weights: Any, inputs: Any, sums: Any) -> Any:
    return call(b, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, weights, inputs)


def dot_int8(b: Any, weights: Any, inputs: Any, sums: Any) -> Any:
    return call(b, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", sums.type, sums, weights, inputs)


def _dot_int16(b: Any, weights: Any, inputs: Any, sums: Any) -> Any:
    """LLVM makes this one pmaddwd, of whatever width the processor has."""
    wide = ir.VectorType(I32, 2 * LANES)
    products = b.mul(b.sext(weights, wide), b.sext(b.bitcast(inputs, weights.type), wide))
    even, odd = (b.shuffle_vector(products, products, sums.type(list(range(n, 2 * LANES, 2)))) for n in HALVES)
    return b.add(sums, b.add(even, odd))


def _widened(b: Any, words: Any, kind: types.Type, part: int) -> Any:
    """One of the inputs whose weights share each 32-bit lane."""
    if kind == BFLOAT16:
        return b.bitcast(
            b.and_(words, constant(I32, -65536, LANES)) if part else b.shl(words, constant(I32, 16, LANES)), FLOATS
        )
    return b.sitofp(b.ashr(b.shl(words, constant(I32, 24 - 8 * part, LANES)), constant(I32, 24, LANES)), FLOATS)


def inputs_per_lane(kind: types.Type) -> int:
    return {BFLOAT16: 2, types.int8: 2 if HAS_INT16_DOT else 4, types.uint8: 4}.get(kind, 1)


def plain_loop(inputs: types.Type, weights: types.Type) -> Callable[..., None]:
    """Emits `gemm.multiply` for a plain weight.

    The types of the inputs and the weights choose the arithmetic. int8 weights have `scales` [block][PANEL].
    Staged integers have `steps` [block][TILE][STEP_WORDS]: their scale, and for int8 the sum that cancels the weights'
    offset of 128.
    """
    per_lane, whole = inputs_per_lane(weights), inputs in (types.int8, INT16)

    def emit_step(b: Any, sums: Sums, x: Any, w: Any, scale: list[Any]) -> None:
        if per_lane == 1:
            sums.add(reader(b, x, BLOCK), halves(b, w, weights))
            return
        if inputs == INT16:
            narrow = [emit_raw_load(b, at(b, w, half, 2 * LANES), I8, 2 * LANES) for half in HALVES]
            columns = [b.sext(column, ir.VectorType(I16, 2 * LANES)) for column in narrow]
            sums.add(reader(b, x, BLOCK, I32), columns, _dot_int16)
            return
        words = [emit_raw_load(b, at(b, w, half, LANES * per_lane), I32, LANES) for half in HALVES]
        if inputs != types.float32:
            sums.add(reader(b, x, BLOCK, I32), words, _dot_bf16 if inputs == BFLOAT16 else dot_int8)
            return
        for part in range(per_lane):
            if part and LANES == 8:  # with 16 registers, loading again is cheaper than keeping the words
                again = emit_opaque(b, w)
                words = [emit_raw_load(b, at(b, again, half, LANES * per_lane), I32, LANES) for half in HALVES]
            columns = [_widened(b, word, weights, part) for word in words]
            if scale:
                columns = [b.fmul(column, by) for column, by in zip(columns, scale, strict=True)]
            sums.add(reader(b, at(b, x, part), BLOCK), columns)

    def emit_block(b: Any, sums: Sums, block: Any, values: Sequence[Any]) -> None:
        _, staged, steps, panel, scales, _, ahead, pace, _ = values
        scale, block_sums = [], sums
        if weights.bitwidth == 8:
            emit_prefetch(b, at(b, at(b, scales, block, PANEL), 4 * PANEL))
            emit_prefetch(b, at(b, at(b, scales, block, PANEL), 4 * PANEL + LANES))
            scale = halves(b, at(b, scales, block, PANEL), types.float32)
        if whole:
            steps = at(b, steps, block, STEP_WORDS * TILE)
            offset = reader(b, at(b, steps, 1), STEP_WORDS, I32) if inputs == types.int8 else lambda row: I32(0)
            block_sums = Sums(b, len(sums.rows), lambda row: emit_spread(b, offset(row), LANES))
        with cgutils.for_range(b, I64(BLOCK // per_lane)) as step:
            count = b.add(b.mul(block, I64(BLOCK // per_lane)), step.index)
            coming = b.gep(b.bitcast(ahead, I8.as_pointer()), [b.mul(count, pace)])
            for line in range(0, PANEL * per_lane * weights.bitwidth // 8, 64):
                emit_prefetch(b, at(b, coming, line))
            x = at(b, at(b, staged, block, TILE * BLOCK), step.index, per_lane)
            emit_step(b, block_sums, x, at(b, panel, count, PANEL * per_lane), scale)
        if whole:
            for row, (registers, of_block) in enumerate(zip(sums.rows, block_sums.rows, strict=True)):
                own = emit_spread(b, reader(b, steps, STEP_WORDS)(row), LANES)
                for register, exact, by in zip(registers, of_block, scale, strict=True):
                    scaled = b.fmul(b.sitofp(b.load(exact), FLOATS), by)
                    b.store(emit_fma(b, scaled, own, b.load(register)), register)

    def emit(b: Any, *values: Any) -> None:
        rows, blocks, out = values[0], values[5], values[-1]
        for height in each_height(b, rows):
            sums = Sums(b, height)
            with cgutils.for_range(b, blocks) as block:
                emit_block(b, sums, block.index, values)
            sums.write([at(b, out, half, LANES) for half in HALVES], I64(STRIP))

    return emit


@intrinsic
def score_keys(_: Any, rows: Any, queries: Any, size: Any, keys: Any, ahead: Any, out: Any) -> Any:
    """Dot queries [size / 16][TILE][16] with two runs of LANES keys, each in a page [size][PAGE_TOKENS].

    `keys`, `ahead` (to prefetch) and `out` are pairs of pointers; scores go PAGE_TOKENS apart for each query.
    """

    def emit(b: Any, rows: Any, queries: Any, size: Any, *pairs: Any) -> None:
        first_keys, coming, places = (cgutils.unpack_tuple(b, pair) for pair in pairs)
        for height in each_height(b, rows):
            sums = Sums(b, height)
            with cgutils.for_range(b, b.lshr(size, I64(4))) as block, cgutils.for_range(b, I64(16)) as step:
                dimension = b.add(b.mul(block.index, I64(16)), step.index)
                for pointer in coming[: PANEL // PAGE_TOKENS]:
                    emit_prefetch(b, at(b, pointer, dimension, PAGE_TOKENS))
                columns = [
                    emit_load(b, at(b, run, dimension, PAGE_TOKENS), keys.dtype.dtype, LANES) for run in first_keys
                ]
                sums.add(reader(b, at(b, at(b, queries, block.index, TILE * 16), step.index), 16), columns)
            sums.write(places, I64(PAGE_TOKENS))

    return lowered(types.void(types.int64, queries, types.int64, keys, ahead, out), emit)


@intrinsic
def mix_values(_: Any, rows: Any, weights: Any, values: Any, strides: Any, pages: Any, count: Any, out: Any) -> Any:
    """out[rows][PANEL] = weights [page][TILE][PAGE_TOKENS] @ PANEL columns of the values in `count` pages.

    `strides` are those of a page, of a token in it, and of a row of `out`.
    """

    def emit(b: Any, rows: Any, weights: Any, first: Any, strides: Any, pages: Any, count: Any, out: Any) -> None:
        page_stride, token_stride, out_stride = cgutils.unpack_tuple(b, strides)

        def page_at(index: Any) -> Any:
            inside = b.select(b.icmp_signed("<", index, count), index, b.sub(count, I64(1)))
            return b.gep(first, [b.mul(b.sext(b.load(b.gep(pages, [inside])), I64), page_stride)])

        for height in each_height(b, rows):
            sums = Sums(b, height)
            with cgutils.for_range(b, count) as page:
                now, coming = page_at(page.index), page_at(b.add(page.index, I64(PAGES_AHEAD)))
                with cgutils.for_range(b, I64(PAGE_TOKENS)) as token:
                    offset = b.mul(token.index, token_stride)
                    emit_prefetch(b, b.gep(coming, [offset]))
                    x = at(b, at(b, weights, page.index, TILE * PAGE_TOKENS), token.index)
                    sums.add(reader(b, x, PAGE_TOKENS), halves(b, b.gep(now, [offset]), values.dtype))
            sums.write([at(b, out, half, LANES) for half in HALVES], out_stride)

    return lowered(types.void(types.int64, weights, values, strides, pages, types.int64, out), emit)
