"""What equal bits cost: two CPU ranks that split outputs, against two that add partial sums, as GPUs may."""

import json
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

import torch.distributed as dist
from torch import Tensor
from typer import Option

from twostroke.bench.harness import run_script
from twostroke.bench.load.report import print_table
from twostroke.cluster.parallel import ParallelLayout
from twostroke.cluster.sampling import SamplingParams
from twostroke.cluster.settings import Settings
from twostroke.engine.distributed.collectives import Ranks
from twostroke.engine.distributed.groups import init_group
from twostroke.engine.loader.runner_loader import load_runner
from twostroke.engine.runner.plan import Plan, PlanEntry
from twostroke.engine.runner.runner import Runner
from twostroke.engine.runner.warmup import map_first_pages

RANKS, LAYERS = 2, 2
SIZES = {
    "hidden_size": 2048, "num_hidden_layers": LAYERS, "num_attention_heads": 16, "num_key_value_heads": 4,
    "head_dim": 128, "vocab_size": 4096, "dtype": "bfloat16",
}  # fmt: skip
MODELS = {
    "dense": SIZES | {"model_type": "qwen3", "intermediate_size": 6144},
    "MoE": SIZES
    | {"model_type": "qwen3_moe", "num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 768},
}
LAYOUTS = [("dense", ParallelLayout(RANKS))] + [
    ("MoE", ParallelLayout(RANKS, by_request, by_expert)) for by_request in (False, True) for by_expert in (False, True)
]
STEPS = {"2 streams": (2, 1), "16 streams": (16, 1), "2 prompts of 64": (2, 64)}  # requests, and the rows of each


@dataclass
class Counted:
    """A process group that counts its collectives, and the bytes that they send to the other rank."""

    group: Any
    calls: int = 0
    sent: int = 0

    def allreduce(self, tensors: list[Tensor]) -> Any:
        self._count(tensors[0].nbytes)
        return self.group.allreduce(tensors)

    def _allgather_base(self, out: Tensor, x: Tensor) -> Any:
        self._count(x.nbytes)
        return self.group._allgather_base(out, x)

    def alltoall_base(self, out: Tensor, x: Tensor, sizes: list[int], sent: list[int]) -> Any:
        self._count(sent[1 - self.group.rank()] * x.itemsize if sent else x.nbytes // RANKS)
        return self.group.alltoall_base(out, x, sizes, sent)

    def _count(self, size: int) -> None:
        self.calls, self.sent = self.calls + 1, self.sent + size


@dataclass
class Trial:
    runner: Runner
    group: Counted
    seconds: list[float] = field(default_factory=list)

    def run(self, ranks: Ranks, requests: int, rows: int) -> None:
        for slot in range(requests):
            first = 97 * (slot + requests * ranks.rank * ranks.layout.dp_attention)
            self.runner.open(slot, range(first, first + rows), SamplingParams())
            map_first_pages(self.runner, slot, rows)
        plan = Plan([PlanEntry(slot, rows) for slot in range(requests)])
        ranks.least(0)
        self.group.calls = self.group.sent = 0
        started = time.perf_counter()
        self.runner.step(plan)()
        self.seconds.append(time.perf_counter() - started)


def measure(rank: int, folder: str, rounds: int) -> list[list[str]]:
    """Both ranks run this, each on one thread."""
    usual = Settings(load_format="dummy", device="cpu", draft="none", threads=1, max_model_len=256, max_running=32)
    host = init_group(replace(usual, tp=RANKS), rank, dist.FileStore(f"{folder}/store", -1), on_gpu=False)._host
    table = []
    for model, layout in LAYOUTS:
        settings = replace(usual, model=f"{folder}/{model}", **vars(layout))
        groups = Counted(host), Counted(host)
        summed, exact = (
            Trial(load_runner(settings, Ranks(rank, layout, group, exact=is_exact)), group)
            for is_exact, group in zip((False, True), groups, strict=True)
        )
        for step, (requests, rows) in STEPS.items():
            for _ in range(1 + rounds):
                for trial in (summed, exact):
                    trial.run(Ranks(rank, layout, host), requests // layout.replicas, rows)
            before, after = (statistics.median(trial.seconds[-rounds:]) for trial in (summed, exact))
            times = f"{1000 * before:.1f}", f"{1000 * after:.1f}", f"{after / before - 1:+.0%}"
            calls, sent = zip(*((str(each.calls), f"{each.sent / 1e3:.0f}") for each in groups), strict=True)
            table.append([f"{model}, {layout}", step, *times, " / ".join(calls), " / ".join(sent)])
    return table


def main(rounds: Annotated[int, Option(min=1, help="Interleaved rounds, after one that warms up.")] = 9) -> None:
    """Time a step of two layers with random weights, in each layout of two ranks."""
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(RANKS, multiprocessing.get_context("spawn")) as processes,
    ):
        for name, config in MODELS.items():
            Path(folder, name).mkdir()
            Path(folder, name, "config.json").write_text(json.dumps(config))
        first, _ = processes.map(measure, range(RANKS), [folder] * RANKS, [rounds] * RANKS)
    print_table(["layout", "step", "summed, ms", "exact, ms", "cost", "collectives", "kB sent"], first)


if __name__ == "__main__":
    run_script("layouts", main)
