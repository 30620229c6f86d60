"""`make bench-gpu`: a decode worker's engine on one GPU, on random weights."""

import argparse
import gc
import json
import logging
import random
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import triton

from twostroke.bench.gpu.models import LLAMA_3_8B, Sizes, Workload
from twostroke.bench.gpu.peers import Generate, attention_seconds, copy_bandwidth
from twostroke.checkpoint.config import Checkpoint
from twostroke.cluster.errors import UserError
from twostroke.cluster.messages import Job, Output, Started
from twostroke.cluster.sampling import SamplingParams
from twostroke.cluster.settings import Settings
from twostroke.decode.engine import make_decode_engine
from twostroke.engine.engine import Engine, Event
from twostroke.engine.loader.runner_loader import load_runner, make_kernels
from twostroke.kernels.gpu import GpuKernels

PROFILED_STEPS = 8


@dataclass(frozen=True)
class DecodeSpeed:
    tokens_per_second: float
    step_seconds: float
    context: float  # a request's mean length while it was timed
    accepted: float  # tokens for each request and step


class Benchmark:
    def __init__(self, settings: Settings, workload: Workload, early: bool = True, profile: bool = False) -> None:
        self.settings, self.workload, self.early, self.profile = settings, workload, early, profile
        self.sizes = Sizes.of(workload.config)
        self.kernels = self._make_kernels()  # for the peers, and attention alone
        self.bandwidths = {"a copy's": copy_bandwidth(self.kernels, workload)} | rated_bandwidth(self.kernels)
        self._random = random.Random(0)

    def run(self) -> None:
        """Prints each figure as soon as it is known, so that a later failure loses none."""
        workload = self.workload
        print(f"{self.kernels.arithmetic}, torch {torch.__version__}")
        print("bandwidth: " + ", ".join(f"{name} {rate / 1e9:.0f} GB/s" for name, rate in self.bandwidths.items()))
        print(f"random weights; greedy; prompts of {workload.prompt} tokens, then {workload.output} timed")

        plain, prefill = self._report_plain()
        self._report_drafts(plain)
        self._report_attention()
        self._report_generate(plain, prefill)

    def _report_plain(self) -> tuple[dict[int, DecodeSpeed], float]:
        print("\nno drafts", flush=True)
        workload, engine = self.workload, self._engine(replace(self.settings, draft="none"))
        plain = {requests: self._report_decoding(engine, requests) for requests in workload.batches}
        prefill = min(self._prefill_seconds(engine) for _ in range(workload.runs))
        flops = self.sizes.prompt_flops(workload.long_prompt) / prefill
        print(f"  prefill of {workload.long_prompt} tokens: {prefill * 1e3:.1f} ms, {flops / 1e12:.3g} TFLOP/s")
        return plain, prefill

    def _report_drafts(self, plain: dict[int, DecodeSpeed]) -> None:
        length, acceptance = str(self.workload.drafts), str(self.workload.acceptance)
        print(f"\nMTP head, {length} drafts, SYNTHETIC acceptance length {acceptance}", flush=True)
        engine = self._engine(replace(self.settings, draft="mtp", draft_length=length, acceptance=acceptance))
        for requests, without in plain.items():
            self._report_decoding(engine, requests, without)

    def _make_kernels(self) -> GpuKernels:
        kernels = make_kernels(self.settings, Checkpoint.open(self.settings.model, weights=False))
        assert isinstance(kernels, GpuKernels)
        kernels.gpu.early &= self.early
        return kernels

    def _engine(self, settings: Settings) -> Engine:
        release_memory()
        return make_decode_engine(settings, load_runner(settings, kernels=self._make_kernels()))

    def _add(self, engine: Engine, key: int, prompt: int, max_tokens: int) -> None:
        tokens = self._random.choices(range(self.workload.config["vocab_size"]), k=prompt)
        engine.add(Job(str(key), tokens, SamplingParams(max_tokens=max_tokens)))

    def _prefill_seconds(self, engine: Engine) -> float:
        self._add(engine, 0, self.workload.long_prompt, 1)
        start = time.perf_counter()
        while not engine.idle:
            outputs(engine.step())
        return time.perf_counter() - start

    def _decode(self, engine: Engine, requests: int) -> DecodeSpeed:
        """Timed once every prompt is done, while the batch is full."""
        workload, lengths = self.workload, [0] * requests

        def step() -> None:
            for output in outputs(engine.step()):
                lengths[int(output.request)] += len(output.tokens)
                if output.finish:
                    raise UserError(f"the KV pool or the context is too small for {requests} requests")

        for key in range(requests):
            self._add(engine, key, workload.prompt, engine.max_length)
        while not all(lengths):
            step()
        for _ in range(workload.settling):
            step()
        before, steps, start = sum(lengths), 0, time.perf_counter()
        while sum(lengths) - before < requests * workload.output:
            step()
            steps += 1
        seconds, tokens = time.perf_counter() - start, sum(lengths) - before
        if self.profile:
            with torch.profiler.profile() as profile:
                for _ in range(PROFILED_STEPS):
                    step()
            print(profile.key_averages().table(sort_by="self_device_time_total", row_limit=15))
        for key in range(requests):
            engine.cancel(str(key))
        while not engine.idle:
            engine.step()
        context = workload.prompt + (before + tokens / 2) / requests
        return DecodeSpeed(tokens / seconds, seconds / steps, context, tokens / requests / steps)

    def _report_decoding(self, engine: Engine, requests: int, plain: DecodeSpeed | None = None) -> DecodeSpeed:
        result = self._decode(engine, requests)
        read = self.sizes.step_values(requests, result.context) * self.kernels.dtype.itemsize / result.step_seconds
        shares = " and ".join(f"{read / rate:.0%} of {name}" for name, rate in self.bandwidths.items())
        line = (
            f"{result.tokens_per_second:8.1f} tokens/s, {result.step_seconds * 1e3:6.2f} ms a step, {shares} bandwidth"
        )
        if plain:
            line += f"; AL {result.accepted:.2f}, {result.tokens_per_second / plain.tokens_per_second:.2f} x no drafts"
        print(f"  {requests:3} requests: {line}", flush=True)
        return result

    def _report_attention(self) -> None:
        print("\none layer's attention")
        workload = self.workload
        cases = [(requests, 1, 2 * workload.prompt) for requests in workload.batches]
        for requests, new, keys in [*cases, (1, workload.long_prompt, workload.long_prompt)]:
            release_memory()
            ours, theirs = attention_seconds(self.kernels, workload, requests, new, keys)
            print(
                f"  {requests:3} x {new} rows on {keys} keys: {ours * 1e6:.1f} us, {theirs / ours:.2f} x SDPA's speed"
            )

    def _report_generate(self, plain: dict[int, DecodeSpeed], prefill: float) -> None:
        print("\ntransformers' generate, against no drafts", flush=True)
        release_memory()
        peer = Generate(self.kernels, self.workload)
        for requests, ours in plain.items():
            rate = peer.tokens_per_second(requests)
            print(f"  {requests:3} requests: {rate:8.1f} tokens/s; ours is {ours.tokens_per_second / rate:.2f} x")
        seconds = peer.seconds(1, self.workload.long_prompt, 1)
        print(f"  prefill: {seconds * 1e3:.1f} ms; ours is {seconds / prefill:.2f} x")


def outputs(events: list[tuple[Job, Event]]) -> list[Output]:
    for _, event in events:
        if not isinstance(event, Output | Started):
            raise UserError(f"the benchmark's requests do not fit: {event}")
    return [event for _, event in events if isinstance(event, Output)]


def rated_bandwidth(kernels: GpuKernels) -> dict[str, float]:
    """From the memory's clock (kHz, two transfers each) and bus (bits)."""
    if kernels.device.type != "cuda":
        return {}
    properties = triton.runtime.driver.active.utils.get_device_properties(kernels.device.index)
    rate = 2e3 * properties["mem_clock_rate"] * properties["mem_bus_width"] / 8
    return {"rated": rate} if rate else {}


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def run(workload: Workload, settings: Settings, early: bool = True, profile: bool = False) -> None:
    with tempfile.TemporaryDirectory(prefix="twostroke-bench-") as folder:
        (Path(folder) / "config.json").write_text(json.dumps(workload.config))
        settings = replace(
            settings, model=folder, load_format="dummy", kernels="gpu", max_running=max(workload.batches)
        )
        Benchmark(settings, workload, early, profile).run()


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench-gpu ARGS=", description=__doc__)
    parser.add_argument("--reproducible", action="store_true", help="use the batch-invariant kernels")
    parser.add_argument("--no-early-launch", action="store_true", help="turn off programmatic dependent launch")
    parser.add_argument("--profile", action="store_true", help="print each kernel's time, and the choice of products")
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("twostroke").setLevel(logging.DEBUG if options.profile else logging.INFO)
    settings = Settings(device="cuda", reproducible=options.reproducible)
    try:
        run(Workload(LLAMA_3_8B), settings, not options.no_early_launch, options.profile)
    except UserError as error:
        sys.exit(f"error: {error}")
