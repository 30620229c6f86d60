"""What a worker's loop drives: requests go in, `step` runs the device once, and events come out.

A request waits until its pages are free. Then either its prompt is computed here in chunks, or a prefill worker's pages
are received. It decodes, with whatever drafts the policy picks, until it ends or an older request needs its pages.
"""

import itertools
import time
from collections.abc import Hashable, KeysView, Sequence

from torch import Tensor

from twostroke.cluster.pages import PAGE_TOKENS
from twostroke.cluster.sampling import SamplingParams
from twostroke.engine import handoff
from twostroke.engine.drafts.policy import DraftPolicy
from twostroke.engine.events import Counters, Event, Gauges, Output, Preempted, Reserved
from twostroke.engine.launch import Flight, launch
from twostroke.engine.reading import Reader
from twostroke.engine.request import Phase, Request
from twostroke.engine.roster import Roster
from twostroke.engine.runner.runner import Runner
from twostroke.engine.sampling.grammar import GrammarCompiler
from twostroke.engine.scheduler import Scheduler


class Engine:
    """Call it from one thread. With `overlap`, `step` launches the next step and reports the one before."""

    def __init__(
        self,
        runner: Runner,
        policy: DraftPolicy | None = None,
        *,
        overlap: bool = False,
        cache_pages: int | None = None,
        grammars: GrammarCompiler | None = None,
    ) -> None:
        self.runner = runner
        self.device = runner.kernels.device
        self.policy = policy
        self.overlap = overlap
        longest = policy.longest if policy else 0
        self.counters = Counters(accepted_per_position=[0] * longest)
        block = runner.draft.block if runner.draft and policy else 1
        self._scheduler = Scheduler(runner.limits, runner, longest, cache_pages, block)
        self.max_length = self._scheduler.max_length
        self._grammars = grammars
        self._roster = Roster(runner, self._scheduler, grammars)
        self._reader = Reader(runner, self._scheduler, self._roster, policy, self.counters)
        self._flight: Flight | None = None
        self._serial = itertools.count()

    # Requests

    def add(
        self,
        key: Hashable,
        prompt: Sequence[int],
        params: SamplingParams,
        output: Sequence[int] = (),
        *,
        arrival: float | None = None,
        handoff_from: int | None = None,
    ) -> None:
        """Queue a prompt, with the `output` of earlier attempts. A request keeps its first `arrival` over attempts.

        With `handoff_from`, its pages from that token on leave in `Handoff` events, and it is not decoded here.
        """
        request = self._request(key, prompt, params, output, arrival)
        if handoff_from is not None:
            request.next_export = min(handoff_from, len(request.tokens)) // PAGE_TOKENS
        self._roster.enter(request)

    def reserve(
        self,
        key: Hashable,
        prompt: Sequence[int],
        params: SamplingParams,
        output: Sequence[int] = (),
        *,
        arrival: float | None = None,
    ) -> None:
        """Queue a request whose prompt a prefill worker computes. `Reserved` follows when it has its pages."""
        request = self._request(key, prompt, params, output, arrival)
        request.remote = True
        self._roster.enter(request)

    def payload_bytes(self, page_count: int, last: bool) -> int:
        return handoff.payload_bytes(self.runner, page_count, last)

    def receive(
        self, key: Hashable, first_page: int, page_count: int, payload: Tensor, first_token: int | None = None
    ) -> bool:
        """Take a prefill worker's `Handoff`. False, with nothing written, unless a reservation expects just this."""
        request, runner = self._roster.requests.get(key), self.runner
        if request is None or request.phase is not Phase.RESERVED:
            return False
        if not handoff.fits(runner, request, first_page, page_count, payload, first_token is not None):
            return False
        if first_token is not None and not 0 <= first_token < runner.model.vocab_size:
            return False
        if page_count:
            runner.import_pages(request.pages[first_page : first_page + page_count], payload)
        self._scheduler.publish(request, min((first_page + page_count) * PAGE_TOKENS, len(request.tokens)))
        if first_token is None:
            return True
        self._roster.stuck = False
        request.prompt_logprobs = None
        _, finish = request.append([first_token])
        if finish:  # the prefill worker didn't see the end, so its pool is the larger
            self._roster.forget(request)
            self._roster.events.append(Output(key, request.output_length, [], finish))
        elif self._roster.advance_grammar(request, [first_token]):
            self._scheduler.start_decode(request)
            runner.import_hidden(request.slot, payload)
        return True

    def prefill_here(self, key: Hashable) -> None:
        """Compute what a reservation still lacks in this engine's own steps."""
        request = self._roster.requests.get(key)
        if request and request.remote:
            request.remote = self._roster.stuck = False
            if request.phase is Phase.RESERVED:
                self._scheduler.start_prefill(request)

    def cancel(self, key: Hashable) -> None:
        """Forget a request, if it is here. No event of it follows."""
        self._roster.cancel(key)

    def keys(self) -> KeysView[Hashable]:
        return self._roster.requests.keys()

    # Steps

    @property
    def idle(self) -> bool:
        """Whether `step` would do nothing."""
        if self._roster.events or self._flight or (self._roster.requests and not self._roster.stuck):
            return False
        return not any(future.done() for future in self._roster.compiling.values())

    @property
    def compiling(self) -> bool:
        """Whether `idle` may turn false with no call from outside."""
        return bool(self._roster.compiling)

    def admit(self) -> list[Event]:
        """The part of `step` that needs no device, so that a `Reserved` need not wait for a whole step."""
        self._admit()
        return self._roster.take_events()

    def step(self) -> list[Event]:
        # A grammar or a lookup draft needs the last step's tokens on the host before the next can be planned.
        overlap = self.overlap and not self._roster.constrained and not (self.policy and self.policy.needs_tokens)
        previous, self._flight = self._flight, None
        if previous and not overlap:
            self._reader.read(previous)
            previous = None
        flight = self._launch()
        self._roster.stuck = flight is None and previous is None
        if previous:
            self._reader.read(previous)
        if overlap:
            self._flight = flight
        elif flight:
            self._reader.read(flight)
        return self._roster.take_events()

    def gauges(self) -> Gauges:
        scheduler, pool = self._scheduler, self._scheduler.pool
        running = len(scheduler.running)
        drift = self.policy.drift() if self.policy else (0.0, 0.0, False)
        waiting = len(self._roster.requests) - running
        return Gauges(running, waiting, pool.used, pool.cached, pool.total, self._reader.draft_length, *drift)

    def close(self) -> None:
        if self._grammars:
            self._grammars.close()

    def _request(
        self, key: Hashable, prompt: Sequence[int], params: SamplingParams, output: Sequence[int], arrival: float | None
    ) -> Request:
        end = min(len(prompt) + params.max_tokens, self.max_length)
        rank = (time.time() if arrival is None else arrival, next(self._serial))
        request = Request(key, [*prompt, *output], len(prompt), params, end, rank)
        if params.prompt_logprobs is not None and not output:
            request.prompt_logprobs = []
        return request

    def _launch(self) -> Flight | None:
        scheduler, counters = self._scheduler, self.counters
        decoding = scheduler.decoding()
        if scheduler.preempted:
            for request in scheduler.preempted:
                self._roster.forget(request)
                self._roster.events.append(Preempted(request.key))
            counters.preemptions += len(scheduler.preempted)
            scheduler.preempted.clear()
        self._admit()
        return launch(scheduler, self.runner, self.policy, decoding)

    def _admit(self) -> None:
        if self._roster.compiling:
            self._roster.collect_grammars()
        if self._scheduler.waiting:
            for request in self._scheduler.admit():
                self._roster.stuck = False
                self.counters.prefix_cache_queries += len(request.tokens)
                self.counters.prefix_cache_hits += request.held
                if request.remote:
                    self._roster.events.append(Reserved(request.key, request.held))
