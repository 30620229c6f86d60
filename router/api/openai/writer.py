"""What the responses of chat and text completions share."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Literal, NotRequired

from typing_extensions import TypedDict

from twostroke.cluster.messages import Output
from twostroke.router.api.errors import ErrorBody
from twostroke.router.api.protocol import StreamOptions
from twostroke.router.api.response import ResponseWriter, dump, dump_in_pieces
from twostroke.router.api.sequences import PreparedRequest
from twostroke.router.api.served_model import ServedModel

_LAST_EVENT = "data: [DONE]\n\n"


class PromptTokensDetails(TypedDict):
    cached_tokens: int


class CompletionTokensDetails(TypedDict):
    accepted_prediction_tokens: int
    rejected_prediction_tokens: int


class CompletionUsage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: CompletionTokensDetails


class Envelope(TypedDict):
    id: str
    created: int
    model: str


class ChoiceDetails(TypedDict):
    finish_reason: Literal["stop", "length", "tool_calls", "function_call"] | None  # None before a stream's last chunk
    stop_reason: NotRequired[str | int | None]
    token_ids: NotRequired[list[int]]
    prompt_token_ids: NotRequired[list[int]]


class OpenAiWriter(ResponseWriter):
    def __init__(self, model: ServedModel, request: PreparedRequest) -> None:
        super().__init__(model, request)
        options = request.body.stream_options or StreamOptions()
        self._final_usage = bool(options.include_usage)
        self._running_usage = self._final_usage and bool(options.continuous_usage_stats)
        self._token_ids = bool(request.body.return_token_ids)
        self._scores_prompt = request.sequences[0].params.prompt_logprobs is not None
        self._user_stop_ids = request.body.stop_token_ids or ()
        self._envelope: Envelope = {"id": self.id, "created": self.created, "model": model.name}
        # All chunks start and end alike, so that most need only their text encoded.
        self._chunk_start = "data: " + dump(self._empty_chunk()).removesuffix("]}")
        self._chunk_end = '],"usage":null}\n\n' if self._final_usage else "]}\n\n"

    @abstractmethod
    def _empty_chunk(self) -> Mapping[str, object]:
        """A chunk whose last field is an empty list of choices."""

    @abstractmethod
    def _choice(self, index: int, output: Output) -> ChoiceDetails:
        """One of the choices of a whole body."""

    def _pieces(self, results: list[Output]) -> Iterator[str]:
        """Choice by choice, since each may repeat the prompt."""
        before, opening, after = dump(self._body([])).partition('"choices":[')
        yield before + opening
        for index, output in enumerate(results):
            yield "," if index else ""
            yield from dump_in_pieces(self._choice(index, output))
        yield after

    def end(self) -> str:
        return self._chunk_start + self._usage_end() + _LAST_EVENT if self._final_usage else _LAST_EVENT

    def failure(self, error: ErrorBody) -> str:
        return f"data: {dump(error)}\n\n{_LAST_EVENT}"

    def _chunk(self, choice: ChoiceDetails) -> str:
        text = "".join(dump_in_pieces(choice)) if self._scores_prompt else dump(choice)
        return self._chunk_start + text + (self._usage_end() if self._running_usage else self._chunk_end)

    def _usage_end(self) -> str:
        return f'],"usage":{dump(self._usage())}}}\n\n'

    def _details(self, output: Output) -> ChoiceDetails:
        details: ChoiceDetails = {"finish_reason": output.finish}
        if output.finish:
            stop_id = output.tokens[-1] if output.tokens and output.tokens[-1] in self._user_stop_ids else None
            details["stop_reason"] = (output.stop or stop_id) if output.finish == "stop" else None
        if self._token_ids:
            details["token_ids"] = output.tokens
            if output.position == 0:
                details["prompt_token_ids"] = self._prompt_of(output)[1]
        return details

    def _usage(self) -> CompletionUsage:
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
