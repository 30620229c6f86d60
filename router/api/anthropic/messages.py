"""POST /v1/messages and /v1/messages/count_tokens."""

import secrets

from twostroke.cluster.messages import Output
from twostroke.router.api.answer import Answer, Context, Json, dump
from twostroke.router.api.anthropic.schemas import CountTokensRequest, MessagesRequest, as_chat_request
from twostroke.router.api.chat.answer_parser import AnswerParser, Kind, Part
from twostroke.router.api.chat.conversation import parse_tool_arguments
from twostroke.router.api.chat.prompt import prepare_chat
from twostroke.router.api.openai.schemas import TokenizeRequest
from twostroke.router.api.openai.tokenize import tokenize

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "arguments": ("input_json_delta", "partial_json"),
}


def count_tokens(context: Context, body: CountTokensRequest) -> Json:
    chat = as_chat_request(body)
    shared = {name: getattr(chat, name) for name in TokenizeRequest.model_fields if hasattr(chat, name)}
    return {"input_tokens": tokenize(context, TokenizeRequest.model_validate(shared))["count"]}


class MessagesAnswer(Answer):
    def __init__(self, context: Context, body: MessagesRequest) -> None:
        chat = as_chat_request(body)
        prompts, form = prepare_chat(chat, context.model)
        super().__init__(context, chat, prompts)
        self._parser = AnswerParser(form)
        self._block_index = -1
        self._open_kind: Kind | None = None

    def start(self) -> str:
        return _event("message_start", message=self._message([], {"stop_reason": None, "stop_sequence": None}))

    def end(self) -> str:
        return _event("message_stop")

    def failure(self, error: Json) -> str:
        return _event("error", error=error["error"])

    def _events(self, index: int, text: Output) -> str:
        events = ""
        for part in self._parser.feed(text.text, last=text.finish is not None):
            if part.kind not in ("arguments", self._open_kind):
                events += self._close_block()
                self._block_index += 1
                self._open_kind = "arguments" if part.kind == "call" else part.kind
                empty = part if part.kind == "call" else Part(part.kind, "")
                events += _event("content_block_start", index=self._block_index, content_block=_block(empty))
            if part.kind != "call":
                kind, field = _DELTAS[part.kind]
                events += _event("content_block_delta", index=self._block_index, delta={"type": kind, field: part.text})
        if text.finish:
            events += self._close_block() + _event("message_delta", delta=self._ending(text), usage=self._usage())
        return events

    def _close_block(self) -> str:
        return "" if self._open_kind is None else _event("content_block_stop", index=self._block_index)

    def _body(self, results: list[Output]) -> Json:
        [text] = results
        blocks: list[Json] = []
        for part in self._parser.feed(text.text, last=True):
            if part.kind == "arguments":
                blocks[-1]["input"] = parse_tool_arguments(part.text)
            else:
                blocks.append(_block(part))
        return self._message(blocks, self._ending(text))

    def _message(self, content: list[Json], ending: Json) -> Json:
        identity = {"id": self.id, "type": "message", "role": "assistant", "model": self.model.name}
        return {**identity, "content": content, **ending, "usage": self._usage()}

    def _ending(self, text: Output) -> Json:
        if text.finish == "length":
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        if text.stop is not None:
            return {"stop_reason": "stop_sequence", "stop_sequence": text.stop}
        return {"stop_reason": "tool_use" if self._parser.call_count else "end_turn", "stop_sequence": None}

    def _usage(self) -> Json:
        return {"input_tokens": self.prompt_tokens, "output_tokens": self.completion_tokens}


def _block(part: Part) -> Json:
    if part.kind == "call":
        return {"type": "tool_use", "id": f"toolu_{secrets.token_hex(12)}", "name": part.text, "input": {}}
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": part.text, "signature": ""}
    return {"type": "text", "text": part.text}


def _event(name: str, **fields: object) -> str:
    return f"event: {name}\ndata: {dump({'type': name, **fields})}\n\n"
