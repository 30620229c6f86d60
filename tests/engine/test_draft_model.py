"""A smaller model as the draft. transformers is the oracle for its logits, however late its KV is written."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from tests.support.engines import Engines, one, prompt, run
from tests.support.runners import admit, draft_logits, in_every_group, open_runner, oracle_logits, pages_of, some_tokens
from tests.support.tiny_families import edit_tensors, load_oracle, write_family
from twostroke.checkpoint.config import Checkpoint
from twostroke.cluster.errors import UserError
from twostroke.cluster.sampling import SamplingParams
from twostroke.cluster.settings import Settings
from twostroke.decode.engine import make_decode_engine
from twostroke.deploy.checks import fetch_model
from twostroke.engine.loader import model_config
from twostroke.engine.runner.plan import NOT_READY, Plan, PlanEntry
from twostroke.golden.lookup import resolve

PROMPT = some_tokens(21)


@pytest.fixture(scope="module")
def target(family):
    return family("llama")[0]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("small"), "qwen2", hidden_size=32, use_sliding_window=False)


def step(runner, tokens, drafts=0, by="head"):
    if by == "lookup":
        runner.propose([0], 0)
        runner.write_tokens(0, len(tokens), [7] * drafts)
    own = [0] if drafts and by == "head" else []
    tokens += runner.step(Plan([PlanEntry(0, 1, drafts)], own, drafts * len(own)))()[0]


def prefilled(runner):
    admit(runner, 0, PROMPT)
    runner.step(Plan([PlanEntry(0, 12, sample=False)]))()
    return PROMPT + runner.step(Plan([PlanEntry(0, 9)]))()[0]


def assert_drafts_as_transformers(runner, tokens, oracle):
    while runner.propose([0], 0) == [NOT_READY]:
        pass
    for depth in range(3):
        logits, _ = draft_logits(runner, [0], depth)
        known = tokens + runner.read_tokens(0, len(tokens), depth)
        assert_close(logits[0], oracle_logits(oracle, known)[-1], atol=3e-4, rtol=0)


HISTORIES = {
    "after the prompt": [],
    "drafting in every step": [(3, "head")] * 4,
    "one step without": [(2, "head"), (0, "head")],
    "more steps without than a step has rows": [(0, "head")] * 30,
    "lookup in its place": [(2, "head"), (3, "lookup"), (2, "lookup")],
}


@pytest.mark.parametrize("history", HISTORIES)
@pytest.mark.parametrize("itself", [False, True], ids=["smaller", "always accepted"])
def test_its_logits_are_those_of_transformers(target, small, history, itself):
    draft = target if itself else small
    runner = open_runner(target, draft, step_tokens=13)
    tokens = prefilled(runner)
    for drafts, by in HISTORIES[history]:
        step(runner, tokens, drafts, by)
    assert_drafts_as_transformers(runner, tokens, load_oracle(draft))


def test_it_runs_no_row_for_a_request_that_does_not_draft_and_none_twice_for_one_that_does(target, small, monkeypatch):
    runner = open_runner(target, small, kernels="reference", step_tokens=13)
    tokens, rows, extend = prefilled(runner), [], runner.draft.extend
    monkeypatch.setattr(runner.draft, "extend", lambda *given: rows.append(len(given[0])) or extend(*given))
    for drafts in [0] * 30:
        step(runner, tokens, drafts)
    assert rows == []
    assert [runner.propose([0], 0) == [NOT_READY] for _ in range(3)] == [True, True, False]
    for drafts in [2] * 5:
        step(runner, tokens, drafts)
    assert rows == [13, 13, 4]


def test_a_prompts_last_row_is_written_before_its_pages_move_even_if_it_came_alone(target, small):
    sender, receiver = open_runner(target, small), open_runner(target, small)
    admit(sender, 0, PROMPT)
    sender.step(Plan([PlanEntry(0, 20, sample=False)]))()
    tokens = PROMPT + sender.step(Plan([PlanEntry(0, 1)]))()[0]
    admit(receiver, 0, tokens, length=21, write_from=21)
    pages = in_every_group(sender, pages_of(0))
    receiver.unpack(pages, None, sender.pack(pages, None))
    assert_drafts_as_transformers(receiver, tokens, load_oracle(small))


def test_a_draft_with_a_window_never_falls_behind_it(target, family):
    runner = open_runner(target, family("mistral")[0], step_tokens=13)
    tokens = prefilled(runner)
    for _ in range(40):
        step(runner, tokens)
    assert runner.propose([0], 0) != [NOT_READY]
    assert_drafts_as_transformers(runner, tokens, family("mistral")[1])


def test_a_head_that_calls_itself_a_model_is_refused_by_the_launcher(target, small, tmp_path):
    edit_tensors(head := shutil.copytree(small, tmp_path / "head"), lambda tensors: tensors.pop("model.norm.weight"))
    with pytest.raises(UserError, match="is not a draft that is supported"):
        model_config.read_model_config(Settings(model=str(target), draft=str(head)), Checkpoint.open(target))


def test_its_kv_comes_with_a_hand_off_and_from_the_prefix_cache(target):
    """The target as its own draft is always right, but only with all its KV."""
    engines, params = Engines(target, {}), SamplingParams(13)
    decode = engines(target, 3)
    for prefill in (engines(target, 3, step_tokens=23), None):
        outputs = one(decode, prompt(70), params, prefill).outputs
        assert [output.accepted for output in outputs] == [0, 3, 3, 3]
    assert outputs[0].cached_tokens == 64


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_the_text_depends_on_neither_the_draft_the_batch_nor_the_topology(target, small, quantize):
    engines = Engines(target, {})
    requests = [(prompt(5 + 9 * i, i), SamplingParams(20, 0.8 * (i % 2), seed=i)) for i in range(5)]
    plain = engines(quantize=quantize)
    expected = [one(plain, *request).tokens for request in requests]
    for length, flags in [(3, {}), ("auto", {}), (2, {"overlap": "on", "draft_quantize": "int4"})]:
        decode, prefill = (engines(small, length, quantize=quantize, **flags) for _ in range(2))
        assert [answer.tokens for answer in run(decode, requests, prefill)] == expected
        assert decode.counters.draft_tokens or length == "auto"


def test_on_two_ranks(target, small):
    executor = open_runner(target, small, tp=2)
    try:
        tokens = prefilled(executor)
        for drafts in (2, 0, 0):
            step(executor, tokens, drafts)
        assert_drafts_as_transformers(executor, tokens, load_oracle(small))
    finally:
        executor.close()


@pytest.mark.parametrize("rows", [200, 300])
def test_tables_may_be_padded_differently(target, tmp_path, rows):
    runner = open_runner(target, write_family(tmp_path, "qwen3", vocab_size=rows))
    admit(runner, 0, [258, 3, 250])
    runner.step(Plan([PlanEntry(0, 3)]))()
    logits, _ = draft_logits(runner, [0], 0)
    assert torch.isfinite(logits[0]).sum() == min(rows, 259)


def test_another_vocabulary_is_refused(target, small, tmp_path):
    file = shutil.copytree(small, tmp_path / "other") / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    tokenizer["model"]["vocab"] |= {"a": tokenizer["model"]["vocab"]["b"], "b": tokenizer["model"]["vocab"]["a"]}
    file.write_text(json.dumps(tokenizer))
    with pytest.raises(UserError, match="has another vocabulary"):
        open_runner(target, file.parent)


@pytest.mark.parametrize("available", [True, False])
def test_auto_takes_the_sibling_that_the_table_names(target, small, tmp_path, monkeypatch, caplog, available):
    def download(name, weights):
        assert "downloading owner/small" in caplog.text
        if not available:
            raise UserError("downloading it failed")
        return small

    row = {"model": target.name, "draft": "owner/small", "thinking": False, "lengths": {1: 1.7}}
    (tmp_path / "table.yaml").write_text(json.dumps({"version": 1, "rows": [row]}))
    monkeypatch.setattr(model_config, "resolve", download)
    settings = Settings(model=str(target), golden_table=str(tmp_path / "table.yaml"))
    found = model_config.read_model_config(settings, Checkpoint.open(target))
    assert found.draft_kind == ("model" if available else "lookup")
    assert ("drafting by lookup" in caplog.text) != available
    assert fetch_model(settings, weights=True).draft == ("auto" if available else "lookup")
    for draft in ("auto", "owner/small", "/a/copy/of/Small"):
        assert resolve(replace(settings, draft=draft)).prior() == {1: 1.7}
    priors = []
    monkeypatch.setattr("twostroke.decode.engine._policy", lambda _, __, golden, ___: priors.append(golden.prior()))
    make_decode_engine(replace(settings, kernels="reference"))
    assert priors == [{1: 1.7} if available else {}]
