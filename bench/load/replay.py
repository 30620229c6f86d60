"""Replays a trace: prompts that share what its blocks share, sent with its pauses and its subagents."""

import asyncio
import dataclasses
import functools
import hashlib
import math
import statistics
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from twostroke.bench.load import traces, workloads
from twostroke.bench.load.client import Client
from twostroke.bench.load.options import BenchOptions
from twostroke.bench.load.stream import Outcome, Progress
from twostroke.bench.load.traces import Agent, Request, Trace
from twostroke.cluster.errors import UserError

LONGEST_PAUSE, LONGEST_IDLE = 300.0, 10.0  # seconds, as in AgentX: of one agent, and of all at once
ROUNDING = 1.0  # seconds; AgentX's starts are whole seconds, so a request may seem to begin before the last has ended
WARM_UP_TOKENS = 1000
FILLED_CONTEXT = 0.9  # by the scale that is advised, which leaves the rest for a chat template

Piece = tuple[str, int]  # of a prompt: the name of its content, and its tokens


@dataclass(frozen=True)
class Session:
    """One run of one trace. A trace that has run out starts again with other words."""

    trace: Trace
    arrival: float
    name: str
    scope: str  # of its block ids
    seed: int

    def pieces(self, request: Request, scale: float) -> Iterator[Piece]:
        """A block's place decides its scaled length, so prompts with equal blocks are equal that far."""
        length, size = scaled(request.input_len, scale), self.trace.block_size * scale
        done = 0
        for number, block in enumerate(request.blocks, start=1):
            end = min(round(number * size), length)
            yield f"{self.scope} {block}", end - done
            done = end
        yield f"{self.name} {request.start} {request.input_len} rest", length - done


class Replay:
    def __init__(self, options: BenchOptions, whole: bool = False) -> None:
        if options.request_rate:
            raise UserError("a trace has its own timing, so it takes no --request-rate; see --time-scale")
        recorded = traces.read_traces(Path(options.workload).expanduser())
        count = len(recorded) if whole else options.num_prompts
        self.options = dataclasses.replace(options, num_prompts=count, ignore_eos=options.ignore_eos is not False)
        self.sessions = [self._session(recorded, number) for number in range(count)]
        self._lengths = [scaled(request.input_len, options.scale) for _, request in self._requests()]

    @property
    def requests(self) -> int:
        return len(self._lengths)

    @property
    def longest_prompt(self) -> int:
        return max(self._lengths)

    def working_set(self) -> int:
        """The prompt tokens that a server with a perfect cache would compute."""
        return new_tokens(session.pieces(request, self.options.scale) for session, request in self._requests())

    def misfit(self, context: int | None) -> str | None:
        """What to tell the user if some requests are too long for a server."""
        options, requests = self.options, [request for _, request in self._requests()]
        lengths = (scaled(each.input_len, options.scale) + _answer_tokens(each, options) for each in requests)
        if not context or not (too_long := sum(length > context for length in lengths)):
            return None
        problem = f"{too_long:,} of the trace's {len(requests):,} requests exceed the server's context of {context:,}"
        longest = max(request.input_len + request.output_len for request in requests)
        return f"{problem}; --scale 1/{math.ceil(longest / (context * FILLED_CONTEXT))} fits them all"

    def typical(self) -> workloads.Conversation:
        """What a warm-up should be like."""
        tokens = min(statistics.median_low(self._lengths), WARM_UP_TOKENS)
        return workloads.Conversation(({"role": "user", "content": _words("typical", tokens)},), 16)

    async def send(self, client: Client, progress: Progress | None) -> tuple[list[Outcome], dict[str, Any]]:
        """The outcomes in the trace's order, and the figures that only a trace has."""
        sent = await _Sender(client, self.options, progress).send(self.sessions)
        served = sorted((each for each in sent if not each.outcome.error), key=lambda each: each.outcome.sent)
        total = sum(scaled(each.request.input_len, self.options.scale) for each in served)
        new = new_tokens(each.session.pieces(each.request, self.options.scale) for each in served)
        return [each.outcome for each in sent], {
            "longest_prompt": self.longest_prompt,
            "ideal_computed_tokens": new,
            "ideal_cache_hit_rate": 1 - new / total if total else None,
        }

    def _session(self, recorded: list[Trace], number: int) -> Session:
        options, span = self.options, recorded[-1].arrival - recorded[0].arrival
        lap, index = divmod(options.skip + number, len(recorded))
        trace, shared = recorded[index], f"{options.seed} {lap}"
        name, seed = f"{shared} trace-{index}", workloads.sampling_seed(options, number)
        return Session(trace, lap * span + trace.arrival, name, name if trace.own_blocks else shared, seed)

    def _requests(self) -> Iterator[tuple[Session, Request]]:
        return ((session, request) for session in self.sessions for request in session.trace.agent.requests())


def is_trace(workload: str) -> bool:
    return not workloads.is_built_in(workload) and traces.is_trace(Path(workload).expanduser())


def scaled(tokens: int, scale: float) -> int:
    return max(1, round(tokens * scale))


def _answer_tokens(request: Request, options: BenchOptions) -> int:
    recorded = scaled(request.output_len, options.scale)
    return min(recorded, options.output_len or recorded)


def new_tokens(prompts: Iterable[Iterable[Piece]]) -> int:
    """The tokens that follow each prompt's longest run of pieces that an earlier prompt began with."""
    seen: dict[tuple[int, str], tuple[int, int]] = {}  # (node, piece) -> the next node, and the piece's most tokens
    new = 0
    for pieces in prompts:
        node = 0
        for name, tokens in pieces:
            following, known = seen.get((node, name), (len(seen) + 1, 0))
            seen[node, name] = following, max(known, tokens)
            new += max(0, tokens - known)
            node = following
    return new


@functools.lru_cache(maxsize=2**16)
def _words(name: str, count: int) -> str:
    picks = hashlib.shake_128(name.encode(errors="replace")).digest(count)
    return " ".join([workloads.WORDS[pick % len(workloads.WORDS)] for pick in picks])


@dataclass(frozen=True)
class _Sent:
    session: Session
    request: Request
    outcome: Outcome


class _Sender:
    """Its clock runs with the real one, but jumps to the next request when none has been open for LONGEST_IDLE."""

    def __init__(self, client: Client, options: BenchOptions, progress: Progress | None) -> None:
        self._client, self._options, self._progress = client, options, progress
        self._open = 0
        self._last_end = time.perf_counter()
        self._skipped = 0.0
        self._dues: list[float] = []
        self._deadline = math.inf  # by the real clock, from the first request on

    async def send(self, sessions: list[Session]) -> list[_Sent]:
        """A conversation keeps its slot until it and all its subagents have ended."""
        slots = asyncio.Semaphore(self._options.max_concurrency or len(sessions))
        began, tasks = self._now(), []
        async with asyncio.TaskGroup() as group:
            for session in sessions:
                due = began + (session.arrival - sessions[0].arrival) * self._options.time_scale
                await self._sleep_until(due)
                await slots.acquire()
                if self._is_over():
                    break
                tasks.append(group.create_task(self._converse(session, due)))
                tasks[-1].add_done_callback(lambda _: slots.release())
        return [each for task in tasks for each in task.result()]

    async def _converse(self, session: Session, due: float) -> list[_Sent]:
        waited = max(0.0, self._now() - due)
        sent = await self._act(session, session.trace.agent)
        if sent:
            sent[0].outcome.waited = waited
        return sent

    async def _act(self, session: Session, agent: Agent) -> list[_Sent]:
        """A step waits for those that had ended before it in the recording, then pauses as long as it did there."""
        tasks: list[asyncio.Task[list[_Sent]]] = []
        running: list[tuple[float, asyncio.Task[list[_Sent]]]] = []
        reached, due = agent.start, self._now()
        async with asyncio.TaskGroup() as group:
            for step in agent.steps:
                if ended := [(end, task) for end, task in running if end <= step.start + ROUNDING]:
                    running = [each for each in running if each not in ended]
                    await asyncio.wait([task for _, task in ended])
                    reached, due = max(reached, *(end for end, _ in ended)), self._now()
                due += min(max(step.start - reached, 0.0), LONGEST_PAUSE) * self._options.time_scale
                reached = step.start
                await self._sleep_until(due)
                if self._is_over():
                    break
                work = self._act(session, step) if isinstance(step, Agent) else self._ask(session, step)
                tasks.append(group.create_task(work))
                running.append((step.end, tasks[-1]))
        return [each for task in tasks for each in task.result()]

    async def _ask(self, session: Session, request: Request) -> list[_Sent]:
        options = self._options
        prompt = " ".join(_words(name, tokens) for name, tokens in session.pieces(request, options.scale) if tokens)
        wanted = _answer_tokens(request, options)
        self._deadline = min(self._deadline, time.perf_counter() + (options.duration or math.inf))
        self._open += 1
        outcome = await self._client.complete([{"role": "user", "content": prompt}], wanted, session.seed, options)
        self._open, self._last_end = self._open - 1, time.perf_counter()
        if self._progress:
            self._progress(outcome)
        return [_Sent(session, request, outcome)]

    async def _sleep_until(self, due: float) -> None:
        self._dues.append(due)
        while (left := min(due - self._now(), self._deadline - time.perf_counter())) > 0:
            await asyncio.sleep(min(left, LONGEST_IDLE / 20))
            if not self._open and time.perf_counter() - self._last_end > LONGEST_IDLE:
                self._skipped += max(0.0, min(self._dues) - self._now())
                self._last_end = time.perf_counter()
        self._dues.remove(due)

    def _now(self) -> float:
        return time.perf_counter() + self._skipped

    def _is_over(self) -> bool:
        return time.perf_counter() >= self._deadline
