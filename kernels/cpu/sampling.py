"""Seeded sampling in a few passes over the logits, with no sort."""

import math
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from twostroke.kernels import interface as k
from twostroke.kernels.cpu.compiler import inline
from twostroke.kernels.cpu.native import F32, I32, lowered, pointer_like, present
from twostroke.kernels.cpu.tape import NO_FLOATS, NO_INTS, Call
from twostroke.kernels.cpu.vector import (
    FLOATS,
    VECTOR,
    WIDTH,
    constant,
    emit_spread,
    exp,
    lane,
    lane_numbers,
    lanes_at_least,
    larger,
    largest,
    load_upto,
    spread,
    total,
    where_less,
)
from twostroke.kernels.interface import FIELDS, Proposal, Rows
from twostroke.kernels.noise import GOLDEN, MIX_FIRST, MIX_SECOND, UNIFORM_BITS

BELOW_ANY_GUMBEL = -3.0


class SampleArgs(NamedTuple):
    logits: Any
    stride: int
    columns: int
    picks: Any
    slots: Any
    positions: Any
    fields: Any
    tokens: Any
    token_stride: int
    chosen: Any
    token_ids: Any
    confidence: Any
    recalled: Any
    recalled_stride: int
    room: int


def sample_call(logits: Tensor, rows: Rows, picks: Tensor, chosen: Tensor, draft: Proposal | None) -> Call:
    state, recalled = rows.state, None if draft is None else draft.recalled
    values: tuple[Any, ...] = (
        *(logits, logits.stride(0), logits.shape[1], picks, rows.slots, rows.positions),
        *(state.fields, state.tokens, state.tokens.stride(0), chosen),
        *((NO_INTS, NO_FLOATS) if draft is None else (draft.token_ids, draft.confidence)),
        *((NO_INTS, 0, 0) if recalled is None else (recalled, recalled.stride(0), recalled.shape[1])),
    )
    return Call(sample, SampleArgs(*values), len(logits))


@intrinsic
def uniforms(_: Any, seed_low: Any, seed_high: Any, position: Any, token_ids: Any) -> Any:
    """The uniforms of `kernels.noise`, for ids held as floats, which is exact up to 2 ** 24."""

    def emit(b: Any, low: Any, high: Any, at: Any, ids: Any) -> Any:
        def mix(words: Any) -> Any:
            for shift, factor in ((16, MIX_FIRST), (13, MIX_SECOND), (16, 1)):
                words = b.mul(b.xor(words, b.lshr(words, constant(I32, shift))), constant(I32, factor))
            return words

        low, high, at = (emit_spread(b, word) for word in (low, high, at))
        first_key, second_key = mix(b.add(low, mix(at))), mix(b.add(high, mix(b.xor(at, constant(I32, GOLDEN)))))
        bits = mix(b.xor(mix(b.add(b.fptosi(ids, ir.VectorType(I32, WIDTH)), first_key)), second_key))
        steps = b.sitofp(b.lshr(bits, constant(I32, 32 - UNIFORM_BITS)), FLOATS)
        return b.fmul(b.fadd(steps, constant(F32, 0.5)), constant(F32, 2.0**-UNIFORM_BITS))

    return lowered(VECTOR(types.int32, types.int32, types.int32, VECTOR), emit)


@inline
def peak(logits: Any, columns: int) -> tuple[float, int]:
    """The largest logit and its first column. A NaN counts as +inf."""
    peaks, places = spread(-np.inf), spread(0.0)
    for at in range(0, columns, WIDTH):
        values = load_upto(logits, at, columns, -np.inf)
        values = where_less(values, np.inf, values, np.inf)
        places, peaks = where_less(peaks, values, at, places), larger(values, peaks)
    top = largest(peaks)
    return top, int(-largest(where_less(peaks, top, -np.inf, 0.0 - (places + lane_numbers()))))


@inline
def mass_above(logits: Any, columns: int, floor: float, top: float, coldness: float) -> float:
    """The sum of exp((logit - top) / temperature) over logits above the floor."""
    sums = spread(0.0)
    for at in range(0, columns, WIDTH):
        values = load_upto(logits, at, columns, -np.inf)
        if lanes_at_least(values, floor):
            sums = sums + where_less(floor, values, exp((values - top) * coldness), 0.0)
    return float(total(sums))


@inline
def just_below(value: float) -> Any:
    return np.nextafter(np.float32(value), np.float32(-np.inf))


@inline
def top_k_floor(logits: Any, columns: int, top: float, top_k: int) -> float:
    """A floor with the k largest logits and their equals above it, by bisection."""
    low, high, reach = -np.inf, float(top), 1.0  # at least k lie above `low`, and fewer above `high`
    while True:
        middle = float(np.float32(top - reach if low == -np.inf else (low + high) / 2))
        reach *= 4
        if middle == low or (middle == high and low != -np.inf):
            return low
        counts = spread(0.0)
        for at in range(0, columns, WIDTH):
            counts = counts + where_less(middle, load_upto(logits, at, columns, -np.inf), 1.0, 0.0)
        if total(counts) == top_k:
            return middle
        if total(counts) > top_k:
            low = middle
        else:
            high = middle


@inline
def ids_from(a: Any, item: int, at: int) -> Any:
    """The token ids of a vector of columns."""
    if at < a.room:
        return load_upto(a.recalled + item * a.recalled_stride, at, a.room, 0.0)
    return load_upto(a.token_ids, at - a.room, a.columns - a.room, 0.0) if present(a.token_ids) else lane_numbers() + at


@inline
def race(a: Any, item: int, fields: Any, position: int, floor: float, top: float, coldness: float) -> int:
    """The column above the floor with the highest noisy score."""
    logits, best, winner = a.logits + item * a.stride, BELOW_ANY_GUMBEL, 0
    for at in range(0, a.columns, WIDTH):
        values = load_upto(logits, at, a.columns, -np.inf)
        if not lanes_at_least(values, floor):
            continue
        noise = uniforms(fields[k.SEED_LOW], fields[k.SEED_HIGH], position, ids_from(a, item, at))
        # Since -log(u) >= 1 - u, few lanes can beat the best so far, and only those need logarithms.
        hopeful = lanes_at_least(exp((values - top) * coldness - (best - 0.01)), 1.0 - noise)
        if hopeful:
            for index in range(WIDTH):
                if hopeful >> index & 1 and logits[at + index] > floor:
                    score = (float(logits[at + index]) - top) * coldness - math.log(
                        -math.log(float(lane(noise, index)))
                    )
                    if score > best:
                        best, winner = score, at + index
    return winner


@inline
def draw(a: Any, item: int, fields: Any, position: int, top: float, coldness: float) -> int:
    logits = a.logits + item * a.stride
    numbers = pointer_like(fields, logits)
    top_k, top_p, min_p = fields[k.TOP_K], numbers[k.TOP_P], numbers[k.MIN_P]
    floor = top_k_floor(logits, a.columns, top, top_k) if 0 < top_k < a.columns else -np.inf
    nucleus = top_p * mass_above(logits, a.columns, floor, top, coldness) if top_p < 1 else np.inf
    if min_p > 0:
        floor = max(floor, just_below(top + math.log(min_p) / coldness))
    while True:
        # A winner outside the nucleus rules out all that are no likelier, and the rest race again with the same noise.
        winner = race(a, item, fields, position, floor, top, coldness)
        floor = logits[winner]
        if top_p >= 1 or not floor < top or mass_above(logits, a.columns, floor, top, coldness) < nucleus:
            return int(winner)


def sample(arguments: Any, item: int, previous: int, scratch: Any) -> None:
    a = arguments[0]
    logits, row = a.logits + item * a.stride, a.picks[item]
    slot, position = a.slots[row], a.positions[row] + 1
    fields = a.fields + slot * FIELDS
    temperature = pointer_like(fields, logits)[k.TEMPERATURE]
    coldness = 1.0 / temperature if temperature > 0 else 1.0
    top, column = peak(logits, a.columns)
    if temperature > 0 and math.isfinite(top):
        column = draw(a, item, fields, position, top, coldness)
    a.chosen[item] = column if top < np.inf else k.NO_TOKEN
    if present(a.token_ids):
        token = a.recalled[item * a.recalled_stride + column] if column < a.room else a.token_ids[column - a.room]
        a.chosen[item] = a.tokens[slot * a.token_stride + position] = token
        mass = mass_above(logits, a.columns, top - 16 / coldness, top, coldness)
        a.confidence[item] = math.exp((logits[column] - top) * coldness) / mass if mass > 0 else 0.0
