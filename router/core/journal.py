"""What the router remembers of each open request: enough to start it again anywhere, and to tell when it must."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field

from twostroke.cluster.messages import Cancel, Held, Inventory
from twostroke.cluster.pages import PageHashes
from twostroke.router.core.membership import Member
from twostroke.router.core.sequence import SequenceRequest


class Stage(enum.Enum):
    WAITING = enum.auto()  # on no worker
    PAUSED = enum.auto()  # on no worker, until its client reads again
    ADMITTED = enum.auto()  # in a decode worker's queue
    PREFILLING = enum.auto()  # it has pages there, and a prefill worker has its prompt
    DECODING = enum.auto()  # it depends on the decode worker alone


@dataclass(eq=False, slots=True)
class JournalEntry:
    request: SequenceRequest
    arrived_at: float
    output: list[int] = field(default_factory=list)
    characters_sent: int = 0
    page_hashes: dict[bytes, PageHashes] = field(default_factory=dict)  # by seed, as far as last needed

    # The present attempt
    attempt: int = 0
    stage: Stage = Stage.WAITING
    waiting_since: float = 0.0  # once it is placed, when that was
    replayed: int = 0  # output tokens that it began with
    decode: Member | None = None
    prefill: Member | None = None
    detokenizer: Member | None = None
    prefill_tokens: int = 0  # what it adds to its prefill worker's load
    prefill_started: bool = False
    serial: int = 0  # the last ping before its latest message

    # Since its last token
    crashes: int = 0
    losses: int = 0

    # For the metrics
    scheduled_at: float | None = None
    first_token_at: float | None = None
    last_token_at: float = 0.0

    @property
    def id(self) -> str:
        return self.request.id

    @property
    def rank(self) -> tuple[int, float]:
        """The lowest is served first."""
        return self.request.params.priority, self.arrived_at

    @property
    def members(self) -> list[Member]:
        return [member for member in (self.decode, self.prefill, self.detokenizer) if member is not None]

    @property
    def length(self) -> int:
        return len(self.request.prompt) + len(self.output)

    def count_crash(self, member: Member) -> None:
        """Only a member that ran it counts: when a host dies, a request may move to several that are dead already."""
        was_alive = member.heard_at >= self.waiting_since
        has_pages = self.prefill_started if member is self.prefill else self.stage is not Stage.ADMITTED
        if has_pages and (was_alive or member is not self.detokenizer):  # a detokenizer doesn't say what it starts
            self.crashes += 1
        else:
            self.losses += was_alive  # so that one which kills its workers on arrival ends too


MOST_CRASHES = 3


class WaitingQueue:
    """The entries that wait for a worker, and whose turn it is."""

    def __init__(self) -> None:
        self.queued: set[JournalEntry] = set()  # without pages so far, here or in a decode worker's queue
        self._waiting: set[JournalEntry] = set()
        self._suspects: set[JournalEntry] = set()  # placed, and in a crash since their last token

    def enter(self, entry: JournalEntry, now: float) -> None:
        entry.stage, entry.waiting_since = Stage.WAITING, now
        self._waiting.add(entry)
        self.queued.add(entry)

    def in_order(self) -> list[JournalEntry]:
        return sorted(self._waiting, key=lambda entry: entry.rank)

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


GRACE_PINGS = 2  # a message that is merely on its way explains a difference for this long


class Audit:
    """Finds lost messages, by comparing what members hold with the journal.

    It counts pings, not seconds: a member in a long step answers late, and so is never blamed.
    """

    def __init__(self, journal: Mapping[str, JournalEntry]) -> None:
        self.serial = 0  # of the latest ping
        self.doubted: dict[JournalEntry, int] = {}  # since which ping; any progress ends the doubt
        self._journal = journal

    def compare(self, member: Member, inventory: Inventory) -> list[Cancel]:
        """Note the attempts that look stuck, and return cancellations for those that nobody wants."""
        member.answered = max(member.answered, inventory.serial)
        wanted: dict[str, Held] = {}
        unwanted = []
        for held in inventory.held:
            if held.request in member.requests and self._journal[held.request].attempt == held.attempt:
                wanted[held.request] = held
            else:
                unwanted.append(Cancel(held.request, held.attempt))
        for request in member.requests:
            entry = self._journal[request]
            if entry.serial < inventory.serial and _differs(entry, wanted.get(request)):
                self.doubted.setdefault(entry, self.serial)
        return unwanted

    def lost(self) -> list[JournalEntry]:
        return [
            entry
            for entry, since in self.doubted.items()
            if all(member.answered >= since + GRACE_PINGS for member in entry.members)
        ]


def _differs(entry: JournalEntry, held: Held | None) -> bool:
    if held is None:
        return True
    return held.position > len(entry.output) or (held.reserved and entry.stage is not Stage.PREFILLING)
