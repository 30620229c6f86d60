"""GET /openapi.json: FastAPI generates it from the types that requests are parsed into and responses are built of."""

import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fastapi.openapi.constants import REF_TEMPLATE
from fastapi.openapi.utils import get_openapi
from fastapi.routing import APIRoute
from pydantic import TypeAdapter
from starlette.requests import Request
from starlette.responses import Response

from twostroke.router.api.body import Query, RequestBody
from twostroke.router.api.errors import ErrorBody

_FAILURES = {
    400: "The request is invalid, or can never fit",
    401: "The API key is missing or wrong",
    404: "No such model or response",
    408: "The body did not arrive in time",
    413: "The body is too large",
    415: "A browser sent something other than JSON",
    429: "The queue or the response store is full; see Retry-After",
    500: "The request crashed its workers",
    503: "No worker is available, the response store is down, or the server is shutting down",
}


@dataclass(frozen=True)
class Endpoint:
    path: str
    summary: str
    handle: Callable[[Request], Awaitable[Response]]
    response: Any  # the type of a JSON body, or the media type of a text
    failures: Sequence[int] = tuple(_FAILURES)
    schema: type[RequestBody] | None = None  # of a POST's body
    event: Any = None  # the type of the JSON in a stream's events
    method: str = "GET"
    query: type[Query] | None = None


def describe(endpoints: Sequence[Endpoint], model_names: Sequence[str]) -> dict[str, Any]:
    description = get_openapi(title="twostroke", version="1", routes=[_api_route(endpoint) for endpoint in endpoints])
    paths, schemas = description["paths"], description["components"]["schemas"]
    in_paths = {"model": {"enum": list(model_names)}, "response_id": {"type": "string", "pattern": "^resp_[0-9a-f]+$"}}
    for endpoint in endpoints:
        path = paths[endpoint.path.replace(":path", "")]
        operation = path[endpoint.method.lower()]
        for name in re.findall(r"\{(\w+)", endpoint.path):  # one at most
            path["parameters"] = [{"name": name, "in": "path", "required": True, "schema": in_paths[name]}]
        if endpoint.query:
            fields = endpoint.query.model_json_schema()["properties"]
            operation["parameters"] = [{"name": name, "in": "query", "schema": fields[name]} for name in fields]
        responses = operation["responses"]
        if endpoint.schema is not None:
            schemas[endpoint.schema.__name__]["properties"]["model"] = {"enum": [*model_names, None]}
            del responses["422"]  # FastAPI's answer to an invalid body, for which ours is a 400
        if endpoint.event is not None:  # FastAPI knows no route that streams only on request
            payload = TypeAdapter(endpoint.event).json_schema(ref_template=REF_TEMPLATE, mode="serialization")
            schemas |= payload.pop("$defs") | schemas
            data = {"type": "string", "contentSchema": payload}
            event = {"type": "object", "properties": {"event": {"type": "string"}, "data": data}}
            responses["200"]["content"]["text/event-stream"] = {"schema": event}
    del schemas["HTTPValidationError"], schemas["ValidationError"]
    description["components"]["securitySchemes"] = {"bearer": {"type": "http", "scheme": "bearer"}}
    return description | {"security": [{}, {"bearer": []}]}


def _api_route(endpoint: Endpoint) -> APIRoute:
    """A route that is only described. If it were served, FastAPI would parse its bodies on the event loop."""

    def get() -> None: ...

    def post(body: Any) -> None: ...

    post.__annotations__["body"] = endpoint.schema
    success: dict[str, Any] = {"model": endpoint.response}
    if isinstance(endpoint.response, str):
        success = {"content": {endpoint.response: {"schema": {"type": "string"}}}}
    responses: dict[int | str, dict[str, Any]] = {200: {"description": "Success"} | success}
    for status in endpoint.failures:
        responses[status] = {"description": _FAILURES[status], "model": ErrorBody}
    return APIRoute(
        endpoint.path,
        get if endpoint.schema is None else post,
        methods=[endpoint.method],
        summary=endpoint.summary,
        response_class=Response,  # it has no media type, so that each response names its own
        responses=responses,
        openapi_extra=None if 401 in endpoint.failures else {"security": []},
    )
