"""A client's stream of a background response. It reads the log, wherever the response is generated."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from twostroke.router.api.connection import ClientLeft, while_connected
from twostroke.router.api.openai.responses.history import not_found
from twostroke.router.api.openai.responses.replay import Replay
from twostroke.router.api.response import KEEP_ALIVE, STREAM_HEADERS, chunk
from twostroke.router.api.store.client import ResponseStore
from twostroke.router.api.store.logs import FollowedLog, Logs
from twostroke.router.core.dispatcher import KEEP_ALIVE_SECONDS
from twostroke.router.core.sequence import DispatchError


class FollowingResponse(Response):
    """A client that is slow, or leaves, holds nothing up. `check_open` raises once the router takes leave of it."""

    def __init__(
        self, replay: Replay, store: ResponseStore, logs: Logs, check_open: Callable[[], None], headers: dict[str, str]
    ) -> None:
        super().__init__()
        self._replay, self._store, self._logs, self._check_open = replay, store, logs, check_open
        self._extra_headers = [(name.encode(), value.encode()) for name, value in headers.items()]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._logs.following(self._replay.id) as log, contextlib.suppress(ClientLeft):
            async with while_connected(receive):
                headers = STREAM_HEADERS + self._extra_headers
                await send({"type": "http.response.start", "status": 200, "headers": headers})
                try:
                    last = self._replay.last_event(await self._send_events(log, send))
                except DispatchError as error:
                    last = self._replay.interruption(error)
                await send(chunk(last, last=True))

    async def _send_events(self, log: FollowedLog, send: Send) -> bytes:
        """All but the last. Return the response."""
        replay, events, sent_at = self._replay, self._replay.start(), time.monotonic()
        while True:
            if not events and time.monotonic() - sent_at >= KEEP_ALIVE_SECONDS:
                self._store.check()
                events = KEEP_ALIVE  # an event would take a number that other connections don't have
            if events:
                await send(chunk(events))
                events, sent_at = "", time.monotonic()
            if replay.offset < len(log.data):
                events = replay.take(log.data)
                await asyncio.sleep(0)
            elif log.response is not None:
                return log.response
            elif log.is_gone:
                raise not_found(replay.id)
            else:
                self._check_open()
                await log.wait(sent_at + KEEP_ALIVE_SECONDS - time.monotonic())
