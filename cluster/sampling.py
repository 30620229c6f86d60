"""What decides a request's tokens, apart from its prompt. Messages carry it whole."""

import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import starmap

import msgpack


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """The router checks the ranges and fills in the model's defaults; the engine takes these as they are."""

    max_tokens: int = 16  # output tokens, those of earlier attempts included; the context's end may come first
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # 0 to 2**63 - 1
    choice: int = 0  # which of a request's `n` answers this is; it keys the noise beside the seed
    stop_token_ids: tuple[int, ...] = ()  # the model's EOS ids too, unless they are to be ignored
    min_tokens: int = 0  # stop tokens are masked until this many tokens are out
    presence_penalty: float = 0.0  # over the output
    frequency_penalty: float = 0.0  # over the output
    repetition_penalty: float = 1.0  # over the prompt and the output
    logit_bias: tuple[tuple[int, float], ...] = ()  # (token id, bias)
    logprobs: int | None = None  # how many alternatives to report beside each output token's own logprob
    prompt_logprobs: int | None = None  # the same for the prompt's tokens
    grammar: str | None = None  # as llguidance's `grammar_from` or `LLMatcher.grammar_from_*` return it
    thinking: bool | None = None  # selects the golden row; None is the server's `--thinking`
    draft_length: int | None = None  # a fixed length for this request alone, for measurements; the text is the same
    priority: int = 0  # lower values are admitted first and preempted last; the text is the same


@dataclass(frozen=True, slots=True)
class TokenLogprobs:
    """The target's log-probabilities at one position, before penalties, masks and temperature."""

    logprob: float  # of the token that stands there
    top: tuple[tuple[int, float], ...] = ()  # (token id, logprob), likeliest first


def pack_logprobs(entries: Iterable[TokenLogprobs]) -> bytes:
    """As objects, a long prompt's logprobs would stall each process that they pass. Packs can be concatenated."""
    return b"".join(msgpack.packb((entry.logprob, entry.top)) for entry in entries)


def unpack_logprobs(packed: bytes) -> Iterator[TokenLogprobs]:
    return starmap(TokenLogprobs, msgpack.Unpacker(io.BytesIO(packed), use_list=False))
