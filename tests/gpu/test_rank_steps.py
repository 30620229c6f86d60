"""Two ranks' steps on the dry device. NCCL needs the same collectives on both, and the same ones of them in graphs."""

import random
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest

from tests.gpu.dry import DryKernels, write_config
from tests.gpu.workloads import DEEPSEEK_V4, DSPARK, QWEN3_5
from twostroke.cluster.sampling import SamplingParams
from twostroke.cluster.settings import Settings
from twostroke.engine.distributed.collectives import Ranks
from twostroke.engine.executor import rank_worker
from twostroke.engine.executor.data_parallel import DataParallelExecutor
from twostroke.engine.executor.tensor_parallel import TensorParallelExecutor
from twostroke.engine.loader import gpu as gpu_loading
from twostroke.engine.loader.runner_loader import load_runner
from twostroke.engine.runner.plan import Plan, PlanEntry
from twostroke.kernels.gpu import graphs

SMALL = {"load_format": "dummy", "max_running": 8, "step_tokens": 64, "max_model_len": 256, "kv_tokens": 4096}
MODELS = {"qwen3.5": (QWEN3_5, "mtp"), "v4": (DEEPSEEK_V4 | DSPARK, "auto")}
ROOM = 24  # for graphs, which the steps use up
DONE = SimpleNamespace(wait=lambda: None)


class Group:
    """Moves nothing. It notes each collective: its kind, whether it is in a graph, and what goes to and fro."""

    def __init__(self, gpu, rank):
        self.gpu, self.rank, self.log = gpu, rank, []

    def note(self, kind, sent, received):
        self.log.append((kind, self.gpu.trace is not None, sent, received))
        return DONE

    def _allgather_base(self, out, own):
        out.view(2, -1).copy_(own.view(1, -1))
        return self.note("gather", own.nbytes, out.nbytes // 2)

    def alltoall_base(self, out, x, received, sent):
        other = 1 - self.rank
        return self.note("swap", sent[other] if sent else x.numel() // 2, received[other] if sent else out.numel() // 2)

    def allreduce(self, tensors):
        return self.note("sum", tensors[0].nbytes, tensors[0].nbytes)

    def broadcast(self, tensors):
        return self.note("broadcast", tensors[0].nbytes, tensors[0].nbytes)


def start(settings):
    """The real executor, whose messages the other rank handles at once."""
    loaded, groups = [], []
    for rank in range(2):
        kernels = DryKernels(reproducible=settings.reproducible)
        groups.append(group := Group(kernels.gpu, rank))
        ranks = Ranks.of(settings, rank, group, group)
        with mock.patch.object(gpu_loading, "run_dummy_steps"):
            loaded.append((load_runner(settings, ranks, kernels), ranks))
        kernels.graphs = graphs.Graphs(kernels.gpu, ROOM)
    with mock.patch.object(rank_worker, "load_runner", return_value=loaded[1][0]):
        other = rank_worker.RankWorker(settings, loaded[1][1], None)
    processes = SimpleNamespace(send=lambda _, message: other.handle(message), broadcast=other.handle)
    return (DataParallelExecutor if settings.dp_attention else TensorParallelExecutor)(*loaded[0], processes), groups


def lopsided_plans(draw, deals):
    """Even slots are one data-parallel rank's. The other is often idle, and never has its draft rows dealt."""
    for count in range(10):
        slots = draw.sample(range(0, 8, 2 if count % 3 else 1), draw.randint(1, 4))
        entries = [PlanEntry(slot, 1, draw.randint(0, 3)) for slot in slots]
        depth = max(entry.drafts for entry in entries)
        entries = [replace(entry, most=depth * (deals and entry.slot % 2 == 0)) for entry in entries]
        drafting = [entry.slot for entry in entries if entry.drafts or entry.most]
        if count % 4 == 3 and 7 not in slots:
            entries.append(PlanEntry(7, draw.randint(2, 40), sample=False))
        yield Plan(entries, drafting, depth, after_sampling=(lambda _: None) if count % 5 == 4 else None)


@pytest.mark.parametrize(
    ("name", "dp_attention", "expert_parallel", "reproducible"),
    [
        pytest.param(*case, marks=() if case == ("v4", True, True, False) else pytest.mark.long)
        for name in MODELS
        for layout in ((True, True), (True, False), (False, True))
        for case in ((name, *layout, False), (name, *layout, True))
    ],
)
def test_ranks_agree_on_graphs_and_never_wait(tmp_path, monkeypatch, name, dp_attention, expert_parallel, reproducible):
    monkeypatch.setattr(graphs, "RUNS_BEFORE_CAPTURE", 2)
    config, draft = MODELS[name]
    flags = {"dp_attention": dp_attention, "expert_parallel": expert_parallel, "reproducible": reproducible}
    settings = Settings(model=write_config(tmp_path, config), draft=draft, draft_length="3", tp=2, **SMALL | flags)
    executor, groups = start(settings)
    with groups[0].gpu.watched():
        for slot in range(8):
            executor.open(slot, [0] * 40, SamplingParams(temperature=slot % 2))
        for plan in 2 * list(lopsided_plans(random.Random(0), executor.draft_block > 1)):
            executor.step(plan)
    first, second = (group.log for group in groups)
    assert first == [(kind, in_graph, received, sent) for kind, in_graph, sent, received in second]
    assert {in_graph for _, in_graph, _, _ in first} == {False, True}
    assert all(group.gpu.replays and not group.gpu.waits for group in groups)
    assert not executor.kernels.graphs._shared._room
