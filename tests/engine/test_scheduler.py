"""Seeded random traffic through the real engine and scheduler, on a runner that checks every page that it reads."""

import random

import pytest

from tests.support.engines import Answer, run
from tests.support.fake_runner import VOCABULARY, FakeRunner, expected_output
from twostroke.cluster.draft_schedule import parse_draft_length
from twostroke.cluster.sampling import SamplingParams
from twostroke.decode.speculation.costs import CostCurve, Costs
from twostroke.decode.speculation.fixed import FixedLengths
from twostroke.decode.speculation.planner import Planner, StepwisePlanner
from twostroke.engine.engine import Engine
from twostroke.engine.events import Handoff, Output, Preempted, Reserved
from twostroke.engine.kv_cache.pool import PagePool
from twostroke.golden.lookup import Golden


def random_engine(rng):
    runner = FakeRunner(slots=rng.choice([1, 3, 8]), rows=rng.choice([5, 16, 48]), pages=rng.choice([6, 9, 30]))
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
    return prompt[: limit - 1] or [1], SamplingParams(rng.randint(1, 70), seed=rng.randrange(2), stop_token_ids=stops)


@pytest.mark.parametrize("seed", range(150))
def test_any_traffic_gives_the_right_text_and_leaks_nothing(seed):
    rng = random.Random(seed)
    decode, prefill = random_engine(rng), Engine(FakeRunner(rows=20, pages=30))
    histories, requests, answers, attempts, cancelled, link = [[3] * 40], [], [], [], set(), []

    def admit(index):
        attempts[index] += 1
        enter = decode.reserve if rng.random() < 0.5 else decode.add
        enter((index, attempts[index]), *requests[index], answers[index].tokens, arrival=index)

    def abandon(index):
        for engine in (decode, prefill):
            engine.cancel((index, attempts[index]))

    def handle(event):
        index, attempt = event.key
        if attempt != attempts[index]:
            return
        assert index not in cancelled
        match event:
            case Output():
                answers[index].take(event)
                if event.finish:
                    abandon(index)
                    histories.append(requests[index][0] + answers[index].tokens)
            case Reserved() if rng.random() < 0.2:
                decode.prefill_here(event.key)
            case Reserved():
                prefill.add(event.key, *requests[index], answers[index].tokens, handoff_from=event.held_tokens)
            case Handoff():
                link.append(event)
            case Preempted():
                assert index != min(unfinished())
                abandon(index)
                admit(index)
            case _:
                pytest.fail(str(event))

    def unfinished():
        return [index for index, answer in enumerate(answers) if not answer.finish and index not in cancelled]

    while len(requests) < 14 or unfinished():
        if len(requests) < 14 and rng.random() < 0.4:
            requests.append(random_request(rng, histories, decode.max_length))
            answers.append(Answer())
            attempts.append(0)
            admit(len(requests) - 1)
        if unfinished() and rng.random() < 0.03:
            abandon(index := rng.choice(unfinished()))
            admit(index) if rng.random() < 0.6 else cancelled.add(index)
        assert not (unfinished() and decode.idle and prefill.idle and not link), "stuck"
        for engine in (decode, prefill):
            if not engine.idle:
                for event in engine.step():
                    handle(event)
        while link and rng.random() < 0.7:
            piece = link.pop(0)
            expects = piece.key in decode.keys()  # noqa: SIM118
            taken = decode.receive(piece.key, piece.first_page, piece.page_count, piece.payload, piece.first_token)
            assert taken == expects

    for index, (request, answer) in enumerate(zip(requests, answers, strict=True)):
        expected = expected_output(*request, decode.max_length)
        assert answer.tokens == (expected[: len(answer.tokens)] if index in cancelled else expected)
    for engine in (decode, prefill):
        engine.step()
        assert engine.idle and engine.gauges().pages_used == engine.gauges().running == engine.gauges().waiting == 0


def test_a_long_prompt_blocks_no_short_one_and_is_not_starved_by_them():
    engine = Engine(FakeRunner(tokens=400, pages=60))
    engine.add("long", [1] * 300, SamplingParams(1))
    for step in range(300 // 12):
        engine.add(step, [2 + step % 9] * 12, SamplingParams(1))
        finished = [event.key for event in engine.step()]
        assert step in finished
        if "long" in finished:
            return
    pytest.fail("the long prompt did not get its share")


def test_a_request_grows_page_by_page():
    engine = Engine(FakeRunner())
    engine.add(0, [1] * 10, SamplingParams(150))
    for length in range(10, 159):
        engine.step()
        assert engine.gauges().pages_used == -(-length // 16)


def test_a_reservation_waits_for_room():
    engine = Engine(FakeRunner(pages=6))
    engine.reserve("first", [1] * 60, SamplingParams(8))
    engine.reserve("second", [2] * 60, SamplingParams(8))
    assert engine.admit() == [Reserved("first", 0)]
    assert engine.step() == [] and engine.idle
    engine.cancel("first")
    assert not engine.idle and engine.step() == [Reserved("second", 0)]


def test_the_cache_limit_bounds_the_pages_ever_touched():
    runner = FakeRunner(pages=1000)
    engine = Engine(runner, cache_pages=5)
    for seed in range(40):
        run(engine, [(random.Random(seed).choices(range(VOCABULARY), k=40), SamplingParams(8))])
    assert engine.gauges().pages_cached == 5
    assert sum(any(page) for page in runner.kv) <= 5 + 3


def test_a_prefix_is_evicted_from_its_end():
    pool, digests = PagePool(3), [b"a", b"b", b"c"]
    pages = pool.allocate(3)
    for page, digest in zip(pages, digests, strict=True):
        pool.publish(page, digest)
    pool.release(pages)
    assert pool.allocate(1) == pages[2:]
    assert pool.match(digests) == pages[:2]


def test_the_overlapped_loop_launches_a_step_before_it_reads_the_last():
    runner = FakeRunner()
    engine = Engine(runner, FixedLengths(parse_draft_length("3"), Golden(), has_head=True), overlap=True)
    engine.add(0, [1] * 10, SamplingParams(100))
    assert engine.step() == []
    for read in range(1, 10):
        assert len(engine.step()) == 1
        assert len(runner.plans) == read + 1 and runner.plans[-1].depth == 3
