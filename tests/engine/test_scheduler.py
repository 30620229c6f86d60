"""Seeded random traffic through the real engine and scheduler, on a runner that checks every page that it reads."""

import random

import pytest

from tests.support.engines import Pair, run
from tests.support.fake_runner import MODELS, VOCABULARY, FakeRunner, expected_output
from twostroke.cluster.draft_schedule import parse_draft_length
from twostroke.cluster.messages import Job, Output, PrefillHere, Reserved, Started
from twostroke.cluster.sampling import SamplingParams
from twostroke.decode.speculation.costs import CostCurve, Costs
from twostroke.decode.speculation.fixed import FixedLengths
from twostroke.decode.speculation.planner import Planner, StepwisePlanner
from twostroke.engine import scheduler
from twostroke.engine.engine import Engine
from twostroke.golden.lookup import Golden


def random_engine(rng, model, replicas=1):
    slots, rows, pages = rng.choice([1, 3, 8]), rng.choice([5, 16, 48]), rng.choice([6, 9, 30])
    runner = FakeRunner(slots, rows, pages=pages, model=model, replicas=replicas)
    costs = Costs(CostCurve({1: 1.0, 48: 2.0}), CostCurve({1: 0.02, 8: 0.03}), CostCurve({1: 0.02, 8: 0.03}))
    policy = rng.choice(
        [
            None,
            FixedLengths(parse_draft_length("1-2:4,3-:2"), Golden(), has_head=True),
            FixedLengths(parse_draft_length("3"), Golden(), has_head=False),
            Planner(costs, Golden(), 4),
            StepwisePlanner(costs, Golden(), 4, runner),
        ]
    )
    return Engine(runner, policy, overlap=rng.random() < 0.5, cache_pages=rng.choice([None, None, 0, 3]))


def random_request(rng, histories, limit):
    history = rng.choice(histories)
    prompt = history[: rng.choice([0, 16, 32, len(history)])] + rng.choices(range(VOCABULARY), k=rng.choice([0, 5, 30]))
    stops = (0,) if rng.random() < 0.3 else ()
    return prompt[: limit - 1] or [1], SamplingParams(
        rng.randint(1, 70), seed=rng.randrange(2), stop_token_ids=stops, priority=rng.choice([0, 0, -1, 5])
    )


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("seed", "replicas"), [(seed, 1 if seed < 150 else 3) for seed in range(180)])
def test_any_traffic_gives_the_right_text_and_leaks_nothing(seed, replicas, model):
    rng = random.Random(seed)
    decode = random_engine(rng, model, replicas)
    runner = FakeRunner(rows=20, pages=rng.choice([14, 30]), model=model, replicas=replicas)
    prefill = Engine(runner, overlap=rng.random() < 0.5)
    pair = Pair(decode, prefill, capacity=rng.choice([1, 2000, 10**6]))
    histories, jobs, cancelled = [[3] * 40], [], set()
    hand_off, preempted = pair.on_reserved, pair.on_dropped

    def on_reserved(job, held_tokens):
        if rng.random() < 0.2:
            pair.decode.handle(PrefillHere(job.request, job.attempt))
        else:
            hand_off(job, held_tokens)

    def on_dropped(job, reason):
        assert (job.params.priority, job.arrival) > min((j.params.priority, j.arrival) for j in pair.jobs.values())
        preempted(job, reason)

    pair.local, pair.on_reserved, pair.on_dropped = lambda job: rng.random() < 0.5, on_reserved, on_dropped
    while len(jobs) < 14 or pair.jobs:
        if len(jobs) < 14 and rng.random() < 0.4:
            histories += [job.prompt + pair.answers[job.request].tokens for job in jobs if job.request not in pair.jobs]
            (prompt, params), choices = random_request(rng, histories, decode.max_length), rng.choice([1, 1, 3])
            parent = f"of {len(jobs)}" if choices > 1 else ""
            for _ in range(choices):
                jobs.append(Job(str(len(jobs)), prompt, params, arrival=len(jobs), parent=parent))
                pair.open(jobs[-1])
        if pair.jobs and rng.random() < 0.03:
            request = rng.choice(list(pair.jobs))
            pair.restart(request) if rng.random() < 0.6 else cancelled.add(pair.cancel(request).request)
        assert pair.busy or not pair.jobs, "stuck"
        pair.step()
        while pair.prefill.connector.saved and rng.random() < 0.7:
            pair.deliver()

    for job, answer in zip(jobs, pair.finish(), strict=True):
        expected = expected_output(job.prompt, job.params, decode.max_length)
        assert answer.tokens == (expected[: len(answer.tokens)] if job.request in cancelled else expected)
    for engine in (decode, prefill):
        assert engine.idle and engine.gauges().running == engine.gauges().waiting == 0


def test_a_long_prompt_blocks_no_short_one_and_is_not_starved_by_them():
    engine = Engine(FakeRunner(tokens=400, pages=60))
    engine.add(Job("long", [1] * 300, SamplingParams(1)))
    for step in range(300 // 12):
        engine.add(Job(step, [2 + step % 9] * 12, SamplingParams(1)))
        finished = [job.request for job, event in engine.step() if isinstance(event, Output)]
        assert step in finished
        if "long" in finished:
            return
    pytest.fail("the long prompt did not get its share")


def test_a_request_grows_page_by_page():
    engine = Engine(FakeRunner())
    engine.add(Job(0, [1] * 10, SamplingParams(150)))
    for length in range(10, 159):
        engine.step()
        assert engine.gauges().pages_used == -(-length // 16)


def test_a_reservation_waits_for_room():
    engine = Engine(FakeRunner(pages=6))
    engine.add(Job("first", [1] * 60, SamplingParams(8)), remote=True)
    engine.add(Job("second", [2] * 60, SamplingParams(8)), remote=True)
    assert [event for _, event in engine.admit()] == [Reserved("first", 0, 0)]
    assert engine.step() == [] and engine.idle
    engine.cancel("first")
    assert not engine.idle and [event for _, event in engine.step()] == [Reserved("second", 0, 0)]


def test_the_cache_limit_bounds_the_pages_ever_touched():
    runner = FakeRunner(pages=1000)
    engine = Engine(runner, cache_pages=5)
    for seed in range(40):
        run(engine, [(random.Random(seed).choices(range(VOCABULARY), k=40), SamplingParams(8))])
    assert engine.gauges().pages_cached == 5
    assert sum(any(page) for page in runner.kv[0]) <= 5 + 3


def test_a_prefix_is_evicted_from_its_end():
    engine = Engine(FakeRunner(pages=5))
    run(engine, [([1] * 49, SamplingParams(1))])
    run(engine, [([2] * 40, SamplingParams(1))])
    assert run(engine, [([1] * 49, SamplingParams(1))])[0].outputs[0].cached_tokens == 32


def test_the_overlapped_loop_launches_a_step_before_it_reads_the_last():
    runner = FakeRunner()
    engine = Engine(runner, FixedLengths(parse_draft_length("3"), Golden(), has_head=True), overlap=True)
    engine.add(Job(0, [1] * 10, SamplingParams(100)))
    assert [event for _, event in engine.step()] == [Started(0, 0)]
    for read in range(1, 10):
        assert len(engine.step()) == 1
        assert len(runner.plans) == read + 1 and runner.plans[-1].depth == 3


def test_lower_priorities_are_admitted_first():
    engine = Engine(FakeRunner(slots=1))
    for arrival, priority in enumerate([3, 0, -2, 0, 1]):
        engine.add(Job(arrival, [1 + arrival] * 5, SamplingParams(2, priority=priority), arrival=arrival))
    events = [event for _ in range(10) for _, event in engine.step()]
    assert [event.request for event in events if isinstance(event, Started)] == [2, 1, 3, 4, 0]


@pytest.mark.parametrize(("priority", "victim"), [(0, "young"), (-1, "old")])
def test_lower_priorities_are_preempted_last(priority, victim):
    pair, preempted = Pair(Engine(FakeRunner(pages=7))), set()
    pair.on_dropped = lambda job, _: (preempted.add(job.request), pair.restart(job.request))
    pair.open(Job("old", [1] * 10, SamplingParams(80), arrival=0))
    pair.open(Job("young", [2] * 10, SamplingParams(80, priority=priority), arrival=1))
    assert [len(answer.tokens) for answer in pair.finish()] == [80, 80]
    assert preempted == {victim}


def test_a_request_that_is_admitted_again_counts_only_its_prompt_as_cached():
    pair = Pair(Engine(FakeRunner()))
    pair.open(Job("r", [1] * 64, SamplingParams(80)))
    while len(pair.answers["r"].tokens) < 70:
        pair.step()
    pair.restart("r")
    assert max(output.cached_tokens for output in pair.finish()[0].outputs) == 64
    assert pair.decode.engine.counters.prefix_cache_hits == 128


@pytest.mark.parametrize("prefill_pages", [None, 4, 30])
def test_an_answer_ends_with_the_pool(prefill_pages):
    engine, prompt, params = Engine(FakeRunner(pages=6)), [1] * 10, SamplingParams(32_000)
    (answer,) = run(engine, [(prompt, params)], prefill_pages and Engine(FakeRunner(pages=prefill_pages)))
    assert (answer.tokens, answer.finish) == (expected_output(prompt, params, engine.max_length), "length")
    assert 80 < engine.max_length <= 97


def count_lookups(engine, monkeypatch):
    looked_up, match = [], engine.cache.match
    monkeypatch.setattr(engine.cache, "match", lambda kv, tokens: looked_up.append(len(tokens)) or match(kv, tokens))
    return looked_up


def test_choices_that_wait_for_their_prompt_are_not_looked_up_in_every_step(monkeypatch):
    engine = Engine(FakeRunner(slots=20, rows=20, tokens=900, pages=100))
    looked_up = count_lookups(engine, monkeypatch)
    answers = run(engine, [([1] * 800, SamplingParams(2, seed=seed)) for seed in range(20)])
    assert [answer.outputs[0].cached_tokens for answer in answers] == [0] + [800] * 19
    assert len(looked_up) <= 2 * 20


def test_a_prompt_that_does_not_fit_is_not_looked_up_in_every_step(monkeypatch):
    engine = Engine(FakeRunner(pages=12))
    looked_up = count_lookups(engine, monkeypatch)
    answers = run(engine, [([1] * 40, SamplingParams(100)), ([2] * 150, SamplingParams(2))])
    assert [len(answer.tokens) for answer in answers] == [100, 2]
    assert len(looked_up) <= 4


def test_a_burst_of_prompts_is_looked_up_over_several_steps(monkeypatch):
    monkeypatch.setattr(scheduler, "MATCHED_TOKENS", 100)
    engine = Engine(FakeRunner(pages=100))
    for index in range(7):
        engine.add(Job(index, [1 + index] * 50, SamplingParams(1)), remote=True)
    reserved = []
    while not engine.idle:
        reserved.append(len(engine.step()))
    assert reserved == [2, 2, 2, 1]


def test_prompts_that_arrive_between_two_steps_share_one_allowance(monkeypatch):
    monkeypatch.setattr(scheduler, "MATCHED_TOKENS", 100)
    engine, reserved = Engine(FakeRunner(pages=100)), 0
    for index in range(7):
        engine.add(Job(index, [1 + index] * 50, SamplingParams(1)), remote=True)
        reserved += len(engine.admit())
    assert (reserved, len(engine.step()), engine.idle) == (2, 2, False)


def test_the_mean_draft_length_is_right_from_the_first_step():
    engine = Engine(FakeRunner(), FixedLengths(parse_draft_length("3"), Golden(), has_head=True))
    run(engine, [([1] * 5, SamplingParams(6))])
    assert engine.gauges().draft_length == 3


@pytest.mark.parametrize(("cache_pages", "salt", "hit"), [(None, "a", 32), (None, "b", 0), (0, "a", 0)])
def test_requests_share_pages_only_under_one_salt_and_with_the_cache_on(cache_pages, salt, hit):
    pair = Pair(Engine(FakeRunner(), cache_pages=cache_pages))
    pair.open(Job("first", [1] * 40, SamplingParams(30), cache_salt="a"))
    pair.step()
    pair.open(Job("second", [1] * 40, SamplingParams(1), cache_salt=salt))
    assert pair.finish()[1].outputs[0].cached_tokens == hit


def test_replicas_share_out_requests_and_keep_a_conversation_and_a_prompt_s_choices_together():
    pair = Pair(Engine(FakeRunner(slots=32, replicas=4, pages=100)))

    def place(name, prompt, **fields):
        pair.open(Job(name, prompt, SamplingParams(5), **fields))
        return pair.decode.engine.requests[name].kv.replica

    assert [place(str(first), [first] * 64) for first in range(8)] == [0, 1, 2, 3] * 2
    pair.finish()
    assert [place(f"after {first}", [first] * 64 + [9] * 20) for first in (6, 2, 3)] == [2, 2, 3]
    assert len({place(f"choice {choice}", [10] * 64, parent="one") for choice in range(3)}) == 1
    pair.finish()
    assert len({place(f"alike {index}", [0] * 64 + [index]) for index in range(10)}) > 1  # a shared prefix spreads
    pair.finish()


def test_a_prompt_on_an_idle_replica_gets_few_rows_while_another_decodes():
    runner = FakeRunner(rows=256, tokens=2000, pages=200, replicas=2)
    pair = Pair(Engine(runner))
    pair.open(Job("stream", [1], SamplingParams(50)))
    pair.step()
    pair.open(Job("prompt", [2] * 1000, SamplingParams(1)))
    pair.step()
    assert [(entry.slot, entry.known) for entry in runner.plans[-1].entries] == [(0, 1), (1, 64)]
