"""Reads a text that arrives in pieces as if it were all there.

Each method is a generator that yields while it needs more text. So a parser is written top to bottom with `yield from`,
and what it finds can't depend on where the pieces were cut.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

T = TypeVar("T")
Scanning = Generator[None, None, T]
Sink = Callable[[str], object]

_JSON_MARK = re.compile(r'["\\{}\[\],]')


def discard(text: str) -> None:
    pass


class Scanner:
    def __init__(self) -> None:
        self.text = ""  # arrived and not yet read
        self.ended = False
        self._recording: list[str] | None = None

    def take(self, length: int) -> str:
        taken, self.text = self.text[:length], self.text[length:]
        if self._recording is not None:
            self._recording.append(taken)
        return taken

    def record(self) -> None:
        """Keep what is read from here on, in case it isn't what it seemed."""
        self._recording = []

    def recorded(self) -> str:
        """End the recording, and return it."""
        text, self._recording = "".join(self._recording or ()), None
        return text

    def spaces(self) -> Scanning[str]:
        """Read white space, up to another character or the end."""
        pieces = []
        while True:
            pieces.append(self.take(len(self.text) - len(self.text.lstrip())))
            if self.text or self.ended:
                return "".join(pieces)
            yield

    def sees(self, mark: str) -> Scanning[bool]:
        """Whether `mark` comes next."""
        while len(self.text) < len(mark) and mark.startswith(self.text) and not self.ended:
            yield
        return self.text.startswith(mark)

    def skips(self, mark: str) -> Scanning[bool]:
        """Read white space, and then `mark` if it comes next."""
        yield from self.spaces()
        found = yield from self.sees(mark)
        if found:
            self.take(len(mark))
        return found

    def until(self, marks: Sequence[str], sink: Sink) -> Scanning[str | None]:
        """Pass on the text before the first of `marks`. Read that mark and return it, or None at the end."""
        while True:
            found = [(at, mark) for mark in marks if (at := self.text.find(mark)) >= 0]
            if found:
                at, mark = min(found)
                sink(self.take(at))
                return self.take(len(mark))
            held = 0 if self.ended else max((_overlap(self.text, mark) for mark in marks), default=0)
            sink(self.take(len(self.text) - held))
            if self.ended:
                return None
            yield

    def before(self, *marks: str) -> Scanning[tuple[str, str | None]]:
        """Return the text before the first of `marks`, and that mark."""
        pieces: list[str] = []
        mark = yield from self.until(marks, pieces.append)
        return "".join(pieces), mark

    def json_value(self, sink: Sink) -> Scanning[None]:
        """Pass on the text of one JSON value. Only quotes and brackets are followed: nothing is validated."""
        yield from self.spaces()
        depth, quoted, at = 0, False, 0
        while True:
            match = _JSON_MARK.search(self.text, at)
            if match is None:
                length = len(self.text)
                sink(self.take(length))
                if self.ended:
                    return
                at = max(at - length, 0)  # 1 after a backslash that ended the piece
                yield
                continue
            mark, at = match[0], match.end()
            if quoted:
                at += mark == "\\"
                quoted = mark != '"'
            elif mark == '"':
                quoted = True
            elif mark in "{[":
                depth += 1
            elif depth == 0:  # a number or a word ends before the next mark
                sink(self.take(match.start()))
                return
            elif mark in "}]":
                depth -= 1
            if depth == 0 and not quoted:
                sink(self.take(at))
                return


def _overlap(text: str, mark: str) -> int:
    """The length of the longest start of `mark` that `text` ends with."""
    at = text.find(mark[0], max(len(text) - len(mark) + 1, 0))
    while at >= 0 and not mark.startswith(text[at:]):
        at = text.find(mark[0], at + 1)
    return len(text) - at if at >= 0 else 0
