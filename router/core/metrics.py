"""Prometheus metrics of the whole cluster: vLLM's names where vLLM has the metric, and `twostroke_*` for the rest."""

import time
from bisect import bisect_left
from collections import Counter as Totals
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, get_args

import prometheus_client
from prometheus_client import ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from twostroke.cluster.messages import (
    SHARED_TIERS,
    Counts,
    Output,
    RouterFigures,
    RouterInfo,
    RouterState,
    RouterUsage,
    Stats,
    TierName,
)
from twostroke.router.core.journal import JournalEntry
from twostroke.router.core.ledger import Ledger
from twostroke.router.core.membership import Member

# Name here or in `Stats.counters` -> exported name, without _total, and help
COUNTERS = {
    "prompt_tokens": ("vllm:prompt_tokens", "Prompt tokens of the requests that were answered."),
    "delivered_tokens": ("vllm:generation_tokens", "Output tokens."),
    "preemptions": ("vllm:num_preemptions", "Requests that lost their pages to another."),
    "prefix_cache_queries": ("vllm:prefix_cache_queries", "Tokens looked up in a worker's prefix cache."),
    "prefix_cache_hits": ("vllm:prefix_cache_hits", "Tokens found there."),
    "rest_tokens": ("vllm:external_prefix_cache_queries", "Prompt tokens that a decode worker did not hold."),
    "handed_tokens": ("vllm:external_prefix_cache_hits", "Those of them that a prefill worker was asked for."),
    "generation_tokens": ("twostroke_generation_tokens_computed", "Output tokens computed, discarded ones included."),
    "drafts": ("vllm:spec_decode_num_drafts", "Verifications, one for each request in a step."),
    "draft_tokens": ("vllm:spec_decode_num_draft_tokens", "Draft tokens verified."),
    "accepted_tokens": ("vllm:spec_decode_num_accepted_tokens", "Draft tokens accepted."),
    "steps": ("twostroke_steps", "Engine steps."),
    "prompt_tokens_computed": ("twostroke_prompt_tokens_computed", "Prompt tokens computed, replays included."),
    "kv_transfer_bytes": ("twostroke_kv_transfer_bytes", "Bytes sent over KV links."),
    "kv_transfers": ("twostroke_kv_transfers", "Hand-offs completed."),
    "malformed_frames": ("twostroke_malformed_frames", "Frames dropped by any process's socket."),
    "routers_lost": ("twostroke_routers_lost", "Routers that died or fell silent."),
    "taken_over": ("twostroke_responses_taken_over", "Background responses that went on under a new owner."),
    "store_errors": ("twostroke_response_store_errors", "Calls to the response store that failed."),
}
# Name here -> exported name, help, one more label, and its values that are exported even before they occur
LABELLED_COUNTERS = {
    "finished": ("vllm:request_success", "Requests that ended.", "finished_reason", "stop length abort"),
    "failed": (
        "twostroke_requests_failed",
        "Requests refused or given up.",
        "code",
        "queue_full no_worker worker_crashed nan_logits",
    ),
    "restarted": (
        "twostroke_readmissions",
        "Attempts after the first.",
        "reason",
        "worker_lost worker_left lost_message link preempted slow_client router_silent",
    ),
    "lost": ("twostroke_workers_lost", "Members that died or fell silent.", "role", "prefill decode detokenizer"),
}
# Name in `Stats.gauges` -> exported name and help
WORKER_GAUGES = {
    "running": ("twostroke_worker_requests_running", "Requests that hold pages."),
    "waiting": ("twostroke_worker_requests_waiting", "Requests in the worker's queue."),
    "pages_used": ("twostroke_kv_pages_used", "Pages that requests hold."),
    "pages_cached": ("twostroke_kv_pages_cached", "Pages that only the prefix cache holds."),
    "pages_total": ("twostroke_kv_pages", "Pages in the pool."),
    "draft_length": ("twostroke_draft_length", "Recent mean of the draft lengths chosen."),
    "live_al": ("twostroke_acceptance_length", "Recent acceptance length, at lengths that the golden table has."),
    "golden_al": ("twostroke_golden_acceptance_length", "What the golden table expects of the same verifications."),
    "drifting": ("twostroke_acceptance_drift", "1 while acceptance is far below the golden table's."),
}
# Field of `TierStats` -> help. Each is exported as twostroke_kv_tier_FIELD_total
TIER_COUNTERS = {
    "hit_tokens": "Prompt tokens whose KV the tier supplied.",
    "read_bytes": "Bytes loaded from it.",
    "written_bytes": "Bytes saved to it.",
    "evictions": "Pages that it dropped to make room.",
    "errors": "Reads and writes that failed.",
    "damaged": "Entries that were damaged or foreign.",
    "abandoned": "Requests that stopped waiting for it, and computed their KV.",
    "unwritten": "Pages that were not saved, since it failed or was too slow.",
}
TIER_GAUGES = {
    "held_bytes": ("twostroke_kv_tier_bytes", "Bytes that the tier holds."),
    "pending_pages": ("twostroke_kv_tier_pending_pages", "Pages that are yet to be saved to it."),
}
SECONDS = (0.001, 0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.25, 0.5, 0.75, 1, 2.5, 5, 10, 20, 40, 80, 160, 640, 2560)
TOKENS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))
PROCESS_SECONDS = 5.0  # for which the others get the same figures of this process: they take a list of its open files
POSITIONS = 256
STEP_SIZES = 15  # buckets, from 1 token to 2**14


class RouterView(NamedTuple):
    """This router or another, as /cluster and /metrics show it."""

    info: RouterInfo
    state: RouterState
    usage: RouterUsage


class _Histogram:
    def __init__(self, name: str, text: str, bounds: Sequence[float]) -> None:
        self.name, self.text, self.bounds = name, text, bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self.bounds, value)] += 1
        self._sum += value

    def counts(self) -> Counts:
        buckets: Counts = {f"{self.name}:{index}": count for index, count in enumerate(self._counts) if count}
        return buckets | {f"{self.name}:sum": self._sum}


class _Families:
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


class Metrics:
    def __init__(self, model_name: str, synthetic: bool = False, router: str = "router") -> None:
        self.own: Totals[str] = Totals()  # what this router has counted
        self.ledger = Ledger()
        self._router = router
        self._labels = {"model_name": model_name, "engine": "0"}
        self._synthetic = synthetic
        self._created = time.time()
        self._tier_bytes: dict[TierName, int] = {}  # of the shared tiers
        self._last_stats: dict[str, Stats] = {}
        self._lost_before: dict[str, float] = {}  # by living process
        self._processes: dict[str, dict[str, float]] = {}  # of the other routers
        self._process = ProcessCollector(registry=None)
        self._own_process: dict[str, float] = {}
        self._process_due = 0.0
        self._histograms: list[_Histogram] = []

        self._first_token = self._histogram("time_to_first_token_seconds", "From arrival to the first token.")
        self._gap = self._histogram("inter_token_latency_seconds", "Between one step's tokens and the next's.")
        self._per_token = self._histogram("request_time_per_output_token_seconds", "A request's mean, after its first.")
        self._latency = self._histogram("e2e_request_latency_seconds", "From arrival to the last token.")
        self._queue = self._histogram("request_queue_time_seconds", "From arrival until pages were reserved.")
        self._prefill = self._histogram("request_prefill_time_seconds", "From then to the first token.")
        self._decode = self._histogram("request_decode_time_seconds", "From the first token to the last.")
        self._inference = self._histogram("request_inference_time_seconds", "Prefill and decode time together.")
        self._prompt = self._histogram("request_prompt_tokens", "Prompt tokens of a request.", TOKENS)
        self._output = self._histogram("request_generation_tokens", "Output tokens of a request.", TOKENS)

    def text(self, entry: JournalEntry, text: Output, now: float) -> None:
        self.own["delivered_tokens"] += len(text.tokens)
        if entry.first_token_at is None:
            entry.first_token_at = now
            self.own["prompt_tokens"] += len(entry.request.prompt)
            self._first_token.observe(now - entry.arrived_at)
        else:
            self._gap.observe(now - entry.last_token_at)
        entry.last_token_at = now
        if text.finish is None:
            return
        scheduled_at = entry.scheduled_at or now
        self._latency.observe(now - entry.arrived_at)
        self._queue.observe(scheduled_at - entry.arrived_at)
        self._prefill.observe(max(entry.first_token_at - scheduled_at, 0))
        self._decode.observe(now - entry.first_token_at)
        self._inference.observe(now - scheduled_at)
        if len(entry.output) > 1:
            self._per_token.observe((now - entry.first_token_at) / (len(entry.output) - 1))
        self._prompt.observe(len(entry.request.prompt))
        self._output.observe(len(entry.output))
        self.own[f"finished:{text.finish}"] += 1

    def reserved(self, rest_tokens: int, handed_off: bool) -> None:
        self.own["rest_tokens"] += max(rest_tokens, 0)
        self.own["handed_tokens"] += max(rest_tokens, 0) * handed_off

    def aborted(self) -> None:
        self.own["finished:abort"] += 1

    def failed(self, code: str) -> None:
        self.own[f"failed:{code}"] += 1

    def restarted(self, reason: str) -> None:
        self.own[f"restarted:{reason}"] += 1

    def joined(self, process: str, role: str) -> None:
        self._lost_before[process] = self.ledger.get(process, _lost(role))

    def ended(self, process: str, role: str, *, lost: bool) -> None:
        """Every router sees a loss. It goes in the record of the process that was lost, and so counts once."""
        self.ledger.merge(process, {_lost(role): self._lost_before.pop(process) + lost})
        self._last_stats.pop(process, None)
        self._processes.pop(process, None)

    def take_stats(self, member: str, stats: Stats) -> None:
        counts = {name: stats.counters[name] for name in stats.counters.keys() & COUNTERS}
        for name, series in (("accepted", stats.accepted_per_position), ("steps", stats.steps_by_size)):
            counts |= {f"{name}:{index}": count for index, count in enumerate(series[:POSITIONS])}
        counts |= {f"depth:{index}": 1 for index in range(len(stats.accepted_per_position[:POSITIONS]))}
        before = self._last_stats.get(member, stats).tiers
        for tier, now in stats.tiers.items():
            counts |= {f"{tier}:{name}": getattr(now, name) for name in TIER_COUNTERS} | {f"{tier}:users": 1}
            # Of a shared tier, whoever wrote last knows best.
            changed = not self._tier_bytes.get(tier) or now.held_bytes != before.get(tier, now).held_bytes
            if tier in SHARED_TIERS and changed:
                self._tier_bytes[tier] = now.held_bytes
        self.ledger.merge(member, counts)
        self._last_stats[member] = stats

    def figures(self, with_process: bool = False) -> RouterFigures:
        """This router's part, for the others."""
        counts: Counts = dict(self.own)
        for histogram in self._histograms:
            counts |= histogram.counts()
        if with_process and time.monotonic() >= self._process_due:
            self._process_due = time.monotonic() + PROCESS_SECONDS
            self._own_process = {each.name: each.value for family in self._process.collect() for each in family.samples}
        process = self._own_process if with_process else {}
        return RouterFigures(counts, self._created, dict(self._tier_bytes), process)

    def take_figures(self, router: str, figures: RouterFigures) -> None:
        self.ledger.merge(router, figures.counts)
        self._created = min(self._created, figures.created)
        self._tier_bytes = figures.tier_bytes | self._tier_bytes
        if figures.process:
            self._processes[router] = figures.process

    def totals(self) -> Totals[str]:
        """Of the whole cluster. They outlive the processes that counted them."""
        self.ledger.merge(self._router, self.figures().counts)
        return self.ledger.totals()

    def tiers(self, members: Collection[Member], totals: Totals[str]) -> dict[TierName, dict[str, int]]:
        """The figures of `TierStats` for the whole cluster, the nearest tier first."""
        tiers = {}
        for tier in (tier for tier in get_args(TierName) if totals[f"{tier}:users"]):
            reports = [member.stats.tiers[tier] for member in members if tier in member.stats.tiers]
            tiers[tier] = {name: int(totals[f"{tier}:{name}"]) for name in TIER_COUNTERS} | {
                "pending_pages": sum(report.pending_pages for report in reports),
                "held_bytes": self._tier_bytes.get(tier, sum(report.held_bytes for report in reports)),
            }
        return tiers

    def render(
        self, members: dict[str, Member], running: int, waiting: int, routers: Mapping[str, RouterView] = {}
    ) -> bytes:
        """`members` and `routers` are keyed by the names to show."""
        totals = self.totals()
        ready = sum(router.state == "ready" for router in routers.values())
        families = [
            *self._counters(totals),
            *self._labelled_counters(totals),
            *self._distributions(totals),
            self._step_sizes(totals),
            *self._gauges(members, running, waiting),
            self._family(GaugeMetricFamily, "twostroke_routers", "Routers that are ready.", [((), ready)]),
            *self._by_tier(self.tiers(members.values(), totals)),
            *self._by_process(routers),
        ]
        return prometheus_client.generate_latest(_Families(families))

    def _counters(self, totals: Totals[str]) -> Iterator[Metric]:
        for key, (name, text) in COUNTERS.items():
            yield self._family(CounterMetricFamily, name, text, [((), totals[key])])
        rows = [((str(depth),), totals[f"accepted:{depth}"]) for depth in range(POSITIONS) if totals[f"depth:{depth}"]]
        name = "vllm:spec_decode_num_accepted_tokens_per_pos"
        yield self._family(CounterMetricFamily, name, "Draft tokens accepted, by depth.", rows, ["position"])

    def _labelled_counters(self, totals: Totals[str]) -> Iterator[Metric]:
        for key, (name, text, label, usual) in LABELLED_COUNTERS.items():
            family = CounterMetricFamily(name, text, labels=[*self._labels, label])
            for value in dict.fromkeys([*usual.split(), *sorted(_series(totals, key))]):
                family.add_metric([*self._labels.values(), value], totals[f"{key}:{value}"], self._created)
            yield family

    def _distributions(self, totals: Totals[str]) -> Iterator[Metric]:
        for histogram in self._histograms:
            name, bounds = histogram.name, [*map(floatToGoString, histogram.bounds), "+Inf"]
            counts = accumulate(totals[f"{name}:{index}"] for index in range(len(bounds)))
            buckets = list(zip(bounds, counts, strict=True))
            family = HistogramMetricFamily(f"vllm:{name}", histogram.text, labels=list(self._labels))
            family.add_metric(list(self._labels.values()), buckets, totals[f"{name}:sum"])
            family.add_sample(f"vllm:{name}_created", self._labels, self._created)
            yield family

    def _by_process(self, routers: Mapping[str, RouterView]) -> Iterator[Metric]:
        """With several routers, each has its own series."""
        for family in self._process.collect():
            if len(routers) > 1:
                (own,), family.samples = family.samples, []
                for shown, router in routers.items():
                    samples = self._processes.get(router.info.id, {})
                    value = own.value if router.info.id == self._router else samples.get(own.name)
                    if value is not None:
                        family.add_sample(own.name, {"router": shown}, value)
            yield family

    def _by_tier(self, tiers: dict[TierName, dict[str, int]]) -> Iterator[Metric]:
        counters = {key: (f"twostroke_kv_tier_{key}", text) for key, text in TIER_COUNTERS.items()}
        for kind, names in ((CounterMetricFamily, counters), (GaugeMetricFamily, TIER_GAUGES)):
            for key, (name, text) in names.items():
                yield self._family(kind, name, text, [((tier,), each[key]) for tier, each in tiers.items()], ["tier"])

    def _step_sizes(self, totals: Totals[str]) -> Metric:
        counts = accumulate(totals[f"steps:{size}"] for size in range(STEP_SIZES))
        buckets = [(str(2.0**size), count) for size, count in enumerate(counts)]
        tokens = totals["prompt_tokens_computed"] + totals["generation_tokens"]
        steps = sum(_series(totals, "steps").values())
        family = HistogramMetricFamily("vllm:iteration_tokens_total", "Tokens in a step.", labels=list(self._labels))
        family.add_metric(list(self._labels.values()), [*buckets, ("+Inf", steps)], tokens)
        return family

    def _gauges(self, members: dict[str, Member], running: int, waiting: int) -> Iterator[Metric]:
        pools = [member.stats.gauges for member in members.values() if member.role == "decode"]
        usage = sum(pool.get("pages_used", 0) for pool in pools) / (sum(p.get("pages_total", 0) for p in pools) or 1)
        for name, text, value in (
            ("vllm:num_requests_running", "Requests that have pages.", running),
            ("vllm:num_requests_waiting", "Requests that wait for pages or for a worker.", waiting),
            ("vllm:kv_cache_usage_perc", "Share of the decode workers' pages in use, from 0 to 1.", usage),
            ("twostroke_synthetic_acceptance", "1 if acceptance is synthetic.", self._synthetic),
        ):
            yield self._family(GaugeMetricFamily, name, text, [((), value)])
        ready = Totals(member.role for member in members.values() if not member.leaving)
        roles = [((role,), ready[role]) for role in ("prefill", "decode", "detokenizer")]
        yield self._family(GaugeMetricFamily, "twostroke_workers", "Members that are ready.", roles, ["role"])
        for key, (name, text) in WORKER_GAUGES.items():
            rows = [
                ((shown, member.role), member.stats.gauges[key])
                for shown, member in members.items()
                if key in member.stats.gauges
            ]
            yield self._family(GaugeMetricFamily, name, text, rows, ["worker", "role"])

    def _family(
        self, kind: Any, name: str, text: str, rows: Iterable[tuple[Sequence[str], float]], labels: Sequence[str] = ()
    ) -> Metric:
        family = kind(name, text, labels=[*self._labels, *labels])
        for values, value in rows:
            family.add_metric([*self._labels.values(), *values], value)
        return family

    def _histogram(self, name: str, text: str, bounds: Sequence[float] = SECONDS) -> _Histogram:
        self._histograms.append(_Histogram(name, text, bounds))
        return self._histograms[-1]


def _series(totals: Totals[str], key: str) -> dict[str, float]:
    return {name.removeprefix(f"{key}:"): total for name, total in totals.items() if name.startswith(f"{key}:")}


def _lost(role: str) -> str:
    return "routers_lost" if role == "router" else f"lost:{role}"
