"""The prefill worker: it computes prompts, emits each one's first token, and sends its KV to a decode worker.

A request's pages stay pinned until they have been packed. That happens a chunk at a time, while later ones are being
computed, and only when the link has room.
"""

from collections import Counter
from dataclasses import dataclass

from twostroke.cluster import messages as m
from twostroke.cluster.kv_transfer.connector import Broken, KVConnector, Sent, TransferEvent
from twostroke.cluster.member import Outbox
from twostroke.cluster.settings import Settings
from twostroke.engine.engine import Engine
from twostroke.engine.kv_cache.tiers.tiered_cache import TieredCache
from twostroke.engine.request import Phase, Request
from twostroke.engine.worker import Worker, make_engine, run_worker

CHUNKS_IN_FLIGHT = 4  # so that one is packed while others travel


@dataclass(slots=True)
class _Handoff:
    peer: tuple[str, ...]
    position: int  # the decode worker has, or will get, all that it needs before this
    in_flight: int = 0  # bytes
    packed: bool = False  # its last chunk too


class PrefillWorker(Worker):
    def __init__(
        self, engine: Engine, connector: KVConnector, outbox: Outbox, tiers: TieredCache | None = None
    ) -> None:
        super().__init__(engine, connector, outbox, tiers)
        self._handoffs: dict[Request, _Handoff] = {}  # whose turn it is to send comes first
        layout = engine.cache.layout
        # States count for nothing here: they are small, or else seldom kept.
        token_bytes = sum(group.page_bytes / group.page_tokens for group in layout.groups if not group.is_state)
        tokens = int(connector.capacity / CHUNKS_IN_FLIGHT / token_bytes)
        self._chunk_tokens = max(tokens // layout.alignment, 1) * layout.alignment

    def handle(self, message: m.Message) -> None:
        if not isinstance(message, m.Prefill):
            super().handle(message)
        elif request := self.add(message.job, prefill_only=True):
            self._handoffs[request] = _Handoff(message.decode, message.held_tokens)

    def step(self) -> None:
        super().step()
        in_flight: Counter[tuple[int, tuple[str, ...]]] = Counter()  # by the sending replica, and its peer
        in_all: Counter[int] = Counter()  # by the replica
        for request, handoff in list(self._handoffs.items()):
            if request.phase is Phase.GONE:
                del self._handoffs[request]
                self.connector.cancel(request.key)
            else:
                in_flight[request.kv.replica, handoff.peer] += handoff.in_flight
                in_all[request.kv.replica] += handoff.in_flight
        turns = list(self._handoffs.items())
        for request, handoff in turns:  # it grows, so that each sends a chunk in turn
            replica, way = request.kv.replica, (request.kv.replica, handoff.peer)
            if self._has_room(in_flight[way], in_all[replica]) and (chunk := self._next_chunk(request, handoff)):
                size = self._send(request, handoff, chunk)
                in_flight[way] += size
                in_all[replica] += size
                self._handoffs[request] = self._handoffs.pop(request)
                turns.append((request, handoff))

    def on_transfer(self, event: TransferEvent) -> None:
        match event:
            case Sent(chunk, size):
                last = chunk.first_token is not None
                self.transfer_counters["kv_transfer_bytes"] += size
                self.transfer_counters["kv_transfers"] += last
                if request := self.find((chunk.request, chunk.attempt)):
                    self._handoffs[request].in_flight -= self.engine.executor.payload_bytes(chunk)
                    if last:
                        self.engine.cancel(chunk.request)
            case Broken(key) if request := self.find(key):
                self.drop(request)

    def _has_room(self, to_peer: int, to_all: int) -> bool:
        """Peers share a buffer of twice the cap, as a switch's ports do: each may hold as much as is still free.

        Every rank of a data-parallel worker is a peer, and they stall together. One chunk may always leave.
        """
        return not to_peer or to_peer < 2 * self.connector.capacity - to_all

    def _next_chunk(self, request: Request, handoff: _Handoff) -> m.KVChunk | None:
        cache, kv, start = self.engine.cache, request.kv, handoff.position
        if handoff.packed or not kv.tables or request.phase is Phase.LOADING:
            return None
        first = max(start, cache.first_needed(kv))
        end = first + self._chunk_tokens
        if end >= kv.length and len(request.tokens) > kv.length:
            return m.KVChunk(*request.key, start, kv.length, cache.segments(kv, start, kv.length), request.tokens[-1])
        end = min(end, kv.computed - kv.computed % cache.layout.alignment)
        return m.KVChunk(*request.key, start, end, cache.segments(kv, start, end)) if end > first else None

    def _send(self, request: Request, handoff: _Handoff, chunk: m.KVChunk) -> int:
        executor, size = self.engine.executor, self.engine.executor.payload_bytes(chunk)
        handoff.position, handoff.packed = chunk.end, chunk.first_token is not None
        handoff.in_flight += size
        self.outbox.flush()  # a first token doesn't wait for the packing
        pages = list(self.engine.cache.pages_of(request.kv, chunk.segments))
        self.connector.save(handoff.peer, chunk, executor.pack(pages, request.slot if handoff.packed else None))
        if handoff.packed:
            self.engine.release(request)
        return size


def make_prefill_engine(settings: Settings) -> Engine:
    # Not under `auto`: a step that is launched ahead holds up the packing of the chunk before it.
    return make_engine(settings, overlap=settings.overlap == "on")


def run(settings: Settings) -> None:
    run_worker(settings, "prefill", make_prefill_engine, PrefillWorker)
