"""However a family is served, its text and logprobs are the same bits."""

from dataclasses import replace

import pytest

from tests.support.engines import Engines, Pair, one, prompt, run
from tests.support.tiny_families import FAMILIES, RELEASED, VARIANTS
from twostroke.cluster.messages import Job
from twostroke.cluster.sampling import SamplingParams

LIKE_OTHERS = "qwen3_5_moe_text", "deepseek_v32", "gemma3_text", "gemma4_text", "minimax_m2"  # in what they cache
NAMES = [
    pytest.param(name, marks=[pytest.mark.long] * (name in LIKE_OTHERS))
    for name in (*FAMILIES, *VARIANTS)
    if name not in RELEASED
]
PROMPTS = [prompt(150), prompt(32, seed=1), prompt(1, seed=2)]
PARAMS = SamplingParams(70, temperature=0.7, seed=3, logprobs=2)
REQUESTS = [(tokens, PARAMS) for tokens in PROMPTS]


def texts(answers):
    return [(answer.tokens, answer.logprobs) for answer in answers]


@pytest.fixture(scope="module", params=NAMES)
def served(request, family):
    """A maker of engines, and each request's answer alone, without drafts or a cache."""
    make = Engines(family(request.param)[0], {})
    plain = make(prefix_cache_tokens=0)
    return make, texts([one(plain, *each) for each in REQUESTS])


class Oracle:
    """Drafts the known answer, but for every seventh position. So runs end before, at and after every boundary."""

    def __init__(self, engine, expected):
        executor, step = engine.executor, engine.executor.step
        whole = {tuple(tokens): tokens + answer for tokens, (answer, _) in zip(PROMPTS, expected)}

        def with_drafts(plan):
            for request in engine.requests.values():
                entry = next((each for each in plan.entries if each.slot == request.slot and each.drafts), None)
                if entry:
                    first, tokens = len(request.tokens), whole[tuple(request.job.prompt)] + [3] * 8
                    drafts = [tokens[at] ^ (at % 7 == 0) for at in range(first, first + entry.drafts)]
                    executor.write_tokens(entry.slot, first, [token % 259 for token in drafts])
            return step(replace(plan, drafting=(), depth=0))

        executor.step = with_drafts


@pytest.mark.parametrize("flags", [{"step_tokens": 7}, {"step_tokens": 50, "overlap": "on"}])
def test_in_chunks_and_a_batch_with_its_own_draft_then_from_the_cache(served, flags):
    make, expected = served
    engine = make("auto", 3, **flags)
    assert texts(run(engine, REQUESTS)) == expected
    assert texts(run(engine, REQUESTS)) == expected
    assert engine.counters.prefix_cache_hits >= 128


def test_with_drafts_that_are_accepted_and_rejected_across_boundaries(served):
    make, expected = served
    engine = make("auto", 5)
    if not engine.executor.draft_block:
        engine = make(str(make.model), 5)
    Oracle(engine, expected)
    assert texts(run(engine, REQUESTS)) == expected
    assert 0.5 < engine.counters.accepted_tokens / engine.counters.draft_tokens < 0.9

    # What the drafts left in the cache is right too.
    again = resumed(engine, expected, 60)
    assert (again.tokens, again.logprobs) == (expected[0][0], expected[0][1][60:])
    assert engine.counters.prefix_cache_hits >= len(PROMPTS[0]) + 60 - 128


def resumed(engine, expected, count):
    pair = Pair(engine)
    pair.open(Job("resumed", PROMPTS[0], PARAMS, output=expected[0][0][:count]))
    return pair.finish()[0]


def test_through_a_hand_off_cold_and_warm(served):
    make, expected = served
    decode, prefill = make("auto", 2), make("auto", 2, step_tokens=40)
    for _ in range(2):
        assert texts(run(decode, REQUESTS, prefill)) == expected
    assert decode.counters.prompt_tokens_computed == 0


@pytest.mark.parametrize("count", [1, 10, 43])
def test_on_a_fresh_worker_in_the_middle_of_an_answer(served, count):
    make, expected = served
    answer = resumed(make(), expected, count)
    assert (answer.tokens, answer.logprobs) == (expected[0][0], expected[0][1][count:])


def test_under_preemption(served):
    make, requests = served[0], [(prompt(100, seed), PARAMS) for seed in (7, 8)]
    roomy = make()
    engine = make("auto", 2, kv_tokens=max(256, 3 * roomy.cache.layout.alignment))
    assert texts(run(engine, requests)) == texts(run(roomy, requests))
    assert engine.counters.preemptions


@pytest.mark.parametrize("length", [288, 289, 290])
def test_a_follow_up_computes_little_more_than_its_new_tokens(served, length):
    """Whether it repeats the answer, or drops it with the end of the prompt, as templates do with reasoning."""
    engine, first, new = served[0]("auto", 2), prompt(length, seed=5), prompt(20, seed=6)
    answer = one(engine, first, PARAMS).tokens
    for repeated in (first + answer, first[:-2]):
        before = engine.counters.prompt_tokens_computed
        one(engine, repeated + new, replace(PARAMS, max_tokens=1))
        assert engine.counters.prompt_tokens_computed - before <= len(new) + 128
