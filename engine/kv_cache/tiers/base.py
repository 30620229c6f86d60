"""What a tier is: named entries of bytes, the lowest stamp evicted first."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from twostroke.cluster.messages import TierName


class Entry(NamedTuple):
    name: str
    stamp: int
    content: bytes


@dataclass(slots=True)
class Writing:
    """What a write has done, also if it then failed."""

    size: int = 0
    evictions: int = 0
    evicted: list[str] = field(default_factory=list)  # only a tier that is not shared names them
    held_bytes: int | None = None


class Tier(Protocol):
    """One thread reads while another writes. Any call may raise, or take long."""

    name: TierName

    def touch(self, names: Sequence[str], stamps: Sequence[int]) -> list[bool]:
        """Which of them it holds. Those get the new stamps."""

    def read(self, names: Sequence[str]) -> Iterable[bytes | None]: ...

    def write(self, entries: Sequence[Entry], done: Writing) -> None:
        """Each appears whole or not at all. One that is there already is left as it is.

        With no entries, it only measures the tier, and brings it within its bound.
        """

    def remove(self, names: Sequence[str]) -> None: ...

    def clear(self, prefix: str, done: Writing) -> None:
        """Remove all entries whose names start so."""
