"""Penalties, logprobs and grammars: right by a plain reference, and the same with drafts on, off and after a replay."""

import json
import re
from collections import Counter
from dataclasses import replace

import pytest
import torch
from llguidance import LLMatcher

from tests.support.engines import one, prompt, run
from twostroke.cluster.messages import Job, Output
from twostroke.cluster.sampling import SamplingParams, unpack_logprobs
from twostroke.text.tokenizer import load_tokenizer

EOS = 2
PROMPT = prompt(6) * 6
BASE = SamplingParams(max_tokens=30, logprobs=3)
SHAPED = [
    BASE,
    replace(BASE, frequency_penalty=1.5),
    replace(BASE, frequency_penalty=-0.4, presence_penalty=0.7),
    replace(BASE, repetition_penalty=1.3),
    replace(BASE, logit_bias=((7, 3.5), (9, 4.0)), frequency_penalty=0.3, repetition_penalty=0.9),
    replace(BASE, logit_bias=((EOS, 100.0),), stop_token_ids=(EOS,), min_tokens=11),
]
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "tags": {"type": "array", "items": {"enum": ["a", "b"]}, "maxItems": 3}},
    "required": ["ok", "tags"],
    "additionalProperties": False,
}
PATTERN = r"[ -~]{20,40}\n[0-9]{2}"
GRAMMARS = [
    LLMatcher.grammar_from_json_schema(SCHEMA, overrides={"whitespace_flexible": False}),
    LLMatcher.grammar_from_regex(PATTERN),
]
CONSTRAINED = [
    SamplingParams(80, temperature=1.0, seed=seed, stop_token_ids=(EOS,), grammar=grammar, logprobs=1)
    for seed in range(3)
    for grammar in GRAMMARS
]


@pytest.fixture(scope="module")
def oracle(engines):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(engines.model).requires_grad_(False)
    return lambda tokens: model(torch.tensor([tokens])).logits[0]


@pytest.fixture(scope="module")
def plain(engines):
    engine = engines()
    return [one(engine, PROMPT, params) for params in SHAPED + CONSTRAINED]


def reference_token(logits, output, params):
    logits = logits.tolist()
    for token, bias in params.logit_bias:
        logits[token] += bias
    for token in set(PROMPT + output):
        logits[token] *= 1 / params.repetition_penalty if logits[token] > 0 else params.repetition_penalty
    for token, count in Counter(output).items():
        logits[token] -= count * params.frequency_penalty + params.presence_penalty
    banned = params.stop_token_ids if len(output) < params.min_tokens else ()
    return max((token for token in range(len(logits)) if token not in banned), key=logits.__getitem__)


@pytest.mark.parametrize("index", range(len(SHAPED)))
def test_tokens_and_logprobs_follow_a_plain_reference(oracle, plain, index):
    params, answer = SHAPED[index], plain[index]
    rows = oracle(PROMPT + answer.tokens)[len(PROMPT) - 1 : -1]
    assert answer.tokens == [reference_token(row, answer.tokens[:at], params) for at, row in enumerate(rows)]
    assert len(answer.tokens) == (12 if params.min_tokens else 30)
    for token, entry, row in zip(answer.tokens, answer.logprobs, rows.log_softmax(dim=1), strict=True):
        assert entry.logprob == pytest.approx(row[token].item(), abs=1e-3)
        assert [token for token, _ in entry.top] == row.topk(3).indices.tolist()


@pytest.mark.parametrize(
    "draft, length, overlap, remote",
    [("head", 4, "off", True), ("head", 4, "on", False), ("head", "auto", "off", False), ("lookup", 4, "on", False)],
)
def test_drafts_change_nothing(engines, plain, draft, length, overlap, remote):
    engine = engines(draft, length, overlap=overlap)
    requests = [(PROMPT, params) for params in SHAPED + CONSTRAINED]
    answers = run(engine, requests, engines(draft, length) if remote else None)
    assert [(a.tokens, a.logprobs) for a in answers] == [(a.tokens, a.logprobs) for a in plain]
    if (draft, length) == ("head", 4):
        assert sum(output.accepted for answer in answers[len(SHAPED) :] for output in answer.outputs) > 0


def test_a_replay_goes_on_as_the_first_attempt_would_have(engines, plain):
    engine = engines("head", 4)
    for params, answer in zip(SHAPED + CONSTRAINED, plain, strict=True):
        engine.add(Job("replay", PROMPT, params, answer.tokens[:7]))
        outputs = []
        while engine.requests:
            outputs += [event for _, event in engine.step() if isinstance(event, Output)]
        assert outputs[0].position == 7
        assert [token for output in outputs for token in output.tokens] == answer.tokens[7:]
        assert [entry for output in outputs for entry in output.logprobs] == answer.logprobs[7:]


def test_constrained_answers_are_in_their_language(engines, plain):
    tokenizer = load_tokenizer(engines.model)
    for params, answer in zip(CONSTRAINED, plain[len(SHAPED) :], strict=True):
        assert answer.finish == "stop"
        text = tokenizer.decode(answer.tokens[:-1])
        if params.grammar == GRAMMARS[1]:
            assert re.fullmatch(PATTERN, text)
        else:
            value = json.loads(text)
            assert isinstance(value["ok"], bool) and len(value["tags"]) <= 3 and set(value["tags"]) <= {"a", "b"}


def test_min_tokens_holds_within_a_grammar_but_not_past_its_end(engines):
    eager = SamplingParams(40, stop_token_ids=(EOS,), logit_bias=((EOS, 100.0),), min_tokens=6)
    for pattern, length in (("a{2,20}", 6), ("a{2,4}", 4)):
        answer = one(engines("head", 3), PROMPT, replace(eager, grammar=LLMatcher.grammar_from_regex(pattern)))
        assert (len(answer.tokens), answer.finish) == (length + 1, "stop")


def test_a_bad_grammar_fails_alone(engines, plain):
    bad, good = run(engines("head", 3), [(PROMPT, replace(BASE, grammar="start: missing")), (PROMPT, BASE)])
    assert "grammar" in bad.failure
    assert good.tokens == plain[0].tokens


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_prompt_logprobs_are_whole_across_chunks_cache_and_hand_off(engines, oracle, max_tokens):
    tokens, params = prompt(150), SamplingParams(max_tokens, prompt_logprobs=2)
    engine = engines("head", 3)
    cold, warm = one(engine, tokens, params), one(engine, tokens, params)
    remote = one(engines("head", 3), tokens, params, engines("head", 3, step_tokens=23))
    scores = cold.outputs[0].prompt_logprobs
    assert scores == warm.outputs[0].prompt_logprobs == remote.outputs[0].prompt_logprobs
    expected = oracle(tokens).log_softmax(dim=1)[range(149), tokens[1:]]
    assert [entry.logprob for entry in unpack_logprobs(scores)] == pytest.approx(expected.tolist(), abs=1e-3)
    assert len(cold.tokens) == max_tokens and cold.tokens == warm.tokens == remote.tokens
