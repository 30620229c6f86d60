"""POST /v1/messages and /v1/messages/count_tokens."""

import secrets
from typing import Literal, NotRequired, cast

from typing_extensions import TypedDict

from twostroke.cluster.messages import Output
from twostroke.router.api.anthropic.conversion import ConvertedRequest, as_chat_request, signature_of
from twostroke.router.api.anthropic.protocol import CountTokensRequest, MessagesRequest
from twostroke.router.api.chat.format import ChatFormat, parse_tool_arguments
from twostroke.router.api.chat.prompt import PreparedChat, prepare_chat, template_options
from twostroke.router.api.chat.reply_parser import PartKind, ReplyParser, ReplyPart
from twostroke.router.api.errors import ErrorBody, ErrorDetails
from twostroke.router.api.protocol import JsonObject
from twostroke.router.api.response import ResponseWriter, dump
from twostroke.router.api.served_model import ServedModel


class TokenCount(TypedDict):
    input_tokens: int


class MessageUsage(TokenCount):
    """The prompt's length is the sum of the three counts of input tokens."""

    cache_creation_input_tokens: int
    cache_read_input_tokens: int
    output_tokens: int


class ContentBlock(TypedDict):
    type: Literal["text", "thinking", "tool_use"]
    text: NotRequired[str]
    thinking: NotRequired[str]
    signature: NotRequired[str]
    id: NotRequired[str]
    name: NotRequired[str]
    input: NotRequired[JsonObject]


class BlockDelta(TypedDict):
    type: Literal["text_delta", "thinking_delta", "signature_delta", "input_json_delta"]
    text: NotRequired[str]
    thinking: NotRequired[str]
    signature: NotRequired[str]
    partial_json: NotRequired[str]


StopReason = Literal["end_turn", "max_tokens", "model_context_window_exceeded", "stop_sequence", "tool_use"]


class MessageEnding(TypedDict):
    stop_reason: StopReason | None  # None when a stream starts
    stop_sequence: str | None


class AnthropicMessage(MessageEnding):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[ContentBlock]
    usage: MessageUsage


class MessageEvent(TypedDict):
    type: Literal[
        "message_start", "message_delta", "message_stop",
        "content_block_start", "content_block_delta", "content_block_stop",
        "error",
    ]  # fmt: skip
    message: NotRequired[AnthropicMessage]
    index: NotRequired[int]
    content_block: NotRequired[ContentBlock]
    delta: NotRequired[BlockDelta | MessageEnding]
    usage: NotRequired[MessageUsage]
    error: NotRequired[ErrorDetails]


def count_tokens(chat: ChatFormat, body: CountTokensRequest) -> TokenCount:
    request = as_chat_request(body)
    return {"input_tokens": len(chat.tokenize(request.messages, template_options(request), add_special_tokens=False))}


def prepare_messages(chat: ChatFormat, body: MessagesRequest, request_id: str, kv_limit: int | None) -> PreparedChat:
    return prepare_chat(chat, as_chat_request(body), request_id, kv_limit)


class MessagesWriter(ResponseWriter):
    def __init__(self, model: ServedModel, request: PreparedChat) -> None:
        super().__init__(model, request)
        self._parser = ReplyParser(request.form)
        self._request = cast(ConvertedRequest, request.body)
        self._omitted: list[str] = []  # the open block's reasoning, if the client doesn't want it shown
        self._block_index = -1
        self._open_kind: PartKind | None = None

    def start(self) -> str:
        message = self._message([], {"stop_reason": None, "stop_sequence": None})
        return _event({"type": "message_start", "message": message})

    def end(self) -> str:
        return _event({"type": "message_stop"})

    def failure(self, error: ErrorBody) -> str:
        return _event({"type": "error", "error": error["error"]})

    def _events(self, index: int, output: Output) -> str:
        events = ""
        for part in self._parser.read(output):
            if part.kind not in ("arguments", self._open_kind):
                events += self._close_block()
                self._block_index += 1
                self._open_kind = "arguments" if part.kind == "call" else part.kind
                block = _block(part if part.kind == "call" else ReplyPart(part.kind, ""))
                events += _event({"type": "content_block_start", "index": self._block_index, "content_block": block})
            if part.kind == "reasoning" and self._request.omit_thinking:
                self._omitted.append(part.text)
            elif part.kind != "call":
                events += self._add_to_block(_delta(part))
        if output.finish:
            events += self._close_block()
            events += _event({"type": "message_delta", "delta": self._ending(output), "usage": self._usage()})
        return events

    def _add_to_block(self, delta: BlockDelta) -> str:
        return _event({"type": "content_block_delta", "index": self._block_index, "delta": delta})

    def _close_block(self) -> str:
        if self._open_kind is None:
            return ""
        omitted, self._omitted = "".join(self._omitted), []
        events = self._add_to_block({"type": "signature_delta", "signature": signature_of(omitted)}) if omitted else ""
        return events + _event({"type": "content_block_stop", "index": self._block_index})

    def _body(self, results: list[Output]) -> AnthropicMessage:
        [output] = results
        blocks: list[ContentBlock] = []
        for part in self._parser.read(output):
            if part.kind == "arguments":
                blocks[-1]["input"] = parse_tool_arguments(part.text)
            elif part.kind == "reasoning" and self._request.omit_thinking:
                blocks.append({"type": "thinking", "thinking": "", "signature": signature_of(part.text)})
            else:
                blocks.append(_block(part))
        return self._message(blocks, self._ending(output))

    def _message(self, content: list[ContentBlock], ending: MessageEnding) -> AnthropicMessage:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.model.name,
            "content": content,
            **ending,
            "usage": self._usage(),
        }

    def _ending(self, output: Output) -> MessageEnding:
        if output.finish == "length":
            early = self.completion_tokens < (self._request.max_tokens or 0)
            return {"stop_reason": "model_context_window_exceeded" if early else "max_tokens", "stop_sequence": None}
        if output.stop is not None:
            return {"stop_reason": "stop_sequence", "stop_sequence": output.stop}
        return {"stop_reason": "tool_use" if self._parser.awaits_results else "end_turn", "stop_sequence": None}

    def _usage(self) -> MessageUsage:
        return {
            "input_tokens": self.prompt_tokens - self.cached_tokens,
            "cache_creation_input_tokens": 0,  # every prompt is cached, at no cost
            "cache_read_input_tokens": self.cached_tokens,
            "output_tokens": self.completion_tokens,
        }


def _block(part: ReplyPart) -> ContentBlock:
    if part.kind == "call":
        return {"type": "tool_use", "id": f"toolu_{secrets.token_hex(12)}", "name": part.text, "input": {}}
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": part.text, "signature": ""}
    return {"type": "text", "text": part.text}


def _delta(part: ReplyPart) -> BlockDelta:
    if part.kind == "content":
        return {"type": "text_delta", "text": part.text}
    if part.kind == "reasoning":
        return {"type": "thinking_delta", "thinking": part.text}
    return {"type": "input_json_delta", "partial_json": part.text}


def _event(event: MessageEvent) -> str:
    return f"event: {event['type']}\ndata: {dump(event)}\n\n"
