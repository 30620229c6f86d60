# Triton gives annotations a meaning of its own, so kernels have none but constexpr.
# mypy: allow-untyped-defs
"""The two ends of a step: rows are laid out from the slots, and verification advances the slots."""

import triton
import triton.language as tl
from torch import Tensor

from twostroke.cluster.pages import PAGE_TOKENS
from twostroke.kernels.gpu.device import Device
from twostroke.kernels.gpu.launching import await_inputs
from twostroke.kernels.gpu.layout import (
    FIELDS,
    LENGTH,
    RUN_DRAFTS,
    RUN_FORCED,
    RUN_KNOWN,
    RUN_ROW,
    RUN_SAMPLE,
    RUN_SLOT,
    WRITE_FROM,
)
from twostroke.kernels.interface import Rows, Slots

LAY_OUT_ROWS = 128


@triton.jit(do_not_specialize=["slots", "offsets", "positions", "row_tokens", "slot_mapping", "rows"])
def lay_out_kernel(
    fields, tokens, tokens_stride, pages, pages_stride, slots, offsets, positions, row_tokens, slot_mapping, rows,
    ROWS: tl.constexpr, RUN: tl.constexpr, SPAN: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    if EARLY:
        await_inputs()
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    inside = row < rows
    slot = tl.load(slots + row, inside, other=0).to(tl.int64)
    position = tl.load(fields + slot * FIELDS + LENGTH) + tl.load(offsets + row, inside, other=0)
    written = (position >= tl.load(fields + slot * FIELDS + WRITE_FROM)) & ((position + 1) % RUN == 0)
    page = tl.load(pages + slot * pages_stride + position // SPAN, inside, other=0)
    token = tl.load(tokens + slot * tokens_stride + position, inside)
    tl.store(positions + row, position, inside)
    tl.store(row_tokens + row, token, inside)
    tl.store(slot_mapping + row, tl.where(written, page * (SPAN // RUN) + position % SPAN // RUN, -1), inside)


@triton.jit(do_not_specialize=["runs", "chosen", "emitted"])
def accept_kernel(
    runs, runs_stride, chosen, fields, tokens, tokens_stride, features, features_stride, last, last_stride,
    emitted, emitted_stride,
    DEPTHS: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    if EARLY:
        await_inputs()
    run = runs + tl.program_id(0) * runs_stride
    report = emitted + tl.program_id(0) * emitted_stride
    known = tl.load(run + RUN_KNOWN)
    if known == 0:
        tl.store(report, 0)
        return
    slot, row = tl.load(run + RUN_SLOT).to(tl.int64), tl.load(run + RUN_ROW)
    sample, forced = tl.load(run + RUN_SAMPLE), tl.load(run + RUN_FORCED)
    drafts = tl.where(sample >= 0, tl.load(run + RUN_DRAFTS), 0)
    first_draft = tl.load(fields + slot * FIELDS + LENGTH) + known

    depth = tl.arange(0, DEPTHS)
    places = tokens + slot * tokens_stride + first_draft + depth
    proposed = tl.load(places, depth < drafts, other=0)
    own = tl.load(chosen + sample + depth, depth < tl.where(sample >= 0, drafts + 1, 0), other=0)
    agreed = tl.min(tl.where((depth < drafts) & (proposed != own), depth, drafts), 0)
    accepted = tl.where(forced >= 0, tl.minimum(forced, drafts), agreed)
    new = tl.where(sample >= 0, accepted + 1, 0)

    tl.debug_barrier()  # every warp reads the length and the drafts for itself, and must do so before they change
    tl.store(places, tl.maximum(own, 0), depth == new - 1)
    tl.store(fields + slot * FIELDS + LENGTH, first_draft + accepted)
    tl.store(report, new)
    tl.store(report + 1 + depth, tl.where(depth < accepted, proposed, own), depth < new)
    survivor = features + (row + accepted).to(tl.int64) * features_stride
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        tl.store(last + slot * last_stride + column, tl.load(survivor + column, column < WIDTH), column < WIDTH)


def lay_out(device: Device, rows: Rows, offsets: Tensor, tokens_per_entry: int) -> None:
    state, count = rows.state, len(rows)
    device.launch(
        lay_out_kernel, (triton.cdiv(count, LAY_OUT_ROWS),),
        state.fields, state.tokens, state.tokens.stride(0), state.pages, state.pages.stride(0),
        rows.slots, offsets, rows.positions, rows.tokens, rows.slot_mapping, count, ROWS=LAY_OUT_ROWS,
        RUN=tokens_per_entry, SPAN=max(PAGE_TOKENS, tokens_per_entry),
    )  # fmt: skip


def accept(
    device: Device, runs: Tensor, chosen: Tensor, state: Slots, features: Tensor, last: Tensor, emitted: Tensor
) -> None:
    width = features.shape[1]
    device.launch(
        accept_kernel, (len(runs),),
        runs, runs.stride(0), chosen, state.fields, state.tokens, state.tokens.stride(0),
        features, features.stride(0), last, last.stride(0), emitted, emitted.stride(0),
        DEPTHS=triton.next_power_of_2(emitted.shape[1]), WIDTH=width, COLUMNS=min(triton.next_power_of_2(width), 4096),
    )  # fmt: skip
