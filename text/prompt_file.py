"""Reads a file of prompts: plain text, JSON Lines or JSON, with ShareGPT's and OpenAI's conversations."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from twostroke.cluster import files, values
from twostroke.cluster.errors import UserError

Message = dict[str, str]

_PROMPT_KEYS = ("messages", "conversations", "conversation", "turns", "prompt", "question", "instruction", "text")
_LENGTH_KEYS = ("max_tokens", "max_completion_tokens", "output_tokens", "output_len")
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "model"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "observation"), "tool"),
}


@dataclass(frozen=True)
class FilePrompt:
    messages: tuple[Message, ...]  # ends with a turn for the model to answer
    max_tokens: int | None = None
    answer: str | None = None  # what an accuracy check expects


def read_prompts(path: str | Path) -> list[FilePrompt]:
    """A ShareGPT conversation gives its first question; `messages` are kept up to the last one."""
    prompts = [prompt for source, record in _records(Path(path)) if (prompt := _prompt(record, source))]
    if not prompts:
        raise UserError(f"{path} holds no prompts")
    return prompts


def _records(path: Path) -> Iterator[tuple[str, Any]]:
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv", ".yaml", ".yml"):
        raise UserError(f"{path}: prompts are read from plain text (one a line), JSON Lines or JSON, not {suffix}")
    text = files.read_text(path)
    named_json = suffix in (".json", ".jsonl", ".ndjson")
    if named_json or re.match(r'\s*(\[\s*[\[{"]|\{\s*")', text):
        for line, value in json_values(text, path):
            for place, record in _unwrap(value):
                yield f"{path}, {place or f'line {line}'}", record
    else:
        for number, record in enumerate(text.split("\n"), start=1):
            yield f"{path}, line {number}", record.strip()


def json_values(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """Every JSON value with its line, however the values are laid out: one a line, indented, or one in all."""
    decoder, gap = json.JSONDecoder(strict=False), re.compile(r"(?:[\s,\ufeff]|(?:#|//|```).*)*")
    start = end = 0
    line = 1
    while (skipped := gap.match(text, end)) and skipped.end() < len(text):
        line += text.count("\n", start, skipped.end())
        start = skipped.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except ValueError as error:
            raise UserError(f"{path} is not valid JSON: {error}") from None
        except RecursionError:
            raise UserError(f"{path}, line {line}, is nested too deep") from None
        yield line, value


def _unwrap(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and not any(files.normal_key(key) in _PROMPT_KEYS for key in value):
        lists = [item for item in value.values() if isinstance(item, list)]
        value = lists[0] if len(lists) == 1 else value  # {"prompts": [...]}
    if isinstance(value, list) and not (value and _is_message(value[0])):
        yield from ((f"entry {number}", record) for number, record in enumerate(value, start=1))
    else:
        yield "", value


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and any(files.normal_key(key) in ("role", "from") for key in value)


def _prompt(record: Any, source: str) -> FilePrompt | None:
    """None for a record with nothing to answer, of which ShareGPT has many."""
    if isinstance(record, str | list):
        record = {"prompt": record}
    if not isinstance(record, dict):
        raise UserError(f"{source}: expected a prompt or an object, not {values.shown(record)}")
    fields = {key: value for key, value in files.normal_mapping(record, source).items() if value is not None}
    key = next((key for key in _PROMPT_KEYS if key in fields), None)
    if key is None:
        raise UserError(f"{source} has no prompt under any of these keys: {', '.join(_PROMPT_KEYS)}")

    turns = fields[key] if isinstance(fields[key], list) else [fields[key]]
    messages = [_message(turn, source) for turn in turns]
    if key == "instruction" and messages and fields.get("input"):  # Alpaca's format
        messages[0]["content"] += "\n\n" + _content(fields["input"], source)
    questions = [i for i, turn in enumerate(messages) if turn["role"] in ("user", "tool") and turn["content"].strip()]
    if not questions:
        return None
    if key in ("messages", "prompt"):
        messages = messages[: questions[-1] + 1]
    else:
        messages = [turn for turn in messages[: questions[0] + 1] if turn["role"] != "assistant"]
    if fields.get("system") and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": _content(fields["system"], source)})

    lengths = (values.parse(int, fields[key], f"{source}: {key}", low=1) for key in _LENGTH_KEYS if key in fields)
    answer = str(fields["answer"]) if isinstance(fields.get("answer"), str | int | float) else None
    return FilePrompt(tuple(messages), next(lengths, None), answer)


def _message(turn: Any, source: str) -> Message:
    if isinstance(turn, str):
        return {"role": "user", "content": _content(turn, source)}
    if not _is_message(turn):
        raise UserError(f"{source}: expected text, or a message with a role, not {values.shown(turn)}")
    fields = files.normal_mapping(turn, source)
    speaker = fields.get("role", fields.get("from"))
    role = _ROLES.get(str(speaker).strip().lower())
    if role is None:
        raise UserError(f"{source}: unknown role {values.shown(speaker)}")
    if "content" not in fields and "value" not in fields and role != "assistant":
        raise UserError(f"{source}: a {role} message has no content")
    return {"role": role, "content": _content(fields.get("content", fields.get("value")) or "", source)}


def _content(content: Any, source: str) -> str:
    if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
        content = "\n".join(str(part["text"]) for part in content)
    if not isinstance(content, str):
        raise UserError(f"{source}: a message must be text, not {values.shown(content)}")
    return content.encode("utf-8", "replace").decode()  # scraped files hold halves of surrogate pairs
