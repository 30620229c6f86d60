"""The way of a POST: parse, prepare, submit, respond. The first two run off the event loop."""

import contextlib
import logging
import secrets
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message

from twostroke.router.api import limits
from twostroke.router.api.body import Body, parse_body, read_body
from twostroke.router.api.connection import ClientLeft, id_headers, in_thread, while_connected
from twostroke.router.api.errors import error_response
from twostroke.router.api.grammar import GrammarCheck
from twostroke.router.api.response import GenerationResponse, ResponseWriter, dump_in_pieces
from twostroke.router.api.sequences import PreparedRequest
from twostroke.router.api.served_model import ServedModel
from twostroke.router.api.store.backend import Section, StoredResponse
from twostroke.router.api.store.client import ResponseStore
from twostroke.router.core.dispatcher import Dispatcher, Stream
from twostroke.router.core.sequence import DispatchError
from twostroke.text.grammar.launcher import launcher_for

logger = logging.getLogger(__name__)

Prepared = TypeVar("Prepared", bound=PreparedRequest)
Result = TypeVar("Result")

_SMALLEST_LANE = 2**12  # bytes
_TWO_THREADS = range(2**16 + 1, 2**20 + 1)  # agents' requests, whose cost is tokenizing, which takes no lock
_HEADROOM = 8  # a body is taken only if there is room for this many more like it, so the largest are refused first


@dataclass(frozen=True)
class GenerationRoute(Generic[Body, Prepared]):
    """A route whose response the workers generate."""

    id_prefix: str
    schema: type[Body]
    prepare: Callable[[Body, str, int | None], Prepared]  # also takes the request's id, and a worker's KV limit
    writer: Callable[[ServedModel, Prepared], ResponseWriter]
    respond: Callable[[Any, Stream, dict[str, str]], Response] = GenerationResponse  # takes the writer


@dataclass(frozen=True)
class TokenizerRoute(Generic[Body]):
    """A route that needs no worker."""

    id_prefix: str
    schema: type[Body]
    compute: Callable[[Body], Mapping[str, object]]


class _NotFetched(Exception):
    """The body names these stored responses."""

    def __init__(self, wanted: dict[str, tuple[Section, ...]]) -> None:
        self.wanted = wanted


class PostHandler:
    def __init__(self, model: ServedModel, dispatcher: Dispatcher, store: ResponseStore) -> None:
        self._store = store
        self._model = model
        self._dispatcher = dispatcher
        self._grammars = GrammarCheck(launcher_for(model.settings.model))
        self._lanes: dict[int, ThreadPoolExecutor] = {}
        self._free_bytes = max(limits.BODIES_BYTES, 2 * _HEADROOM * model.settings.max_body_bytes)

    async def handle(self, route: GenerationRoute | TokenizerRoute, request: Request) -> Response:
        request_id = route.id_prefix + secrets.token_hex(12)
        headers = id_headers(request.scope, request_id)
        if headers["x-request-id"] != request_id:
            logger.info("%s is its client's %r", request_id, headers["x-request-id"])
        try:
            async with self._body(request) as data, while_connected(request.receive):
                if isinstance(route, GenerationRoute):
                    return await self._generate(route, data, request_id, headers)
                return await self._compute(route, data, request_id, headers)
        except ClientLeft:
            logger.info("%s was abandoned while it was prepared", request_id)
            return Response(status_code=408)  # which nobody gets
        except DispatchError as error:
            logger.info("%s refused with %d (%s)", request_id, error.status, error.code)
            return error_response(error, request.scope["path"], headers)

    @contextlib.asynccontextmanager
    async def _body(self, request: Request) -> AsyncIterator[bytes]:
        """Read the body, and count it among those in memory until the block ends."""
        size = 0

        async def receive() -> Message:
            nonlocal size
            message = await request.receive()
            size += len(message.get("body", b""))
            self._free_bytes -= len(message.get("body", b""))
            if size > limits.LARGE_BODY and size * _HEADROOM > self._free_bytes:
                raise DispatchError(429, "queue_full", "too many large requests wait to be tokenized", retry_after=1)
            return message

        try:
            yield await read_body(Request(request.scope, receive), self._model.settings.max_body_bytes)
        finally:
            self._free_bytes += size

    async def _generate(
        self, route: GenerationRoute[Body, Prepared], data: bytes, request_id: str, headers: dict[str, str]
    ) -> Response:
        kv_limit = self._dispatcher.max_length
        prepared, ignored = await self._with_body(
            route.schema, data, lambda body: route.prepare(body, request_id, kv_limit)
        )
        _report_ignored(ignored, request_id, headers)
        if prepared.grammar is not None:
            await self._grammars.check(prepared.grammar)
        writer = route.writer(self._model, prepared)
        return route.respond(writer, self._dispatcher.submit(prepared.sequences), headers)

    async def _compute(
        self, route: TokenizerRoute[Body], data: bytes, request_id: str, headers: dict[str, str]
    ) -> Response:
        content, ignored = await self._with_body(
            route.schema, data, lambda body: "".join(dump_in_pieces(route.compute(body))).encode()
        )
        _report_ignored(ignored, request_id, headers)
        return Response(content, headers=headers, media_type="application/json")

    async def _with_body(
        self, schema: type[Body], data: bytes, work: Callable[[Body], Result]
    ) -> tuple[Result, list[str]]:
        """What `work` makes of the parsed body, and the names of what was ignored.

        A body that names stored responses starts again once they are fetched, in the lane of their joint size.
        """

        def job(stored: dict[str, StoredResponse] | None) -> tuple[Result, list[str]]:
            body, ignored = parse_body(schema, data)
            self._model.check_name(body.model)
            if stored is not None:
                body.attach(stored)
            elif wanted := body.references():
                raise _NotFetched(wanted)
            return work(body), ignored

        try:
            return await self._off_loop(partial(job, None), len(data))
        except _NotFetched as named:
            wanted = named.wanted
        stored = await self._store.get(wanted, self._model.settings.max_body_bytes)
        return await self._off_loop(partial(job, stored), len(data) + sum(each.size for each in stored.values()))

    async def _off_loop(self, work: Callable[[], Result], body_bytes: int) -> Result:
        """Each power of two has a lane, so that a request never waits behind one of twice its size.

        Parsing and preparing are one job, or every request that waits for the second would hold a parsed body.
        """
        lane = 1 << (max(body_bytes, _SMALLEST_LANE) - 1).bit_length()
        if lane not in self._lanes:
            self._lanes[lane] = ThreadPoolExecutor(2 if lane in _TWO_THREADS else 1, f"bodies-{lane}")
        return await in_thread(self._lanes[lane], work)


def _report_ignored(fields: list[str], request_id: str, headers: dict[str, str]) -> None:
    if fields:
        headers["x-twostroke-ignored"] = ", ".join(fields).strip()
        logger.info("%s: unknown fields ignored: %s", request_id, headers["x-twostroke-ignored"])
