"""Measures routers and detokenizers alone: simulated workers on one side, open SSE streams on the other.

python -m twostroke.bench.router_load [MODEL] [--routers 1,2,4] [--workers 64] [--streams 250,1000] [--rate 25000]
python -m twostroke.bench.router_load --reports
"""

import argparse
import asyncio
import contextlib
import json
import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import psutil

from twostroke.bench.load.measure import allow_many_sockets
from twostroke.bench.router_reports import print_costs
from twostroke.bench.simulated_workers import run_workers
from twostroke.checkpoint.config import Checkpoint

WARM_UP_SECONDS = 2.0
START_SECONDS = 120.0


@dataclass
class Window:
    streams: int
    length: float  # mean tokens that a stream had at its start
    events_per_second: float
    tokens_per_second: float
    router_us: float  # CPU time for each token, of all routers together
    detokenizer_us: float
    busiest: float  # the largest share of the streams that one router has


class _EventCounter(asyncio.Protocol):
    """It only counts, since it shares the cores with what it measures."""

    def __init__(self) -> None:
        self.events = 0

    def data_received(self, data: bytes) -> None:
        self.events += data.count(b"data: {")


@contextlib.contextmanager
def _role(role: str, model: str, *flags: str) -> Iterator[psutil.Process]:
    command = [sys.executable, "-m", "twostroke.cli.main", role, model, "--log-level", "error", *flags]
    with subprocess.Popen(command) as process:
        try:
            yield psutil.Process(process.pid)
        finally:
            process.terminate()


async def _cluster_state(url: str) -> dict[str, Any]:
    async with aiohttp.request("GET", f"{url}/cluster") as response:
        return await response.json()


async def _open_streams(url: str, count: int, tokens: int) -> list[tuple[asyncio.Transport, _EventCounter]]:
    """All connect before any asks, so that the last need not wait behind the others' tokens."""
    address, loop = urlsplit(url), asyncio.get_running_loop()
    streams = [
        await loop.create_connection(_EventCounter, address.hostname or "", address.port or 0) for _ in range(count)
    ]
    head = f"POST /v1/completions HTTP/1.1\r\nHost: {address.netloc}\r\nContent-Type: application/json\r\n"
    for index, (transport, _) in enumerate(streams):
        fields = {"prompt": f"Stream {index}", "max_tokens": tokens, "ignore_eos": True, "stream": True}
        body = json.dumps(fields | {"model": "load"}).encode()
        transport.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
    return streams


async def _measure(
    url: str, roles: list[list[psutil.Process]], workers: int, count: int, tokens: int, seconds: float
) -> list[Window]:
    """Three windows, one after another, over the same streams. `roles` has the routers, then the detokenizers."""
    routers, detokenizers = map(len, roles)

    def is_whole(state: dict[str, Any]) -> bool:
        ready = sum(router["state"] == "ready" for router in state["routers"])
        return ready == routers and len(state["workers"]) == workers + detokenizers

    async with asyncio.timeout(START_SECONDS):
        while not is_whole(await _cluster_state(url)):
            await asyncio.sleep(0.1)
        await asyncio.sleep(WARM_UP_SECONDS)
        streams = await _open_streams(url, count, tokens)
        while not all(counter.events for _, counter in streams):
            await asyncio.sleep(0.1)
    await asyncio.sleep(WARM_UP_SECONDS)
    busiest = max(router["requests"] for router in (await _cluster_state(url))["routers"]) / count

    async def sample() -> list[float]:
        generated = (await _cluster_state(url))["generation_tokens"]
        cpu = [sum(sum(process.cpu_times()[:2]) for process in processes) for processes in roles]
        return [time.monotonic(), sum(counter.events for _, counter in streams), generated, *cpu]

    windows, before = [], await sample()
    for _ in range(3):
        await asyncio.sleep(seconds / 3)
        after = await sample()
        elapsed, events, generated, *cpu = (new - old for new, old in zip(after, before, strict=True))
        router_us, detokenizer_us = (1e6 * used / max(generated, 1) for used in cpu)
        rates = events / elapsed, generated / elapsed
        windows.append(Window(count, before[2] / count, *rates, router_us, detokenizer_us, busiest))
        before = after
    for transport, _ in streams:
        transport.abort()
    return windows


def measure(
    model: str, workers: int, streams: int, rate: float, seconds: float, routers: int = 1, detokenizers: int = 1
) -> list[Window]:
    """The workers offer `rate` tokens a second in all, one to a stream in each step. The routers share one port."""
    checkpoint = Checkpoint.open(model, weights=False)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        published = Path(folder) / "address.json"
        flags = f"--served-model-name load --max-queue {streams} --drain-timeout 0".split()
        first = ["--port", "0", "--router", "tcp://127.0.0.1:0", "--address-file", str(published)]
        router = stack.enter_context(_role("router", model, *flags, *first))
        while not published.exists():
            if router.status() == psutil.STATUS_ZOMBIE:
                raise SystemExit("the router did not start")
            time.sleep(0.05)
        addresses = json.loads(published.read_text())
        join, port = ["--router", addresses["router"]], ["--port", str(urlsplit(addresses["url"]).port)]
        roles = [
            [router, *(stack.enter_context(_role("router", model, *flags, *join, *port)) for _ in range(routers - 1))],
            [stack.enter_context(_role("detokenizer", model, *join)) for _ in range(detokenizers)],
        ]
        arguments = (addresses["router"], workers, streams / rate, checkpoint.vocab_size)
        simulator = multiprocessing.get_context("spawn").Process(target=run_workers, args=arguments, daemon=True)
        simulator.start()
        stack.callback(simulator.terminate)
        tokens = checkpoint.context_length - 32
        return asyncio.run(_measure(addresses["url"], roles, workers, streams, tokens, seconds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for its tokenizer")
    parser.add_argument("--routers", default="1", help="a run for each of these numbers")
    parser.add_argument("--detokenizers", type=int, help="by default, one for each router")
    parser.add_argument("--reports", action="store_true", help="instead, time what every router hears of all workers")
    parser.add_argument("--workers", type=int, default=64)
    parser.add_argument("--streams", default="250,1000", help="a run for each of these numbers")
    parser.add_argument("--rate", type=float, default=25_000, help="tokens a second that the workers offer")
    parser.add_argument("--seconds", type=float, default=12)
    arguments = parser.parse_args()
    if arguments.reports:
        print_costs()
        return
    allow_many_sockets()
    print("routers  busiest  streams  length  tokens/s  events/s  router us/token  detokenizer us/token")
    for streams, routers in product(map(int, arguments.streams.split(",")), map(int, arguments.routers.split(","))):
        load = (arguments.model, arguments.workers, streams, arguments.rate, arguments.seconds)
        for window in measure(*load, routers, arguments.detokenizers or routers):
            print(
                f"{routers:7} {window.busiest:8.0%} {window.streams:8} {window.length:7.0f} "
                f"{window.tokens_per_second:9.0f} {window.events_per_second:9.0f} "
                f"{window.router_us:16.1f} {window.detokenizer_us:21.1f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
