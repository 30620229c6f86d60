"""The HTTP routes."""

import asyncio
import importlib.metadata
from functools import cache, partial
from typing import Any, Literal

from fastapi import FastAPI
from pydantic import ConfigDict
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp
from typing_extensions import TypedDict

from twostroke.router.api.access import RequireKey
from twostroke.router.api.anthropic.messages import (
    AnthropicMessage,
    MessageEvent,
    MessagesWriter,
    TokenCount,
    count_tokens,
    prepare_messages,
)
from twostroke.router.api.anthropic.protocol import CountTokensRequest, MessagesRequest
from twostroke.router.api.body import Query, parse_query, refuse_forms
from twostroke.router.api.chat.format import ChatFormat
from twostroke.router.api.chat.prompt import prepare_chat
from twostroke.router.api.chat.protocol import ChatRequest
from twostroke.router.api.connection import id_headers
from twostroke.router.api.errors import ApiError, ErrorBody, error_response
from twostroke.router.api.handler import GenerationRoute, PostHandler, TokenizerRoute
from twostroke.router.api.openai.chat_completions import ChatCompletion, ChatCompletionChunk, ChatWriter
from twostroke.router.api.openai.completions import (
    CompletionRequest,
    CompletionWriter,
    TextCompletion,
    TextCompletionChunk,
    prepare_completion,
)
from twostroke.router.api.openai.models import ModelCard, ModelList, model_card
from twostroke.router.api.openai.responses.output import (
    DeletedResponse,
    InputItemList,
    InputTokenCount,
    ResponseObject,
    StreamedEvent,
)
from twostroke.router.api.openai.responses.prepare import count_input_tokens, prepare_response
from twostroke.router.api.openai.responses.protocol import InputTokensRequest, ResponsesRequest
from twostroke.router.api.openai.responses.stored import ItemsQuery, RetrieveQuery, StoredResponses
from twostroke.router.api.openai.responses.writer import ResponsesWriter
from twostroke.router.api.openai.tokenize import (
    DetokenizeRequest,
    DetokenizeResponse,
    TokenizeRequest,
    TokenizeResponse,
    detokenize,
    tokenize,
)
from twostroke.router.api.openapi import Endpoint, describe
from twostroke.router.api.served_model import ServedModel
from twostroke.router.core.dispatcher import Dispatcher
from twostroke.router.core.overview import ClusterOverview
from twostroke.router.core.sequence import DispatchError
from twostroke.router.page import page_response

_EXPOSED_HEADERS = ("request-id", "retry-after", "x-request-id", "x-twostroke-acceptance", "x-twostroke-ignored")


class Health(TypedDict):
    status: Literal["ok"]


class Version(TypedDict):
    version: str


class ResetQuery(Query):
    model_config = ConfigDict(extra="forbid")  # or a misspelt one would leave pages behind, and report success

    reset_running_requests: bool = False
    reset_external: bool = False


class ResetResult(TypedDict):
    success: bool


def create_app(model: ServedModel, dispatcher: Dispatcher, stored: StoredResponses) -> ASGIApp:
    settings = model.settings
    endpoints = [
        *_post_endpoints(model, dispatcher, stored),
        *_stored_endpoints(stored),
        *_get_endpoints(model, dispatcher),
        _reset_endpoint(dispatcher),
    ]
    description = cache(lambda: describe(endpoints, model.names))

    async def openapi(request: Request) -> Response:
        return JSONResponse(await asyncio.to_thread(description))

    api = FastAPI(openapi_url=None, redirect_slashes=False)
    api.add_route("/openapi.json", openapi)
    for endpoint in endpoints:
        api.add_route(endpoint.path, endpoint.handle, [endpoint.method])
    for kind in (HTTPException, DispatchError, Exception):
        api.add_exception_handler(kind, _on_error)

    app: ASGIApp = api
    if settings.api_key:
        app = RequireKey(app, settings.api_key)
    if settings.cors_origins:  # outermost, since a browser asks first without the key
        origins = [origin.rstrip("/").lower() for origin in settings.cors_origins]
        methods = {endpoint.method for endpoint in endpoints}
        app = CORSMiddleware(app, origins, sorted(methods), allow_headers=["*"], expose_headers=_EXPOSED_HEADERS)
    return app


def _post_endpoints(model: ServedModel, dispatcher: Dispatcher, stored: StoredResponses) -> list[Endpoint]:
    chat, handler = ChatFormat(model), PostHandler(model, dispatcher, stored.store)

    def post(
        path: str, summary: str, route: GenerationRoute | TokenizerRoute, response: type, event: Any = None
    ) -> Endpoint:
        handle = partial(handler.handle, route)
        return Endpoint(path, summary, handle, response, schema=route.schema, event=event, method="POST")

    chats = GenerationRoute("chatcmpl-", ChatRequest, partial(prepare_chat, chat), ChatWriter)
    completions = GenerationRoute("cmpl-", CompletionRequest, partial(prepare_completion, model), CompletionWriter)
    messages = GenerationRoute("msg_", MessagesRequest, partial(prepare_messages, chat), MessagesWriter)
    responses = GenerationRoute(
        "resp_", ResponsesRequest, partial(prepare_response, chat), ResponsesWriter, stored.respond
    )
    inputs = TokenizerRoute("count-", InputTokensRequest, partial(count_input_tokens, chat))
    counts = TokenizerRoute("count-", CountTokensRequest, partial(count_tokens, chat))
    tokens = TokenizerRoute("tokenize-", TokenizeRequest, partial(tokenize, chat))
    texts = TokenizerRoute("detokenize-", DetokenizeRequest, partial(detokenize, model))
    return [
        post("/v1/chat/completions", "Answer a conversation", chats, ChatCompletion, ChatCompletionChunk | ErrorBody),
        post("/v1/completions", "Continue a text", completions, TextCompletion, TextCompletionChunk | ErrorBody),
        post("/v1/responses", "Answer a conversation of items", responses, ResponseObject, StreamedEvent),
        post("/v1/responses/input_tokens", "Count the tokens of a response's input", inputs, InputTokenCount),
        post("/v1/messages", "Answer a conversation, in Anthropic's format", messages, AnthropicMessage, MessageEvent),
        post("/v1/messages/count_tokens", "Count a conversation's tokens", counts, TokenCount),
        post("/tokenize", "Turn a text or a conversation into tokens", tokens, TokenizeResponse),
        post("/detokenize", "Turn tokens into text", texts, DetokenizeResponse),
    ]


def _stored_endpoints(stored: StoredResponses) -> list[Endpoint]:
    one, failures = "/v1/responses/{response_id}", [400, 401, 404, 500, 503]
    get = partial(Endpoint, query=RetrieveQuery, event=StreamedEvent)
    post, delete = partial(Endpoint, method="POST"), partial(Endpoint, method="DELETE")
    return [
        get(one, "Get a stored response, or stream a background one", stored.retrieve, ResponseObject, failures),
        delete(one, "Delete a stored response", stored.delete, DeletedResponse, [401, 404, 503]),
        post(f"{one}/cancel", "End a streamed or background response", stored.cancel, ResponseObject, [401, 404, 503]),
        Endpoint(f"{one}/input_items", "List its input", stored.input_items, InputItemList, failures, query=ItemsQuery),
    ]


def _get_endpoints(model: ServedModel, dispatcher: Dispatcher) -> list[Endpoint]:
    cards = {name: model_card(model, name) for name in model.names}

    async def models(request: Request) -> Response:
        return JSONResponse(ModelList(object="list", data=list(cards.values())), headers=id_headers(request.scope))

    async def one_model(request: Request) -> Response:
        if not (name := request.path_params["model"]):
            return await models(request)
        model.check_name(name)
        return JSONResponse(cards[name], headers=id_headers(request.scope))

    async def health(request: Request) -> Response:
        if not dispatcher.healthy:
            raise DispatchError(503, "unavailable", "a role has no worker, or the server is shutting down")
        return JSONResponse(Health(status="ok"))

    async def version(request: Request) -> Response:
        return JSONResponse(Version(version=importlib.metadata.version("twostroke")))

    async def cluster(request: Request) -> Response:
        await dispatcher.survey()
        return JSONResponse(dispatcher.cluster())

    async def metrics(request: Request) -> Response:
        await dispatcher.survey()
        return Response(dispatcher.metrics(), media_type="text/plain; version=0.0.4")

    async def page(request: Request) -> Response:
        return page_response()

    return [
        Endpoint("/v1/models", "List the served model's names", models, ModelList, [401]),
        Endpoint("/v1/models/{model:path}", "Describe the served model", one_model, ModelCard, [401, 404]),
        Endpoint("/health", "Whether a request would be served", health, Health, [503]),
        Endpoint("/version", "The server's version", version, Version, [401]),
        Endpoint("/cluster", "The routers, the workers and their load", cluster, ClusterOverview, [401]),
        Endpoint("/metrics", "Prometheus metrics", metrics, "text/plain", [401]),
        Endpoint("/", "A page to chat and to watch the cluster", page, "text/html", [401]),
    ]


def _reset_endpoint(dispatcher: Dispatcher) -> Endpoint:
    async def reset(request: Request) -> Response:
        refuse_forms(request)
        query = parse_query(ResetQuery, request)
        success = await dispatcher.reset_prefix_cache(
            running_requests=query.reset_running_requests, external=query.reset_external
        )
        return JSONResponse(ResetResult(success=success))

    summary, failures = "Make the workers forget their cached KV", [400, 401, 415]
    return Endpoint("/reset_prefix_cache", summary, reset, ResetResult, failures, method="POST", query=ResetQuery)


async def _on_error(request: Request, error: Exception) -> Response:
    path, headers = request.scope["path"], id_headers(request.scope)
    if isinstance(error, DispatchError):
        return error_response(error, path, headers)
    if isinstance(error, HTTPException) and error.status_code == 405 and "sec-websocket-key" in request.headers:
        # At this status Codex turns to HTTP at once. At any other it first tries five more times.
        refusal = ApiError("WebSockets are not served; use POST", status=426, code="unsupported_transport")
        return error_response(refusal, path, headers)
    if isinstance(error, HTTPException):
        refusal = ApiError(f"{error.detail}: {request.method} {path}", status=error.status_code, code="unknown_route")
        return error_response(refusal, path, headers | dict(error.headers or {}))
    failure = DispatchError(500, "internal_error", "the router failed; its log has the cause")
    return error_response(failure, path, headers)
