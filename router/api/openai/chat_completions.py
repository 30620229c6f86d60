"""The response of POST /v1/chat/completions."""

import secrets
from json.encoder import encode_basestring_ascii
from typing import Literal, NotRequired

from typing_extensions import TypedDict

from twostroke.cluster.messages import Output
from twostroke.router.api.chat.prompt import PreparedChat
from twostroke.router.api.chat.reply_parser import ReplyParser
from twostroke.router.api.openai.logprobs import ChatLogprobs, chat_logprobs
from twostroke.router.api.openai.writer import ChoiceDetails, CompletionUsage, Envelope, OpenAiWriter
from twostroke.router.api.served_model import ServedModel


class CalledFunction(TypedDict):
    name: NotRequired[str]  # a stream has it in a call's first chunk only, as it has `id` and `type`
    arguments: str


class CalledCustomTool(TypedDict):
    name: NotRequired[str]
    input: str


class AssistantToolCall(TypedDict):
    index: NotRequired[int]  # in a stream
    id: NotRequired[str]
    type: NotRequired[Literal["function", "custom"]]
    function: NotRequired[CalledFunction]
    custom: NotRequired[CalledCustomTool]


class ChatDelta(TypedDict, total=False):
    role: Literal["assistant"]
    content: str
    reasoning: str
    reasoning_content: str
    tool_calls: list[AssistantToolCall]
    function_call: CalledFunction  # in their place, if the request had `functions`


class AssistantMessage(TypedDict):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    reasoning: NotRequired[str]
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[AssistantToolCall]]
    function_call: NotRequired[CalledFunction]


class ChatChoice(ChoiceDetails):
    index: int
    message: AssistantMessage
    logprobs: ChatLogprobs | None


class ChatChunkChoice(ChoiceDetails):
    index: int
    delta: ChatDelta
    logprobs: ChatLogprobs | None
    draft_characters: NotRequired[int]


class ChatCompletion(Envelope):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    usage: CompletionUsage


class ChatCompletionChunk(Envelope):
    object: Literal["chat.completion.chunk"]
    choices: list[ChatChunkChoice]
    usage: NotRequired[CompletionUsage | None]


class ChatWriter(OpenAiWriter):
    def __init__(self, model: ServedModel, request: PreparedChat) -> None:
        super().__init__(model, request)
        self._parsers = [] if request.form.plain else [ReplyParser(request.form) for _ in self.sequences]
        self._in_custom_call = [False] * len(self._parsers)
        self._legacy_calls = bool(request.body.functions)
        self._wants_logprobs = bool(request.body.logprobs)
        self._marks_drafts = bool(request.body.return_draft_characters)
        if self._marks_drafts:
            self.interval = 1  # drafts lead each step, so steps must stay apart
        self._has_extras = self._wants_logprobs or self._marks_drafts or self._token_ids or self._running_usage

    def start(self) -> str:
        openings: list[ChatChunkChoice] = [
            {"index": index, "delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
            for index in range(len(self.sequences))
        ]
        return "".join(map(self._chunk, openings))

    def _empty_chunk(self) -> ChatCompletionChunk:
        return {**self._envelope, "object": "chat.completion.chunk", "choices": []}

    def _events(self, index: int, output: Output) -> str:
        if not (self._has_extras or self._parsers or output.finish):
            if not output.text:
                return ""
            return (
                f'{self._chunk_start}{{"index":{index},"delta":{{"content":{encode_basestring_ascii(output.text)}}},'
                f'"logprobs":null,"finish_reason":null}}{self._chunk_end}'
            )
        delta = self._delta(index, output)
        if not (delta or self._has_extras or output.finish):
            return ""
        logprobs, details = self._logprobs(output), self._chat_details(index, output)
        choice: ChatChunkChoice = {"index": index, "delta": delta, "logprobs": logprobs, **details}
        if self._marks_drafts:
            choice["draft_characters"] = self._draft_characters(output, delta)
        return self._chunk(choice)

    def _body(self, results: list[Output]) -> ChatCompletion:
        choices = [self._choice(index, output) for index, output in enumerate(results)]
        return {**self._envelope, "object": "chat.completion", "choices": choices, "usage": self._usage()}

    def _choice(self, index: int, output: Output) -> ChatChoice:
        delta = self._delta(index, output)
        for call in delta.get("tool_calls", ()):
            del call["index"]
        message: AssistantMessage = {"role": "assistant", "content": None if delta else "", "refusal": None, **delta}
        logprobs, details = self._logprobs(output), self._chat_details(index, output)
        return {"index": index, "message": message, "logprobs": logprobs, **details}

    def _logprobs(self, output: Output) -> ChatLogprobs | None:
        if not self._wants_logprobs:
            return None
        return chat_logprobs(self.model.vocabulary, output.tokens, output.logprobs or [])

    def _chat_details(self, index: int, output: Output) -> ChoiceDetails:
        details = self._details(output)
        if output.finish == "stop" and self._parsers and self._parsers[index].awaits_results:
            details["finish_reason"] = "function_call" if self._legacy_calls else "tool_calls"
        return details

    def _delta(self, index: int, output: Output) -> ChatDelta:
        if not self._parsers:
            return {"content": output.text} if output.text else {}
        parser = self._parsers[index]
        delta: ChatDelta = {}
        content: list[str] = []
        calls: list[AssistantToolCall] = []
        call_index = parser.call_count - 1
        for kind, piece in parser.read(output):
            if kind == "content":
                content.append(piece)
            elif kind == "reasoning":  # clients know the field under either name
                delta["reasoning_content"] = delta["reasoning"] = delta.get("reasoning", "") + piece
            elif kind == "call":
                call_index += 1
                self._in_custom_call[index] = piece in parser.custom
                calls.append(_new_call(call_index, piece, self._in_custom_call[index]))
            else:
                calls = calls or [{"index": call_index}]
                if self._in_custom_call[index]:
                    calls[-1].setdefault("custom", {"input": ""})["input"] = piece
                else:
                    calls[-1].setdefault("function", {"arguments": ""})["arguments"] = piece
        if content:
            delta["content"] = "".join(content)
        if calls and self._legacy_calls:
            delta["function_call"] = calls[0]["function"]
        elif calls:
            delta["tool_calls"] = calls
        return delta

    def _draft_characters(self, output: Output, delta: ChatDelta) -> int:
        """How many of the chunk's first characters, reasoning before content, came from accepted drafts."""
        if not output.accepted:
            return 0
        vocabulary = self.model.vocabulary
        own = b"".join(
            vocabulary[token] for token in output.tokens[output.accepted :] if token not in vocabulary.special_ids
        )
        shown = delta.get("reasoning", "") + delta.get("content", "")
        return max(len(shown) - len(own.decode(errors="ignore")), 0)


def _new_call(index: int, name: str, custom: bool) -> AssistantToolCall:
    call_id = f"call_{secrets.token_hex(12)}"
    if custom:
        return {"index": index, "id": call_id, "type": "custom", "custom": {"name": name, "input": ""}}
    return {"index": index, "id": call_id, "type": "function", "function": {"name": name, "arguments": ""}}
