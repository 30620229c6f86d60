"""What an engine reports about itself, for /metrics and /cluster."""

from dataclasses import dataclass, field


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


@dataclass(frozen=True, slots=True)
class Gauges:
    """The present state. Pages are those of the first cache group."""

    running: int  # requests that hold pages, reservations included
    waiting: int
    pages_used: int  # without those that only the prefix cache holds
    pages_cached: int
    pages_total: int
    draft_length: float = 0.0  # moving average of drafts verified per request and step
    live_al: float = 0.0  # the alarm's two figures, at like lengths; 0 while unknown
    golden_al: float = 0.0
    drifting: bool = False
