"""What a benchmark run sends and how. The command line and a sweep's `bench` section both fill this."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, get_args

from twostroke.cluster import files, values
from twostroke.cluster.errors import UserError

GOODPUT_METRICS = ("ttft", "tpot", "e2el")
MAX_COUNT = 10**6
MAX_TOKENS = 10**7

_RANGES = {
    "num_prompts": (1, MAX_COUNT),
    "max_concurrency": (1, MAX_COUNT),
    "request_rate": (1e-6, 1e9),
    "input_len": (1, MAX_TOKENS),
    "output_len": (1, MAX_TOKENS),
    "prefix_len": (0, MAX_TOKENS),
    "range_ratio": (0, 0.99),
    "turns": (1, MAX_COUNT),
    "skip": (0, MAX_COUNT),
    "warmup": (0, MAX_COUNT),
    "top_p": (0, 1),
    "top_k": (-1, 2**31),
    "timeout": (0.001, 1e9),
}


@dataclass(frozen=True)
class Options:
    workload: str = "chat"
    num_prompts: int = 64
    max_concurrency: int | None = None
    request_rate: float | None = None
    input_len: int | None = None  # None: the workload's own
    output_len: int | None = None  # None: a file's own, else 128
    prefix_len: int | None = None
    range_ratio: float = 0.0
    turns: int = 4
    skip: int = 0
    seed: int = 0
    warmup: int = 2
    chat: bool = True
    ignore_eos: bool | None = None  # None: only where the prompts are not natural text
    temperature: float = 0.0
    top_p: float | None = None
    top_k: int | None = None
    extra_body: Mapping[str, Any] = field(default_factory=dict)
    goodput: Mapping[str, float] = field(default_factory=dict)  # limits in milliseconds
    timeout: float = 600.0


_TYPES = {option.name: get_args(option.type) or (option.type,) for option in dataclasses.fields(Options)}


def parse_options(given: Any, source: str = "", base: Options | None = None) -> Options:
    """`base` with the checked entries of `given` laid over it. Without a `source`, errors name flags."""
    entries = files.normal_mapping(given, source)
    values.check_keys(entries, _TYPES, source)
    parsed = {
        name: _parse(name, value, f"{source}: {name}" if source else "--" + name.replace("_", "-"))
        for name, value in entries.items()
        if value is not None
    }
    return dataclasses.replace(base or Options(), **parsed)


def _parse(name: str, value: Any, what: str) -> Any:
    if name == "goodput":
        return _goodput(value, what)
    if name == "extra_body":
        return _extra_body(value, what)
    if name == "request_rate" and str(value).lower() in ("inf", ".inf"):
        return None
    kind = _TYPES[name][0]
    if kind is bool:
        return values.switch(value, what)
    if kind is str:
        return values.text(value, what)
    convert = values.whole_number if kind is int else values.number
    return convert(value, what, *_RANGES.get(name, (0, 2**53)))


def _goodput(value: Any, what: str) -> dict[str, float]:
    if not isinstance(value, dict):
        words = " ".join(map(str, value)) if isinstance(value, list) else str(value)
        value = {
            metric: limit for metric, _, limit in (pair.partition(":") for pair in words.replace(",", " ").split())
        }
    limits = files.normal_mapping(value, what)
    values.check_keys(limits, GOODPUT_METRICS, what)
    return {metric: values.number(limit, f"{what}: {metric}, in ms,", low=0) for metric, limit in limits.items()}


def _extra_body(value: Any, what: str) -> dict[str, Any]:
    body = files.parse_json(value, what) if isinstance(value, str) else value
    if not isinstance(body, dict):
        raise UserError(f"{what} must be an object of request fields, not {values.shown(body)}")
    try:
        json.dumps(body)
    except TypeError as error:
        raise UserError(f"{what} cannot be sent as JSON: {error}") from None
    return body
