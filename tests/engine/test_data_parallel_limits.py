"""What bounds a rank's memory under data-parallel attention: the rows that it scores, and what tiers move at once."""

import pytest

from tests.support.fake_runner import FakeRunner
from tests.support.tiers import SimulatedPair
from twostroke.cluster.messages import Job
from twostroke.cluster.sampling import SamplingParams
from twostroke.engine.engine import Engine
from twostroke.engine.kv_cache.tiers.host import HostTier

SCORED, PLAIN = SamplingParams(1, prompt_logprobs=1), SamplingParams(1)
PROMPT = [index % 11 for index in range(2000)]
IN_FLIGHT = 2**14  # bytes, at 128 for a page and 8 for its snapshot


def make_engine(replicas):
    return Engine(FakeRunner(slots=32, rows=512, tokens=1000, pages=400, replicas=replicas))


@pytest.mark.parametrize(("replicas", "scored"), [(1, [6 * 64]), (2, [64, 64])])
def test_a_rank_scores_64_rows_and_its_other_prompts_get_the_rest(replicas, scored):
    engine = make_engine(replicas)
    for index, params in enumerate([SCORED] * 6 + [PLAIN] * replicas):
        engine.add(Job(str(index), [index] * (200 if params is SCORED else 900), params, arrival=index))
    entries = engine.scheduler.schedule().plan.entries
    by_rank = [[entry for entry in entries if entry.slot % replicas == rank] for rank in range(replicas)]
    assert [sum(entry.scored for entry in own) for own in by_rank] == scored
    assert [sum(entry.known for entry in own) for own in by_rank] == [512] * replicas


def test_shorter_scored_prompts_never_stop_the_first():
    engine = make_engine(2)
    first = engine.add(Job("first", [1] * 150, SCORED))
    for index in range(12):
        engine.add(Job(str(index), [2 + index % 10] * 100, SCORED, arrival=1 + index))
    for step in range(1, 4):
        chunks = engine.scheduler.schedule().chunks
        assert sum(rows for request, rows, _ in chunks if request.kv.replica == first.kv.replica) == 64
        assert first.planned == 16 * step


def with_store(store, in_flight=IN_FLIGHT, slots=4):
    engine = Engine(FakeRunner(slots=slots, rows=512, tokens=3000, pages=200, replicas=4))
    return SimulatedPair(engine, None, lambda: {"folder": store}, in_flight)


@pytest.fixture
def store():
    with_store(filled := HostTier(2**20)).serve(PROMPT, PLAIN)
    return filled


def test_a_piece_is_a_sixteenth_of_one_rank_s_part_of_the_bytes_in_flight():
    store = HostTier(2**20)
    for kind in ("save", "load"):
        pair = with_store(store)
        pair.serve(PROMPT, PLAIN)
        orders = [order for order in pair.connectors[0].orders if order.kind == kind]
        assert max(sum(group == 0 for group, _ in order.keys) for order in orders) == IN_FLIGHT // 4 // 16 // 128


def test_reading_ahead_counts_the_pages_that_other_ranks_keep(store):
    pair = with_store(store, in_flight=IN_FLIGHT // 4, slots=1)
    poll = pair.connectors[0].poll
    pair.connectors[0].poll = lambda: [(result, None if own is None else own[:0]) for result, own in poll()]
    pair.open(Job("running", [3], SamplingParams(100)))
    pair.open(Job("waiting", PROMPT, PLAIN, arrival=1))
    for _ in range(50):
        pair.step()
    assert IN_FLIGHT // 4 <= pair.total("read_bytes") < IN_FLIGHT // 2
