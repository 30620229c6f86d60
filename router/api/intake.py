"""Takes a POST from its bytes to its response. Parsing, templates and tokenizing run off the event loop."""

import asyncio
import logging
import secrets
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import Response

from twostroke.router.api import limits
from twostroke.router.api.answer import Answer, Context, Json, dump
from twostroke.router.api.body import parse_body, read_body, validate
from twostroke.router.api.delivery import Delivery
from twostroke.router.api.errors import error_response
from twostroke.router.api.grammar_check import GrammarCheck
from twostroke.router.api.other_fields import check_other_fields
from twostroke.router.api.served_model import ServedModel
from twostroke.router.core.dispatcher import Dispatcher
from twostroke.router.core.stream import DispatchError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Route:
    path: str
    summary: str
    id_prefix: str
    body: type[BaseModel]
    prepare: Callable[[Context, Any], Answer | Json]  # an answer to generate, or the whole reply


class Intake:
    def __init__(self, model: ServedModel, dispatcher: Dispatcher) -> None:
        self._model = model
        self._dispatcher = dispatcher
        self._grammars = GrammarCheck()
        # Two lanes, so that an ordinary request never waits behind a huge one.
        self._small_lane = ThreadPoolExecutor(1, "small-requests")
        self._large_lane = ThreadPoolExecutor(2, "large-requests")
        self._large_bodies = 0

    async def handle(self, route: Route, request: Request) -> Response:
        context = Context(route.id_prefix + secrets.token_hex(12), self._model, self._dispatcher.max_length)
        headers = {"x-request-id": context.request_id}
        try:
            body = await read_body(request, self._model.settings.max_body_bytes)
            prepared, ignored = await self._prepare_off_loop(route, context, body)
            if ignored:
                headers["x-twostroke-ignored"] = ", ".join(ignored).strip()
                logger.info("%s: unknown fields ignored: %s", context.request_id, headers["x-twostroke-ignored"])
            if isinstance(prepared, bytes):
                return Response(prepared, headers=headers, media_type="application/json")
            if prepared.grammar is not None:
                await self._grammars.check(prepared.grammar)
            return Delivery(prepared, self._dispatcher.submit(prepared.sequences), headers)
        except DispatchError as error:
            logger.info("%s refused with %d (%s)", context.request_id, error.status, error.code)
            return error_response(error, route.path, headers)

    async def _prepare_off_loop(self, route: Route, context: Context, body: bytes) -> tuple[Answer | bytes, list[str]]:
        loop = asyncio.get_running_loop()
        if len(body) <= limits.LARGE_BODY:
            return await loop.run_in_executor(self._small_lane, _prepare, route, context, body)
        if self._large_bodies >= limits.LARGE_BODIES_WAITING:
            raise DispatchError(429, "queue_full", "too many large requests wait to be tokenized", retry_after=1)
        self._large_bodies += 1
        try:
            return await loop.run_in_executor(self._large_lane, _prepare, route, context, body)
        finally:
            self._large_bodies -= 1


def _prepare(route: Route, context: Context, body: bytes) -> tuple[Answer | bytes, list[str]]:
    fields = parse_body(body)
    ignored = check_other_fields(route.body, fields)
    request = validate(route.body, fields)
    context.model.check_name(fields.get("model"))
    prepared = route.prepare(context, request)
    return prepared if isinstance(prepared, Answer) else dump(prepared).encode(), ignored
