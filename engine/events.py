"""What `Engine.step` reports. `key` is whatever the caller named the request by."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from twostroke.cluster.sampling import TokenLogprobs

if TYPE_CHECKING:
    from torch import Tensor

Finish = Literal["stop", "length"]


@dataclass(slots=True)
class Output:
    """New tokens, already cut at a stop token (which is included), at `max_tokens` or at the context's end.

    With `finish` set, the engine has forgotten the request.
    """

    key: Hashable
    position: int  # of tokens[0] within the output, from 0; a replay goes on after its earlier output
    tokens: list[int]
    finish: Finish | None = None
    drafted: int = 0  # drafts verified in this step
    accepted: int = 0  # tokens[:accepted] were drafts
    logprobs: list[TokenLogprobs] | None = None  # one for each token
    prompt_logprobs: list[TokenLogprobs] | None = None  # with position 0 only, for prompt[1:]
    cached_tokens: int = 0  # on the token that follows a prefill: prompt tokens that the prefix cache supplied


@dataclass(slots=True)
class Reserved:
    """A request given to `reserve` now has its pages."""

    key: Hashable
    held_tokens: int  # a whole number of pages that need not be sent


@dataclass(slots=True)
class Handoff:
    """A copy of newly computed pages, for the decode worker's `receive`. It may hold no page at all if it is the last.

    The last one has `first_token`, its payload ends with the hidden state, and the request is forgotten. There is none
    if the first token already finished the request.
    """

    key: Hashable
    first_page: int  # index within the request
    page_count: int
    payload: "Tensor"  # flat uint8 on the engine's device: `Engine.payload_bytes(page_count, last)` long
    first_token: int | None = None


@dataclass(slots=True)
class Preempted:
    """The request lost its pages to an older one and is forgotten. All its `Output`s came before this."""

    key: Hashable


@dataclass(slots=True)
class Failed:
    """The request can never be served (it is too long, or its grammar is bad) and is forgotten."""

    key: Hashable
    reason: str


Event = Output | Reserved | Handoff | Preempted | Failed


@dataclass(slots=True)
class Counters:
    """Totals since the start."""

    steps: int = 0
    prompt_tokens_computed: int = 0
    generation_tokens: int = 0
    prefix_cache_queries: int = 0  # in tokens
    prefix_cache_hits: int = 0
    preemptions: int = 0
    drafts: int = 0  # verifications of at least one draft token, one for each request in a step
    draft_tokens: int = 0
    accepted_tokens: int = 0  # without the target's own token
    accepted_per_position: list[int] = field(default_factory=list)

    def count_verification(self, drafted: int, accepted: int) -> None:
        """Before any cut at a stop token or `max_tokens`, as vLLM counts, so that short answers don't lower the AL."""
        if drafted:
            self.drafts += 1
            self.draft_tokens += drafted
            self.accepted_tokens += accepted
            for position in range(accepted):
                self.accepted_per_position[position] += 1


@dataclass(frozen=True, slots=True)
class Gauges:
    """The present state."""

    running: int  # requests that hold pages, reservations included
    waiting: int
    pages_used: int  # without those that only the prefix cache holds
    pages_cached: int
    pages_total: int
    draft_length: float = 0.0  # moving average of drafts verified per request and step
    live_al: float = 0.0  # the alarm's two figures, at like lengths; 0 while unknown
    golden_al: float = 0.0
    drifting: bool = False
