"""A step never makes the host wait, and a graph stands for exactly the calls that it replaces. On the dry device."""

import random
from unittest import mock

import pytest
import torch

from tests.gpu.dry import DryKernels, HostWaits, StaleGraph, write_config
from tests.gpu.workloads import DEEPSEEK_V3, random_plans
from tests.support.tiny import write_model
from tests.support.tiny_drafts import write_dspark, write_eagle3
from twostroke.bench.gpu.models import LLAMA_3_8B
from twostroke.cluster.messages import Job, Output, Started
from twostroke.cluster.sampling import SamplingParams
from twostroke.cluster.settings import Settings
from twostroke.decode.engine import make_decode_engine
from twostroke.engine.loader import gpu as gpu_loading
from twostroke.engine.loader.runner_loader import load_runner
from twostroke.engine.runner.plan import Plan, PlanEntry
from twostroke.engine.runner.warmup import run_dummy_steps
from twostroke.kernels.interface import LENGTH

SMALL = {"load_format": "dummy", "max_running": 6, "step_tokens": 64, "max_model_len": 256, "kv_tokens": 2048}
DRAFTED = Plan([PlanEntry(0, 1, 2), PlanEntry(1, 1, 1)], [0, 1], 2)


@pytest.fixture
def load(tmp_path):
    def loaded(kind="llama", warm=False, **changes):
        if kind in ("eagle3", "dspark"):
            model, draft = write_model(tmp_path / "model", num_hidden_layers=7), tmp_path / "draft"
            (write_eagle3 if kind == "eagle3" else write_dspark)(draft, model)
        else:
            config = DEEPSEEK_V3 if kind == "deepseek" else LLAMA_3_8B | {"num_hidden_layers": 2}
            model, draft = write_config(tmp_path, config), "mtp"
        settings = Settings(model=str(model), **SMALL | {"draft": str(draft), "draft_length": "3"} | changes)
        kernels = DryKernels()
        kernels.gpu.seconds = lambda _: 1.0
        with mock.patch.object(gpu_loading, "run_dummy_steps", run_dummy_steps if warm else lambda *_: None):
            return settings, load_runner(settings, kernels=kernels)

    return loaded


@pytest.mark.parametrize("kind", ["llama", "deepseek", "eagle3", "dspark"])
def test_ragged_steps_read_nothing_and_replay_what_they_captured(load, kind):
    _, runner = load(kind)
    gpu, plans = runner.kernels.gpu, list(random_plans(random.Random(1), runner.limits, 8))
    runner.kernels.graphs.eager = True
    with gpu.watched():
        run_dummy_steps(runner, plans)
        launches, replays, waits = gpu.launches, gpu.replays, gpu.waits
        for plan in reversed(plans):
            runner.step(plan)
    assert (gpu.launches, gpu.replays, gpu.waits) == (launches, replays + len(plans), waits)


def test_common_steps_are_one_graph_from_the_start(load):
    _, runner = load(warm=True)
    gpu = runner.kernels.gpu
    launches, replays = gpu.launches, gpu.replays
    for requests in range(1, 7):
        runner.step(Plan([PlanEntry(slot, 1, 3) for slot in range(requests)], range(requests), 3))
        runner.step(Plan([PlanEntry(slot) for slot in range(requests)]))
    assert (gpu.launches, gpu.replays) == (launches, replays + 12)


@pytest.mark.parametrize("draft_length", ["3", "auto"])
def test_the_engine_waits_only_for_the_step_before(load, draft_length):
    settings, runner = load(draft_length=draft_length)
    with mock.patch.object(runner, "propose"):  # at start-up the planner times the head, and waits for it
        engine, gpu = make_decode_engine(settings, runner), runner.kernels.gpu
    kinds = [
        {},
        {"temperature": 0.7, "top_k": 20, "top_p": 0.9},
        {"repetition_penalty": 1.2, "frequency_penalty": 0.5, "logit_bias": ((5, 2.0),)},
        {"logprobs": 2, "prompt_logprobs": 1, "min_tokens": 3, "stop_token_ids": (2,)},
    ]
    events, waits = [], []
    with gpu.watched():
        for key, kind in enumerate(kinds):
            engine.add(Job(key, list(range(key, 12 + key)), SamplingParams(max_tokens=4 + 3 * (3 - key), **kind)))
        while not engine.idle:
            before = gpu.waits
            events += [event for _, event in engine.step() if not isinstance(event, Started)]
            waits.append(gpu.waits - before)
        runner.unpack([(0, [3, 4]), (1, [3])], 1, runner.pack([(0, [1, 2]), (1, [1])], 0))
        runner.restore_state(0, 1, 3)
    assert [event for event in events if not isinstance(event, Output)] == []
    assert {event.request for event in events if event.finish} == set(range(len(kinds)))
    assert waits[0] == 0 and set(waits[1:]) == {1}


FAULTS = {
    "item": lambda rows: int(rows.positions[0]),
    "list": lambda rows: rows.positions.tolist(),
    "mask": lambda rows: rows.tokens[rows.slot_mapping >= 0],
    "branch": lambda rows: bool((rows.state.fields[:, LENGTH] > 0).any()),
    "blocking upload": lambda rows: rows.tokens.copy_(torch.zeros(len(rows))),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_check_finds_a_read_on_the_host(load, fault):
    _, runner = load()
    forward = runner.model.forward
    runner.model.forward = lambda rows, *rest: (FAULTS[fault](rows), forward(rows, *rest))
    with pytest.raises(HostWaits), runner.kernels.gpu.watched():
        runner.step(DRAFTED)


@pytest.mark.parametrize("fault", ["another buffer", "another scalar"])
def test_the_check_finds_a_stale_graph(load, fault):
    _, runner = load()
    runner.kernels.graphs.eager = True
    run_dummy_steps(runner, [DRAFTED, DRAFTED])
    if fault == "another buffer":
        runner.model.embedding = runner.model.embedding.clone()
    else:
        object.__setattr__(runner.model.norm, "eps", 0.5)
    with pytest.raises(StaleGraph):
        runner.step(DRAFTED)
