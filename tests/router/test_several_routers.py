"""Properties of several routers that share their members and agree on nothing, on the simulated network."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from tests.router.test_recovery import assert_answered, assert_nothing_left, random_mishap, request
from tests.support.simulated_cluster import World, expected_output
from twostroke.cluster import messages as m
from twostroke.cluster.errors import UserError
from twostroke.router.core import ledger
from twostroke.router.core.ledger import Ledger
from twostroke.text.detokenizer import TokenBytes


@pytest.fixture(scope="module")
def vocabulary(tiny_model):
    return TokenBytes.load(tiny_model)


def pages_used(world):
    return sum(pool.used for node in world.nodes.values() for pool in node.engine.cache.pools)


def held(world):
    return {each.request for node in world.nodes.values() for each in node.work.held()}


def homes(world):
    return {message.job.request: member for member, message in world.sent if isinstance(message, m.Admit)}


def assert_all_know_each_other(world):
    for router in world.routers.values():
        assert router.coordinator.membership.members.keys() == world.nodes.keys()
        assert {router.name, *router.coordinator.peers.peers} == world.routers.keys()
        assert not any(member.load for member in router.coordinator.membership.members.values())


@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(12, 200))])
def test_routers_and_members_die_on_a_bad_network_and_only_a_dead_routers_requests_end(vocabulary, seed):
    sizes = {"prefill": seed % 3, "detokenizer": 1 + seed % 2, "pages": (14, 1000)[seed % 4 > 1]}
    world = World(vocabulary, seed, routers=2 + seed % 3, **sizes)
    rng, requests, abandoned = world.rng, [], set()
    world.loss, world.delay, world.repeat = (rng.choice([0, 0.01, 0.04]) for _ in range(3))
    for index in range(16):
        while not world.routers:
            world.run(0.5)
        requests.append(request(f"r{index}", rng.choice([1, 16, 33, 120]), rng.choice([1, 2, 30, 70])))
        rng.choice(list(world.routers.values())).open(requests[-1])
        world.run(rng.uniform(0, 0.5))
        router = rng.choice(list(world.routers.values()))
        match rng.randrange(8):
            case 0:
                abandoned |= router.coordinator.journal.keys()
                world.kill(router.name)
            case 1:
                router.frozen_until = world.now + rng.uniform(1, 9)
            case 2 | 3 | 4:
                random_mishap(world, abandoned, router.coordinator)
    world.run_until_done()

    assert_answered(world, [asked for asked in requests if asked.id not in abandoned])
    for asked in requests:
        assert world.output(asked.id) == expected_output(asked.prompt, asked.params)[: len(world.output(asked.id))]
    assert_nothing_left(world)
    assert not any(node.switchboard._owners for node in world.nodes.values())
    assert_all_know_each_other(world)
    world.run(30 * len(world.routers))  # for whole histories to go round
    totals = [router.metrics.totals() for router in world.routers.values()]
    assert all(each == pytest.approx(totals[0]) for each in totals)


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize(("fate", "seconds"), [("dies", 1.2), ("freezes", 5.5)])
def test_a_lost_routers_pages_are_freed_and_no_other_request_notices(vocabulary, victim, fate, seconds):
    world = World(vocabulary, routers=3, detokenizer=2)
    routers, requests = list(world.routers.values()), [request(f"r{index}", 100, 500) for index in range(9)]
    for index, asked in enumerate(requests):
        routers[index % 3].open(asked)
    world.run(1)
    lost, others = routers[victim], [asked for index, asked in enumerate(requests) if index % 3 != victim]
    assert held(world) == {asked.id for asked in requests}
    if fate == "dies":
        world.kill(lost.name)
    else:
        lost.frozen_until = world.now + 25
    world.run(seconds)
    assert held(world) == {asked.id for asked in others}
    world.run(15)
    assert_answered(world, others)
    assert world.restarts() == pages_used(world) == 0
    if fate == "freezes":
        world.run_until_done()
        assert_answered(world, requests)
    assert_nothing_left(world)
    assert_all_know_each_other(world)


def test_every_router_may_be_replaced_and_newcomers_still_find_the_cluster(vocabulary):
    world = World(vocabulary, prefill=1, decode=1)
    world.replace = False
    for index in range(3):
        (old,), new = list(world.routers), world.start_router(listed_if_free=False)
        world.run(0.5)
        assert new.coordinator.peers.state == "ready"
        world.kill(old)
        world.start("decode")
        new.open(asked := request(f"r{index}"))
        world.run_until_done()
        assert_answered(world, [asked])
    world.run(40)
    assert_all_know_each_other(world)
    assert all(node.lines == {"listed", new.address} for node in world.nodes.values())


def test_placement_goes_by_the_load_of_all_routers(vocabulary):
    world = World(vocabulary, routers=2, prefill=0, decode=1)
    first, second = world.routers.values()
    for index in range(6):
        first.open(request(f"a{index}", 10, 500))
    fresh = world.start("decode")
    world.run(0.5)
    for index in range(6):
        second.open(request(f"b{index}", 10, 500))
    assert {homes(world)[f"b{index}"] for index in range(6)} == {fresh.name}


def test_a_prompt_avoids_the_prefill_worker_that_another_router_keeps_busy(vocabulary):
    world = World(vocabulary, routers=2, decode=1)
    first, second = world.routers.values()
    first.open(request("long", 3000))
    world.run(0.4)
    for index in range(3):
        second.open(request(f"r{index}", 100, first=6 + index))
    world.run(0.3)
    given = Counter(member for member, message in world.sent if isinstance(message, m.Prefill))
    assert sorted(given.values()) == [1, 3]


def test_a_conversation_finds_its_pages_through_any_router_even_a_new_one(vocabulary):
    world, turn = World(vocabulary, routers=2, prefill=1, decode=4), request("0", 100, 60)
    for index in range(1, 5):
        if index == 3:
            world.start_router()
            world.run(2)
        list(world.routers.values())[index % len(world.routers) - 1].open(turn)
        world.run_until_done()
        assert_answered(world, [turn])
        turn = replace(turn, id=str(index), prompt=[*turn.prompt, *world.output(turn.id), *[7] * 20])
    assert len(set(homes(world).values())) == 1
    assert sum(node.engine.counters.prompt_tokens_computed for node in world.nodes.values()) <= 100 + 3 * (20 + 16)


@pytest.mark.parametrize("seed", range(4))
def test_every_router_ends_with_what_the_pools_hold_whatever_reports_it_missed(vocabulary, seed):
    world = World(vocabulary, seed, routers=3, pages=30)
    world.loss = world.delay = world.repeat = 0.05 * (seed > 0)
    for index in range(20):
        world.rng.choice(list(world.routers.values())).open(request(f"r{index}", 100, 30, first=5 + index))
        world.run(0.3)
        if index % 6 == 5:
            world.start_router()
    world.loss = world.delay = world.repeat = 0
    world.run_until_done()
    world.run(8)
    for router in world.routers.values():
        for member, worker in router.coordinator._placement._workers.items():
            assert worker.pages == set(world.nodes[member.id].engine.cache.pools[0].by_hash)


def test_counters_are_those_of_the_cluster_and_outlive_routers_and_workers(vocabulary):
    world = World(vocabulary, routers=2, prefill=0)
    world.replace = False
    for index, router in enumerate(world.routers.values()):
        router.open(request(f"r{index}", 40, 25, first=5 + index))
    world.run_until_done()
    world.run(1.5)
    steps = sum(node.engine.counters.steps for node in world.nodes.values())
    world.kill(world.of_role("decode")[0].name)
    for old in list(world.routers):
        world.start_router(listed_if_free=False)
        world.run(0.5)
        world.kill(old)
    world.run(2)
    names = ("delivered_tokens", "prompt_tokens", "finished:length", "steps", "lost:decode", "routers_lost")
    for router in world.routers.values():
        assert [router.metrics.totals()[name] for name in names] == [50, 80, 2, steps, 1, 2]
        shown = router.metrics.render({}, 0, 0)
        assert b'vllm:time_to_first_token_seconds_count{engine="0",model_name="toy"} 2.0' in shown


def test_the_last_decode_worker_stays_until_every_router_has_dismissed_it(vocabulary):
    world = World(vocabulary, routers=2, prefill=1, decode=1)
    world.replace = False
    idle, busy = world.routers.values()
    busy.open(asked := request("r", max_tokens=600))
    (leaver,) = world.of_role("decode")
    leaver.leaving = True
    world.run(4)
    assert leaver.name not in idle.coordinator.membership.members and leaver.name in world.nodes
    assert not any(message.gone for _, message in world.sent if isinstance(message, m.Ping))
    world.run_until_done()
    world.run(3)
    assert_answered(world, [asked])
    assert world.restarts() == 0 and leaver.name not in world.nodes
    assert any(message.gone == (leaver.name,) for _, message in world.sent if isinstance(message, m.Ping))


def test_resets_reach_the_requests_of_all_routers_and_each_gets_its_own_answers(vocabulary):
    world = World(vocabulary, routers=2)
    first, second = (router.coordinator for router in world.routers.values())
    second.open(asked := request("r", 100, 300), world.now)
    world.run(1)
    with first.resetting(True, False, world.now) as answers, second.resetting(False, False, world.now) as others:
        world.run(0.2)
        assert list(answers.values()) == list(others.values()) == [True] * 4
    world.run_until_done()
    assert_answered(world, [asked])
    assert world.restarts() == 1


def test_a_router_cannot_touch_a_request_of_another_by_using_its_id(vocabulary):
    world = World(vocabulary, routers=2, prefill=0, decode=1)
    owner, other = world.routers.values()
    owner.open(asked := request("r", max_tokens=300))
    world.run(0.3)
    other.open(request("r", first=6))
    world.run(0.3)
    other.coordinator.close("r")
    world.run_until_done()
    assert_answered(world, [asked])
    assert world.restarts() == 0


def test_routers_keep_to_their_own_detokenizers_until_one_is_overloaded(vocabulary):
    world = World(vocabulary, routers=2, detokenizer=2)
    used = []
    for router in world.routers.values():
        for index in range(20):
            router.open(request(f"{router.name}-{index}"))
        used += {entry.detokenizer.id for entry in router.coordinator.journal.values()}
    assert len(used) == len(set(used)) == 2
    for index in range(100):
        router.open(request(f"more-{index}"))
    assert len({entry.detokenizer.id for entry in router.coordinator.journal.values()}) == 2


def test_a_refusal_ends_a_member_only_if_no_other_router_wants_it(vocabulary):
    world = World(vocabulary, routers=2)
    board, (first, second) = world.of_role("decode")[0].switchboard, world.routers.values()
    board.handle(second.address, m.Refused("no"), world.now)
    assert board.live == (first.address,)
    with pytest.raises(UserError, match="refused"):
        board.handle(first.address, m.Refused("no"), world.now)


@pytest.mark.parametrize("seed", range(5))
def test_the_records_of_the_dead_are_bounded_and_no_count_is_lost_or_doubled(monkeypatch, seed):
    monkeypatch.setattr(ledger, "MOST_ENDED", 8)
    monkeypatch.setattr(ledger, "FOLD_AFTER_TICKS", 5)
    rng, ledgers, total = random.Random(seed), [Ledger() for _ in range(3)], 0
    for source in map(str, range(200)):
        total += (count := rng.randrange(1, 100))
        for index, each in enumerate(ledgers):  # all but one may have missed its last report
            each.merge(source, {"steps": count if index == int(source) % 3 else rng.randrange(count)})
        for index, each in enumerate(ledgers):
            if news := each.tick(living=(), folds=index == 0):
                for other in ledgers:
                    other.take(news)
        if rng.random() < 0.1:
            ledgers.append(Ledger())
            ledgers[-1].take(ledgers.pop(0).history())
        ledgers[0].take(rng.choice(ledgers).history())
        assert [each.totals()["steps"] for each in ledgers] == [total] * 3
    assert all(len(each.history().records) < 30 for each in ledgers)
