"""`make bench-gpu`: a decode worker's engine on one GPU, on random weights."""

import argparse
import gc
import json
import logging
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import triton

from twostroke.bench.gpu.driving import DecodeSpeed, Driver
from twostroke.bench.gpu.handoff import time_handoff
from twostroke.bench.gpu.models import Sizes, Workload, expert_values
from twostroke.bench.gpu.peers import Generate, attention_seconds, copy_bandwidth
from twostroke.checkpoint.config import Checkpoint
from twostroke.cluster.errors import UserError
from twostroke.cluster.sampling import SamplingParams
from twostroke.cluster.settings import Settings
from twostroke.decode.engine import make_decode_engine
from twostroke.engine.loader.runner_loader import load_runner, make_kernels
from twostroke.kernels.gpu import GpuKernels

PARTS = ("plain", "drafts", "fp8", "deepseek-v4", "qwen3.5", "attention", "generate")  # the most telling first
SAMPLED = {
    "temperature and top-p": SamplingParams(temperature=0.8, top_p=0.9),
    "penalties and logprobs": SamplingParams(repetition_penalty=1.1, frequency_penalty=0.2, logprobs=5),
}


class Benchmark:
    def __init__(self, settings: Settings, workload: Workload, early: bool = True, profile: bool = False) -> None:
        """The folder `settings.model` is the benchmark's to write its configs in."""
        self.settings, self.workload, self.early, self.profile = settings, workload, early, profile
        self.sizes = Sizes.of(workload.config)
        self.kernels = self._make_kernels(settings, workload.config)  # for the peers, and attention alone
        self.bandwidths = {"a copy's": copy_bandwidth(self.kernels, workload)} | rated_bandwidth(self.kernels)
        self._plain: dict[int, DecodeSpeed] = {}  # by requests: greedy, in 16 bits and without drafts
        self._prefill: float | None = None  # seconds, likewise

    def run(self, parts: Sequence[str]) -> list[str]:
        """Prints each figure as soon as it is known, and goes on after a part that fails. Returns those that did."""
        workload, began, failed = self.workload, time.monotonic(), []
        print(f"{self.kernels.arithmetic}, torch {torch.__version__}")
        print("bandwidth: " + ", ".join(f"{name} {rate / 1e9:.0f} GB/s" for name, rate in self.bandwidths.items()))
        print(f"random weights; prompts of {workload.prompt} tokens, then {workload.output} timed")
        reports: dict[str, Callable[[], None]] = {
            "plain": self._report_plain,
            "drafts": self._report_drafts,
            "fp8": self._report_fp8,
            "attention": self._report_attention,
            "generate": self._report_generate,
        }
        for part in parts:
            print(f"\n{part}, at {time.monotonic() - began:.0f} s")
            release_memory()
            try:
                reports[part]() if part in reports else self._report_family(workload.families[part])
            except Exception:
                traceback.print_exc()
                failed.append(part)
        return failed

    def _report_plain(self) -> None:
        workload, driver = self.workload, self._driver(self.workload.config)
        for requests in workload.batches:
            speed = self._plain[requests] = driver.decode([workload.prompt] * requests)
            print(f"  {speed}, {self._shares(speed)}")
        prefill = self._prefill = driver.prefill_seconds()
        flops = self.sizes.prompt_flops(workload.long_prompt) / prefill
        print(f"  prefill of {workload.long_prompt} tokens: {prefill * 1e3:.1f} ms, {flops / 1e12:.3g} TFLOP/s")

        print(f"  one context of {workload.long_context} tokens among {workload.beside_long} short ones")
        speed = driver.decode([workload.long_context, *[workload.prompt] * workload.beside_long])
        print(f"  {speed}, {self._shares(speed)}")
        for name, params in SAMPLED.items():
            print(f"  with {name}")
            self._report_batches(driver, params)

        size, seconds = time_handoff(driver.engine.executor, self.kernels.gpu, workload.long_prompt, workload.runs)
        rate = f"{size / seconds / 1e9:.3g} GB/s, {seconds / prefill:.0%} of their prefill's time"
        print(f"  hand-off of {workload.long_prompt} tokens: {seconds * 1e3:.1f} ms, {rate}")

    def _report_drafts(self) -> None:
        length, acceptance = str(self.workload.drafts), str(self.workload.acceptance)
        print(f"  MTP head, {length} drafts, SYNTHETIC acceptance length {acceptance}")
        driver = self._driver(self.workload.config, draft="mtp", draft_length=length, acceptance=acceptance)
        for requests in self.workload.batches:
            speed = driver.decode([self.workload.prompt] * requests)
            print(f"  {speed}, AL {speed.accepted:.2f}{self._against_plain(speed)}")

    def _report_fp8(self) -> None:
        print("  weights and KV")
        driver = self._driver(self.workload.config, quantize="fp8", kv_dtype="fp8")
        self._report_batches(driver, SamplingParams())
        prefill = driver.prefill_seconds()
        ratio = f", {self._prefill / prefill:.2f} x plain" if self._prefill else ""
        print(f"  prefill: {prefill * 1e3:.1f} ms{ratio}")

    def _report_family(self, config: dict[str, Any]) -> None:
        workload, driver = self.workload, self._driver(config)
        print(f"  {config['num_hidden_layers']} layers")
        for requests in workload.batches:
            speed = driver.decode([workload.prompt] * requests)
            least = expert_values(config, requests) * self.kernels.dtype.itemsize / self.bandwidths["a copy's"]
            print(f"  {speed}; reading its experts takes {least / speed.step_seconds:.0%} of that")
        print(f"  prefill of {workload.long_prompt} tokens: {driver.prefill_seconds() * 1e3:.1f} ms")

    def _report_attention(self) -> None:
        workload = self.workload
        cases = [(requests, 1, 2 * workload.prompt) for requests in workload.batches]
        cases += [(1, 1, workload.long_context), (1, workload.long_prompt, workload.long_prompt)]
        for requests, new, keys in cases:
            release_memory()
            ours, theirs = attention_seconds(self.kernels, workload, requests, new, keys)
            speed = f"{ours * 1e6:.1f} us, {theirs / ours:.2f} x SDPA's speed"
            print(f"  {requests:3} x {new} rows on {keys} keys: {speed}")

    def _report_generate(self) -> None:
        peer = Generate(self.kernels, self.workload)
        for requests in self.workload.batches:
            rate, ours = peer.tokens_per_second(requests), self._plain.get(requests)
            ratio = f"; ours is {ours.tokens_per_second / rate:.2f} x" if ours else ""
            print(f"  {requests:3} requests: {rate:8.1f} tokens/s{ratio}")
        seconds = peer.seconds(1, self.workload.long_prompt, 1)
        ratio = f"; ours is {seconds / self._prefill:.2f} x" if self._prefill else ""
        print(f"  prefill: {seconds * 1e3:.1f} ms{ratio}")

    def _report_batches(self, driver: Driver, params: SamplingParams) -> None:
        for requests in self.workload.batches:
            speed = driver.decode([self.workload.prompt] * requests, params)
            print(f"  {speed}{self._against_plain(speed)}")

    def _against_plain(self, speed: DecodeSpeed) -> str:
        plain = self._plain.get(speed.requests)
        return f", {speed.tokens_per_second / plain.tokens_per_second:.2f} x plain" if plain else ""

    def _shares(self, speed: DecodeSpeed) -> str:
        read = self.sizes.step_values(speed.requests, speed.context) * self.kernels.dtype.itemsize / speed.step_seconds
        return " and ".join(f"{read / rate:.0%} of {name}" for name, rate in self.bandwidths.items()) + " bandwidth"

    def _make_kernels(self, settings: Settings, config: dict[str, Any]) -> GpuKernels:
        Path(settings.model, "config.json").write_text(json.dumps(config))
        kernels = make_kernels(settings, Checkpoint.open(settings.model, weights=False))
        assert isinstance(kernels, GpuKernels)
        kernels.gpu.early &= self.early
        return kernels

    def _driver(self, config: dict[str, Any], draft: str = "none", **changes: Any) -> Driver:
        settings = replace(self.settings, draft=draft, **changes)
        runner = load_runner(settings, kernels=self._make_kernels(settings, config))
        return Driver(make_decode_engine(settings, runner), self.workload, self.profile)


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


def run(
    workload: Workload, settings: Settings, parts: Sequence[str] = PARTS, early: bool = True, profile: bool = False
) -> None:
    running = max(*workload.batches, 1 + workload.beside_long)
    with tempfile.TemporaryDirectory(prefix="twostroke-bench-") as folder:
        settings = replace(settings, model=folder, load_format="dummy", kernels="gpu", max_running=running)
        if failed := Benchmark(settings, workload, early, profile).run(parts):
            raise UserError(f"these parts failed: {', '.join(failed)}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench-gpu ARGS=", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="run these parts, in this order")
    parser.add_argument("--reproducible", action="store_true", help="use the batch-invariant kernels")
    parser.add_argument("--no-early-launch", action="store_true", help="turn off programmatic dependent launch")
    parser.add_argument("--profile", action="store_true", help="print each kernel's time, and the choice of products")
    options = parser.parse_args()
    logging.basicConfig(format="  (%(message)s)")
    logging.getLogger("twostroke").setLevel(logging.DEBUG if options.profile else logging.INFO)
    # The rest of the GPU is for the process that receives the hand-off.
    settings = Settings(device="cuda", reproducible=options.reproducible, gpu_memory_fraction=0.85)
    try:
        run(Workload(), settings, options.only, not options.no_early_launch, options.profile)
    except UserError as error:
        sys.exit(f"error: {error}")
