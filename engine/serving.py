"""What the prefill and decode workers' state machines share: an engine's attempts, as the cluster sees them."""

import logging
from collections import Counter
from dataclasses import dataclass, fields
from typing import Any

from twostroke.cluster import messages as m
from twostroke.cluster.kv_transfer.connector import LinkEvent, Links
from twostroke.cluster.work import Outbox
from twostroke.engine import events
from twostroke.engine.engine import Engine

log = logging.getLogger(__name__)

COMPILE_POLL_SECONDS = 0.005


@dataclass(slots=True)
class Attempt:
    key: m.Key
    detokenizer: str
    position: int  # output tokens known here
    reserved: bool = False  # decode: it has pages, and waits for their contents
    peer: tuple[str, ...] = ()  # prefill: where its pages go


class EngineWork:
    """Holds at most one attempt of each request. A role adds its own messages and events."""

    def __init__(self, engine: Engine, links: Links, outbox: Outbox) -> None:
        self.engine = engine
        self.links = links
        self.outbox = outbox
        self.attempts: dict[str, Attempt] = {}
        self.link_counters: Counter[str] = Counter()
        self._steps_by_size: Counter[int] = Counter()

    def handle(self, message: m.Message) -> None:
        match message:
            case m.Cancel(request, attempt) if self.find((request, attempt)):
                log.debug("request %s: attempt %d cancelled", request, attempt)
                self.forget(request)
            case m.Ping():
                self.links.abandon(message.gone)

    def step(self) -> None:
        for link_event in self.links.events():
            self.on_link_event(link_event)
        if not self.engine.idle:
            counters = self.engine.counters
            before = counters.prompt_tokens_computed + counters.generation_tokens
            self.take(self.engine.step())
            if tokens := counters.prompt_tokens_computed + counters.generation_tokens - before:
                self._steps_by_size[(tokens - 1).bit_length()] += 1

    def take(self, happened: list[events.Event]) -> None:
        for event in happened:
            if attempt := self.find(event.key):  # type: ignore[arg-type]
                self.on_event(attempt, event)

    def timeout(self) -> float | None:
        if not self.engine.idle:
            return 0.0
        return COMPILE_POLL_SECONDS if self.engine.compiling else None

    def held(self) -> list[m.Held]:
        return [m.Held(*attempt.key, attempt.position, attempt.reserved) for attempt in self.attempts.values()]

    def held_count(self) -> int:
        return len(self.attempts)

    def stats(self) -> m.Stats:
        counters, gauges = _fields(self.engine.counters), _fields(self.engine.gauges())
        gauges["drifting"] = float(gauges["drifting"])
        per_position = list(counters.pop("accepted_per_position"))
        by_size = [self._steps_by_size[size] for size in range(max(self._steps_by_size, default=0) + 1)]
        return m.Stats(counters | self.link_counters, gauges, per_position, by_size)

    def begin(self, job: m.Job) -> Attempt | None:
        """Make room for a job's attempt, in place of any earlier one. None if it is late or repeated."""
        if known := self.attempts.get(job.request):
            if known.key[1] >= job.attempt:
                return None
            self.forget(job.request)
        log.debug("request %s: attempt %d taken, with %d tokens", job.request, job.attempt, len(job.prompt))
        self.attempts[job.request] = Attempt((job.request, job.attempt), job.detokenizer, len(job.output))
        return self.attempts[job.request]

    def find(self, key: m.Key) -> Attempt | None:
        attempt = self.attempts.get(key[0])
        return attempt if attempt is not None and attempt.key == key else None

    def forget(self, request: str) -> None:
        key = self.attempts.pop(request).key
        self.engine.cancel(key)
        self.links.forget(key)

    def give_up(self, attempt: Attempt, message: m.Dropped | m.Failed) -> None:
        self.forget(attempt.key[0])
        self.outbox.to_router(message)

    def on_event(self, attempt: Attempt, event: events.Event) -> None:
        match event:
            case events.Output():
                attempt.position = event.position + len(event.tokens)
                self.outbox.to_detokenizer(attempt.detokenizer, _tokens(attempt.key, event))
                if event.finish is not None:
                    self.forget(attempt.key[0])
            case events.Preempted():
                self.give_up(attempt, m.Dropped(*attempt.key, "preempted"))
            case events.Failed():
                self.give_up(attempt, m.Failed(*attempt.key, event.reason))

    def on_link_event(self, event: LinkEvent) -> None:
        raise NotImplementedError


def _fields(record: events.Counters | events.Gauges) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in fields(record)}


def _tokens(key: m.Key, output: events.Output) -> m.Output:
    return m.Output(
        *key,
        output.position,
        output.tokens,
        output.finish,
        output.drafted,
        output.accepted,
        output.logprobs,
        output.prompt_logprobs,
        output.cached_tokens,
    )
