"""The engine on a tiny model: the text depends on the request alone, and a run is cut exactly."""

from dataclasses import replace

import pytest
import torch

from tests.support.engines import Pair, one, prompt, run
from twostroke.cluster.messages import Job, PrefillHere
from twostroke.cluster.sampling import SamplingParams
from twostroke.engine.offline import generate

GREEDY = SamplingParams(max_tokens=40)
REQUESTS = [
    (prompt(1), GREEDY),
    (prompt(16), replace(GREEDY, temperature=0.7, seed=1)),
    (prompt(50), GREEDY),
    (prompt(48), replace(GREEDY, temperature=1.0, top_k=20, top_p=0.9, seed=2)),
    (prompt(5, seed=3) * 7, GREEDY),
    (prompt(90, seed=4), replace(GREEDY, temperature=0.3, min_p=0.1, seed=2, choice=1)),
]


def texts(answers):
    return [answer.tokens for answer in answers]


@pytest.fixture(scope="module")
def expected(engines):
    engine = engines(prefix_cache_tokens=0)
    return [one(engine, *request).tokens for request in REQUESTS]


def test_greedy_text_is_that_of_transformers(engines, expected):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(engines.model)
    with torch.no_grad():
        logits = model(torch.tensor([REQUESTS[2][0] + expected[2]])).logits[0]
    assert logits[49:-1].argmax(dim=1).tolist() == expected[2]


@pytest.mark.parametrize("overlap", ["off", "on"])
@pytest.mark.parametrize(
    "draft, length",
    [("none", 0), ("head", 3), ("head", "1-2:6,3-4:2,5-:0"), ("head", "auto"), ("lookup", 4), ("lookup", "auto")],
)
def test_text_is_the_same_for_any_draft_cold_or_warm(engines, expected, draft, length, overlap):
    engine = engines(draft, length, overlap=overlap, step_tokens=40)
    assert texts(run(engine, REQUESTS)) == expected
    warm = run(engine, REQUESTS)
    assert texts(warm) == expected
    assert [answer.outputs[0].cached_tokens for answer in warm] == [0, 16, 48, 48, 32, 80]
    if length in (3, 4):
        assert engine.counters.accepted_tokens > 0


@pytest.mark.parametrize("overlap", ["off", "on"])
def test_hand_off_keeps_text_and_acceptance(engines, expected, overlap):
    alone, decode, prefill = engines("head", 3), engines("head", 3, overlap=overlap), engines("head", 3, step_tokens=24)
    run(alone, REQUESTS)
    assert texts(run(decode, REQUESTS, prefill)) == expected
    assert decode.counters.prompt_tokens_computed == 0
    if overlap == "off":
        assert decode.counters.accepted_per_position == alone.counters.accepted_per_position
    assert texts(run(decode, REQUESTS, prefill)) == expected


@pytest.mark.parametrize("overlap, remote", [("off", False), ("on", False), ("off", True)])
def test_preempted_requests_finish_with_their_text(engines, expected, overlap, remote):
    engine = engines("head", 3, kv_tokens=144, overlap=overlap)
    assert texts(run(engine, REQUESTS, engines("head", 3) if remote else None)) == expected
    assert engine.counters.preemptions > 0


@pytest.mark.parametrize("length", [4, "auto"])
def test_a_request_can_fix_its_own_length(engines, expected, length):
    tokens, params = REQUESTS[2]
    own = [(tokens, replace(params, draft_length=drafts)) for drafts in (0, 2, 99, None)]
    engine = engines("head", length)
    answers = run(engine, own)
    assert texts(answers) == [expected[2]] * 4
    used = [{output.drafted for output in answer.outputs[1:]} for answer in answers]
    assert used[:3] == [{0}, {2}, {engine.policy.longest}]


def test_a_reservation_can_be_finished_here_after_part_of_a_transfer(engines, expected):
    pair = Pair(engines("head", 3), engines("head", 3, step_tokens=40))
    pair.open(Job("r", *REQUESTS[5]))
    pair.route()
    pair.step()
    pair.deliver()
    pair.decode.step()
    pair.prefill.engine.cancel("r")
    pair.decode.handle(PrefillHere("r", 0))
    assert pair.finish()[0].tokens == expected[5]
    assert pair.decode.engine.counters.prompt_tokens_computed == 90 - 32


def test_a_first_token_that_stops_hands_nothing_on(engines, expected):
    decode = engines("head", 3)
    params = replace(GREEDY, stop_token_ids=(expected[2][0],))
    answer = one(decode, REQUESTS[2][0], params, engines("head", 3))
    assert (answer.tokens, answer.finish) == (expected[2][:1], "stop")
    assert decode.counters.generation_tokens == 0


@pytest.mark.parametrize("overlap", ["off", "on"])
def test_every_cut_inside_a_run_is_exact(engines, expected, overlap):
    engine = engines("head", 6, overlap=overlap)
    tokens, full = REQUESTS[2][0], expected[2]
    assert max(len(output.tokens) for output in one(engine, tokens, GREEDY).outputs) >= 4
    for count in range(1, len(full)):
        capped = one(engine, tokens, replace(GREEDY, max_tokens=count))
        assert (capped.tokens, capped.finish) == (full[:count], "length")
    for token in set(full):
        stopped = one(engine, tokens, replace(GREEDY, stop_token_ids=(token,), logprobs=0))
        assert (stopped.tokens, stopped.finish) == (full[: full.index(token) + 1], "stop")
        assert len(stopped.logprobs) == len(stopped.tokens)


@pytest.mark.parametrize("limit", [{"max_model_len": 64}, {"kv_tokens": 64}])
@pytest.mark.parametrize("overlap", ["off", "on"])
def test_drafts_never_move_the_end_of_the_context(engines, limit, overlap):
    plain, engine = engines(), engines("head", 4, overlap=overlap, **limit)
    assert engine.max_length == 64
    for length in (40, 59, 62, 63):
        answer = one(engine, prompt(length), GREEDY)
        assert answer.finish == "length"
        assert answer.tokens == one(plain, prompt(length), GREEDY).tokens[: 64 - length]
    assert "holds 64" in one(engine, prompt(64), GREEDY).failure


@pytest.mark.parametrize("length", [1025, 5000])
def test_long_prompts_work_with_drafts(engines, length):
    flags = {"max_model_len": 8192, "kv_tokens": 8192}
    request = (prompt(length), SamplingParams(max_tokens=12))
    assert one(engines("head", 3, **flags), *request).tokens == one(engines(**flags), *request).tokens


def kv_of(engine, tokens):
    """Every layer's pages, the draft's among them, then the hidden state. The prompt must fill its pages."""
    request = engine.add(Job("kv", tokens, GREEDY), prefill_only=True)
    while not engine.idle:
        engine.step()
    pages = list(engine.cache.pages_of(request.kv, engine.cache.segments(request.kv, 0, len(tokens))))
    assert [len(own) for _, own in pages] == [len(tokens) // 16] * 2
    payload = engine.executor.pack(pages, request.slot)
    engine.cancel("kv")
    return payload


@pytest.mark.parametrize("chunk", [16, 7])
def test_draft_kv_is_the_same_across_chunk_edges(engines, chunk):
    whole = kv_of(engines("head", 3), prompt(64))
    assert torch.equal(kv_of(engines("head", 3, step_tokens=chunk), prompt(64)), whole)


def test_draft_kv_and_proposals_after_a_prefix_hit_match_a_cold_run(engines):
    first, second = prompt(32) + prompt(16, seed=1), prompt(32) + prompt(16, seed=2)
    warm = engines("head", 3)
    kv_of(warm, first)
    assert torch.equal(kv_of(warm, second), kv_of(engines("head", 3), second))
    assert warm.counters.prefix_cache_hits == 32
    runs = [[output.tokens for output in one(engine, second, GREEDY).outputs] for engine in (warm, engines("head", 3))]
    assert runs[0] == runs[1]


@pytest.mark.parametrize("draft, length", [("head", 4), ("head", 0), ("useless", 4), ("head", "auto")])
def test_pages_cached_while_decoding_hold_what_a_prefill_would(engines, draft, length):
    warm = engines(draft, length)
    history = (prompt(10) + one(warm, prompt(10), replace(GREEDY, max_tokens=60)).tokens)[:64]
    assert torch.equal(kv_of(warm, history), kv_of(engines(draft, length), history))
    assert warm.counters.prefix_cache_hits == 64


def test_equal_prompts_that_arrive_together_are_computed_once(engines):
    engine = engines()
    run(engine, [(prompt(70), replace(GREEDY, choice=choice)) for choice in range(4)])
    assert engine.counters.prompt_tokens_computed == 70 + 3 * 6


def test_bad_requests_fail_alone(engines, expected):
    bad = [([], GREEDY), ([259], GREEDY), ([-1], GREEDY), ([5], replace(GREEDY, logit_bias=((259, 1.0),)))]
    *failed, good = run(engines("head", 3), [*bad, REQUESTS[2]])
    assert all(answer.failure for answer in failed)
    assert good.tokens == expected[2]


def test_offline_generation_survives_preemption(engines, expected):
    answers = dict(generate(engines(kv_tokens=160), *zip(*REQUESTS, strict=True)))
    assert [answers[index] for index in range(len(REQUESTS))] == expected


@pytest.mark.parametrize("draft, length, golden", [("useless", 3, 3.01), ("useless", 6, 3.77), ("lookup", 6, 3.77)])
def test_synthetic_acceptance_averages_the_golden_cell(engines, draft, length, golden):
    engine = engines(draft, length, acceptance="golden", golden_model="deepseek-v4-pro-0813", thinking="on")
    answers = run(engine, [(prompt(8, seed), SamplingParams(max_tokens=250)) for seed in range(32)])
    counters = engine.counters
    assert counters.drafts >= 2000
    assert 1 + counters.accepted_tokens / counters.drafts == pytest.approx(golden, rel=0.02)
    assert counters.accepted_tokens == pytest.approx(sum(o.accepted for a in answers for o in a.outputs), rel=0.02)
