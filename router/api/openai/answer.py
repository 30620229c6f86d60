"""The envelope that chat and text completions share."""

from abc import abstractmethod
from typing import ClassVar

from twostroke.cluster.messages import Output
from twostroke.router.api.answer import Answer, Context, Json, dump
from twostroke.router.api.openai.schemas import GenerationRequest, StreamOptions
from twostroke.router.api.sequences import Prompts

_DONE = "data: [DONE]\n\n"


class OpenAiAnswer(Answer):
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, context: Context, body: GenerationRequest, prompts: Prompts) -> None:
        super().__init__(context, body, prompts)
        options = body.stream_options or StreamOptions()
        self._final_usage = bool(options.include_usage)
        self._running_usage = self._final_usage and bool(options.continuous_usage_stats)
        self._token_ids = bool(body.return_token_ids)
        self._user_stop_ids = body.stop_token_ids or ()
        # All chunks start and end alike, so that most need only their text encoded.
        self._head = f'data: {dump(self._envelope(self.chunk_object))[:-1]},"choices":['
        self._tail = '],"usage":null}\n\n' if self._final_usage else "]}\n\n"

    @abstractmethod
    def _whole_choice(self, index: int, text: Output) -> Json: ...

    def end(self) -> str:
        return f'{self._head}],"usage":{dump(self._usage())}}}\n\n{_DONE}' if self._final_usage else _DONE

    def failure(self, error: Json) -> str:
        return f"data: {dump(error)}\n\n{_DONE}"

    def _body(self, results: list[Output]) -> Json:
        choices = [self._whole_choice(index, text) for index, text in enumerate(results)]
        return self._envelope(self.whole_object) | {"choices": choices, "usage": self._usage()}

    def _chunk(self, choice: Json) -> str:
        tail = f'],"usage":{dump(self._usage())}}}\n\n' if self._running_usage else self._tail
        return self._head + dump(choice) + tail

    def _choice(self, index: int, text: Output, content: Json, logprobs: Json | None) -> Json:
        choice = {"index": index, **content, "logprobs": logprobs, "finish_reason": text.finish}
        if text.finish:
            stop_id = text.tokens[-1] if text.tokens and text.tokens[-1] in self._user_stop_ids else None
            choice["stop_reason"] = (text.stop or stop_id) if text.finish == "stop" else None
        if self._token_ids:
            choice["token_ids"] = text.tokens
            if text.position == 0:
                choice["prompt_token_ids"] = self._prompt_of(text)[1]
        return choice

    def _envelope(self, kind: str) -> Json:
        return {"id": self.id, "object": kind, "created": self.created, "model": self.model.name}

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
            "completion_tokens_details": {
                "accepted_prediction_tokens": self.accepted,
                "rejected_prediction_tokens": self.drafted - self.accepted,
            },
        }
