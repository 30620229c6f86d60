"""What a format of tool calls is made of, and the readers that several formats share.

A format is its frames, from which calls are written and grammars are made, and a reader, which is more forgiving.
"""

import re
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from twostroke.router.api.chat.argument_types import UNTYPED, Signature
from twostroke.router.api.chat.braced_arguments import Braces
from twostroke.router.api.chat.element_arguments import Elements
from twostroke.router.api.chat.json_arguments import (
    QUOTES,
    Malformed,
    dump,
    escaped,
    mended,
    read_string,
    read_value,
)
from twostroke.router.api.chat.scanner import Scanner, Scanning, Sink, discard
from twostroke.router.api.chat.tagged_arguments import Tags
from twostroke.router.api.chat.tools import CUSTOM_ARGUMENT

Notation = Tags | Braces | Elements  # of arguments that aren't JSON

NAME, INDEX = "NAME", "INDEX"  # stand in a frame for the tool's name, and for the call's number
MARK = re.compile(r"<[^<>\n]+>|\[[A-Z_]+\]")  # what a tokenizer may have a token of its own for
# A custom tool's grammar is for its bare input, not for a JSON string. That stands between these, and ends the reply.
INPUT_START, INPUT_END = "<tool_input>", "</tool_input>"

_NAME = re.compile(r"[^<>\[{`\n]*")


class CallSink(Protocol):
    """Takes the calls that a format reads. One that is begun and never ended was `Malformed`."""

    tools: Mapping[str, Signature]  # those on offer, by name
    custom: Set[str]

    def begin_call(self, name: str) -> None: ...

    def add_arguments(self, text: str) -> None: ...

    def end_call(self) -> None: ...


class Frame(NamedTuple):
    """Calls are written as: opener, start, (head, arguments, tail) for each, and end. White space may be left out."""

    opener: str  # none for calls that start the reply
    head: str
    tail: str = ""
    start: str = ""
    between: str | None = None  # None if each call has an opener of its own
    end: str = ""

    def spell(self, name: str) -> str:
        return escaped(name) if f': "{NAME}"' in self.head else name


@dataclass
class ToolFormat:
    name: str
    frames: tuple[Frame, ...]  # the usual one first
    read: Callable[[Scanner, CallSink], Scanning[None]]  # from an opener to the end of one call or more
    notation: Notation | None = None
    openers: tuple[str, ...] = field(init=False)
    opener: str = field(init=False)
    bare: bool = field(init=False)  # a reply that starts with a JSON object may be a call too

    def __post_init__(self) -> None:
        self.openers = tuple(dict.fromkeys(frame.opener for frame in self.frames if frame.opener))
        self.opener, self.bare = self.openers[0], any(not frame.opener for frame in self.frames)

    def marks(self) -> list[str]:
        texts = [text for frame in self.frames for text in frame if text]
        texts += self.notation.marks if self.notation else ()
        return [*self.openers, *MARK.findall("\n".join(texts))]

    def write(self, name: str, arguments: dict[str, Any]) -> str:
        """A whole call, for a template that can't."""
        frame = self.frames[0]
        head = frame.opener + frame.start + frame.head.replace(INDEX, "0").replace(NAME, frame.spell(name))
        return head + (self.notation.write if self.notation else dump)(arguments) + frame.tail + frame.end


def expect(scanner: Scanner, mark: str) -> Scanning[None]:
    if not (yield from scanner.skips(mark)):
        raise Malformed


def skip_each(scanner: Scanner, *marks: str) -> Scanning[None]:
    for mark in marks:
        yield from scanner.skips(mark)


def read_name(scanner: Scanner) -> Scanning[str]:
    yield from scanner.spaces()
    return (yield from scanner.run(_NAME)).strip()


def _read_json_arguments(scanner: Scanner, sink: Sink, ends: Sequence[str], custom: bool) -> Scanning[None]:
    yield from scanner.spaces()
    input_key = f"{{{dump(CUSTOM_ARGUMENT)}: "
    if scanner.text.startswith("{"):
        yield from read_value(scanner, sink, ends)
    elif custom and (yield from scanner.skips(INPUT_START)):
        sink(input_key + '"')
        ended = yield from scanner.until((INPUT_END,), lambda text: sink(escaped(text)))
        sink('"}')
        if not ended and (yield from scanner.is_cut()):
            raise Malformed
        yield from scanner.until((), discard)
    elif scanner.text.startswith(QUOTES):
        text = yield from read_string(scanner)
        inner = mended(text.strip() or "{}")
        is_object = inner is not None and inner.startswith("{")
        if not (is_object or custom):
            raise Malformed
        sink(inner if inner and is_object else f"{input_key}{dump(text)}}}")
    elif (yield from scanner.skips("null")) or (yield from scanner.skips("None")) or (yield from scanner.ends(ends)):
        sink("{}")
    else:
        raise Malformed


def _is_in(notation: Notation, scanner: Scanner) -> Scanning[bool]:
    """Whether the arguments that come next are in the format's own notation."""
    if isinstance(notation, Braces):
        return (yield from scanner.sees("{"))
    return not (yield from scanner.sees("{", INPUT_START))


def read_call(
    scanner: Scanner, calls: CallSink, name: str, ends: Sequence[str], notation: Notation | None = None
) -> Scanning[None]:
    """Read the arguments that follow a name. `ends` are the marks that may follow them."""
    if name not in calls.tools and (yield from scanner.ends(ends)):
        raise Malformed  # prose that names two marks
    calls.begin_call(name)
    yield from scanner.spaces()
    if notation and (yield from _is_in(notation, scanner)):
        yield from notation.read(scanner, calls.add_arguments, ends, calls.tools.get(name, UNTYPED))
    else:
        yield from _read_json_arguments(scanner, calls.add_arguments, ends, name in calls.custom)
    calls.end_call()
    while (yield from scanner.skips("}")):
        pass


def _read_json_call(scanner: Scanner, calls: CallSink, ends: Sequence[str], marked: bool) -> Scanning[None]:
    """Read `{"name": ..., "arguments": ...}`, with its keys in any order."""
    yield from expect(scanner, "{")
    name: str | None = None
    early: list[str] = []  # arguments that came before the name
    has_arguments = False
    while True:
        key = yield from read_string(scanner)
        yield from expect(scanner, ":")
        if key == "name" and name is None:
            name = yield from read_string(scanner)
            if not marked and name not in calls.tools:  # any other JSON object is just a reply
                raise Malformed
            calls.begin_call(name)
            calls.add_arguments("".join(early))
        elif key in ("arguments", "parameters") and not has_arguments:
            sink = early.append if name is None else calls.add_arguments
            yield from _read_json_arguments(scanner, sink, (*ends, "}"), name in calls.custom)
            has_arguments = True
        elif key in ("id", "type", "index"):
            yield from read_value(scanner, discard, ends)
        else:  # it may be an argument, which the call would lack
            raise Malformed
        if not (yield from scanner.skips(",")):
            break
        yield from scanner.spaces()
        if not scanner.text.startswith(QUOTES):
            break
    if name is None or not (has_arguments or (yield from scanner.ends((*ends, "}")))):
        raise Malformed
    calls.add_arguments("" if has_arguments else "{}")
    calls.end_call()
    while (yield from scanner.skips("}")):
        pass


def read_json_calls(scanner: Scanner, calls: CallSink, ends: Sequence[str] = (), marked: bool = True) -> Scanning[None]:
    """Read a list of calls, or calls with a comma, a semicolon or only white space between them."""
    listed = marked and (yield from scanner.skips("["))
    while True:
        yield from _read_json_call(scanner, calls, (*ends, "]") if listed else (*ends, ";"), marked)
        yield from skip_each(scanner, ",", ";")
        yield from scanner.spaces()
        if not scanner.text.startswith("{"):
            break
    if listed:
        yield from scanner.skips("]")
