# Triton gives annotations a meaning of its own, so kernels have none but constexpr.
# mypy: allow-untyped-defs
"""Gated DeltaNet: the convolution, then the rule, whose program holds some columns of one head's state in registers.

A state is each value head's matrix, then the convolution's last inputs. A commit runs the very code of a step, told
apart by a value and not a constant, so that both give the same bits. Unless bits must not depend on the batch,
prompts go through `delta_chunks.py` after the convolution.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from twostroke.kernels.delta_rule import DeltaHeads, DeltaState
from twostroke.kernels.gpu.activations import softplus
from twostroke.kernels.gpu.delta_chunks import L2_EPS, RECURRENT_ROWS, is_chunked, run_chunks
from twostroke.kernels.gpu.device import Device
from twostroke.kernels.gpu.launching import await_inputs
from twostroke.kernels.gpu.layout import RUN_COLUMNS, RUN_SLOT
from twostroke.kernels.interface import Rows

CONVOLVED_ROWS, CONVOLVED_CHANNELS, STATE_COLUMNS = 8, 128, 32
PROMPT_ROWS, PROMPT_CHANNELS = 32, 32
UNSPECIALIZED = [
    "x", "x_stride", "slots", "starts", "starts_stride", "draft_rows", "slot_mapping", "depth", "out", "out_stride",
]  # fmt: skip


@triton.jit
def find_run(slots, starts, starts_stride, depth):
    """The program's slot, first row and count of rows. With a `depth`, `slots` are the runs and `starts` is emitted."""
    request = tl.program_id(0)
    first = tl.load(starts + request * starts_stride)
    if depth > 0:
        slot = tl.load(slots + request * RUN_COLUMNS + RUN_SLOT)
        count = first - 1
        first = slot * depth
    else:
        count = tl.load(starts + request + 1) - first
        slot = tl.load(slots + first, count > 0, other=0)
    return slot.to(tl.int64), first.to(tl.int64), count


@triton.jit
def inputs_at(x, x_stride, history, row, wanted, TAPS: tl.constexpr, CHANNELS: tl.constexpr):
    """Rows before the run's first are in its state."""
    own = tl.load(x + row * x_stride, wanted & (row >= 0), other=0.0).to(tl.float32)
    return tl.where(row >= 0, own, tl.load(history + (TAPS - 1 + row) * CHANNELS, wanted & (row < 0), other=0.0))


@triton.jit(do_not_specialize=UNSPECIALIZED[:-2])
def convolve_kernel(
    x, x_stride, slots, starts, starts_stride, draft_rows, slot_mapping, depth, live, snapshots, mixed, taps,
    SIZE: tl.constexpr, HISTORY_AT: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    if EARLY:
        await_inputs()
    slot, first, count = find_run(slots, starts, starts_stride, depth)
    if count <= 0:
        return
    channel = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    exists = channel < CHANNELS
    source, history = x + first * x_stride + channel, live + slot * SIZE + HISTORY_AT + channel
    known, stepped = 0, tl.where(depth > 0, 0, count)
    for start in range(0, count, ROWS):
        row = start + tl.arange(0, ROWS)[:, None]
        inside, stepping = (row < count) & exists, row < stepped
        known += tl.sum(((row < count) & (tl.load(draft_rows + first + row, stepping, other=-1) < 0)).to(tl.int32))
        page = tl.load(slot_mapping + first + row, stepping, other=0).to(tl.int64)
        total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
        for tap in tl.static_range(TAPS):
            values = inputs_at(source, x_stride, history, row + tap - (TAPS - 1), inside, TAPS, CHANNELS)
            total += values * tl.load(taps + tap * CHANNELS + channel, exists, other=0.0)
            if tap > 0:
                tl.store(
                    snapshots + page * SIZE + HISTORY_AT + (tap - 1) * CHANNELS + channel, values, inside & (page > 0)
                )
        tl.store(mixed + (first + row) * CHANNELS + channel, total / (1.0 + tl.exp(-total)), inside)
    for tap in tl.static_range(1, TAPS):
        latest = inputs_at(
            source, x_stride, history, tl.full((1, 1), tap - TAPS, tl.int32) + known, exists, TAPS, CHANNELS
        )
        tl.debug_barrier()  # other warps may still be reading what this replaces
        tl.store(history + (tap - 1) * CHANNELS, latest, exists)


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "beside_chunks"])
def delta_rule_kernel(
    x, x_stride, slots, starts, starts_stride, draft_rows, slot_mapping, depth, live, snapshots, mixed,
    rates, step_biases, out, out_stride, scale, beside_chunks,
    SIZE: tl.constexpr, CHANNELS: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
    KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, LINES: tl.constexpr, COLUMNS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    if EARLY:
        await_inputs()
    slot, first, count = find_run(slots, starts, starts_stride, depth)
    if (count <= 0) | is_chunked(draft_rows, first, count * beside_chunks):
        return
    head = tl.program_id(1)
    line, column = tl.arange(0, LINES), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    in_key, in_value = line < KEY_SIZE, column < VALUE_SIZE
    place, inside = (
        (head * KEY_SIZE + line[:, None]) * VALUE_SIZE + column[None, :],
        in_key[:, None] & in_value[None, :],
    )
    state = tl.load(live + slot * SIZE + place, inside, other=0.0)
    rate, step_bias = tl.load(rates + head), tl.load(step_biases + head)
    stepped = tl.where(depth > 0, 0, count)  # rows that have outputs and snapshots, and may be drafts
    for index in range(count):
        row = first + index
        own = mixed + row * CHANNELS + head // (VALUES // KEYS) * KEY_SIZE + line
        query, key = tl.load(own, in_key, other=0.0), tl.load(own + KEYS * KEY_SIZE, in_key, other=0.0)
        query *= tl.rsqrt(tl.sum(query * query, 0) + L2_EPS) * scale
        key *= tl.rsqrt(tl.sum(key * key, 0) + L2_EPS)
        value = tl.load(mixed + row * CHANNELS + 2 * KEYS * KEY_SIZE + head * VALUE_SIZE + column, in_value, other=0.0)
        gates = x + row * x_stride + CHANNELS + head
        beta = 1.0 / (1.0 + tl.exp(-tl.load(gates).to(tl.float32)))
        step = tl.load(gates + VALUES).to(tl.float32) + step_bias
        state *= tl.exp(-rate * softplus(step))
        state += key[:, None] * ((value - tl.sum(state * key[:, None], 0)) * beta)[None, :]
        stepping = stepped > index
        result = tl.sum(state * query[:, None], 0)
        tl.store(
            out + row * out_stride + head * VALUE_SIZE + column, result, column < tl.where(stepping, VALUE_SIZE, 0)
        )
        page = tl.load(slot_mapping + row, stepping, other=0).to(tl.int64)
        if page > 0:
            tl.store(snapshots + page * SIZE + place, state, inside)
        is_draft = tl.load(draft_rows + row, stepping, other=-1) >= 0
        drafts_follow = tl.load(draft_rows + row + 1, stepped > index + 1, other=-1) >= 0
        if tl.where(is_draft, 0, tl.where(drafts_follow, 1, tl.where(count == index + 1, 1, 0))) > 0:
            tl.store(live + slot * SIZE + place, state, inside)


def _matrix_values(heads: DeltaHeads) -> int:
    return heads.values * heads.key_size * heads.value_size


def state_size(heads: DeltaHeads) -> int:
    return triton.cdiv(_matrix_values(heads) + heads.history, 4) * 4


def _run(
    device: Device, x: Tensor, requests: int, runs: tuple[object, ...], heads: DeltaHeads, state: DeltaState,
    out: Tensor, chunked: bool = False,
) -> Tensor:  # fmt: skip
    """Gives the convolved rows."""
    block_rows, channels = (PROMPT_ROWS, PROMPT_CHANNELS) if chunked else (CONVOLVED_ROWS, CONVOLVED_CHANNELS)
    mixed = device.scratch("convolved", len(x) * heads.channels, torch.float32)
    shared = x, x.stride(0), *runs, state.live, state.snapshots, mixed
    sizes = {"SIZE": state_size(heads), "CHANNELS": heads.channels}
    device.launch(
        convolve_kernel, (requests, triton.cdiv(heads.channels, channels)), *shared, heads.taps, **sizes,
        HISTORY_AT=_matrix_values(heads), TAPS=len(heads.taps), ROWS=block_rows, COLUMNS=channels,
    )  # fmt: skip
    device.launch(
        delta_rule_kernel, (requests, heads.values, triton.cdiv(heads.value_size, STATE_COLUMNS)), *shared,
        heads.rates, heads.step_biases, out, out.stride(0), heads.key_size**-0.5, int(chunked), **sizes,
        KEYS=heads.keys, VALUES=heads.values, KEY_SIZE=heads.key_size, VALUE_SIZE=heads.value_size,
        LINES=triton.next_power_of_2(heads.key_size), COLUMNS=STATE_COLUMNS,
    )  # fmt: skip
    return mixed


def step(
    device: Device, x: Tensor, rows: Rows, heads: DeltaHeads, state: DeltaState, out: Tensor, reproducible: bool
) -> None:
    runs = rows.slots, rows.starts, 1, rows.draft_rows, rows.slot_mapping, 0
    chunked = rows.longest > RECURRENT_ROWS.value and not reproducible
    mixed = _run(device, x, len(rows.starts) - 1, runs, heads, state, out, chunked)
    if chunked:
        run_chunks(device, x, mixed, rows, heads, state, out)


def commit(device: Device, runs: Tensor, emitted: Tensor, heads: DeltaHeads, state: DeltaState) -> None:
    unread = runs, runs
    _run(
        device,
        state.drafts,
        len(runs),
        (runs, emitted, emitted.stride(0), *unread, state.depth),
        heads,
        state,
        state.drafts,
    )
