"""Sends an answer to its client as the cluster's text arrives, and cancels the work if the client leaves."""

import asyncio
import logging
import time

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from twostroke.router.api.answer import Answer
from twostroke.router.api.errors import error_body, error_response
from twostroke.router.core.stream import DispatchError, Stream

logger = logging.getLogger(__name__)

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]
_KEEP_ALIVE = ": keep-alive\n\n"
_INLINE_TOKENS = 2048  # a longer body, or one with logprobs, is written off the event loop


class Delivery(Response):
    def __init__(self, answer: Answer, stream: Stream, headers: dict[str, str]) -> None:
        super().__init__()
        self._answer = answer
        self._stream = stream
        self._extra_headers = headers
        self._started = False
        self._client_left = False
        self._logged_text: list[str] | None = [] if answer.model.settings.log_text else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, outcome = time.monotonic(), "failed"
        watcher = asyncio.create_task(self._watch(receive))
        try:
            await (self._send_events(send) if self._answer.streamed else self._send_whole(scope, receive, send))
            outcome = "was abandoned" if self._client_left else "finished"
        except DispatchError as error:
            outcome = f"failed with {error.status} ({error.code})"
            if self._started:
                await send(_last_chunk(self._answer.failure(error_body(error, scope["path"]))))
            else:
                await error_response(error, scope["path"], self._extra_headers)(scope, receive, send)
        finally:
            watcher.cancel()
            self._stream.close()
            self._log(outcome, time.monotonic() - began)

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._client_left = True
        self._stream.close()

    async def _send_events(self, send: Send) -> None:
        answer, stream = self._answer, self._stream
        while not stream.done:
            texts = await stream.read()
            events = ""
            # The status line waits for the first text or keep-alive, so that an early failure is an HTTP error.
            if not self._started:
                self._started = True
                extra = [(name.encode(), value.encode()) for name, value in self._extra_headers.items()]
                await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS + extra})
                events = answer.start()
            for text in texts:
                if text.prompt_logprobs:
                    events += await asyncio.to_thread(answer.advance, text)
                else:
                    events += answer.advance(text)
            if self._logged_text is not None:
                self._logged_text += (text.text for text in texts)
            if stream.done:
                await send(_last_chunk(events + answer.end()))
                return
            if events or not texts:
                await send({"type": "http.response.body", "body": (events or _KEEP_ALIVE).encode(), "more_body": True})

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer, stream = self._answer, self._stream
        while not stream.done:
            for text in await stream.read():
                answer.advance(text)
                if self._logged_text is not None:
                    self._logged_text.append(text.text)
        if self._client_left:
            return
        large = answer.completion_tokens > _INLINE_TOKENS or answer.sequences[0].params.logprobs is not None
        body = await asyncio.to_thread(answer.whole) if large else answer.whole()
        await Response(body, headers=self._extra_headers, media_type="application/json")(scope, receive, send)

    def _log(self, outcome: str, seconds: float) -> None:
        answer = self._answer
        counts = f"{answer.prompt_tokens} prompt and {answer.completion_tokens} output tokens"
        logger.info("%s %s: %s in %.2f s", answer.id, outcome, counts, seconds)
        if self._logged_text is not None:
            prompt = answer.model.decode(answer.sequences[0].prompt)
            logger.info("%s prompt %r, output %r", answer.id, prompt, "".join(self._logged_text))


def _last_chunk(events: str) -> dict[str, object]:
    return {"type": "http.response.body", "body": events.encode(), "more_body": False}
