"""What the router knows of the workers' caches, and how it resets them, on the simulated network."""

import pytest

from tests.router.test_recovery import assert_answered, request
from tests.support.simulated_cluster import World
from twostroke.cluster import messages as m
from twostroke.text.detokenizer import TokenBytes


@pytest.fixture(scope="module")
def vocabulary(tiny_model):
    return TokenBytes.load(tiny_model)


def assert_the_router_knows_every_pool(world):
    known = {member.id: worker.pages for member, worker in world.coordinator._placement._workers.items()}
    for node in world.of_role("prefill") + world.of_role("decode"):
        assert known[node.name] == set(node.engine.cache.pools[0].by_hash), node.name


@pytest.mark.parametrize("seed", range(4))
def test_lost_late_and_repeated_reports_leave_the_router_with_what_the_pools_hold(vocabulary, seed):
    world = World(vocabulary, seed, pages=30)
    world.loss = world.delay = world.repeat = 0.05
    for index in range(30):
        world.open(request(f"r{index}", 100, 8, first=5 + index))
        world.run(0.5)
    world.loss = world.delay = world.repeat = 0
    world.run_until_done()
    world.run(8)
    assert_the_router_knows_every_pool(world)
    assert any(isinstance(message, m.ListCache) for _, message in world.sent)
    assert any(node.engine.cache.pools[0].evictions for node in world.nodes.values())


@pytest.mark.parametrize("running_requests", [False, True])
def test_a_reset_forgets_all_pages_and_changes_no_open_answer(vocabulary, running_requests):
    world, requests = World(vocabulary), [request("done", 100, 4), request("open", 100, 300, first=6)]
    for each in requests:
        world.open(each)
    world.run(1)
    assert list(world.coordinator.journal) == ["open"]
    with world.coordinator.resetting(running_requests, False, world.now) as answers:
        world.run(0.2)
        assert list(answers.values()) == [True] * 4
    world.open(again := request("gone", 100, 4))  # the prompt of "done"
    world.run_until_done()
    assert again.prompt == requests[0].prompt and world.texts["gone"][0].cached_tokens == 0
    assert_answered(world, [*requests, again])
    assert world.restarts() == running_requests
    world.run(3)
    assert_the_router_knows_every_pool(world)
