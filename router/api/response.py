"""The respond step: from the outputs of a request's sequences to a stream of events, or to one body."""

import asyncio
import dataclasses
import json
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import islice

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from twostroke.cluster.messages import Output
from twostroke.cluster.sampling import TokenLogprobs
from twostroke.router.api.connection import ClientLeft, in_thread, while_connected
from twostroke.router.api.errors import ErrorBody, error_body, error_response
from twostroke.router.api.sequences import PreparedRequest
from twostroke.router.api.served_model import ServedModel
from twostroke.router.core.dispatcher import KEEP_ALIVE_SECONDS, Stream
from twostroke.router.core.sequence import DispatchError

logger = logging.getLogger(__name__)

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]
KEEP_ALIVE = ": keep-alive\n\n"
_INLINE_TOKENS = 4096  # with more, prompts included, or with logprobs, a body is written off the event loop
# Between two slices, the other clients get their turn, and this one must have taken the last.
_EVENTS_SLICE = 2**16  # characters
_BODY_SLICE = 2**20
_ITEMS_A_PIECE = 256
# ASCII only: some clients split a stream's lines at U+2028 and U+0085 too.
dump = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=list).encode


def dump_in_pieces(value: object) -> Iterator[str]:
    """`dump` holds the interpreter's lock from start to end, and needs all of an iterator's items at once."""
    if isinstance(value, dict) and value:
        for index, (key, item) in enumerate(value.items()):
            yield f"{',' if index else '{'}{dump(key)}:"
            yield from _each_in_pieces(item) if key == "choices" and item else dump_in_pieces(item)
        yield "}"
    elif isinstance(value, list | Iterator):
        items, mark = iter(value), "["
        while batch := list(islice(items, _ITEMS_A_PIECE)):
            yield mark + dump(batch)[1:-1]
            mark = ","
        yield "[]" if mark == "[" else "]"
    else:
        yield dump(value)


def _each_in_pieces(items: list[object]) -> Iterator[str]:
    """For items that may each be large."""
    for index, item in enumerate(items):
        yield "," if index else "["
        yield from dump_in_pieces(item)
    yield "]"


class _Gathered:
    """A sequence's steps, joined as they come: kept apart, they would take ten times the memory."""

    def __init__(self, first: Output) -> None:
        self.tokens: list[int] = []
        self._logprobs: list[TokenLogprobs] = []
        self._texts: list[str] = []
        self._first = self._last = first

    def add(self, output: Output) -> None:
        self.tokens += output.tokens
        self._logprobs += output.logprobs or ()
        self._texts.append(output.text)
        self._last = output

    def joined(self) -> Output:
        return dataclasses.replace(
            self._last,
            position=self._first.position,
            tokens=self.tokens,
            text="".join(self._texts),
            logprobs=self._logprobs,
            prompt_logprobs=self._first.prompt_logprobs,
        )


class ResponseWriter(ABC):
    """One route's format. Either `start`, `advance` for each `Output` and `end` make events, or `whole` one body."""

    gathers = True  # the outputs for `whole`. Otherwise `_events` gets each of them, streamed or not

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
        self._held: dict[int, _Gathered] = {}
        self._uncounted_prompts = set(range(0, len(self.sequences), self._per_prompt))

    @abstractmethod
    def start(self) -> str: ...

    @abstractmethod
    def end(self) -> str: ...

    @abstractmethod
    def failure(self, error: ErrorBody) -> str:
        """The events that end a stream which has failed."""

    @abstractmethod
    def _events(self, index: int, output: Output) -> str: ...

    def _body(self, results: list[Output]) -> Mapping[str, object]:
        """`results` has the whole text of each choice, in order. Only a writer that gathers them needs this."""
        raise NotImplementedError

    def keep_alive(self) -> str:
        return KEEP_ALIVE

    async def conclude(self, error: ErrorBody | None) -> None:  # noqa: B027
        """Awaited once the outputs have ended, and before the client learns of that."""

    def count_cached(self, output: Output) -> None:
        """A prompt counts once, however many its choices and their attempts."""
        if output.position == 0 and (index := self._indices[output.request]) in self._uncounted_prompts:
            self._uncounted_prompts.remove(index)
            self.cached_tokens += min(output.cached_tokens, len(self.sequences[index].prompt))

    def advance(self, output: Output) -> str:
        """Take one step of one sequence, and return the events that are due."""
        index = self._indices[output.request]
        self.completion_tokens += len(output.tokens)
        if output.drafted:
            self.drafted += output.drafted
            self.accepted += output.accepted
        if output.cached_tokens:
            self.count_cached(output)
        if (self.interval == 1 or output.position == 0) if self.streamed else not self.gathers:
            return self._events(index, output)
        held = self._held.get(index) or self._held.setdefault(index, _Gathered(output))
        held.add(output)
        if self.streamed and (output.finish or len(held.tokens) >= self.interval):
            return self._events(index, self._held.pop(index).joined())
        return ""

    def whole(self) -> Iterator[str]:
        """The body, in pieces that are made as they are asked for."""
        results: list[Output] = []
        for first in range(0, len(self.sequences), self._per_prompt):
            candidates = [self._held.pop(index).joined() for index in range(first, first + self._per_prompt)]
            if len(candidates) > self._n:
                candidates.sort(key=_mean_logprob, reverse=True)
            results += candidates[: self._n]
        yield from self._pieces(results)

    def _pieces(self, results: list[Output]) -> Iterator[str]:
        return dump_in_pieces(self._body(results))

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
        self._logged_text: list[str] | None = [] if writer.model.settings.log_text else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, outcome = time.monotonic(), "failed"
        try:
            async with while_connected(receive):
                await (self._send_events(send) if self._writer.streamed else self._send_whole(send))
            outcome = "finished"
        except ClientLeft:
            outcome = "was abandoned"
        except DispatchError as error:
            outcome = f"failed with {error.status} ({error.code})"
            await self._writer.conclude(body := error_body(error, scope["path"]))
            if self._started:
                await send(chunk(self._writer.failure(body), last=True))
            else:
                await error_response(error, scope["path"], self._extra_headers)(scope, receive, send)
        finally:
            self._stream.close()
            self._log(outcome, time.monotonic() - began)

    async def _start(self, send: Send, headers: list[tuple[bytes, bytes]]) -> None:
        self._started = True
        extra = [(name.encode(), value.encode()) for name, value in self._extra_headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": headers + extra})

    async def _read(self) -> list[Output]:
        if self._stream.backlog:  # or a client that is behind would keep the loop until it has caught up
            await asyncio.sleep(0)
        outputs = await self._stream.read()
        if self._logged_text is not None:
            self._logged_text += (output.text for output in outputs)
        return outputs

    async def _send_events(self, send: Send) -> None:
        writer, stream, sent_at = self._writer, self._stream, time.monotonic()
        while not stream.done:
            outputs = await self._read()
            events = ""
            # The status line waits for the first output or keep-alive, so that an early failure is an HTTP error.
            if not self._started:
                await self._start(send, STREAM_HEADERS)
                if outputs:
                    writer.count_cached(outputs[0])  # Anthropic's first event has the count
                events = writer.start()
            for output in outputs:
                if len(events) >= _EVENTS_SLICE:
                    await send(chunk(events))
                    await asyncio.sleep(0)
                    events = ""
                if output.prompt_logprobs:
                    events += await in_thread(None, partial(writer.advance, output))
                else:
                    events += writer.advance(output)
            if stream.done:
                await writer.conclude(None)
                await send(chunk(events + writer.end(), last=True))
                return
            # Outputs may make no event for long, as when a part of a tool call is held back.
            if events or not outputs or time.monotonic() - sent_at >= KEEP_ALIVE_SECONDS:
                await send(chunk(events or writer.keep_alive()))
                sent_at = time.monotonic()

    async def _send_whole(self, send: Send) -> None:
        writer, stream = self._writer, self._stream
        while not stream.done:
            for output in await self._read():
                writer.advance(output)
        await writer.conclude(None)
        tokens = writer.completion_tokens + sum(len(sequence.prompt) for sequence in writer.sequences)
        large = tokens > _INLINE_TOKENS or writer.sequences[0].params.logprobs is not None
        next_slice, last = partial(_slice, writer.whole()), False
        while not last:
            text = await in_thread(None, next_slice) if large else next_slice()
            last = len(text) < _BODY_SLICE
            if not self._started:
                length = [(b"content-length", b"%d" % len(text))] if last else []
                await self._start(send, [(b"content-type", b"application/json"), *length])
            await send(chunk(text, last))

    def _log(self, outcome: str, seconds: float) -> None:
        writer = self._writer
        counts = f"{writer.prompt_tokens} prompt and {writer.completion_tokens} output tokens"
        logger.info("%s %s: %s in %.2f s", writer.id, outcome, counts, seconds)
        if self._logged_text is not None:
            prompt = writer.model.decode(writer.sequences[0].prompt)
            logger.info("%s prompt %r, output %r", writer.id, prompt, "".join(self._logged_text))


def chunk(text: str, last: bool = False) -> dict[str, object]:
    return {"type": "http.response.body", "body": text.encode(), "more_body": not last}


def _slice(pieces: Iterator[str]) -> str:
    """Only the last slice is short."""
    taken, length = [], 0
    while length < _BODY_SLICE and (piece := next(pieces, None)) is not None:
        taken.append(piece)
        length += len(piece)
    return "".join(taken)


def _mean_logprob(output: Output) -> float:
    entries = output.logprobs or ()
    return sum(entry.logprob for entry in entries) / max(len(entries), 1)
