"""The HTTP routes."""

import asyncio
from functools import cache, partial
from typing import Any, Literal

from fastapi import FastAPI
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


def create_app(model: ServedModel, dispatcher: Dispatcher) -> ASGIApp:
    endpoints = [*_post_endpoints(model, dispatcher), *_get_endpoints(model, dispatcher)]
    description = cache(lambda: describe(endpoints, model.name))

    async def openapi(request: Request) -> Response:
        return JSONResponse(await asyncio.to_thread(description))

    api = FastAPI(openapi_url=None, redirect_slashes=False)
    api.add_route("/openapi.json", openapi)
    for endpoint in endpoints:
        api.add_route(endpoint.path, endpoint.handle, [endpoint.method])
    for kind in (HTTPException, DispatchError, Exception):
        api.add_exception_handler(kind, _on_error)

    app: ASGIApp = api
    settings = model.settings
    if settings.api_key:
        app = RequireKey(app, settings.api_key)
    if settings.cors_origins:  # outermost, since a browser asks first without the key
        origins = [origin.rstrip("/").lower() for origin in settings.cors_origins]
        app = CORSMiddleware(app, origins, ["GET", "POST"], allow_headers=["*"], expose_headers=_EXPOSED_HEADERS)
    return app


def _post_endpoints(model: ServedModel, dispatcher: Dispatcher) -> list[Endpoint]:
    chat, handler = ChatFormat(model), PostHandler(model, dispatcher)

    def post(
        path: str, summary: str, route: GenerationRoute | TokenizerRoute, response: type, event: Any = None
    ) -> Endpoint:
        return Endpoint(path, summary, partial(handler.handle, route), response, schema=route.schema, event=event)

    chats = GenerationRoute("chatcmpl-", ChatRequest, partial(prepare_chat, chat), ChatWriter)
    completions = GenerationRoute("cmpl-", CompletionRequest, partial(prepare_completion, model), CompletionWriter)
    messages = GenerationRoute("msg_", MessagesRequest, partial(prepare_messages, chat), MessagesWriter)
    counts = TokenizerRoute("count-", CountTokensRequest, partial(count_tokens, chat))
    tokens = TokenizerRoute("tokenize-", TokenizeRequest, partial(tokenize, chat))
    texts = TokenizerRoute("detokenize-", DetokenizeRequest, partial(detokenize, model))
    return [
        post("/v1/chat/completions", "Answer a conversation", chats, ChatCompletion, ChatCompletionChunk | ErrorBody),
        post("/v1/completions", "Continue a text", completions, TextCompletion, TextCompletionChunk | ErrorBody),
        post("/v1/messages", "Answer a conversation, in Anthropic's format", messages, AnthropicMessage, MessageEvent),
        post("/v1/messages/count_tokens", "Count a conversation's tokens", counts, TokenCount),
        post("/tokenize", "Turn a text or a conversation into tokens", tokens, TokenizeResponse),
        post("/detokenize", "Turn tokens into text", texts, DetokenizeResponse),
    ]


def _get_endpoints(model: ServedModel, dispatcher: Dispatcher) -> list[Endpoint]:
    card = model_card(model)

    async def models(request: Request) -> Response:
        return JSONResponse(ModelList(object="list", data=[card]), headers=id_headers(request.scope))

    async def one_model(request: Request) -> Response:
        if not (name := request.path_params["model"]):
            return await models(request)
        model.check_name(name)
        return JSONResponse(card, headers=id_headers(request.scope))

    async def health(request: Request) -> Response:
        if not dispatcher.healthy:
            raise DispatchError(503, "unavailable", "a role has no worker, or the server is shutting down")
        return JSONResponse(Health(status="ok"))

    async def cluster(request: Request) -> Response:
        return JSONResponse(dispatcher.cluster())

    async def metrics(request: Request) -> Response:
        return Response(dispatcher.metrics(), media_type="text/plain; version=0.0.4")

    async def page(request: Request) -> Response:
        return page_response()

    return [
        Endpoint("/v1/models", "List the served model", models, ModelList, [401]),
        Endpoint("/v1/models/{model:path}", "Describe the served model", one_model, ModelCard, [401, 404]),
        Endpoint("/health", "Whether a request would be served", health, Health, [503]),
        Endpoint("/cluster", "The workers and their load", cluster, ClusterOverview, [401]),
        Endpoint("/metrics", "Prometheus metrics", metrics, "text/plain", [401]),
        Endpoint("/", "A page to chat and to watch the cluster", page, "text/html", [401]),
    ]


async def _on_error(request: Request, error: Exception) -> Response:
    path, headers = request.scope["path"], id_headers(request.scope)
    if isinstance(error, DispatchError):
        return error_response(error, path, headers)
    if isinstance(error, HTTPException):
        refusal = ApiError(f"{error.detail}: {request.method} {path}", status=error.status_code, code="unknown_route")
        return error_response(refusal, path, headers | dict(error.headers or {}))
    failure = DispatchError(500, "internal_error", "the router failed; its log has the cause")
    return error_response(failure, path, headers)
