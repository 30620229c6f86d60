import contextlib

import psutil
import pytest
import torch
from torch.testing import assert_close

from tests.support.runners import (
    admit,
    draft_logits,
    generate,
    in_every_group,
    logits_of,
    open_runner,
    oracle_greedy,
    oracle_logits,
    pages_of,
    some_tokens,
)
from tests.support.tiny_drafts import write_dspark
from twostroke.cluster.errors import UserError
from twostroke.cluster.settings import Settings
from twostroke.engine.distributed.shards import head_shard
from twostroke.engine.executor.remote import compare_hosts, describe_host
from twostroke.engine.runner.plan import Plan, PlanEntry

TOKENS = some_tokens(50)


@pytest.fixture(scope="module", params=["llama", "deepseek_v3"])
def pair(request, family, tmp_path_factory):
    """A runner of several ranks, one of a single rank, and transformers. Three ranks divide nothing evenly."""
    name = request.param
    folder, oracle = family(name)
    draft = write_dspark(tmp_path_factory.mktemp("dspark"), folder) if name == "llama" else "auto"
    sharded = open_runner(folder, draft, tp=3)
    yield sharded, open_runner(folder, draft), oracle
    sharded.close()
    assert not any(psutil.pid_exists(pid) for pid in sharded.processes.pids)


def test_logits_match_transformers_and_depend_on_neither_the_ranks_nor_the_batch(pair):
    sharded, single, oracle = pair
    whole = logits_of(sharded, TOKENS)
    assert torch.equal(whole, logits_of(single, TOKENS))
    assert_close(whole, oracle_logits(oracle, TOKENS), atol=2e-4, rtol=0)
    assert torch.equal(logits_of(sharded, TOKENS, [1, 16, 3, 30], company=True), whole)


def test_greedy_tokens_match_transformers_with_drafts_on(pair):
    sharded, _, oracle = pair
    assert generate(sharded, TOKENS, 16, drafts=3) == oracle_greedy(oracle, TOKENS, 16)


def test_the_sharded_draft_gives_the_whole_one_s_logits_after_a_copy_of_its_pages(pair):
    found = []
    for runner in pair[:2]:
        admit(runner, 0, TOKENS)
        ((first,),) = runner.step(Plan([PlanEntry(0, len(TOKENS))]))()
        payload = runner.pack(in_every_group(runner, pages_of(0)[:4]), 0)
        admit(runner, 2, [*TOKENS, first], length=len(TOKENS))
        runner.unpack(in_every_group(runner, pages_of(2)[:4]), 2, payload)
        found.append(torch.cat([draft_logits(runner, [2], depth)[0] for depth in range(3)]))
    assert torch.equal(*found)


def test_every_rank_goes_on_from_the_token_that_a_hook_forced(pair):
    sharded, _, oracle = pair
    admit(sharded, 0, TOKENS)

    def force(logits):
        logits.values[:, 77] = 1e3

    assert sharded.step(Plan([PlanEntry(0, len(TOKENS))], before_sampling=force))() == [[77]]
    seen = []
    sharded.step(Plan([PlanEntry(0)], after_sampling=lambda logits: seen.append(logits.values[0].clone())))()
    assert_close(seen[0], oracle_logits(oracle, [*TOKENS, 77])[-1], atol=2e-4, rtol=0)


def test_a_rank_holds_only_its_share(pair):
    sharded, whole, _ = pair
    assert sharded.runner.model.layers[0].mlp.gate_up.outputs == 35 < whole.model.layers[0].mlp.gate_up.outputs
    assert sharded.runner.model.layers[0].attention.heads.queries < whole.model.layers[0].attention.heads.queries
    assert sharded.identity.fingerprint == whole.identity.fingerprint


@pytest.mark.parametrize(("queries", "kv"), [(9, 3), (32, 8), (6, 1), (4, 4), (10, 2)])
def test_every_query_head_is_on_one_rank_with_its_kv_head(queries, kv):
    for ranks in range(1, queries + 1):
        shares = [head_shard(queries, kv, rank, ranks) for rank in range(ranks)]
        assert [head for own, _ in shares for head in own] == list(range(queries))
        for own, own_kv in shares:
            assert len(own) and len(own) % len(own_kv) == 0
            assert {head // (queries // kv) for head in own} == set(own_kv)


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        ("qwen3_5_moe_text", 3),
        pytest.param("deepseek_v4 dspark", 2, marks=pytest.mark.long),
        ("minimax_m2", 2),
        *(pytest.param(name, 3, marks=pytest.mark.long) for name in ("gpt_oss", "glm_moe_dsa", "minimax_m3_vl_text")),
        *(pytest.param(name, 3, marks=pytest.mark.long) for name in ("gemma4_text", "gemma4_text small")),
    ],
)
def test_other_kinds_of_layer(family, name, ranks):
    folder, oracle = family(name)
    with contextlib.closing(open_runner(folder, "auto", tp=ranks)) as sharded:
        assert_close(logits := logits_of(sharded, TOKENS), oracle_logits(oracle, TOKENS), atol=2e-4, rtol=0)
        assert torch.equal(logits, logits_of(open_runner(folder, "auto"), TOKENS))
        assert generate(sharded, TOKENS, 8, drafts=2 * bool(sharded.draft_block)) == oracle_greedy(oracle, TOKENS, 8)


def test_too_many_ranks_are_refused_before_any_starts(tiny_model):
    with pytest.raises(UserError, match="--tp 5 is too many ranks: the model has only 4 attention heads"):
        open_runner(tiny_model, tp=5)


@pytest.mark.parametrize(
    ("kernels", "name", "values", "named"),
    [
        ("gpu", "triton.__version__", ("3.6.0", "3.7.0"), "triton 3.7.0, against gpu/"),
        ("cpu", "twostroke.kernels.cpu.processor.HAS_INT8_DOT", (False, True), "(cpu/float32/vnni"),
        ("cpu", "twostroke.kernels.cpu.processor.BYTE_DOT", ("", "maddubs"), "/int8 inputs, against"),
        ("cpu", "twostroke.kernels.cpu.processor.FAST_BF16_DOT", (False, True), None),  # no use to float32 weights
    ],
)
def test_hosts_are_compared_by_their_arithmetic(tiny_model, monkeypatch, kernels, name, values, named):
    settings, hosts = Settings(model=str(tiny_model), draft="none", kernels=kernels, device="cpu", threads=1), []
    describe_host(settings, 0)  # the kernels must be imported with this processor's own features
    for value in values:
        monkeypatch.setattr(name, value)
        hosts.append(describe_host(settings, 0))
    differing = compare_hosts(*hosts)
    assert differing.startswith("arithmetic") and named in differing if named else not differing
