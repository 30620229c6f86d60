import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tests.kernels.batches import make_rows, make_slots, set_sampling
from twostroke.kernels.cpu import CpuKernels
from twostroke.kernels.interface import NO_TOKEN, Proposal
from twostroke.kernels.noise import gumbel
from twostroke.kernels.reference import ReferenceKernels

FILTERS = [
    {"temperature": 1.0},
    {"temperature": 0.6, "top_k": 7},
    {"temperature": 1.5, "top_p": 0.8},
    {"temperature": 1.0, "min_p": 0.1},
    {"temperature": 2.0, "top_k": 20, "top_p": 0.7, "min_p": 0.02},
]
EXTREMES = [{"temperature": 0.0}, {"top_k": 1}, {"top_p": 1e-9}, {"min_p": 1.0}, {"temperature": 1e-5}]


def draw(kernels, logits, seeds, positions, token_ids=None, **sampling):
    """A token for each seed at each of the first `positions` positions; logits are [1 or rows, vocabulary]."""
    state = make_slots(len(seeds), -(-(positions + 1) // 16) * 16)
    for slot, seed in enumerate(seeds):
        set_sampling(state, slot, seed, **sampling)
    rows = make_rows(kernels, state, [(slot, 0, positions) for slot in range(len(seeds))])
    chosen, confidence = torch.zeros(len(rows), dtype=torch.int32), torch.zeros(len(rows))
    draft = None if token_ids is None else Proposal(token_ids, confidence)
    kernels.sample(logits.expand(len(rows), -1), rows, torch.arange(len(rows)).int(), chosen, draft)
    return chosen, confidence, state.tokens


def transformers_distribution(logits, temperature, top_k=None, top_p=None, min_p=None):
    warpers = {TemperatureLogitsWarper: temperature, TopKLogitsWarper: top_k, TopPLogitsWarper: top_p}
    for warper, value in (warpers | {MinPLogitsWarper: min_p}).items():
        logits = logits if value is None else warper(value)(None, logits)
    return logits[0].double().softmax(0).numpy()


@pytest.mark.parametrize("sampling", FILTERS, ids=str)
@pytest.mark.parametrize(("seeds", "positions"), [(1, 20_000), (2_000, 10)])
def test_tokens_follow_the_distribution_that_transformers_defines(sampling, seeds, positions):
    logits = torch.randn(1, 53, generator=torch.Generator().manual_seed(1))
    expected = transformers_distribution(logits, **sampling)
    counts = np.bincount(draw(CpuKernels(), logits, range(seeds), positions, **sampling)[0], minlength=53)
    assert not counts[expected == 0].any()
    assert chisquare(counts[expected > 0], expected[expected > 0] * counts.sum()).pvalue > 1e-3


@pytest.mark.parametrize("sampling", FILTERS + EXTREMES, ids=str)
@pytest.mark.parametrize("as_draft", [False, True])
def test_matches_the_reference_with_ties_and_masks(sampling, as_draft):
    torch.manual_seed(2)
    logits = 3 * torch.randn(90, 1003)
    logits[30:60] = logits[30:60].round()
    logits[60:][torch.rand(30, 1003) < 0.99] = -torch.inf
    token_ids = torch.randperm(150_000)[:1003].sort().values.int() if as_draft else None
    ours, expected = (draw(k, logits, [5, 6, 7], 30, token_ids, **sampling) for k in (CpuKernels(), ReferenceKernels()))
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=0)


def test_a_draft_with_the_targets_logits_agrees_whenever_it_has_the_token():
    logits, token_ids = torch.randn(1, 200), torch.arange(0, 200, 2).int()
    target = draw(CpuKernels(), logits, [3], 500)[0]
    draft = draw(CpuKernels(), logits[:, token_ids], [3], 500, token_ids)[0]
    assert (target % 2 == 0).sum() > 100
    assert torch.equal(draft[target % 2 == 0], target[target % 2 == 0])


@pytest.mark.parametrize("value", [-torch.inf, torch.inf, torch.nan])
@pytest.mark.parametrize("sampling", FILTERS, ids=str)
@pytest.mark.parametrize("kernels", [CpuKernels, ReferenceKernels])
def test_logits_that_are_not_numbers_give_no_token_but_still_a_draft(kernels, value, sampling):
    logits = torch.full((3, 37), value)
    logits[1, 5], logits[2, :36] = 1.0, -1e9
    logits[2, 7] = 0.0
    expected = [0, 5, 7] if value == -torch.inf else [NO_TOKEN] * 3
    assert draw(kernels(), logits, [1], 3, **sampling)[0].tolist() == expected
    drafts, confidence, _ = draw(kernels(), logits, [1], 3, torch.arange(37).int(), **sampling)
    assert all(0 <= token < 37 for token in drafts) and all(0 <= share <= 1 for share in confidence)


def test_the_noise_is_part_of_the_product():
    """Users' seeded texts stay the same from release to release only if these do."""
    assert draw(CpuKernels(), torch.zeros(1, 50_000), [42], 4)[0].tolist() == [15717, 18129, 16715, 29851]
    assert np.isfinite(gumbel(1, 2, 3, np.arange(2**24))).all()
