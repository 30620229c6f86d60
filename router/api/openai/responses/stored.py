"""Stored responses: the routes under /v1/responses/ID, and a router's part in those that have not ended."""

import asyncio
import contextlib
import json
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, Literal
from weakref import WeakValueDictionary

from pydantic import Field
from pydantic_core import from_json
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from twostroke.router.api import limits
from twostroke.router.api.body import Query, parse_query
from twostroke.router.api.connection import id_headers, in_thread
from twostroke.router.api.errors import error_response, invalid
from twostroke.router.api.openai.responses.background import BackgroundResponses, load_plan, new_owner
from twostroke.router.api.openai.responses.following import FollowingResponse
from twostroke.router.api.openai.responses.history import not_found
from twostroke.router.api.openai.responses.output import PATH, DeletedResponse, InputItemList, new_state, response_json
from twostroke.router.api.openai.responses.plan import Plan
from twostroke.router.api.openai.responses.prepare import PreparedResponse
from twostroke.router.api.openai.responses.protocol import RESPONSE_ID
from twostroke.router.api.openai.responses.replay import Replay
from twostroke.router.api.openai.responses.writer import ResponsesWriter
from twostroke.router.api.response import GenerationResponse, dump_in_pieces
from twostroke.router.api.served_model import ServedModel
from twostroke.router.api.store.backend import Section, StoredResponse, Verdict
from twostroke.router.api.store.client import CALL_SECONDS, ResponseStore, StoreUnavailable
from twostroke.router.api.store.logs import Lease, Logs
from twostroke.router.core.dispatcher import Dispatcher, Stream
from twostroke.router.core.sequence import DispatchError

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.02
_ANNOUNCE_SECONDS = 0.25  # for which a stream in the foreground waits until other routers can find it
_LAST_WRITE_SECONDS = 2.0


class RetrieveQuery(Query):
    stream: bool = False
    starting_after: Annotated[int, Field(ge=-1, le=2**53)] = -1


class ItemsQuery(Query):
    after: str = ""
    limit: Annotated[int, Field(ge=1, le=limits.LISTED_ITEMS)] = 20
    order: Literal["asc", "desc"] = "desc"


class StoredResponses:
    def __init__(self, model: ServedModel, dispatcher: Dispatcher) -> None:
        settings = model.settings
        # What a router knows of its model without a worker. A takeover also compares the weights.
        identity = [model.name, model.fingerprint, settings.synthetic, settings.load_format]
        self.store = ResponseStore(
            settings, json.dumps(identity, sort_keys=True), lambda: dispatcher.count("store_errors")
        )
        self._model = model
        self._logs = Logs(self.store)
        self._background = BackgroundResponses(model, dispatcher, self.store, self._logs)
        self._streamed: dict[str, _StreamedResponse] = {}
        # A small request names a plan of megabytes, so those who follow one response share it.
        self._plans = WeakValueDictionary[str, Plan]()
        self._loading = WeakValueDictionary[str, asyncio.Lock]()
        self._loops: list[asyncio.Task[None]] = []
        self._stopped = False

    def start(self) -> None:
        if self.store.is_on:
            loops = self._logs.keep_writing(), self._logs.keep_reading(), self._background.keep_claiming()
            self._loops = list(map(asyncio.create_task, loops))

    def drain(self) -> None:
        """Hand background responses to other routers, but for those that a client here reads along with."""
        self._background.drain()

    async def stop(self) -> None:
        """Hand over the rest, and tell their clients to resume elsewhere.

        What the store doesn't get in time is taken over once its lease has run out.
        """
        deadline = time.monotonic() + _LAST_WRITE_SECONDS
        while self._logs.leases and time.monotonic() < deadline:
            self._background.hand_over()
            await asyncio.sleep(_POLL_SECONDS)
        self._stopped = True
        for log in self._logs.followed.values():
            log.wake()
        for loop in self._loops:
            loop.cancel()

    def respond(self, writer: ResponsesWriter, stream: Stream, headers: dict[str, str]) -> Response:
        if writer.request.plan is not None:
            return _LaterResponse(partial(self._begin, writer.request, stream, headers))
        if not writer.is_stored:
            return GenerationResponse(writer, stream, headers)
        writer.store = self.store
        if writer.streamed:  # only a stream tells its id before it ends
            return _StreamedResponse(writer, stream, headers, self.store, self._logs, self._streamed)
        return GenerationResponse(writer, stream, headers)

    async def retrieve(self, request: Request) -> Response:
        query, id = parse_query(RetrieveQuery, request), _id(request)
        if query.stream:
            return self._following(await self._plan(id), query.starting_after, id_headers(request.scope))
        if "starting_after" in query.model_fields_set:
            raise invalid("starting_after", "needs stream=true")
        if streamed := self._streamed.get(id):
            return _json(request, streamed.writer.json().encode())
        stored = await self._find(id, "response")
        if not stored.is_open:
            return _json(request, stored.response)
        queued = stored.has_plan and not stored.log_length
        return _json(request, response_json(stored.response.decode(), new_state(store=True, queued=queued)).encode())

    async def cancel(self, request: Request) -> Response:
        """One that has ended stays as it is."""
        if streamed := self._streamed.get(id := _id(request)):
            await streamed.cancel()
            return _json(request, streamed.writer.json().encode())
        await self._stop(id)
        return _json(request, (await self._find(id, "response")).response)

    async def delete(self, request: Request) -> Response:
        if streamed := self._streamed.get(id := _id(request)):
            await streamed.cancel()
        await self._stop(id)
        if not await self.store.delete(id):
            raise not_found(id)
        return JSONResponse(DeletedResponse(id=id, object="response", deleted=True), headers=id_headers(request.scope))

    async def input_items(self, request: Request) -> Response:
        query, id = parse_query(ItemsQuery, request), _id(request)
        if not (stored := await self._find(id, "input")).input:
            raise not_found(id)
        return _json(request, await in_thread(None, lambda: "".join(dump_in_pieces(_page(stored, query))).encode()))

    async def _begin(self, request: PreparedResponse, stream: Stream, headers: dict[str, str]) -> Response:
        try:
            plan = await self._background.begin(request, stream)
        except DispatchError as error:
            logger.info("%s refused with %d (%s)", request.id, error.status, error.code)
            return error_response(error, PATH, headers)
        if request.body.stream:
            return self._following(plan, -1, headers)
        queued = response_json(plan.head, new_state(store=True, queued=True))
        return Response(queued, headers=headers, media_type="application/json")

    def _following(self, plan: Plan, after: int, headers: dict[str, str]) -> Response:
        return FollowingResponse(Replay(self._model, plan, after), self.store, self._logs, self._check_open, headers)

    def _check_open(self) -> None:
        if self._stopped:
            raise DispatchError(503, "shutting_down", "this router is shutting down; resume on another", retry_after=1)

    async def _plan(self, id: str) -> Plan:
        self._check_open()
        if not (await self._find(id)).has_plan:
            problem = "only a response that was created with background: true can be streamed again"
            raise invalid("stream", problem, "unsupported_parameter")
        async with self._loading.setdefault(id, asyncio.Lock()):
            if (plan := self._plans.get(id)) is None:
                plan = self._plans[id] = await load_plan(id, (await self._find(id, "plan")).plan)
        return plan

    async def _find(self, id: str, *sections: Section) -> StoredResponse:
        if (found := await self.store.find(id, *sections)) is None:
            raise not_found(id)
        return found

    async def _stop(self, id: str) -> None:
        """Return once it has ended. Its owner ends it, or this router when the owner's lease has run out."""
        seconds = self.store.lease_seconds + 2 * CALL_SECONDS
        deadline, pause = time.monotonic() + seconds, _POLL_SECONDS
        while (await self._find(id)).is_open:
            if time.monotonic() > deadline:
                message = f"the response's router has not ended it within {seconds:g} s; it is still to be cancelled"
                raise DispatchError(503, "cancel_pending", message, retry_after=1)
            if await self.store.cancel(id, owner := new_owner()):
                self._background.take_over(id, owner, cancelled=True)
            elif lease := self._logs.leases.get(id):
                lease.on_stop("cancelled")
            await asyncio.sleep(pause)
            pause = min(2 * pause, self._logs.renew_seconds / 2)


class _LaterResponse(Response):
    """One that is made once the handler has let go of the request's body, and that a hang-up doesn't interrupt."""

    def __init__(self, make: Callable[[], Awaitable[Response]]) -> None:
        super().__init__()
        self._make = make

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = await self._make()
        await response(scope, receive, send)


class _StreamedResponse(GenerationResponse):
    """Any router can find or cancel it while it is streamed, but it needs no store. A hang-up cancels it."""

    def __init__(
        self,
        writer: ResponsesWriter,
        stream: Stream,
        headers: dict[str, str],
        store: ResponseStore,
        logs: Logs,
        streamed: dict[str, "_StreamedResponse"],
    ) -> None:
        super().__init__(writer, stream, headers)
        self.writer, self._store, self._logs, self._streamed = writer, store, logs, streamed
        self._cancelling: asyncio.Task[None] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        id = self.writer.id
        lease, self._streamed[id] = Lease(id, new_owner(), self._on_stop), self
        announcing = asyncio.create_task(self._announce(lease))
        try:
            await asyncio.wait([announcing], timeout=_ANNOUNCE_SECONDS)  # meanwhile the workers compute its prompt
            await super().__call__(scope, receive, send)
            await self.writer.cancel()
        finally:
            announcing.cancel()
            self._stream.close()
            self._logs.drop(lease)
            del self._streamed[id]

    async def cancel(self) -> None:
        await self.writer.cancel()
        self._stream.fail(DispatchError(499, "cancelled", "the response was cancelled"))

    async def _announce(self, lease: Lease) -> None:
        with contextlib.suppress(StoreUnavailable):
            if await self._store.put(lease.id, StoredResponse(self.writer.request.head.encode()), lease.owner):
                self._logs.hold(lease)

    def _on_stop(self, verdict: Verdict) -> None:
        if verdict == "cancelled":
            self._cancelling = self._cancelling or asyncio.create_task(self.cancel())


def _id(request: Request) -> str:
    if not RESPONSE_ID.fullmatch(id := request.path_params["response_id"]):
        raise not_found(id)
    return str(id)


def _page(stored: StoredResponse, query: ItemsQuery) -> InputItemList:
    items = from_json(stored.input)[:: 1 if query.order == "asc" else -1]
    ids = ["", *(item["id"] for item in items)]
    if query.after not in ids:
        raise invalid("after", f"the response has no input item {query.after!r}")
    rest = items[ids.index(query.after) :]
    page = rest[: query.limit]
    first, last = (page[0]["id"], page[-1]["id"]) if page else ("", "")
    return {"object": "list", "data": page, "first_id": first, "last_id": last, "has_more": len(rest) > len(page)}


def _json(request: Request, content: bytes) -> Response:
    return Response(content, headers=id_headers(request.scope), media_type="application/json")
