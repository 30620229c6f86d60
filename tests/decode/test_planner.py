"""The planners against simulated devices and heads. Nothing here is timed: the clock is simulated too."""

from functools import cache

import pytest

from tests.decode.simulation import DEVICES, LONGEST, Simulation
from twostroke.decode.speculation.acceptance import rates_from_curve
from twostroke.decode.speculation.costs import CostCurve
from twostroke.golden.lookup import Golden
from twostroke.golden.table import Row

CASES = [("stepwise", device, count) for device in ("fast cpu", "slow cpu") for count in (1, 4, 16, 32)]
CASES += [("ahead", "gpu", count) for count in (1, 16, 64, 128, 256)] + [("ahead", "fast cpu", 4)]
GOLDEN = Golden({False: Row("model", "mtp", False, {1: 1.8, 2: 2.44, 3: 2.95, 4: 3.36}, temperature=0.0)})


@cache
def best_fixed(device, requests, quality):
    """By formula, so that the yardstick has no noise."""
    step, depth = DEVICES[device]
    return max(
        requests * sum(quality**j for j in range(k + 1)) / (step(requests * (k + 1)) + k * depth(requests))
        for k in range(LONGEST + 1)
    )


def steps_for(requests):
    return max(3000 // requests, 64)


@pytest.mark.parametrize("quality", [0.0, 0.55, 0.8])
@pytest.mark.parametrize("kind, device, requests", CASES)
def test_auto_matches_the_best_fixed_length_under_noisy_timing(kind, device, requests, quality):
    simulation = Simulation(device, requests, lambda slot: quality, noise=0.2)
    rate = simulation.run(simulation.planner(kind, GOLDEN), steps_for(requests))
    assert rate >= 0.95 * best_fixed(device, requests, quality)


def test_a_large_batch_that_gains_nothing_is_seldom_planned(monkeypatch):
    simulation, plans = Simulation("slow cpu", 32, lambda slot: 0.0), []
    planner = simulation.planner("stepwise", GOLDEN)
    simulation.run(planner, 200)
    select = planner._select
    monkeypatch.setattr(planner, "_select", lambda *arguments: plans.append(1) or select(*arguments))
    simulation.run(planner, 80)
    assert len(plans) == 10


@pytest.mark.parametrize("requests", [1, 4, 16, 32])
@pytest.mark.parametrize("quality", [0.0, 0.55])
def test_a_meaningless_confidence_does_no_harm(requests, quality):
    simulation = Simulation("fast cpu", requests, lambda slot: quality, honest=False)
    rate = simulation.run(simulation.planner("stepwise"), 2 * steps_for(requests))
    assert rate >= 0.95 * best_fixed("fast cpu", requests, quality)


def test_confidence_beats_every_fixed_length():
    simulation = Simulation("slow cpu", 1, lambda slot: 0.7)
    assert simulation.run(simulation.planner("stepwise"), 4000) > best_fixed("slow cpu", 1, 0.7)


@pytest.mark.parametrize(("requests", "quality", "pays"), [(8, 0.7, False), (64, 0.0, False), (128, 0.7, True)])
def test_dealing_rows_gains_as_much_as_waiting_for_the_confidences(requests, quality, pays):
    rates = {}
    for kind in ("dealing", "stepwise", "ahead"):
        simulation = Simulation("gpu, block draft", requests, lambda slot: quality, noise=0.2)
        rates[kind] = simulation.run(simulation.planner(kind, GOLDEN), steps_for(requests))
    assert rates["dealing"] >= 0.97 * max(rates.values())
    assert (rates["ahead"] < 0.97 * rates["dealing"]) == pays


@pytest.mark.parametrize("kind, device", [("stepwise", "fast cpu"), ("ahead", "gpu")])
def test_it_goes_down_to_no_drafts_and_back_and_the_alarm_follows(kind, device):
    simulation = Simulation(device, 1, lambda slot: 0.0)
    planner = simulation.planner(kind, GOLDEN)
    simulation.run(planner, 7000)
    assert simulation.run(planner, 500) >= 0.98 * best_fixed(device, 1, 0.0)
    assert planner.drift()[2]
    simulation.quality = lambda slot: 0.8
    simulation.run(planner, 500)
    assert simulation.run(planner, 1500) >= 0.95 * best_fixed(device, 1, 0.8)
    assert not planner.drift()[2]


@pytest.mark.parametrize("kind, device, requests", [("stepwise", "fast cpu", 4), ("ahead", "gpu", 64)])
def test_lengths_are_ragged_by_request(kind, device, requests):
    simulation = Simulation(device, requests, lambda slot: 0.9 if slot % 2 else 0.1, honest=False)
    simulation.run(simulation.planner(kind), 150)
    assert sum(simulation.lengths[1::2]) >= sum(simulation.lengths[::2]) + requests // 2


@pytest.mark.parametrize("requests", [1, 16])
@pytest.mark.parametrize("exponent", [0.6, -0.4])
def test_a_wrongly_measured_cost_curve_is_corrected(requests, exponent):
    simulation = Simulation("fast cpu", requests, lambda slot: 0.6, noise=0.1)
    planner = simulation.planner("stepwise", skew=lambda rows: rows**exponent)
    simulation.run(planner, 1000)
    assert simulation.run(planner, steps_for(requests)) >= 0.95 * best_fixed("fast cpu", requests, 0.6)


def test_a_long_lookup_match_takes_the_place_of_the_head():
    simulation = Simulation("fast cpu", 1, lambda slot: 0.5)
    simulation.script = lambda position: position % 40
    planner = simulation.planner("stepwise")
    simulation.run(planner, 100)
    simulation.propose = lambda slots, depth: pytest.fail("the head was asked")
    assert simulation.run(planner, 50) > 3 * best_fixed("fast cpu", 1, 0.5)


def test_the_golden_curve_is_the_prior():
    assert rates_from_curve({1: 1.8, 2: 2.2}, 3) == pytest.approx([0.8, 0.5, 0.5])
    assert all(0 < rate < 1 for rate in rates_from_curve({3: 3.01, 6: 3.77, 7: 3.73, 8: 3.47}, 12))
    first_lengths = []
    for cells in ({1: 1.25, 2: 1.3}, {1: 1.9, 2: 2.7}):
        simulation = Simulation("gpu", 1, lambda slot: 0.5)
        simulation.run(simulation.planner("ahead", Golden({False: Row("model", "mtp", False, cells)})), 1)
        first_lengths += simulation.lengths
    assert first_lengths[0] <= 1 and first_lengths[1] >= 6


def test_a_request_s_thinking_mode_selects_its_row():
    rows = {True: Row("model", "mtp", True, {3: 3.0}), False: Row("model", "mtp", False, {3: 2.0})}
    simulation = Simulation("gpu", 3, lambda slot: 0.5)
    for request, thinking in zip(simulation.batch, (True, False, None), strict=True):
        request.params = type(request.params)(thinking=thinking)
    policy = simulation.fixed(3, Golden(rows, default_thinking=True, synthetic=True))
    assert [choice.forced for choice in policy.choose(simulation.batch, 0)] == [2, 1, 2]


def test_a_curve_rises_and_pads():
    assert CostCurve({1: 5.0, 2: 2.0, 4: 4.0}).table(6)[:7] == [2, 2, 2, 3, 4, 5, 6]
    assert CostCurve({1: 1.0, 4: 2.0, 8: 3.0}, padded=True).table(8)[1:9] == [1, 2, 2, 2, 3, 3, 3, 3]
