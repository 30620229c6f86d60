"""The requests that wait for a worker, and whose turn it is."""

from twostroke.router.core.journal import JournalEntry, Stage

MOST_CRASHES = 3


class WaitingRoom:
    def __init__(self) -> None:
        self.queued: set[JournalEntry] = set()  # without pages so far, here or in a decode worker's queue
        self._waiting: set[JournalEntry] = set()
        self._suspects: set[JournalEntry] = set()  # placed, and in a crash since their last token

    def enter(self, entry: JournalEntry, now: float) -> None:
        entry.stage, entry.waiting_since = Stage.WAITING, now
        self._waiting.add(entry)
        self.queued.add(entry)

    def oldest_first(self) -> list[JournalEntry]:
        return sorted(self._waiting, key=lambda entry: entry.arrived_at)

    def let_through(self, entry: JournalEntry) -> bool:
        """False if it must wait: a last chance is taken apart from other suspects, so only the guilty one fails."""
        if entry.crashes:
            if self._suspects and MOST_CRASHES - 1 in (entry.crashes, next(iter(self._suspects)).crashes):
                return False
            self._suspects.add(entry)
        self._waiting.remove(entry)
        return True

    def acquit(self, entry: JournalEntry) -> bool:
        """It made progress. True if it was a suspect, which others may have been waiting for."""
        suspected = entry in self._suspects
        self._suspects.discard(entry)
        return suspected

    def leave(self, entry: JournalEntry) -> None:
        for group in (self.queued, self._waiting, self._suspects):
            group.discard(entry)
