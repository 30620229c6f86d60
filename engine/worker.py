"""What the prefill and decode workers share: their start, and an engine as a member of the cluster."""

import dataclasses
import logging
import os
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

from twostroke.cluster import messages as m
from twostroke.cluster.kv_transfer.connector import KVConnector, TransferEvent
from twostroke.cluster.kv_transfer.process_group import confine_nccl
from twostroke.cluster.member import MemberLoop, Outbox
from twostroke.cluster.pages import PAGE_TOKENS, hash_seed, pages_for
from twostroke.cluster.settings import Settings
from twostroke.engine.draft_policy import DraftPolicy
from twostroke.engine.engine import Engine, Event
from twostroke.engine.executor.start import open_connector, start_executor
from twostroke.engine.request import Phase, Request
from twostroke.engine.runner.plan import Executor
from twostroke.engine.sampling.grammar import GrammarPool
from twostroke.engine.stats import Counters, Gauges
from twostroke.text.grammar.launcher import launcher_for

log = logging.getLogger(__name__)

MASK_POLL_SECONDS = 0.002
# A GPU's pool is paid for in advance. A CPU pays for each page as it is first used, so there the cache has a limit.
CPU_CACHE_BYTES = 256 * 2**20


class Worker:
    """A state machine that knows neither sockets nor clocks. Each role adds its end of the hand-off."""

    def __init__(self, engine: Engine, connector: KVConnector, outbox: Outbox) -> None:
        self.engine, self.connector, self.outbox = engine, connector, outbox
        self.transfer_counters: Counter[str] = Counter()
        self._steps_by_size: Counter[int] = Counter()

    def handle(self, message: m.Message) -> None:
        match message:
            case m.Cancel(request, attempt) if self.find((request, attempt)):
                log.debug("request %s: attempt %d cancelled", request, attempt)
                self.engine.cancel(request)
            case m.Ping():
                self.connector.disconnect(message.gone)

    def step(self) -> None:
        for event in self.connector.poll():
            self.on_transfer(event)
        if not self.engine.idle:
            counters = self.engine.counters
            before = counters.prompt_tokens_computed + counters.generation_tokens
            self.report(self.engine.step() + self.engine.admit())  # pages that came free are announced at once
            if tokens := counters.prompt_tokens_computed + counters.generation_tokens - before:
                self._steps_by_size[(tokens - 1).bit_length()] += 1

    def on_transfer(self, event: TransferEvent) -> None:
        raise NotImplementedError

    def add(self, job: m.Job, *, remote: bool = False, prefill_only: bool = False) -> Request | None:
        if request := self.engine.add(job, remote=remote, prefill_only=prefill_only):
            log.debug("request %s: attempt %d taken, with %d tokens", job.request, job.attempt, len(job.prompt))
        self.report(self.engine.admit())  # so that the answer leaves before the next step, which may be the last
        return request

    def report(self, events: list[tuple[m.Job, Event]]) -> None:
        for job, event in events:
            if isinstance(event, m.Output):
                self.outbox.to_detokenizer(job.detokenizer, event)
            else:
                self.outbox.to_router(event)

    def find(self, key: m.Key) -> Request | None:
        request = self.engine.requests.get(key[0])
        return request if request is not None and request.key == key else None

    def drop(self, request: Request) -> None:
        """Its KV did not get through."""
        self.engine.cancel(request.job.request)
        self.outbox.to_router(m.Dropped(*request.key, "link"))

    def timeout(self) -> float | None:
        if not self.engine.idle:
            return 0.0
        return MASK_POLL_SECONDS if self.engine.awaits_masks else None

    def held(self) -> list[m.Held]:
        requests = self.engine.requests.values()
        return [m.Held(*request.key, request.output_length, request.phase is Phase.RESERVED) for request in requests]

    def held_count(self) -> int:
        return len(self.engine.requests)

    def stats(self) -> m.Stats:
        counters, gauges = _fields(self.engine.counters), _fields(self.engine.gauges())
        gauges["drifting"] = float(gauges["drifting"])
        per_position = list(counters.pop("accepted_per_position"))
        by_size = [self._steps_by_size[size] for size in range(max(self._steps_by_size, default=0) + 1)]
        return m.Stats(counters | self.transfer_counters, gauges, per_position, by_size)


def make_engine(
    settings: Settings, executor: Executor | None = None, policy: DraftPolicy | None = None, *, overlap: bool = False
) -> Engine:
    """Without a policy it proposes no drafts, but still writes the draft's KV, as a prefill worker must."""
    executor = executor or start_executor(settings)
    cache_pages = None
    if settings.prefix_cache_tokens is not None:
        cache_pages = pages_for(settings.prefix_cache_tokens)
    elif executor.kernels.device.type == "cpu" and settings.kv_tokens is None:
        page_bytes = sum(group.page_bytes for group in executor.layout.groups)
        cache_pages = max(CPU_CACHE_BYTES // page_bytes, executor.limits.tokens // PAGE_TOKENS)
    grammars = GrammarPool(launcher_for(settings.model), executor.vocab_size)
    seed = hash_seed(executor.identity.fingerprint)
    return Engine(executor, policy, overlap=overlap, cache_pages=cache_pages, hash_seed=seed, grammars=grammars)


def run_worker(settings: Settings, role: m.Role, build: Callable[[Settings], Engine], kind: type[Worker]) -> None:
    """Load the engine, open the KV connector, join the cluster, and serve until dismissed."""
    loop = MemberLoop(settings, role)
    confine_nccl(loop.network.host)
    grammars = launcher_for(settings.model)
    grammars.start()  # it loads its tokenizer while the weights load
    engine = build(settings)
    try:
        grammars.wait_until_loaded()
        connector = open_connector(settings, engine.executor, loop.network, loop.wake)
        identity, pages = engine.executor.identity, engine.gauges().pages_total
        if settings.prefix_cache_tokens is not None:
            pages = min(pages, settings.prefix_cache_tokens // PAGE_TOKENS)
        serving = {"acceptance": settings.acceptance} if role == "decode" else {}
        join = loop.introduction(dataclasses.replace(identity.fingerprint, serving=serving), connector.addresses)
        join = dataclasses.replace(
            join, max_length=engine.max_length, cache_pages=pages, details=identity.details, slots=engine.slots
        )
        loop.run(kind(engine, connector, loop), join)
    finally:
        engine.close()
        grammars.stop()
    # Nothing wakes a link's thread that waits inside Gloo, and one that returns while Python shuts down aborts it.
    logging.shutdown()
    sys.stderr.flush()
    os._exit(0)


def _fields(record: Counters | Gauges) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
