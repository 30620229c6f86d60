"""Turns one request's tokens into text, with constant work a token.

Tokens become bytes, and an incremental UTF-8 decoder holds back a partial character. Text that could be the start of a
stop string is held back too. What has been returned after n tokens depends on those tokens alone, not on how they were
grouped, so feeding the output to a new Detokenizer rebuilds a lost one.
"""

import codecs
import json
import re
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from twostroke.cluster.errors import UserError
from twostroke.text.tokenizer import load_tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level vocabularies spell a printable byte as itself, and the others as U+0100 onwards."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(0x100 + n): byte for n, byte in enumerate(others)}


_ALPHABET = _byte_level_alphabet()


class TokenBytes(dict[int, bytes]):
    """Maps a token id to its bytes, filling itself on first use. An id that the tokenizer lacks has none."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.special_ids = frozenset(id for id, token in tokenizer.get_added_tokens_decoder().items() if token.special)
        self.strips_first_space = False  # SentencePiece writes a space before a text, and drops it when decoding
        self._byte_level = False
        self._byte_fallback = False
        self._replacements: list[tuple[str, str]] = []
        if tokenizer.decoder is None:
            raise UserError("the model's tokenizer has no decoder; byte-level and SentencePiece ones are supported")
        self._read_decoder(json.loads(tokenizer.decoder.__getstate__()))

    @classmethod
    def load(cls, folder: Path) -> "TokenBytes":
        return cls(load_tokenizer(folder))

    def __missing__(self, token_id: int) -> bytes:
        self[token_id] = spelled = self._spell(self._tokenizer.id_to_token(token_id) or "")
        return spelled

    def _spell(self, token: str) -> bytes:
        if self._byte_level and all(character in _ALPHABET for character in token):
            return bytes(_ALPHABET[character] for character in token)
        if self._byte_fallback and (match := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(match[1])
        for old, new in self._replacements:
            token = token.replace(old, new)
        return token.encode()

    def _read_decoder(self, decoder: dict[str, Any]) -> None:
        match decoder:
            case {"type": "Sequence", "decoders": steps}:
                for step in steps:
                    self._read_decoder(step)
            case {"type": "ByteLevel"}:
                self._byte_level = True
            case {"type": "ByteFallback"}:
                self._byte_fallback = True
            case {"type": "Replace", "pattern": {"String": old}, "content": new}:
                self._replacements.append((old, new))
            case {"type": "Metaspace", "replacement": old}:
                self._replacements.append((old, " "))
                self.strips_first_space = decoder.get("prepend_scheme") != "never"
            case {"type": "Strip", "content": " ", "start": 0 | 1 as count, "stop": 0}:
                self.strips_first_space = count == 1
            case {"type": "Fuse"}:
                pass
            case _:
                raise UserError(
                    f"the tokenizer's {decoder['type']} decoder is not supported; byte-level and SentencePiece ones are"
                )


class StopMatcher:
    """Searches for all stop strings at once: amortised, a character costs two bisections, whatever the strings."""

    __slots__ = ("_first_characters", "begun", "patterns")

    def __init__(self, patterns: Iterable[str]) -> None:
        self.patterns = tuple(sorted(patterns))
        self.begun = ""  # the longest end of the text so far that more text could make a pattern
        self._first_characters = frozenset(pattern[0] for pattern in self.patterns)

    def feed(self, text: str) -> tuple[int, str] | None:
        """The longest of the patterns that are completed first, and how many characters of `text` that takes."""
        patterns, begun, found = self.patterns, self.begun, None
        if not begun and self._first_characters.isdisjoint(text):
            return None
        for end, character in enumerate(text, 1):
            begun += character
            if found is None and begun.endswith(patterns):
                found = end, max(filter(begun.endswith, patterns), key=len)
            while begun:
                following = bisect_right(patterns, begun)
                if following < len(patterns) and patterns[following].startswith(begun):
                    break
                begun = begun[1:]
        self.begun = begun
        return found


class Detokenized(NamedTuple):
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
        "_matcher",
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
        stop = list(filter(None, stop))
        self._matcher = StopMatcher(stop) if stop else None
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

    def feed(self, token_ids: Sequence[int], last: bool = False) -> Detokenized:
        """Take the next tokens. `last` says that no more follow, which releases everything held back."""
        text = ""
        for used, token in enumerate(token_ids, 1):
            self._count += 1
            may_stop = self._count > self._min_tokens
            if may_stop and token in self._stop_token_ids:
                if self._include_stop and token not in self._hidden_ids:
                    self._held += self._decode(token)
                return Detokenized(text + self._flush(), used, token)
            if self._matcher is None:
                if token not in self._hidden_ids:
                    text += self._decode(token)
                continue
            released, stop = self._search(self._matcher, token, may_stop)
            text += released
            if stop is not None:
                return Detokenized(text, used, stop)
        return Detokenized(text + self._flush() if last else text, len(token_ids), None)

    def _decode(self, token: int) -> str:
        text = self._utf8.decode(self._vocabulary[token])
        if self._at_text_start and text:
            self._at_text_start = False
            return text.removeprefix(" ")
        return text

    def _search(self, matcher: StopMatcher, token: int, may_stop: bool) -> tuple[str, str | None]:
        """Add a token to the held text; return the text that is now safe to send, and the stop string if one ended."""
        if token in self._hidden_ids:
            # A hidden token takes part in the search only if a stop string spells it out.
            text = self._vocabulary[token].decode(errors="replace")
            if not any(text in pattern for pattern in matcher.patterns):
                return "", None
            self._hidden_text.append((len(self._held), len(self._held) + len(text)))
        else:
            text = self._decode(token)
        offset = len(self._held)
        self._held += text
        if (found := matcher.feed(text)) and may_stop:
            end, stop = found
            return self._release(offset + end - (0 if self._include_stop else len(stop))), stop
        return self._release(len(self._held) - len(matcher.begun)), None

    def _release(self, length: int) -> str:
        text, self._held = self._held[:length], self._held[length:]
        if self._hidden_text:
            for start, end in reversed(self._hidden_text):
                text = text[: max(start, 0)] + text[end:]
            self._hidden_text = [(start - length, end - length) for start, end in self._hidden_text if end > length]
        return text

    def _flush(self) -> str:
        return self._release(len(self._held)) + self._utf8.decode(b"", final=True)
