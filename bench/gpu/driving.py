"""Drives an engine as a decode worker does, and times it."""

import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from twostroke.bench.gpu.models import Workload
from twostroke.cluster.errors import UserError
from twostroke.cluster.messages import Job, Output, Started
from twostroke.cluster.sampling import SamplingParams
from twostroke.engine.engine import Engine

PROFILED_STEPS = 8
GREEDY = SamplingParams()


@dataclass(frozen=True)
class DecodeSpeed:
    requests: int
    tokens_per_second: float
    step_seconds: float
    context: float  # a request's mean length while it was timed
    accepted: float  # tokens for each request and step

    def __str__(self) -> str:
        speed = f"{self.tokens_per_second:8.1f} tokens/s, {self.step_seconds * 1e3:6.2f} ms a step"
        return f"{self.requests:3} requests: {speed}"


class Driver:
    def __init__(self, engine: Engine, workload: Workload, profile: bool) -> None:
        self.engine, self._workload, self._profile = engine, workload, profile
        self._random = random.Random(0)

    def prefill_seconds(self) -> float:
        times = []
        for _ in range(self._workload.runs):
            self._add(0, self._workload.long_prompt, SamplingParams(max_tokens=1))
            start = time.perf_counter()
            while not self.engine.idle:
                self._step()
            times.append(time.perf_counter() - start)
        return min(times)

    def decode(self, prompts: Sequence[int], params: SamplingParams = GREEDY) -> DecodeSpeed:
        """Timed once every prompt is done, while the batch is full."""
        engine, workload, requests = self.engine, self._workload, len(prompts)
        lengths = [0] * requests

        def step() -> None:
            for output in self._step():
                lengths[int(output.request)] += len(output.tokens)
                if output.finish:
                    raise UserError(f"the KV pool or the context is too small for {requests} requests")

        for key, prompt in enumerate(prompts):
            self._add(key, prompt, replace(params, max_tokens=engine.max_length, seed=key))
        while not all(lengths):
            step()
        for _ in range(workload.settling):
            step()
        before, steps, start = sum(lengths), 0, time.perf_counter()
        while sum(lengths) - before < requests * workload.output:
            step()
            steps += 1
        seconds, tokens = time.perf_counter() - start, sum(lengths) - before
        if self._profile:
            with torch.profiler.profile() as profile:
                for _ in range(PROFILED_STEPS):
                    step()
            print(profile.key_averages().table(sort_by="self_device_time_total", row_limit=15))
        for key in range(requests):
            engine.cancel(str(key))
        while not engine.idle:
            engine.step()
        context = (sum(prompts) + before + tokens / 2) / requests
        return DecodeSpeed(requests, tokens / seconds, seconds / steps, context, tokens / requests / steps)

    def _add(self, key: int, prompt: int, params: SamplingParams) -> None:
        tokens = self._random.choices(range(self.engine.executor.vocab_size), k=prompt)
        self.engine.add(Job(str(key), tokens, params))

    def _step(self) -> list[Output]:
        events = [event for _, event in self.engine.step()]
        for event in events:
            if not isinstance(event, Output | Started):
                raise UserError(f"the benchmark's requests do not fit: {event}")
        return [event for event in events if isinstance(event, Output)]
