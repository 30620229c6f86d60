"""Turns one request's tokens into text, with constant work a token.

Tokens become bytes, and an incremental UTF-8 decoder holds back a partial character. Text that could be the start of a
stop string is held back too. What has been returned after n tokens depends on those tokens alone, not on how they were
grouped, so feeding the output to a new Detokenizer rebuilds a lost one.
"""

import codecs
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from twostroke.text.stop_strings import Matcher
from twostroke.text.token_bytes import TokenBytes

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Piece(NamedTuple):
    text: str
    used: int  # how many of the tokens given belong to the output: all, unless a stop cut the run
    stop: str | int | None  # the stop string or stop token that ended the output


class Detokenizer:
    __slots__ = (
        "_at_text_start",
        "_count",
        "_held",
        "_hidden_ids",
        "_hidden_text",
        "_include_stop",
        "_matchers",
        "_min_tokens",
        "_stop_token_ids",
        "_utf8",
        "_vocabulary",
    )

    def __init__(
        self,
        vocabulary: TokenBytes,
        prompt_ids: Sequence[int] = (),
        stop: Iterable[str] = (),
        stop_token_ids: Iterable[int] = (),
        min_tokens: int = 0,
        include_stop: bool = False,
        skip_special: bool = True,
    ) -> None:
        """The last eight of `prompt_ids` suffice. No stop counts within the first `min_tokens` tokens."""
        self._vocabulary = vocabulary
        self._matchers = [Matcher(string) for string in stop if string]
        self._stop_token_ids = frozenset(stop_token_ids)
        self._min_tokens = min_tokens
        self._include_stop = include_stop
        self._hidden_ids = vocabulary.special_ids if skip_special else frozenset()
        self._count = 0
        self._held = ""
        self._hidden_text: list[tuple[int, int]] = []  # spans of `_held` that stop strings see and the client doesn't
        self._utf8 = _Utf8Decoder("replace")
        tail = b"".join(vocabulary[token] for token in prompt_ids[-8:] if token not in self._hidden_ids)
        self._utf8.decode(tail)  # a prompt given as ids may end inside a character
        self._at_text_start = vocabulary.strips_first_space and not tail

    def feed(self, token_ids: Sequence[int], last: bool = False) -> Piece:
        """Take the next tokens. `last` says that no more follow, which releases everything held back."""
        text = ""
        for used, token in enumerate(token_ids, 1):
            self._count += 1
            may_stop = self._count > self._min_tokens
            if may_stop and token in self._stop_token_ids:
                if self._include_stop and token not in self._hidden_ids:
                    self._held += self._decode(token)
                return Piece(text + self._flush(), used, token)
            if not self._matchers:
                if token not in self._hidden_ids:
                    text += self._decode(token)
                continue
            released, stop = self._search(token, may_stop)
            text += released
            if stop is not None:
                return Piece(text, used, stop)
        return Piece(text + self._flush() if last else text, len(token_ids), None)

    def _decode(self, token: int) -> str:
        text = self._utf8.decode(self._vocabulary[token])
        if self._at_text_start and text:
            self._at_text_start = False
            return text.removeprefix(" ")
        return text

    def _search(self, token: int, may_stop: bool) -> tuple[str, str | None]:
        """Add a token to the held text; return the text that is now safe to send, and the stop string if one ended."""
        if token in self._hidden_ids:
            # A hidden token takes part in the search only if a stop string spells it out.
            text = self._vocabulary[token].decode(errors="replace")
            if not any(text in matcher.pattern for matcher in self._matchers):
                return "", None
            self._hidden_text.append((len(self._held), len(self._held) + len(text)))
        else:
            text = self._decode(token)
        offset = len(self._held)
        self._held += text
        matches = [(offset + end, m.pattern) for m in self._matchers if (end := m.feed(text))]
        if matches and may_stop:
            end, stop = min(matches, key=lambda match: (match[0], -len(match[1])))
            return self._release(end if self._include_stop else end - len(stop)), stop
        return self._release(len(self._held) - max(matcher.matched for matcher in self._matchers)), None

    def _release(self, length: int) -> str:
        text, self._held = self._held[:length], self._held[length:]
        if self._hidden_text:
            for start, end in reversed(self._hidden_text):
                text = text[: max(start, 0)] + text[end:]
            self._hidden_text = [(start - length, end - length) for start, end in self._hidden_text if end > length]
        return text

    def _flush(self) -> str:
        return self._release(len(self._held)) + self._utf8.decode(b"", final=True)
