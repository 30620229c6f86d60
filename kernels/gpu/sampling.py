# Triton gives annotations a meaning of its own, so kernels have none but constexpr.
# mypy: allow-untyped-defs
"""Seeded sampling, one program for each row, without a sort: top-k and top-p are each a search for a threshold."""

import triton
import triton.language as tl
from torch import Tensor

from twostroke.kernels import noise
from twostroke.kernels.gpu.device import Device
from twostroke.kernels.gpu.launching import await_inputs
from twostroke.kernels.gpu.layout import FIELDS, MIN_P, NO_TOKEN, SEED_HIGH, SEED_LOW, TEMPERATURE, TOP_K, TOP_P
from twostroke.kernels.interface import Proposal, Rows

MIX_FIRST, MIX_SECOND = tl.constexpr(noise.MIX_FIRST), tl.constexpr(noise.MIX_SECOND)
GOLDEN, UNIFORM_BITS = tl.constexpr(noise.GOLDEN), tl.constexpr(noise.UNIFORM_BITS)
MOST_COLUMNS = 8192  # at a time


@triton.jit
def mix(words):
    words = (words ^ (words >> 16)) * MIX_FIRST
    words = (words ^ (words >> 13)) * MIX_SECOND
    return words ^ (words >> 16)


@triton.jit
def gumbel(token_ids, first_key, second_key):
    bits = mix(mix(token_ids.to(tl.uint32) + first_key) ^ second_key)
    uniform = ((bits >> (32 - UNIFORM_BITS)).to(tl.float32) + 0.5) * (1.0 / 2**UNIFORM_BITS)
    return -tl.log(-tl.log(uniform))


@triton.jit
def read(row, column, VOCABULARY: tl.constexpr):
    """Logits, with -inf past the end, and +inf in place of NaN, so that the peak shows it."""
    values = tl.load(row + column, column < VOCABULARY, other=float("-inf"))
    return tl.where(values == values, values, float("inf"))


@triton.jit
def first_best(best, columns, VOCABULARY: tl.constexpr):
    peak = tl.max(best, 0)
    return peak, tl.min(tl.where(best == peak, columns, VOCABULARY - 1), 0)


@triton.jit
def weigh(row, pivot, peak, temperature, VOCABULARY: tl.constexpr, COLUMNS: tl.constexpr, COUNT: tl.constexpr):
    """The number or the mass of the logits from `pivot` up, the least of them, and the greatest of the others."""
    weight = tl.full((COLUMNS,), 0.0, tl.float32)
    least = tl.full((COLUMNS,), float("inf"), tl.float32)
    below = tl.full((COLUMNS,), float("-inf"), tl.float32)
    for start in range(0, VOCABULARY, COLUMNS):
        values = read(row, start + tl.arange(0, COLUMNS), VOCABULARY)
        above = values >= pivot
        weight += tl.where(above, 1.0 if COUNT else tl.exp((values - peak) / temperature), 0.0)
        least = tl.where(above, tl.minimum(least, values), least)
        below = tl.where(above, below, tl.maximum(below, values))
    return tl.sum(weight, 0), tl.min(least, 0), tl.max(below, 0)


@triton.jit
def in_order(bits):
    """Turns a float's bits into an integer that sorts as the float does, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def threshold(row, goal, low, peak, temperature, VOCABULARY: tl.constexpr, COLUMNS: tl.constexpr, COUNT: tl.constexpr):
    """The greatest logit, from `low` up, such that those at or above it weigh `goal` or more.

    Each pass halves the floats that are left, and moves a bound onto a logit that occurs. That takes 33 at most.
    """
    high = peak
    while low < high:
        ends = in_order(low.to(tl.int32, bitcast=True)).to(tl.int64) + in_order(high.to(tl.int32, bitcast=True))
        pivot = in_order(((ends + 1) >> 1).to(tl.int32)).to(tl.float32, bitcast=True)
        pivot = tl.where(pivot > low, pivot, high)  # the two zeros differ in bits alone
        weight, least, below = weigh(row, pivot, peak, temperature, VOCABULARY, COLUMNS, COUNT)
        low = tl.where(weight >= goal, least, low)
        high = tl.where(weight >= goal, high, below)
        if COUNT:
            high = tl.where(weight == goal, low, high)
    return low


@triton.jit
def ids_of(column, token_ids, recalled, index, VOCABULARY: tl.constexpr, ROOM: tl.constexpr):
    """A draft's token ids. The first ROOM columns are the row's own."""
    ids = tl.load(token_ids + (column - ROOM), (column >= ROOM) & (column < VOCABULARY), other=0)
    if ROOM > 0:
        ids += tl.load(recalled + index * ROOM + column, column < ROOM, other=0)
    return ids


@triton.jit(do_not_specialize=["picks", "slots", "positions", "chosen", "confidence"])
def sample_kernel(
    logits, logits_stride, picks, slots, positions, fields, tokens, tokens_stride, chosen, token_ids, confidence,
    recalled, ROOM: tl.constexpr, VOCABULARY: tl.constexpr, COLUMNS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    if EARLY:
        await_inputs()
    index = tl.program_id(0)
    row = logits + index.to(tl.int64) * logits_stride
    pick = tl.load(picks + index)
    slot, position = tl.load(slots + pick).to(tl.int64), tl.load(positions + pick) + 1
    own = fields + slot * FIELDS
    temperature = tl.load(own + TEMPERATURE).to(tl.float32, bitcast=True)

    lane = tl.arange(0, COLUMNS)
    best, best_column = tl.full((COLUMNS,), float("-inf"), tl.float32), lane
    for start in range(0, VOCABULARY, COLUMNS):
        values = read(row, start + lane, VOCABULARY)
        best_column = tl.where(values > best, start + lane, best_column)
        best = tl.maximum(best, values)
    peak, choice = first_best(best, best_column, VOCABULARY)
    nothing = tl.full((), float("-inf"), tl.float32)

    if temperature > 0:
        top_k = tl.load(own + TOP_K)
        top_p = tl.load(own + TOP_P).to(tl.float32, bitcast=True)
        min_p = tl.load(own + MIN_P).to(tl.float32, bitcast=True)
        floor = nothing
        if (top_k > 0) & (top_k < VOCABULARY):
            floor = threshold(row, top_k.to(tl.float32), floor, peak, temperature, VOCABULARY, COLUMNS, True)
        if top_p < 1:
            mass = weigh(row, floor, peak, temperature, VOCABULARY, COLUMNS, False)[0]
            floor = threshold(row, top_p * mass, floor, peak, temperature, VOCABULARY, COLUMNS, False)

        at = position.to(tl.uint32)
        first_key = mix(tl.load(own + SEED_LOW).to(tl.uint32) + mix(at))
        second_key = mix(tl.load(own + SEED_HIGH).to(tl.uint32) + mix(at ^ GOLDEN))
        best, best_column = tl.full((COLUMNS,), float("-inf"), tl.float32), lane
        for start in range(0, VOCABULARY, COLUMNS):
            column = start + lane
            values = read(row, column, VOCABULARY)
            ids = column if token_ids is None else ids_of(column, token_ids, recalled, index, VOCABULARY, ROOM)
            scaled = (values - peak) / temperature
            scores = scaled + gumbel(ids, first_key, second_key)
            better = (values >= floor) & (tl.exp(scaled) >= min_p) & (scores > best)
            best, best_column = tl.where(better, scores, best), tl.where(better, column, best_column)
        score, drawn = first_best(best, best_column, VOCABULARY)
        choice = tl.where(score > nothing, drawn, choice)  # infinite logits leave no score

    if token_ids is None:
        tl.store(chosen + index, tl.where(peak < float("inf"), choice, NO_TOKEN))
    else:
        softness = tl.where(temperature > 0, temperature, 1.0)
        whole = weigh(row, nothing, peak, softness, VOCABULARY, COLUMNS, False)[0]
        probability = tl.exp((tl.load(row + choice) - peak) / softness) / whole
        token = ids_of(choice, token_ids, recalled, index, VOCABULARY, ROOM)
        tl.store(chosen + index, token)
        tl.store(tokens + slot * tokens_stride + position, token)
        tl.store(confidence + index, tl.where(probability == probability, probability, 0.0))


def sample(device: Device, logits: Tensor, rows: Rows, picks: Tensor, chosen: Tensor, draft: Proposal | None) -> None:
    state, vocabulary = rows.state, logits.shape[1]
    columns = min(triton.next_power_of_2(vocabulary), MOST_COLUMNS)
    recalled = draft.recalled if draft else None
    device.launch(
        sample_kernel, (len(picks),),
        logits, logits.stride(0), picks, rows.slots, rows.positions, state.fields, state.tokens, state.tokens.stride(0),
        chosen, *((draft.token_ids, draft.confidence) if draft else (None, None)), recalled,
        ROOM=0 if recalled is None else recalled.shape[1],
        VOCABULARY=vocabulary, COLUMNS=columns, num_warps=max(columns // 512, 1),
    )  # fmt: skip
