"""A payload on the first rank stands for one on the others. They keep theirs, by ticket, while it lives."""

import itertools
import weakref
from collections import deque
from dataclasses import dataclass, field

from torch import Tensor

from twostroke.engine.executor import messages as m
from twostroke.engine.executor.processes import RankProcesses


@dataclass(frozen=True, slots=True)
class Location:
    """See `payloads`. Where the first rank has no part, its payload is empty."""

    tickets: dict[int, int]  # by rank
    holder: int | None = None
    keepers: list[int] = field(default_factory=list)  # by page


class Tickets:
    def __init__(self, processes: RankProcesses) -> None:
        self._processes = processes
        self._by_payload: dict[int, Location] = {}
        self._dropped: deque[Location] = deque()
        self.fresh = itertools.count().__next__  # the other ranks number theirs downwards

    def tie(self, payload: Tensor, location: Location) -> Tensor:
        self._by_payload[id(payload)] = location
        weakref.finalize(payload, self._untie, id(payload))
        return payload

    def of(self, payload: Tensor) -> Location:
        return self._by_payload[id(payload)]

    def release(self) -> None:
        while self._dropped:
            for rank, ticket in self._dropped.popleft().tickets.items():
                self._processes.send(rank, m.Release(ticket))

    def _untie(self, identity: int) -> None:
        self._dropped.append(self._by_payload.pop(identity))  # any thread may get here, holding any lock
