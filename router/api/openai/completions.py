"""POST /v1/completions."""

from json.encoder import encode_basestring_ascii
from typing import cast

from twostroke.cluster.messages import Output
from twostroke.router.api.answer import Context, Json
from twostroke.router.api.chat.answer_parser import AnswerForm
from twostroke.router.api.errors import invalid
from twostroke.router.api.grammar import requested_constraint, whole_grammar
from twostroke.router.api.openai.answer import OpenAiAnswer
from twostroke.router.api.openai.logprobs import CompletionLogprobs
from twostroke.router.api.openai.schemas import CompletionRequest
from twostroke.router.api.sequences import Prompts
from twostroke.router.api.served_model import ServedModel
from twostroke.text.detokenizer import Detokenizer

_DEFAULT_MAX_TOKENS = 16


class CompletionAnswer(OpenAiAnswer):
    whole_object = chunk_object = "text_completion"

    def __init__(self, context: Context, body: CompletionRequest) -> None:
        model = context.model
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
            grammar=constraint and whole_grammar(constraint, AnswerForm(), model.tokenizer),
        )
        super().__init__(context, body, prompts)
        self._echoes = [text if isinstance(text, str) else model.decode(text) for text in given] if body.echo else []
        self._wants_logprobs = body.logprobs is not None
        self._logprobs: dict[int, tuple[CompletionLogprobs, Detokenizer]] = {}
        self._only_text = not (self._wants_logprobs or self._echoes or self._token_ids or self._running_usage)

    def start(self) -> str:
        return ""

    def _events(self, index: int, text: Output) -> str:
        if not self._only_text or text.finish:
            return self._chunk(self._whole_choice(index, text))
        if not text.text:
            return ""
        return (
            f'{self._head}{{"index":{index},"text":{encode_basestring_ascii(text.text)},'
            f'"logprobs":null,"finish_reason":null}}{self._tail}'
        )

    def _whole_choice(self, index: int, text: Output) -> Json:
        echo = self._echoes[self._prompt_of(text)[0]] if self._echoes and text.position == 0 else ""
        logprobs = self._logprobs_of(index, text, echo) if self._wants_logprobs else None
        return self._choice(index, text, {"text": echo + text.text}, logprobs)

    def _logprobs_of(self, index: int, text: Output, echo: str) -> Json:
        vocabulary = self.model.vocabulary
        if index not in self._logprobs:
            _, prompt = self._prompt_of(text)
            logprobs = CompletionLogprobs(vocabulary)
            if self._echoes:
                ruler = Detokenizer(vocabulary, skip_special=False)
                added_bos = prompt[0] in vocabulary.special_ids and not echo.startswith(self.model.decode(prompt[:1]))
                logprobs.add(prompt[:1], [None], None if added_bos else ruler)
                logprobs.add(prompt[1:], text.prompt_logprobs or [], ruler)
                logprobs.offset = len(echo)
            skip_special = self.sequences[0].options.skip_special_tokens
            self._logprobs[index] = logprobs, Detokenizer(vocabulary, prompt, skip_special=skip_special)
        logprobs, ruler = self._logprobs[index]
        logprobs.add(text.tokens, text.logprobs or [], ruler)
        return logprobs.take()


def _batch(body: CompletionRequest) -> list[str | list[int]]:
    single = isinstance(body.prompt, str) or not body.prompt or isinstance(body.prompt[0], int)
    return cast(list[str | list[int]], [body.prompt] if single else body.prompt)


def _token_ids(prompt: str | list[int], body: CompletionRequest, model: ServedModel) -> list[int]:
    if isinstance(prompt, str):
        return model.encode(prompt, "prompt", add_special_tokens=body.add_special_tokens is not False)
    model.check_ids(prompt, "prompt")
    return prompt
