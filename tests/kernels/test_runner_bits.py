"""A token's logits and KV are the same bits whether it was prefilled, decoded or verified."""

import random

import pytest
import torch

from twostroke.cluster.sampling import SamplingParams
from twostroke.cluster.settings import Settings
from twostroke.engine.loader.runner_loader import load_runner
from twostroke.engine.runner.plan import Plan, PlanEntry

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = random.Random(0).choices(range(3, 259), k=48)


def logits_and_pages(runner, pieces, verify=False, company=0):
    """Feed TOKENS in pieces, as prompt chunks or as one known token and drafts, beside other requests."""
    groups = range(len(runner.layout.groups))
    for slot in range(company + 1):
        runner.open(slot, TOKENS if slot == 0 else TOKENS[slot:] * 2, SamplingParams())
        for group in groups:
            runner.map_pages(slot, group, 0, range(1 + 4 * slot, 5 + 4 * slot))
    logits, done = [], 0
    for count in pieces:
        runner.write_tokens(0, done, TOKENS[done:])
        own = PlanEntry(0, 1, count - 1, forced=count - 1) if verify else PlanEntry(0, count, scored=count - 1)
        others = [PlanEntry(slot, 1 + slot % 3) for slot in range(1, company + 1)]
        runner.step(Plan([*others, own], before_sampling=lambda view: logits.append(view.values[company:].clone())))()
        done += count
    return torch.cat(logits), runner.pack([(group, [1, 2, 3]) for group in groups], None)


def assert_same_bits(settings):
    runner = load_runner(settings)
    prefilled = logits_and_pages(runner, [48])
    for other in (
        logits_and_pages(runner, [1] * 48),
        logits_and_pages(runner, [4, 9, 1, 2, 7, 13, 12], verify=True),
        logits_and_pages(runner, [17, 16, 15], company=15),
    ):
        assert torch.equal(other[0], prefilled[0])
        assert torch.equal(other[1], prefilled[1])


@pytest.mark.parametrize("kernels", ["reference", "cpu"])
def test_tiny_model(tiny_model, tiny_head, kernels):
    assert_same_bits(Settings(model=str(tiny_model), draft=str(tiny_head), kernels=kernels, kv_tokens=2048))


@pytest.mark.real_model
@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_real_model(quantize):
    assert_same_bits(Settings(model=REAL_MODEL, device="cpu", quantize=quantize, kv_tokens=2048))
