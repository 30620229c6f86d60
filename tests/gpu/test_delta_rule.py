from dataclasses import replace

import pytest
import torch

from tests.gpu.pairs import SLOW_WITHOUT_GPU, TOLERANCES, Pair, ints, make_kernels, ragged
from tests.kernels.delta_cases import check_against_one_pass
from twostroke.kernels.delta_rule import DeltaHeads, DeltaState
from twostroke.kernels.gpu import delta_rule
from twostroke.kernels.interface import Norm


def test_rejected_drafts_leave_no_trace_and_snapshots_resume(pair):
    check_against_one_pass(pair.gpu, pair.reference, TOLERANCES[pair.dtype], keys=1, values=2, padding=1)


@pytest.mark.parametrize(("gates", "silu", "head"), [(72, True, 24), (72, False, 0), (1, False, 0)])
def test_gates(pair, gates, silu, head):
    x, own, norm = pair.random(5, 72), pair.random(5, gates), Norm(torch.randn(head), 1e-6) if head else None
    gated = pair.framed(x)
    pair.gpu.gate(gated, pair.framed(own), silu, pair.move(norm))
    pair.reference.gate(x, own, silu, norm)
    pair.check(gated, x)


def chunked_case(pair, runs, repeated=False):
    """Runs are (known rows, drafts). States start from random values, and some rows leave snapshots."""
    heads = DeltaHeads(1, 2, 20, 24, torch.randn(4, 88), torch.tensor([0.003, 2.0]), torch.randn(2))
    rows, _ = ragged([(0, known + drafts) for known, drafts in runs], padding_rows=2, padding_requests=1)
    draft_rows = [-1 if at < known else at for known, drafts in runs for at in range(known + drafts)]
    rows = replace(rows, slot_mapping=rows.slot_mapping * 0 - 1, draft_rows=ints([*draft_rows, -1, -1]))
    kept = [row for row in (15, 31, 63, 64) if row < rows.starts[-1]]
    rows.slot_mapping[kept] = ints(range(1, len(kept) + 1))
    x, size = pair.random(len(rows), heads.inputs), pair.gpu.delta_state_size(heads)
    if repeated:
        x[:] = x[0].abs()
    state = DeltaState(pair.random(len(runs) + 1, size), torch.zeros(5, size), torch.zeros(1, heads.inputs))
    actual_state, expected = pair.move(state), torch.zeros(len(rows), 48)
    actual = pair.framed(expected)
    pair.gpu.delta_rule(pair.framed(x), pair.move(rows), pair.move(heads), actual_state, actual)
    pair.reference.delta_rule(x, rows, heads, state, expected)
    expected[-2:] = 0
    pair.check(actual, expected)
    pair.check(actual_state.snapshots, state.snapshots)
    pair.check(actual_state.live[:-1].clone(), state.live[:-1])


def test_prompts_in_chunks_beside_drafts(pair):
    chunked_case(pair, [(135, 0), (1, 2), (40, 0)])


@SLOW_WITHOUT_GPU
def test_a_long_run_with_drafts_goes_row_by_row(one_pair):
    chunked_case(one_pair, [(32, 2), (33, 0)])


def test_a_chunk_of_one_repeated_token_keeps_its_precision(pair):
    chunked_case(pair, [(70, 0)], repeated=True)


def test_reproducible_prompts_take_no_chunks(one_pair, monkeypatch):
    monkeypatch.delattr(delta_rule, "run_chunks")
    chunked_case(Pair(make_kernels(one_pair.dtype, reproducible=True)), [(33, 0)])
