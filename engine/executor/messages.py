"""What the first rank and another say to each other, over a socket pair or, across hosts, the lines of `remote`.

A payload stays on its rank, and a ticket stands for it.
"""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection

from twostroke.cluster.kv_transfer.tier_orders import TierOrder, TierResult
from twostroke.cluster.messages import Key, KVChunk, TierName
from twostroke.cluster.pages import PageKey
from twostroke.cluster.sampling import SamplingParams
from twostroke.cluster.wire import Codec
from twostroke.engine.kv_cache.manager import GroupPages
from twostroke.engine.runner.plan import PlanEntry

# From the first rank: a process's life


@dataclass(frozen=True, slots=True)
class Start:
    settings: str  # JSON, which also carries paths and secrets that are not valid Unicode
    store: bytes = b""  # on one host, the path of the file through which the ranks form their groups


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
    hooked: bool  # the first rank reads or changes the logits


@dataclass(frozen=True, slots=True)
class CatchUp:
    slot: int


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
class UnpackKept:
    """A payload from a tier. See `payloads`."""

    pages: list[GroupPages]
    keepers: list[int]
    ticket: int | None
    holder: int | None


@dataclass(frozen=True, slots=True)
class Release:
    ticket: int


# From the first rank: the calls of `Replica`


@dataclass(frozen=True, slots=True)
class ReplicaStep:
    own: Step
    shape: list[int]
    dealt: bool  # on any rank


@dataclass(frozen=True, slots=True)
class ReplicaPropose:
    slots: list[int]
    depth: int
    most: int  # slots on any rank


@dataclass(frozen=True, slots=True)
class ReplicaRead:
    slot: int | None  # if it is this rank's
    position: int
    count: int


# From the first rank: the calls of `KVConnector`


@dataclass(frozen=True, slots=True)
class OpenConnector:
    pass


@dataclass(frozen=True, slots=True)
class Save:
    peer: tuple[str, ...]
    chunk: KVChunk
    ticket: int


@dataclass(frozen=True, slots=True)
class CancelTransfer:
    key: Key


@dataclass(frozen=True, slots=True)
class Disconnect:
    peers: list[str]


# From the first rank: the calls of `TierConnector`


@dataclass(frozen=True, slots=True)
class OpenTiers:
    namespace: str


@dataclass(frozen=True, slots=True)
class ShardOrder:
    tier: TierName
    order: TierOrder | None  # for the pages that this rank is the keeper of
    packed: list[PageKey]  # of a save: all its pages
    ticket: int | None
    holder: int | None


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


@dataclass(frozen=True, slots=True)
class ShardResult:
    tier: TierName
    result: TierResult
    ticket: int | None


SlotCall = OpenSlot | MapPages | RestoreState | WriteTokens | CatchUp
ReplicaCall = ReplicaStep | ReplicaPropose | ReplicaRead
ExecutorCall = SlotCall | ReplicaCall | Propose | Step | Pack | Unpack | UnpackKept | Release
ConnectorCall = OpenConnector | Save | CancelTransfer | Disconnect | OpenTiers | ShardOrder
ShardEvent = ShardReceived | ShardSent | ShardBroken
RankMessage = Start | Stop | ExecutorCall | ConnectorCall | Ready | StartFailed | ShardEvent | ShardResult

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
