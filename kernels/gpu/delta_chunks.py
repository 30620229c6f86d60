# Triton gives annotations a meaning of its own, so kernels have none but constexpr.
# mypy: allow-untyped-defs
"""The delta rule for prompts, a chunk of rows at a time, on the matrix units. Its bits depend on where chunks start.

The form is that of Yang, Kautz and Hatamizadeh, "Gated Delta Networks" (2024). Within a chunk that starts from the
state S, let g be the running sum of the decays' logarithms, D[i, j] = exp(g[i] - g[j]) for j <= i, and A the part of
beta * D * (K @ K.T) below the diagonal. Then the rows' changes, their outputs, and the state after row r are

    U = inverse(I + A) @ (beta * (V - exp(g) * K @ S))
    O = exp(g) * Q @ S + (D * (Q @ K.T)) @ U
    exp(g[r]) * S + K.T @ (D[r] * U)

One kernel makes what doesn't depend on S, for all chunks at once. Another walks each request's chunks. The inverse
is kept finer than the activations: where a token repeats, its rounding errors add up over the chunk.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from twostroke.kernels import delta_rule
from twostroke.kernels.delta_rule import DeltaHeads, DeltaState
from twostroke.kernels.gpu.activations import softplus
from twostroke.kernels.gpu.attention import columns_for
from twostroke.kernels.gpu.device import Device
from twostroke.kernels.gpu.launching import await_inputs
from twostroke.kernels.interface import Rows

L2_EPS = tl.constexpr(delta_rule.L2_EPS)
RECURRENT_ROWS = tl.constexpr(32)  # a request with up to this many goes row by row
CHUNK_BITS = tl.constexpr(6)
CHUNK = tl.constexpr(2**CHUNK_BITS.value)
STATE_COLUMNS = 32
SEARCHED = tl.constexpr(512)  # requests at a time


@triton.jit
def is_chunked(draft_rows, first, count):
    """A request's drafts are its last rows, and need the recurrent form."""
    return tl.load(draft_rows + first + count - 1, count > RECURRENT_ROWS, other=0) < 0


@triton.jit
def unit_rows(pointers, mask):
    values = tl.load(pointers, mask, other=0.0)
    return values * tl.rsqrt(tl.sum(values * values, 1) + L2_EPS)[:, None]


@triton.jit(do_not_specialize=["x", "x_stride", "starts", "requests", "draft_rows"])
def prepare_chunks_kernel(
    x, x_stride, starts, requests, draft_rows, mixed, rates, step_biases, scale, units, solvers, squares, logarithms,
    CHANNELS: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr, KEY_SIZE: tl.constexpr, LINES: tl.constexpr,
    PRECISION: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """For each row: Q and K in `units`, inverse(I + A) * beta in `solvers`, D * (Q @ K.T) in `squares`, and g."""
    if EARLY:
        await_inputs()
    # Request i owns the chunks from its first row // CHUNK + i.
    chunk, head, request = tl.program_id(0), tl.program_id(1), -1
    for searched in range(0, requests, SEARCHED):
        other = searched + tl.arange(0, SEARCHED)
        first_chunk = tl.load(starts + other, other < requests, other=0) // CHUNK + other
        request += tl.sum(((other < requests) & (first_chunk <= chunk)).to(tl.int32), 0)
    first, end = tl.load(starts + request), tl.load(starts + request + 1)
    start = first + (chunk - first // CHUNK - request) * CHUNK
    if (start >= end) | (is_chunked(draft_rows, first, end - first) == 0):
        return
    index, line = tl.arange(0, CHUNK), tl.arange(0, LINES)[None, :]
    row, live = (start + index).to(tl.int64), start + index < end
    filled, own = live[:, None] & (line < KEY_SIZE), head // (VALUES // KEYS) * KEY_SIZE + line
    dtype = units.dtype.element_ty
    query = (unit_rows(mixed + row[:, None] * CHANNELS + own, filled) * scale).to(dtype)
    key = unit_rows(mixed + row[:, None] * CHANNELS + KEYS * KEY_SIZE + own, filled).to(dtype)
    if head % (VALUES // KEYS) == 0:
        tl.store(units + row[:, None] * (2 * KEYS * KEY_SIZE) + own, query, filled)
        tl.store(units + (2 * row[:, None] + 1) * (KEYS * KEY_SIZE) + own, key, filled)

    gates = x + row * x_stride + CHANNELS + head
    beta = 1.0 / (1.0 + tl.exp(-tl.load(gates, live, other=0.0).to(tl.float32)))
    step = tl.load(gates + VALUES, live, other=0.0).to(tl.float32) + tl.load(step_biases + head)
    # Beyond 100 nothing is left of the state, and a larger term would only take precision from the sums after it.
    logarithm = tl.cumsum(-tl.minimum(tl.load(rates + head) * softplus(step), 100.0), 0)
    tl.store(logarithms + row * VALUES + head, logarithm, live)
    later, earlier = index[:, None], index[None, :]
    decay = tl.where(earlier <= later, tl.exp(tl.minimum(logarithm[:, None] - logarithm[None, :], 0.0)), 0.0)
    square = (row[:, None] * VALUES + head) * CHUNK + earlier
    tl.store(squares + square, tl.dot(query, tl.trans(key), input_precision="ieee") * decay, live[:, None])

    # Diagonal blocks of the inverse double in size. A series in powers of A would lose all precision to repeated keys.
    below = tl.where(earlier < later, tl.dot(key, tl.trans(key), input_precision="ieee") * decay * beta[:, None], 0.0)
    inverse = tl.where(earlier == later, 1.0, tl.where(earlier >> 1 == later >> 1, -below, 0.0))
    for level in range(1, CHUNK_BITS):
        corners = tl.where((earlier ^ later) >> level == 1, below, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corners, input_precision=PRECISION), inverse, input_precision=PRECISION)
    tl.store(solvers + square, inverse * beta[None, :], live[:, None])


@triton.jit
def state_after(last, state, keys, changes, logarithm):
    index = tl.arange(0, CHUNK)
    own = tl.sum(tl.where(index == last, logarithm, 0.0), 0)
    faded = changes * tl.where(index <= last, tl.exp(tl.minimum(own - logarithm, 0.0)), 0.0)[:, None]
    return tl.dot(tl.trans(keys), faded.to(keys.dtype), state * tl.exp(own), input_precision="ieee")


@triton.jit(do_not_specialize=["slots", "starts", "draft_rows", "slot_mapping"])
def delta_chunks_kernel(
    slots, starts, draft_rows, slot_mapping, live, snapshots, mixed, units, solvers, squares, logarithms,
    out, out_stride,
    SIZE: tl.constexpr, CHANNELS: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr, KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr, LINES: tl.constexpr, COLUMNS: tl.constexpr, PRECISION: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    if EARLY:
        await_inputs()
    first, end = tl.load(starts + tl.program_id(0)), tl.load(starts + tl.program_id(0) + 1)
    if is_chunked(draft_rows, first, end - first) == 0:
        return
    head, index, line = tl.program_id(1), tl.arange(0, CHUNK), tl.arange(0, LINES)
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    place = (head * KEY_SIZE + line[:, None]) * VALUE_SIZE + column
    inside = (line < KEY_SIZE)[:, None] & (column < VALUE_SIZE)
    state = tl.load(live + tl.load(slots + first).to(tl.int64) * SIZE + place, inside, other=0.0)
    for start in range(first, end, CHUNK):
        row, exists = (start + index).to(tl.int64), start + index < end
        in_key, in_value = exists[:, None] & (line < KEY_SIZE)[None, :], exists[:, None] & (column < VALUE_SIZE)
        unit = units + row[:, None] * (2 * KEYS * KEY_SIZE) + head // (VALUES // KEYS) * KEY_SIZE + line[None, :]
        queries, keys = tl.load(unit, in_key, other=0.0), tl.load(unit + KEYS * KEY_SIZE, in_key, other=0.0)
        square = (row[:, None] * VALUES + head) * CHUNK + index[None, :]
        solver = tl.load(solvers + square, exists[:, None], other=0.0)
        scores = tl.load(squares + square, exists[:, None], other=0.0)
        logarithm = tl.load(logarithms + row * VALUES + head, exists, other=0.0)
        values = mixed + row[:, None] * CHANNELS + 2 * KEYS * KEY_SIZE + head * VALUE_SIZE + column

        before, decay = state.to(keys.dtype), tl.exp(logarithm)[:, None]
        errors = tl.load(values, in_value, other=0.0) - decay * tl.dot(keys, before, input_precision="ieee")
        changes = tl.dot(solver, errors, input_precision=PRECISION)
        result = decay * tl.dot(queries, before, input_precision="ieee")
        result = tl.dot(scores, changes.to(keys.dtype), result, input_precision="ieee")
        tl.store(out + row[:, None] * out_stride + head * VALUE_SIZE + column, result, in_value)

        pages = tl.load(slot_mapping + row, exists, other=0)
        kept = tl.min(tl.where(pages > 0, index, CHUNK), 0)
        while kept < CHUNK:
            page = tl.load(slot_mapping + start + kept).to(tl.int64)
            tl.store(snapshots + page * SIZE + place, state_after(kept, state, keys, changes, logarithm), inside)
            kept = tl.min(tl.where((pages > 0) & (index > kept), index, CHUNK), 0)
        state = state_after(tl.minimum(end - start, CHUNK) - 1, state, keys, changes, logarithm)
    slot = tl.load(slots + first, volatile=True).to(tl.int64)  # anew, or the addresses would stay in registers
    tl.store(live + slot * SIZE + place, state, inside)


def run_chunks(
    device: Device, x: Tensor, mixed: Tensor, rows: Rows, heads: DeltaHeads, state: DeltaState, out: Tensor
) -> None:
    """For the requests that `is_chunked`, from their convolved rows."""
    count, requests = len(x), len(rows.starts) - 1
    units = device.scratch("delta units", count * 2 * heads.keys * heads.key_size, x.dtype)
    solvers = device.scratch("delta solvers", count * heads.values * CHUNK.value, torch.float32)
    squares = device.scratch("delta squares", count * heads.values * CHUNK.value, x.dtype)
    logarithms = device.scratch("delta logarithms", count * heads.values, torch.float32)
    prepared, exact = (units, solvers, squares, logarithms), x.dtype == torch.float32 or triton.knobs.runtime.interpret
    options = {
        "CHANNELS": heads.channels, "KEYS": heads.keys, "VALUES": heads.values, "KEY_SIZE": heads.key_size,
        "LINES": columns_for(heads.key_size), "PRECISION": "ieee" if exact else "bf16x3", "num_stages": 1,
    }  # fmt: skip
    device.launch(
        prepare_chunks_kernel, (count // CHUNK.value + requests, heads.values), x, x.stride(0), rows.starts, requests,
        rows.draft_rows, mixed, heads.rates, heads.step_biases, heads.key_size**-0.5, *prepared, **options,
    )  # fmt: skip
    device.launch(
        delta_chunks_kernel, (requests, heads.values, triton.cdiv(heads.value_size, STATE_COLUMNS)), rows.slots,
        rows.starts, rows.draft_rows, rows.slot_mapping, state.live, state.snapshots, mixed, *prepared, out,
        out.stride(0), **options, SIZE=state.live.stride(0), VALUE_SIZE=heads.value_size, COLUMNS=STATE_COLUMNS,
    )  # fmt: skip
