"""A worker's KV connector. With several ranks, each moves its own part of a chunk."""

import queue
from collections.abc import Callable, Iterable

from torch import Tensor

from twostroke.cluster.kv_transfer.connector import Broken, KVConnector, Received, Sent, TransferEvent
from twostroke.cluster.messages import Key, KVChunk
from twostroke.cluster.network import Network
from twostroke.cluster.settings import Settings
from twostroke.engine.executor import messages as m
from twostroke.engine.executor.base import MultiRankExecutor
from twostroke.engine.executor.matching import Matching
from twostroke.engine.executor.pieces import PieceConnector
from twostroke.engine.executor.tickets import Location
from twostroke.engine.runner.plan import Executor
from twostroke.engine.runner.runner import Runner

_Shard = Received | Sent | m.ShardReceived | m.ShardSent  # the first two are the first rank's


def open_connector(settings: Settings, executor: Executor, network: Network, wake: Callable[[], None]) -> KVConnector:
    if isinstance(executor, MultiRankExecutor):
        return ShardedConnector(PieceConnector(settings, executor.runner, network, wake), executor, wake)
    assert isinstance(executor, Runner)
    return PieceConnector(settings, executor, network, wake)


class ShardedConnector:
    """A chunk has been received, or sent, once every rank's part has; and it is broken if any part is."""

    def __init__(self, own: PieceConnector, executor: MultiRankExecutor, wake: Callable[[], None]) -> None:
        self._own, self._processes, self._tickets, self._wake = own, executor.processes, executor.tickets, wake
        self._layout, self._empty = executor.ranks.layout, executor.payloads.empty
        self._reported: queue.SimpleQueue[tuple[int, m.ShardEvent]] = queue.SimpleQueue()
        self._matching: Matching[_Shard] = Matching(own.timeout)
        self._processes.on_event = self._on_report
        self._processes.broadcast(m.OpenConnector())
        self.addresses = own.addresses + tuple(ready.address for ready in self._processes.wait_until_ready())
        self.capacity = own.capacity

    def save(self, peer: tuple[str, ...], chunk: KVChunk, payload: Tensor) -> None:
        location = self._tickets.of(payload)
        for rank, ticket in location.tickets.items():
            self._processes.send(rank, m.Save(peer, chunk, ticket))
        if not location.holder:
            self._own.save(peer, chunk, payload)

    def poll(self) -> list[TransferEvent]:
        self._tickets.release()
        reports: list[tuple[int, TransferEvent | m.ShardEvent]] = [(0, event) for event in self._own.poll()]
        reports += [self._reported.get() for _ in range(self._reported.qsize())]
        events = [whole for rank, event in reports if (whole := self._match(rank, event))]
        return events + [self._drop(key) for key in self._matching.stale()]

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
        key, holder = (event.chunk.request, event.chunk.attempt), rank if self._layout.dp_attention else None
        ranks = range(self._layout.tp) if holder is None else [holder]
        if not (shards := self._matching.add(key, rank, event, ranks)):
            return None
        first = shards[0]
        if isinstance(first, Sent | m.ShardSent):
            return Sent(first.chunk, sum(shard.size for shard in shards if isinstance(shard, Sent | m.ShardSent)))
        tickets = {rank: shard.ticket for rank, shard in zip(ranks, shards) if isinstance(shard, m.ShardReceived)}
        own = first.payload if isinstance(first, Received) else self._empty()
        received = Received(first.chunk, self._tickets.tie(own, Location(tickets, holder)))
        return received if all(shard.chunk == first.chunk for shard in shards) else self._drop(key)

    def _drop(self, key: Key) -> Broken:
        for rank, shard in self._matching.drop(key):
            if isinstance(shard, m.ShardReceived):
                self._processes.send(rank, m.Release(shard.ticket))
        return Broken(key)
