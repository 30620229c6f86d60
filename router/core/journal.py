"""What the router remembers of each open request: enough to start it again anywhere."""

import enum
from dataclasses import dataclass, field

from twostroke.router.core.membership import Member
from twostroke.router.core.stream import SequenceRequest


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
    page_hashes: list[int] = field(default_factory=list)  # of the prompt and output, as far as last needed

    # The present attempt
    attempt: int = 0
    stage: Stage = Stage.WAITING
    waiting_since: float = 0.0
    replayed: int = 0  # output tokens that it began with
    local: bool = False  # the decode worker was asked to compute the prompt
    decode: Member | None = None
    prefill: Member | None = None
    detokenizer: Member | None = None
    prefill_tokens: int = 0  # what it adds to its prefill worker's load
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
    def members(self) -> list[Member]:
        return [member for member in (self.decode, self.prefill, self.detokenizer) if member is not None]

    @property
    def length(self) -> int:
        return len(self.request.prompt) + len(self.output)
