"""The KV connector: what moves segments of KV out of a worker and into one, as its state machine sees it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from twostroke.cluster.messages import Key, KVChunk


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
    capacity: int  # a sender packs no more for a peer once this many bytes are on their way to it

    def save(self, peer: tuple[str, ...], chunk: KVChunk, payload: Tensor) -> None:
        """It ends in `Sent` or `Broken`, unless it is cancelled."""

    def poll(self) -> list[TransferEvent]: ...

    def cancel(self, key: Key) -> None:
        """Drop this attempt's chunks that have not left yet."""

    def disconnect(self, peers: Iterable[str]) -> None: ...
