"""The CPU kernels of experts and latent attention, against the reference, at sizes that tiny models don't reach."""

import pytest
import torch
from torch.testing import assert_close

from tests.kernels.batches import make_rows, make_slots
from twostroke.kernels.cpu.backend import CpuKernels
from twostroke.kernels.interface import MLAHeads, Norm, Routing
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
def test_products_over_several_bands_give_each_row_its_own_bits(sets, gated, picked):
    rows, inputs, outputs, count = 130, 2100, 37, 4
    weights = torch.randn(count, outputs * (1 + gated), inputs) / inputs**0.5
    picks = torch.rand(rows, count).argsort()[:, :3].int() if picked else None
    parts = 3 if picked else count
    x = torch.randn(rows, inputs * (1 if gated else parts) + 5)[:, 5:]

    def product(kernels, chosen=slice(None)):
        out = torch.zeros(len(x[chosen]), parts * outputs + 3)[:, 3:]
        kernels.grouped_linear(x[chosen], kernels.stack(weights, count, gated), picks[chosen] if picked else None, out)
        return out

    whole = product(sets[0])
    assert_close(whole, product(sets[1]), atol=1e-4, rtol=0)
    assert torch.equal(product(sets[0], slice(77, 78)), whole[77:78])


@pytest.mark.parametrize("first_key", [0, 1])
def test_latent_attention_at_deepseek_s_sizes(sets, first_key):
    queries, rank, rotated, runs = 17, 512, 64, [(1, 0, 53), (0, 0, 1)]
    angles = torch.rand(64, rotated // 2) * 6
    rope = torch.cat([angles.cos(), angles.sin()], dim=1)
    heads = MLAHeads(queries, rank, rotated, 0.07, rope, Norm(torch.rand(rank) + 0.5, 1e-6), first_key)
    kv, rotary, absorbed = (torch.randn(54, width) for width in (rank + rotated, queries * rotated, queries * rank))
    found = []
    for kernels in sets:
        rows, cache = make_rows(kernels, make_slots(2, 64), runs), kernels.mla_cache(9, rank, rotated)
        turned, out = rotary.clone(), torch.empty_like(absorbed)
        kernels.mla_write(kv.clone(), turned, rows, heads, cache)
        kernels.mla_attention(absorbed, turned, rows, heads, cache, out)
        found.append(out)
    assert_close(*found, atol=1e-4, rtol=0)
    assert found[0][-1].any() == (first_key == 0)
