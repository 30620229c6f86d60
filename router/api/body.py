"""The parse step: from a request's bytes, within the limits, to a validated body."""

import asyncio
import difflib
import json
import re
from typing import Any, TypeVar

import pydantic_core
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from starlette.requests import ClientDisconnect, Request

from twostroke.router.api import limits
from twostroke.router.api.errors import ApiError, invalid

# Other servers act on these, so ignoring one would give a wrong answer.
_NEUTRAL_WHEN_EMPTY = (
    "allowed_token_ids", "audio", "bad_words", "chat_template", "container", "documents", "dry_multiplier",
    "early_stopping", "echo", "functions", "grammar", "guided_grammar", "guided_whitespace_pattern", "json_schema",
    "logits_processors", "logprobs", "lora_path", "mcp_servers", "mirostat", "moderation", "no_repeat_ngram_size",
    "prompt_embeds", "regex", "return_tokens_as_token_ids", "structural_tag", "suffix", "tools", "top_a",
    "top_logprobs", "truncate_prompt_tokens", "use_beam_search", "web_search_options", "xtc_probability",
)  # fmt: skip
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(_NEUTRAL_WHEN_EMPTY, (False, "", [], {})),
    **dict.fromkeys(("length_penalty", "num_beams", "repeat_penalty", "tfs_z", "typical_p"), (1,)),
    "function_call": ("none", "auto"),
    "include_reasoning": (True,),
    "modalities": (["text"], []),
    "prompt_logprobs": (),
    "tool_choice": ("none", "auto"),
}

# Hints and labels, which don't change an answer.
_HARMLESS = (
    "cache_control", "cache_prompt", "metadata", "prediction", "priority", "prompt_cache_key", "prompt_cache_options",
    "prompt_cache_retention", "request_id", "safety_identifier", "service_tier", "store", "user", "verbosity",
)  # fmt: skip


class Schema(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {key: item for key, item in at_most(limits.FIELDS, value).items() if item is not None}


class RequestBody(Schema):
    model: str | None = None


Body = TypeVar("Body", bound=RequestBody)


def at_most(most: int, value: Any) -> Any:
    """pydantic would first check every entry of an object, and make an error of each."""
    if isinstance(value, dict) and len(value) > most:
        raise ValueError(f"at most {most} entries are allowed")
    return value


def whole_number(value: Any) -> Any:
    """JSON doesn't tell 5 from 5.0, so both are integers."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


async def read_body(request: Request, max_bytes: int) -> bytes:
    # A page on another site can post a form without asking. It can't post JSON, unless CORS lets it.
    if "origin" in request.headers and not request.headers.get("content-type", "").lower().startswith(
        "application/json"
    ):
        raise ApiError("a browser must send Content-Type: application/json", status=415, code="unsupported_media_type")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise _too_large(max_bytes)
    body = bytearray()
    try:
        async with asyncio.timeout(limits.BODY_SECONDS) as timeout:
            async for chunk in request.stream():
                body += chunk
                if len(body) > max_bytes:
                    raise _too_large(max_bytes)
                timeout.reschedule(asyncio.get_running_loop().time() + limits.BODY_SECONDS)
    except (TimeoutError, ClientDisconnect):
        raise ApiError("the body did not arrive in full", status=408, code="request_timeout") from None
    return bytes(body)


def _too_large(max_bytes: int) -> ApiError:
    return ApiError(f"the body is larger than the limit of {max_bytes:,} bytes", status=413, code="body_too_large")


def parse_body(schema: type[Body], data: bytes) -> tuple[Body, list[str]]:
    """Return the body, and the names of the unknown fields that were ignored."""
    fields = _parse_json(data)
    ignored = _check_other_fields(schema, fields)
    return validate(schema, fields), ignored


def _parse_json(body: bytes) -> dict[str, Any]:
    # Parsing holds the interpreter's lock, and so stalls every stream: bound its cost first.
    if sum(body.count(mark) for mark in (b",", b"[", b"{")) > limits.JSON_VALUES:
        raise ApiError(f"the body has more than {limits.JSON_VALUES:,} JSON values", status=413, code="body_too_large")
    try:
        encoding = json.detect_encoding(body)
        value = pydantic_core.from_json(body if encoding == "utf-8" else body.decode(encoding), allow_inf_nan=False)
    except ValueError as error:
        problem = f"nested more than {limits.NESTING} deep" if "recursion" in str(error) else f"not valid JSON: {error}"
        raise ApiError(f"the body is {problem}", code="invalid_json") from None
    if not isinstance(value, dict):
        raise ApiError("the body must be a JSON object", code="invalid_json")
    for name, field in value.items():
        if is_too_deep(field):
            raise invalid(name, f"nested more than {limits.NESTING} deep")
    return value


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(limits.NESTING + 1):
        containers = [item.values() if type(item) is dict else item for item in level if type(item) in (dict, list)]
        if not containers:
            return False
        level = [item for container in containers for item in container]
    return True


def _check_other_fields(schema: type[BaseModel], body: dict[str, Any]) -> list[str]:
    """Refuse what is unsupported or looks like a typing mistake, and return the names of the unknown rest."""
    known = schema.model_fields
    others = [name for name, value in body.items() if name not in known and name not in _HARMLESS and value is not None]
    if len(others) > limits.UNKNOWN_FIELDS:
        raise ApiError(f"the body has more than {limits.UNKNOWN_FIELDS} unknown fields", code="unknown_parameter")
    unknown = []
    for name in others:
        if name in _NEUTRAL_VALUES:
            if body[name] not in _NEUTRAL_VALUES[name]:
                raise invalid(name, "not supported on this route; leave it out", "unsupported_parameter")
            continue
        plain = re.sub(r"[^\w.-]", "?", name[:64], flags=re.ASCII)  # it goes into a header and a log
        meant = difflib.get_close_matches(plain.lower(), known, n=1, cutoff=0.83)
        if meant and meant[0] not in body:
            raise invalid(name, f"unknown parameter; did you mean {meant[0]}?", "unknown_parameter")
        unknown.append(plain)
    return unknown


def validate(schema: type[Body], value: dict[str, Any]) -> Body:
    try:
        return schema.model_validate(value)
    except ValidationError as failure:
        errors = failure.errors(include_url=False, include_context=False, include_input=False)
    # A union fails once for each of its members. The member that got furthest is the one that the client meant.
    located = [(_path(value, error["loc"], error["type"] == "missing"), error) for error in errors]
    path, error = max(located, key=lambda pair: (len(pair[0]), not pair[1]["type"].endswith("_type")))
    param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).removeprefix(".")
    problem = error["msg"].removeprefix("Value error, ")
    raise invalid(param or "body", problem, "missing_parameter" if error["type"] == "missing" else "invalid_value")


def _path(value: Any, location: tuple[int | str, ...], missing: bool) -> list[int | str]:
    """The keys and indices in a pydantic location, without the names of union members."""
    path: list[int | str] = []
    for part in location[:-1] if missing else location:
        if (isinstance(value, dict) and part in value) or (isinstance(value, list) and isinstance(part, int)):
            path.append(part)
            value = value[part]  # type: ignore[index]
    return [*path, location[-1]] if missing else path
