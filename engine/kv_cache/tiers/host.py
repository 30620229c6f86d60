"""The tier in a rank's own host memory."""

import heapq
import threading
from collections.abc import Sequence

from twostroke.cluster.messages import TierName
from twostroke.engine.kv_cache.tiers.base import Entry, Writing


class HostTier:
    name: TierName = "host"

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes, self._size = most_bytes, 0
        self._entries: dict[str, Entry] = {}
        # A heap of stamps and names. A stamp only rises, and its item is corrected when it comes to the top.
        self._oldest: list[tuple[int, str]] = []
        self._lock = threading.RLock()

    def touch(self, names: Sequence[str], stamps: Sequence[int]) -> list[bool]:
        with self._lock:
            for name, stamp in zip(names, stamps, strict=True):
                if (entry := self._entries.get(name)) and stamp > entry.stamp:
                    self._entries[name] = Entry(name, stamp, entry.content)
            return [name in self._entries for name in names]

    def read(self, names: Sequence[str]) -> list[bytes | None]:
        return [entry.content if entry else None for entry in map(self._entries.get, names)]

    def write(self, entries: Sequence[Entry], done: Writing) -> None:
        with self._lock:
            for entry in entries:
                if self._entries.setdefault(entry.name, entry) is entry:
                    heapq.heappush(self._oldest, (entry.stamp, entry.name))
                    self._size += len(entry.content)
                    done.size += len(entry.content)
            while self._size > self._most_bytes:
                stamp, name = heapq.heappop(self._oldest)
                if (held := self._entries.get(name)) and held.stamp > stamp:
                    heapq.heappush(self._oldest, (held.stamp, name))
                elif held:
                    self.remove([name])
                    done.evicted.append(name)
            done.evictions, done.held_bytes = len(done.evicted), self._size

    def remove(self, names: Sequence[str]) -> None:
        with self._lock:
            self._size -= sum(len(self._entries.pop(name).content) for name in names if name in self._entries)

    def clear(self, prefix: str, done: Writing) -> None:
        with self._lock:
            done.evicted = [name for name in self._entries if name.startswith(prefix)]
            self.remove(done.evicted)
            self._oldest = [item for item in self._oldest if item[1] in self._entries]
            done.held_bytes = self._size
