"""Drafts and hand-offs on several ranks with the GPU's kernels: on Triton's interpreter, over Gloo."""

import contextlib
import functools

import pytest
import torch
from torch.testing import assert_close

from tests.support.layouts import MODES, LinkedPair, Node, open_node, round_rows_alike, run_in_other_ranks, write_tiny
from tests.support.runners import admit, open_runner, some_tokens
from twostroke.cluster.sampling import SamplingParams
from twostroke.engine.runner.plan import Plan, PlanEntry
from twostroke.kernels.gpu import graphs

pytestmark = pytest.mark.long

GPU = {"kernels": "gpu", "draft_length": "1"}
SHALLOW = {  # the interpreter is slow, so they have few layers
    "dense": {},
    "qwen3.5": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
    "v4": {
        "num_hidden_layers": 1,
        "compress_ratios": [4],
        "dspark_target_layer_ids": [0],
        "hc_sinkhorn_iters": 2,
        "hc_mult": 2,
    },
}


@pytest.fixture(autouse=True)
def even_gemms_and_early_graphs(tmp_path, monkeypatch):
    round_rows_alike(tmp_path, monkeypatch)
    monkeypatch.setattr(graphs, "RUNS_BEFORE_CAPTURE", 1)
    run_in_other_ranks(f"import {graphs.__name__} as graphs; graphs.RUNS_BEFORE_CAPTURE = 1", tmp_path, monkeypatch)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return functools.cache(lambda name: write_tiny(tmp_path_factory.mktemp("gpu-layouts"), name, **SHALLOW[name]))


def drafted_text(executor):
    """Every draft is made to count as accepted, so the tokens are the head's. Then the logits that follow them.

    The second step of drafts is replayed from graphs, which a data-parallel rank has captured while it was idle.
    """
    for slot in range(2):
        admit(executor, slot, some_tokens(3 + slot, slot))
    runs, logits = executor.step(Plan([PlanEntry(slot, 3 + slot) for slot in range(2)]))(), []
    for slot in range(2):
        runs += executor.step(Plan([PlanEntry(slot, 1, 1, forced=1)], [slot], 1))()
    executor.step(Plan([PlanEntry(0), PlanEntry(1)], before_sampling=lambda own: logits.append(own.values.clone())))()
    return runs, logits[0]


@functools.cache
def on_one_rank(model, **flags):
    return drafted_text(open_runner(model, "auto", **flags))


@pytest.mark.parametrize(
    ("name", "mode", "reproducible"),
    [("qwen3.5", "DP", True), ("qwen3.5", "EP", False), ("v4", "DP+EP", False), ("v4", "DP+EP", True)],
)
def test_drafts_in_graphs(tiny, name, mode, reproducible):
    model, flags = tiny(name)["model"], GPU | {"reproducible": reproducible}
    with contextlib.closing(open_runner(model, "auto", **flags, **MODES[mode], tp=2)) as executor:
        runs, logits = drafted_text(executor)
        assert ("propose", 1, 0) in executor.kernels.graphs._graphs
    plain_runs, plain_logits = on_one_rank(model, kernels="reference")
    assert runs == plain_runs
    assert_close(logits, plain_logits, atol=2e-4, rtol=0)
    if reproducible:
        assert torch.equal(logits, on_one_rank(model, **flags)[1])


@pytest.mark.parametrize(
    ("name", "prefill", "decode", "kv_dtype"),
    [
        ("dense", ("TP", 2), ("TP", 3), "auto"),
        ("dense", ("TP", 3), ("DP", 2), "fp8"),
        ("qwen3.5", ("TP", 1), ("EP", 2), "fp8"),
        ("v4", ("EP", 2), ("TP", 1), "fp8"),
    ],
)
def test_a_hand_off_between_unlike_layouts_keeps_every_bit(tiny, name, prefill, decode, kv_dtype):
    flags = tiny(name) | GPU | {"reproducible": True, "kv_dtype": kv_dtype}
    requests = [(some_tokens(19), SamplingParams(3, temperature=0.8, seed=5, logprobs=2))]
    expected = LinkedPair(Node(**flags)).serve(requests)
    with (
        open_node(**flags, **MODES[prefill[0]], tp=prefill[1]) as sender,
        open_node(**flags, **MODES[decode[0]], tp=decode[1]) as receiver,
    ):
        pair = LinkedPair(receiver, sender)
        assert pair.serve(requests) == expected
        assert pair.decode.engine.counters.prompt_tokens_computed == 0 < pair.decode.engine.counters.draft_tokens
