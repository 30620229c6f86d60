"""POST /v1/chat/completions."""

import secrets
from json.encoder import encode_basestring_ascii

from twostroke.cluster.messages import Output
from twostroke.router.api.answer import Context, Json
from twostroke.router.api.chat.answer_parser import AnswerParser
from twostroke.router.api.chat.prompt import prepare_chat
from twostroke.router.api.openai.answer import OpenAiAnswer
from twostroke.router.api.openai.logprobs import chat_logprobs
from twostroke.router.api.openai.schemas import ChatRequest


class ChatAnswer(OpenAiAnswer):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, context: Context, body: ChatRequest) -> None:
        prompts, form = prepare_chat(body, context.model)
        super().__init__(context, body, prompts)
        self._parsers = [] if form.plain else [AnswerParser(form) for _ in self.sequences]
        self._wants_logprobs = bool(body.logprobs)
        self._marks_drafts = bool(body.return_draft_characters)
        if self._marks_drafts:
            self.interval = 1  # drafts lead each step, so steps must stay apart
        self._has_extras = self._wants_logprobs or self._marks_drafts or self._token_ids or self._running_usage

    def start(self) -> str:
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return "".join(self._chunk({"index": index} | opening) for index in range(len(self.sequences)))

    def _events(self, index: int, text: Output) -> str:
        if not (self._has_extras or self._parsers or text.finish):
            if not text.text:
                return ""
            return (
                f'{self._head}{{"index":{index},"delta":{{"content":{encode_basestring_ascii(text.text)}}},'
                f'"logprobs":null,"finish_reason":null}}{self._tail}'
            )
        delta = self._delta(index, text)
        if not (delta or self._has_extras or text.finish):
            return ""
        choice = self._chat_choice(index, text, {"delta": delta})
        if self._marks_drafts:
            choice["draft_characters"] = self._draft_characters(text, delta)
        return self._chunk(choice)

    def _whole_choice(self, index: int, text: Output) -> Json:
        delta = self._delta(index, text)
        for call in delta.get("tool_calls", ()):
            del call["index"]
        message = {"role": "assistant", "content": None if delta else "", "refusal": None} | delta
        return self._chat_choice(index, text, {"message": message})

    def _chat_choice(self, index: int, text: Output, content: Json) -> Json:
        logprobs = None
        if self._wants_logprobs:
            logprobs = chat_logprobs(self.model.vocabulary, text.tokens, text.logprobs or [])
        choice = self._choice(index, text, content, logprobs)
        if text.finish == "stop" and self._parsers and self._parsers[index].call_count:
            choice["finish_reason"] = "tool_calls"
        return choice

    def _delta(self, index: int, text: Output) -> Json:
        if not self._parsers:
            return {"content": text.text} if text.text else {}
        parser = self._parsers[index]
        call_index = parser.call_count - 1
        delta: Json = {}
        for kind, piece in parser.feed(text.text, last=text.finish is not None):
            if kind == "content":
                delta["content"] = delta.get("content", "") + piece
            elif kind == "reasoning":  # clients know the field under either name
                delta["reasoning_content"] = delta["reasoning"] = piece
            elif kind == "call":
                call_index += 1
                call = {"index": call_index, "id": f"call_{secrets.token_hex(12)}", "type": "function"}
                delta.setdefault("tool_calls", []).append(call | {"function": {"name": piece, "arguments": ""}})
            else:
                calls = delta.setdefault("tool_calls", [{"index": call_index, "function": {"arguments": ""}}])
                calls[-1]["function"]["arguments"] += piece
        return delta

    def _draft_characters(self, text: Output, delta: Json) -> int:
        """How many of the chunk's first characters, reasoning before content, came from accepted drafts."""
        if not text.accepted:
            return 0
        vocabulary = self.model.vocabulary
        own = b"".join(
            vocabulary[token] for token in text.tokens[text.accepted :] if token not in vocabulary.special_ids
        )
        shown = delta.get("reasoning", "") + delta.get("content", "")
        return max(len(shown) - len(own.decode(errors="ignore")), 0)
