"""Turns outcomes into figures, under the field names of vLLM's serving benchmark."""

import hashlib
import json
import math
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from twostroke.bench.load.stream import Outcome

PERCENTILES = (90, 99, 99.9)


def summarize(outcomes: Sequence[Outcome], goodput_limits: Mapping[str, float]) -> dict[str, Any]:
    """A failed request counts as failed and in the run's duration, and nowhere else."""
    served = [outcome for outcome in outcomes if not outcome.error]
    duration = max(outcome.ended for outcome in outcomes) - min(outcome.sent for outcome in outcomes)
    input_tokens = sum(outcome.prompt_tokens for outcome in served)
    output_tokens = sum(outcome.output_tokens for outcome in served)
    good = sum(_within(outcome, goodput_limits) for outcome in served)
    result: dict[str, Any] = {
        "duration": duration,
        "completed": len(served),
        "failed": len(outcomes) - len(served),
        "failures": dict(Counter(outcome.error for outcome in outcomes if outcome.error).most_common()),
        "total_input_tokens": input_tokens,
        "total_cached_tokens": sum(outcome.cached_tokens for outcome in served),
        "total_output_tokens": output_tokens,
        "request_throughput": len(served) / duration,
        "request_goodput": good / duration if goodput_limits else None,
        "output_throughput": output_tokens / duration,
        "total_token_throughput": (input_tokens + output_tokens) / duration,
        "itl_unit": "chunk",
        "text_sha256": hashlib.sha256(json.dumps([outcome.text for outcome in served]).encode()).hexdigest(),
    }
    result |= _statistics("ttft", [outcome.ttft for outcome in served])
    result |= _statistics("tpot", [outcome.tpot for outcome in served if outcome.tpot is not None])
    result |= _statistics("itl", [gap for outcome in served for gap in outcome.gaps])
    result |= _statistics("e2el", [outcome.latency for outcome in served])
    result |= _statistics("client_wait", [outcome.waited for outcome in served])
    result["median_intvty"] = 1000 / result["median_tpot_ms"] if result["median_tpot_ms"] else None
    paces = sorted(outcome.latency / outcome.output_tokens for outcome in served if outcome.output_tokens)
    result["p90_e2e_norm_intvty"] = 1 / percentile(paces, 90) if paces and paces[0] > 0 else None  # InferenceX's name
    result["cache_hit_rate"] = result["total_cached_tokens"] / input_tokens if input_tokens else None
    return result


def details(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """One entry per request, failed ones too. Times are in seconds."""
    return {
        "input_lens": [outcome.prompt_tokens for outcome in outcomes],
        "output_lens": [0 if outcome.error else outcome.output_tokens for outcome in outcomes],
        "ttfts": [None if outcome.error else outcome.ttft for outcome in outcomes],
        "itls": [[] if outcome.error else outcome.gaps for outcome in outcomes],
        "generated_texts": [outcome.text for outcome in outcomes],
        "errors": [outcome.error or "" for outcome in outcomes],
    }


def speculation(before: Mapping[str, float], after: Mapping[str, float]) -> dict[str, Any]:
    """What the server's draft counters gained over a run."""
    drafts, drafted, accepted = (
        round(after.get(name, 0) - before.get(name, 0))
        for name in (f"vllm:spec_decode_num_{what}_total" for what in ("drafts", "draft_tokens", "accepted_tokens"))
    )
    if drafts <= 0 or drafted <= 0 or accepted < 0:  # no draft, or a restart reset the counters
        return {"spec_decode_acceptance_length": None}
    return {
        "spec_decode_acceptance_length": 1 + accepted / drafts,
        "spec_decode_acceptance_rate": 100 * accepted / drafted,
        "spec_decode_num_drafts": drafts,
        "spec_decode_draft_tokens": drafted,
        "spec_decode_accepted_tokens": accepted,
    }


def percentile(ordered: Sequence[float], percent: float) -> float:
    """Linear between neighbours, as numpy's is."""
    position = (len(ordered) - 1) * percent / 100
    below, above = ordered[math.floor(position)], ordered[math.ceil(position)]
    return below + (above - below) * (position % 1)


def _statistics(metric: str, seconds: Sequence[float]) -> dict[str, float | None]:
    names = [f"{statistic}_{metric}_ms" for statistic in ("mean", "median", "std", *(f"p{p}" for p in PERCENTILES))]
    if not seconds:
        return dict.fromkeys(names)
    ordered = sorted(1000 * value for value in seconds)
    mean = statistics.fmean(ordered)
    deviation = math.sqrt(statistics.fmean([(value - mean) ** 2 for value in ordered]))
    figures = [mean, percentile(ordered, 50), deviation, *(percentile(ordered, p) for p in PERCENTILES)]
    return dict(zip(names, figures, strict=True))


def _within(outcome: Outcome, limits: Mapping[str, float]) -> bool:
    seconds = {"ttft": outcome.ttft, "tpot": outcome.tpot or 0.0, "e2el": outcome.latency}
    return all(1000 * seconds[metric] <= limit for metric, limit in limits.items())
