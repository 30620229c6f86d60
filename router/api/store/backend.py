"""What a store holds, and the calls that SQLite and a Redis server both answer.

A response is *open* until it has ended. An open one has an owner, which holds it by a lease and appends to its log.
Every write names its owner, so a router that was taken for dead changes nothing when it wakes. Leases go by the
store's clock.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

VERSION = 1  # of the tables, the keys, a plan and a log
ENTRY_BYTES = 600  # of a response's id, counts and places in the indices
EXPIRED_A_CALL = 500

Section = Literal["response", "input", "output", "plan"]
Verdict = Literal["held", "cancelled", "lost"]  # a cancelled one is still held, for its owner to end


class StoredResponse(NamedTuple):
    """It has its whole conversation, so it outlives those that it continues. A section not asked for is empty."""

    response: bytes = b""  # JSON: as the client gets it, or while it is open, its `ResponseHead`
    input: bytes = b""  # a JSON list of items
    output: bytes = b""  # another
    plan: bytes = b""  # of a background response
    is_open: bool = False
    has_plan: bool = False
    log_length: int = 0

    @property
    def size(self) -> int:
        return ENTRY_BYTES + len(self.response) + len(self.input) + len(self.output) + len(self.plan)


class Ending(NamedTuple):
    response: bytes
    output: bytes


class Write(NamedTuple):
    """Renews a lease. Repeating it does no harm, since only what lies beyond the log's end is appended."""

    id: str
    owner: str
    offset: int = 0
    data: bytes = b""
    ending: Ending | None = None
    release: bool = False  # any router may claim it at once


class Tail(NamedTuple):
    data: bytes
    response: bytes | None  # once it has ended


@dataclass(frozen=True)
class Terms:
    space: str  # only routers with the same one see each other's responses
    most_bytes: int
    seconds: float  # for which a response is kept, from its last write
    lease_seconds: float


class Backend(Protocol):
    """Its calls block, are atomic, and come from one thread."""

    def put(self, id: str, response: StoredResponse, owner: str | None) -> bool:
        """Open it for `owner`, or store it as ended. To make room, the ended ones that have gone unused the longest
        are dropped. False if it doesn't fit beside the open ones.
        """

    def get(self, wanted: Mapping[str, Sequence[Section]], most_bytes: int) -> dict[str, StoredResponse]:
        """Those that it has. It stops behind the one whose sections take the total over `most_bytes`."""

    def delete(self, id: str) -> bool:
        """False if there was none."""

    def cancel(self, id: str, owner: str) -> bool:
        """Tell an open response's owner to end it. True if its lease had run out, and that is now `owner`."""

    def write(self, writes: Sequence[Write]) -> list[Verdict]: ...

    def read(self, offsets: Mapping[str, int]) -> dict[str, Tail]:
        """The logs that it has, from these offsets."""

    def claim(self, owner: str, most: int) -> list[str]:
        """Drop what has expired, and give `owner` open responses whose leases have run out.

        If the last owner's name is KIND:REST, only an owner of the same kind gets them.
        """
