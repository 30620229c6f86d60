"""The respond step: from the outputs of a request's sequences to a stream of events, or to one body."""

import asyncio
import dataclasses
import json
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from twostroke.cluster.messages import Output
from twostroke.router.api.errors import ErrorBody, error_body, error_response
from twostroke.router.api.sequences import PreparedRequest
from twostroke.router.api.served_model import ServedModel
from twostroke.router.core.dispatcher import Stream
from twostroke.router.core.sequence import DispatchError

logger = logging.getLogger(__name__)

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]
_KEEP_ALIVE = ": keep-alive\n\n"
_INLINE_TOKENS = 2048  # a longer body, or one with logprobs, is written off the event loop
_MANY_LOGPROBS = 20_000
# ASCII only: some clients split a stream's lines at U+2028 and U+0085 too.
_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False)
dump = _ENCODER.encode


class ResponseWriter(ABC):
    """One route's format. Either `start`, `advance` for each `Output` and `end` make events, or `whole` one body."""

    def __init__(self, model: ServedModel, request: PreparedRequest) -> None:
        self.id = request.id
        self.model = model
        self.created = int(time.time())
        self.streamed = bool(request.body.stream)
        self.sequences = request.sequences
        self.interval = model.settings.stream_interval
        self._n = request.body.n or 1
        self._per_prompt = request.body.best_of or self._n
        self.prompt_tokens = sum(len(sequence.prompt) for sequence in self.sequences[:: self._per_prompt])
        self.completion_tokens = self.cached_tokens = self.drafted = self.accepted = 0
        self._indices = {sequence.id: index for index, sequence in enumerate(self.sequences)}
        self._held: list[list[Output]] = [[] for _ in self.sequences]

    @abstractmethod
    def start(self) -> str: ...

    @abstractmethod
    def end(self) -> str: ...

    @abstractmethod
    def failure(self, error: ErrorBody) -> str:
        """The events that end a stream which has failed."""

    @abstractmethod
    def _events(self, index: int, output: Output) -> str: ...

    @abstractmethod
    def _body(self, results: list[Output]) -> Mapping[str, object]:
        """`results` has the whole text of each choice, in order."""

    def advance(self, output: Output) -> str:
        """Take one step of one sequence, and return the events that are due."""
        index = self._indices[output.request]
        self.completion_tokens += len(output.tokens)
        if output.drafted:
            self.drafted += output.drafted
            self.accepted += output.accepted
        if output.cached_tokens and index % self._per_prompt == 0:  # a prompt counts once, however many its choices
            self.cached_tokens += output.cached_tokens
        if self.streamed and (self.interval == 1 or output.position == 0):
            return self._events(index, output)
        held = self._held[index]
        held.append(output)
        if self.streamed and (
            output.finish or output.position + len(output.tokens) - held[0].position >= self.interval
        ):
            self._held[index] = []
            return self._events(index, _joined(held))
        return ""

    def whole(self) -> bytes:
        results: list[Output] = []
        for first in range(0, len(self.sequences), self._per_prompt):
            candidates = [_joined(outputs) for outputs in self._held[first : first + self._per_prompt]]
            if len(candidates) > self._n:
                candidates.sort(key=_mean_logprob, reverse=True)
            results += candidates[: self._n]
        body = self._body(results)
        entries = (entry for output in results for entry in (*(output.logprobs or ()), *(output.prompt_logprobs or ())))
        if sum(1 + len(entry.top) for entry in entries) > _MANY_LOGPROBS:
            return "".join(_ENCODER.iterencode(body)).encode()  # slower, but it lets the event loop's thread run
        return dump(body).encode()

    def _prompt_of(self, output: Output) -> tuple[int, list[int]]:
        """The index and the tokens of the prompt that `output` continues."""
        index = self._indices[output.request]
        return index // self._per_prompt, self.sequences[index].prompt


class GenerationResponse(Response):
    """Sends what the writer makes of the outputs as they arrive, and cancels the work if the client leaves."""

    def __init__(self, writer: ResponseWriter, stream: Stream, headers: dict[str, str]) -> None:
        super().__init__()
        self._writer = writer
        self._stream = stream
        self._extra_headers = headers
        self._started = False
        self._client_left = False
        self._logged_text: list[str] | None = [] if writer.model.settings.log_text else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, outcome = time.monotonic(), "failed"
        watcher = asyncio.create_task(self._watch(receive))
        try:
            await (self._send_events(send) if self._writer.streamed else self._send_whole(scope, receive, send))
            outcome = "was abandoned" if self._client_left else "finished"
        except DispatchError as error:
            outcome = f"failed with {error.status} ({error.code})"
            if self._started:
                await send(_last_chunk(self._writer.failure(error_body(error, scope["path"]))))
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
        writer, stream = self._writer, self._stream
        while not stream.done:
            outputs = await stream.read()
            events = ""
            # The status line waits for the first output or keep-alive, so that an early failure is an HTTP error.
            if not self._started:
                self._started = True
                extra = [(name.encode(), value.encode()) for name, value in self._extra_headers.items()]
                await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS + extra})
                events = writer.start()
            for output in outputs:
                if output.prompt_logprobs:
                    events += await asyncio.to_thread(writer.advance, output)
                else:
                    events += writer.advance(output)
            if self._logged_text is not None:
                self._logged_text += (output.text for output in outputs)
            if stream.done:
                await send(_last_chunk(events + writer.end()))
                return
            if events or not outputs:
                await send({"type": "http.response.body", "body": (events or _KEEP_ALIVE).encode(), "more_body": True})

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        writer, stream = self._writer, self._stream
        while not stream.done:
            for output in await stream.read():
                writer.advance(output)
                if self._logged_text is not None:
                    self._logged_text.append(output.text)
        if self._client_left:
            return
        large = writer.completion_tokens > _INLINE_TOKENS or writer.sequences[0].params.logprobs is not None
        body = await asyncio.to_thread(writer.whole) if large else writer.whole()
        await Response(body, headers=self._extra_headers, media_type="application/json")(scope, receive, send)

    def _log(self, outcome: str, seconds: float) -> None:
        writer = self._writer
        counts = f"{writer.prompt_tokens} prompt and {writer.completion_tokens} output tokens"
        logger.info("%s %s: %s in %.2f s", writer.id, outcome, counts, seconds)
        if self._logged_text is not None:
            prompt = writer.model.decode(writer.sequences[0].prompt)
            logger.info("%s prompt %r, output %r", writer.id, prompt, "".join(self._logged_text))


def _last_chunk(events: str) -> dict[str, object]:
    return {"type": "http.response.body", "body": events.encode(), "more_body": False}


def _joined(outputs: list[Output]) -> Output:
    first = outputs[0]
    return dataclasses.replace(
        outputs[-1],
        position=first.position,
        tokens=[token for output in outputs for token in output.tokens],
        text="".join(output.text for output in outputs),
        logprobs=[entry for output in outputs for entry in output.logprobs or ()],
        prompt_logprobs=first.prompt_logprobs,
    )


def _mean_logprob(output: Output) -> float:
    entries = output.logprobs or ()
    return sum(entry.logprob for entry in entries) / max(len(entries), 1)
