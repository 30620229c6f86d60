"""One rank's connector to one tier: a thread that reads, and a thread that writes."""

import queue
import threading
import time
from collections.abc import Callable

from torch import Tensor

from twostroke.cluster.kv_transfer.tier_orders import TierOrder, TierResult
from twostroke.engine.kv_cache.tiers.entries import Download, Entries
from twostroke.kernels.interface import Kernels

_Queue = queue.SimpleQueue[tuple[TierOrder, Download | None, float]]


class ThreadedConnector:
    """`wake` is called, from any thread, when `poll` has something new."""

    def __init__(self, entries: Entries, kernels: Kernels, wake: Callable[[], None]) -> None:
        self.name, self._entries, self._kernels, self._wake = entries.tier.name, entries, kernels, wake
        self._reads, self._writes = _Queue(), _Queue()
        self._results: queue.SimpleQueue[tuple[TierResult, Tensor | None]] = queue.SimpleQueue()
        for job, orders in (("reader", self._reads), ("writer", self._writes)):
            threading.Thread(target=self._serve, args=(orders,), name=f"{self.name} {job}", daemon=True).start()

    def submit(self, order: TierOrder, payload: Tensor | None = None) -> None:
        download = None if payload is None else payload.numpy if payload.is_cpu else self._kernels.download(payload)
        (self._writes if order.writes else self._reads).put((order, download, time.monotonic()))

    def poll(self) -> list[tuple[TierResult, Tensor | None]]:
        return [self._results.get() for _ in range(self._results.qsize())]

    def _serve(self, orders: _Queue) -> None:
        while True:
            self._carry_out(*orders.get())

    def _carry_out(self, order: TierOrder, download: Download | None, since: float) -> None:
        result, payload = self._entries.carry_out(order, download)
        result.seconds = time.monotonic() - since
        self._results.put((result, payload))
        self._wake()
