"""The KV connector of a worker with several ranks: each rank moves its own shard of a chunk to its twin."""

import queue
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from torch import Tensor

from twostroke.cluster.kv_transfer.connector import Broken, Received, Sent, TransferEvent
from twostroke.cluster.kv_transfer.link import LinkConnector
from twostroke.cluster.messages import Key, KVChunk
from twostroke.cluster.network import Network
from twostroke.cluster.settings import Settings
from twostroke.engine.executor import messages as m
from twostroke.engine.executor.tensor_parallel import TensorParallelExecutor
from twostroke.engine.runner.plan import Executor

LEAST_BYTES_IN_FLIGHT = 128 * 2**20

_Shard = Received | Sent | m.ShardReceived | m.ShardSent  # the first two are the first rank's


def open_link(settings: Settings, executor: Executor, network: Network, wake: Callable[[], None]) -> LinkConnector:
    """One rank's end. It has room for the KV of a whole step, so that the link keeps up with the device."""
    step_bytes = sum(executor.limits.rows * group.page_bytes // group.page_tokens for group in executor.layout.groups)
    capacity = max(step_bytes, LEAST_BYTES_IN_FLIGHT)
    return LinkConnector(settings, network, executor.kernels.device, executor.payload_bytes, capacity, wake)


@dataclass
class _Waiting:
    """One attempt's events, by rank, that some other rank has not matched yet."""

    shards: list[deque[_Shard]]
    since: float = field(default_factory=time.monotonic)


class ShardedConnector:
    """A chunk has been received, or sent, once every rank's shard has; and it is broken if any shard is."""

    def __init__(self, own: LinkConnector, executor: TensorParallelExecutor, wake: Callable[[], None]) -> None:
        self._own, self._processes, self._tickets, self._wake = own, executor.processes, executor.tickets, wake
        self._reported: queue.SimpleQueue[tuple[int, m.ShardEvent]] = queue.SimpleQueue()
        self._waiting: dict[Key, _Waiting] = {}
        self._processes.on_event = self._on_report
        self._processes.broadcast(m.OpenConnector())
        self.addresses = own.addresses + tuple(ready.address for ready in self._processes.wait_until_ready())
        self.capacity = own.capacity

    def save(self, peer: tuple[str, ...], chunk: KVChunk, payload: Tensor) -> None:
        for rank, ticket in self._tickets.of(payload):
            self._processes.send(rank, m.Save(peer[rank], chunk, ticket))
        self._own.save(peer, chunk, payload)

    def poll(self) -> list[TransferEvent]:
        self._tickets.release()
        reports: list[tuple[int, TransferEvent | m.ShardEvent]] = [(0, event) for event in self._own.poll()]
        reports += [self._reported.get() for _ in range(self._reported.qsize())]
        events = [whole for rank, event in reports if (whole := self._match(rank, event))]
        # Shards whose fellows were cancelled, or lost with no word, must not be held for ever.
        stale = time.monotonic() - self._own.timeout
        return events + [self._drop(key) for key, waiting in list(self._waiting.items()) if waiting.since < stale]

    def cancel(self, key: Key) -> None:
        self._processes.broadcast(m.CancelTransfer(key))
        self._own.cancel(key)
        self._drop(key)

    def disconnect(self, peers: Iterable[str]) -> None:
        if peers := list(peers):
            self._processes.broadcast(m.Disconnect(peers))
            self._own.disconnect(peers)

    def _on_report(self, rank: int, event: m.ShardEvent) -> None:
        self._reported.put((rank, event))
        self._wake()

    def _match(self, rank: int, event: TransferEvent | m.ShardEvent) -> TransferEvent | None:
        if isinstance(event, Broken | m.ShardBroken):
            return self._drop(event.key)
        key = event.chunk.request, event.chunk.attempt
        waiting = self._waiting.setdefault(key, _Waiting([deque() for _ in self.addresses]))
        waiting.shards[rank].append(event)
        waiting.since = time.monotonic()
        if not all(waiting.shards):
            return None
        own, *others = (shards.popleft() for shards in waiting.shards)
        if not any(waiting.shards):
            del self._waiting[key]
        if isinstance(own, Received):
            self._tickets.tie(own.payload, [other.ticket for other in others if isinstance(other, m.ShardReceived)])
            return own if all(other.chunk == own.chunk for other in others) else self._drop(key)
        return Sent(own.chunk, sum(shard.size for shard in (own, *others) if isinstance(shard, Sent | m.ShardSent)))

    def _drop(self, key: Key) -> Broken:
        waiting = self._waiting.pop(key, None)
        for rank, shards in enumerate(waiting.shards if waiting else ()):
            for shard in shards:
                if isinstance(shard, m.ShardReceived):
                    self._processes.send(rank, m.Release(shard.ticket))
        return Broken(key)
