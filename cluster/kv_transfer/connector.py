"""The KV connectors: what moves KV out of a worker and into one, as its state machine sees it.

A link takes a request's pages to another worker. A tier keeps pages under their hashes, for any request.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from twostroke.cluster.kv_transfer.tier_orders import TierOrder, TierResult
from twostroke.cluster.messages import Key, KVChunk, TierName


@dataclass(frozen=True, slots=True)
class Received:
    chunk: KVChunk
    payload: Tensor  # flat uint8, of the size that the chunk calls for


@dataclass(frozen=True, slots=True)
class Sent:
    chunk: KVChunk
    size: int  # bytes, over all ranks


@dataclass(frozen=True, slots=True)
class Broken:
    """A chunk of this attempt did not get through."""

    key: Key


TransferEvent = Received | Sent | Broken


class KVConnector(Protocol):
    """No call waits. Chunks for one peer arrive in the order that they were saved."""

    addresses: tuple[str, ...]  # of each rank's end
    capacity: int  # a sender packs no more for a peer once this many bytes are on their way to it, or sooner

    def save(self, peer: tuple[str, ...], chunk: KVChunk, payload: Tensor) -> None:
        """It ends in `Sent` or `Broken`, unless it is cancelled."""

    def poll(self) -> list[TransferEvent]: ...

    def cancel(self, key: Key) -> None:
        """Drop this attempt's chunks that have not left yet."""

    def disconnect(self, peers: Iterable[str]) -> None: ...


class TierConnector(Protocol):
    """No call waits. Every order ends in one result, unless the tier hangs. Reads keep their order, as do writes."""

    name: TierName

    def submit(self, order: TierOrder, payload: Tensor | None = None) -> None:
        """A payload is the keys' pages, in order, as `Executor.pack` gives them."""

    def poll(self) -> list[tuple[TierResult, Tensor | None]]:
        """A load's result comes with a payload, which has zeros for what was not found."""
