"""A draft's recall of its context, a row to a thread."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from twostroke.kernels.cpu.compiler import inline
from twostroke.kernels.cpu.native import pointer_like
from twostroke.kernels.cpu.tape import Call
from twostroke.kernels.cpu.vector import WIDTH, fma, load_upto, spread, total
from twostroke.kernels.interface import Rows
from twostroke.kernels.recall import LONGEST_MATCH, WINDOW, Recall


class RecallArgs(NamedTuple):
    hidden: Any
    hidden_stride: int
    width: int
    bonuses: Any
    bonus_stride: int
    slots: Any
    positions: Any
    tokens: Any
    token_stride: int
    columns: Any
    output: Any
    output_stride: int
    logits: Any
    logit_stride: int
    recalled: Any
    recalled_stride: int
    room: int


def recall_call(hidden: Tensor, bonuses: Tensor, rows: Rows, recall: Recall, logits: Tensor, recalled: Tensor) -> Call:
    tokens = rows.state.tokens
    values: tuple[Any, ...] = (
        *(hidden, hidden.stride(0), hidden.shape[1], bonuses, bonuses.stride(0)),
        *(rows.slots, rows.positions, tokens, tokens.stride(0), recall.columns, recall.output, recall.output.stride(0)),
        *(logits, logits.stride(0), recalled, recalled.stride(0), recalled.shape[1]),
    )
    return Call(search, RecallArgs(*values), len(rows), 4 * len(recall.columns))


@inline
def rank_tokens(tokens: Any, first: int, last: int, ranks: Any) -> None:
    """Rank each token's best place: the longest match, then the latest. Other tokens' ranks stay undefined."""
    for place in range(first, last + 1):
        ranks[tokens[place]] = 0
    for place in range(first, last + 1):
        length = 0
        while length < min(LONGEST_MATCH, place) and tokens[place - 1 - length] == tokens[last - length]:
            length += 1
        ranks[tokens[place]] = max(ranks[tokens[place]], length * WINDOW + place - first + 1)


@inline
def keep_if_among_best(token: int, ranks: Any, kept: Any, count: int, room: int) -> int:
    """Insert into a list of falling rank, and give its new length."""
    at = count
    while at > 0 and ranks[kept[at - 1]] < ranks[token]:
        if at < room:
            kept[at] = kept[at - 1]
        at -= 1
    if at < room:
        kept[at] = token
    return min(count + 1, room)


def search(arguments: Any, item: int, previous: int, scratch: Any) -> None:
    a = arguments[0]
    tokens, last = a.tokens + a.slots[item] * a.token_stride, a.positions[item]
    logits, recalled = a.logits + item * a.logit_stride, a.recalled + item * a.recalled_stride
    hidden, bonuses = a.hidden + item * a.hidden_stride, a.bonuses + item * a.bonus_stride
    ranks, first, count = pointer_like(scratch, a.columns), max(0, last + 1 - WINDOW), 0
    rank_tokens(tokens, first, last, ranks)
    for place in range(last, first - 1, -1):
        token = tokens[place]
        if (ranks[token] - 1) % WINDOW == place - first:
            if a.columns[token] >= 0:
                logits[a.room + a.columns[token]] += bonuses[(ranks[token] - 1) // WINDOW]
            else:
                count = keep_if_among_best(token, ranks, recalled, count, a.room)
    for column in range(count):
        token, sums = recalled[column], spread(0.0)
        weights = a.output + token * a.output_stride
        for at in range(0, a.width, WIDTH):
            sums = fma(load_upto(weights, at, a.width, 0.0), load_upto(hidden, at, a.width, 0.0), sums)
        logits[column] = total(sums) + bonuses[(ranks[token] - 1) // WINDOW]
    for column in range(count, a.room):
        logits[column], recalled[column] = -np.inf, 0
