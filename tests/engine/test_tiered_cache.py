"""Loading and saving through the real workers, on a runner that checks every page that it reads."""

import random

import pytest

from tests.engine.test_scheduler import random_engine, random_request
from tests.support.fake_runner import MODELS, VOCABULARY, FakeRunner, expected_output
from tests.support.tiers import SimulatedPair
from twostroke.cluster import messages as m
from twostroke.cluster.sampling import SamplingParams
from twostroke.engine.engine import Engine
from twostroke.engine.kv_cache.tiers.base import Writing
from twostroke.engine.kv_cache.tiers.host import HostTier
from twostroke.engine.kv_cache.tiers.loading import FIRST_TOKEN_SECONDS, SLACK_SECONDS

FEW = SamplingParams(3)


def text(length, seed=0):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


def started(store, model="dense", *, split=True, in_flight=2**20, **sizes):
    """New workers, which have nothing but the store."""
    decode, prefill = (Engine(FakeRunner(tokens=3000, model=model, **{"pages": 200} | sizes)) for _ in range(2))
    return SimulatedPair(decode, prefill if split else None, lambda: {"folder": store}, in_flight)


def filled(prompt, model="dense", size=2**20):
    store = HostTier(size)
    started(store, model).serve(prompt, FEW)
    return store


def cached(answer):
    return answer.outputs[0].cached_tokens


def damage(store, rng):
    if store._entries:
        entry = rng.choice(list(store._entries.values()))
        content = bytearray(entry.content)
        content[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
        store._entries[entry.name] = entry._replace(content=bytes(content))


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(12, 200))])
def test_any_traffic_with_any_faults_gives_the_right_text_and_leaks_nothing(seed, model):
    rng = random.Random(seed)
    store, kinds = HostTier(rng.choice([600, 10**6])), rng.choice([["host"], ["redis"], ["host", "redis"]])
    decode = random_engine(rng, model)
    prefill = Engine(FakeRunner(rows=20, pages=rng.choice([14, 30]), model=model), overlap=rng.random() < 0.5)

    def tiers_for():
        return {kind: store if kind == "redis" else HostTier(rng.choice([900, 10**6])) for kind in kinds}

    pair = SimulatedPair(decode, prefill, tiers_for, rng.choice([2, 500, 10**6]), rng.choice([1, 10**6]))
    pair.tick, speed, faults = rng.choice([0.001, 0.1]), rng.choice([0.1, 0.6, 1]), rng.choice([0, 0.15])
    for connector in pair.connectors:
        connector.ready, connector.fails = lambda _: rng.random() < speed, lambda _: rng.random() < faults
    histories, jobs, cancelled, hand_off = [[3] * 40], [], set(), pair.on_reserved

    def on_reserved(job, held_tokens):
        here = rng.random() < 0.2
        pair.decode.handle(m.PrefillHere(job.request, job.attempt)) if here else hand_off(job, held_tokens)

    pair.local, pair.on_reserved = lambda job: rng.random() < 0.4, on_reserved
    while len(jobs) < 20 or pair.jobs:
        if len(jobs) < 20 and rng.random() < (0.1 if pair.jobs else 1):
            histories += [job.prompt + pair.answers[job.request].tokens for job in jobs if job.request not in pair.jobs]
            (prompt, params), choices = random_request(rng, histories, decode.max_length), rng.choice([1, 1, 1, 2])
            parent = f"of {len(jobs)}" if choices > 1 else ""
            for _ in range(choices):
                jobs.append(m.Job(str(len(jobs)), prompt, params, arrival=len(jobs), parent=parent))
                pair.open(jobs[-1])
        if pair.jobs and rng.random() < 0.03:
            request = rng.choice(list(pair.jobs))
            pair.restart(request) if rng.random() < 0.6 else cancelled.add(pair.cancel(request).request)
        if rng.random() < faults:
            damage(store, rng)
        if rng.random() < 0.05:
            for pool in rng.choice(pair.workers).engine.cache.pools:
                pool.reset()
        assert pair.busy or not pair.jobs, "stuck"
        pair.step()
        while pair.prefill.connector.saved and rng.random() < 0.7:
            pair.deliver()

    for job, answer in zip(jobs, pair.finish(), strict=True):
        expected = expected_output(job.prompt, job.params, decode.max_length)
        assert answer.tokens == (expected[: len(answer.tokens)] if job.request in cancelled else expected)
    for worker in pair.workers:
        assert worker.engine.idle and not worker.tiers.loader._loading and not worker.tiers.loader._asking


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("split", [False, True])
def test_new_workers_compute_no_earlier_turn_of_a_conversation(model, split):
    store, history, params = HostTier(2**20), [], SamplingParams(150)
    for turn in range(4):
        pair, prompt = started(store, model, split=split), history + text(250, turn)
        answer = pair.serve(prompt, params)
        alignment = pair.decode.engine.cache.layout.alignment
        hit = max(len(history) - 1, 0) // alignment * alignment  # an answer's last token has no KV
        assert (cached(answer), pair.computed, pair.total("hit_tokens")) == (hit, len(prompt) - hit, hit)
        assert answer.tokens == expected_output(prompt, params)
        history = prompt + answer.tokens


@pytest.mark.parametrize("model", ["windowed", "alternating", "recurrent", "compressed"])
def test_of_windows_and_states_only_snapshots_are_saved_and_only_one_is_loaded(model):
    prompt = text(2500)
    store = filled(prompt, model)
    groups = FakeRunner(model=model).groups
    sparse = [
        n for n, group in enumerate(groups) if getattr(group.spec, "window", 0) or getattr(group.spec, "recurrent", 0)
    ]
    for number in sparse:
        assert 3 <= sum(name.split("-")[1] == str(number) for name in store._entries) <= 8
    pair = started(store, model)
    assert cached(pair.serve([*prompt[:2200], *text(50, 1)], FEW)) == 2048
    loaded = [
        group for each in pair.connectors for order in each.orders if order.kind == "load" for group, _ in order.keys
    ]
    assert all(1 <= loaded.count(number) <= 2 for number in sparse)


def test_what_the_store_holds_is_not_written_again_and_what_it_has_lost_is():
    prompt, store = text(320), HostTier(2**20)
    pair = started(store, split=False)
    pair.serve(prompt, FEW)
    written, names = pair.total("written_bytes"), set(store._entries)
    pair.connectors[0].orders.clear()
    pair.serve(prompt, FEW)
    assert [order.kind for order in pair.connectors[0].orders] == ["look up"]
    store.remove(list(names))
    pair.serve(prompt, FEW)
    assert set(store._entries) == names and pair.total("written_bytes") == 2 * written


def test_a_salt_has_entries_of_its_own():
    store, prompt = HostTier(2**20), text(100)
    hits = [cached(started(store).serve(prompt, FEW, cache_salt=salt)) for salt in ("a", "b", "", "a")]
    assert hits == [0, 0, 0, 96]


def test_a_full_store_drops_the_least_recent_prefix_from_its_end():
    first, second = text(800, 1), text(800, 2)
    store = filled(first)
    store._most_bytes = int(2.5 * store._size)
    for prompt in (second, first, text(800, 3)):
        aged = [entry._replace(stamp=entry.stamp - 10**9) for entry in store._entries.values()]
        store.clear("", Writing())
        store.write(aged, Writing())
        started(store).serve(prompt, FEW)
    held = [cached(started(store).serve([*prompt, 1], FEW)) for prompt in (first, second)]
    assert held[0] == 800 and 160 <= held[1] <= 400


def test_a_damaged_page_ends_the_hit_and_is_written_again():
    prompt = text(330)
    store = filled(prompt)
    entry = sorted((each for each in store._entries.values() if "-0-" in each.name), key=lambda each: -each.stamp)[7]
    store._entries[entry.name] = entry._replace(content=entry.content[:-1] + bytes([entry.content[-1] ^ 1]))
    pair = started(store)
    answer = pair.serve(prompt, FEW)
    assert (answer.tokens, cached(answer), pair.total("damaged")) == (expected_output(prompt, FEW), 7 * 16, 1)
    assert cached(started(store).serve(prompt, FEW)) == 320


@pytest.mark.parametrize("stalls", ["look up", "load"])
def test_a_store_that_hangs_costs_one_request_its_own_time_and_later_ones_nothing(stalls):
    prompt = text(500)
    pair = started(filled(prompt), split=False)
    pair.connectors[0].ready = lambda order: order.kind != stalls

    def first_token_after(name, tokens):
        pair.open(m.Job(name, tokens, FEW))
        since = pair.now
        while not pair.answers[name].tokens:
            pair.step()
        return pair.now - since

    assert SLACK_SECONDS < first_token_after("first", prompt) < SLACK_SECONDS + 500 * FIRST_TOKEN_SECONDS + 0.02
    assert first_token_after("second", text(500, 1)) < 0.02
    assert pair.answers["first"].tokens == expected_output(prompt, FEW) and pair.total("abandoned") == 1


@pytest.mark.parametrize(("share", "loads"), [(0.7, True), (3, False)])
def test_a_slow_store_is_read_only_while_that_beats_computing(share, loads):
    prompt = text(2000)
    pair = started(filled(prompt), split=False, in_flight=16 * 5 * 128)
    last = [0.0]

    def ready(order):
        if order.kind == "load" and pair.now - last[0] < share * FIRST_TOKEN_SECONDS * 16 * len(order.keys):
            return False
        last[0] = pair.now
        return True

    pair.connectors[0].ready = ready
    answer = pair.serve([*prompt, 1], FEW)
    assert answer.tokens == expected_output([*prompt, 1], FEW)
    assert (cached(answer) == 2000, pair.total("abandoned") == 0) == (loads, loads) and (loads or pair.now < 1)


def test_a_long_step_is_not_taken_for_a_slow_store():
    first, second = text(100, 1), text(200, 2)
    pair = started(filled(second), split=False, pages=20)
    pair.serve(first, FEW)
    engine, step = pair.decode.engine, pair.decode.engine.step

    def slow_step():
        events = step()
        pair.now += 10
        return events

    engine.step, since = slow_step, {}
    pair.connectors[0].ready = lambda order: pair.now > since.setdefault(id(order), pair.now)
    pair.open(m.Job("long", text(150, 3), SamplingParams(20)))
    pair.step()
    pair.open(m.Job("blocked", second, FEW, arrival=2))
    for turn in range(100):  # each passes it, with a lookup that nobody waits for
        if engine.gauges().waiting:
            pair.open(m.Job(f"passing {turn}", first[:17], SamplingParams(1), arrival=1))
            pair.step()
    pair.finish()
    assert (cached(pair.answers["blocked"]), pair.total("abandoned")) == (192, 0)


@pytest.mark.parametrize("scarce", [{"pages": 20}, {"slots": 1}], ids=["pages", "a slot"])
def test_a_request_reads_ahead_while_it_waits_for(scarce):
    prompt = text(200)
    pair = started(filled(prompt), split=False, **scarce)
    pair.open(m.Job("first", text(200, 1), SamplingParams(50)))
    pair.step()
    pair.step()
    pair.open(m.Job("second", prompt, FEW, arrival=1))
    while len(pair.answers["first"].tokens) < 40:
        pair.step()
    assert pair.decode.engine.gauges().waiting == 1
    pair.connectors[0].ready = lambda order: order.writes
    assert cached(pair.finish()[1]) == 192


def test_a_writer_that_hangs_holds_up_no_step_and_pins_no_page():
    pair = started(HostTier(2**20), split=False, pages=20, in_flight=1000)
    connector, steps = pair.connectors[0], []
    connector.ready = lambda order: not order.writes
    for seed in range(30):
        pair.open(m.Job(str(seed), text(200, seed), FEW))
        since = pair.now
        while pair.jobs:
            pair.step()
        steps.append(round((pair.now - since) / pair.tick))
    assert len(set(steps)) == 1 and not any(pool.used for pool in pair.decode.engine.cache.pools)
    assert sum(len(payload) for _, payload in connector.queues[True]) < 1200
    assert pair.total("pending_pages") < 80 and pair.total("unwritten") > 500


def test_a_decode_worker_reserves_from_its_host_tier_and_reports_it():
    decode, prefill = (Engine(FakeRunner(tokens=400, pages=20)) for _ in range(2))
    pair, prompt = SimulatedPair(decode, prefill, lambda: {"host": HostTier(2**20)}), text(200)
    history = prompt + pair.serve(prompt, SamplingParams(60)).tokens
    pair.serve(text(300, 1), FEW)
    pair.decode.handle(m.ListCache())
    assert len(pair.messages.pop().stored) == 16 * (259 // 16 + 302 // 16)
    assert not pair.messages.pop().whole  # the changes until then, for the routers that didn't ask
    pair.open(m.Job("next", [*history, 1], FEW))
    while not pair.messages:
        pair.decode.step()
    assert pair.messages == [m.Reserved("next", 0, 256)]


@pytest.mark.parametrize(("tiers", "hit"), [(False, 96), (True, 0)])
def test_a_reset_empties_the_pools_and_if_asked_the_tiers(tiers, hit):
    pair, prompt = started(HostTier(2**20), split=False), text(100)
    pair.serve(prompt, FEW)
    pair.decode.handle(m.ResetCache(7, tiers))
    pair.decode.step()
    assert pair.messages[-1] == m.CacheReset(7, True) and pair.decode.engine.gauges().pages_cached == 0
    pair.messages.clear()
    pair.decode.outbox.to_router = lambda message: None
    assert cached(pair.serve(prompt, FEW)) == pair.total("hit_tokens") == hit
