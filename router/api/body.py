"""Reads a request's JSON body, within the limits, into a pydantic model."""

import asyncio
import json
from typing import Any, TypeVar

import pydantic_core
from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect, Request

from twostroke.router.api import limits
from twostroke.router.api.errors import ApiError, invalid

Body = TypeVar("Body", bound=BaseModel)


async def read_body(request: Request, max_bytes: int) -> bytes:
    # A page on another site can post a form without asking. It can't post JSON, unless CORS lets it.
    if "origin" in request.headers and not request.headers.get("content-type", "").lower().startswith(
        "application/json"
    ):
        raise ApiError("a browser must send Content-Type: application/json", status=415, code="unsupported_media_type")
    too_large = ApiError(f"the body is larger than the limit of {max_bytes:,} bytes", status=413, code="body_too_large")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(limits.BODY_SECONDS) as timeout:
            async for chunk in request.stream():
                body += chunk
                if len(body) > max_bytes:
                    raise too_large
                timeout.reschedule(asyncio.get_running_loop().time() + limits.BODY_SECONDS)
    except (TimeoutError, ClientDisconnect):
        raise ApiError("the body did not arrive in full", status=408, code="request_timeout") from None
    return bytes(body)


def parse_body(body: bytes) -> dict[str, Any]:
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
