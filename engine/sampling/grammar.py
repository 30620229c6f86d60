"""Structured output: llguidance says which tokens may stand at each verified position."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from threading import Lock

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from twostroke.text.tokenizer import load_tokenizer


class GrammarError(Exception):
    """The grammar is invalid, or too complex to go on with."""


class Grammar:
    """One request's place in its grammar."""

    def __init__(self, matcher: LLMatcher, vocab_size: int) -> None:
        self._matcher = matcher
        self._vocab_size = vocab_size

    def advance(self, tokens: Sequence[int]) -> None:
        self._matcher.consume_tokens(list(tokens))
        self._check()

    def allowed(self, drafts: Sequence[int]) -> list[NDArray[np.bool_]]:
        """A mask over the vocabulary for the next position, and one after each draft that could be accepted.

        A draft that its mask forbids can't equal the target's token, so the positions after it are never read.
        """
        masks = [self._mask(self._matcher)]
        self._check()
        # A copy, since an error is for good, and a draft that is never accepted must not cause one.
        ahead = self._matcher.deep_copy() if drafts else self._matcher
        for draft in drafts:
            if not masks[-1][draft] or not ahead.consume_token(draft):
                break
            mask = self._mask(ahead)
            if ahead.is_error():
                break
            masks.append(mask)
        return masks

    def _mask(self, matcher: LLMatcher) -> NDArray[np.bool_]:
        bits = np.frombuffer(matcher.compute_bitmask(), dtype=np.uint8)
        return np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)

    def _check(self) -> None:
        if self._matcher.is_error():
            raise GrammarError(f"the grammar can't be followed: {self._matcher.get_error().strip()[:300]}")


class GrammarCompiler:
    """Compiles on threads of its own. llguidance drops the GIL for that, so steps go on."""

    def __init__(self, folder: Path, vocab_size: int, eos_token_ids: Sequence[int]) -> None:
        self._folder = folder
        self._vocab_size = vocab_size
        self._eos_token_ids = list(eos_token_ids)
        self._tokenizer: LLTokenizer | None = None
        self._tokenizer_lock = Lock()
        self._threads = ThreadPoolExecutor(max_workers=2, thread_name_prefix="grammar")

    def compile(self, source: str, output: Sequence[int]) -> Future[Grammar]:
        """The grammar as it stands after `output`, or a GrammarError."""
        return self._threads.submit(self._compile, source, list(output))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _compile(self, source: str, output: list[int]) -> Grammar:
        tokenizer = self._load_tokenizer()
        grammar = Grammar(LLMatcher(tokenizer, source, log_level=0), self._vocab_size)
        grammar.advance(output)
        grammar.allowed(())  # the first mask is the slow one: it builds the lexer's states
        return grammar

    def _load_tokenizer(self) -> LLTokenizer:
        with self._tokenizer_lock:
            if self._tokenizer is None:
                try:
                    tokenizer = load_tokenizer(self._folder)
                    size = max(self._vocab_size, tokenizer.get_vocab_size())
                    self._tokenizer = LLTokenizer(tokenizer.to_str(), size, self._eos_token_ids or None)
                except Exception as error:  # both libraries raise plain Exceptions
                    raise GrammarError(f"this model's tokenizer doesn't work with grammars: {error}") from error
            return self._tokenizer
