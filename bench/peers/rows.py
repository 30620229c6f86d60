"""What the peers benchmark measures. Every server gets the same prompts, and none gets a prompt twice."""

import asyncio
import contextlib
import dataclasses
import itertools
import os
import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import psutil
import uvloop

from twostroke.bench.load import workloads
from twostroke.bench.load.client import Client, connect
from twostroke.bench.load.measure import Result, measure
from twostroke.bench.load.options import BenchOptions
from twostroke.bench.load.stream import Outcome
from twostroke.bench.load.summary import percentile
from twostroke.bench.peers.servers import START_TIMEOUT, ServerProcess
from twostroke.cluster.errors import UserError
from twostroke.cluster.pages import PAGE_TOKENS

OUTPUT_TOKENS = 128
QUIET_SECONDS = 2.0
BUSY_SECONDS = 3.0
BUSY_MIN_PROMPTS = 3
GAP_PROMPTS = 100  # of each kind, more than a round can use


@dataclass(frozen=True)
class Load:
    workload: str
    streams: int
    prompts: int  # in a round, at scale 1


LOADS = {
    "chat1": Load("chat", 1, 4),
    "chat4": Load("chat", 4, 12),
    "chat16": Load("chat", 16, 32),
    "chat8": Load("chat", 8, 8),
    "chat32": Load("chat", 32, 32),
    "long1": Load("long", 1, 2),
    "long4": Load("long", 4, 4),
}
ROWS = (*LOADS, "gap", "memory", "start")
USUAL_ROWS = tuple(row for row in ROWS if row not in ("chat8", "chat32"))

_BASE = BenchOptions(output_len=OUTPUT_TOKENS, ignore_eos=True, warmup=0, timeout=120.0)


def options_for(row: str, round_index: int, scale: int) -> BenchOptions:
    load = LOADS[row]
    alike = [name for name in LOADS if LOADS[name].workload == load.workload]
    skip = round_index * sum(LOADS[name].prompts for name in alike)
    skip += sum(LOADS[name].prompts for name in alike[: alike.index(row)])
    return dataclasses.replace(
        _BASE, workload=load.workload, max_concurrency=load.streams, num_prompts=load.prompts * scale, skip=skip * scale
    )


def by_streams(rows: Sequence[str], apart: bool) -> dict[int, list[str]]:
    """The servers that an arm needs: each one's streams and rows.

    llama-server batches only neighbouring slots, so spare ones would slow it. One stream needs no neighbour.
    """
    streams = {row: LOADS[row].streams if row in LOADS else 2 for row in rows}
    widths = [count for count in streams.values() if count > 1] or [1]
    least = min(widths) if apart else max(widths)
    servers: dict[int, list[str]] = {least: []}
    for row, count in streams.items():
        servers.setdefault(max(count, least), []).append(row)
    return servers


def run_row(server: ServerProcess, row: str, round_index: int, scale: int) -> Result:
    if row == "gap":
        return uvloop.run(_gaps(server.url, round_index))
    result = _checked(measure(server.url, options_for(row, round_index, scale), detailed=True))
    if result["total_output_tokens"] != result["completed"] * OUTPUT_TOKENS:
        raise UserError(f"answers did not have {OUTPUT_TOKENS} tokens each")
    del result["itls"]
    return result


def warm_up(server: ServerProcess, *, streams: int, tokens: int, output_len: int) -> None:
    """Random words, with a seed of their own: nothing that is measured later enters the prefix cache."""
    load = {"num_prompts": streams, "input_len": tokens, "output_len": output_len, "seed": 1000 * tokens + streams}
    options = dataclasses.replace(_BASE, timeout=START_TIMEOUT)  # a peer may compile for its first request
    _checked(measure(server.url, dataclasses.replace(options, workload="random", **load)))  # type: ignore[arg-type]


def memory(server: ServerProcess, kv_bytes_per_token: int) -> dict[str, Any]:
    """A worker's private pages are what it adds: the rest is there for the other workers anyway.

    Only the pages that a worker still holds count as KV, without a head's part. So the other figures err upwards.
    """
    time.sleep(2)  # workers report their pages with their heartbeats
    usage = {process.pid: process.memory_full_info() for process in server.processes()}
    kv = {
        worker["pid"]: (worker["kv_pages_used"] + worker["kv_pages_cached"]) * PAGE_TOKENS * kv_bytes_per_token
        for worker in _described_workers(server)
    }
    return {
        "pss_bytes": sum(each.pss for each in usage.values()),
        "kv_bytes": sum(kv.values()),
        "processes": len(usage),
        "worker_bytes": max(usage[pid].uss - held for pid, held in kv.items()),
    }


def packed_bytes(server: ServerProcess) -> int:
    """Of the weight cache's files that a decode worker maps. Without drafts, a token reads them all."""
    mapped = psutil.Process(_decode_pids(server)[0]).memory_maps()
    return sum(each.size for each in mapped if each.path.endswith(".weights"))


def replacement_seconds(server: ServerProcess) -> float:
    """From killing a decode worker until another has joined."""
    before = _decode_pids(server)
    os.kill(before[0], signal.SIGKILL)
    began = time.monotonic()
    while set(_decode_pids(server)) <= set(before):
        if time.monotonic() - began > START_TIMEOUT:
            raise UserError("a killed worker was not replaced")
        time.sleep(0.1)
    return time.monotonic() - began


def _decode_pids(server: ServerProcess) -> list[int]:
    return [worker["pid"] for worker in _described_workers(server) if worker["role"] == "decode"]


def _described_workers(server: ServerProcess) -> list[dict[str, Any]]:
    async def described() -> dict[str, Any]:
        async with connect(server.url) as client:
            return await client.cluster()

    return [worker for worker in uvloop.run(described()).get("workers", []) if worker["role"] in ("prefill", "decode")]


def idle_cores(servers: list[ServerProcess]) -> float:
    """The CPU that waiting servers take from the one being measured."""

    def used() -> float:
        total = 0.0
        for process in processes:
            with contextlib.suppress(psutil.Error):
                total += sum(process.cpu_times()[:2])
        return total

    processes = [process for server in servers for process in server.processes()]
    before = used()
    time.sleep(2)
    return (used() - before) / 2


def gap_figures(streams: list[Outcome], start: float, end: float) -> dict[str, float]:
    """Of the gaps between a stream's events that overlap a span of time, in milliseconds."""
    pairs = (pair for stream in streams for pair in itertools.pairwise(stream.chunk_times))
    gaps = sorted(1000 * (later - earlier) for earlier, later in pairs if later > start and earlier < end)
    if not gaps:
        raise UserError("the running stream sent too few events to have gaps")
    return {"median": percentile(gaps, 50), "p99": percentile(gaps, 99), "max": gaps[-1], "count": len(gaps)}


async def _gaps(url: str, round_index: int) -> Result:
    """One stream runs throughout: alone at first, then while long prompts arrive, each as the last is answered."""
    options = dataclasses.replace(_BASE, num_prompts=GAP_PROMPTS, seed=1, skip=10_000 + round_index * GAP_PROMPTS)
    chats = workloads.build(dataclasses.replace(options, output_len=2 * OUTPUT_TOKENS))
    long_prompts = workloads.build(dataclasses.replace(options, workload="long", output_len=4))
    streams: list[Outcome] = []
    arrived: list[Outcome] = []
    async with connect(url) as client:
        running = asyncio.create_task(_keep_streaming(client, chats, streams))
        try:
            start = time.perf_counter()
            await asyncio.sleep(QUIET_SECONDS)
            while not running.done() and len(streams[-1].chunk_times) < 2:
                await asyncio.sleep(0.01)
            quiet = gap_figures(streams, start, time.perf_counter())
            middle = time.perf_counter()
            for prompt in long_prompts:
                arrived.append(await client.complete(prompt.messages, prompt.max_tokens, 0, options))
                if len(arrived) >= BUSY_MIN_PROMPTS and time.perf_counter() - middle > BUSY_SECONDS:
                    break
            end = time.perf_counter()
        finally:
            running.cancel()
            await asyncio.wait([running])
    if errors := [outcome.error for outcome in streams + arrived if outcome.error]:
        raise UserError(f"{len(errors)} requests failed: {errors[0]}")
    await asyncio.sleep(0.3)  # lets the server notice that the stream has gone, before its turn ends
    return {
        "quiet": quiet,
        "busy": gap_figures(streams, middle, end),
        "long_prompts_per_second": len(arrived) / (end - middle),
    }


async def _keep_streaming(client: Client, chats: list[workloads.Conversation], streams: list[Outcome]) -> None:
    for chat in chats:
        streams.append(Outcome())
        await client.complete(chat.messages, chat.max_tokens, 0, _BASE, into=streams[-1])


def _checked(result: Result) -> Result:
    if result["failed"]:
        raise UserError(f"{result['failed']} requests failed: {next(iter(result['failures']))}")
    if result["acceptance"] == "synthetic":
        raise UserError("peers are compared with real acceptance only")
    return result
