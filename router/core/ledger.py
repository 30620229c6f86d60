"""Counters for the whole cluster, which any router can hold without agreeing with the others.

Each process has a record of its own totals. Totals only grow, so two copies of a record merge by their maximum, in any
order and any number of times. The records of the dead stay, and are handed to routers that never knew them.
"""

from collections import Counter
from collections.abc import Collection, Mapping

from twostroke.cluster.messages import Counts, Folded, History

MOST_ENDED = 256  # records of the dead; past that, the older ones are folded into one
FOLD_AFTER_TICKS = 600  # a process that was only frozen or cut off may come back


class Ledger:
    def __init__(self) -> None:
        self._records: dict[str, Counts] = {}
        self._ended: dict[str, int] = {}  # since which tick, the oldest first
        self._folded = Folded()
        self._folded_sources: set[str] = set()
        self._ticks = 0

    def get(self, source: str, name: str) -> float:
        return self._records.get(source, {}).get(name, 0)

    def merge(self, source: str, counts: Mapping[str, float]) -> None:
        if source not in self._folded_sources:
            record = self._records.setdefault(source, {})
            for name, value in counts.items():
                if value > record.get(name, 0):
                    record[name] = value

    def totals(self) -> Counter[str]:
        totals = Counter(self._folded.counts)
        for record in self._records.values():
            totals.update(record)
        return totals

    def tick(self, living: Collection[str], folds: bool) -> History | None:
        """Returns what the other routers should now be told. Only one of them `folds`, as a rule."""
        self._ticks += 1
        self._ended = {source: since for source, since in self._ended.items() if source not in living}
        ended = [source for source in self._records if source not in living and source not in self._ended]
        self._ended |= dict.fromkeys(ended, self._ticks)
        old = [source for source, since in self._ended.items() if self._ticks - since >= FOLD_AFTER_TICKS]
        if folds and len(old) > MOST_ENDED:
            counts, sources = Counter(self._folded.counts), old[: -MOST_ENDED // 2]
            for source in sources:
                counts.update(self._records[source])
            self._adopt(Folded(self._folded.generation + 1, dict(counts), sources))
            return self.history()
        records = {source: dict(self._records[source]) for source in ended}
        return History(self._folded.generation, records) if records else None

    def history(self) -> History:
        records = {source: dict(record) for source, record in self._records.items()}
        return History(self._folded.generation, records, self._folded)

    def take(self, history: History) -> None:
        if (folded := history.folded) and _precedence(folded) > _precedence(self._folded):
            self._adopt(folded)
        if history.generation >= self._folded.generation - 1:  # or its records may be among those folded long ago
            for source, counts in history.records.items():
                self.merge(source, counts)

    def _adopt(self, folded: Folded) -> None:
        missed_one = folded.generation > self._folded.generation + 1
        self._folded, self._folded_sources = folded, set(folded.sources)
        for source in self._folded_sources.union(self._ended if missed_one else ()):
            self._records.pop(source, None)
            self._ended.pop(source, None)


def _precedence(folded: Folded) -> tuple[int, list[str]]:
    """Routers that were cut off from each other may both have folded. Any rule will do that all of them share."""
    return folded.generation, folded.sources
