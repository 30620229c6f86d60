"""The benchmark's whole path at a tiny size."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.gpu.pairs import ON_GPU
from twostroke.bench.gpu.models import LLAMA_3_8B, Sizes

SCRIPT = f"""
from twostroke.bench.gpu.run import run
from twostroke.bench.gpu.models import LLAMA_3_8B, Workload
from twostroke.cluster.settings import Settings

tiny = dict(vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2,
            num_key_value_heads=1, max_position_embeddings=128)
workload = Workload(LLAMA_3_8B | tiny, batches=(2,), prompt=8, output=6, settling=0, long_prompt=16, drafts=2,
                    acceptance=3, runs=1, flushing_bytes=1024)
run(workload, Settings(device={"cuda" if ON_GPU else "cpu"!r}, step_tokens=32))
"""


def test_the_benchmark_prints_every_figure():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, cwd=Path(__file__).parent)
    assert result.returncode == 0, result.stderr[-5000:]
    for pattern in (
        r"2 requests: +[\d.]+ tokens/s, +[\d.]+ ms a step, \d+% of a copy's",
        r"prefill of 16 tokens: [\d.]+ ms, \S+ TFLOP/s",
        r"SYNTHETIC acceptance length 3\n.*AL 3\.00, [\d.]+ x no drafts",
        r"2 x 1 rows on 16 keys: .* x SDPA's speed\n +1 x 16 rows on 16 keys",
        r"generate.*\n +2 requests: .* ours is .*\n +prefill",
    ):
        assert re.search(pattern, result.stdout), result.stdout


def test_the_least_work_is_counted_as_transformers_has_it():
    from transformers import LlamaConfig, LlamaForCausalLM

    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig.from_dict(LLAMA_3_8B))
    weights = sum(module.weight.numel() for module in model.modules() if isinstance(module, torch.nn.Linear))
    sizes = Sizes.of(LLAMA_3_8B)
    assert sizes.step_values(0, 0) == weights
    assert (sizes.step_values(3, 100) - weights) * 2 == 300 * 128 * 1024  # bytes of KV for each token
    assert sizes.prompt_flops(1) == pytest.approx(2 * weights, rel=1e-4)
