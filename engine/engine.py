"""What a worker's loop drives: jobs go in, `step` schedules, runs and updates once, and events come out.

A request waits until its pages are free. Then either its prompt is computed here in chunks, or a prefill worker's KV is
received. It decodes, with whatever drafts the policy picks, until it ends or another request needs its pages.
"""

import itertools
import time
from dataclasses import dataclass, field, replace

from twostroke.cluster.messages import Dropped, Failed, FailureCode, Finish, Job, Output, Reserved, Started
from twostroke.cluster.sampling import pack_logprobs
from twostroke.engine.data_parallel_scheduler import DataParallelScheduler
from twostroke.engine.draft_policy import NO_DRAFT, DraftChoice, DraftPolicy
from twostroke.engine.kv_cache.manager import KVCacheManager
from twostroke.engine.request import Phase, Request
from twostroke.engine.runner.plan import Executor, Logits, PendingStep, Plan
from twostroke.engine.sampling.grammar import Grammar, GrammarPool
from twostroke.engine.sampling.logits_processor import LogitsProcessor, needs_processor
from twostroke.engine.sampling.masks import apply_masks
from twostroke.engine.sampling.sampler import Sampled, add_sampling_hooks, has_nan
from twostroke.engine.scheduler import ScheduledBatch, Scheduler
from twostroke.engine.stats import Counters, Gauges
from twostroke.kernels.interface import NO_TOKEN

DRAFT_LENGTH_STEPS = 32
NAN_LOGITS = "the model's logits are NaN or infinite: its weights are damaged, or overflow this precision"

# After an `Output` with `finish`, a `Dropped` or a `Failed`, the engine has forgotten the request.
Event = Output | Reserved | Started | Dropped | Failed


@dataclass(slots=True)
class InFlightBatch:
    batch: ScheduledBatch
    sampled: dict[int, Sampled]  # by slot
    result: PendingStep
    restarted: set[Request] = field(default_factory=set)  # since it was launched, so that their rows mean nothing

    def is_void(self, request: Request) -> bool:
        return request.phase is Phase.GONE or request in self.restarted


class Engine:
    """Call it from one thread. With `overlap`, `step` launches the next step and reports the one before."""

    def __init__(
        self,
        executor: Executor,
        policy: DraftPolicy | None = None,
        *,
        overlap: bool = False,
        cache_pages: int | None = None,
        hash_seed: bytes = b"",
        grammars: GrammarPool | None = None,
    ) -> None:
        self.executor, self.policy, self.overlap = executor, policy, overlap
        self.cache = KVCacheManager(executor.layout, cache_pages, hash_seed)
        self.requests: dict[str, Request] = {}  # at most one attempt of each
        self.counters = Counters(accepted_per_position=[0] * (policy.longest if policy else 0))
        self._has_replicas = executor.layout.replicas > 1
        self.scheduler = (DataParallelScheduler if self._has_replicas else Scheduler)(executor, self.cache, policy)
        self.max_length, self.slots = self.scheduler.max_length, self.scheduler.slots
        self._grammars = grammars
        self._constrained: dict[Request, Grammar] = {}
        self._compiling: set[Request] = set()  # these join the scheduler's queue once they have a mask
        self._events: list[tuple[Job, Event]] = []
        self._in_flight: InFlightBatch | None = None
        self._stuck = False  # the last step found nothing to run, and nothing has happened since
        self._serial = itertools.count()
        self._draft_length, self._averaged_steps = 0.0, 0  # a moving average, for each request and step
        self._updated_at: float | None = None

    def add(self, job: Job, *, remote: bool = False, prefill_only: bool = False) -> Request | None:
        """Queue a job in place of any earlier attempt. None if it is late, repeated, bad or complete.

        A `remote` one is `Reserved`, and waits for its KV. A `prefill_only` one keeps its pages after its first token.
        """
        if (known := self.requests.get(job.request)) and known.job.attempt >= job.attempt:
            return None
        self.cancel(job.request)
        params, tokens = job.params, [*job.prompt, *job.output]
        end = min(len(job.prompt) + params.max_tokens, self.max_length)
        rank = (params.priority, job.arrival, next(self._serial))
        kv = self.cache.new_request(job.cache_salt, job.parent or job.request)
        request = Request(job, tokens, len(job.prompt), params, end, rank, remote, prefill_only, kv)
        if params.prompt_logprobs is not None and not job.output:
            request.prompt_logprobs = bytearray()
        self.requests[job.request] = request
        self._stuck = False
        if reason := request.fault(self.executor.vocab_size, self.max_length):
            self._fail(request, reason)
        elif finish := request.finished_before():
            self._finish_empty(request, finish)
        else:
            self._prepare(request)
        return self.requests.get(job.request)

    def cancel(self, request_id: str) -> None:
        """Forget a request, if it is here. No event of it follows."""
        if request := self.requests.get(request_id):
            self._forget(request)
        if self._events:
            self._events = [(job, event) for job, event in self._events if job.request != request_id]

    def step(self) -> list[tuple[Job, Event]]:
        # A lookup draft needs the last step's tokens on the host before the next can be planned.
        overlap = self.overlap and not (self.policy and self.policy.needs_tokens)
        previous, self._in_flight = self._in_flight, None
        if previous and not overlap:
            self._update(previous)
            previous = None
        if self._constrained:
            self._collect_masks()
        batch = self.scheduler.schedule()
        self._report_scheduling()
        self._stuck = batch is None and previous is None and not self.scheduler.more_to_admit
        launched = self._run(batch, previous) if batch else None
        if overlap:
            self._in_flight, launched = launched, previous
        if launched:
            self._update(launched)
        return self.take_events()

    def admit(self) -> list[tuple[Job, Event]]:
        """The part of `step` that needs no device, so that a `Reserved` or `Started` need not wait for a whole step."""
        self.scheduler.admit()
        self._report_scheduling()
        return self.take_events()

    def take_events(self) -> list[tuple[Job, Event]]:
        events, self._events = self._events, []
        return events

    def start_decode(self, request: Request, first_token: int) -> None:
        """A reservation has all its KV."""
        self._stuck = False
        request.prompt_logprobs = None
        _, finish = request.append([first_token])
        if finish:  # the prefill worker didn't see the end, so its pool is the larger
            self._finish_empty(request, finish)
        else:
            self._advance_grammar(request)
            self.scheduler.start_decode(request)

    def prefill_here(self, request: Request) -> None:
        """Compute what a reservation still lacks in this engine's own steps, which takes other pages of a window."""
        self.scheduler.remove(request)
        request.remote = self._stuck = False
        self.scheduler.enqueue(request)

    def release(self, request: Request) -> None:
        """All its KV is packed, so others can have its slot and pages, however long the link takes."""
        self.scheduler.remove(request)
        request.phase, self._stuck = Phase.PACKED, False

    def wake(self) -> None:
        """A tier has answered, so a request may be able to go on."""
        self._stuck = False

    @property
    def idle(self) -> bool:
        """Whether `step` would do nothing. While it `awaits_masks`, that may change with no call."""
        if self._events or self._in_flight or (self.requests and not self._stuck):
            return False
        if self._grammars and self._constrained:
            self._grammars.poll()
        awaited = (grammar for request, grammar in self._constrained.items() if not request.row_limit)
        return not any(grammar.settled for grammar in awaited)

    @property
    def awaits_masks(self) -> bool:
        return any(not request.row_limit for request in self._constrained)

    def gauges(self) -> Gauges:
        pool, running = self.cache.pools[0], len(self.scheduler.running)
        drift = self.policy.drift() if self.policy else (0.0, 0.0, False)
        waiting = len(self.scheduler.waiting) + len(self._compiling)
        return Gauges(running, waiting, pool.used, pool.cached, pool.total, self._draft_length, *drift)

    def close(self) -> None:
        if self._grammars:
            self._grammars.close()

    # Schedule

    def _prepare(self, request: Request) -> None:
        params = request.params
        if needs_processor(params):
            own = params if params.grammar is None else replace(params, min_tokens=0)  # a grammar's masks see to that
            request.logits_processor = LogitsProcessor(own, request.prompt_length, self.executor.kernels.device)
        if params.grammar is None:
            self.scheduler.enqueue(request)
        elif self._grammars:
            self._constrained[request] = self._grammars.open(params, request.job.output)
            self._compiling.add(request)
            request.row_limit = 0
        else:
            self._fail(request, "this engine has no tokenizer, which a grammar needs")

    def _collect_masks(self) -> None:
        assert self._grammars is not None
        self._grammars.begin_step()
        for request, grammar in list(self._constrained.items()):
            request.row_limit = grammar.prompt_rows if request.in_flight else grammar.row_limit
            if grammar.error:
                self._fail(request, grammar.error, grammar.error_code)
            elif request.row_limit and request in self._compiling:
                self._compiling.remove(request)
                self.scheduler.enqueue(request)

    def _report_scheduling(self) -> None:
        scheduler, counters = self.scheduler, self.counters
        for request in scheduler.preempted:
            counters.preemptions += 1
            self._forget(request)
            self._events.append((request.job, Dropped(*request.key, "preempted")))
        for request in scheduler.admitted:
            counters.prefix_cache_queries += len(request.tokens)
            counters.prefix_cache_hits += request.kv.computed
            rank = request.kv.replica if self._has_replicas else None
            event = Reserved(*request.key, request.kv.computed, rank) if request.remote else Started(*request.key)
            self._events.append((request.job, event))
        scheduler.preempted.clear()
        scheduler.admitted.clear()

    # Run

    def _run(self, batch: ScheduledBatch, previous: InFlightBatch | None) -> InFlightBatch:
        for entry, choice in zip(batch.plan.entries, batch.choices, strict=False):
            if choice.share >= 0:
                entry.most, entry.drafts = choice.length, choice.share
        requests = _requests(batch)
        processors = {each.slot: (each.logits_processor, each.planned) for each in requests if each.logits_processor}
        sampled = add_sampling_hooks(batch.plan, processors, self.executor.kernels) if processors else {}
        parts = {each: sampled[each.slot] for each in self._constrained if each.slot in sampled}
        if parts := {request: part for request, part in parts.items() if part.entry.sample}:
            self._add_masks(batch.plan, parts, previous)
        return InFlightBatch(batch, sampled, self.executor.step(batch.plan))

    def _add_masks(self, plan: Plan, parts: dict[Request, Sampled], previous: InFlightBatch | None) -> None:
        """Grammars hear of the step before only once this one's forward pass is queued, so the device never idles."""
        process = plan.before_sampling

        def process_and_mask(logits: Logits) -> None:
            assert process and self._grammars
            process(logits)
            for request in self._read_ahead(previous) if previous else ():
                if part := parts.pop(request, None):
                    part.rows = 0
            masked = [(self._constrained[request], part) for request, part in parts.items()]
            apply_masks(self.executor.kernels, self._grammars, plan, masked, logits)

        plan.before_sampling = process_and_mask
        plan.reads_rows = any(part.entry.drafts for part in parts.values())

    def _read_ahead(self, in_flight: InFlightBatch) -> list[Request]:
        """Give grammars a step's tokens before `_update` does. Returns the requests that won't go on from them."""
        ending = []
        for request, run in zip(_requests(in_flight.batch), in_flight.result(), strict=True):
            if run and request in self._constrained and not in_flight.is_void(request):
                unmasked = len(run) > in_flight.sampled[request.slot].rows
                if unmasked or not {NO_TOKEN, *request.params.stop_token_ids}.isdisjoint(run):
                    ending.append(request)
                else:
                    self._constrained[request].advance(run)
        return ending

    # Update

    def _update(self, in_flight: InFlightBatch) -> None:
        """Wait for a step, and turn its tokens into events, counts and cached pages."""
        batch, runs = in_flight.batch, in_flight.result()
        now, policy, counters = time.perf_counter(), self.policy, self.counters
        counters.steps += 1
        drafted = counters.draft_tokens
        for request, choice, entry, run in zip(batch.decoding, batch.choices, batch.plan.entries, runs, strict=False):
            rejected = choice.length + 1 - len(run)
            if choice.share >= 0:
                choice.length, choice.confidences = entry.drafts, entry.confidences
            if in_flight.is_void(request):
                continue
            request.planned -= rejected
            if policy and choice is not NO_DRAFT:
                policy.observe(request, choice, run)
                self._count_verification(choice.length, len(run) - 1)
            self._emit(request, choice, run, in_flight.sampled.get(request.slot))
        if policy and self._updated_at is not None and not batch.chunks:
            policy.timed(batch.choices, now - self._updated_at)
        if batch.decoding:
            self._averaged_steps = min(self._averaged_steps + 1, DRAFT_LENGTH_STEPS)
            mean = (counters.draft_tokens - drafted) / len(batch.decoding)
            self._draft_length += (mean - self._draft_length) / self._averaged_steps
        # Only while a request decodes on does the next step follow at once, so that the time between is its cost.
        self._updated_at = now if batch.decoding and batch.decoding[0].phase is Phase.DECODE else None
        for (request, rows, end), run in zip(batch.chunks, runs[len(batch.decoding) :], strict=True):
            counters.prompt_tokens_computed += rows
            if request.phase is not Phase.GONE:
                self._update_chunk(request, end, run, in_flight.sampled.get(request.slot))

    def _update_chunk(self, request: Request, end: int, run: list[int], sampled: Sampled | None) -> None:
        self.cache.publish(request.kv, request.tokens, end)
        if sampled and sampled.prompt_logprobs and request.prompt_logprobs is not None:
            scores = sampled.prompt_logprobs.read()
            request.prompt_logprobs += pack_logprobs(scores)
            request.scored_nan |= has_nan(scores)
        if run and (output := self._emit(request, NO_DRAFT, run, sampled)):
            output.cached_tokens = min(request.cached_tokens or 0, request.prompt_length)
            if request.prompt_logprobs is not None:
                output.prompt_logprobs, request.prompt_logprobs = bytes(request.prompt_logprobs), None

    def _emit(self, request: Request, choice: DraftChoice, run: list[int], sampled: Sampled | None) -> Output | None:
        """Report a run of tokens; None if the request failed in its place, or has none."""
        request.in_flight -= 1
        unmasked = sampled is not None and len(run) > sampled.rows  # their masks came too late
        if sampled and not (run := run[: sampled.rows]):
            self._restart(request)
            return None
        job, position = request.job, request.output_length
        tokens, finish = request.append(run)
        accepted = min(len(run) - 1, len(tokens))
        output = Output(job.request, job.attempt, position, tokens, finish, choice.length, accepted)
        if sampled and sampled.logprobs:
            output.logprobs = sampled.logprobs.read()[: len(tokens)]
        if NO_TOKEN in tokens or request.scored_nan or (sampled and has_nan(output.logprobs)):
            self._fail(request, NAN_LOGITS, "nan_logits")
            return None
        self._events.append((job, output))
        self.counters.generation_tokens += len(tokens)
        self.cache.publish(request.kv, request.tokens, len(request.tokens) - 1)
        if finish:
            self._forget(request)
        elif not request.prefill_only:
            self._advance_grammar(request)
            if unmasked:
                self._restart(request)
        return output

    def _restart(self, request: Request) -> None:
        """The device has gone on from an unmasked token, so the request starts again from its cached pages."""
        self.scheduler.remove(request)
        request.phase, request.remote, request.in_flight, request.row_limit = Phase.WAITING, False, 0, 0
        self._compiling.add(request)
        if self._in_flight:
            self._in_flight.restarted.add(request)

    def _count_verification(self, drafted: int, accepted: int) -> None:
        """Before any cut at a stop token or `max_tokens`, as vLLM counts, so that short answers don't lower the AL."""
        counters = self.counters
        counters.drafts += drafted > 0
        counters.draft_tokens += drafted
        counters.accepted_tokens += accepted
        for position in range(accepted):
            counters.accepted_per_position[position] += 1

    def _advance_grammar(self, request: Request) -> None:
        if grammar := self._constrained.get(request):
            if unheard := request.tokens[request.prompt_length + len(grammar.output) :]:
                grammar.advance(unheard)
            request.row_limit = 0

    def _finish_empty(self, request: Request, finish: Finish) -> None:
        self._forget(request)
        self._events.append((request.job, Output(*request.key, request.output_length, [], finish)))

    def _fail(self, request: Request, reason: str, code: FailureCode = "invalid_request") -> None:
        self._forget(request)
        self._events.append((request.job, Failed(*request.key, reason, code)))

    def _forget(self, request: Request) -> None:
        del self.requests[request.job.request]
        if grammar := self._constrained.pop(request, None):
            self._compiling.discard(request)
            grammar.close()
        self.scheduler.remove(request)
        self._stuck = False


def _requests(batch: ScheduledBatch) -> list[Request]:
    """In the order of the plan's entries."""
    return batch.decoding + [request for request, _, _ in batch.chunks]
