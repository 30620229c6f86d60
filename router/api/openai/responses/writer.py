"""From a reply's parts to a response's items, and to the events that build them."""

import contextlib
import hashlib
import time
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import Any

from twostroke.cluster.messages import Output
from twostroke.router.api.chat.reply_parser import ReplyParser, ReplyPart
from twostroke.router.api.errors import ErrorBody
from twostroke.router.api.openai.responses.conversion import ToolName
from twostroke.router.api.openai.responses.output import (
    EndStatus,
    OutputItem,
    OutputPart,
    ResponseUsage,
    event,
    new_state,
    response_error,
    response_event,
    response_json,
)
from twostroke.router.api.openai.responses.prepare import PreparedResponse
from twostroke.router.api.response import ResponseWriter, dump
from twostroke.router.api.served_model import ServedModel
from twostroke.router.api.store.backend import StoredResponse
from twostroke.router.api.store.client import ResponseStore, StoreUnavailable

_ITEM_TYPES = {"content": "message", "reasoning": "reasoning"}
_TEXT_EVENTS = {
    "message": "output_text",
    "reasoning": "reasoning_text",
    "function_call": "function_call_arguments",
    "custom_tool_call": "custom_tool_call_input",
}
LAST_EVENTS = {"completed": "completed", "incomplete": "incomplete", "cancelled": "incomplete", "failed": "failed"}


class ResponsesWriter(ResponseWriter):
    """Builds the items step by step, streamed or not, so that a response can be stored wherever it ends."""

    gathers = False

    def __init__(self, model: ServedModel, request: PreparedResponse) -> None:
        super().__init__(model, request)
        self.is_stored = request.stored_input is not None
        self.request = request
        self.store: ResponseStore | None = None  # where it goes when it ends
        self._parser = ReplyParser(request.form)
        self._state = new_state(self.is_stored)
        self._ending: str | None = None  # the whole response as JSON, once it has ended
        self._finish: str | None = None
        self._open: OutputItem | None = None
        self._pieces_of_open: list[str] = []
        self._calls = 0
        self._spelled, self._token_ends = bytearray(), list[int]()  # of a reply that may have reasoning
        self._due: list[str] = []
        self._event_count = 0

    def start(self) -> str:
        begun = response_json(self.request.head, new_state(self.is_stored))
        return self._response_event("created", begun) + self._response_event("in_progress", begun)

    def keep_alive(self) -> str:
        """Codex's idle timer takes no notice of a comment."""
        return self._response_event("in_progress", response_json(self.request.head, new_state(self.is_stored)))

    def end(self) -> str:
        return self._response_event(LAST_EVENTS[self._state["status"]], self.json())

    def failure(self, error: ErrorBody) -> str:
        return self.end()

    def whole(self) -> Iterator[str]:
        yield self.json()

    def json(self) -> str:
        return self._ending or response_json(self.request.head, self._state)

    async def conclude(self, error: ErrorBody | None) -> None:
        await self._end("failed" if error else self._end_status(), error)

    async def cancel(self) -> None:
        await self._end("cancelled", None)

    async def _end(self, status: EndStatus, error: ErrorBody | None) -> None:
        if self._ending is not None:
            return
        self._settle(status, error)
        if self.store is None or self.request.stored_input is None:
            return
        with contextlib.suppress(StoreUnavailable):
            stored = StoredResponse(self.json().encode(), self.request.stored_input, self._output_json())
            if await self.store.put(self.id, stored):
                return
        self._state["store"] = False
        self._ending = response_json(self.request.head, self._state)

    def _end_status(self) -> EndStatus:
        """Of an answer that the workers have finished."""
        return "incomplete" if self._is_cut or self._parser.broken_calls else "completed"

    def _settle(self, status: EndStatus, error: ErrorBody | None) -> None:
        if self._open is not None:
            self._keep(self._open, whole=False)
        if error is not None:
            self._state["error"] = response_error(error["error"])
        elif status == "incomplete" and self._is_cut:
            self._state["incomplete_details"] = {"reason": "max_output_tokens"}
        self._state["status"], self._state["usage"] = status, self._usage()
        self._state["completed_at"] = int(time.time()) if status == "completed" else None
        self._ending = self.json()

    def _output_json(self) -> bytes:
        return dump(self._state["output"]).encode()

    @property
    def _is_cut(self) -> bool:
        return self._finish == "length" and self.sequences[0].params.max_tokens > 0

    def _events(self, index: int, output: Output) -> str:
        if self._ending is not None:
            return ""
        if self.request.form.reasoning:
            for token in output.tokens:
                self._spelled += self.model.vocabulary[token]
                self._token_ends.append(len(self._spelled))
        for part in self._parser.read(output):
            if part.kind != "arguments" and not (self._open and self._open["type"] == _ITEM_TYPES.get(part.kind)):
                self._close_item()
                self._open_item(part)
            if part.kind != "call":
                self._pieces_of_open.append(part.text)
                self._emit_text("delta", delta=part.text)
        if output.finish:
            self._finish = output.finish
            self._close_item()
        due, self._due = self._due, []
        return "".join(due)

    def _open_item(self, part: ReplyPart) -> None:
        index = len(self._state["output"])
        name = f"{self.id.removeprefix('resp_')}_{index}"
        item: OutputItem
        if part.kind == "content":
            item = {"id": f"msg_{name}", "type": "message", "status": "in_progress", "role": "assistant", "content": []}
        elif part.kind == "reasoning":
            item = {"id": f"rs_{name}", "type": "reasoning", "status": "in_progress", "summary": [], "content": []}
        else:
            if part.text in self._parser.custom:
                item = {"id": f"ctc_{name}", "type": "custom_tool_call", "status": "in_progress", "input": ""}
            else:
                item = {"id": f"fc_{name}", "type": "function_call", "status": "in_progress", "arguments": ""}
            namespace, item["name"] = self.request.tool_names.get(part.text, ToolName(None, part.text))
            item["call_id"] = f"call_{hashlib.sha256(name.encode()).hexdigest()[:24]}"  # the same on every router
            if namespace:
                item["namespace"] = namespace
            self._calls += 1
        self._open = item
        self._emit("output_item.added", output_index=index, item=item)
        if "content" in item:
            self._emit("content_part.added", **self._place(item), part=_part(item, ""))

    def _close_item(self) -> None:
        if (item := self._open) is None:
            return
        if "call_id" in item and self._calls - 1 in self._parser.broken_calls:
            self._keep(item, whole=False)  # with no `done`, at which Codex would run it
            return
        text, index = "".join(self._pieces_of_open), len(self._state["output"])
        if "content" in item:
            self._emit_text("done", text=text)
            self._emit("content_part.done", **self._place(item), part=_part(item, text))
        elif "input" in item:
            self._emit_text("done", input=text)
        else:
            self._emit_text("done", arguments=text, name=item["name"])
        self._keep(item, whole="call_id" in item or not self._is_cut)
        self._emit("output_item.done", output_index=index, item=item)

    def _keep(self, item: OutputItem, whole: bool) -> None:
        text, self._pieces_of_open, self._open = "".join(self._pieces_of_open), [], None
        if "content" in item:
            item["content"] = [_part(item, text)]
        elif "input" in item:
            item["input"] = text
        else:
            item["arguments"] = text
        item["status"] = "completed" if whole else "incomplete"
        self._state["output"].append(item)

    def _place(self, item: OutputItem) -> dict[str, Any]:
        place = {"item_id": item["id"], "output_index": len(self._state["output"])}
        return place | {"content_index": 0} if "content" in item else place

    def _emit_text(self, stage: str, **fields: object) -> None:
        assert self._open is not None
        if self._open["type"] == "message":
            fields["logprobs"] = []
        self._emit(f"{_TEXT_EVENTS[self._open['type']]}.{stage}", **self._place(self._open), **fields)

    def _emit(self, kind: str, **fields: object) -> None:
        if self.streamed:
            self._due.append(event(kind, self._next_number(), dump(fields)))

    def _response_event(self, kind: str, response: str) -> str:
        return response_event(kind, self._next_number(), response)

    def _next_number(self) -> int:
        self._event_count += 1
        return self._event_count - 1

    def _usage(self) -> ResponseUsage:
        return {
            "input_tokens": self.prompt_tokens,
            "output_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            # Every prompt is cached, at no cost.
            "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens()},
        }

    def _reasoning_tokens(self) -> int:
        """Those that spell the reasoning's text. Counting them by step would depend on the drafts."""
        count = end = 0
        for item in self._state["output"]:
            if item["type"] == "reasoning":
                text = item["content"][0]["text"].strip().encode()
                start = max(self._spelled.find(text, end), end)  # it isn't found if it had invalid bytes
                end = min(start + len(text), len(self._spelled))
                count += bisect_left(self._token_ends, end) + 1 - bisect_right(self._token_ends, start)
        return count


def _part(item: OutputItem, text: str) -> OutputPart:
    if item["type"] == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": []}
