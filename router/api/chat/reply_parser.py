"""Splits a reply into reasoning, content and tool calls as it arrives.

Streamed and unstreamed replies both pass through here, and the result doesn't depend on how the text was cut.
"""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from twostroke.router.api.chat.scanner import Scanner, Scanning
from twostroke.router.api.chat.tool_formats import ToolFormat, read_json_calls

PartKind = Literal["reasoning", "content", "call", "arguments"]


class ReplyPart(NamedTuple):
    kind: PartKind
    text: str  # for a call, its name; the arguments that follow are that call's


class ReasoningTags(NamedTuple):
    opening: str
    closing: str


@dataclass(frozen=True)
class ReplyForm:
    """What a reply may hold."""

    reasoning: ReasoningTags | None = None
    starts_in_reasoning: bool = False  # the prompt ends behind the opening tag
    tool_format: ToolFormat | None = None
    bare_calls: bool = False  # calls may start the reply as plain JSON objects
    only_calls: bool = False  # a grammar allows nothing else, so other text is a call that was cut short
    schemas: dict[str, dict[str, Any]] = field(default_factory=dict)
    single_call: bool = False

    @property
    def plain(self) -> bool:
        return self.reasoning is None and self.tool_format is None and not self.bare_calls


class ReplyParser:
    def __init__(self, form: ReplyForm) -> None:
        self.schemas = form.schemas
        self.call_count = 0
        self._form = form
        self._scanner = Scanner()
        self._parts: list[ReplyPart] = []
        self._spaces = ""  # held back: white space beside a tag or a call belongs to the format
        self._after_markup = False
        self._offered_names_only = False
        self._dropping_call = False
        self._scanning = self._read_reply()

    def feed(self, text: str, last: bool = False) -> list[ReplyPart]:
        self._scanner.text += text
        self._scanner.ended = last
        next(self._scanning, None)
        parts, self._parts = self._parts, []
        return parts

    def begin_call(self, name: str) -> bool:
        if not name or (self._offered_names_only and name not in self.schemas):
            return False
        self._scanner.recorded()
        self._spaces, self._after_markup = "", True
        self._dropping_call = self._form.single_call and self.call_count > 0
        if not self._dropping_call:
            self.call_count += 1
            self._parts.append(ReplyPart("call", name))
        return True

    def add_arguments(self, text: str) -> None:
        if not self._dropping_call:
            self._add("arguments", text)

    def _read_reply(self) -> Scanning[None]:
        scanner, form = self._scanner, self._form
        if form.reasoning is not None:
            yield from self._read_reasoning(form.reasoning)
        if form.only_calls:
            yield from scanner.skips("[")
        if form.bare_calls:
            self._offered_names_only = True  # without a mark, any other JSON object is just a reply
            scanner.record()
            yield from read_json_calls(scanner, self)
            self._add_content(scanner.recorded())
            self._offered_names_only = False
        openers = [form.tool_format.opener] if form.tool_format else []
        while (opener := (yield from scanner.until(openers, self._add_content))) and form.tool_format:
            scanner.text = opener + scanner.text
            scanner.record()
            scanner.take(len(opener))
            yield from form.tool_format.read(scanner, self)
            self._add_content(scanner.recorded())  # what never became a call is content
        self._add("content", self._spaces)

    def _read_reasoning(self, tags: ReasoningTags) -> Scanning[None]:
        scanner = self._scanner
        scanner.record()
        opened = (yield from scanner.skips(tags.opening)) or self._form.starts_in_reasoning
        spaces = scanner.recorded()
        if not opened:
            self._add_content(spaces)
            return
        self._after_markup = True
        yield from scanner.until((tags.closing,), lambda text: self._add_trimmed("reasoning", text))
        self._spaces, self._after_markup = "", True

    def _add_content(self, text: str) -> None:
        if not self._form.only_calls:
            self._add_trimmed("content", text)

    def _add_trimmed(self, kind: PartKind, text: str) -> None:
        if self._after_markup:
            text = text.lstrip()
        if body := text.rstrip():
            self._add(kind, self._spaces + body)
            self._spaces, self._after_markup = "", False
        self._spaces += text[len(body) :]

    def _add(self, kind: PartKind, text: str) -> None:
        if text and self._parts and self._parts[-1].kind == kind:
            self._parts[-1] = ReplyPart(kind, self._parts[-1].text + text)
        elif text:
            self._parts.append(ReplyPart(kind, text))
