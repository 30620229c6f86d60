"""How each family of models writes a tool call. The names are those of vLLM's `--tool-call-parser`.

A format is its frames, from which calls are written and grammars are made, and a reader, which is more forgiving.
"""

import re
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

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
from twostroke.router.api.chat.tagged_arguments import ArgumentKinds, Tags, read_tagged
from twostroke.router.api.chat.tools import CUSTOM_ARGUMENT

NAME = "NAME"  # stands for the tool's in a frame
MARK = re.compile(r"<[^<>\n]+>|\[[A-Z_]+\]")  # what a tokenizer may have a token of its own for
# A custom tool's grammar is for its bare input, not for a JSON string. That stands between these, and ends the reply.
INPUT_START, INPUT_END = "<tool_input>", "</tool_input>"

_NAME = re.compile(r"[^<>\[{`\n]*")
_FENCE = "```"


class CallSink(Protocol):
    """Takes the calls that a format reads. One that is begun and never ended was `Malformed`."""

    tools: Mapping[str, ArgumentKinds]  # those on offer, by name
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
        return escaped(name) if f'"{NAME}"' in self.head else name


@dataclass
class ToolFormat:
    name: str
    frames: tuple[Frame, ...]  # the usual one first
    read: Callable[[Scanner, CallSink], Scanning[None]]  # from an opener to the end of one call or more
    tags: Tags | None = None  # arguments are JSON without
    openers: tuple[str, ...] = field(init=False)
    opener: str = field(init=False)
    bare: bool = field(init=False)  # a reply that starts with a JSON object may be a call too

    def __post_init__(self) -> None:
        self.openers = tuple(dict.fromkeys(frame.opener for frame in self.frames if frame.opener))
        self.opener, self.bare = self.openers[0], any(not frame.opener for frame in self.frames)

    def marks(self) -> list[str]:
        texts = [text for frame in self.frames for text in frame if text] + list(self.tags or ())
        return [*self.openers, *MARK.findall("\n".join(texts))]

    def write(self, name: str, arguments: dict[str, Any]) -> str:
        """A whole call, for a template that can't."""
        frame = self.frames[0]
        head = frame.opener + frame.start + frame.head.replace(NAME, frame.spell(name))
        return head + (self.tags.write(arguments) if self.tags else dump(arguments)) + frame.tail + frame.end


def _expect(scanner: Scanner, mark: str) -> Scanning[None]:
    if not (yield from scanner.skips(mark)):
        raise Malformed


def _skip_each(scanner: Scanner, *marks: str) -> Scanning[None]:
    for mark in marks:
        yield from scanner.skips(mark)


def _read_name(scanner: Scanner) -> Scanning[str]:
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


def _read_call(
    scanner: Scanner, calls: CallSink, name: str, ends: Sequence[str], tags: Tags | None = None
) -> Scanning[None]:
    """Read the arguments that follow a name. `ends` are the marks that may follow them."""
    if name not in calls.tools and (yield from scanner.ends(ends)):
        raise Malformed  # prose that names two marks
    calls.begin_call(name)
    yield from scanner.spaces()
    if tags and not (yield from scanner.sees("{", INPUT_START)):
        yield from read_tagged(scanner, calls.add_arguments, ends, tags, calls.tools.get(name, {}))
    else:
        yield from _read_json_arguments(scanner, calls.add_arguments, ends, name in calls.custom)
    calls.end_call()
    while (yield from scanner.skips("}")):
        pass


def _read_json_call(scanner: Scanner, calls: CallSink, ends: Sequence[str], marked: bool) -> Scanning[None]:
    """Read `{"name": ..., "arguments": ...}`, with its keys in any order."""
    yield from _expect(scanner, "{")
    name: str | None = None
    early: list[str] = []  # arguments that came before the name
    has_arguments = False
    while True:
        key = yield from read_string(scanner)
        yield from _expect(scanner, ":")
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
        yield from _skip_each(scanner, ",", ";")
        yield from scanner.spaces()
        if not scanner.text.startswith("{"):
            break
    if listed:
        yield from scanner.skips("]")


_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_FUNCTION, _FUNCTION_END = "<function=", "</function>"
_GLM_TAGS = Tags("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
_QWEN_TAGS = Tags("<parameter=", ">", "", "</parameter>", padding="\n")


def _read_hermes_inside(scanner: Scanner, calls: CallSink) -> Scanning[None]:
    fenced = (yield from scanner.skips(_FENCE + "json")) or (yield from scanner.skips(_FENCE))
    yield from read_json_calls(scanner, calls, (_CLOSE, _OPEN, _FENCE))
    yield from _skip_each(scanner, *[_FENCE] * fenced, _CLOSE)


def _read_hermes(scanner: Scanner, calls: CallSink) -> Scanning[None]:
    yield from _expect(scanner, _OPEN)
    yield from _read_hermes_inside(scanner, calls)


def _read_glm(scanner: Scanner, calls: CallSink) -> Scanning[None]:
    yield from _expect(scanner, _OPEN)
    if name := (yield from _read_name(scanner)):
        yield from _read_call(scanner, calls, name, (_CLOSE, _OPEN), _GLM_TAGS)
        yield from scanner.skips(_CLOSE)
    else:
        yield from _read_hermes_inside(scanner, calls)


def _read_qwen_coder(scanner: Scanner, calls: CallSink) -> Scanning[None]:
    marked = yield from scanner.skips(_OPEN)
    if not (yield from scanner.skips(_FUNCTION)):
        yield from _read_hermes_inside(scanner, calls)
        return
    while True:
        name = yield from _read_name(scanner)
        if not marked and name not in calls.tools:
            raise Malformed
        yield from _expect(scanner, ">")
        yield from _read_call(scanner, calls, name, (_FUNCTION_END, _CLOSE, _FUNCTION, _OPEN), _QWEN_TAGS)
        yield from scanner.skips(_FUNCTION_END)
        if (yield from scanner.skips(_CLOSE)) or not (yield from scanner.skips(_FUNCTION)):
            return


_PYTHON_TAG = "<|python_tag|>"


def _read_llama(scanner: Scanner, calls: CallSink) -> Scanning[None]:
    yield from _expect(scanner, _PYTHON_TAG)
    yield from read_json_calls(scanner, calls, (_PYTHON_TAG,))


_TOOL_CALLS = "[TOOL_CALLS]"


def _read_mistral(scanner: Scanner, calls: CallSink) -> Scanning[None]:
    yield from _expect(scanner, _TOOL_CALLS)
    if name := (yield from _read_name(scanner)):
        if (yield from scanner.skips("[CALL_ID]")):
            yield from _read_name(scanner)
        yield from scanner.skips("[ARGS]")
        yield from _read_call(scanner, calls, name, (_TOOL_CALLS,))
    else:
        yield from read_json_calls(scanner, calls, (_TOOL_CALLS,))


_CALLS_BEGIN, _CALLS_END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_CALL_BEGIN, _SEPARATOR, _CALL_END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"


def _read_deepseek(scanner: Scanner, calls: CallSink) -> Scanning[None]:
    yield from scanner.skips(_CALLS_BEGIN)
    yield from _expect(scanner, _CALL_BEGIN)
    name = yield from _read_name(scanner)
    if (yield from scanner.skips(_SEPARATOR)) and name == "function":  # V3 puts the name behind the separator
        name = (yield from _read_name(scanner)) or name
    fenced = (yield from scanner.skips(_FENCE + "json")) or (yield from scanner.skips(_FENCE))
    yield from _read_call(scanner, calls, name, (_CALL_END, _CALLS_END, _CALL_BEGIN, _FENCE))
    yield from _skip_each(scanner, *[_FENCE] * fenced, _CALL_END, _CALLS_END)


def _deepseek_frames(head: str, tail: str) -> tuple[Frame, ...]:
    return (
        Frame(_CALLS_BEGIN, _CALL_BEGIN + head, tail + _CALL_END, between="\n", end=_CALLS_END),
        Frame(_CALL_BEGIN, head, tail + _CALL_END),
    )


_JSON_HEAD = '{"name": "NAME", "arguments": '
_LLAMA_HEADS = ('{"name": "NAME", "parameters": ', '{"type": "function", "name": "NAME", "parameters": ')
_QWEN_FRAMES = (
    Frame(_OPEN, "\n<function=NAME>\n", f"{_FUNCTION_END}\n{_CLOSE}"),
    Frame(_FUNCTION, "NAME>\n", _FUNCTION_END),
)
_MISTRAL_FRAMES = (Frame(_TOOL_CALLS, _JSON_HEAD, "}", "[", ", ", "]"), Frame(_TOOL_CALLS, "NAME[ARGS]"))
_LLAMA_FRAMES = tuple(Frame(opener, head, "}", between="; ") for opener in ("", _PYTHON_TAG) for head in _LLAMA_HEADS)

# The last is for a template that shows no other.
TOOL_FORMATS = (
    ToolFormat("glm45", (Frame(_OPEN, "NAME\n", _CLOSE),), _read_glm, _GLM_TAGS),
    ToolFormat("qwen3_coder", _QWEN_FRAMES, _read_qwen_coder, _QWEN_TAGS),
    ToolFormat("mistral", _MISTRAL_FRAMES, _read_mistral),
    ToolFormat("deepseek_v3", _deepseek_frames(f"function{_SEPARATOR}NAME\n```json\n", "\n```"), _read_deepseek),
    ToolFormat("deepseek_v31", _deepseek_frames(f"NAME{_SEPARATOR}", ""), _read_deepseek),
    ToolFormat("llama3_json", _LLAMA_FRAMES, _read_llama),
    ToolFormat("hermes", (Frame(_OPEN, "\n" + _JSON_HEAD, "}\n" + _CLOSE),), _read_hermes),
)
