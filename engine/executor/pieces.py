"""One rank's end of the KV links, between workers of any sizes.

The ranks' shares divide a page in one way on the sender, and in another on the receiver. So a chunk crosses as one
piece for each two ranks whose shares overlap, and each of its bytes crosses once.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache

from torch import Tensor

from twostroke.cluster.kv_transfer.connector import Broken, Received, Sent, TransferEvent
from twostroke.cluster.kv_transfer.link import LinkConnector
from twostroke.cluster.messages import Key, KVChunk, Piece
from twostroke.cluster.network import Network
from twostroke.cluster.parallel import MOST_RANKS
from twostroke.cluster.settings import Settings
from twostroke.engine.executor.matching import Matching
from twostroke.engine.kv_cache.page_map import Part, blocks_of_chunk, overlap, recut, size_of
from twostroke.engine.runner.runner import Runner

LEAST_BYTES_IN_FLIGHT = 128 * 2**20


class PieceConnector:
    """A `KVConnector` whose payloads are this rank's shares."""

    def __init__(self, settings: Settings, runner: Runner, network: Network, wake: Callable[[], None]) -> None:
        self._map, self._layout = runner.page_map, runner.layout
        self._share = self._map.share(self._map.rank, self._map.ranks)
        self._part, self._sent_to, self._received_from = cache(self._overlap), cache(self._outward), cache(self._inward)
        # It has room for the KV of a whole step, so that the link keeps up with the device.
        self.capacity = max(runner.layout.crossing_bytes(runner.limits.rows), LEAST_BYTES_IN_FLIGHT)
        self._link = LinkConnector(settings, network, runner.kernels.device, self._piece_bytes, self.capacity, wake)
        self.addresses, self.timeout, self.hold = self._link.addresses, self._link.timeout, self._link.hold
        self._matching: Matching[Received | Sent] = Matching(self.timeout)

    def save(self, peer: tuple[str, ...], chunk: KVChunk, payload: Tensor) -> None:
        blocks = blocks_of_chunk(self._layout, chunk)
        for piece in self._sent_to(len(peer)):
            part = recut(blocks, [(payload, self._share)], self._part(piece))
            self._link.save((peer[piece.receiver],), replace(chunk, piece=piece), part)

    def poll(self) -> list[TransferEvent]:
        events = [whole for event in self._link.poll() if (whole := self._match(event))]
        return events + [self._drop(key) for key in self._matching.stale()]

    def cancel(self, key: Key) -> None:
        self._link.cancel(key)
        self._drop(key)

    def disconnect(self, peers: Iterable[str]) -> None:
        self._link.disconnect(peers)

    def _match(self, event: TransferEvent) -> TransferEvent | None:
        if isinstance(event, Broken):
            return self._drop(event.key)
        piece, chunk = event.chunk.piece, replace(event.chunk, piece=Piece())
        key = chunk.request, chunk.attempt
        if isinstance(event, Sent):
            receivers = [each.receiver for each in self._sent_to(piece.receivers)]
            sent = self._matching.add(key, piece.receiver, event, receivers)
            return Sent(chunk, sum(each.size for each in sent if isinstance(each, Sent))) if sent else None
        pieces = self._received_from(piece.senders)
        if not (found := self._matching.add(key, piece.sender, event, [each.sender for each in pieces])):
            return None
        if [each.chunk for each in found] != [replace(chunk, piece=each) for each in pieces]:
            return self._drop(key)
        sources = [(each.payload, self._part(each.chunk.piece)) for each in found if isinstance(each, Received)]
        return Received(chunk, recut(blocks_of_chunk(self._layout, chunk), sources, self._share))

    def _drop(self, key: Key) -> Broken:
        self._matching.drop(key)
        return Broken(key)

    def _piece_bytes(self, chunk: KVChunk) -> int:
        """Of one that is announced. A link's thread calls it."""
        if not 0 < chunk.piece.senders <= MOST_RANKS or chunk.piece not in self._received_from(chunk.piece.senders):
            raise RuntimeError(f"{chunk.piece} came to rank {self._map.rank} of {self._map.ranks}")
        return size_of(blocks_of_chunk(self._layout, chunk), self._part(chunk.piece))

    def _outward(self, receivers: int) -> list[Piece]:
        pieces = (Piece(self._map.rank, self._map.ranks, receiver, receivers) for receiver in range(receivers))
        return list(filter(self._crosses, pieces))

    def _inward(self, senders: int) -> list[Piece]:
        pieces = (Piece(sender, senders, self._map.rank, self._map.ranks) for sender in range(senders))
        return list(filter(self._crosses, pieces))

    def _crosses(self, piece: Piece) -> bool:
        """A rank with no share still has a piece, an empty one, by which it follows the chunks."""
        sender, receiver = (piece.sender, piece.senders), (piece.receiver, piece.receivers)
        return any(self._part(piece)) or any(
            not any(self._map.share(rank, ranks)) and other == rank % others
            for (rank, ranks), (other, others) in ((sender, receiver), (receiver, sender))
        )

    def _overlap(self, piece: Piece) -> Part:
        return overlap(self._map.share(piece.sender, piece.senders), self._map.share(piece.receiver, piece.receivers))
