"""Prometheus metrics: vLLM's names where vLLM has the metric, and `twostroke_*` for the rest."""

from collections import Counter as Totals
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from twostroke.cluster.messages import Output, Stats
from twostroke.router.core.journal import JournalEntry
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
SECONDS = (0.001, 0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.25, 0.5, 0.75, 1, 2.5, 5, 10, 20, 40, 80, 160, 640, 2560)
TOKENS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))
MEMBERS_REMEMBERED = 8192
POSITIONS = 256
STEP_SIZES = 15  # buckets, from 1 token to 2**14


class Metrics:
    def __init__(self, model_name: str, synthetic: bool = False) -> None:
        self.totals: Totals[str] = Totals()  # they outlive the workers that counted them
        self._labels = {"model_name": model_name, "engine": "0"}
        self._synthetic = synthetic
        self._accepted_per_position: Totals[int] = Totals()
        self._steps_by_size: Totals[int] = Totals()
        self._last_stats: OrderedDict[str, Stats] = OrderedDict()
        self._snapshot: list[Metric] = []
        self._registry = CollectorRegistry()
        self._registry.register(self)  # type: ignore[arg-type]
        ProcessCollector(registry=self._registry)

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
        self._finished = self._counter(
            "vllm:request_success", "Requests that ended.", finished_reason="stop length abort"
        )
        self._failed = self._counter(
            "twostroke_requests_failed",
            "Requests refused or given up.",
            code="queue_full no_worker worker_crashed nan_logits",
        )
        self._restarted = self._counter(
            "twostroke_readmissions",
            "Attempts after the first.",
            reason="worker_lost worker_left lost_message link preempted slow_client",
        )
        self._lost = self._counter(
            "twostroke_workers_lost", "Members that died or fell silent.", role="prefill decode detokenizer"
        )

    def text(self, entry: JournalEntry, text: Output, now: float) -> None:
        self.totals["delivered_tokens"] += len(text.tokens)
        if entry.first_token_at is None:
            entry.first_token_at = now
            self.totals["prompt_tokens"] += len(entry.request.prompt)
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
        self._count(self._finished, text.finish)

    def reserved(self, rest_tokens: int, handed_off: bool) -> None:
        self.totals["rest_tokens"] += max(rest_tokens, 0)
        self.totals["handed_tokens"] += max(rest_tokens, 0) * handed_off

    def aborted(self) -> None:
        self._count(self._finished, "abort")

    def failed(self, code: str) -> None:
        self._count(self._failed, code)

    def restarted(self, reason: str) -> None:
        self._count(self._restarted, reason)

    def lost_member(self, role: str) -> None:
        self._count(self._lost, role)

    def take_stats(self, member: str, stats: Stats) -> None:
        """Add what is new since that member's last report."""
        last = self._last_stats.pop(member, None) or Stats({}, {})
        for name in stats.counters.keys() & COUNTERS:
            self.totals[name] += max(stats.counters[name] - last.counters.get(name, 0), 0)
        _add_growth(self._accepted_per_position, last.accepted_per_position, stats.accepted_per_position)
        _add_growth(self._steps_by_size, last.steps_by_size, stats.steps_by_size)
        self._last_stats[member] = stats
        if len(self._last_stats) > MEMBERS_REMEMBERED:
            self._last_stats.popitem(last=False)

    def render(self, members: dict[str, Member], running: int, waiting: int) -> bytes:
        """`members` are keyed by the names to show."""
        self._snapshot = [*self._counters(), self._step_sizes(), *self._gauges(members, running, waiting)]
        return prometheus_client.generate_latest(self._registry)

    def collect(self) -> Iterable[Metric]:
        return self._snapshot

    def _counters(self) -> Iterator[Metric]:
        for key, (name, text) in COUNTERS.items():
            yield self._family(CounterMetricFamily, name, text, [((), self.totals[key])])
        rows = [((str(position),), total) for position, total in sorted(self._accepted_per_position.items())]
        name = "vllm:spec_decode_num_accepted_tokens_per_pos"
        yield self._family(CounterMetricFamily, name, "Draft tokens accepted, by depth.", rows, ["position"])

    def _step_sizes(self) -> Metric:
        counts = accumulate(self._steps_by_size[size] for size in range(STEP_SIZES))
        buckets = [(str(2.0**size), count) for size, count in enumerate(counts)]
        tokens = self.totals["prompt_tokens_computed"] + self.totals["generation_tokens"]
        family = HistogramMetricFamily("vllm:iteration_tokens_total", "Tokens in a step.", labels=list(self._labels))
        family.add_metric(list(self._labels.values()), [*buckets, ("+Inf", self._steps_by_size.total())], tokens)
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

    def _histogram(self, name: str, text: str, buckets: Sequence[float] = SECONDS) -> Histogram:
        histogram = Histogram(f"vllm:{name}", text, list(self._labels), buckets=buckets, registry=self._registry)
        return histogram.labels(**self._labels)

    def _counter(self, name: str, text: str, **label: str) -> Counter:
        """`label` is one more label, with the values that are exported even before they occur."""
        ((label_name, values),) = label.items()
        counter = Counter(name, text, [*self._labels, label_name], registry=self._registry)
        for value in values.split():
            counter.labels(*self._labels.values(), value)
        return counter

    def _count(self, counter: Counter, label: str) -> None:
        counter.labels(*self._labels.values(), label).inc()


def _add_growth(totals: Totals[int], before: list[int], now: list[int]) -> None:
    for index, count in enumerate(now[:POSITIONS]):
        totals[index] += max(count - (before[index] if index < len(before) else 0), 0)
