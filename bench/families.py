"""The CPU kernels of the newer families, on random weights: Qwen3.5's speed, and how sparse attention grows."""

import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from typer import Option

from twostroke.bench.harness import run_script
from twostroke.bench.load.report import print_table
from twostroke.cluster.pages import PAGE_TOKENS, pages_for
from twostroke.cluster.sampling import SamplingParams
from twostroke.cluster.settings import Settings
from twostroke.engine.loader.runner_loader import load_runner
from twostroke.engine.runner.plan import Plan, PlanEntry
from twostroke.engine.runner.runner import Runner
from twostroke.engine.runner.warmup import map_first_pages
from twostroke.kernels.cpu import limits, processor
from twostroke.kernels.cpu.backend import CpuKernels
from twostroke.kernels.interface import FIELDS, Entries, MLAHeads, Norm, Rows, Slots

QWEN3_5 = {
    "model_type": "qwen3_5_text", "hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24,
    "num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16, "tie_word_embeddings": True,
    "dtype": "bfloat16",
}  # fmt: skip
PROMPT, STEPS = 512, 16
CONTEXTS = 2_000, 20_000
HEADS, RANK, INDEX_HEADS, INDEX_SIZE, TOP = 16, 512, 32, 128, 256
# The width of the rotated key, the window, and the tokens in a selected entry
SPARSE = {"GLM-5": (64, 0, 1), "DeepSeek-V4": (0, 128, 4)}


def seconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def prefill(runner: Runner, tokens: list[int]) -> None:
    """Sampled, so that every step reads the whole output layer."""
    runner.open(0, tokens, SamplingParams(temperature=1.0))
    map_first_pages(runner, 0, len(tokens) + STEPS + 1)
    for start in range(0, len(tokens), runner.limits.rows):
        rows = min(runner.limits.rows, len(tokens) - start)
        runner.step(Plan([PlanEntry(0, rows, sample=start + rows == len(tokens))]))()


def time_qwen(rounds: int, quantize: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(QWEN3_5))
        settings = Settings(
            model=folder, load_format="dummy", device="cpu", draft="none", max_model_len=1024, quantize=quantize
        )
        runner = load_runner(settings)
    dtype = torch.bfloat16 if processor.HAS_BF16_DOT else torch.float32  # emulated bfloat16 is far slower
    peer = AutoModelForCausalLM.from_config(AutoConfig.for_model(**QWEN3_5), dtype=dtype).eval()  # type: ignore[no-untyped-call]
    torch.set_num_threads(processor.usable_cores())
    in_layers = sum(weight.numel() for weight in peer.model.layers.parameters() if weight.dim() == 2)
    tokens, figures = list(range(PROMPT)), []
    for _ in range(1 + rounds):
        ours = PROMPT / seconds(lambda: prefill(runner, tokens))
        step = statistics.median(seconds(lambda: runner.step(Plan([PlanEntry(0)]))()) for _ in range(STEPS))
        bandwidth, flops = limits.measure()
        with torch.no_grad():
            theirs = PROMPT / seconds(lambda: peer(torch.tensor([tokens]), logits_to_keep=1))
        decoding = 1 / step, runner.model.matrix_bytes / step / bandwidth, bandwidth
        figures.append((*decoding, ours, theirs, ours / theirs, 2 * in_layers * ours / flops, flops))
    speed, share, bandwidth, ours, theirs, ratio, busy, flops = map(statistics.median, zip(*figures[1:], strict=True))
    size = runner.model.matrix_bytes / 1e9
    print(
        f"Qwen3.5 of 0.8B, one stream: {speed:.1f} tokens/s, {size:.2f} GB at {share:.0%} of {bandwidth / 1e9:.1f} GB/s"
    )
    print(f"A prompt of {PROMPT}: {ours:.0f} tokens/s, {ratio:.2f} times the {theirs:.0f} of transformers in {dtype}")
    print(f"Its layers' GEMMs alone come to {busy:.0%} of the {flops / 1e9:.0f} GFLOP/s of the default GEMM in cache")


def time_sparse(context: int, rotated: int, window: int, run: int) -> tuple[float, float]:
    """Seconds for one row of one layer: in the indexer, and in attention."""
    kernels, pages = CpuKernels(kv_dtype=torch.float16), pages_for(context)
    table, zero, last = torch.randperm(pages).int()[None], torch.zeros(1).int(), torch.tensor([context - 1]).int()
    rows = Rows(Slots(torch.zeros(1, FIELDS).int(), zero, table), zero, zero, 1, last, last, zero, zero)

    def cache(rank: int, rotated: int, run: int) -> torch.Tensor:
        return kernels.mla_cache(pages, rank, rotated, PAGE_TOKENS // run).normal_()

    selected, keys = torch.zeros(1, TOP).int(), Entries(cache(INDEX_SIZE, 0, run), table, run)
    sources = [Entries(cache(RANK, rotated, 1), table, window=window)] * bool(window)
    sources.append(Entries(cache(RANK, rotated, run), table, run, selected=selected))
    widths = INDEX_HEADS * INDEX_SIZE, INDEX_HEADS, HEADS * RANK, HEADS * rotated, HEADS * RANK
    index_queries, weights, queries, rotary, out = (torch.randn(1, width) for width in widths)
    heads = MLAHeads(HEADS, RANK, rotated, RANK**-0.5, zero, Norm(zero, 0.0))

    def median(name: str, calls: Callable[[], None]) -> float:
        return statistics.median(seconds(lambda: kernels.replay(name, calls)) for _ in range(41))

    indexing = median("index", lambda: kernels.select(index_queries, weights, rows, keys, 0, selected))
    return indexing, median("attend", lambda: kernels.sparse_attention(queries, rotary, rows, heads, sources, out))


def main(
    rounds: Annotated[int, Option(min=1, help="Interleaved rounds, after one that warms up.")] = 3,
    int4: Annotated[bool, Option("--int4", help="As --quantize int4.")] = False,
) -> None:
    """Time Qwen3.5 against the machine's bandwidth and transformers, and sparse attention against its indexer."""
    table = []
    for name, shape in SPARSE.items():
        short, long = (time_sparse(context, *shape) for context in CONTEXTS)
        for part, before, after in zip(
            ("indexer", "attention", "both"), (*short, sum(short)), (*long, sum(long)), strict=True
        ):
            table.append([f"{name}, {part}", f"{1000 * before:.2f}", f"{1000 * after:.2f}", f"{after / before:.1f}"])
    print_table(["ms for a row and layer", *(f"{context:,} tokens" for context in CONTEXTS), "growth"], table)
    time_qwen(rounds, "int4" if int4 else None)


if __name__ == "__main__":
    run_script("families", main)
