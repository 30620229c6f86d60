"""Every parallel layout gives the bits of a single rank: in steps, across the hand-off, and through the tiers."""

import contextlib
import functools
import shutil
import time
from collections import Counter

import pytest
import torch
from torch.testing import assert_close

from tests.support.clusters import wait_for
from tests.support.layouts import (
    MODES,
    PLAIN,
    LinkedPair,
    Node,
    open_node,
    round_rows_alike,
    run_in_other_ranks,
    write_tiny,
)
from tests.support.runners import admit, generate, logits_of, open_runner, oracle_logits, some_tokens
from tests.support.tiny_drafts import write_dspark, write_eagle3
from tests.support.tiny_families import edit_config
from twostroke.cluster.errors import UserError
from twostroke.cluster.settings import Settings
from twostroke.engine.kv_cache.tiers import loading
from twostroke.engine.loader.inspection import inspect
from twostroke.engine.runner.plan import Plan, PlanEntry

MODELS = ("dense", "qwen3.5", "v4")
OTHERS = ("deepseek_v32", "gpt_oss", "gemma4_text", "minimax_m3_vl_text")
TOKENS = some_tokens(40)


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """tiny(name) gives the model's settings, and what one rank with no hand-off answers."""

    @functools.cache
    def made(name):
        flags = write_tiny(tmp_path_factory.mktemp("layouts"), name)
        return flags, LinkedPair(Node(**flags)).both_rounds()

    return made


def sent_bytes(pair):
    return pair.prefill.transfer_counters["kv_transfer_bytes"]


@pytest.mark.parametrize(
    ("name", "mode"), [long(name, mode) for name in MODELS for mode in MODES if name != "dense" or "EP" not in mode]
)
def test_any_sizes_give_the_same_bits_and_send_the_same_bytes(tiny, name, mode):
    flags, expected = tiny(name)
    with contextlib.ExitStack() as stack:
        one, other, two, twin, four = (
            stack.enter_context(open_node(**flags, **MODES[mode], tp=ranks)) for ranks in (1, 1, 2, 2, 4)
        )
        pairs = []
        for prefill, decode in ((one, other), (two, twin), (one, two), (two, four), (four, one)):
            pairs.append(LinkedPair(decode, prefill))
            assert pairs[-1].both_rounds() == expected
            assert pairs[-1].decode.engine.counters.prompt_tokens_computed == 0
            assert pairs[-1].decode.engine.counters.draft_tokens > 0
        assert len(set(map(sent_bytes, pairs))) == 1


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("v4", ("EP", 2), ("DP+EP", 2)),
        long("qwen3.5", ("DP", 2), ("TP", 3)),
        long("dense", ("TP", 2), ("EP", 3)),
        *(long(name, ("TP", 3), ("DP+EP", 2)) for name in OTHERS),
        *(long(name, ("EP", 2), ("DP", 3)) for name in OTHERS),
    ],
)
def test_unlike_layouts_hand_off_to_each_other_and_share_a_store(tiny, tmp_path, monkeypatch, name, first, second):
    def entries(folder):
        return {path.name: path.read_bytes() for path in folder.glob("twostroke-kv/*/*")}

    monkeypatch.setattr(loading, "SLACK_SECONDS", 60)  # or on a busy machine, loading would give way
    flags, expected = tiny(name)
    LinkedPair(Node(**flags, kv_store=str(tmp_path / "single"))).both_rounds()
    stored = flags | {"kv_store": str(tmp_path / "shared")}
    with (
        open_node(**stored, **MODES[first[0]], tp=first[1]) as one,
        open_node(**stored, **MODES[second[0]], tp=second[1], overlap="on") as other,
    ):
        for prefill, decode in ((one, other), (other, one)):
            prefill.connector.disconnect(decode.connector.addresses)  # a link goes one way
            pair = LinkedPair(decode, prefill)
            assert pair.both_rounds() == expected
            loaded = pair.prefill.tiers.stats["folder"].hit_tokens
            assert loaded >= 500 if prefill is other else loaded == 0
        pair = LinkedPair(one)
        assert pair.both_rounds() == expected and pair.decode.tiers.stats["folder"].hit_tokens >= 500
    single, shared = entries(tmp_path / "single"), entries(tmp_path / "shared")
    common = single.keys() & shared.keys()  # they may keep other snapshots
    assert len(common) > 0.7 * len(single) and all(single[key] == shared[key] for key in common)


@pytest.mark.long
@pytest.mark.parametrize("name", MODELS)
def test_int8_kv_crosses_between_unlike_layouts(tiny, name):
    flags, exact = tiny(name)[0] | {"kv_dtype": "int8"}, tiny(name)[1]
    single = Node(**flags)
    expected = LinkedPair(single).both_rounds()
    assert expected != exact
    with open_node(**flags, **MODES["EP"], tp=3) as three, open_node(**flags, tp=2) as two:
        for prefill, decode in ((three, two), (two, single)):
            assert LinkedPair(decode, prefill).both_rounds() == expected


@pytest.mark.long
def test_no_data_parallel_rank_takes_more_than_the_cap_while_its_worker_is_busy(tiny, tmp_path, monkeypatch):
    code = "from twostroke.engine.executor import pieces; pieces.LEAST_BYTES_IN_FLIGHT = 1"
    run_in_other_ranks(code, tmp_path, monkeypatch)  # so their cap is one step's KV
    flags, requests = tiny("dense")[0], [(some_tokens(400, seed), PLAIN[0][1]) for seed in range(4)]
    prefill = Node(**flags)
    expected = LinkedPair(prefill).serve(requests)
    with open_node(**flags, **MODES["DP"], tp=2) as decode:
        pair, sent = LinkedPair(decode, prefill), Counter()
        on_transfer = pair.prefill.on_transfer

        def count(event):
            sent[pair.ranks[event.chunk.request]] += event.size
            on_transfer(event)

        pair.prefill.on_transfer, pair.workers = count, [pair.prefill]
        pair.submit(requests)
        wait_for(lambda: pair.step() or (pair.prefill.engine.idle and len(pair.prefill.held()) <= 2), interval=0.001)
        cap = decode.executor.layout.crossing_bytes(decode.executor.limits.rows)
        wait_for(lambda: pair.step() or (sent[1] >= cap and sent[0] > 8 * cap), interval=0.001)
        time.sleep(0.5)  # for any more to show
        pair.step()
        assert sent[1] < 2.2 * cap
        pair.workers.insert(0, pair.decode)
        assert pair.wait(len(requests)) == expected


@pytest.mark.long
@pytest.mark.parametrize("name", ["qwen3.5", "v4"])
def test_a_rank_of_four_holds_a_quarter(tiny, name):
    def measure(runner):
        experts = [layer.mlp.experts for layer in runner.model.layers]
        pools = sum(cache.tensor[1:].nbytes for cache in runner._storage.caches.values())
        return pools, sum(each.gate_up.nbytes + each.down.nbytes for each in experts), len(experts[0].down.data)

    flags = tiny(name)[0] | {"kv_tokens": 2**18, "max_running": 256}
    whole = measure(Node(**flags).executor)
    with open_node(**flags, **MODES["DP+EP"], tp=4) as node:
        shares = [own / every for own, every in zip(measure(node.executor.runner), whole, strict=True)]
        print(f"\n{name}: a rank has {shares[0]:.3f} of the KV, and {shares[1]:.3f} of the experts' bytes")
        assert shares[0] == pytest.approx(0.25, abs=0.01) and shares[1:] == [0.25, 0.25]
        pair = LinkedPair(node)
        pair.serve([(some_tokens(200, seed), PLAIN[0][1]) for seed in range(16)])
        cached = [pools[0].cached for pools in pair.decode.engine.cache._pools]
        assert len(set(cached)) == 1 and cached[0] > 0


@pytest.mark.long
def test_the_planners_drive_data_parallel_ranks(tiny):
    flags, expected = tiny("v4")
    single = Node(**flags, draft_length="auto").executor
    with open_node(**flags, **MODES["DP"], tp=3, draft_length="auto") as node:
        assert LinkedPair(node).both_rounds() == expected

        found = []
        for executor in (single, node.executor):
            for slot in range(4):
                admit(executor, slot, some_tokens(20, slot))
            executor.step(Plan([PlanEntry(slot, 20) for slot in range(4)]))()
            confidences = [executor.propose([3, 0, 1], depth) for depth in range(3)]
            drafts = [executor.read_tokens(slot, 21, 3) for slot in (3, 0, 1)]
            entries = [PlanEntry(0, 1, 3, most=3), PlanEntry(3, 1, 0, most=3)]  # one rank's, so the deal is the same
            runs = executor.step(Plan(entries, [0, 3], 3))()
            found.append((confidences, drafts, runs, entries))
        assert found[0] == found[1] and found[0][3][1].confidences


@pytest.mark.long
@pytest.mark.parametrize("kind", ["eagle3", "dspark", "model", "lookup"])
def test_other_drafts_propose_the_same_on_data_parallel_ranks(family, tmp_path, kind):
    folder, draft = family("qwen3_moe")[0], kind
    if kind == "eagle3":
        draft = write_eagle3(tmp_path, folder, "speculators", eagle_aux_hidden_state_layer_ids=[0, 1, 2])
    elif kind != "lookup":
        draft = write_dspark(tmp_path, folder) if kind == "dspark" else folder  # which is always right
    found = []
    for layout in ({}, MODES["DP+EP"] | {"tp": 2}):
        with open_node(model=str(folder), draft=str(draft), **layout) as node:
            pair = LinkedPair(node)
            found.append((pair.both_rounds(), pair.decode.engine.counters.accepted_per_position))
    assert found[0] == found[1] and (kind != "model" or all(found[0][1]))


@pytest.mark.long
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("reproducible", [False, True])
def test_the_gpu_s_exchanges_in_graphs(family, tmp_path, monkeypatch, mode, reproducible):
    """On Triton's interpreter, which captures a step at its fourth run."""
    if reproducible:
        round_rows_alike(tmp_path, monkeypatch)
    (folder, oracle), chunks = family("qwen3_5_moe_text"), [2] * 6
    flags = {"kernels": "gpu", "reproducible": reproducible}
    with contextlib.closing(open_runner(folder, **flags, **MODES[mode], tp=2)) as executor:
        logits = logits_of(executor, TOKENS[:12], chunks)
        assert len(executor.kernels.graphs) > 0
    assert_close(logits, oracle_logits(oracle, TOKENS[:12]), atol=2e-4, rtol=0)
    if reproducible:
        assert torch.equal(logits, logits_of(open_runner(folder, **flags), TOKENS[:12], [12]))


def test_limits_and_sizes_follow_the_layout(tiny):
    def first_rank(**flags):
        return inspect(Settings(**tiny("v4")[0], **flags)).rank

    single, replica = first_rank(), first_rank(tp=8, **MODES["DP+EP"])
    assert replica.kv_bytes_per_token == single.kv_bytes_per_token
    assert first_rank(tp=4).weight_bytes < replica.weight_bytes < single.weight_bytes
    with pytest.raises(UserError, match="--tp 8 is too many ranks: the model has only 4 groups of attention heads"):
        first_rank(tp=8, **MODES["EP"])
    with pytest.raises(UserError, match="--tp 9 is too many ranks: the model has only 8 routed experts"):
        first_rank(tp=9, **MODES["DP+EP"])


def test_a_longer_dspark_block_is_that_of_a_checkpoint_which_has_it(tiny, tmp_path):
    folder, found = tiny("v4")[0]["model"], []
    edit_config(shutil.copytree(folder, tmp_path / "six"), dspark_block_size=6)
    for model in (folder, tmp_path / "six"):
        runner = open_runner(model, "auto", draft_length=6)
        generate(runner, TOKENS, 1)
        found.append([runner.propose([0], depth) for depth in range(6)])
    assert found[0] == found[1]
