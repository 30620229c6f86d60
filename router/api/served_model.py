"""What the API knows of the model: its name, limits, defaults and tokenizer."""

import time
from collections.abc import Sequence
from typing import Any

from twostroke.checkpoint.config import Checkpoint
from twostroke.cluster.errors import UserError
from twostroke.cluster.settings import Settings
from twostroke.router.api import limits
from twostroke.router.api.body import validate
from twostroke.router.api.errors import ApiError, invalid, too_long
from twostroke.router.api.protocol import GenerationRequest
from twostroke.text.detokenizer import Detokenizer, TokenBytes
from twostroke.text.tokenizer import load_spec

_SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_FIRST_CHARACTERS_A_TOKEN = 8  # ordinary text has fewer, and is tokenized once
_CUT_TOKENS = 64  # cutting a text changes only its last few tokens


class ServedModel:
    def __init__(self, settings: Settings) -> None:
        checkpoint = Checkpoint.open(settings.model, weights=False)
        spec = load_spec(checkpoint.folder)
        self.settings = settings
        self.name = settings.model_name
        self.created = int(time.time())
        self.max_model_len = checkpoint.max_model_len(settings.max_model_len)
        self.max_tokenize_len = max(self.max_model_len, limits.TOKENIZE_TOKENS)
        self.vocab_size = checkpoint.vocab_size
        self.defaults = _defaults(checkpoint)
        self.tokenizer = spec.build()
        self.vocabulary = TokenBytes(self.tokenizer)
        self.chat_templates, self.special_tokens = spec.chat_templates, spec.special_tokens
        # Some chat models name the token that ends a turn only in their tokenizer's config.
        tokenizer_eos = self.tokenizer.token_to_id(spec.special_tokens.get("eos_token", ""))
        eos = dict.fromkeys([*checkpoint.eos_token_ids, tokenizer_eos])
        self.eos_token_ids = tuple(token for token in eos if token is not None and 0 <= token < self.vocab_size)

    def check_name(self, name: str | None) -> None:
        if name and name != self.name:
            message = f"model: {name[:200]!r} is not served here; the model is {self.name!r}"
            raise ApiError(message, "model", status=404, code="model_not_found")

    def check_ids(self, ids: Sequence[int], param: str) -> None:
        for token in (min(ids), max(ids)) if ids else ():
            if not 0 <= token < self.vocab_size:
                raise invalid(param, f"token id {token} is outside the vocabulary, 0 to {self.vocab_size - 1}")

    def encode(self, text: str, param: str, add_special_tokens: bool, limit: int | None = None) -> list[int]:
        """Tokenize. Of a text that is far over `limit` tokens (the context), only the start is ever looked at."""
        limit = limit or self.max_model_len
        length = limit * _FIRST_CHARACTERS_A_TOKEN
        while True:
            # The batch call is the one that lets go of the interpreter's lock.
            [encoding] = self.tokenizer.encode_batch_fast([text[:length]], add_special_tokens=add_special_tokens)
            if length >= len(text) and len(encoding) <= limit:
                return self._one_bos(encoding.ids) if add_special_tokens else list(encoding.ids)
            if length >= len(text) or len(encoding) > limit + _CUT_TOKENS:
                raise too_long(param, len(encoding), limit, exact=length >= len(text))
            length *= 2

    def decode(self, ids: Sequence[int]) -> str:
        return Detokenizer(self.vocabulary, skip_special=False).feed(ids, last=True).text

    def _one_bos(self, ids: list[int]) -> list[int]:
        """The tokenizer adds a BOS token even to a text that starts with one."""
        added = self.tokenizer.encode("", add_special_tokens=True).ids[:1]
        return ids[1:] if added and ids[:2] == added * 2 else ids


def _defaults(checkpoint: Checkpoint) -> GenerationRequest:
    config = checkpoint.generation_config
    values: dict[str, Any] = {name: config.get(name) for name in _SAMPLING_DEFAULTS}
    if config.get("do_sample") is False and values["temperature"] is None:
        values["temperature"] = 0.0
    try:
        return validate(GenerationRequest, values | {"max_completion_tokens": config.get("max_new_tokens")})
    except ApiError as error:
        raise UserError(f"{checkpoint.folder / 'generation_config.json'}: {error.message}") from None
