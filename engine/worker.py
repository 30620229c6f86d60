"""What the prefill and decode workers share: their start, and an engine as a member of the cluster."""

import dataclasses
import logging
import os
import sys
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from twostroke.cluster import messages as m
from twostroke.cluster.hardware import describe_host
from twostroke.cluster.kv_transfer.connector import KVConnector, TransferEvent
from twostroke.cluster.kv_transfer.process_group import confine_nccl
from twostroke.cluster.member import MemberLoop, Outbox
from twostroke.cluster.pages import PAGE_TOKENS, hash_seed, pages_for
from twostroke.cluster.settings import Settings
from twostroke.engine.draft_policy import DraftPolicy
from twostroke.engine.engine import Engine, Event
from twostroke.engine.executor.start import open_connector, open_tiers, start_executor
from twostroke.engine.kv_cache.layout import UNBOUNDED
from twostroke.engine.kv_cache.reporting import CacheReporter
from twostroke.engine.kv_cache.tiers.tiered_cache import TieredCache
from twostroke.engine.request import Phase, Request
from twostroke.engine.runner.plan import Executor
from twostroke.engine.sampling.grammar import GrammarPool
from twostroke.engine.sampling.warmup import warm_up_hooks
from twostroke.engine.stats import Counters, Gauges
from twostroke.text.grammar.launcher import launcher_for

log = logging.getLogger(__name__)

MASK_POLL_SECONDS = 0.002
# A GPU's pool is paid for in advance. A CPU pays for each page as it is first used, so there the cache has a limit.
CPU_CACHE_BYTES = 256 * 2**20
LEAST_TIER_BYTES_IN_FLIGHT = 64 * 2**20
REPORTED_PAGES = 256  # so many changes are reported without waiting for a first or last token, or a ping
LAST_SAVES_SECONDS = 3.0


class Worker:
    """A state machine that knows neither sockets nor clocks. Each role adds its end of the hand-off."""

    def __init__(
        self, engine: Engine, connector: KVConnector, outbox: Outbox, tiers: TieredCache | None = None
    ) -> None:
        self.engine, self.connector, self.outbox = engine, connector, outbox
        self.transfer_counters: Counter[str] = Counter()
        self.tiers = engine.scheduler.tiers = tiers
        self._steps_by_size: Counter[int] = Counter()
        self._reporter = CacheReporter(engine.cache.pools[0])
        if tiers and "host" in tiers.savers:
            tiers.savers["host"].on_change = self._reporter.on_host_change

    def handle(self, message: m.Message) -> None:
        match message:
            case m.Cancel(request, attempt) if self.find((request, attempt)):
                log.debug("request %s: attempt %d cancelled", request, attempt)
                self.engine.cancel(request)
            case m.Ping():
                self.connector.disconnect(message.gone)
                self.outbox.to_router(self._reporter.report())  # even an empty one shows if the last was lost
            case m.ListCache():
                if self._reporter.changed:  # the whole list goes only to the router that asked
                    self.outbox.to_router(self._reporter.report())
                self.outbox.to_router(self._reporter.report(whole=True))
            case m.ResetCache():
                self._reset_cache(message)

    def step(self) -> None:
        for event in self.connector.poll():
            self.on_transfer(event)
        self._poll_tiers()
        if not self.engine.idle:
            self._step_engine()
            self._poll_tiers()

    def on_transfer(self, event: TransferEvent) -> None:
        raise NotImplementedError

    def add(self, job: m.Job, *, remote: bool = False, prefill_only: bool = False) -> Request | None:
        if request := self.engine.add(job, remote=remote, prefill_only=prefill_only):
            log.debug("request %s: attempt %d taken, with %d tokens", job.request, job.attempt, len(job.prompt))
        self.report(self.engine.admit())  # so that the answer leaves before the next step, which may be the last
        return request

    def report(self, events: list[tuple[m.Job, Event]]) -> None:
        answered = any(isinstance(event, m.Output) and (event.finish or not event.position) for _, event in events)
        # From the first ping on, and before the client's next turn can come.
        if self._reporter.serial and len(self._reporter.changed) >= (1 if answered else REPORTED_PAGES):
            self.outbox.to_router(self._reporter.report())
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
        if self.engine.awaits_masks:
            return MASK_POLL_SECONDS
        return self.tiers.loader.timeout() if self.tiers else None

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
        return m.Stats(counters | self.transfer_counters, gauges, per_position, by_size, self._tier_stats())

    def finish_saving(self) -> None:
        """Before the process ends."""
        deadline = time.monotonic() + LAST_SAVES_SECONDS
        while any(stats.pending_pages for stats in self._tier_stats().values()) and time.monotonic() < deadline:
            time.sleep(MASK_POLL_SECONDS)
            self._poll_tiers()

    def _step_engine(self) -> None:
        counters, started = self.engine.counters, time.perf_counter()
        prompt, generated = counters.prompt_tokens_computed, counters.generation_tokens
        self.report(self.engine.step() + self.engine.admit())  # pages that came free are announced at once
        prompt, generated = counters.prompt_tokens_computed - prompt, counters.generation_tokens - generated
        if prompt + generated:
            self._steps_by_size[(prompt + generated - 1).bit_length()] += 1
        if self.tiers and prompt:
            own = -(-prompt // self.engine.cache.layout.replicas)  # a request is computed by one of them
            self.tiers.loader.timed(own, time.perf_counter() - started)

    def _poll_tiers(self) -> None:
        if self.tiers and self.engine.scheduler.poll_tiers():
            self.engine.wake()
            self.report(self.engine.admit())

    def _reset_cache(self, order: m.ResetCache) -> None:
        def answer(success: bool) -> None:
            self.outbox.to_router(self._reporter.report())
            self.outbox.to_router(m.CacheReset(order.serial, success))

        for pool in self.engine.cache.pools:
            pool.reset()
        if self.tiers and order.tiers:
            self.tiers.clear(answer)
        else:
            answer(True)

    def _tier_stats(self) -> dict[m.TierName, m.TierStats]:
        tiers = {name: dataclasses.replace(stats) for name, stats in self.tiers.stats.items()} if self.tiers else {}
        cache, loaded = self.engine.cache, sum(stats.hit_tokens for stats in tiers.values())
        pools = zip(cache.pools, cache.layout.groups, strict=True)
        tiers["pool"] = m.TierStats(
            hit_tokens=max(self.engine.counters.prefix_cache_hits - loaded, 0),
            evictions=sum(pool.evictions for pool in cache.pools),
            held_bytes=sum(len(pool.by_hash) * group.page_bytes for pool, group in pools),
        )
        return tiers


def make_engine(
    settings: Settings, executor: Executor | None = None, policy: DraftPolicy | None = None, *, overlap: bool = False
) -> Engine:
    """Without a policy it proposes no drafts, but still writes the draft's KV, as a prefill worker must."""
    executor = executor or start_executor(settings)
    if executor.kernels.device.type == "cuda":
        warm_up_hooks(executor)
    cache_pages = None
    if settings.prefix_cache_tokens is not None:
        cache_pages = pages_for(settings.prefix_cache_tokens)
    elif executor.kernels.device.type == "cpu" and settings.kv_tokens is None:
        page_bytes = sum(group.page_bytes for group in executor.layout.groups)
        longest = executor.layout.replicas * executor.limits.tokens  # so that each rank can keep one request's
        cache_pages = max(CPU_CACHE_BYTES // page_bytes, longest // PAGE_TOKENS)
    grammars = GrammarPool(launcher_for(settings.model), executor.vocab_size)
    seed = hash_seed(executor.identity.fingerprint)
    return Engine(executor, policy, overlap=overlap, cache_pages=cache_pages, hash_seed=seed, grammars=grammars)


def make_tiers(settings: Settings, engine: Engine, wake: Callable[[], None]) -> TieredCache | None:
    """They have room for the KV of two steps, so that saving keeps up with the device."""
    executor = engine.executor
    step_bytes = executor.layout.replicas * executor.layout.crossing_bytes(executor.limits.rows)
    capacity = max(2 * step_bytes, LEAST_TIER_BYTES_IN_FLIGHT)
    if not (connectors := open_tiers(settings, executor, wake)):
        return None
    tiers = TieredCache(engine.cache, executor, connectors, capacity)
    for saver in tiers.savers.values():
        saver.measure()
    return tiers


def run_worker(settings: Settings, role: m.Role, build: Callable[[Settings], Engine], kind: type[Worker]) -> None:
    """Load the engine, open the KV connectors, join the cluster, and serve until dismissed."""
    settings = settings.for_role(role)
    loop = MemberLoop(settings, role)
    confine_nccl(loop.network.host)
    grammars = launcher_for(settings.model)
    grammars.start()  # it loads its tokenizer while the weights load
    engine = build(settings)
    try:
        grammars.wait_until_loaded()
        connector = open_connector(settings, engine.executor, loop.network, loop.wake)
        worker = kind(engine, connector, loop, make_tiers(settings, engine, loop.wake))
        loop.run(worker, _introduce(settings, role, loop, worker))
        worker.finish_saving()
    finally:
        engine.close()
        grammars.stop()
    # Nothing wakes a link's thread that waits inside Gloo, and one that returns while Python shuts down aborts it.
    logging.shutdown()
    sys.stderr.flush()
    os._exit(0)


def _introduce(settings: Settings, role: m.Role, loop: MemberLoop, worker: Worker) -> m.Join:
    engine, executor = worker.engine, worker.engine.executor
    device, first, pages = executor.kernels.device, executor.layout.groups[0], engine.gauges().pages_total
    if settings.prefix_cache_tokens is not None:
        pages = min(pages, settings.prefix_cache_tokens // PAGE_TOKENS)
    serving = {"acceptance": settings.acceptance} if role == "decode" else {}
    details = executor.identity.details | {
        "kv_pool_bytes": str(executor.layout.nbytes),
        "hardware": describe_host(torch.cuda.get_device_name(device) if device.type == "cuda" else None, settings.tp),
    }
    return dataclasses.replace(
        loop.introduction(
            dataclasses.replace(executor.identity.fingerprint, serving=serving), worker.connector.addresses
        ),
        max_length=engine.max_length,
        cache_pages=pages,
        details=details,
        slots=engine.slots,
        has_store=bool(settings.kv_store),
        sparse_cache=first.reads_back != UNBOUNDED or first.page_tokens != PAGE_TOKENS,
    )


def _fields(record: Counters | Gauges) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
