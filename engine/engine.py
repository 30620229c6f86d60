"""What a worker's loop drives: requests go in, `step` runs the device once, and events come out.

A request waits until its pages are free. Then either its prompt is computed here in chunks, or a prefill worker's pages
are received. It decodes, with whatever drafts the policy picks, until it ends or an older request needs its pages.
"""

import itertools
import time
from collections.abc import Hashable, KeysView, Sequence
from concurrent.futures import Future

from torch import Tensor

from twostroke.cluster.sampling import SamplingParams
from twostroke.cluster.settings import PAGE_TOKENS
from twostroke.engine import handoff
from twostroke.engine.events import Counters, Event, Failed, Gauges, Output, Preempted, Reserved
from twostroke.engine.grammar import Grammar, GrammarCompiler, GrammarError
from twostroke.engine.launch import Flight, launch
from twostroke.engine.policy import NO_DRAFT, Choice, DraftPolicy
from twostroke.engine.request import Phase, Request
from twostroke.engine.runner import Runner
from twostroke.engine.scheduler import Scheduler
from twostroke.engine.shaping import Shaped, Shaper, needs_shaper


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
        self._requests: dict[Hashable, Request] = {}
        self._compiling: dict[Request, Future[Grammar]] = {}
        self._events: list[Event] = []
        self._flight: Flight | None = None
        self._serial = itertools.count()
        self._stuck = False  # the last step found nothing to run, and nothing has happened since
        self._last_read: float | None = None
        self._draft_length = 0.0
        self._constrained = 0  # requests with a grammar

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
        self._enqueue(request)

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
        self._enqueue(request)

    def payload_bytes(self, page_count: int, last: bool) -> int:
        return handoff.payload_bytes(self.runner, page_count, last)

    def receive(
        self, key: Hashable, first_page: int, page_count: int, payload: Tensor, first_token: int | None = None
    ) -> bool:
        """Take a prefill worker's `Handoff`. False, with nothing written, unless a reservation expects just this."""
        request, runner = self._requests.get(key), self.runner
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
        self._stuck = False
        request.prompt_logprobs = None
        _, finish = request.append([first_token])
        if finish:  # the prefill worker didn't see the end, so its pool is the larger
            self._forget(request)
            self._events.append(Output(key, request.output_length, [], finish))
        elif self._advance_grammar(request, [first_token]):
            self._scheduler.start_decode(request)
            runner.import_hidden(request.slot, payload)
        return True

    def prefill_here(self, key: Hashable) -> None:
        """Compute what a reservation still lacks in this engine's own steps."""
        request = self._requests.get(key)
        if request and request.remote:
            request.remote = self._stuck = False
            if request.phase is Phase.RESERVED:
                self._scheduler.start_prefill(request)

    def cancel(self, key: Hashable) -> None:
        """Forget a request, if it is here. No event of it follows."""
        if request := self._requests.get(key):
            self._forget(request)
        if self._events:
            self._events = [event for event in self._events if event.key != key]

    def keys(self) -> KeysView[Hashable]:
        return self._requests.keys()

    # Steps

    @property
    def idle(self) -> bool:
        """Whether `step` would do nothing."""
        if self._events or self._flight or (self._requests and not self._stuck):
            return False
        return not any(future.done() for future in self._compiling.values())

    @property
    def compiling(self) -> bool:
        """Whether `idle` may turn false with no call from outside."""
        return bool(self._compiling)

    def admit(self) -> list[Event]:
        """The part of `step` that needs no device, so that a `Reserved` need not wait for a whole step."""
        self._admit()
        events, self._events = self._events, []
        return events

    def step(self) -> list[Event]:
        overlap = self.overlap and not self._needs_tokens()
        previous, self._flight = self._flight, None
        if previous and not overlap:
            self._read(previous)
            previous = None
        flight = self._launch()
        self._stuck = flight is None and previous is None
        if previous:
            self._read(previous)
        if overlap:
            self._flight = flight
        elif flight:
            self._read(flight)
        events, self._events = self._events, []
        return events

    def gauges(self) -> Gauges:
        scheduler, pool = self._scheduler, self._scheduler.pool
        running = len(scheduler.running)
        drift = self.policy.drift() if self.policy else (0.0, 0.0, False)
        return Gauges(
            running, len(self._requests) - running, pool.used, pool.cached, pool.total, self._draft_length, *drift
        )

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

    def _enqueue(self, request: Request) -> None:
        self.cancel(request.key)
        params = request.params
        if reason := request.fault(self.runner.model.vocab_size, self.max_length):
            self._events.append(Failed(request.key, reason))
            return
        if finish := request.finished_before():
            self._events.append(Output(request.key, request.output_length, [], finish))
            return
        self._requests[request.key] = request
        self._constrained += params.grammar is not None
        self._stuck = False
        if needs_shaper(params):
            request.shaper = Shaper(params, request.prompt_length, self.device)
        if params.grammar is None:
            self._scheduler.enqueue(request)
        elif self._grammars:
            self._compiling[request] = self._grammars.compile(params.grammar, request.tokens[request.prompt_length :])
        else:
            self._fail(request, "this engine has no tokenizer, which a grammar needs")

    def _collect_grammars(self) -> None:
        for request in [request for request, future in self._compiling.items() if future.done()]:
            assert request.shaper is not None
            try:
                request.shaper.grammar = self._compiling.pop(request).result()
            except GrammarError as error:
                self._fail(request, str(error))
            else:
                self._scheduler.enqueue(request)

    def _needs_tokens(self) -> bool:
        if self.policy and self.policy.needs_tokens:
            return True
        return self._constrained > 0

    def _launch(self) -> Flight | None:
        scheduler, counters = self._scheduler, self.counters
        decoding = scheduler.decoding()
        if scheduler.preempted:
            for request in scheduler.preempted:
                self._forget(request)
                self._events.append(Preempted(request.key))
            counters.preemptions += len(scheduler.preempted)
            scheduler.preempted.clear()
        self._admit()
        return launch(scheduler, self.runner, self.policy, decoding)

    def _admit(self) -> None:
        if self._compiling:
            self._collect_grammars()
        if self._scheduler.waiting:
            for request in self._scheduler.admit():
                self._stuck = False
                self.counters.prefix_cache_queries += len(request.tokens)
                self.counters.prefix_cache_hits += request.held
                if request.remote:
                    self._events.append(Reserved(request.key, request.held))

    def _read(self, flight: Flight) -> None:
        runs = flight.result()
        now, policy, counters = time.perf_counter(), self.policy, self.counters
        if policy and self._last_read is not None and not flight.chunks:
            policy.timed(flight.choices, now - self._last_read)
        counters.steps += 1
        drafted = counters.draft_tokens
        for request, choice, run in zip(flight.decoding, flight.choices, runs, strict=False):
            if request.phase is Phase.GONE:
                continue
            request.planned -= choice.length + 1 - len(run)
            if policy and choice is not NO_DRAFT:
                policy.observe(request, choice, run)
                counters.count_verification(choice.length, len(run) - 1)
            self._emit(request, choice, run, flight.shaped.get(request))
        if flight.decoding:
            self._draft_length += ((counters.draft_tokens - drafted) / len(flight.decoding) - self._draft_length) / 32
        # Only while a request decodes on does the next step follow at once, so that the time between is its cost.
        self._last_read = now if flight.decoding and flight.decoding[0].phase is Phase.DECODE else None
        for (request, rows, end), run in zip(flight.chunks, runs[len(flight.decoding) :], strict=True):
            counters.prompt_tokens_computed += rows
            if request.phase is not Phase.GONE:
                self._read_chunk(request, end, run, flight.shaped.get(request))

    def _read_chunk(self, request: Request, end: int, run: list[int], shaped: Shaped | None) -> None:
        self._scheduler.publish(request, end)
        if shaped and shaped.prompt_scores and request.prompt_logprobs is not None:
            request.prompt_logprobs += shaped.prompt_scores.read()
        if run:
            output = self._emit(request, NO_DRAFT, run, shaped)
            if output is None:
                return
            output.cached_tokens = min(request.held, request.prompt_length)
            output.prompt_logprobs, request.prompt_logprobs = request.prompt_logprobs, None
        if request.next_export is not None and request.phase is not Phase.GONE:
            self._events += handoff.export(self.runner, request, end, run[0] if run else None)
            if run:
                self._forget(request)

    def _emit(self, request: Request, choice: Choice, run: list[int], shaped: Shaped | None) -> Output | None:
        """Report a run of tokens; None if the request failed in its place."""
        request.in_flight -= 1
        position = request.output_length
        tokens, finish = request.append(run)
        output = Output(request.key, position, tokens, finish, choice.length, min(len(run) - 1, len(tokens)))
        if shaped:
            if shaped.error or len(tokens) > shaped.rows:
                self._fail(request, shaped.error or "the grammar is too complex to follow")
                return None
            if not finish and not self._advance_grammar(request, tokens):
                return None
            if shaped.scores:
                output.logprobs = shaped.scores.read()[: len(tokens)]
        self._events.append(output)
        self.counters.generation_tokens += len(tokens)
        self._scheduler.publish(request, len(request.tokens) - 1)
        if finish:
            self._forget(request)
        return output

    def _advance_grammar(self, request: Request, tokens: list[int]) -> bool:
        if request.shaper and request.shaper.grammar:
            try:
                request.shaper.grammar.advance(tokens)
            except GrammarError as error:
                self._fail(request, str(error))
                return False
        return True

    def _fail(self, request: Request, reason: str) -> None:
        self._forget(request)
        self._events.append(Failed(request.key, reason))

    def _forget(self, request: Request) -> None:
        del self._requests[request.key]
        self._constrained -= request.params.grammar is not None
        if future := self._compiling.pop(request, None):
            future.cancel()
        self._scheduler.remove(request)
        self._stuck = False
