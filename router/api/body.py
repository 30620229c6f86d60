"""The parse step: from a request's bytes, within the limits, to a validated body."""

import asyncio
import difflib
import json
import re
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Annotated, Any, ClassVar, TypeVar

import pydantic_core
from pydantic import AfterValidator, BaseModel, ConfigDict, PrivateAttr, ValidationError, model_validator
from pydantic.json_schema import SkipJsonSchema
from starlette.requests import ClientDisconnect, Request

from twostroke.router.api import limits
from twostroke.router.api.errors import ApiError, invalid
from twostroke.router.api.store.backend import Section, StoredResponse

_CONTAINERS = (dict, list)
_NOT_MARKS = bytes(set(range(256)) - set(b'",[{'))
_EMPTY: tuple[Any, ...] = (False, "", [], {})
_NOT_SUPPORTED = "not supported on this route; leave it out"

# Other servers act on these, so ignoring one would give a wrong answer.
_NEUTRAL_WHEN_EMPTY = (
    "allowed_token_ids", "audio", "bad_words", "chat_template", "compaction", "container", "documents",
    "dry_multiplier", "early_stopping", "echo", "functions", "grammar", "guided_whitespace_pattern",
    "json_schema", "logits_processors", "logprob_token_ids", "logprobs", "lora_path", "mcp_servers", "mirostat",
    "moderation", "no_repeat_ngram_size", "prompt_embeds", "regex", "repetition_detection", "return_prompt_text",
    "return_tokens_as_token_ids", "structural_tag", "suffix", "thread", "tools", "top_a", "top_logprobs",
    "truncate_prompt_tokens", "use_beam_search", "watermarking", "xtc_probability",
)  # fmt: skip
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(_NEUTRAL_WHEN_EMPTY, _EMPTY),
    **dict.fromkeys(("length_penalty", "num_beams", "repeat_penalty", "tfs_z", "typical_p"), (1,)),
    "function_call": ("none", "auto"),
    "include_reasoning": (True,),
    "modalities": (["text"], []),
    "prompt_logprobs": (),
    "reasoning_format": ("auto", "deepseek", "parsed"),
    "resumption": ({"type": "disabled"},),
    "thinking_token_budget": (-1,),
    "tool_choice": ("none", "auto"),
    "web_search_options": (False, "", []),  # an empty object asks for a search with the defaults
}

# Hints, labels, billing, and options of what is refused anyway. None changes an answer.
_HARMLESS = frozenset((
    "billing_policy", "cache_control", "cache_prompt", "diagnostics", "fallback_credit_token", "fallbacks",
    "guided_decoding_backend", "inference_geo", "media_io_kwargs", "metadata", "mm_processor_kwargs", "prediction",
    "priority", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "request_id", "return_mm_kwargs",
    "return_token_offsets", "routed_experts_prompt_start", "safety_identifier", "server_timeout_minutes",
    "service_tier", "session_id", "spaces_between_special_tokens", "speed", "store", "stream_interval",
    "truncation_side", "user", "verbosity",
))  # fmt: skip


def _refuse_unless_empty(value: Any) -> None:
    if value not in _EMPTY:
        raise pydantic_core.PydanticCustomError("unsupported_parameter", _NOT_SUPPORTED)


# The same refusal, for a field of a nested object.
Unsupported = SkipJsonSchema[Annotated[Any, AfterValidator(_refuse_unless_empty)]]


class Part(BaseModel):
    """A body may hold a hundred thousand of these, so validating one calls no Python."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class Query(Part):
    """The parameters in a URL, which are all text."""

    model_config = ConfigDict(strict=False)


class Schema(Part):
    @model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {key: item for key, item in at_most(limits.FIELDS, value).items() if item is not None}


class RequestBody(Schema):
    model: str | None = None

    harmless: ClassVar[frozenset[str]] = _HARMLESS
    _stored: Mapping[str, StoredResponse] = PrivateAttr(default_factory=dict)

    def references(self) -> dict[str, tuple[Section, ...]]:
        """The ids of the stored responses that it names, and what it needs of each."""
        return {}

    @property
    def stored(self) -> Mapping[str, StoredResponse]:
        """Those of them that were found."""
        return self._stored

    def attach(self, stored: Mapping[str, StoredResponse]) -> None:
        self._stored = stored

    def skipped(self) -> Iterable[str]:
        """Names for what it holds that is not acted on, beside its unknown fields."""
        return ()


Body = TypeVar("Body", bound=RequestBody)
Validated = TypeVar("Validated", bound=Part)


def at_most(most: int, value: Any) -> Any:
    """pydantic would first check every entry of an object, and make an error of each."""
    if isinstance(value, dict) and len(value) > most:
        raise ValueError(f"at most {most} entries are allowed")
    return value


def whole_number(value: Any) -> Any:
    """JSON doesn't tell 5 from 5.0, so both are integers."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def refuse_forms(request: Request) -> None:
    """A page on another site can post a form without asking. It can't post JSON, unless CORS lets it."""
    is_json = request.headers.get("content-type", "").lower().startswith("application/json")
    if "origin" in request.headers and not is_json:
        raise ApiError("a browser must send Content-Type: application/json", status=415, code="unsupported_media_type")


async def read_body(request: Request, max_bytes: int) -> bytes:
    refuse_forms(request)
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
    body = validate(schema, fields)
    return body, [*ignored, *body.skipped()]


def parse_query(schema: type[Validated], request: Request) -> Validated:
    return validate(schema, dict(request.query_params))


def _parse_json(body: bytes) -> dict[str, Any]:
    try:
        if (encoding := json.detect_encoding(body)) != "utf-8":
            body = body.decode(encoding).encode()
        _check_counts(body)
        value = pydantic_core.from_json(body, allow_inf_nan=False)
    except ValueError as error:
        problem = f"nested more than {limits.NESTING} deep" if "recursion" in str(error) else f"not valid JSON: {error}"
        raise ApiError(f"the body is {problem}", code="invalid_json") from None
    if not isinstance(value, dict):
        raise ApiError("the body must be a JSON object", code="invalid_json")
    for name, field in value.items():
        if type(field) in _CONTAINERS and is_too_deep(field):
            raise invalid(name, f"nested more than {limits.NESTING} deep")
    return value


def _check_counts(body: bytes) -> None:
    """Parsing holds the interpreter's lock, and so stalls every stream: bound its cost first."""
    if len(body) <= limits.JSON_CONTAINERS:
        return
    marks = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_MARKS)
    _check_count(marks.count(b'"') // 2, limits.JSON_STRINGS, "strings, keys included")
    marks = b"".join(marks.replace(b'""', b"").split(b'"')[::2])  # those outside strings
    _check_count(len(marks), limits.JSON_VALUES, "JSON values")
    _check_count(len(marks) - marks.count(b","), limits.JSON_CONTAINERS, "objects and arrays")


def _check_count(count: int, most: int, what: str) -> None:
    if count > most:
        raise ApiError(f"the body has more than {most:,} {what}", status=413, code="body_too_large")


def is_too_deep(value: Any) -> bool:
    level = [value] if type(value) in _CONTAINERS else []
    for _ in range(limits.NESTING):
        members = chain.from_iterable(item.values() if type(item) is dict else item for item in level)
        if not (level := [item for item in members if type(item) in _CONTAINERS]):
            return False
    return True


def _check_other_fields(schema: type[RequestBody], body: dict[str, Any]) -> list[str]:
    """Refuse what is unsupported or looks like a typing mistake, and return the names of the unknown rest."""
    known, harmless = schema.model_fields, schema.harmless
    others = [name for name, value in body.items() if name not in known and name not in harmless and value is not None]
    if len(others) > limits.UNKNOWN_FIELDS:
        raise ApiError(f"the body has more than {limits.UNKNOWN_FIELDS} unknown fields", code="unknown_parameter")
    unknown = []
    for name in others:
        if name in _NEUTRAL_VALUES:
            if body[name] not in _NEUTRAL_VALUES[name]:
                raise invalid(name, _NOT_SUPPORTED, "unsupported_parameter")
            continue
        plain = re.sub(r"[^\w.-]", "?", name[:64], flags=re.ASCII)  # it goes into a header and a log
        meant = difflib.get_close_matches(plain.lower(), known, n=1, cutoff=0.83)
        if meant and meant[0] not in body:
            raise invalid(name, f"unknown parameter; did you mean {meant[0]}?", "unknown_parameter")
        unknown.append(plain)
    return unknown


def validate(schema: type[Validated], value: dict[str, Any]) -> Validated:
    try:
        return schema.model_validate(value)
    except ValidationError as failure:
        errors = failure.errors(include_url=False, include_context=False)
    # A union fails once for each of its members. The member that got furthest is the one that the client meant.
    located = [(_path(value, error["loc"], error["type"] == "missing"), error) for error in errors]
    path, error = max(located, key=lambda pair: (len(pair[0]), not pair[1]["type"].endswith("_type")))
    param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).removeprefix(".")
    problem = error["msg"].removeprefix("Value error, ")
    if error["type"] == "literal_error" and isinstance(error["input"], str):
        problem += f", not {error['input'][:64]!r}"
    codes = {"missing": "missing_parameter", "unsupported_parameter": "unsupported_parameter"}
    raise invalid(param or "body", problem, codes.get(error["type"], "invalid_value"))


def _path(value: Any, location: tuple[int | str, ...], missing: bool) -> list[int | str]:
    """The keys and indices in a pydantic location, without the names of union members."""
    path: list[int | str] = []
    for part in location[:-1] if missing else location:
        if (isinstance(value, dict) and part in value) or (isinstance(value, list) and isinstance(part, int)):
            path.append(part)
            value = value[part]  # type: ignore[index]
    return [*path, location[-1]] if missing else path
