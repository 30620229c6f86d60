"""Arguments as Gemma 4 writes them: like JSON, but keys are bare and strings stand unescaped between two marks."""

import re
from collections.abc import Sequence
from typing import Any

from twostroke.router.api import limits
from twostroke.router.api.chat.argument_types import STRINGS, Shape, Signature
from twostroke.router.api.chat.json_arguments import QUOTES, Malformed, dump, escaped, mended, read_string, read_value
from twostroke.router.api.chat.scanner import Scanner, Scanning, Sink

QUOTE = '<|"|>'
BARE_KEY = re.compile(r"""[^<>{}\[\]:,"'\s][^<>{}\[\]:,\n]*""")

_KEY = re.compile(r"[^<>{}\[\]:,\n]*")
_BARE_VALUE = re.compile(r'[^<{}\[\],"\n]*')


class Braces:
    """Its reader takes JSON too, in place of any key or value, and a string without marks where the schema has one."""

    marks = (QUOTE,)

    def write(self, value: Any) -> str:
        if isinstance(value, dict):
            members = (f"{self.key(key)}:{self.write(value[key])}" for key in sorted(value, key=str.lower))
            return f"{{{','.join(members)}}}"
        if isinstance(value, list):
            return f"[{','.join(map(self.write, value))}]"
        return QUOTE + value + QUOTE if isinstance(value, str) and QUOTE not in value else dump(value)

    def key(self, key: str) -> str:
        return key if BARE_KEY.fullmatch(key) and key == key.strip() else dump(key)

    def read(self, scanner: Scanner, sink: Sink, ends: Sequence[str], tool: Signature) -> Scanning[None]:
        """Pass on the arguments as a JSON object, which is closed even if they are `Malformed`."""
        return _read_value(scanner, sink, ends, tool.shape, "", 0)


def _read_value(
    scanner: Scanner, sink: Sink, ends: Sequence[str], shape: Shape, lead: str, depth: int
) -> Scanning[None]:
    yield from scanner.spaces()
    if (yield from scanner.sees(QUOTE)):
        sink(lead + '"')
        try:
            yield from _read_quoted(scanner, lambda text: sink(escaped(text)))
        finally:
            sink('"')
    elif scanner.text.startswith(("{", "[")) and depth < limits.NESTING:
        closer = "}" if scanner.text[0] == "{" else "]"
        sink(lead + scanner.take(1))
        try:
            yield from _read_members(scanner, sink, ends, shape, closer, depth + 1)
        finally:
            sink(closer)
    elif shape.kinds & STRINGS and not scanner.text.startswith(QUOTES):
        text = (yield from scanner.run(_BARE_VALUE)).strip()
        if not text or (yield from scanner.is_cut()):
            raise Malformed
        sink(lead + (mended(text) or dump(text)))
    else:
        yield from read_value(scanner, sink, ends, lead, depth)


def _read_members(
    scanner: Scanner, sink: Sink, ends: Sequence[str], shape: Shape, closer: str, depth: int
) -> Scanning[None]:
    comma, after_value = "", False
    while not ((yield from scanner.skips(closer)) or (yield from scanner.ends((*ends, "}")))):
        if after_value:
            if not (yield from scanner.skips(",")):
                raise Malformed
        elif closer == "}":
            key = yield from _read_key(scanner)
            yield from _read_value(scanner, sink, ends, shape.member(key), f"{comma}{dump(key)}: ", depth)
        else:
            yield from _read_value(scanner, sink, ends, shape.item, comma, depth)
        comma, after_value = ", ", not after_value


def _read_key(scanner: Scanner) -> Scanning[str]:
    if (yield from scanner.sees(QUOTE)):
        pieces: list[str] = []
        yield from _read_quoted(scanner, pieces.append)
        key = "".join(pieces)
    elif scanner.text.startswith(QUOTES):
        key = yield from read_string(scanner)
    else:
        key = (yield from scanner.run(_KEY)).strip()
    if not (yield from scanner.skips(":")):
        raise Malformed
    return key


def _read_quoted(scanner: Scanner, sink: Sink) -> Scanning[None]:
    scanner.take(len(QUOTE))
    if not (yield from scanner.until((QUOTE,), sink)):
        raise Malformed
