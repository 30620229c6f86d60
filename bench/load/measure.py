"""One benchmark run, from warm-up to result: a workload sent at a rate and under a concurrency limit."""

import asyncio
import contextlib
import dataclasses
import datetime
import importlib.metadata
import random
import resource
import sys
import time
from collections.abc import Sequence
from typing import Any

import uvloop

from twostroke.bench.load import replay, summary, workloads
from twostroke.bench.load.client import Client, connect
from twostroke.bench.load.options import BenchOptions
from twostroke.bench.load.replay import Replay
from twostroke.bench.load.stream import Outcome, Progress
from twostroke.bench.load.workloads import Conversation
from twostroke.cluster.errors import UserError
from twostroke.cluster.hardware import describe_host

RESULT_VERSION = 1
COUNTER_WAIT = 3.0  # seconds that a server's counters may trail its streams

Result = dict[str, Any]
Workload = list[Conversation] | Replay


def build_workload(options: BenchOptions, *, whole_trace: bool = False) -> Workload:
    """With `whole_trace`, a trace has all its conversations in place of `num_prompts`."""
    return Replay(options, whole_trace) if replay.is_trace(options.workload) else workloads.build(options)


def count_requests(workload: Workload) -> int:
    return workload.requests if isinstance(workload, Replay) else sum(each.requests for each in workload)


def measure(
    url: str,
    options: BenchOptions,
    *,
    model: str | None = None,
    api_key: str | None = None,
    progress: Progress | None = None,
    detailed: bool = False,
    workload: Workload | None = None,
) -> Result:
    """`workload` is that of `options`, for a caller that has built it already."""
    built = workload or build_workload(options)

    async def run() -> Result:
        async with connect(url, model, api_key) as client:
            return await _measure(client, built, options, progress, detailed)

    return uvloop.run(run())


async def _measure(
    client: Client,
    workload: Workload,
    options: BenchOptions,
    progress: Progress | None,
    detailed: bool,
) -> Result:
    options, typical = (workload.options, [workload.typical()]) if isinstance(workload, Replay) else (options, workload)
    if isinstance(workload, Replay) and (misfit := workload.misfit(await client.context_length())):
        print(f"warning: {misfit}", file=sys.stderr, flush=True)  # now, since a replay may last an hour
    cluster = await client.cluster()
    before = await client.counters()
    if warm_ups := workloads.warm_ups(options, typical):
        outcomes = await send_all(client, warm_ups, dataclasses.replace(options, request_rate=None))
        if all(outcome.error for outcome in outcomes):
            raise UserError(f"no warm-up request to {client.root} succeeded: {outcomes[0].error}")
        before = await _counters_after(client, before, sum(outcome.output_tokens for outcome in outcomes))

    if isinstance(workload, Replay):
        allow_many_sockets()
        outcomes, of_trace = await workload.send(client, progress)
    else:
        outcomes, of_trace = await send_all(client, workload, options, progress), {}
    figures = summary.summarize(outcomes, options.goodput)
    after = await _counters_after(client, before, figures["total_output_tokens"])

    synthetic = cluster.get("acceptance") == "synthetic" or any(outcome.synthetic for outcome in outcomes)
    return {
        "version": RESULT_VERSION,
        "date": datetime.datetime.now().strftime("%Y%m%d-%H%M%S"),
        **await provenance(client),
        "backend": "openai-chat" if options.chat else "openai",
        "base_url": client.root,
        "model_id": client.model,
        "num_prompts": options.num_prompts,
        "request_rate": options.request_rate or "inf",
        "max_concurrency": options.max_concurrency,
        # Other servers can force acceptance too, and don't say so.
        "acceptance": "synthetic" if synthetic else cluster.get("acceptance", "unknown"),
        "draft": cluster.get("draft"),
        "precision": cluster.get("precision"),
        "revision": cluster.get("revision"),
        "options": options.recorded() | {"ignore_eos": workloads.ignores_eos(options)},
        **figures,
        **of_trace,
        **summary.speculation(before, after),
        **(summary.details(outcomes) if detailed else {}),
    }


async def provenance(client: Client) -> Result:
    """What measured and what was measured. A server's version and hardware are there only if it tells them."""
    workers = (await client.cluster()).get("workers")
    listed = [worker for worker in workers if isinstance(worker, dict)] if isinstance(workers, list) else []
    hardware = {str(worker.get("id")): worker["hardware"] for worker in listed if worker.get("hardware")}
    return {
        "twostroke_version": importlib.metadata.version("twostroke"),
        "server_version": await client.version(),
        "hardware": {"client": describe_host(), "workers": hardware},
    }


async def _counters_after(client: Client, before: dict[str, float], tokens: int) -> dict[str, float]:
    """Read the counters once they include `tokens` more, so that no run's drafts land in the next one's figures."""
    name, deadline = "vllm:generation_tokens_total", time.monotonic() + COUNTER_WAIT
    while True:
        counters = await client.counters()
        if name not in counters or counters[name] - before.get(name, 0) >= tokens or time.monotonic() > deadline:
            return counters
        await asyncio.sleep(0.05)


async def send_all(
    client: Client, conversations: Sequence[Conversation], options: BenchOptions, progress: Progress | None = None
) -> list[Outcome]:
    """Every request's outcome, in the workload's order. A conversation keeps its slot through all its turns."""
    allow_many_sockets()
    slots = asyncio.Semaphore(options.max_concurrency or len(conversations))
    arrivals = random.Random(options.seed)
    due = time.perf_counter()
    tasks = []
    async with asyncio.TaskGroup() as group:
        for number, conversation in enumerate(conversations):
            if (early := due - time.perf_counter()) > 0:
                await asyncio.sleep(early)
            await slots.acquire()
            seed = workloads.sampling_seed(options, number)
            tasks.append(group.create_task(_converse(client, conversation, due, seed, options, progress)))
            tasks[-1].add_done_callback(lambda _: slots.release())
            if options.request_rate:
                due += arrivals.expovariate(options.request_rate)
    return [outcome for task in tasks for outcome in task.result()]


async def _converse(
    client: Client, conversation: Conversation, due: float, seed: int, options: BenchOptions, progress: Progress | None
) -> list[Outcome]:
    messages = list(conversation.messages)
    outcomes: list[Outcome] = []
    for turn in range(conversation.requests):
        if outcomes and outcomes[-1].error:
            now = time.perf_counter()
            outcome = Outcome(sent=now, ended=now, error="not sent, since an earlier turn failed")
        else:
            if outcomes:
                messages.append({"role": "assistant", "content": outcomes[-1].text})
                messages.append({"role": "user", "content": conversation.follow_ups[turn - 1]})
            outcome = await client.complete(messages, conversation.max_tokens, seed, options)
        outcomes.append(outcome)
        if progress:
            progress(outcome)
    outcomes[0].waited = max(0.0, outcomes[0].sent - due)
    return outcomes


def allow_many_sockets() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
