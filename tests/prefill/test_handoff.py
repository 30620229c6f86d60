"""The sending end of the hand-off: what is packed, and when."""

import pytest

from tests.support.engines import Pair
from tests.support.fake_runner import FakeRunner, expected_output
from twostroke.cluster import messages as m
from twostroke.cluster.sampling import SamplingParams
from twostroke.cluster.settings import Settings
from twostroke.engine.engine import Engine
from twostroke.prefill.worker import make_prefill_engine

PARAMS = SamplingParams(8)
LONG = [index % 11 for index in range(2000)]
CAPACITY = 2048  # bytes, at 8 for a token's KV


def make_pair(model="dense", **options):
    decode, prefill = (Engine(FakeRunner(64, 256, 4000, pages=400, model=model), **options) for _ in range(2))
    return Pair(decode, prefill, CAPACITY)


def bytes_in_flight(pair, peer=("decode",)):
    return sum(len(payload) for to, _, payload in pair.prefill.connector.saved if to == peer)


def run_without_delivering(pair):
    pair.route()
    for _ in range(20):
        pair.step()


def test_the_first_token_leaves_before_its_kv_is_packed():
    pair, flushes = make_pair(), []
    port = pair.prefill.outbox
    port.flush = lambda: flushes.append(([type(each) for each in pair.messages], len(port.saved)))
    pair.open(m.Job("r", LONG[:40], PARAMS))
    run_without_delivering(pair)
    assert port.saved and next(packed for sent, packed in flushes if m.Output in sent) == 0


def test_a_long_prompt_is_packed_only_as_the_link_takes_it_and_its_pages_stay_pinned():
    pair = make_pair()
    pair.open(m.Job("r", LONG, PARAMS))
    run_without_delivering(pair)
    assert pair.prefill.engine.counters.prompt_tokens_computed == 2000
    while pair.prefill.connector.saved:
        assert bytes_in_flight(pair) < 1.3 * CAPACITY  # the cap, and at most one chunk over it
        all_packed = pair.prefill.connector.saved[-1][1].first_token is not None
        assert pair.prefill.engine.gauges().pages_used == (0 if all_packed else 125)
        pair.deliver()
        pair.step()
    assert len(pair.chunks) > 20
    assert pair.finish()[0].tokens == expected_output(LONG, PARAMS)


def test_the_cap_is_for_all_prompts_of_one_peer_together():
    pair = make_pair()
    for index in range(3):
        pair.open(m.Job(str(index), [index, *LONG[:600]], PARAMS))
    run_without_delivering(pair)
    assert CAPACITY <= bytes_in_flight(pair) < 1.3 * CAPACITY
    pair.finish()


def test_a_stuck_peer_holds_up_no_other():
    pair = make_pair()
    pair.prefill.handle(m.Prefill(m.Job("stuck", LONG, PARAMS), 0, ("frozen",)))
    run_without_delivering(pair)
    assert bytes_in_flight(pair, ("frozen",)) >= CAPACITY
    pair.open(m.Job("r", [1] * 40, PARAMS))
    run_without_delivering(pair)
    assert pair.prefill.connector.saved[-1][1].first_token == expected_output([1] * 40, PARAMS)[0]
    pair.prefill.handle(m.Cancel("stuck", 0))
    pair.step()
    assert bytes_in_flight(pair, ("frozen",)) == 0
    pair.finish()


def test_the_ranks_of_a_stuck_data_parallel_worker_share_one_allowance():
    pair = make_pair()
    for rank in range(8):
        pair.prefill.handle(m.Prefill(m.Job(str(rank), [rank, *LONG[:600]], PARAMS), 0, (f"rank {rank}",)))
    for _ in range(40):
        pair.step()
    sent = [bytes_in_flight(pair, (f"rank {rank}",)) for rank in range(8)]
    assert all(sent) and sum(sent) < 2 * CAPACITY + 8 * 0.3 * CAPACITY  # and at most a chunk for each beyond it
    pair.open(m.Job("r", [1] * 40, PARAMS))
    run_without_delivering(pair)
    assert bytes_in_flight(pair)


def test_requests_that_are_packed_for_a_stuck_peer_give_up_their_slots():
    pair = Pair(Engine(FakeRunner()), Engine(FakeRunner(slots=2)))
    for name in "abc":
        pair.prefill.handle(m.Prefill(m.Job(name, [2] * 40, PARAMS), 0, ("frozen",)))
    pair.open(m.Job("r", [1] * 40, PARAMS))
    run_without_delivering(pair)
    assert {chunk.request for _, chunk, _ in pair.prefill.connector.saved if chunk.first_token is not None} == set(
        "abcr"
    )
    assert [held.request for held in pair.prefill.held()] == [*"abcr"]


def test_a_short_prompt_does_not_wait_for_the_whole_of_a_long_one():
    pair = make_pair()
    pair.open(m.Job("long", LONG, PARAMS))
    pair.open(m.Job("short", [1] * 40, PARAMS))
    run_without_delivering(pair)
    pair.finish()
    assert [chunk.request for chunk, _ in pair.chunks].index("short") < 8 < len(pair.chunks) // 2


def test_only_the_last_window_crosses():
    pair = make_pair("windowed")
    pair.open(m.Job("r", LONG, PARAMS))
    assert pair.finish()[0].tokens == expected_output(LONG, PARAMS)
    assert {segment.start for chunk, _ in pair.chunks for segment in chunk.segments} == {2000 - 32}


@pytest.mark.parametrize("cache_pages", [None, 0])
@pytest.mark.parametrize("length", [2000, 1995])
@pytest.mark.parametrize("model", ["dense", "windowed", "alternating", "recurrent", "compressed"])
def test_choices_share_one_transfer_and_one_copy_of_their_prompt(model, length, cache_pages):
    pair, prompt = make_pair(model, cache_pages=cache_pages), LONG[:length]
    pair.local = lambda job: job.request != "0"
    params = [SamplingParams(8, seed=choice) for choice in range(40)]
    for choice, own in enumerate(params):
        pair.open(m.Job(str(choice), prompt, own, parent="all"))
    decode = pair.decode.engine
    while decode.gauges().running < 40:
        pair.step()
        while pair.prefill.connector.saved:
            pair.deliver()
    assert decode.gauges().pages_used <= 125 + 40 * 3
    assert [answer.tokens for answer in pair.finish()] == [expected_output(prompt, own) for own in params]
    assert {chunk.request for chunk, _ in pair.chunks} == {"0"}
    assert decode.counters.prompt_tokens_computed <= 39 * decode.cache.layout.alignment


@pytest.mark.parametrize(("flag", "overlaps"), [("on", True), ("off", False), ("auto", False)])
def test_a_prefill_worker_overlaps_its_steps_when_told_to(tiny_model, flag, overlaps):
    engine = make_prefill_engine(Settings(model=str(tiny_model), draft="none", overlap=flag, kv_tokens=256, threads=1))
    engine.add(m.Job("r", [5] * 10, SamplingParams(4)), prefill_only=True)
    first_tokens = [[event for _, event in engine.step() if isinstance(event, m.Output)] for _ in range(2)]
    assert [len(each) for each in first_tokens] == ([0, 1] if overlaps else [1, 0])
