"""Sliding windows on real kernels: freeing the pages behind them changes no token and no draft."""

from dataclasses import replace

import pytest

from tests.support.engines import Engines, prompt, run
from tests.support.runners import assert_greedy_but_for_near_ties
from twostroke.cluster.sampling import SamplingParams

GREEDY = SamplingParams(max_tokens=90, logprobs=0)
REQUESTS = [
    (prompt(150), GREEDY),
    (prompt(160), replace(GREEDY, temperature=0.8, seed=1)),
    (prompt(3, seed=2), GREEDY),
    (prompt(150), replace(GREEDY, max_tokens=2, prompt_logprobs=0)),
]


def seen(answers):
    return [(answer.tokens, answer.logprobs, answer.outputs[0].prompt_logprobs) for answer in answers]


@pytest.mark.parametrize("overlap", ["off", "on"])
@pytest.mark.parametrize(("name", "kv_tokens"), [("mistral", 96), ("qwen2", 320)])
def test_a_small_pool_gives_the_text_of_transformers(family, name, kv_tokens, overlap):
    folder, oracle = family(name)
    engines = Engines(folder, {})
    expected = run(engines(prefix_cache_tokens=0), REQUESTS)
    assert assert_greedy_but_for_near_ties(oracle, REQUESTS[0][0], expected[0].tokens, 1e-4) == 0
    small = {"kv_tokens": kv_tokens, "step_tokens": 40, "overlap": overlap}
    decode, prefill = engines("lookup", 3, **small), engines(**small)
    for through in (prefill, None, prefill):
        assert seen(run(decode, REQUESTS, through)) == seen(expected)


def test_a_head_drafts_alike_after_a_hit_a_hand_off_and_neither(family):
    engines, request = Engines(family("mistral")[0], {}), (prompt(150), replace(GREEDY, logprobs=None))
    cold, decode, prefill = (engines("mtp", 3, load_format="dummy", kv_tokens=size) for size in (4096, 256, 256))
    proposals = []
    for engine, through in ((cold, None), (cold, None), (decode, prefill)):
        proposals.append(drafts := [])
        step = type(engine.executor).step

        def watched(plan, executor=engine.executor, drafts=drafts, step=step):
            if plan.drafting:
                drafts.append([executor.propose(plan.drafting, depth) for depth in range(plan.depth)])
            return step(executor, plan)

        engine.executor.step = watched
        run(engine, [request], through)
    assert cold.counters.prefix_cache_hits == 144
    assert len(proposals[0]) > 20 and proposals[0] == proposals[1] == proposals[2]
