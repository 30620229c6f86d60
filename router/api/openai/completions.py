"""POST /v1/completions."""

from dataclasses import dataclass
from json.encoder import encode_basestring_ascii
from typing import Annotated, Literal, NotRequired, cast

from twostroke.cluster.messages import Output
from twostroke.cluster.sampling import unpack_logprobs
from twostroke.router.api import limits
from twostroke.router.api.errors import invalid
from twostroke.router.api.grammar import requested_constraint, whole_grammar
from twostroke.router.api.openai.logprobs import CompletionLogprobs, LogprobColumns
from twostroke.router.api.openai.writer import ChoiceDetails, CompletionUsage, Envelope, OpenAiWriter
from twostroke.router.api.protocol import Count, GenerationRequest, TokenIds, TopLogprobs, items
from twostroke.router.api.sequences import PreparedRequest, Prompts, make_sequences
from twostroke.router.api.served_model import ServedModel
from twostroke.text.detokenizer import Detokenizer

_DEFAULT_MAX_TOKENS = 16


class CompletionRequest(GenerationRequest):
    prompt: (
        str
        | TokenIds
        | Annotated[list[str], items(limits.SEQUENCES)]
        | Annotated[list[TokenIds], items(limits.SEQUENCES)]
    )
    max_tokens: Count | None = None
    echo: bool | None = None
    logprobs: TopLogprobs | None = None


class CompletionChoice(ChoiceDetails):
    index: int
    text: str
    logprobs: CompletionLogprobs | None


class TextCompletion(Envelope):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]
    usage: CompletionUsage


class TextCompletionChunk(Envelope):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]
    usage: NotRequired[CompletionUsage | None]


@dataclass(frozen=True)
class PreparedCompletion(PreparedRequest):
    body: CompletionRequest
    echoes: list[str]  # the text of each prompt, if the response repeats it


def prepare_completion(
    model: ServedModel, body: CompletionRequest, request_id: str, kv_limit: int | None
) -> PreparedCompletion:
    if body.max_tokens == 0 and not body.echo:
        raise invalid("max_tokens", "must be at least 1, unless echo is set")
    given = _batch(body)
    constraint = requested_constraint(body)
    prompts = Prompts(
        "prompt",
        [_token_ids(prompt, body, model) for prompt in given],
        max_tokens=body.max_tokens,
        default_max_tokens=_DEFAULT_MAX_TOKENS,
        logprobs=body.logprobs,
        prompt_logprobs=body.logprobs if body.echo else None,
        grammar=constraint and whole_grammar(constraint, model.tokenizer),
    )
    sequences = make_sequences(request_id, body, prompts, model, kv_limit)
    echoes = [prompt if isinstance(prompt, str) else model.decode(prompt) for prompt in given] if body.echo else []
    return PreparedCompletion(request_id, body, sequences, prompts.grammar, echoes)


def _batch(body: CompletionRequest) -> list[str | list[int]]:
    single = isinstance(body.prompt, str) or not body.prompt or isinstance(body.prompt[0], int)
    return cast(list[str | list[int]], [body.prompt] if single else body.prompt)


def _token_ids(prompt: str | list[int], body: CompletionRequest, model: ServedModel) -> list[int]:
    if isinstance(prompt, str):
        return model.encode(prompt, "prompt", add_special_tokens=body.add_special_tokens is not False)
    model.check_ids(prompt, "prompt")
    return prompt


class CompletionWriter(OpenAiWriter):
    def __init__(self, model: ServedModel, request: PreparedCompletion) -> None:
        super().__init__(model, request)
        self._echoes = request.echoes
        self._wants_logprobs = request.body.logprobs is not None
        self._logprobs: dict[int, tuple[LogprobColumns, Detokenizer]] = {}
        self._only_text = not (self._wants_logprobs or self._echoes or self._token_ids or self._running_usage)

    def start(self) -> str:
        return ""

    def _empty_chunk(self) -> TextCompletionChunk:
        return {**self._envelope, "object": "text_completion", "choices": []}

    def _events(self, index: int, output: Output) -> str:
        if not self._only_text or output.finish:
            return self._chunk(self._choice(index, output))
        if not output.text:
            return ""
        return (
            f'{self._chunk_start}{{"index":{index},"text":{encode_basestring_ascii(output.text)},'
            f'"logprobs":null,"finish_reason":null}}{self._chunk_end}'
        )

    def _body(self, results: list[Output]) -> TextCompletion:
        choices = [self._choice(index, output) for index, output in enumerate(results)]
        return {**self._envelope, "object": "text_completion", "choices": choices, "usage": self._usage()}

    def _choice(self, index: int, output: Output) -> CompletionChoice:
        echo = self._echoes[self._prompt_of(output)[0]] if self._echoes and output.position == 0 else ""
        logprobs = self._logprobs_of(index, output, echo) if self._wants_logprobs else None
        return {"index": index, "text": echo + output.text, "logprobs": logprobs, **self._details(output)}

    def _logprobs_of(self, index: int, output: Output, echo: str) -> CompletionLogprobs:
        vocabulary = self.model.vocabulary
        if index not in self._logprobs:
            _, prompt = self._prompt_of(output)
            logprobs = LogprobColumns(vocabulary)
            if self._echoes:
                ruler = Detokenizer(vocabulary, skip_special=False)
                added_bos = prompt[0] in vocabulary.special_ids and not echo.startswith(self.model.decode(prompt[:1]))
                logprobs.add(prompt[:1], [None], None if added_bos else ruler)
                logprobs.add(prompt[1:], unpack_logprobs(output.prompt_logprobs or b""), ruler)
                logprobs.offset = len(echo)
            skip_special = self.sequences[0].options.skip_special_tokens
            self._logprobs[index] = logprobs, Detokenizer(vocabulary, prompt, skip_special=skip_special)
        logprobs, ruler = self._logprobs[index]
        logprobs.add(output.tokens, output.logprobs or [], ruler)
        return logprobs.take()
