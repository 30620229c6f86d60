"""The bytes that each token adds to a text."""

import json
import re
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from twostroke.cluster.errors import UserError
from twostroke.text.tokenizer import load_tokenizer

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
