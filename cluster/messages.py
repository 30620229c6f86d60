"""Everything that the processes say to each other, grouped by receiver.

A request's way: the router sends `Open` to a detokenizer and `Admit` to a decode worker, which answers `Reserved`.
The router then sends `Prefill` to a prefill worker, which announces `KVChunk`s on the KV link until the decode worker
says `Decoding`. Both workers send `Output` to the detokenizer, which adds the text and sends it on to the router.

Any message may be lost, late or repeated. Each names its `(request, attempt)`, and tokens their position, so the
receiver drops what is stale; `Ping` and `Inventory` find what went missing.

With several routers, "the router" is the one that owns the request. Members serve them all.
"""

import math
from dataclasses import dataclass, field
from typing import Literal

from twostroke.cluster.sampling import SamplingParams, TokenLogprobs

PROTOCOL = 4

Role = Literal["prefill", "decode", "detokenizer"]
Finish = Literal["stop", "length"]
FailureCode = Literal["invalid_request", "nan_logits", "unavailable"]
DropReason = Literal["preempted", "link", "router_silent"]
RouterState = Literal["starting", "ready", "leaving"]
Counts = dict[str, float]  # totals of one process, by name
Key = tuple[str, int]  # (request, attempt)
TierName = Literal["pool", "host", "folder", "redis"]
SHARED_TIERS: tuple[TierName, ...] = ("folder", "redis")  # all workers read and write these


@dataclass(frozen=True, slots=True)
class TextOptions:
    """How a request's tokens become text."""

    stop: tuple[str, ...] = ()
    include_stop: bool = False  # keep the stop string in the text
    skip_special_tokens: bool = True
    continues_prompt: bool = True  # a completion goes on from the prompt's text; a chat answer starts afresh


@dataclass(frozen=True, slots=True)
class Job:
    """What a worker needs to run one attempt."""

    request: str
    prompt: list[int]
    params: SamplingParams
    output: list[int] = field(default_factory=list)  # of earlier attempts
    attempt: int = 0
    arrival: float = 0.0  # of the first attempt, as a time of day; it ranks jobs of equal priority
    detokenizer: str = ""  # the address that takes its `Output`
    cache_salt: str = ""  # jobs with different salts share no KV
    parent: str = ""  # the same for all choices of one prompt


# From the router, to any member


@dataclass(frozen=True, slots=True)
class Ping:
    """The receiver is a member. It answers with `Inventory`, once every earlier message has been handled."""

    serial: int
    gone: tuple[str, ...] = ()  # the addresses of members lately lost, so that links to them are given up
    router: str = ""  # the sender's id
    timeout: float = math.inf  # seconds of its silence, after which its requests are to be cancelled


@dataclass(frozen=True, slots=True)
class Routers:
    """The routers that the sender knows. A member joins them all."""

    addresses: dict[str, str]  # by id


@dataclass(frozen=True, slots=True)
class Rejoin:
    """The router doesn't know the sender: it restarted, or took the sender for dead."""


@dataclass(frozen=True, slots=True)
class Refused:
    reason: str


@dataclass(frozen=True, slots=True)
class Dismissed:
    """A leaving member holds nothing any more, and may exit."""


@dataclass(frozen=True, slots=True)
class Cancel:
    request: str
    attempt: int


# To either worker


@dataclass(frozen=True, slots=True)
class ListCache:
    """The router has missed a `CacheReport`, and wants a whole one."""


@dataclass(frozen=True, slots=True)
class ResetCache:
    """Forget all cached pages, and answer with `CacheReset`."""

    serial: int
    tiers: bool = False  # those of the tiers too
    running_requests: bool = False  # those of the other routers are dropped first, as the sender's have been


# To a decode worker


@dataclass(frozen=True, slots=True)
class Admit:
    job: Job
    local: bool = False  # compute the prompt here, rather than reserve pages for a hand-off


@dataclass(frozen=True, slots=True)
class PrefillHere:
    """Compute the rest of a reserved request's prompt here after all."""

    request: str
    attempt: int


# To a prefill worker


@dataclass(frozen=True, slots=True)
class Prefill:
    job: Job
    held_tokens: int  # the prefix that the decode worker has already
    decode: tuple[str, ...]  # that worker's `Join.addresses`, or only that of `Reserved.rank`
    prompt_tokens: int = 0  # that the router expects to be computed


# Between the two ends of a KV link


@dataclass(frozen=True, slots=True)
class Segment:
    """The pages of one cache group for a range of positions."""

    group: int
    start: int
    end: int


@dataclass(frozen=True, slots=True)
class Piece:
    """The bytes of a chunk that go from one rank to one rank. Each end counts the ranks that share the request."""

    sender: int = 0
    senders: int = 1
    receiver: int = 0
    receivers: int = 1


@dataclass(frozen=True, slots=True)
class KVChunk:
    """What a decode worker needs of a range of a prompt's positions. Its payload is the segments' pages, in order."""

    request: str
    attempt: int
    start: int
    end: int
    segments: tuple[Segment, ...]
    first_token: int | None = None  # on the last chunk, whose payload ends with the request's states
    piece: Piece = Piece()


@dataclass(frozen=True, slots=True)
class Announcement:
    """Payload number `sequence` of this link is on its way."""

    link: str  # never used for a second process group
    sender: str  # the address of the prefill worker's end
    sequence: int
    size: int  # bytes
    chunk: KVChunk


@dataclass(frozen=True, slots=True)
class Rendezvous:
    """One entry of the store through which the two ends form their process group."""

    link: str
    key: str
    value: bytes


# To a detokenizer


@dataclass(frozen=True, slots=True)
class Open:
    request: str
    attempt: int
    prompt_tail: list[int]  # context for the first token's spacing
    output: list[int]  # of earlier attempts, to replay
    characters_sent: int
    options: TextOptions
    params: SamplingParams


@dataclass(slots=True)
class Output:
    """One step's tokens of one request, already cut at a stop token (which is included) or at the request's end.

    The engine makes it. The detokenizer cuts it at a stop string, adds the text, and sends it on to the router.
    """

    request: str
    attempt: int
    position: int  # of tokens[0] within the output
    tokens: list[int]
    finish: Finish | None = None
    drafted: int = 0  # drafts verified in this step
    accepted: int = 0  # tokens[:accepted] were drafts
    logprobs: list[TokenLogprobs] | None = None  # one for each token
    prompt_logprobs: bytes | None = None  # with position 0 only, for prompt[1:]; see `pack_logprobs`
    cached_tokens: int = 0  # with position 0: prompt tokens that a prefix cache supplied
    text: str = ""  # the characters that are now safe to send
    stop: str | None = None  # the stop string that ended it


# To the router


@dataclass(frozen=True, slots=True)
class Fingerprint:
    """What members must agree on, as names and values for a person to read. The first two seed the page hashes."""

    required: dict[str, str]  # a difference breaks the hand-off
    advisory: dict[str, str] = field(default_factory=dict)  # a difference only changes the bits
    serving: dict[str, str] = field(default_factory=dict)  # a difference changes no page, but is refused


@dataclass(frozen=True, slots=True)
class Join:
    protocol: int
    role: Role
    name: str  # for people; unlike the member's id, a restart may keep it
    pid: int
    host: str
    fingerprint: Fingerprint
    addresses: tuple[str, ...] = ()  # a detokenizer's inbox, or each rank's end of a worker's KV links
    max_length: int = 0  # the longest prompt and output together that can ever fit
    cache_pages: int = 0  # the most that its prefix cache can hold
    details: dict[str, str] = field(default_factory=dict)  # shown in /cluster
    slots: int = 0  # the most requests that it runs at once
    has_store: bool = False  # it loads what other workers have computed
    sparse_cache: bool = False  # it may hold a page of its first group without all those before it


@dataclass(frozen=True, slots=True)
class Heartbeat:
    """The process runs. A thread sends it, so that a long step is not taken for death."""

    member: str
    busy_seconds: int  # since the main loop last came round


@dataclass(frozen=True, slots=True)
class Held:
    request: str
    attempt: int
    position: int  # output tokens known here
    reserved: bool = False  # it has pages and waits for a prefill


@dataclass(frozen=True, slots=True)
class Inventory:
    serial: int  # of the `Ping`
    held: list[Held]


@dataclass(frozen=True, slots=True)
class Load:
    """What the sender holds for the other routers."""

    requests: int = 0
    prompt_tokens: int = 0  # the sum of their `Prefill.prompt_tokens`


@dataclass(frozen=True, slots=True)
class CacheReport:
    """Changes among the first cache group's pages, in the sender's pool or host tier. Hashes are joined end to end."""

    serial: int  # one more than that of the report before
    stored: bytes = b""
    evicted: bytes = b""
    whole: bool = False  # it holds nothing but `stored`


@dataclass(frozen=True, slots=True)
class CacheReset:
    serial: int  # of the `ResetCache`
    success: bool


@dataclass(slots=True)
class TierStats:
    """One worker's use of a tier. All but the last two are totals since the process started."""

    hit_tokens: int = 0
    read_bytes: int = 0
    written_bytes: int = 0
    evictions: int = 0
    errors: int = 0
    damaged: int = 0
    abandoned: int = 0
    unwritten: int = 0
    pending_pages: int = 0
    held_bytes: int = 0  # of a shared tier: all that it held when this worker last wrote to it


@dataclass(frozen=True, slots=True)
class Stats:
    counters: dict[str, int]  # totals since the process started
    gauges: dict[str, float]
    accepted_per_position: list[int] = field(default_factory=list)
    steps_by_size: list[int] = field(default_factory=list)  # [i]: steps of over 2**(i-1) and up to 2**i tokens
    tiers: dict[TierName, TierStats] = field(default_factory=dict)

    def __post_init__(self) -> None:
        _require_finite(self.gauges)


@dataclass(frozen=True, slots=True)
class Reserved:
    request: str
    attempt: int
    held_tokens: int
    rank: int | None = None  # under data-parallel attention, the one that is to get all its KV


@dataclass(frozen=True, slots=True)
class Started:
    """The sender has pages for this attempt, and computes its prompt."""

    request: str
    attempt: int


@dataclass(frozen=True, slots=True)
class Decoding:
    """The hand-off is complete: the request no longer depends on its prefill worker."""

    request: str
    attempt: int


@dataclass(frozen=True, slots=True)
class Dropped:
    """The sender has forgotten this attempt; another may well succeed."""

    request: str
    attempt: int
    reason: DropReason


@dataclass(frozen=True, slots=True)
class Failed:
    """No attempt at this request can succeed."""

    request: str
    attempt: int
    reason: str
    code: FailureCode = "invalid_request"


@dataclass(frozen=True, slots=True)
class Leaving:
    """The sender got SIGTERM, and waits to be `Dismissed`."""


# Between routers


@dataclass(frozen=True, slots=True)
class RouterInfo:
    id: str
    address: str
    name: str = ""  # for people; unlike the id, a restart may keep it
    pid: int = 0
    host: str = ""
    url: str = ""
    listener: str = ""  # the same for routers that share one listening socket
    protocol: int = 0


@dataclass(frozen=True, slots=True)
class RouterUsage:
    requests: int = 0
    waiting: int = 0
    connections: int = 0  # of HTTP clients


@dataclass(frozen=True, slots=True)
class RouterFigures:
    """One router's part of /metrics."""

    counts: Counts
    created: float  # when the cluster began to count
    tier_bytes: dict[TierName, int] = field(default_factory=dict)  # of the shared tiers
    process: dict[str, float] = field(default_factory=dict)  # by sample's name; only in a survey

    def __post_init__(self) -> None:
        _require_finite(self.counts)


@dataclass(frozen=True, slots=True)
class RouterReport:
    """Sent once a beat, and at once when `state` or `servable` changes. The first one joins."""

    router: RouterInfo
    serial: int
    fingerprint: Fingerprint  # with those of its members
    state: RouterState
    servable: bool  # it has the members that a request needs
    usage: RouterUsage
    members: dict[str, int]  # by id, how many of its requests each has
    routers: dict[str, str]  # as in `Routers`
    figures: RouterFigures
    survey: int = 0  # when this grows, the sender wants a report at once
    answers: dict[str, int] = field(default_factory=dict)  # by router, the latest `survey` that the sender has seen


@dataclass(frozen=True, slots=True)
class Connections:
    """A newer `RouterUsage.connections`, for routers on the same port."""

    router: str
    count: int


@dataclass(frozen=True, slots=True)
class Folded:
    """The sum of the counts of processes that ended long ago."""

    generation: int = 0
    counts: Counts = field(default_factory=dict)
    sources: list[str] = field(default_factory=list)  # that this generation added

    def __post_init__(self) -> None:
        _require_finite(self.counts)


@dataclass(frozen=True, slots=True)
class History:
    """Counts that the receiver may have missed."""

    generation: int  # of the sender's `Folded`
    records: dict[str, Counts]  # by process
    folded: Folded | None = None

    def __post_init__(self) -> None:
        for counts in self.records.values():
            _require_finite(counts)


def _require_finite(figures: dict[str, float]) -> None:
    if not all(map(math.isfinite, figures.values())):
        raise ValueError("a figure is not finite")  # JSON couldn't show it


ToMember = Ping | Routers | Rejoin | Refused | Dismissed | Cancel
ToWorker = ListCache | ResetCache
FromCache = CacheReport | CacheReset
ToDecode = Admit | PrefillHere
OnLink = Announcement | Rendezvous
ToDetokenizer = Open | Output
ToRouter = Join | Heartbeat | Inventory | Load | Stats | Reserved | Started | Decoding | Dropped | Failed | Leaving
BetweenRouters = RouterReport | Connections | History
Message = ToMember | ToWorker | ToDecode | Prefill | OnLink | ToDetokenizer | ToRouter | FromCache | BetweenRouters
