"""Operations that move or scale whole rows, and the bookkeeping of slots."""

from typing import Any, NamedTuple

from torch import Tensor

from twostroke.cluster.pages import PAGE_TOKENS
from twostroke.kernels import interface as k
from twostroke.kernels.cpu.native import present
from twostroke.kernels.cpu.tape import NO_FLOATS, NO_INTS, Call
from twostroke.kernels.cpu.vector import WIDTH, load_upto, rms_factor, store_upto
from twostroke.kernels.interface import FIELDS, Norm, Rows, Slots

ROWS_PER_ITEM = 16


class MoveArgs(NamedTuple):
    source: Any
    source_stride: int
    source_index: Any
    out: Any
    out_stride: int
    out_index: Any
    rows: int
    width: int
    norm: Any
    eps: float


def move_call(
    source: Tensor, out: Tensor, source_index: Tensor = NO_INTS, out_index: Tensor = NO_INTS, norm: Norm | None = None
) -> Call:
    rows = len(source if len(out_index) else out)
    weight, eps = (NO_FLOATS, 0.0) if norm is None else (norm.weight, float(norm.eps))
    ends = source, source.stride(0), source_index, out, out.stride(0), out_index
    return Call(move, MoveArgs(*ends, rows, out.shape[1], weight, eps), -(-rows // ROWS_PER_ITEM))


def move(arguments: Any, item: int, previous: int, scratch: Any) -> None:
    a = arguments[0]
    for row in range(item * ROWS_PER_ITEM, min(a.rows, (item + 1) * ROWS_PER_ITEM)):
        if present(a.out_index) and a.out_index[row] < 0:
            continue
        source = a.source + (a.source_index[row] if present(a.source_index) else row) * a.source_stride
        out = a.out + (a.out_index[row] if present(a.out_index) else row) * a.out_stride
        factor = rms_factor(source, a.width, a.eps) if present(a.norm) else 1.0
        for at in range(0, a.width, WIDTH):
            values = load_upto(source, at, a.width, 0.0)
            if present(a.norm):
                values = values * factor * load_upto(a.norm, at, a.width, 0.0)
            store_upto(out, at, a.width, values)


class LayOutArgs(NamedTuple):
    fields: Any
    slot_tokens: Any
    token_stride: int
    pages: Any
    page_stride: int
    rows: int
    slots: Any
    offsets: Any
    positions: Any
    tokens: Any
    slot_mapping: Any
    tokens_per_entry: int


def lay_out_call(rows: Rows, offsets: Tensor, tokens_per_entry: int) -> Call:
    state = rows.state
    tables = state.fields, state.tokens, state.tokens.stride(0), state.pages, state.pages.stride(0)
    outputs = rows.positions, rows.tokens, rows.slot_mapping
    return Call(lay_out, LayOutArgs(*tables, len(rows), rows.slots, offsets, *outputs, tokens_per_entry), 1)


def lay_out(arguments: Any, item: int, previous: int, scratch: Any) -> None:
    a = arguments[0]
    span = max(PAGE_TOKENS, a.tokens_per_entry)
    for row in range(a.rows):
        slot = a.slots[row]
        position = a.positions[row] = a.fields[slot * FIELDS + k.LENGTH] + a.offsets[row]
        a.tokens[row] = a.slot_tokens[slot * a.token_stride + position]
        entry = (a.pages[slot * a.page_stride + position // span] * span + position % span) // a.tokens_per_entry
        written = position >= a.fields[slot * FIELDS + k.WRITE_FROM] and (position + 1) % a.tokens_per_entry == 0
        a.slot_mapping[row] = entry if written else -1


class AcceptArgs(NamedTuple):
    runs: Any
    requests: int
    chosen: Any
    fields: Any
    tokens: Any
    token_stride: int
    features: Any
    feature_stride: int
    last_features: Any
    last_stride: int
    width: int
    emitted: Any
    emitted_stride: int


def accept_call(runs: Tensor, chosen: Tensor, state: Slots, features: Tensor, last: Tensor, emitted: Tensor) -> Call:
    values: list[Any] = [runs, len(runs), chosen, state.fields, state.tokens, state.tokens.stride(0)]
    values += features, features.stride(0), last, last.stride(0), features.shape[1], emitted, emitted.stride(0)
    return Call(accept, AcceptArgs(*values), 1)


def accept(arguments: Any, item: int, previous: int, scratch: Any) -> None:
    a = arguments[0]
    for index in range(a.requests):
        run, emitted = a.runs + index * k.RUN_COLUMNS, a.emitted + index * a.emitted_stride
        slot, accepted = run[k.RUN_SLOT], 0
        emitted[0] = 0
        if run[k.RUN_KNOWN] == 0:
            continue
        length = a.fields[slot * FIELDS + k.LENGTH] + run[k.RUN_KNOWN]
        if run[k.RUN_SAMPLE] >= 0:
            drafts, chosen = a.tokens + (slot * a.token_stride + length), a.chosen + run[k.RUN_SAMPLE]
            while accepted < run[k.RUN_DRAFTS] and drafts[accepted] == chosen[accepted]:
                accepted += 1
            if run[k.RUN_FORCED] >= 0:
                accepted = min(run[k.RUN_FORCED], run[k.RUN_DRAFTS])
            drafts[accepted] = max(chosen[accepted], 0)
            emitted[0], emitted[1 + accepted] = accepted + 1, chosen[accepted]
            for place in range(accepted):
                emitted[1 + place] = drafts[place]
        a.fields[slot * FIELDS + k.LENGTH] = length + accepted
        source, last = (
            a.features + (run[k.RUN_ROW] + accepted) * a.feature_stride,
            a.last_features + slot * a.last_stride,
        )
        for at in range(0, a.width, WIDTH):
            store_upto(last, at, a.width, load_upto(source, at, a.width, 0.0))
