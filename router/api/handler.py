"""The way of a POST: parse, prepare, submit, respond. The first two run off the event loop."""

import asyncio
import logging
import secrets
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Generic, TypeVar

from starlette.requests import Request
from starlette.responses import Response

from twostroke.router.api import limits
from twostroke.router.api.body import Body, parse_body, read_body
from twostroke.router.api.errors import error_response
from twostroke.router.api.grammar import GrammarCheck
from twostroke.router.api.response import GenerationResponse, ResponseWriter, dump
from twostroke.router.api.sequences import PreparedRequest
from twostroke.router.api.served_model import ServedModel
from twostroke.router.core.dispatcher import Dispatcher
from twostroke.router.core.sequence import DispatchError

logger = logging.getLogger(__name__)

Prepared = TypeVar("Prepared", bound=PreparedRequest)
Result = TypeVar("Result")


@dataclass(frozen=True)
class GenerationRoute(Generic[Body, Prepared]):
    """A route whose response the workers generate."""

    id_prefix: str
    schema: type[Body]
    prepare: Callable[[Body, str, int | None], Prepared]  # also takes the request's id, and a worker's KV limit
    writer: Callable[[ServedModel, Prepared], ResponseWriter]


@dataclass(frozen=True)
class TokenizerRoute(Generic[Body]):
    """A route that needs no worker."""

    id_prefix: str
    schema: type[Body]
    compute: Callable[[Body], Mapping[str, object]]


class PostHandler:
    def __init__(self, model: ServedModel, dispatcher: Dispatcher) -> None:
        self._model = model
        self._dispatcher = dispatcher
        self._grammars = GrammarCheck()
        # Two lanes, so that an ordinary request never waits behind a huge one.
        self._small_lane = ThreadPoolExecutor(1, "small-requests")
        self._large_lane = ThreadPoolExecutor(2, "large-requests")
        self._large_bodies = 0

    async def handle(self, route: GenerationRoute | TokenizerRoute, request: Request) -> Response:
        request_id = route.id_prefix + secrets.token_hex(12)
        headers = {"x-request-id": request_id}
        try:
            data = await read_body(request, self._model.settings.max_body_bytes)
            if isinstance(route, GenerationRoute):
                return await self._generate(route, data, request_id, headers)
            return await self._compute(route, data, request_id, headers)
        except DispatchError as error:
            logger.info("%s refused with %d (%s)", request_id, error.status, error.code)
            return error_response(error, request.scope["path"], headers)

    async def _generate(
        self, route: GenerationRoute[Body, Prepared], data: bytes, request_id: str, headers: dict[str, str]
    ) -> Response:
        kv_limit = self._dispatcher.max_length

        def parse_and_prepare() -> tuple[Prepared, list[str]]:
            body, ignored = self._parse(route.schema, data)
            return route.prepare(body, request_id, kv_limit), ignored

        prepared, ignored = await self._off_loop(parse_and_prepare, len(data))
        _report_ignored(ignored, request_id, headers)
        if prepared.grammar is not None:
            await self._grammars.check(prepared.grammar)
        stream = self._dispatcher.submit(prepared.sequences)
        return GenerationResponse(route.writer(self._model, prepared), stream, headers)

    async def _compute(
        self, route: TokenizerRoute[Body], data: bytes, request_id: str, headers: dict[str, str]
    ) -> Response:
        def parse_and_compute() -> tuple[bytes, list[str]]:
            body, ignored = self._parse(route.schema, data)
            return dump(route.compute(body)).encode(), ignored

        content, ignored = await self._off_loop(parse_and_compute, len(data))
        _report_ignored(ignored, request_id, headers)
        return Response(content, headers=headers, media_type="application/json")

    def _parse(self, schema: type[Body], data: bytes) -> tuple[Body, list[str]]:
        body, ignored = parse_body(schema, data)
        self._model.check_name(body.model)
        return body, ignored

    async def _off_loop(self, work: Callable[[], Result], body_bytes: int) -> Result:
        """Parsing and preparing are one job, or every request that waits for the second would hold a parsed body."""
        loop = asyncio.get_running_loop()
        if body_bytes <= limits.LARGE_BODY:
            return await loop.run_in_executor(self._small_lane, work)
        if self._large_bodies >= limits.LARGE_BODIES_WAITING:
            raise DispatchError(429, "queue_full", "too many large requests wait to be tokenized", retry_after=1)
        self._large_bodies += 1
        try:
            return await loop.run_in_executor(self._large_lane, work)
        finally:
            self._large_bodies -= 1


def _report_ignored(fields: list[str], request_id: str, headers: dict[str, str]) -> None:
    if fields:
        headers["x-twostroke-ignored"] = ", ".join(fields).strip()
        logger.info("%s: unknown fields ignored: %s", request_id, headers["x-twostroke-ignored"])
