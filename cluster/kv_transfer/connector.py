"""The KV link as a worker's state machine sees it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from twostroke.cluster.messages import Key


@dataclass(frozen=True, slots=True)
class Parcel:
    """Consecutive pages of one attempt. The last parcel has `first_token`."""

    key: Key
    first_page: int
    page_count: int
    payload: Any  # whatever the engine exports and imports: for one rank, a flat uint8 tensor
    first_token: int | None = None


@dataclass(frozen=True, slots=True)
class Arrived:
    parcel: Parcel


@dataclass(frozen=True, slots=True)
class Delivered:
    key: Key
    size: int  # bytes
    last: bool


@dataclass(frozen=True, slots=True)
class Broken:
    """A parcel of this attempt did not get through."""

    key: Key


LinkEvent = Arrived | Delivered | Broken


class Links(Protocol):
    @property
    def addresses(self) -> tuple[str, ...]: ...

    def send(self, peer: tuple[str, ...], parcel: Parcel) -> None: ...

    def forget(self, key: Key) -> None: ...

    def abandon(self, peers: Iterable[str]) -> None: ...

    def events(self) -> list[LinkEvent]: ...
