"""The CPU kernels of MoE against the reference, at sizes that tiny models don't reach."""

import pytest
import torch
from torch.testing import assert_close

from twostroke.kernels.cpu.backend import CpuKernels
from twostroke.kernels.interface import Routing
from twostroke.kernels.reference import ReferenceKernels


@pytest.fixture
def sets():
    torch.manual_seed(0)
    return CpuKernels(threads=2), ReferenceKernels()


def route(kernels, logits, routing, count):
    picks, weights = torch.zeros(len(logits), count, dtype=torch.int32), torch.zeros(len(logits), count)
    kernels.route(logits, routing, picks, weights)
    return picks, weights


@pytest.mark.parametrize(("sigmoid", "experts", "groups"), [(True, 256, 8), (True, 160, 1), (False, 60, 1)])
def test_routing_with_ties(sets, sigmoid, experts, groups):
    logits = torch.cat([torch.randn(40, experts), torch.zeros(1, experts), torch.randint(2, (4, experts)) * 200.0])
    routing = Routing(sigmoid, torch.zeros(experts), groups, (groups + 1) // 2, normalise=sigmoid, scale=2.5)
    assert_close(*(route(kernels, logits, routing, 8) for kernels in sets))


@pytest.mark.parametrize("sigmoid", [True, False])
def test_rows_of_garbage_still_pick_distinct_experts(sets, sigmoid):
    logits = torch.tensor([[torch.nan], [torch.inf], [-torch.inf]]).repeat(1, 24)
    picks, _ = route(sets[0], logits, Routing(sigmoid, torch.zeros(24), 4, 2), 6)
    assert all(len(set(row) & set(range(24))) == 6 for row in picks.tolist())


@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("picked", [True, False])
def test_grouped_gemms_over_several_bands_give_each_row_its_own_bits(sets, gated, picked):
    rows, inputs, outputs, count = 130, 2100, 37, 4
    weights = torch.randn(count, outputs * (1 + gated), inputs) / inputs**0.5
    picks = torch.rand(rows, count).argsort()[:, :3].int() if picked else None
    parts = 3 if picked else count
    x = torch.randn(rows, inputs * (1 if gated else parts) + 5)[:, 5:]

    def gemm(kernels, chosen=slice(None)):
        out = torch.zeros(len(x[chosen]), parts * outputs + 3)[:, 3:]
        kernels.grouped_linear(x[chosen], kernels.stack(weights, count, gated), picks[chosen] if picked else None, out)
        return out

    whole = gemm(sets[0])
    assert_close(whole, gemm(sets[1]), atol=1e-4, rtol=0)
    assert torch.equal(gemm(sets[0], slice(77, 78)), whole[77:78])
