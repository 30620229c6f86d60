"""A step never makes the host wait, and a graph stands for exactly the calls that it replaces. On the dry device."""

import random
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.gpu.dry import Dry, DryKernels, HostWaits, StaleGraph, write_config
from tests.gpu.workloads import (
    DEEPSEEK_V3,
    DEEPSEEK_V4,
    DSPARK,
    GEMMA_4,
    GLM_5,
    GPT_OSS,
    MINIMAX_M3,
    QWEN3_5,
    random_plans,
)
from tests.support.tiny import write_model
from tests.support.tiny_drafts import write_dspark, write_eagle3
from twostroke.bench.gpu.models import LLAMA_3_8B
from twostroke.cluster.messages import Job, Output, Started
from twostroke.cluster.sampling import SamplingParams
from twostroke.cluster.settings import Settings
from twostroke.decode.engine import make_decode_engine
from twostroke.distill.recording import RecordingRunner
from twostroke.engine.loader import gpu as gpu_loading
from twostroke.engine.loader.runner_loader import load_runner
from twostroke.engine.runner.plan import Plan, PlanEntry
from twostroke.engine.runner.runner import Runner
from twostroke.engine.runner.warmup import run_dummy_steps
from twostroke.engine.sampling.warmup import warm_up_hooks
from twostroke.kernels.gpu import GpuKernels
from twostroke.kernels.interface import LENGTH

SMALL = {"load_format": "dummy", "max_running": 6, "step_tokens": 64, "max_model_len": 256, "kv_tokens": 2048}
WITHOUT_MTP = {"v4 with dspark": DEEPSEEK_V4 | DSPARK}
CONFIGS = WITHOUT_MTP | {
    "llama": LLAMA_3_8B | {"num_hidden_layers": 2},
    "deepseek": DEEPSEEK_V3,
    "qwen3.5": QWEN3_5,
    "v4": DEEPSEEK_V4,
    "glm": GLM_5,
    "gemma": GEMMA_4,
    "gpt-oss": GPT_OSS,
    "minimax": MINIMAX_M3,
}
KINDS = [
    {},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.9},
    {"repetition_penalty": 1.2, "frequency_penalty": 0.5, "logit_bias": ((5, 2.0),)},
    {"logprobs": 2, "prompt_logprobs": 1, "min_tokens": 3, "stop_token_ids": (2,)},
]
DRAFTED = Plan([PlanEntry(0, 1, 2), PlanEntry(1, 1, 1)], [0, 1], 2)


@pytest.fixture
def load(tmp_path):
    def loaded(kind="llama", warm=False, **changes):
        if kind in ("eagle3", "dspark"):
            model, draft = write_model(tmp_path / "model", num_hidden_layers=7), tmp_path / "draft"
            (write_eagle3 if kind == "eagle3" else write_dspark)(draft, model)
        else:
            model, draft = write_config(tmp_path, CONFIGS[kind]), "auto" if kind in WITHOUT_MTP else "mtp"
        settings = Settings(model=str(model), **SMALL | {"draft": str(draft), "draft_length": "3"} | changes)
        kernels = DryKernels()
        kernels.gpu.seconds = lambda _: 1.0
        with mock.patch.object(gpu_loading, "run_dummy_steps", run_dummy_steps if warm else lambda *_: None):
            return settings, load_runner(settings, kernels=kernels)

    return loaded


@pytest.mark.parametrize("kind", [*CONFIGS, "eagle3", "dspark"])
def test_ragged_steps_read_nothing_and_replay_what_they_captured(load, kind):
    _, runner = load(kind)
    gpu, plans = runner.kernels.gpu, list(random_plans(random.Random(1), runner.limits, 8))
    runner.kernels.graphs.eager = True
    with gpu.watched():
        run_dummy_steps(runner, plans)
        launches, replays, waits = gpu.launches, gpu.replays, gpu.waits
        for plan in reversed(plans):
            runner.step(plan)
    assert (gpu.launches, gpu.waits) == (launches, waits) and gpu.replays >= replays + 3 * len(plans)


def test_a_runner_that_takes_over_a_warm_model_replays_none_of_its_graphs(load):
    _, plain = load(warm=True, draft="none", max_running=1, step_tokens=2)
    launches = plain.kernels.gpu.launches
    Runner.step(RecordingRunner(plain, 4, [1]), Plan([PlanEntry(0)]))
    assert plain.kernels.gpu.launches > launches


def decoding_plans(limits, draw):
    """Every size of batch at every draft length: all alike, one alone that long, and ragged."""
    for requests in range(1, limits.slots + 1):
        for depth in range(min(limits.drafts + 1, limits.rows // requests)):
            ragged = draw.choices(range(draw.randint(0, depth) + 1), k=requests - 1)
            for others in ([depth] * (requests - 1), [0] * (requests - 1), ragged):
                entries = [PlanEntry(slot, 1, drafts) for slot, drafts in enumerate([*others, depth])]
                yield Plan(entries, [entry.slot for entry in entries if entry.drafts], depth)


@pytest.mark.parametrize(
    ("running", "step_tokens", "draft_length"),
    [(40, 100, "4"), pytest.param(256, None, "auto", marks=pytest.mark.long)],
)
def test_every_batch_at_every_draft_length_has_its_graphs_from_the_start(tmp_path, running, step_tokens, draft_length):
    model = write_config(tmp_path, LLAMA_3_8B | {"num_hidden_layers": 1})
    sizes = SMALL | {"max_running": running, "step_tokens": step_tokens, "draft_length": draft_length}
    kernels = GpuKernels(Dry(), torch.bfloat16)
    kernels.gpu.seconds, kernels.gpu.capture = lambda _: 1.0, lambda calls: lambda: None
    runner = load_runner(Settings(model=model, draft="mtp", **sizes), kernels=kernels)
    kernels.gpu.launch = kernels.gpu.capture = mock.Mock(side_effect=AssertionError("a part of a step has no graph"))
    for index, plan in enumerate(decoding_plans(runner.limits, random.Random(0))):
        runner.step(replace(plan, after_sampling=lambda _: None) if index % 4 == 0 else plan)
    print(f"{index + 1} steps on {len(kernels.graphs)} graphs")


@pytest.mark.long
@pytest.mark.parametrize("kind", ["dspark", "eagle3", "qwen3.5", "v4 with dspark"])
def test_so_it_is_with_other_drafts_and_with_recurrent_states(load, kind):
    with mock.patch.object(Dry, "capture", lambda *_: lambda: None):
        _, runner = load(kind, warm=True, max_running=40, step_tokens=100, draft_length="auto")
    gpu = runner.kernels.gpu
    gpu.launch = gpu.run = gpu.capture = mock.Mock(side_effect=AssertionError("a part of a step has no graph"))
    for plan in decoding_plans(runner.limits, random.Random(0)):
        runner.step(plan)
        if runner.draft_block > 1:  # the device deals the rows
            entries = [replace(entry, most=plan.depth) for entry in plan.entries]
            runner.step(Plan(entries, range(len(entries)), plan.depth))


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen, self.largest = set(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen |= set() if func.is_view else {str(func)}
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not (func.is_view or func._schema.is_mutable):
            self.largest = max(self.largest, result.nbytes)
        return result


def test_the_warm_up_reaches_every_kernel_of_penalties_and_logprobs(load):
    settings, runner = load(draft="none")
    engine, gpu = make_decode_engine(settings, runner), runner.kernels.gpu

    def kernels_of(work):
        with mock.patch.object(gpu, "launch") as launch, gpu.watched(), Operations() as operations:
            work()
        return operations.seen | {call.args[0].__name__ for call in launch.call_args_list}

    def serve():
        for key, kind in enumerate(KINDS):
            engine.add(Job(key, list(range(key, 12 + key)), SamplingParams(max_tokens=3, **kind)))
        while not engine.idle:
            engine.step()

    assert kernels_of(serve) <= kernels_of(partial(warm_up_hooks, runner))


def test_a_scored_prompt_takes_little_of_the_memory_that_the_pool_leaves(load):
    settings, runner = load(draft="none", step_tokens=4096, max_model_len=8192, kv_tokens=8192)
    engine = make_decode_engine(settings, runner)
    run_dummy_steps(runner, [Plan([PlanEntry(0, 4096, scored=4095)])])  # makes the buffers that start-up measures
    engine.add(Job("scored", list(range(4096)), SamplingParams(max_tokens=1, prompt_logprobs=1)))
    with runner.kernels.gpu.watched(), Operations() as operations:
        engine.step()
    assert 0 < operations.largest < gpu_loading.SPARE_BYTES / 8


@pytest.mark.parametrize("draft_length", ["3", "auto"])
def test_the_engine_waits_only_for_the_step_before(load, draft_length):
    settings, runner = load(draft_length=draft_length)
    with mock.patch.object(runner, "propose"):  # at start-up the planner times the head, and waits for it
        engine, gpu = make_decode_engine(settings, runner), runner.kernels.gpu
    events, waits = [], []
    with gpu.watched():
        for key, kind in enumerate(KINDS):
            engine.add(Job(key, list(range(key, 12 + key)), SamplingParams(max_tokens=4 + 3 * (3 - key), **kind)))
        while not engine.idle:
            before = gpu.waits
            events += [event for _, event in engine.step() if not isinstance(event, Started)]
            waits.append(gpu.waits - before)
        runner.unpack([(0, [3, 4]), (1, [3])], 1, runner.pack([(0, [1, 2]), (1, [1])], 0))
        runner.restore_state(0, 1, 3)
    assert [event for event in events if not isinstance(event, Output)] == []
    assert {event.request for event in events if event.finish} == set(range(len(KINDS)))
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
