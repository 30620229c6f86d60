"""Gated DeltaNet. An item is one request's key head, with its value heads and their channels of the convolution.

A state is each value head's matrix, in strips of [key size][WIDTH] that stay in the first-level cache while the rows
pass; then the convolution's last inputs. Both sizes are padded.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from twostroke.kernels.cpu.compiler import inline
from twostroke.kernels.cpu.native import present
from twostroke.kernels.cpu.tape import NO_FLOATS, NO_INTS, Call
from twostroke.kernels.cpu.vector import WIDTH, exp, fma, load, load_upto, spread, store, store_upto, total
from twostroke.kernels.delta_rule import L2_EPS, DeltaHeads, DeltaState
from twostroke.kernels.interface import RUN_COLUMNS, RUN_SLOT, Rows


class DeltaArgs(NamedTuple):
    x: Any
    stride: int
    rows: int  # of the batch; in a commit, each slot's in `x`
    live: Any
    snapshots: Any
    size: int
    history_at: int
    taps: Any
    width: int
    channels: int
    rates: Any
    step_biases: Any
    keys: int
    group: int
    key_size: int
    key_room: int
    value_size: int
    value_room: int
    staged_size: int  # of a row: its query, key and values, then each value head's decay and beta
    out: Any = NO_FLOATS
    out_stride: int = 0
    slots: Any = NO_INTS
    draft_rows: Any = NO_INTS
    slot_mapping: Any = NO_INTS
    runs: Any = NO_INTS  # these three only in a commit
    emitted: Any = NO_INTS
    emitted_stride: int = 0


def _room(size: int) -> int:
    return -(-size // WIDTH) * WIDTH


def matrix_size(heads: DeltaHeads) -> int:
    return _room(heads.key_size) * _room(heads.value_size)


def _matrix_values(heads: DeltaHeads) -> int:
    return heads.values * matrix_size(heads)


def state_size(heads: DeltaHeads) -> int:
    return _matrix_values(heads) + _room(heads.history)


def _call(x: Tensor, rows: int, starts: int, heads: DeltaHeads, state: DeltaState, **more: Any) -> Call:
    group, key_room, value_room = heads.values // heads.keys, _room(heads.key_size), _room(heads.value_size)
    staged = 2 * key_room + group * value_room + _room(2 * group)
    arguments = DeltaArgs(
        *(x, x.stride(0), rows, state.live, state.snapshots, state_size(heads), _matrix_values(heads)),
        *(heads.taps, len(heads.taps), heads.channels, heads.rates, heads.step_biases, heads.keys, group),
        *(heads.key_size, key_room, heads.value_size, value_room, staged),
    )
    return Call(delta_rule, arguments._replace(**more), starts * heads.keys, 4 * (key_room * WIDTH + rows * staged))


def delta_rule_call(x: Tensor, rows: Rows, heads: DeltaHeads, state: DeltaState, out: Tensor) -> Call:
    batch = {"slots": rows.slots, "draft_rows": rows.draft_rows, "slot_mapping": rows.slot_mapping}
    return _call(x, len(rows), len(rows), heads, state, out=out, out_stride=out.stride(0), **batch)


def commit_call(runs: Tensor, emitted: Tensor, heads: DeltaHeads, state: DeltaState) -> Call:
    verified = {"runs": runs, "emitted": emitted, "emitted_stride": emitted.stride(0)}
    return _call(state.drafts, state.depth, len(runs), heads, state, **verified)


class Run(NamedTuple):
    """One request's rows."""

    first: int
    rows: int
    known: int  # of them, which change the live state
    state: Any


@inline
def find_run(a: Any, index: int) -> Run:
    """It has no rows if `index` is a row in the middle of a request."""
    if present(a.emitted):
        slot, accepted = a.runs[index * RUN_COLUMNS + RUN_SLOT], a.emitted[index * a.emitted_stride] - 1
        return Run(slot * a.rows, accepted, accepted, a.live + slot * a.size)
    slot, count, known = a.slots[index], 0, 0
    if index == 0 or a.slots[index - 1] != slot:
        while index + count < a.rows and a.slots[index + count] == slot:
            known += a.draft_rows[index + count] < 0
            count += 1
    return Run(index, count, known, a.live + slot * a.size)


@inline
def snapshot_page(a: Any, row: int) -> int:
    return int(a.slot_mapping[row] if present(a.slot_mapping) else 0)


@inline
def inputs_at(a: Any, run: Run, row: int) -> Any:
    """Rows before the run's first are in its state."""
    if row < 0:
        return run.state + (a.history_at + (a.width - 1 + row) * a.channels)
    return a.x + (run.first + row) * a.stride


@inline
def keep_history(a: Any, run: Run, row: int, start: int, end: int, state: Any) -> None:
    """The oldest first, so that it may be the run's own state."""
    for tap in range(1, a.width):
        source = inputs_at(a, run, row + tap - (a.width - 1))
        for at in range(start, end, WIDTH):
            store_upto(state + (a.history_at + (tap - 1) * a.channels), at, end, load_upto(source, at, end, 0.0))


@inline
def convolve(a: Any, run: Run, start: int, size: int, length: float, staged: Any) -> None:
    """One head's channels, for every row. If there is a `length`, they are scaled to it."""
    end = start + size
    for row in range(run.rows):
        into, squares = staged + row * a.staged_size, spread(0.0)
        for at in range(start, end, WIDTH):
            mixed = spread(0.0)
            for tap in range(a.width):
                values = load_upto(inputs_at(a, run, row + tap - (a.width - 1)), at, end, 0.0)
                mixed = fma(values, load_upto(a.taps + tap * a.channels, at, end, 0.0), mixed)
            mixed = mixed / (1.0 + exp(0.0 - mixed))
            squares = fma(mixed, mixed, squares)
            store(into, at - start, mixed)
        if length:
            factor = length / math.sqrt(total(squares) + L2_EPS)
            for at in range(0, size, WIDTH):
                store(into, at, load(into, at) * factor)
        page = snapshot_page(a, run.first + row)
        if page > 0:
            keep_history(a, run, row, start, end, a.snapshots + page * a.size)
    keep_history(a, run, run.known - 1, start, end, run.state)


@inline
def stage_gates(a: Any, run: Run, head: int, staged: Any) -> None:
    for row in range(run.rows):
        gates, into = a.x + ((run.first + row) * a.stride + a.channels + head), staged + row * a.staged_size
        step = np.float64(gates[a.keys * a.group]) + a.step_biases[head]
        into[0] = math.exp(-a.rates[head] * (max(step, 0.0) + math.log1p(math.exp(-abs(step)))))
        into[1] = 1 / (1 + math.exp(-np.float64(gates[0])))


@inline
def update(source: Any, target: Any, query: Any, size: int, values: Any, decay: float, beta: float) -> Any:
    """One strip and one row; the key follows the query. Gives the strip's part of the output."""
    key = query + size
    first = second = third = fourth = spread(0.0)
    for at in range(0, size, 4):
        first = fma(load(source, at * WIDTH), key[at], first)
        second = fma(load(source, (at + 1) * WIDTH), key[at + 1], second)
        third = fma(load(source, (at + 2) * WIDTH), key[at + 2], third)
        fourth = fma(load(source, (at + 3) * WIDTH), key[at + 3], fourth)
    change = (values - ((first + second) + (third + fourth)) * decay) * beta
    even = odd = spread(0.0)
    for at in range(0, size, 2):
        first = fma(change, key[at], load(source, at * WIDTH) * decay)
        second = fma(change, key[at + 1], load(source, (at + 1) * WIDTH) * decay)
        even, odd = fma(first, query[at], even), fma(second, query[at + 1], odd)
        store(target, at * WIDTH, first)
        store(target, (at + 1) * WIDTH, second)
    return even + odd


@inline
def run_strip(a: Any, run: Run, head: int, column: int, spare: Any, staged: Any) -> None:
    place, member = (head * a.value_room + column) * a.key_room, head % a.group
    source = run.state + place
    for row in range(run.rows):
        own, target = staged + row * a.staged_size, source if row < run.known else spare
        values = load(own, 2 * a.key_room + member * a.value_room + column)
        gates = own + (2 * a.key_room + a.group * a.value_room + 2 * member)
        result = update(source, target, own, a.key_room, values, gates[0], gates[1])
        source = target
        if present(a.out):
            store_upto(a.out + ((run.first + row) * a.out_stride + head * a.value_size), column, a.value_size, result)
        page = snapshot_page(a, run.first + row)
        if page > 0:
            for at in range(0, a.key_room * WIDTH, WIDTH):
                store(a.snapshots, page * a.size + place + at, load(target, at))


def delta_rule(arguments: Any, item: int, previous: int, scratch: Any) -> None:
    a = arguments[0]
    index, key_head = divmod(item, a.keys)
    run, staged = find_run(a, index), scratch + a.key_room * WIDTH
    if run.rows <= 0:
        return
    for part in range(2):
        start = (part * a.keys + key_head) * a.key_size
        convolve(a, run, start, a.key_size, 1.0 if part else a.key_size**-0.5, staged + part * a.key_room)
    for member in range(a.group):
        head, values = key_head * a.group + member, staged + 2 * a.key_room
        start = 2 * a.keys * a.key_size + head * a.value_size
        convolve(a, run, start, a.value_size, 0.0, values + member * a.value_room)
        stage_gates(a, run, head, values + (a.group * a.value_room + 2 * member))
        for column in range(0, a.value_room, WIDTH):
            run_strip(a, run, head, column, scratch, staged)
