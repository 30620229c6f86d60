"""Reads a step's tokens, and turns them into events, counts and cached pages."""

import time

from twostroke.engine import handoff
from twostroke.engine.drafts.policy import NO_DRAFT, DraftChoice, DraftPolicy
from twostroke.engine.events import Counters, Output
from twostroke.engine.launch import Flight
from twostroke.engine.request import Phase, Request
from twostroke.engine.roster import Roster
from twostroke.engine.runner.runner import Runner
from twostroke.engine.sampling.logits_processor import Shaped
from twostroke.engine.scheduler import Scheduler


class Reader:
    def __init__(
        self, runner: Runner, scheduler: Scheduler, roster: Roster, policy: DraftPolicy | None, counters: Counters
    ) -> None:
        self.draft_length = 0.0  # moving average, for each request and step
        self._runner = runner
        self._scheduler = scheduler
        self._roster = roster
        self._policy = policy
        self._counters = counters
        self._last_read: float | None = None

    def read(self, flight: Flight) -> None:
        runs = flight.result()
        now, policy, counters = time.perf_counter(), self._policy, self._counters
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
            self.draft_length += ((counters.draft_tokens - drafted) / len(flight.decoding) - self.draft_length) / 32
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
            self._roster.events += handoff.export(self._runner, request, end, run[0] if run else None)
            if run:
                self._roster.forget(request)

    def _emit(self, request: Request, choice: DraftChoice, run: list[int], shaped: Shaped | None) -> Output | None:
        """Report a run of tokens; None if the request failed in its place."""
        request.in_flight -= 1
        position = request.output_length
        tokens, finish = request.append(run)
        output = Output(request.key, position, tokens, finish, choice.length, min(len(run) - 1, len(tokens)))
        if shaped:
            if shaped.error or len(tokens) > shaped.rows:
                self._roster.fail(request, shaped.error or "the grammar is too complex to follow")
                return None
            if not finish and not self._roster.advance_grammar(request, tokens):
                return None
            if shaped.scores:
                output.logprobs = shaped.scores.read()[: len(tokens)]
        self._roster.events.append(output)
        self._counters.generation_tokens += len(tokens)
        self._scheduler.publish(request, len(request.tokens) - 1)
        if finish:
            self._roster.forget(request)
        return output
