# Triton gives annotations a meaning of its own, so kernels have none but constexpr.
# mypy: allow-untyped-defs
"""The indexer of sparse attention: many programs score the keys that a row sees, and one keeps the best, by position.

Rows are taken some at a time, so that the room for scores doesn't grow with the batch. The lowest score that is kept
is found by counting, four bits at a time, and so no result depends on which thread comes first.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from twostroke.cluster.pages import PAGE_TOKENS
from twostroke.kernels.gpu import fp8
from twostroke.kernels.gpu.attention import columns_for, stages_for
from twostroke.kernels.gpu.device import Device
from twostroke.kernels.gpu.launching import await_inputs
from twostroke.kernels.interface import Entries, Rows

SCORED_KEYS, COUNTED_KEYS = 64, 1024
HELD_SCORES = 2**26
FEWEST_SPLITS = 8  # of a row's keys, so that one long context among many short ones is shared out too


@triton.jit(do_not_specialize=["slots", "horizons", "first_row", "first_key"])
def score_kernel(
    queries, queries_stride, weights, weights_stride, slots, horizons, first_row, cache, pages, pages_stride, first_key,
    all_scores, room,
    HEADS: tl.constexpr, SIZE: tl.constexpr, RUN: tl.constexpr, ENTRIES: tl.constexpr, TOP: tl.constexpr,
    BLOCK: tl.constexpr, LOCAL: tl.constexpr, LANES: tl.constexpr, COLUMNS: tl.constexpr, KEYS: tl.constexpr,
    FP8: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Without `weights`, it scores blocks of BLOCK keys, by one head's best plain product."""
    if EARLY:
        await_inputs()
    own = tl.program_id(0).to(tl.int64)
    row, scores = first_row + own, all_scores + own * room
    seen = (tl.load(horizons + row) + 1) // RUN - first_key
    count = (seen + BLOCK - 1) // BLOCK
    if count <= TOP:
        return
    head, column = tl.arange(0, LANES), tl.arange(0, COLUMNS)[None, :]
    filled = (head < HEADS)[:, None] & (column < SIZE)
    query = tl.load(queries + row * queries_stride + head[:, None] * SIZE + column, filled, other=0.0)
    if weights is not None:
        weight = tl.load(weights + row * weights_stride + head, head < HEADS, other=0.0)
    table = pages + tl.load(slots + row).to(tl.int64) * pages_stride
    for start in range(tl.program_id(1) * KEYS, seen, tl.num_programs(1) * KEYS):
        scored = start + tl.arange(0, KEYS)
        page = tl.load(table + (first_key + scored) // ENTRIES, scored < seen, other=0).to(tl.int64)
        entry = cache + ((page * ENTRIES + (first_key + scored) % ENTRIES) * SIZE)[:, None]
        keys = tl.load(entry + column, (scored < seen)[:, None] & (column < SIZE), other=0)
        products = tl.dot(fp8.decode(keys, query.dtype, FP8), tl.trans(query), input_precision="ieee")
        if weights is not None:
            products = tl.maximum(products, 0.0) * weight[None, :]
        score = tl.sum(products, 1)
        if BLOCK > 1:
            score = tl.max(tl.reshape(score, (KEYS // BLOCK, BLOCK)), 1)
        score = tl.where(score > -1e30, tl.where(score == 0, 0.0, score), -1e30)  # no NaN, and no -0
        block = start // BLOCK + tl.arange(0, KEYS // BLOCK)
        tl.store(scores + block, tl.where(block < count - LOCAL, score, float("inf")), block < count)


@triton.jit
def ranks_at(scores, index, count):
    """Integers in the order of the scores; the least of all past the end."""
    bits = tl.load(scores + index, index < count, other=0.0).to(tl.int32, bitcast=True)
    return tl.where(index < count, tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits), -(2**31))


@triton.jit(do_not_specialize=["horizons", "first_row", "first_key"])
def select_kernel(
    horizons, first_row, first_key, all_scores, room, out, out_stride,
    RUN: tl.constexpr, TOP: tl.constexpr, BLOCK: tl.constexpr, COUNTED: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    if EARLY:
        await_inputs()
    own = tl.program_id(0).to(tl.int64)
    scores, into = all_scores + own * room, out + (first_row + own) * out_stride
    seen = (tl.load(horizons + first_row + own) + 1) // RUN - first_key
    count, digit = (seen + BLOCK - 1) // BLOCK, tl.arange(0, 16).to(tl.int64)
    if count <= TOP:
        for start in range(0, TOP * BLOCK, COUNTED):
            index = start + tl.arange(0, COUNTED)
            tl.store(into + index, tl.where(index < seen, first_key + index, -1), index < TOP * BLOCK)
        return
    lowest, above, step = tl.full((), -(2**31), tl.int64), 0, tl.full((), 2**28, tl.int64)
    for _ in range(8):
        bounds, tallies = (lowest + digit * step).to(tl.int32), tl.full((16, COUNTED), 0, tl.int32)
        for start in range(0, count, COUNTED):
            tallies += (ranks_at(scores, start + tl.arange(0, COUNTED), count)[None, :] >= bounds[:, None]).to(tl.int32)
        reached = tl.sum(tallies, 1)
        lowest += tl.max(tl.where(reached >= TOP, digit, 0), 0) * step
        above = tl.maximum(above, tl.max(tl.where(reached < TOP, reached, 0), 0))
        step //= 16
    ties, kept = TOP - above, 0
    for start in range(0, count, COUNTED):
        place = start + tl.arange(0, COUNTED)
        ranks = ranks_at(scores, place, count)
        tied = (ranks == lowest).to(tl.int32)
        keeps = tl.where(ranks > lowest, 1, tl.where(tl.cumsum(tied, 0) <= ties, tied, 0))
        places = into + (kept + tl.cumsum(keeps, 0) - 1) * BLOCK
        for member in range(BLOCK):
            key = place * BLOCK + member
            tl.store(places + member, tl.where(key < seen, first_key + key, -1), keeps > 0)
        ties, kept = ties - tl.sum(tied, 0), kept + tl.sum(keeps, 0)


def select(
    device: Device, queries: Tensor, weights: Tensor | None, rows: Rows, keys: Entries, first_key: int, out: Tensor,
    block: int = 1, local: int = 0,
) -> None:  # fmt: skip
    (_, entries, size), pages, chip = keys.cache.shape, keys.pages, device.chip
    heads, room = queries.shape[1] // size, triton.cdiv(pages.shape[1] * PAGE_TOKENS, keys.tokens_per_entry * block)
    most_rows, scored = max(HELD_SCORES // room, 1), max(SCORED_KEYS, block)
    scores = device.scratch("index scores", min(most_rows, len(rows)) * room, torch.float32)
    sizes = {"RUN": keys.tokens_per_entry, "TOP": out.shape[1] // block, "BLOCK": block}
    for first in range(0, len(rows), most_rows):
        count = min(most_rows, len(rows) - first)
        splits = min(max(triton.cdiv(4 * chip.processors, count), FEWEST_SPLITS), triton.cdiv(room * block, scored))
        device.launch(
            score_kernel, (count, splits), queries, queries.stride(0), weights,
            0 if weights is None else weights.stride(0), rows.slots, rows.horizons, first, keys.cache, pages,
            pages.stride(0), first_key, scores, room, **sizes, HEADS=heads, SIZE=size, ENTRIES=entries, LOCAL=local,
            LANES=columns_for(heads), COLUMNS=columns_for(size), KEYS=scored, FP8=fp8.has_fp8(chip),
            num_stages=stages_for(chip, hops=1),
        )  # fmt: skip
        device.launch(
            select_kernel, (count,), rows.horizons, first, first_key, scores, room, out, out.stride(0), **sizes,
            COUNTED=COUNTED_KEYS, num_warps=8,
        )  # fmt: skip
