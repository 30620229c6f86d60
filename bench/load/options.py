"""What a benchmark run sends and how. The command line and a sweep's `bench` section both fill this."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from twostroke.cluster import files, values
from twostroke.cluster.errors import UserError
from twostroke.cluster.values import bounded

GOODPUT_METRICS = ("ttft", "tpot", "e2el")
MAX_COUNT = 10**6
MAX_TOKENS = 10**7
TRACE_OPTIONS = ("scale", "time_scale", "duration")


def _request_rate(value: Any, what: str) -> float | None:
    return None if str(value).lower() in ("inf", ".inf") else values.parse(float, value, what, 1e-6, 1e9)


def _scale(value: Any, what: str) -> float:
    above, slash, below = str(value).partition("/")
    ratio = values.parse(float, above, what) / values.parse(float, below, what, low=1) if slash else value
    return float(values.parse(float, ratio, what, 1e-6, 1))


def _goodput(value: Any, what: str) -> dict[str, float]:
    if not isinstance(value, dict):
        words = " ".join(map(str, value)) if isinstance(value, list) else str(value)
        value = dict(pair.partition(":")[::2] for pair in words.replace(",", " ").split())
    limits = files.normal_mapping(value, what)
    values.check_keys(limits, GOODPUT_METRICS, what)
    return {metric: values.parse(float, limit, f"{what}: {metric}, in ms,") for metric, limit in limits.items()}


def _extra_body(value: Any, what: str) -> dict[str, Any]:
    body = files.parse_json(value, what) if isinstance(value, str) else value
    if not isinstance(body, dict):
        raise UserError(f"{what} must be an object of request fields, not {values.shown(body)}")
    try:
        json.dumps(body)
    except TypeError as error:
        raise UserError(f"{what} cannot be sent as JSON: {error}") from None
    return body


@dataclass(frozen=True)
class BenchOptions:
    workload: str = "chat"
    num_prompts: int = bounded(64, 1, MAX_COUNT)
    max_concurrency: int | None = bounded(None, 1, MAX_COUNT)
    request_rate: float | None = field(default=None, metadata={"parse": _request_rate})
    input_len: int | None = bounded(None, 1, MAX_TOKENS)  # None: the workload's own
    output_len: int | None = bounded(None, 1, MAX_TOKENS)  # None: a file's own, else 128
    prefix_len: int | None = bounded(None, 0, MAX_TOKENS)
    range_ratio: float = bounded(0.0, 0, 0.99)
    turns: int = bounded(4, 1, MAX_COUNT)
    skip: int = bounded(0, 0, MAX_COUNT)
    seed: int = 0
    warmup: int = bounded(2, 0, MAX_COUNT)
    chat: bool = True
    ignore_eos: bool | None = None  # None: only where the prompts are not natural text
    temperature: float = 0.0
    top_p: float | None = bounded(None, 0, 1)
    top_k: int | None = bounded(None, -1, 2**31)
    extra_body: Mapping[str, Any] = field(default_factory=dict, metadata={"parse": _extra_body})
    goodput: Mapping[str, float] = field(default_factory=dict, metadata={"parse": _goodput})  # limits in milliseconds
    timeout: float = bounded(600.0, 0.001, 1e9)
    scale: float = field(default=1.0, metadata={"parse": _scale})  # of a trace's lengths
    time_scale: float = bounded(1.0, 0, 1e6)  # of its pauses
    duration: float | None = bounded(None, 0.001, 1e9)  # seconds after which no more of it is sent

    def recorded(self) -> dict[str, Any]:
        """The trace options appear only where they are set, since a sweep's file names are made from this."""
        unset = {name for name in TRACE_OPTIONS if getattr(self, name) == getattr(BenchOptions, name)}
        return {name: value for name, value in dataclasses.asdict(self).items() if name not in unset}


def parse_options(given: Any, source: str = "") -> BenchOptions:
    """Without a `source`, errors name flags."""
    return BenchOptions(**values.parse_fields(BenchOptions, given, source))
