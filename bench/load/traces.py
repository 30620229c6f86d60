"""Reads recorded traffic, in the formats of InferenceX's AgentX and of Mooncake.

A trace has no text. A prompt is a length and a list of block ids, and equal ids mean equal content.
"""

import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from twostroke.bench.load.options import MAX_TOKENS
from twostroke.cluster import files, values
from twostroke.cluster.errors import UserError
from twostroke.text.prompt_file import json_values

AGENTX_BLOCK, MOONCAKE_BLOCK = 64, 512  # tokens
MAX_SUBAGENT_DEPTH = 16

_SUFFIXES = (".json", ".jsonl", ".ndjson")
_BLOCKS_KEY = re.compile(rb'(?i)[{,]\s*"\s*hash[-_ ]ids\s*"\s*:')


@dataclass(frozen=True)
class Request:
    """Times are seconds since the trace began."""

    start: float
    end: float
    input_len: int
    output_len: int
    blocks: tuple[int | str, ...]  # they may leave out the prompt's last tokens


@dataclass(frozen=True)
class Agent:
    start: float
    end: float
    steps: tuple["Request | Agent", ...]  # its own requests and its subagents, by their starts

    def requests(self) -> Iterator[Request]:
        for step in self.steps:
            yield from step.requests() if isinstance(step, Agent) else [step]


@dataclass(frozen=True)
class Trace:
    """An AgentX conversation, or one of Mooncake's requests."""

    arrival: float  # seconds
    agent: Agent
    block_size: int
    own_blocks: bool  # whether its ids mean something else in another trace


def is_trace(path: Path) -> bool:
    """A folder, or a file whose opening has block ids. A pipe can be read only once, so it is taken for prompts."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return os.path.isdir(path)
    with path.open("rb") as file:
        return _BLOCKS_KEY.search(file.read(2**20).replace(b"\0", b"")) is not None  # UTF-16 has the zeros


def read_traces(path: Path) -> list[Trace]:
    """From a file, or from a folder's JSON files in the order of their names. Sorted by arrival."""
    members = sorted(filter(_is_json, path.iterdir())) if path.is_dir() else [path]
    traces = [_trace(record, source) for member in members for source, record in _records(member)]
    traces = [trace for trace in traces if any(trace.agent.requests())]
    if not traces:
        raise UserError(f"{path} holds no requests of a trace" if members else f"{path} holds no .json or .jsonl file")
    return sorted(traces, key=lambda trace: trace.arrival)


def _is_json(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES and not path.name.startswith(".") and path.is_file()


def _records(path: Path) -> Iterator[tuple[str, Any]]:
    for line, value in json_values(files.read_text(path), path):
        if isinstance(value, list):
            yield from ((f"{path}, entry {number}", record) for number, record in enumerate(value, start=1))
        else:
            yield f"{path}, line {line}", value


def _trace(record: Any, source: str) -> Trace:
    fields = _fields(record, source)
    conversation = "requests" in fields
    size = _number(int, fields, "block_size", source, AGENTX_BLOCK if conversation else MOONCAKE_BLOCK, low=1)
    if not conversation:
        request = _request(fields, ("input_length", "output_length"), 0.0, 0.0, size, source)
        return Trace(_number(float, fields, "timestamp", source) / 1000, Agent(0.0, 0.0, (request,)), size, False)
    scope = str(fields.get("hash_id_scope", "local")).strip().lower()
    if scope not in ("local", "global"):
        raise UserError(f"{source}: hash_id_scope must be local or global, not {values.shown(scope)}")
    steps = _steps(fields["requests"], None, size, source, 0)
    return Trace(0.0, _agent(steps[0].start if steps else 0.0, steps), size, scope == "local")


def _steps(entries: Any, spawned: float | None, size: int, source: str, depth: int) -> list[Request | Agent]:
    if not isinstance(entries, list):
        raise UserError(f"{source}: requests must be a list, not {values.shown(entries)}")
    if depth > MAX_SUBAGENT_DEPTH:
        raise UserError(f"{source}: subagents are nested more than {MAX_SUBAGENT_DEPTH} deep")
    places = [f"{source}, request {number}" for number in range(1, len(entries) + 1)]
    records = [_fields(entry, place) for entry, place in zip(entries, places, strict=True)]
    starts = [_number(float, fields, "t", place) for fields, place in zip(records, places, strict=True)]
    if spawned and starts and min(starts) < spawned - 0.001:  # older traces count from the subagent's own start
        starts = [spawned + start for start in starts]

    steps: list[Request | Agent] = []
    for index, (fields, place, start) in enumerate(zip(records, places, starts, strict=True)):
        if "requests" in fields or str(fields.get("type")).strip().lower() == "subagent":
            inner = _steps(fields.get("requests", []), start, size, place, depth + 1)
            lasted = _number(float, fields, "duration_ms", place) / 1000 if "duration_ms" in fields else None
            steps.append(_agent(start, inner) if lasted is None else Agent(start, start + lasted, tuple(inner)))
            continue
        end = start + _number(float, fields, "api_time", place, 0.0, low=-math.inf)
        if "api_time" not in fields and index + 1 < len(records) and "think_time" in records[index + 1]:
            pause = _number(float, records[index + 1], "think_time", places[index + 1], low=-math.inf)
            end = starts[index + 1] - max(pause, 0.0)
        steps.append(_request(fields, ("in", "out"), start, max(start, end), size, place))
    return sorted(steps, key=lambda step: step.start)


def _agent(start: float, steps: list[Request | Agent]) -> Agent:
    return Agent(start, max((step.end for step in steps), default=start), tuple(steps))


def _request(
    fields: dict[str, Any], keys: tuple[str, str], start: float, end: float, size: int, source: str
) -> Request:
    input_len, output_len = (_number(int, fields, key, source, high=MAX_TOKENS) for key in keys)
    ids = fields.get("hash_ids", [])
    if not isinstance(ids, list):
        raise UserError(f"{source}: hash_ids must be a list, not {values.shown(ids)}")
    if (len(ids) - 1) * size > input_len:
        problem = f"{len(ids)} hash_ids are too many for {input_len} tokens in blocks of {size}"
        raise UserError(f"{source}: {problem}; give its block_size")
    blocks = ids if set(map(type, ids)) <= {int} else (_block(block, source) for block in ids)
    return Request(start, end, input_len, output_len, tuple(blocks))


def _block(block: Any, source: str) -> int | str:
    if isinstance(block, str):
        return int(block) if re.fullmatch(r"\s*-?[0-9]{1,40}\s*", block) else block
    return block if type(block) is int else values.parse(int, block, f"{source}: each of hash_ids")


def _fields(record: Any, source: str) -> dict[str, Any]:
    return {key: value for key, value in files.normal_mapping(record, source).items() if value not in (None, "")}


def _number(kind: type, fields: dict[str, Any], key: str, source: str, default: Any = None, **bounds: float) -> Any:
    if key not in fields and default is None:
        raise UserError(f"{source} has no `{key}`")
    return values.parse(kind, fields.get(key, default), f"{source}: {key}", **bounds)
