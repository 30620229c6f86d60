"""Holds the parts of a KV chunk, which come from several sources, until all are there."""

import time
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Generic, TypeVar

from twostroke.cluster.messages import Key

Item = TypeVar("Item")


class Matching(Generic[Item]):
    """Each source gives its parts of an attempt's chunks in order."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._waiting: dict[Key, defaultdict[int, deque[Item]]] = {}
        self._since: dict[Key, float] = {}

    def add(self, key: Key, source: int, item: Item, sources: Sequence[int]) -> list[Item] | None:
        """The oldest item of each of `sources`, once all have one."""
        waiting = self._waiting.setdefault(key, defaultdict(deque))
        waiting[source].append(item)
        self._since[key] = time.monotonic()
        if not all(waiting[each] for each in sources):
            return None
        items = [waiting[each].popleft() for each in sources]
        if not any(waiting.values()):
            self.drop(key)
        return items

    def drop(self, key: Key) -> list[tuple[int, Item]]:
        """Gives what waited, with its sources."""
        self._since.pop(key, None)
        return [(source, item) for source, items in self._waiting.pop(key, {}).items() for item in items]

    def stale(self) -> list[Key]:
        """Parts whose fellows were cancelled, or lost with no word, must not be held for ever."""
        oldest = time.monotonic() - self._timeout
        return [key for key, since in self._since.items() if since < oldest]
