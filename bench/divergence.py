"""`python -m twostroke.bench.divergence`: how far each precision strays from the model, beside llama.cpp's.

The reference is the checkpoint's own weights, with float32 everywhere else. It writes some answers, and every arm then
gives its distribution for each of their tokens.
"""

import json
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor
from typer import Option

from twostroke.bench.harness import run_script
from twostroke.bench.load import workloads
from twostroke.bench.load.options import BenchOptions
from twostroke.bench.load.report import print_table
from twostroke.bench.peers import llama
from twostroke.bench.peers.servers import check_environment
from twostroke.checkpoint.config import Checkpoint
from twostroke.cluster.errors import UserError
from twostroke.cluster.sampling import SamplingParams
from twostroke.cluster.settings import Settings
from twostroke.engine.engine import Engine
from twostroke.engine.loader.runner_loader import load_runner
from twostroke.engine.offline import generate
from twostroke.engine.runner.plan import Plan, PlanEntry
from twostroke.engine.runner.runner import Runner
from twostroke.engine.runner.warmup import map_first_pages
from twostroke.text.prompt_encoder import PromptEncoder

REFERENCE = {"activations": "float32", "kv_dtype": "float32"}
ARMS: dict[str, dict[str, Any]] = {
    "twostroke": {},
    "twostroke --kv-dtype int8": {"kv_dtype": "int8"},
    "twostroke --quantize int8": {"quantize": "int8"},
    "twostroke, both": {"quantize": "int8", "kv_dtype": "int8"},
    "twostroke --quantize int4": {"quantize": "int4"},
}
LONGEST_PROMPT = 512


@dataclass(frozen=True)
class AnsweredPrompt:
    tokens: list[int]
    prompt_length: int


def divergence(reference: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """For each row of logits: KL(reference || arm) in nats, and whether their likeliest tokens agree."""
    expected, found = reference.double().log_softmax(-1), logits.double().log_softmax(-1)
    return (expected.exp() * (expected - found)).sum(-1), reference.argmax(-1) == logits.argmax(-1)


def answer_logits(runner: Runner, text: AnsweredPrompt) -> Tensor:
    """The logits that predict each token of the answer."""
    inputs, found = text.tokens[:-1], []
    runner.open(0, inputs, SamplingParams())
    map_first_pages(runner, 0, len(inputs))
    entry = PlanEntry(0, len(inputs), sample=False, scored=len(text.tokens) - text.prompt_length)
    runner.step(Plan([entry], before_sampling=lambda logits: found.append(logits.values.clone())))()
    return found[0]


def write_answers(runner: Runner, checkpoint: Checkpoint, count: int, output_len: int) -> list[AnsweredPrompt]:
    """Sampled, since a small model's greedy text soon repeats itself, which any precision predicts."""
    encoder = PromptEncoder(checkpoint)
    conversations = workloads.build(BenchOptions("mixed", num_prompts=count))
    prompts = [encoder.encode(list(each.messages))[-LONGEST_PROMPT:] for each in conversations]
    stops = checkpoint.eos_token_ids
    params = [SamplingParams(output_len, 0.8, seed=seed, stop_token_ids=stops) for seed in range(count)]
    outputs = sorted(generate(Engine(runner), prompts, params))
    return [AnsweredPrompt(prompts[index] + output, len(prompts[index])) for index, output in outputs]


def llama_logits(environment: Path, gguf: Path, texts: Sequence[AnsweredPrompt]) -> Iterator[Tensor]:
    with tempfile.TemporaryDirectory() as folder:
        listed = json.dumps([[text.tokens, text.prompt_length] for text in texts])
        command: list[Path | str] = [
            environment / "bin/python",
            "-P",
            Path(llama.__file__).with_name("llama_logits.py"),
            gguf,
            folder,
        ]
        done = subprocess.run(command, input=listed, capture_output=True, text=True)
        if done.returncode:
            raise UserError(f"llama.cpp failed: {done.stderr.strip()[-300:]}")
        for number in range(len(texts)):
            yield torch.from_numpy(np.load(Path(folder) / f"{number}.npy"))


def table_row(name: str, references: Sequence[Tensor], logits: Iterator[Tensor]) -> list[str]:
    parts = [divergence(reference, found) for reference, found in zip(references, logits, strict=True)]
    nats, agree = (torch.cat(column) for column in zip(*parts, strict=True))
    return [name, f"{nats.mean():.6f}", f"{nats.quantile(0.99):.6f}", f"{agree.float().mean():.1%}"]


def main(
    model: Annotated[str, Option(help="A Hugging Face name or a folder.")] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    num_prompts: Annotated[int, Option(min=1, max=256, help="From the mixed workload.")] = 24,
    output_len: Annotated[int, Option(min=1, max=1024, help="Most tokens in an answer.")] = 128,
    llama_env: Annotated[Path | None, Option(envvar="LLAMA_ENV", help="From scripts/build-llama.sh.")] = None,
    work_dir: Annotated[Path, Option(help="Keeps the converted weights.")] = Path("build/peers"),
    only: Annotated[str, Option(help="Only the arms whose names hold this, such as 4.")] = "",
) -> None:
    """Measure the KL divergence of each precision from the unrounded model."""
    if llama_env:
        check_environment(llama_env, "--llama-env")
    checkpoint = Checkpoint.open(model)
    length = min(LONGEST_PROMPT + output_len, checkpoint.context_length)
    settings = Settings(model=model, device="cpu", draft="none", max_model_len=length, step_tokens=length)

    def runner_with(precisions: Mapping[str, Any]) -> Runner:
        return load_runner(replace(settings, **precisions))

    runner = runner_with(REFERENCE)
    texts = write_answers(runner, checkpoint, num_prompts, output_len)
    references = [answer_logits(runner, text) for text in texts]
    rows = []
    for name in [name for name in ARMS if only in name]:
        runner = runner_with(ARMS[name])
        logits = (answer_logits(runner, text) for text in texts)
        rows.append([*table_row(name, references, logits), f"{runner.model.matrix_bytes / 1e6:,.0f}"])
    for precision in llama.PRECISIONS:
        if llama_env and only in (name := f"llama.cpp {precision}"):
            gguf = llama.gguf_file(llama_env, checkpoint.folder, precision, work_dir)
            row = table_row(name, references, llama_logits(llama_env, gguf, texts))
            rows.append([*row, f"{gguf.stat().st_size / 1e6:,.0f}"])
    print(f"{model}: {sum(map(len, references)):,} tokens of {len(texts)} answers")
    print_table(["KL divergence, nats", "mean", "p99", "same likeliest token", "MB"], rows)


if __name__ == "__main__":
    run_script("divergence", main)
