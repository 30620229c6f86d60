"""Sparse and compressed attention, for one row."""

import torch
from torch import Tensor

from twostroke.cluster.pages import PAGE_TOKENS
from twostroke.kernels.interface import Compressor, Entries


def visible(source: Entries, row: int, horizon: int, first_key: int) -> Tensor:
    if source.selected is not None:
        return source.selected[row][source.selected[row] >= 0]
    end = (horizon + 1) // source.tokens_per_entry
    return torch.arange(min(max(first_key, end - source.window if source.window else 0), end), end)


def read(source: Entries, slot: int, numbers: Tensor) -> Tensor:
    each = source.cache.shape[1]
    return source.cache[source.pages[slot, numbers // each], numbers % each]


def index_scores(queries: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
    return (weights[:, None] * (queries.view(len(weights), -1) @ keys.T).relu()).sum(0)


def pooled(pending: Tensor, pages: Tensor, position: int, compressor: Compressor) -> Tensor:
    ratio = compressor.ratio
    positions = torch.arange(max(position + 1 - ratio * (1 + compressor.overlap), 0), position + 1)
    rows, width = pending[pages[positions // PAGE_TOKENS], positions % PAGE_TOKENS], pending.shape[2] // 2
    values, gates = rows[:, :width], rows[:, width:] + compressor.bias[positions % ratio]
    if compressor.overlap:
        own = (positions > position - ratio)[:, None]
        size = values.shape[1] // 2
        values, gates = (torch.where(own, each[:, size:], each[:, :size]) for each in (values, gates))
    return (values * gates.softmax(0)).sum(0)
