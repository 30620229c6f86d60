"""What the answers of all routes share: the sequences behind them, their totals, and their two ways out."""

import dataclasses
import json
import time
from abc import ABC, abstractmethod
from typing import Any

from twostroke.cluster.messages import Output
from twostroke.router.api.grammar import Constraint
from twostroke.router.api.openai.schemas import GenerationRequest
from twostroke.router.api.sequences import Prompts, make_sequences
from twostroke.router.api.served_model import ServedModel

Json = dict[str, Any]

# ASCII only: some clients split a stream's lines at U+2028 and U+0085 too.
_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False)
_MANY_LOGPROBS = 20_000
dump = _ENCODER.encode


@dataclasses.dataclass(frozen=True)
class Context:
    """What a route needs, beside its body, to prepare an answer."""

    request_id: str
    model: ServedModel
    kv_limit: int | None


class Answer(ABC):
    """Either `start`, `advance` for each `Output` and `end` make its events, or `whole` makes its one body."""

    def __init__(self, context: Context, body: GenerationRequest, prompts: Prompts) -> None:
        self.id = context.request_id
        self.model = context.model
        self.created = int(time.time())
        self.streamed = bool(body.stream)
        self.grammar: Constraint | None = prompts.grammar
        self.sequences = make_sequences(self.id, body, prompts, self.model, context.kv_limit)
        self.prompt_tokens = sum(map(len, prompts.token_ids))
        self.completion_tokens = self.cached_tokens = self.drafted = self.accepted = 0
        self.interval = self.model.settings.stream_interval
        self._per_prompt = len(self.sequences) // len(prompts.token_ids)
        self._n = body.n or 1
        self._indices = {sequence.id: index for index, sequence in enumerate(self.sequences)}
        self._held: list[list[Output]] = [[] for _ in self.sequences]

    @abstractmethod
    def start(self) -> str: ...

    @abstractmethod
    def end(self) -> str: ...

    @abstractmethod
    def failure(self, error: Json) -> str:
        """The events that end a stream which has failed."""

    @abstractmethod
    def _events(self, index: int, text: Output) -> str: ...

    @abstractmethod
    def _body(self, results: list[Output]) -> Json:
        """`results` has the whole text of each choice, in order."""

    def advance(self, text: Output) -> str:
        """Take one step of one sequence, and return the events that are due."""
        index = self._indices[text.request]
        self.completion_tokens += len(text.tokens)
        if text.drafted:
            self.drafted += text.drafted
            self.accepted += text.accepted
        if text.cached_tokens and index % self._per_prompt == 0:  # a prompt counts once, however many its choices
            self.cached_tokens += text.cached_tokens
        if self.streamed and (self.interval == 1 or text.position == 0):
            return self._events(index, text)
        held = self._held[index]
        held.append(text)
        if self.streamed and (text.finish or text.position + len(text.tokens) - held[0].position >= self.interval):
            self._held[index] = []
            return self._events(index, _joined(held))
        return ""

    def whole(self) -> bytes:
        results: list[Output] = []
        for first in range(0, len(self.sequences), self._per_prompt):
            candidates = [_joined(texts) for texts in self._held[first : first + self._per_prompt]]
            if len(candidates) > self._n:
                candidates.sort(key=_mean_logprob, reverse=True)
            results += candidates[: self._n]
        body = self._body(results)
        entries = (entry for text in results for entry in (*(text.logprobs or ()), *(text.prompt_logprobs or ())))
        if sum(1 + len(entry.top) for entry in entries) > _MANY_LOGPROBS:
            return "".join(_ENCODER.iterencode(body)).encode()  # slower, but it lets the event loop's thread run
        return dump(body).encode()

    def _prompt_of(self, text: Output) -> tuple[int, list[int]]:
        """The index and the tokens of the prompt that `text` answers."""
        index = self._indices[text.request]
        return index // self._per_prompt, self.sequences[index].prompt


def _joined(texts: list[Output]) -> Output:
    first = texts[0]
    return dataclasses.replace(
        texts[-1],
        position=first.position,
        tokens=[token for text in texts for token in text.tokens],
        text="".join(text.text for text in texts),
        logprobs=[entry for text in texts for entry in text.logprobs or ()],
        prompt_logprobs=first.prompt_logprobs,
    )


def _mean_logprob(text: Output) -> float:
    entries = text.logprobs or ()
    return sum(entry.logprob for entry in entries) / max(len(entries), 1)
