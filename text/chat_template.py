"""Renders a chat template in a sandbox, with the settings and functions that transformers gives it.

A template may leave out, without a word, whatever it doesn't expect. Rendering marks in place of texts shows what.
"""

import json
import math
import re
import time
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from twostroke.cluster.errors import UserError

Turn = dict[str, Any]  # a message as a template reads it
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")  # each template reads one of them

# A template that expects a string may print a list of parts as it is. That doesn't count as showing their text.
_SHOWN_MARK = re.compile(r"""zq(?<!['"]text['"], ['"]text['"]: ['"]zq)(?<!['"]thinking['"]: ['"]zq)\d+qz""")
_OPEN_END = "CONTINUE_FINAL_MESSAGE_TAG"  # transformers' mark, which some templates look for
_STEPS_A_CHECK = 256
_deadline: ContextVar[float] = ContextVar("deadline")


@dataclass(frozen=True)
class Conversation:
    turns: list[Turn]
    tools: list[dict[str, Any]] = field(default_factory=list)
    variables: dict[str, Any] = field(default_factory=dict)
    continued: bool = False  # the prompt ends inside the last turn

    @property
    def answer_start(self) -> int:
        """The index of the first turn behind the user's last one."""
        return max((index + 1 for index, turn in enumerate(self.turns) if turn["role"] == "user"), default=0)


def mark(number: int) -> str:
    """A word that no escaping changes, and that no template holds."""
    return f"zq{number}qz"


def shown_marks(prompt: str) -> set[str]:
    return set(_SHOWN_MARK.findall(prompt))


class _GenerationBlock(Extension):
    """`{% generation %}` marks the assistant's text for training. In a prompt it is just its contents."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _TimedSandbox(ImmutableSandboxedEnvironment):
    """Some templates take quadratic time. Any loop over messages looks things up, so that is where it is stopped."""

    _lookups = 0

    def getattr(self, obj: Any, attribute: str) -> Any:
        self._check_time()
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        self._check_time()
        return super().getitem(obj, argument)

    def _check_time(self) -> None:
        self._lookups += 1
        if self._lookups % _STEPS_A_CHECK == 0:
            _check_deadline()


def _check_deadline() -> None:
    if time.thread_time() > _deadline.get():
        raise TimeoutError


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, **options)
    if indent is None:
        return encoder.encode(value)
    pieces = []
    for count, piece in enumerate(encoder.iterencode(value), 1):  # indenting a deep value makes it 100 times as long
        pieces.append(piece)
        if count % _STEPS_A_CHECK == 0:
            _check_deadline()
    return "".join(pieces)


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str], origin: str) -> None:
        """`origin` names the template in an error."""
        environment = _TimedSandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlock, loopcontrols])
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise_exception
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise UserError(f"{origin} is not a valid chat template: line {error.lineno}: {error.message}") from None
        self._special_tokens = special_tokens

    def render(self, variables: dict[str, Any], deadline: float = math.inf) -> str:
        """Raises TimeoutError once `time.thread_time()` is past `deadline`."""
        _deadline.set(deadline)
        return self._template.render({"tools": None, "documents": None} | self._special_tokens | variables)

    def prompt(self, conversation: Conversation, deadline: float) -> str:
        turns = conversation.turns
        if conversation.continued:
            turns = [*turns[:-1], turns[-1] | {"content": _open_ended(turns[-1].get("content") or "")}]
        variables = conversation.variables | {"messages": turns, "tools": conversation.tools or None}
        prompt = self.render(variables, deadline)
        if not conversation.continued:
            return prompt
        prompt, found, rest = prompt.rpartition(_OPEN_END)
        if not found:
            raise jinja2.TemplateError("it leaves out the final message, which was to be continued")
        return prompt if rest.startswith(" ") else prompt.rstrip()


def _open_ended(content: str | list[dict[str, str]]) -> str | list[dict[str, str]]:
    """Mark where the prompt is to be cut. The space shows whether the template trims the text."""
    if isinstance(content, str):
        return f"{content}{_OPEN_END} "
    return [*content[:-1], content[-1] | {"text": f"{content[-1]['text']}{_OPEN_END} "}]
