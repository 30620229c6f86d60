"""A background response's log, and the events that follow from it.

A log is a row of 32-bit words: the prompt's cached tokens, each output token, and a negative one for the end. Events
are made from it one token at a time. So their cuts and numbers depend on the tokens alone, and not on the drafts, the
steps, the router or the reader, and a `sequence_number` means the same place on every connection.
"""

import enum
import struct

from twostroke.cluster.messages import Finish, Output
from twostroke.router.api.chat.protocol import ChatRequest
from twostroke.router.api.errors import ErrorBody, error_body
from twostroke.router.api.openai.responses.output import PATH, new_state, response_event, response_json
from twostroke.router.api.openai.responses.plan import Plan
from twostroke.router.api.openai.responses.prepare import PreparedResponse
from twostroke.router.api.openai.responses.writer import LAST_EVENTS, ResponsesWriter
from twostroke.router.api.response import dump
from twostroke.router.api.served_model import ServedModel
from twostroke.router.api.store.backend import Ending
from twostroke.router.core.sequence import DispatchError
from twostroke.text.detokenizer import Detokenizer

_WORD = struct.Struct("<i")
_WORDS_A_TURN = 256  # before other clients get theirs


class End(enum.IntEnum):
    STOP = -1
    LENGTH = -2
    CANCELLED = -3
    FAILED = -4


def append_output(log: bytearray, output: Output) -> None:
    words = output.tokens if log else [output.cached_tokens, *output.tokens]
    log += struct.pack(f"<{len(words)}i", *words)


def append_end(log: bytearray, end: End) -> None:
    log += _WORD.pack(end) if log else _WORD.pack(0) + _WORD.pack(end)


def tokens_of(log: bytes) -> list[int]:
    """Of an open response."""
    return list(struct.unpack(f"<{len(log) // _WORD.size}i", log)[1:])


class Replay(ResponsesWriter):
    """Gives only the events whose number is above `after`."""

    def __init__(self, model: ServedModel, plan: Plan, after: float) -> None:
        sequence, body = plan.sequence, ChatRequest.model_construct(messages=[], stream=True)
        request = PreparedResponse(sequence.id, body, [sequence], None, plan.form, plan.head, plan.tool_names, b"")
        super().__init__(model, request)
        self.plan, self.interval = plan, plan.interval
        self.offset = 0  # in the log
        self._after = after
        self._detokenizer = Detokenizer(
            model.vocabulary,
            sequence.prompt if sequence.options.continues_prompt else (),
            stop=sequence.options.stop,
            stop_token_ids=sequence.params.stop_token_ids,
            min_tokens=sequence.params.min_tokens,
            include_stop=sequence.options.include_stop,
            skip_special=sequence.options.skip_special_tokens,
        )
        self._stop: str | int | None = None
        self._end_word = End.CANCELLED

    def start(self) -> str:
        queued = response_json(self.request.head, new_state(store=True, queued=True))
        return self._response_event("created", queued) + self._response_event("queued", queued)

    def take(self, log: bytearray) -> str:
        """The events of the log's next slice. Call it until `offset` has reached the end."""
        events = []
        for (word,) in _WORD.iter_unpack(log[self.offset : self.offset + _WORDS_A_TURN * _WORD.size]):
            if not self.offset:
                self.cached_tokens = min(word, self.prompt_tokens)
                events.append(self._response_event("in_progress", self.json()))
            elif word >= 0:
                text, _, self._stop = self._detokenizer.feed([word])
                events.append(self.advance(Output(self.id, 0, self.completion_tokens, [word], text=text)))
            else:
                events.append(self._take_end(End(word)))
            self.offset += _WORD.size
        return "".join(events)

    def last_event(self, response: bytes) -> str:
        """With the response as its last owner stored it."""
        status = self._end_status() if self._finish else "failed" if self._end_word is End.FAILED else "cancelled"
        return self._response_event(LAST_EVENTS[status], response.decode())

    def interruption(self, error: DispatchError) -> str:
        """It ends this connection's stream, and not the response. So it takes no number of its own."""
        details = error_body(error, PATH)["error"]
        number = int(max(self._event_count - 1, self._after))
        fields = {**details, "type": "error", "sequence_number": number, "error": details}
        return f"event: error\ndata: {dump(fields)}\n\n"

    def ending(self, error: ErrorBody | None) -> Ending:
        """For the owner, once it has taken the whole log."""
        self._settle("failed" if error else self._end_status() if self._finish else "cancelled", error)
        return Ending(self.json().encode(), self._output_json())

    def _take_end(self, end: End) -> str:
        self._end_word = end
        if end in (End.CANCELLED, End.FAILED):
            return self._events(0, self._held.pop(0).joined()) if self._held else ""
        finish: Finish = "stop" if end is End.STOP else "length"
        text = self._detokenizer.feed([], last=True).text if self._stop is None else ""
        stop = self._stop if isinstance(self._stop, str) else None
        return self.advance(Output(self.id, 0, self.completion_tokens, [], finish, text=text, stop=stop))

    def _emit(self, kind: str, **fields: object) -> None:
        if self._event_count > self._after:
            super()._emit(kind, **fields)
        else:
            self._next_number()

    def _response_event(self, kind: str, response: str) -> str:
        number = self._next_number()
        return response_event(kind, number, response) if number > self._after else ""
