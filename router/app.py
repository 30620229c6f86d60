"""The HTTP routes."""

import asyncio
import functools

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp

from twostroke.router.api import openapi
from twostroke.router.api.access import RequireKey
from twostroke.router.api.answer import Json
from twostroke.router.api.anthropic.messages import MessagesAnswer, count_tokens
from twostroke.router.api.anthropic.schemas import CountTokensRequest, MessagesRequest
from twostroke.router.api.errors import ApiError, error_response
from twostroke.router.api.intake import Intake, Route
from twostroke.router.api.openai.chat_completions import ChatAnswer
from twostroke.router.api.openai.completions import CompletionAnswer
from twostroke.router.api.openai.schemas import ChatRequest, CompletionRequest, DetokenizeRequest, TokenizeRequest
from twostroke.router.api.openai.tokenize import detokenize, tokenize
from twostroke.router.api.served_model import ServedModel
from twostroke.router.core.dispatcher import Dispatcher
from twostroke.router.core.stream import DispatchError
from twostroke.router.page import page_response

POST_ROUTES = (
    Route("/v1/chat/completions", "Answer a conversation", "chatcmpl-", ChatRequest, ChatAnswer),
    Route("/v1/completions", "Continue a text", "cmpl-", CompletionRequest, CompletionAnswer),
    Route("/v1/messages", "Answer a conversation, in Anthropic's format", "msg_", MessagesRequest, MessagesAnswer),
    Route("/v1/messages/count_tokens", "Count a conversation's tokens", "count-", CountTokensRequest, count_tokens),
    Route("/tokenize", "Turn a text or a conversation into tokens", "tokenize-", TokenizeRequest, tokenize),
    Route("/detokenize", "Turn tokens into text", "detokenize-", DetokenizeRequest, detokenize),
)
_EXPOSED_HEADERS = ("retry-after", "x-request-id", "x-twostroke-acceptance", "x-twostroke-ignored")


def create_app(model: ServedModel, dispatcher: Dispatcher) -> ASGIApp:
    # Bodies are parsed off the event loop, so FastAPI sees none of them, and the specification is our own.
    api = FastAPI(openapi_url=None, redirect_slashes=False)
    intake = Intake(model, dispatcher)
    for route in POST_ROUTES:
        api.add_route(route.path, functools.partial(intake.handle, route), methods=["POST"])
    _add_get_routes(api, model, dispatcher)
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


def _add_get_routes(api: FastAPI, model: ServedModel, dispatcher: Dispatcher) -> None:
    card: Json = {"id": model.name, "object": "model", "created": model.created, "owned_by": "twostroke"}
    card["max_model_len"] = model.context
    specification = functools.cache(lambda: openapi.describe(POST_ROUTES, model.name))

    async def models(request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    async def one_model(request: Request) -> Response:
        model.check_name(request.path_params["name"])
        return JSONResponse(card)

    async def health(request: Request) -> Response:
        if not dispatcher.healthy:
            raise DispatchError(503, "unavailable", "a role has no worker, or the server is shutting down")
        return JSONResponse({"status": "ok"})

    async def cluster(request: Request) -> Response:
        return JSONResponse(dispatcher.cluster())

    async def metrics(request: Request) -> Response:
        return Response(dispatcher.metrics(), media_type="text/plain; version=0.0.4")

    async def page(request: Request) -> Response:
        return page_response()

    async def describe(request: Request) -> Response:
        return JSONResponse(await asyncio.to_thread(specification))

    api.add_route("/v1/models", models)
    api.add_route("/v1/models/", models)
    api.add_route("/v1/models/{name:path}", one_model)
    api.add_route("/health", health)
    api.add_route("/cluster", cluster)
    api.add_route("/metrics", metrics)
    api.add_route("/", page)
    api.add_route("/openapi.json", describe)


async def _on_error(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, DispatchError):
        return error_response(error, path)
    if isinstance(error, HTTPException):
        refusal = ApiError(f"{error.detail}: {request.method} {path}", status=error.status_code, code="unknown_route")
        return error_response(refusal, path, dict(error.headers or {}))
    return error_response(DispatchError(500, "internal_error", "the router failed; its log has the cause"), path)
