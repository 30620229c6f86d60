"""What a worker asks of a tier, and what it gets back. Its ranks pass these on to each other."""

from dataclasses import dataclass, field
from typing import Literal

from twostroke.cluster.pages import PageKey


@dataclass(frozen=True, slots=True)
class TierOrder:
    kind: Literal["look up", "load", "save", "measure", "clear"]
    keys: list[PageKey] = field(default_factory=list)
    stamps: list[int] = field(default_factory=list)  # to look up or save: by key, in ns; the lowest is evicted first

    @property
    def writes(self) -> bool:
        return self.kind in ("save", "measure", "clear")


@dataclass(slots=True)
class TierResult:
    wrote: bool  # it answers the oldest order that `writes`; otherwise the oldest that doesn't
    found: list[bool] = field(default_factory=list)  # by key: the tier holds it whole, for every rank
    seconds: float = 0.0  # since it was ordered
    error: str = ""  # for the log; it names no secret
    size: int = 0  # bytes read or written
    damaged: int = 0  # entries
    evictions: int = 0
    evicted: list[PageKey] = field(default_factory=list)  # only of a tier that is not shared
    held_bytes: int | None = None  # by the whole tier, if this order has shown it
