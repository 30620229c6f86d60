"""Splits a reply into reasoning, content and tool calls as it arrives.

Streamed and unstreamed replies both pass through here, and the result doesn't depend on how the text was cut.

A call's arguments always join to a JSON object. A call is held back until it is whole, so that one which is
malformed or cut short can stay content. A long one is streamed instead, and closed where it breaks off.
"""

import re
from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from twostroke.cluster.messages import Output
from twostroke.router.api import limits
from twostroke.router.api.chat import harmony
from twostroke.router.api.chat.argument_types import UNTYPED, Signature
from twostroke.router.api.chat.call_format import ToolFormat, read_json_calls
from twostroke.router.api.chat.json_arguments import Malformed, custom_input
from twostroke.router.api.chat.reasoning import ANALYSIS, ReasoningTags
from twostroke.router.api.chat.scanner import Scanner, Scanning, Sink, discard

PartKind = Literal["reasoning", "content", "call", "arguments"]

HELD_ARGUMENTS = 200  # characters
_LIKE_A_NAME = re.compile(rf"[\w.:/-]{{1,{limits.NAME_LENGTH}}}")


class ReplyPart(NamedTuple):
    kind: PartKind
    text: str  # for a call, its name; the arguments that follow are that call's, or a custom tool's input


@dataclass
class ReplyForm:
    """What a reply may hold."""

    reasoning: ReasoningTags | None = None
    starts_in_reasoning: bool = False  # the prompt ends behind the opening tag
    tool_format: ToolFormat | None = None
    bare_calls: bool = False  # calls may start the reply as plain JSON objects
    only_calls: bool = False  # a grammar allows nothing else, so other text is a call that was cut short
    constrained: bool = False  # a grammar leaves the reasoning free, so a call counts only behind it
    schemas: Mapping[str, dict[str, Any]] | None = None  # the parameters of each tool on offer, by name
    custom: Set[str] = frozenset()
    offered_only: bool = False  # otherwise a call of an unknown tool is returned, so that the client can say so
    single_call: bool = False
    channels: bool = False  # it is a row of Harmony's messages
    tools: Mapping[str, Signature] = field(init=False)

    def __post_init__(self) -> None:
        self.channels |= self.reasoning == ANALYSIS or self.tool_format is harmony.HARMONY
        typed = self.tool_format and self.tool_format.notation
        schemas = self.schemas or {}
        self.tools = {name: Signature.of(schema) if typed else UNTYPED for name, schema in schemas.items()}

    @property
    def plain(self) -> bool:
        return self.reasoning is None and self.tool_format is None and not (self.bare_calls or self.channels)


class ReplyParser:
    def __init__(self, form: ReplyForm) -> None:
        self.tools, self.custom = form.tools, form.custom
        self.call_count = 0
        self.broken_calls: set[int] = set()  # the indices of those that broke off after they had begun to be streamed
        self._form = form
        self._scanner = Scanner()
        self._parts: list[tuple[PartKind, list[str]]] = []
        self._spaces: list[str] = []  # held back: white space beside a tag or a call belongs to the format
        self._after_markup = False
        self._name = self._held = ""  # of the call that is held back, and its arguments
        self._arguments: Sink | None = None  # of the call that is being streamed
        self._said: set[PartKind] = set()
        self._scanning = self._read_messages() if form.channels else self._read_reply()

    @property
    def awaits_results(self) -> bool:
        """Whether the reply has calls, and all of them whole."""
        return self.call_count > 0 and not self.broken_calls

    def read(self, output: Output) -> list[ReplyPart]:
        return self.feed(output.text, output.finish is not None, output.finish == "length" or output.stop is not None)

    def feed(self, text: str, last: bool = False, cut: bool = False) -> list[ReplyPart]:
        self._scanner.feed(text, last, cut)
        next(self._scanning, None)
        parts, self._parts = self._parts, []
        return [ReplyPart(kind, "".join(pieces)) for kind, pieces in parts]

    def begin_call(self, name: str) -> None:
        if name not in self.tools and (self._form.offered_only or not _LIKE_A_NAME.fullmatch(name)):
            raise Malformed
        self._name, self._held = name, ""

    def add_arguments(self, text: str) -> None:
        if self._arguments is not None:
            self._arguments(text)
            return
        self._held += text
        if len(self._held) > (0 if self._form.only_calls else HELD_ARGUMENTS):
            self._release_call()

    def end_call(self) -> None:
        if self._arguments is None:
            self._release_call()
        self._arguments = None
        self._scanner.record()

    def _release_call(self) -> None:
        self._scanner.recorded()
        self._spaces, self._after_markup = [], True
        if self._form.single_call and self.call_count:
            self._arguments = discard
            return
        self.call_count += 1
        self._parts.append(("call", [self._name]))
        sink: Sink = lambda text: self._add("arguments", text)  # noqa: E731
        self._arguments = custom_input(sink) if self._name in self.custom else sink
        self._arguments(self._held)

    def _read_reply(self) -> Scanning[None]:
        scanner, form = self._scanner, self._form
        openers = form.tool_format.openers if form.tool_format else ()
        stray: tuple[str, ...] = ()
        if form.reasoning is not None:
            yield from self._read_reasoning(form.reasoning)
            stray = (form.reasoning.closing,) if self.call_count else ()
        if form.bare_calls:
            self._add_content((yield from self._attempt(read_json_calls(scanner, self, openers, form.only_calls))))
        while mark := (yield from scanner.until(openers + stray, self._add_content)):
            if mark in stray:
                stray, self._after_markup = (), True
            else:
                self._add_content((yield from self._read_calls(mark)))
        self._add("content", "".join(self._spaces))

    def _read_messages(self) -> Scanning[None]:
        scanner, marks = self._scanner, (*harmony.STARTS, *harmony.ENDS)
        spaces = yield from scanner.spaces()
        at_header = yield from scanner.sees(harmony.RECIPIENT)
        scanner.unread(spaces)
        sink: Sink = (yield from self._read_header(self._add_content)) if at_header else self._add_content
        while mark := (yield from scanner.until(marks, sink)):
            if mark in harmony.ENDS:
                spaces = yield from scanner.spaces()
                if (yield from scanner.sees(*marks)) or not scanner.text:
                    sink = self._begin_message("content")
                else:  # no header follows, so the model only quotes the mark
                    sink(mark + spaces)
            else:
                scanner.unread(mark)
                sink = yield from self._read_header(sink)
        if sink == self._add_content and not self._after_markup:
            self._add("content", "".join(self._spaces))

    def _read_header(self, sink: Sink) -> Scanning[Sink]:
        """Read a header, and the call that it may begin. Return the sink for what follows, in place of `sink`."""
        scanner, form = self._scanner, self._form
        header = yield from harmony.read_header(scanner)
        if not header.is_whole:
            if not (header.is_only_markup and (yield from scanner.is_cut())):
                sink(header.text)
            return sink
        sink = self._begin_message("reasoning" if header.is_analysis and form.reasoning else "content")
        if header.recipient is not None:
            sink((yield from self._read_calls(header.text)) if form.tool_format else header.text)
        return sink

    def _begin_message(self, kind: PartKind) -> Sink:
        """Clients join the messages of one kind, so a blank line sets them apart."""
        self._spaces, self._after_markup = ["\n\n"] * (kind in self._said), True
        return self._add_reasoning if kind == "reasoning" else self._add_content

    def _read_reasoning(self, tags: ReasoningTags) -> Scanning[None]:
        scanner, form = self._scanner, self._form
        if not ((yield from self._skips_whole(tags.opening)) or form.starts_in_reasoning):
            self._after_markup = tags.closes_unopened and (yield from self._skips_whole(tags.closing))
            return
        self._after_markup = True
        marks = (
            (tags.closing, form.tool_format.opener) if form.tool_format and not form.constrained else (tags.closing,)
        )
        while (mark := (yield from scanner.until(marks, self._add_reasoning))) and mark != tags.closing:
            rest = yield from self._read_calls(mark)
            if self.call_count:
                self._add_content(rest)
                return
            # It was no call, and may have taken in the closing tag, or the start of it.
            at = rest.find(tags.closing) if tags.closing in rest else max(len(rest) - len(tags.closing), len(mark))
            self._add_reasoning(rest[:at])
            scanner.unread(rest[at:])
        self._spaces, self._after_markup = [], True

    def _skips_whole(self, tag: str) -> Scanning[bool]:
        """Read white space and `tag`, or else nothing."""
        self._scanner.record()
        found = yield from self._scanner.skips(tag)
        read = self._scanner.recorded()
        if not found:
            self._scanner.unread(read)
        return found

    def _read_calls(self, opener: str) -> Scanning[str]:
        assert self._form.tool_format is not None
        self._scanner.unread(opener)
        return self._attempt(self._form.tool_format.read(self._scanner, self))

    def _attempt(self, reading: Scanning[None]) -> Scanning[str]:
        """Run a reader of calls, and return the text that it read but could not make a call."""
        self._scanner.record()
        try:
            yield from reading
        except Malformed:
            if self._arguments not in (None, discard):
                self.broken_calls.add(self.call_count - 1)
            self._arguments = None
            return self._scanner.recorded()
        self._scanner.recorded()
        return ""

    def _add_reasoning(self, text: str) -> None:
        self._add_trimmed("reasoning", text)

    def _add_content(self, text: str) -> None:
        if not self._form.only_calls:
            self._add_trimmed("content", text)

    def _add_trimmed(self, kind: PartKind, text: str) -> None:
        if self._after_markup:
            text = text.lstrip()
        if body := text.rstrip():
            self._add(kind, "".join(self._spaces) + body)
            self._spaces, self._after_markup = [], False
            self._said.add(kind)
        self._spaces.append(text[len(body) :])

    def _add(self, kind: PartKind, text: str) -> None:
        if text and self._parts and self._parts[-1][0] == kind:
            self._parts[-1][1].append(text)
        elif text:
            self._parts.append((kind, [text]))
