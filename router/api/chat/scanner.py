"""Reads a text that arrives in pieces as if it were all there.

A method that may need more text is a generator, which yields until it has come. So a parser is written top to
bottom with `yield from`, and what it finds can't depend on where the pieces were cut.
"""

import re
from collections import deque
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

T = TypeVar("T")
Scanning = Generator[None, None, T]
Sink = Callable[[str], object]

_SPACES = re.compile(r"\s*")
_WINDOW = 256  # characters; each step searches and copies no more, so time is linear even if all the text comes at once


def discard(text: str) -> None:
    pass


class Scanner:
    def __init__(self) -> None:
        self.text = ""  # the start of what has arrived and is not yet read
        self._rest: deque[str] = deque()
        self._last = self._cut = False
        self._recording: list[str] | None = None

    def feed(self, text: str, last: bool = False, cut: bool = False) -> None:
        """`cut` says that a limit ended the text, and not its writer."""
        self._rest += _windows(text)
        self._last, self._cut = last, cut

    def take(self, length: int) -> str:
        taken, self.text = self.text[:length], self.text[length:]
        if self._recording is not None:
            self._recording.append(taken)
        return taken

    def unread(self, text: str) -> None:
        """Put back the text that was read last."""
        self._rest.extendleft(reversed(_windows(text + self.text)))
        self.text, length = "", len(text)
        while length > 0 and self._recording:
            piece = self._recording.pop()
            length -= len(piece)
            if length < 0:
                self._recording.append(piece[:-length])

    def record(self) -> None:
        """Keep what is read from here on, in case it isn't what it seemed."""
        self._recording = []

    def recorded(self) -> str:
        """End the recording, and return it."""
        text, self._recording = "".join(self._recording or ()), None
        return text

    def has(self, length: int) -> Scanning[bool]:
        """Wait until `text` is that long. False if the end comes first."""
        while len(self.text) < length:
            if self._rest:
                self.text += self._rest.popleft()
            elif self._last:
                return False
            else:
                yield
        return True

    def is_cut(self) -> Scanning[bool]:
        """Whether the text was cut short just here."""
        return not (yield from self.has(1)) and self._cut

    def run(self, characters: re.Pattern[str]) -> Scanning[str]:
        """Read as far as a pattern such as `[a-z]*` matches."""
        pieces = []
        while (yield from self.has(1)) and (match := characters.match(self.text)):
            pieces.append(self.take(match.end()))
            if self.text:
                break
        return "".join(pieces)

    def spaces(self) -> Scanning[str]:
        return self.run(_SPACES)

    def sees(self, *marks: str) -> Scanning[bool]:
        """Whether one of `marks` comes next."""
        while not self.text.startswith(marks):
            if not any(mark.startswith(self.text) for mark in marks) or not (yield from self.has(len(self.text) + 1)):
                return False
        return True

    def ends(self, marks: Sequence[str]) -> Scanning[bool]:
        """Read white space. Return whether one of `marks` comes next, or the end that the writer meant."""
        yield from self.spaces()
        return (yield from self.sees(*marks)) if self.text else not self._cut

    def skips(self, mark: str) -> Scanning[bool]:
        """Read white space, and then `mark` if it comes next. What a cut has left of it is read, but doesn't count."""
        yield from self.spaces()
        found = yield from self.sees(mark)
        if found or (self._cut and mark.startswith(self.text)):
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
            held = max((_overlap(self.text, mark) for mark in marks), default=0)
            sink(self.take(len(self.text) - held))
            if not (yield from self.has(held + 1)):
                sink(self.take(held))
                return None


def _windows(text: str) -> list[str]:
    return [text[at : at + _WINDOW] for at in range(0, len(text), _WINDOW)]


def _overlap(text: str, mark: str) -> int:
    """The length of the longest start of `mark` that `text` ends with."""
    at = text.find(mark[0], max(len(text) - len(mark) + 1, 0))
    while at >= 0 and not mark.startswith(text[at:]):
        at = text.find(mark[0], at + 1)
    return len(text) - at if at >= 0 else 0
