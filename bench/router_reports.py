"""Times the work that further routers do not share: each of them hears the reports of every worker."""

import asyncio
import random
import time
from collections.abc import Callable

import zmq

from twostroke.cluster import messages as m
from twostroke.cluster import wire
from twostroke.cluster.network import Network
from twostroke.cluster.pages import HASH_BYTES
from twostroke.cluster.settings import Settings
from twostroke.router.core.coordinator import Coordinator
from twostroke.router.core.exchange import Exchange
from twostroke.router.core.metrics import COUNTERS, WORKER_GAUGES, Metrics
from twostroke.router.core.sequence import DispatchError

FRAMES = 2000
PAGES_A_REPORT = 256
PAGES_HELD = 2**17  # by the worker, whose pool is full: it evicts a page for each that it stores


class _Router:
    """A real socket and coordinator, without an HTTP side."""

    def __init__(self) -> None:
        settings = Settings(router="tcp://127.0.0.1:0")
        self.frames = 0
        self.exchange = Exchange(settings, self)
        own = m.RouterInfo("router", self.exchange.address)
        self.coordinator = Coordinator(settings, own, m.Fingerprint({}), Metrics("load"), self)

    def on_messages(self, sender: str, messages: list[m.Message]) -> None:
        self.frames += 1
        for message in messages:
            self.coordinator.handle(sender, message, time.monotonic())

    def send(self, member: str, message: m.Message) -> None:
        self.exchange.send(member, message)

    def senders(self) -> list[str]:
        return []

    def directory(self) -> m.Routers:
        return m.Routers({})

    def usage(self) -> m.RouterUsage:
        return m.RouterUsage()

    def on_answer(self, address: str, message: m.Message) -> None: ...

    def on_gone(self, sender: str) -> None: ...

    def send_to_router(self, address: str, message: m.Message) -> None: ...

    def on_standing(self) -> None: ...

    def deliver(self, text: m.Output) -> None: ...

    def fail(self, request: str, error: DispatchError) -> None: ...


def _stats(step: int) -> list[m.Message]:
    counters, gauges = dict.fromkeys(list(COUNTERS)[:10], step), dict.fromkeys(WORKER_GAUGES, 0.5)
    return [m.Stats(counters, gauges, [step] * 4, [step] * 10, {"pool": m.TierStats(step, evictions=step)})]


def _pages(step: int) -> list[m.Message]:
    def hashes(step: int) -> bytes:
        return random.Random(step).randbytes(PAGES_A_REPORT * HASH_BYTES) if step >= 0 else b""

    return [m.CacheReport(step + 1, hashes(step), hashes(step - PAGES_HELD // PAGES_A_REPORT))]


async def _microseconds(batch: Callable[[int], list[m.Message]]) -> float:
    """Of CPU time for a frame. ZMQ's thread is counted for both ends, so this errs on the high side."""
    router, network = _Router(), Network(Settings())
    join = m.Join(m.PROTOCOL, "decode", "worker", 0, "", m.Fingerprint({}), ("worker",), cache_pages=PAGES_HELD)
    frames = [wire.encode([join]), *(wire.encode(batch(step)) for step in range(FRAMES))]
    with network.connect(network.socket(zmq.DEALER), router.exchange.address) as worker:
        began = time.process_time()
        for frame in frames:
            worker.send(frame)
        while router.frames < len(frames):
            await asyncio.sleep(0.01)
        used = time.process_time() - began
    router.exchange.close()
    return 1e6 * used / FRAMES


def print_costs() -> None:
    load = asyncio.run(_microseconds(lambda step: [m.Load(step)]))
    stats, pages = asyncio.run(_microseconds(_stats)), asyncio.run(_microseconds(_pages))
    print(f"{load:6.1f} us for a worker's load")
    print(f"{stats:6.1f} us for its counters")
    print(f"{pages / PAGES_A_REPORT:6.2f} us for a page that it stores, with one that it evicts")
