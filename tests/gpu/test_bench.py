"""The benchmark: at its real size on the dry device, and its whole path at a tiny size."""

import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from tests.gpu.dry import Dry, DryKernels, write_config
from tests.gpu.pairs import ON_GPU
from twostroke.bench.gpu import run as benchmark
from twostroke.bench.gpu.models import LLAMA_3_8B, Sizes, Workload, expert_values
from twostroke.checkpoint.config import Checkpoint
from twostroke.cluster.errors import UserError
from twostroke.cluster.settings import Settings
from twostroke.engine.distributed.collectives import ALONE
from twostroke.engine.engine import Engine
from twostroke.engine.loader.model_loader import load_model
from twostroke.kernels.gpu import GpuKernels

SCRIPT = f"""
import sys
from twostroke.bench.gpu.run import run
from twostroke.bench.gpu.models import LLAMA_3_8B, QWEN3_5, Workload
from twostroke.cluster.settings import Settings

tiny = dict(vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2,
            num_key_value_heads=1, max_position_embeddings=128)
experts = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16, shared_expert_intermediate_size=16,
               head_dim=16, full_attention_interval=1)
workload = Workload(LLAMA_3_8B | tiny, {{"qwen3.5": QWEN3_5 | tiny | experts}}, batches=(2,), prompt=8, output=3,
                    settling=0, long_prompt=16, long_context=32, beside_long=1, drafts=2, acceptance=3, runs=1,
                    flushing_bytes=1024)
run(workload, Settings(device={"cuda" if ON_GPU else "cpu"!r}, step_tokens=32, kv_tokens=512), sys.argv[1:])
"""
SPEED = r" +2 requests: +[\d.]+ tokens/s, +[\d.]+ ms a step"


def bench(*parts):
    return subprocess.run(
        [sys.executable, "-c", SCRIPT, *parts], capture_output=True, text=True, cwd=Path(__file__).parent
    )


@pytest.fixture
def dry(monkeypatch):
    """Every part but `generate`, whose peer reads its tensors. The hand-off, which needs data too, takes 1 ms."""
    gpu, step = Dry(), Engine.step
    gpu.seconds, gpu.capture = lambda _: 1.0, lambda calls: lambda: None

    def watched_step(engine):
        with gpu.watched():
            return step(engine)

    def make_kernels(settings, _):
        return GpuKernels(gpu, torch.bfloat16, fp8_kv=settings.kv_dtype == "fp8")

    monkeypatch.setattr(Engine, "step", watched_step)
    monkeypatch.setattr(benchmark, "make_kernels", make_kernels)
    monkeypatch.setattr(benchmark, "time_handoff", lambda *_: (2**20, 1e-3))
    return partial(benchmark.run, settings=Settings())


def test_a_part_that_fails_does_not_stop_the_next(dry, capsys):
    sizes = {"batches": (2,), "output": 2, "settling": 0, "beside_long": 1, "runs": 1, "families": {}}
    workload = Workload(Workload().config | {"num_hidden_layers": 1}, **sizes)
    with pytest.raises(UserError, match=r"these parts failed: qwen3\.5$"):
        dry(workload, parts=["qwen3.5", "plain", "attention"])
    printed = capsys.readouterr().out
    assert re.search(rf"one context of 32000 tokens among 1 short ones\n{SPEED}", printed), printed
    assert "1 x 4096 rows on 4096 keys" in printed


@pytest.mark.long
def test_the_real_workload_fits_and_never_makes_the_host_wait(dry, capsys):
    dry(Workload(output=2, settling=0, runs=1), parts=[part for part in benchmark.PARTS if part != "generate"])
    assert len(re.findall(r"128 requests: +[\d.]+ tokens/s", capsys.readouterr().out)) == 7


@pytest.mark.long
def test_the_benchmark_prints_every_figure():
    result = bench("plain", "drafts", "fp8", "qwen3.5", "attention", "generate")
    assert result.returncode == 0, result.stderr[-5000:]
    for pattern in (
        rf"plain, at \d+ s\n{SPEED}, \d+% of a copy's",
        r"prefill of 16 tokens: [\d.]+ ms, \S+ TFLOP/s",
        rf"one context of 32 tokens among 1 short ones\n{SPEED}",
        rf"top-p\n{SPEED}, [\d.]+ x plain\n.*logprobs\n{SPEED}, [\d.]+ x plain",
        r"hand-off of 16 tokens: [\d.]+ ms, \S+ GB/s",
        rf"SYNTHETIC acceptance length 3\n{SPEED}, AL 3\.00, [\d.]+ x plain",
        rf"weights and KV\n{SPEED}, [\d.]+ x plain\n +prefill",
        rf"1 layers\n{SPEED}; reading its experts takes \d+%.*\n +prefill",
        r"2 x 1 rows on 16 keys: .* x SDPA's speed\n +1 x 1 rows on 32 keys.*\n +1 x 16 rows on 16 keys",
        r"generate.*\n +2 requests: .* ours is .*\n +prefill",
    ):
        assert re.search(pattern, result.stdout), result.stdout


@pytest.mark.parametrize("family", Workload().families)
def test_a_family_loads_at_its_real_size_and_its_experts_are_counted(tmp_path, family):
    config, kernels, stacked = Workload().families[family], DryKernels(), []
    stack = kernels.stack
    kernels.stack = lambda *arguments, **options: stacked.append(stack(*arguments, **options)) or stacked[-1]
    settings = Settings(model=write_config(tmp_path, config), load_format="dummy", draft="none")
    load_model(settings, Checkpoint.open(settings.model, weights=False), kernels, 256, ALONE)
    weights = sum(each.data.numel() for each in stacked if len(each.data) == 256)
    assert expert_values(config, 10**6) == weights
    assert expert_values(config, 1) == pytest.approx(weights * config["num_experts_per_tok"] / 256)


def test_the_least_work_is_counted_as_transformers_has_it():
    from transformers import LlamaConfig, LlamaForCausalLM

    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig.from_dict(LLAMA_3_8B))
    weights = sum(module.weight.numel() for module in model.modules() if isinstance(module, torch.nn.Linear))
    sizes = Sizes.of(LLAMA_3_8B)
    assert sizes.step_values(0, 0) == weights
    assert (sizes.step_values(3, 100) - weights) * 2 == 300 * 128 * 1024  # bytes of KV for each token
    assert sizes.prompt_flops(1) == pytest.approx(2 * weights, rel=1e-4)
