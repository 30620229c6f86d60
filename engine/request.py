"""A request as the scheduler and the draft policy see it."""

import sys
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from twostroke.cluster.messages import Finish, Job, Key
from twostroke.cluster.sampling import SamplingParams
from twostroke.engine.drafts.lookup import Lookup
from twostroke.engine.kv_cache.manager import RequestKV
from twostroke.engine.kv_cache.tiers.visit import Visit
from twostroke.engine.sampling.logits_processor import LogitsProcessor


class Phase(Enum):
    WAITING = auto()
    LOADING = auto()  # it has pages, some of which a tier fills
    RESERVED = auto()  # it has pages, which a prefill worker fills
    PREFILL = auto()
    PREFILLED = auto()  # its last chunk was launched, and it keeps its pages until they have been packed
    PACKED = auto()  # it has no pages, and its KV is on the way
    DECODE = auto()
    GONE = auto()


@dataclass(slots=True, eq=False)
class Request:
    job: Job
    tokens: list[int]  # the prompt, then the output that the host has read
    prompt_length: int
    params: SamplingParams
    end: int  # the most tokens it may come to, by `max_tokens` or the context
    rank: tuple[int, float, int]  # priority, arrival, serial: the lowest is served first
    remote: bool = False  # a prefill worker computes its prompt
    prefill_only: bool = False  # a decode worker goes on with it
    kv: RequestKV = field(default_factory=RequestKV)
    visit: Visit | None = None  # to the tiers, if there are any

    phase: Phase = Phase.WAITING
    awaits: "Request | None" = None  # while it waits: a request that computes pages which it can share
    slot: int = -1
    cached_tokens: int | None = None  # that the prefix cache supplied, once it is admitted
    planned: int = 0  # the slot's length once the steps in flight end, if all their drafts are accepted
    in_flight: int = 0  # steps not read yet that emit at least a token
    room: int = 0  # the most drafts that this step can verify for it
    row_limit: int = sys.maxsize  # for which its grammar has masks in time; 0 while it waits for the first

    logits_processor: LogitsProcessor | None = None
    prompt_logprobs: bytearray | None = None  # packed, while its prompt is scored
    scored_nan: bool = False
    lookup: Lookup | None = None
    acceptance: Any = None  # the draft policy's own

    @property
    def key(self) -> Key:
        return self.job.request, self.job.attempt

    @property
    def output_length(self) -> int:
        return len(self.tokens) - self.prompt_length

    def fault(self, vocab_size: int, max_length: int) -> str | None:
        """Why it can't be served. The router checks all this too, but a bad id here would end the whole worker."""
        if not self.prompt_length:
            return "the prompt is empty"
        if self.prompt_length >= max_length:
            return f"the prompt has {self.prompt_length} tokens, and this worker holds {max_length} with the answer"
        ids = [*self.tokens, *self.params.stop_token_ids, *(token for token, _ in self.params.logit_bias)]
        if min(ids) < 0 or max(ids) >= vocab_size:
            return f"a token id is outside the model's vocabulary of {vocab_size}"
        if min(self.params.logprobs or 0, self.params.prompt_logprobs or 0) < 0:
            return "the number of logprobs is negative"
        return None

    def finished_before(self) -> Finish | None:
        """How the output of an earlier attempt ended, if it did."""
        if self.output_length and self.tokens[-1] in self.params.stop_token_ids:
            return "stop"
        if self.output_length and len(self.tokens) >= self.end:  # with `max_tokens` 0, the prompt is still computed
            return "length"
        return None

    def append(self, run: list[int]) -> tuple[list[int], Finish | None]:
        """Take a step's tokens up to a stop token or the end, whichever comes first. Gives those taken."""
        finish: Finish | None = None
        left = self.end - len(self.tokens)
        if len(run) >= left:
            run, finish = run[:left], "length"
        stops = self.params.stop_token_ids
        for index, token in enumerate(run):
            if token in stops:
                run, finish = run[: index + 1], "stop"
                break
        self.tokens += run
        return run, finish
