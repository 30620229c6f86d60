"""Reads the JSON that a model wrote, and passes on JSON that parses.

Valid text passes as it is. Only slips with one meaning are mended: raw control characters, unknown escapes, Python's
quotes and literals, a trailing comma, and brackets left open at the call's end. Anything else is `Malformed`, and
what was passed on until then is closed first.
"""

import json
import math
import re
from collections.abc import Callable, Sequence

from twostroke.router.api import limits
from twostroke.router.api.chat.scanner import Scanner, Scanning, Sink
from twostroke.router.api.chat.tools import CUSTOM_ARGUMENT

QUOTES = ('"', "'")
LITERALS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}

_WORD = re.compile(r"[\w.+-]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_NUMBER_LENGTH = 1000  # parsers refuse numbers of some thousand digits
_SPECIAL = re.compile(r"""["'\\\x00-\x1f]""")
_ESCAPE = re.compile(r'\\(["\\/bfnrt]|u(?i:d[89ab][0-9a-f]{2}(?-i:\\u)d[c-f][0-9a-f]{2}|(?!d[89a-f])[0-9a-f]{4}))')
_HALF_PAIR = re.compile(r"\\u(?i:d[89a-f][0-9a-f]{2})")
_OTHER_SPACE = re.compile(r"[^ \t\r\n]")


class Malformed(Exception):
    """The text can't be made a call."""


def dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def escaped(text: str) -> str:
    return dump(text)[1:-1]


def read_value(scanner: Scanner, sink: Sink, ends: Sequence[str], lead: str = "", depth: int = 0) -> Scanning[None]:
    """`ends` are the marks at which the call ends. `lead`, a comma and a key, is passed on once a value follows."""
    lead += yield from _spaces(scanner)
    if scanner.text.startswith(QUOTES):
        sink(lead + '"')
        try:
            yield from _read_characters(scanner, sink)
        finally:
            sink('"')
    elif scanner.text.startswith(("{", "[")) and depth < limits.NESTING:
        closer = "}" if scanner.text[0] == "{" else "]"
        sink(lead + scanner.take(1))
        try:
            yield from _read_members(scanner, sink, ends, closer, depth + 1)
        finally:
            sink(closer)
    else:
        sink(lead + (yield from _read_word(scanner)))


def read_string(scanner: Scanner) -> Scanning[str]:
    yield from scanner.spaces()
    pieces: list[str] = []
    yield from _read_characters(scanner, pieces.append)
    return _unescaped("".join(pieces))


def mended(text: str) -> str | None:
    """The one JSON value that a whole text stands for."""
    scanner = Scanner()
    scanner.feed(text.strip(), last=True)
    pieces: list[str] = []
    try:
        next(read_value(scanner, pieces.append, ()), None)
    except Malformed:
        return None
    next(scanner.has(1), None)
    return None if scanner.text else "".join(pieces)


def custom_input(sink: Sink) -> Callable[[str], None]:
    """Returns a sink for a custom tool's arguments, which passes on the tool's input."""
    scanner = Scanner()
    reading = _read_custom_input(scanner, sink)

    def feed(arguments: str) -> None:
        scanner.feed(arguments)
        next(reading, None)

    return feed


def _read_custom_input(scanner: Scanner, sink: Sink) -> Scanning[None]:
    scanner.record()
    for mark in ("{", dump(CUSTOM_ARGUMENT), ":"):
        if not (yield from scanner.skips(mark)):
            break
    else:
        yield from scanner.spaces()
        if scanner.text.startswith('"'):
            yield from _read_characters(scanner, lambda piece: sink(_unescaped(piece)))
            return
    scanner.unread(scanner.recorded())
    pieces: list[str] = []
    yield from read_value(scanner, pieces.append, ())
    arguments = json.loads("".join(pieces))
    value = next(iter(arguments.values())) if len(arguments) == 1 else arguments.get(CUSTOM_ARGUMENT, arguments or "")
    sink(value if isinstance(value, str) else dump(value))


def _read_members(scanner: Scanner, sink: Sink, ends: Sequence[str], closer: str, depth: int) -> Scanning[None]:
    lead, after_value = "", False
    while True:
        spaces = yield from _spaces(scanner)
        if scanner.text.startswith(closer):
            scanner.take(1)
            sink(spaces)
            return
        if (yield from scanner.ends((*ends, "}"))):
            return
        if after_value:
            if not scanner.text.startswith(","):
                raise Malformed
            lead, after_value = spaces + scanner.take(1), False
            continue
        key: list[str] = []
        if closer == "}":
            yield from _read_characters(scanner, key.append)
            key = ['"', *key, '"', (yield from _spaces(scanner)), ":"]
            if not (yield from scanner.skips(":")):
                raise Malformed
        yield from read_value(scanner, sink, ends, lead + spaces + "".join(key), depth)
        after_value = True


def _read_word(scanner: Scanner) -> Scanning[str]:
    word = yield from scanner.run(_WORD)
    if word in LITERALS:
        return LITERALS[word]
    if not _NUMBER.fullmatch(word) or (yield from scanner.is_cut()):
        scanner.unread(word)
        raise Malformed
    return word if len(word) <= _NUMBER_LENGTH and math.isfinite(float(word)) else dump(word)


def _read_characters(scanner: Scanner, sink: Sink) -> Scanning[None]:
    """Read a string, and pass on what is between its quotes. No piece ends inside an escape."""
    if not scanner.text.startswith(QUOTES):
        raise Malformed
    quote = scanner.take(1)
    while (yield from scanner.has(1)):
        special = _SPECIAL.search(scanner.text)
        sink(scanner.take(special.start() if special else len(scanner.text)))
        if special is None:
            continue
        if special[0] == quote:
            scanner.take(1)
            return
        sink((yield from _read_escape(scanner)) if special[0] == "\\" else escaped(scanner.take(1)))
    raise Malformed


def _read_escape(scanner: Scanner) -> Scanning[str]:
    if not (yield from scanner.has(2)):
        raise Malformed
    if scanner.text[1] == "u":
        yield from scanner.has(12)  # a surrogate pair
    if valid := _ESCAPE.match(scanner.text):
        return scanner.take(valid.end())
    if half := _HALF_PAIR.match(scanner.text):
        scanner.take(half.end())
        return "\ufffd"
    scanner.take(1)
    return scanner.take(1) if scanner.text[0] == "'" else "\\\\"


def _spaces(scanner: Scanner) -> Scanning[str]:
    return _OTHER_SPACE.sub(" ", (yield from scanner.spaces()))


def _unescaped(characters: str) -> str:
    return str(json.loads(f'"{characters}"'))
