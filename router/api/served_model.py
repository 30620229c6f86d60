"""What the API knows of the model: its name, limits, defaults and tokenizer."""

import time
from collections.abc import Sequence
from typing import Any

from twostroke.checkpoint.config import Checkpoint
from twostroke.checkpoint.fingerprint import text_fingerprint
from twostroke.cluster.errors import UserError
from twostroke.cluster.settings import Settings
from twostroke.router.api import limits
from twostroke.router.api.body import validate
from twostroke.router.api.errors import ApiError, invalid, too_long
from twostroke.router.api.protocol import GenerationRequest
from twostroke.text.detokenizer import Detokenizer, TokenBytes
from twostroke.text.templates import shipped_templates
from twostroke.text.tokenizer import eos_token_ids, load_spec
from twostroke.text.tokenizer_process import encode_in_child

_SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_CHARACTERS_A_TOKEN = 8  # ordinary text has fewer, and is tokenized once
_SLICE = 2**15  # characters that are counted at a time
_CUT_TOKENS = 64  # cutting a text changes only the few tokens around the cut
_IN_THREAD_BYTES = 3 * 2**18  # the tokenizer can't be interrupted, and takes about half a second for these


class ServedModel:
    def __init__(self, settings: Settings) -> None:
        checkpoint = Checkpoint.open(settings.model, weights=False)
        spec = load_spec(checkpoint.folder)
        self.settings = settings
        self.name, self.names = settings.model_name, settings.model_names
        self.fingerprint = text_fingerprint(checkpoint).required
        self.created = int(time.time())
        self.max_model_len = checkpoint.max_model_len(settings.max_model_len)
        self.max_tokenize_len = max(self.max_model_len, limits.TOKENIZE_TOKENS)
        self.vocab_size = checkpoint.vocab_size
        self.defaults = _defaults(checkpoint)
        self.tokenizer, self._pipeline = spec.build(), spec.pipeline
        self.vocabulary = TokenBytes(self.tokenizer)
        self.chat_templates = spec.chat_templates or shipped_templates(checkpoint.config)
        self.special_tokens = spec.special_tokens
        self.eos_token_ids = eos_token_ids(checkpoint)

    def check_name(self, name: str | None) -> None:
        if name and name not in self.names:
            message = f"model: {name[:200]!r} is not served here; the model is {' or '.join(map(repr, self.names))}"
            raise ApiError(message, "model", status=404, code="model_not_found")

    def check_ids(self, ids: Sequence[int], param: str) -> None:
        for token in (min(ids), max(ids)) if ids else ():
            if not 0 <= token < self.vocab_size:
                raise invalid(param, f"token id {token} is outside the vocabulary, 0 to {self.vocab_size - 1}")

    def encode(self, text: str, param: str, add_special_tokens: bool, limit: int | None = None) -> list[int]:
        """Tokenize a prompt, or with a `limit` of its own, a text that the model need not be able to read."""
        most = limit or self.max_model_len
        if len(text) > most * _CHARACTERS_A_TOKEN:
            self._refuse_by_start(text, param, most)
        if len(text.encode()) > _IN_THREAD_BYTES:
            ids = encode_in_child(self._pipeline, text, add_special_tokens)
        else:
            ids = self._encode_here(text, add_special_tokens)
        if len(ids) > most:
            raise too_long(param, len(ids), most)
        if limit is None:  # a fine-tune's tokenizer may have tokens that its model lacks
            self.check_ids(ids, param)
        return self._one_bos(ids) if add_special_tokens else ids

    def decode(self, ids: Sequence[int]) -> str:
        return Detokenizer(self.vocabulary, skip_special=False).feed(ids, last=True).text

    def _encode_here(self, text: str, add_special_tokens: bool) -> list[int]:
        # The batch call is the one that lets go of the interpreter's lock.
        return list(self.tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def _refuse_by_start(self, text: str, param: str, most: int) -> None:
        """Of a text that is far over the limit, only the start is ever looked at."""
        count = 0
        for slices, start in enumerate(range(0, len(text), _SLICE), 1):
            count += len(self._encode_here(text[start : start + _SLICE], False))
            if count - slices * _CUT_TOKENS > most:
                raise too_long(param, count * len(text) // min(start + _SLICE, len(text)), most, exact=False)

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
