"""What the first rank and another say to each other, over a socket pair that only those two hold.

A payload stays on its rank, and a ticket stands for it.
"""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection

from twostroke.cluster.messages import Key, KVChunk
from twostroke.cluster.sampling import SamplingParams
from twostroke.cluster.wire import Codec
from twostroke.engine.kv_cache.manager import GroupPages
from twostroke.engine.runner.plan import PlanEntry

# From the first rank: a process's life


@dataclass(frozen=True, slots=True)
class Start:
    settings: str  # JSON, which also carries paths and secrets that are not valid Unicode
    store: bytes  # the path of the file through which the ranks form their groups


@dataclass(frozen=True, slots=True)
class Stop:
    pass


# From the first rank: the calls of `Executor`


@dataclass(frozen=True, slots=True)
class OpenSlot:
    slot: int
    tokens: list[int]
    sampling: SamplingParams
    length: int
    write_from: int


@dataclass(frozen=True, slots=True)
class MapPages:
    slot: int
    group: int
    first: int
    pages: list[int]


@dataclass(frozen=True, slots=True)
class RestoreState:
    slot: int
    group: int
    page: int


@dataclass(frozen=True, slots=True)
class WriteTokens:
    slot: int
    position: int
    tokens: list[int]


@dataclass(frozen=True, slots=True)
class Propose:
    slots: list[int]
    depth: int


@dataclass(frozen=True, slots=True)
class Step:
    entries: list[PlanEntry]
    drafting: list[int]
    depth: int
    hooked: bool  # the first rank changes the logits, and broadcasts its tokens


@dataclass(frozen=True, slots=True)
class Pack:
    pages: list[GroupPages]
    slot: int | None
    ticket: int


@dataclass(frozen=True, slots=True)
class Unpack:
    pages: list[GroupPages]
    slot: int | None
    ticket: int


@dataclass(frozen=True, slots=True)
class Release:
    ticket: int


# From the first rank: the calls of `KVConnector`


@dataclass(frozen=True, slots=True)
class OpenConnector:
    pass


@dataclass(frozen=True, slots=True)
class Save:
    peer: str
    chunk: KVChunk
    ticket: int


@dataclass(frozen=True, slots=True)
class CancelTransfer:
    key: Key


@dataclass(frozen=True, slots=True)
class Disconnect:
    peers: list[str]


# To the first rank


@dataclass(frozen=True, slots=True)
class Ready:
    address: str = ""  # of its link, in answer to `OpenConnector`


@dataclass(frozen=True, slots=True)
class StartFailed:
    reason: str  # the user's to put right


@dataclass(frozen=True, slots=True)
class ShardReceived:
    chunk: KVChunk
    ticket: int


@dataclass(frozen=True, slots=True)
class ShardSent:
    chunk: KVChunk
    size: int


@dataclass(frozen=True, slots=True)
class ShardBroken:
    key: Key


ExecutorCall = OpenSlot | MapPages | RestoreState | WriteTokens | Propose | Step | Pack | Unpack | Release
ConnectorCall = OpenConnector | Save | CancelTransfer | Disconnect
ShardEvent = ShardReceived | ShardSent | ShardBroken
RankMessage = Start | Stop | ExecutorCall | ConnectorCall | Ready | StartFailed | ShardEvent

_CODEC: Codec[RankMessage] = Codec(RankMessage)


class Channel:
    def __init__(self, descriptor: int) -> None:
        self._connection = Connection(descriptor)
        self._sending = threading.Lock()

    def send(self, message: RankMessage) -> None:
        """A message to a rank that has gone is dropped: the thread that reads from it deals with that."""
        frame = _CODEC.encode([message])
        with self._sending, contextlib.suppress(OSError):
            self._connection.send_bytes(frame)

    def __iter__(self) -> Iterator[RankMessage]:
        """Ends when the other process does."""
        with contextlib.suppress(EOFError, OSError):
            while True:
                yield from _CODEC.decode(self._connection.recv_bytes())
