"""GET /openapi.json: FastAPI generates it from the types that requests are parsed into and responses are built of."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fastapi.openapi.constants import REF_TEMPLATE
from fastapi.openapi.utils import get_openapi
from fastapi.routing import APIRoute
from pydantic import TypeAdapter
from starlette.requests import Request
from starlette.responses import Response

from twostroke.router.api.body import RequestBody
from twostroke.router.api.errors import ErrorBody

_FAILURES = {
    400: "The request is invalid, or can never fit",
    401: "The API key is missing or wrong",
    404: "No such model",
    408: "The body did not arrive in time",
    413: "The body is too large",
    415: "A browser sent something other than JSON",
    429: "The queue is full; see Retry-After",
    500: "The request crashed its workers",
    503: "No worker is available, or the server is shutting down",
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

    @property
    def method(self) -> str:
        return "GET" if self.schema is None else "POST"


def describe(endpoints: Sequence[Endpoint], model_name: str) -> dict[str, Any]:
    description = get_openapi(title="twostroke", version="1", routes=[_api_route(endpoint) for endpoint in endpoints])
    paths, schemas = description["paths"], description["components"]["schemas"]
    for endpoint in endpoints:
        if endpoint.schema is None:
            continue
        schemas[endpoint.schema.__name__]["properties"]["model"] = {"enum": [model_name, None]}
        responses = paths[endpoint.path]["post"]["responses"]
        del responses["422"]  # FastAPI's answer to an invalid body, for which ours is a 400
        if endpoint.event is not None:  # FastAPI knows no route that streams only on request
            payload = TypeAdapter(endpoint.event).json_schema(ref_template=REF_TEMPLATE, mode="serialization")
            schemas |= payload.pop("$defs") | schemas
            data = {"type": "string", "contentSchema": payload}
            event = {"type": "object", "properties": {"event": {"type": "string"}, "data": data}}
            responses["200"]["content"]["text/event-stream"] = {"schema": event}
    del schemas["HTTPValidationError"], schemas["ValidationError"]
    model = {"name": "model", "in": "path", "required": True, "schema": {"enum": [model_name]}}
    paths["/v1/models/{model}"]["parameters"] = [model]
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
