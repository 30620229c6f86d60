"""Learns at start-up what a chat template takes and what its model writes, by rendering small conversations."""

import json
import time
from dataclasses import replace
from typing import Any

from twostroke.cluster.errors import UserError
from twostroke.router.api import limits
from twostroke.router.api.chat.call_format import ToolFormat
from twostroke.router.api.chat.forms import Form
from twostroke.router.api.chat.harmony import HARMONY
from twostroke.router.api.chat.reasoning import ANALYSIS, REASONING_FORMATS, ReasoningTags
from twostroke.router.api.chat.reply_parser import ReplyForm, ReplyParser
from twostroke.router.api.chat.tool_formats import TOOL_FORMATS
from twostroke.text.chat_template import REASONING_FIELDS, ChatTemplate, Conversation, Turn, mark, shown_marks

_SYSTEM, _LATER_SYSTEM = ({"role": "system", "content": mark(number)} for number in (1, 2))
_USER, _LATER_USER = ({"role": "user", "content": mark(number)} for number in (3, 4))
_ANSWER = {"role": "assistant", "content": mark(5)}
_REASONING = dict.fromkeys(REASONING_FIELDS, mark(6))
_NAME, _KEY, _VALUE = mark(7), "city", mark(8)
_SCHEMA = {"type": "object", "properties": {_KEY: {"type": "string", "description": "Where"}}, "required": [_KEY]}
_TOOL = {"type": "function", "function": {"name": _NAME, "description": mark(9), "parameters": _SCHEMA}}
_UNKNOWN = "zqqz"
THINKING_MODES = {True: "enabled", False: "disabled"}  # MiniMax M3's switch is `thinking_mode`


class ProbedTemplate:
    """A template, and the forms to try when it loses some of a conversation as that was sent."""

    def __init__(self, template: ChatTemplate, for_tools: bool) -> None:
        """`for_tools`: it is only ever given requests that have tools."""
        self.template = template
        self.arguments_as_text = False
        self._form = Form()
        self._tools = [_TOOL] if for_tools else []

        everyone = ("system", "user", "assistant", "tool")
        self._keep_first([_USER, _ANSWER, _LATER_USER], {"part_roles": everyone}, {"part_roles": ("user",)})
        prompt = self._render([_USER])
        self.ignores_messages = prompt is not None and mark(3) not in prompt
        systems: list[dict[str, Any]] = [{"system": "first"}, {"system": "in_user"}]
        self._keep_first([_SYSTEM, _USER, _ANSWER, _LATER_SYSTEM, _LATER_USER], *systems)
        self.knows_developer = self._knows("developer", [_SYSTEM, _USER], 0)
        self.knows_no_effort = self._knows_effort("none")
        self.has_thinking_mode = self._has_thinking_mode()
        self.reasoning_tags = self._find_reasoning_tags()

        self._tools = [_TOOL]
        self._keep_first([_USER], {"tools_as_text": True})
        self.writes_calls = self._probe_calls()
        if self.writes_calls and _NAME not in self._written_call():
            named = replace(self._form, named_ids=True)
            self._form = named if _NAME in self._written_call(named) else self._form
        self.tool_format = self._find_tool_format() if self.writes_calls else None
        self._keep_first([_SYSTEM, _USER, *self._calls(1)], {"system": "in_user"})
        self._keep_first([_USER, *self._calls(2)], {"one_call_a_turn": True})
        self._keep_first([_USER, *self._calls(1), _LATER_USER], {"user_joins_result": True})
        call, result = self._calls(1)
        self.misplaces_text = self._probe_text_beside(call, result)
        reasoning: list[dict[str, Any]] = [{"reasoning": "part"}, {"reasoning": "text"}]
        self._keep_first([_USER, call | _REASONING, result], *reasoning)

    def forms(self, tool_format: ToolFormat | None, reasoning_tags: ReasoningTags | None) -> list[Form]:
        """The forms, for the model's parsers. Flags may have chosen other ones than the template's."""
        tags = reasoning_tags or self.reasoning_tags
        tags = None if tags == ANALYSIS else tags  # channels never stand in a turn's text
        write_call = (tool_format or TOOL_FORMATS[-1]).write
        return replace(self._form, write_call=write_call, reasoning_tags=tags).fallbacks()

    def _render(self, turns: list[Turn], form: Form | None = None, **variables: Any) -> str | None:
        conversation = Conversation(turns, self._tools, {"add_generation_prompt": True} | variables)
        try:
            return (form or self._form).prompt(
                self.template, conversation, time.thread_time() + limits.TEMPLATE_SECONDS
            )
        except Exception:  # a template is a program, and can refuse in any way
            return None

    def _keep_first(self, turns: list[Turn], *changes: dict[str, Any]) -> bool:
        """Keep the form if it loses nothing of `turns`, or else make the first change that does. False if none does."""
        expected = shown_marks(json.dumps([turns, self._tools]))
        for change in ({}, *changes):
            form = replace(self._form, **change)
            prompt = self._render(turns, form) or ""
            # An object that is printed as it is comes in Python's notation, which no model should learn.
            if expected <= shown_marks(prompt) and f"{{'{_KEY}': " not in prompt:
                self._form = form
                return True
        return False

    def _knows(self, role: str, turns: list[Turn], index: int) -> bool:
        """Whether the template does more with the role of `turns[index]` than print its name, as it would any."""

        def rendered(name: str) -> str:
            renamed = [turn | {"role": name} if at == index else turn for at, turn in enumerate(turns)]
            conversation = Conversation(renamed, self._tools, {"add_generation_prompt": True})
            try:
                return self.template.prompt(conversation, time.thread_time() + limits.TEMPLATE_SECONDS).lower()
            except Exception:
                return ""

        prompt = rendered(role)
        return turns[index]["content"] in prompt and prompt != rendered(_UNKNOWN).replace(_UNKNOWN, role)

    def _knows_effort(self, effort: str) -> bool:
        known, unknown = (self._render([_USER], reasoning_effort=each) for each in (effort, _UNKNOWN))
        return known is not None and known != (unknown or "").replace(_UNKNOWN, effort)

    def _has_thinking_mode(self) -> bool:
        """Whether `thinking_mode` switches thinking, and the usual variables don't."""
        usual = {self._render([_USER], enable_thinking=on, thinking=on) for on in THINKING_MODES}
        own = {self._render([_USER], thinking_mode=mode) for mode in THINKING_MODES.values()}
        return len(usual) == 1 and len(own - {None}) == 2

    def _calls(self, count: int) -> list[Turn]:
        """A turn that calls the tool `count` times, and the results."""
        calls, results = [], []
        for index in range(count):
            arguments = {_KEY: _VALUE if index == 0 else mark(11)}
            function = {"name": _NAME, "arguments": json.dumps(arguments) if self.arguments_as_text else arguments}
            calls.append({"id": f"call_{index}", "type": "function", "function": function})
            results.append({"role": "tool", "tool_call_id": f"call_{index}", "content": mark(12 + index)})
        return [{"role": "assistant", "content": "", "tool_calls": calls}, *results]

    def _probe_calls(self) -> bool:
        """Find the form of a call and its result. False if the template can't write calls."""
        spellings = [{"null_content": True}, {"short_ids": True}, {"strict": True}]
        for as_text in (False, True):
            self.arguments_as_text = as_text
            if self._keep_first([_USER, *self._calls(1)], *spellings):
                return True
        self.arguments_as_text = False
        if self._keep_first([_USER, *self._calls(1)], {"results_as_text": True}):
            return True
        turns = [_USER, _ANSWER, self._calls(1)[1]]
        self._form = replace(self._form, calls_as_text=True, results_as_text=not self._knows("tool", turns, 2))
        return False

    def _probe_text_beside(self, call: Turn, result: Turn) -> bool:
        """Find the form of a call's text. True if the template puts it behind the result, as Gemma 4's does."""
        speaking = call | {"content": mark(10)}
        misplaced = mark(10) in (self._render([_USER, speaking, result]) or "").partition(mark(12))[2]
        if misplaced:
            self._form = replace(self._form, text_before_calls="always", reasoning_before_text=True)
            self._keep_first([_USER, speaking | _REASONING, result], {"reasoning_before_text": False})
        self._keep_first([_USER, speaking, result], {"text_before_calls": "always"})
        # Any sooner, gpt-oss would take a turn of text for the final answer.
        self._keep_first([_USER, speaking, result, _ANSWER], {"text_before_calls": "once_answered"})
        return misplaced

    def _written_call(self, form: Form | None = None) -> str:
        prompt = self._render([_USER, *self._calls(1)], form) or ""
        return prompt.partition(mark(3))[2].partition(mark(12))[0]

    def _find_tool_format(self) -> ToolFormat | None:
        """The format whose parser reads a call as the template writes it."""
        reply = self._written_call()
        # Other families borrow some of Harmony's marks.
        candidates = [each for each in TOOL_FORMATS if (each is HARMONY) == (self.reasoning_tags == ANALYSIS)]
        readers = [each for each in candidates if _reads(each, reply)]
        for each in readers:  # parsers forgive much, so several may read it
            if _squeezed(each.write(_NAME, {_KEY: _VALUE}).partition(_KEY)[0]) in _squeezed(reply):
                return each
        return next((each for each in reversed(readers) if not each.bare), None)  # many formats hold a bare object

    def _find_reasoning_tags(self) -> ReasoningTags | None:
        """The tags that the template writes, or by which it removes reasoning from earlier answers."""
        prompts = [self._render([_USER], enable_thinking=on, thinking=on) for on in (True, False)]
        for form in (self._form, replace(self._form, reasoning="part")):
            prompts.append(self._render([_USER, _ANSWER | _REASONING], form, add_generation_prompt=False))
        if any(ANALYSIS.opening in (prompt or "") for prompt in prompts):  # its closing tag is also Phi's end of a turn
            return ANALYSIS
        for tags in dict.fromkeys(each for each in REASONING_FORMATS.values() if each != ANALYSIS):
            if any(tag in (prompt or "") for prompt in prompts for tag in tags.marks):
                return tags
            answer = _ANSWER | {"content": tags.opening + mark(6) + tags.closing + mark(10)}
            shown = shown_marks(self._render([_USER, answer, _LATER_USER, _ANSWER, _USER]) or "")
            if mark(10) in shown and mark(6) not in shown:
                return tags
        return None


def chosen_parsers(
    tool_parser: str, reasoning_parser: str, templates: list[ProbedTemplate]
) -> tuple[ToolFormat | None, ReasoningTags | None]:
    """What the two flags name. Harmony is one format for both, so either brings the other with it."""
    tool_format, tags = _chosen_tool_format(tool_parser, templates), _chosen_reasoning_tags(reasoning_parser, templates)
    if tool_format is HARMONY and reasoning_parser == "auto":
        tags = ANALYSIS
    elif tags == ANALYSIS and tool_parser == "auto":
        tool_format = HARMONY
    if tool_format and tags and (tool_format is HARMONY) != (tags == ANALYSIS):
        raise UserError(
            "--tool-call-parser openai and --reasoning-parser openai_gptoss, which read Harmony, go only with each "
            f"other or with none; here they are {tool_parser} and {reasoning_parser}"
        )
    return tool_format, tags


def _chosen_tool_format(name: str, templates: list[ProbedTemplate]) -> ToolFormat | None:
    """The format that --tool-call-parser names."""
    if name == "auto":
        return next((each.tool_format for each in templates if each.tool_format), TOOL_FORMATS[-1])
    formats = {each.name: each for each in TOOL_FORMATS}
    if name != "none" and name not in formats:
        raise UserError(
            f"--tool-call-parser must be one of auto, none, {', '.join(sorted(formats))}; not {name[:80]!r}"
        )
    return formats.get(name)


def _chosen_reasoning_tags(name: str, templates: list[ProbedTemplate]) -> ReasoningTags | None:
    """The tags that --reasoning-parser names."""
    if name == "auto":
        return next((each.reasoning_tags for each in templates if each.reasoning_tags), None)
    if name != "none" and name not in REASONING_FORMATS:
        names = ", ".join(sorted(REASONING_FORMATS))
        raise UserError(f"--reasoning-parser must be one of auto, none, {names}; not {name[:80]!r}")
    return REASONING_FORMATS.get(name)


def _reads(tool_format: ToolFormat, reply: str) -> bool:
    form = ReplyForm(tool_format=tool_format, bare_calls=tool_format.bare, schemas={_NAME: _SCHEMA})
    parts = ReplyParser(form).feed(reply[reply.find("{") :] if tool_format.bare else reply, last=True)
    call = [_squeezed(part.text) for part in parts if part.kind in ("call", "arguments")]
    return call == [_NAME, _squeezed(json.dumps({_KEY: _VALUE}))]


def _squeezed(text: str) -> str:
    return "".join(text.split())
