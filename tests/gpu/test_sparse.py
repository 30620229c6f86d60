from dataclasses import replace

import pytest
import torch

from tests.gpu.pairs import TOLERANCES, ragged
from tests.kernels.sparse_cases import CASES, Case, check
from twostroke.kernels.gpu import indexer
from twostroke.kernels.interface import Heads


@pytest.mark.parametrize("name", CASES)
def test_matches_the_reference(one_pair, name):
    check(name, one_pair.gpu, TOLERANCES[one_pair.dtype])


def test_the_indexer_takes_rows_and_scores_some_at_a_time(one_pair, monkeypatch):
    monkeypatch.setattr(indexer, "HELD_SCORES", 4 * 304)
    monkeypatch.setattr(indexer, "COUNTED_KEYS", 128)
    monkeypatch.setattr(indexer, "FEWEST_SPLITS", 2)
    check("select", one_pair.gpu, 0)


def test_a_rows_entries_are_split_where_programs_are_few(one_pair):
    one_pair.gpu.gpu.chip = replace(one_pair.gpu.gpu.chip, processors=24)
    found, expected = (Case(each).attended(70, 4, 0).float().cpu() for each in (one_pair.gpu, one_pair.reference))
    one_pair.check(found.clone(), expected)


def test_a_sink_counts_once_however_the_keys_are_split(pair):
    rows, pages = ragged([(150, 2), (0, 1)])
    heads, cache = Heads(4, 2, 16, 0.25, None, sinks=3 + torch.randn(4)), pair.random(pages, 2, 16, 2, 16)
    qkv, expected, out = pair.random(3, 128), torch.zeros(3, 64), pair.poisoned(3, 64)
    pair.reference.attention(qkv, rows, heads, cache, expected)
    pair.gpu.attention(pair.framed(qkv), pair.move(rows), pair.move(heads), pair.cache_from(cache), out)
    pair.check_attention(out, expected)
