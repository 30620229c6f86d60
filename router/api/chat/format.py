"""A model's way to write a conversation: from messages and tools to the prompt's text."""

import json
import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

from pydantic_core import from_json

from twostroke.cluster.errors import UserError
from twostroke.cluster.files import read_text
from twostroke.router.api import limits
from twostroke.router.api.chat import harmony
from twostroke.router.api.chat.forms import arguments_object
from twostroke.router.api.chat.probe import THINKING_MODES, ProbedTemplate, chosen_parsers
from twostroke.router.api.chat.protocol import ChatMessage, TemplateOptions
from twostroke.router.api.chat.reasoning import ANALYSIS, ReasoningTags
from twostroke.router.api.chat.tools import AnyToolCall
from twostroke.router.api.errors import invalid
from twostroke.router.api.served_model import ServedModel
from twostroke.text.chat_template import REASONING_FIELDS, ChatTemplate, Conversation, Turn, mark, shown_marks

logger = logging.getLogger(__name__)

_RESERVED_VARIABLES = ("messages", "tools", "chat_template")
_MAX_TEMPLATE_BYTES = 2**20
_PRINTED_PART = "zqpartqz"


class ChatFormat:
    """A model's way to write a conversation: its templates, and its marks for reasoning and for tool calls."""

    def __init__(self, model: ServedModel) -> None:
        self.model, settings = model, model.settings
        sources, origin = model.chat_templates, f"the chat template of {settings.model}"
        if settings.chat_template is not None:
            origin = settings.chat_template
            sources = {"default": read_text(origin, _MAX_TEMPLATE_BYTES)}
        self._templates = {
            name: ProbedTemplate(ChatTemplate(sources[name], model.special_tokens, origin), name == "tool_use")
            for name in ("tool_use", "default")
            if name in sources
        }
        if settings.chat_template is not None and self._templates["default"].ignores_messages:
            raise UserError(f"{origin} is not a chat template: it leaves out the text of `messages`")
        probed = list(self._templates.values())
        parsers = settings.tool_call_parser.lower(), settings.reasoning_parser.lower()
        self.tool_format, self.reasoning = chosen_parsers(*parsers, probed)
        self.channels = self.tool_format is harmony.HARMONY or self.reasoning == ANALYSIS
        # The detokenizer skips special tokens, unless it is told that a parser needs them.
        self.special_call_marks = self._has_special(self.tool_format.marks() if self.tool_format else ())
        self.special_reasoning_marks = self._has_special(self.reasoning.marks if self.reasoning else ())
        self._forms = {name: each.forms(self.tool_format, self.reasoning) for name, each in self._templates.items()}
        if settings.tool_call_parser.lower() == "auto" and any(t.writes_calls and not t.tool_format for t in probed):
            logger.warning("No parser reads tool calls as %s writes them, so they may come back as content", origin)

    def render(self, messages: list[ChatMessage], options: TemplateOptions) -> str:
        """The prompt of the conversation as it was sent, or else of its first form in which nothing is lost."""
        name = "tool_use" if options.tools and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise invalid("messages", "the model has no chat template; use /v1/completions, or set --chat-template")
        probed, forms = self._templates[name], self._forms[name]
        conversation = Conversation(
            [_turn(message, index, probed) for index, message in enumerate(messages)],
            [tool.definition() for tool in options.tools or ()],
            _variables(options, probed),
            continued=bool(options.continue_final_message),
        )
        marks = _Marks(conversation, forms[0].reasoning_tags)
        seconds = limits.TEMPLATE_SECONDS + limits.TEMPLATE_SECONDS_A_TEXT * len(marks.places)
        seconds = min(seconds, limits.TEMPLATE_SECONDS_IN_ALL)
        deadline = time.thread_time() + seconds
        rewriting = [partial(form.prompt, probed.template) for form in forms]
        as_sent = [] if probed.misplaces_text and _speaks_beside_calls(conversation) else [probed.template.prompt]
        for prompt_of in [*map(partial, as_sent), *rewriting]:
            try:
                lost = marks.first_lost(prompt_of(marks.conversation, deadline))
                if lost is None:
                    return prompt_of(conversation, deadline)
                refusal = invalid(lost, "the model's chat template leaves this out")
            except TimeoutError:
                problem = f"the model's chat template takes over {seconds:.1f} s for them; send fewer messages or parts"
                raise invalid("messages", problem) from None
            except (
                Exception
            ) as error:  # a template is a program, and can fail in any way on input that it didn't expect
                refusal = invalid("messages", f"the model's chat template refused them: {error}")
        raise refusal

    def tokenize(self, messages: list[ChatMessage], options: TemplateOptions, add_special_tokens: bool) -> list[int]:
        """The prompt's tokens, even if they are more than the context holds."""
        prompt = self.render(messages, options)
        return self.model.encode(prompt, "messages", add_special_tokens, self.model.max_tokenize_len)

    def _has_special(self, marks: Sequence[str]) -> bool:
        added = self.model.tokenizer.get_added_tokens_decoder().values()
        return any(token.content in mark for token in added if token.special for mark in marks)


class _Marks:
    """A conversation of the same shape, with a mark for each text that its prompt must hold.

    That is all of them, but for the reasoning of earlier answers, which most models are trained not to see again.
    """

    def __init__(self, conversation: Conversation, tags: ReasoningTags | None) -> None:
        self._tags = tags
        self.places: dict[str, str] = {}  # where in the request each mark's text is
        start = conversation.answer_start
        turns = [self._turn(turn, f"messages[{at}]", at >= start) for at, turn in enumerate(conversation.turns)]
        tools = [self._tool(tool, f"tools[{at}]") for at, tool in enumerate(conversation.tools)]
        self.conversation = replace(conversation, turns=turns, tools=tools)

    def first_lost(self, prompt: str) -> str | None:
        if _PRINTED_PART in prompt:
            return "messages"
        shown = shown_marks(prompt)
        return next((place for each, place in self.places.items() if each not in shown), None)

    def _mark(self, text: str, place: str, needed: bool = True) -> str:
        if not text or text.isspace():
            return text
        if not needed:
            return "thought"
        new = mark(len(self.places))
        self.places[new] = place
        return new

    def _turn(self, given: Turn, place: str, current: bool) -> Turn:
        turn = dict(given)
        marked = partial(self._answer, current=current) if turn["role"] == "assistant" else self._mark
        if isinstance(turn.get("content"), list):
            turn["content"] = [_marked_part(marked(part["text"], place)) for part in turn["content"]]
        elif "content" in turn:
            turn["content"] = marked(turn["content"], place)
        if "reasoning" in turn:
            turn |= dict.fromkeys(REASONING_FIELDS, self._mark(turn["reasoning"], place, needed=current))
        if "tool_calls" in turn:
            turn["tool_calls"] = [self._call(call, place) for call in turn["tool_calls"]]
        return turn

    def _answer(self, text: str, place: str, current: bool) -> str:
        """The reasoning tags stay, since templates cut an answer at them."""
        if self._tags is None or self._tags.closing not in text:
            return self._mark(text, place)
        first, *rest = text.split(self._tags.closing, 2)
        opening = self._tags.opening if first.lstrip().startswith(self._tags.opening) else ""
        first = opening + self._mark(first, place, needed=current or not opening)
        return self._tags.closing.join([first, *(self._mark(piece, place) for piece in rest)])

    def _call(self, call: dict[str, Any], place: str) -> dict[str, Any]:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        if arguments not in ({}, "{}"):
            marked = {"argument": self._mark("value", place)}
            arguments = json.dumps(marked) if isinstance(arguments, str) else marked
        return call | {"function": {"name": self._mark(name, place), "arguments": arguments}}

    def _tool(self, tool: dict[str, Any], place: str) -> dict[str, Any]:
        function = tool["function"]
        marked = {key: self._mark(function[key], place) for key in ("name", "description") if key in function}
        return tool | {"function": function | marked}


def _speaks_beside_calls(conversation: Conversation) -> bool:
    pairs = pairwise(conversation.turns)
    contents = (turn.get("content") for turn, after in pairs if "tool_calls" in turn and after["role"] == "tool")
    return any(any(part["text"] for part in each) if isinstance(each, list) else each for each in contents)


def _marked_part(text: str) -> dict[str, str]:
    """The added keys show if a template prints the part as it is, even with a blank text or with one end cut off."""
    return {f"{_PRINTED_PART}_start": "", "type": "text", "text": text, f"{_PRINTED_PART}_end": ""}


def _turn(message: ChatMessage, index: int, probed: ProbedTemplate) -> Turn:
    """A message as transformers would hand it to the template."""
    turn: Turn = {"role": "system" if message.role == "developer" and not probed.knows_developer else message.role}
    if message.content is None and message.role != "assistant":
        raise invalid(f"messages[{index}].content", "Field required", "missing_parameter")
    if isinstance(message.content, list) and message.content:
        turn["content"] = [{"type": "text", "text": part.text or part.refusal or ""} for part in message.content]
    elif message.content is not None or not message.tool_calls:
        turn["content"] = message.content or ""
    if message.name is not None:
        turn["name"] = message.name
    if reasoning := message.reasoning_content or message.reasoning:
        turn |= dict.fromkeys(REASONING_FIELDS, reasoning)
    if message.tool_call_id is not None:
        turn["tool_call_id"] = message.tool_call_id
    if message.tool_calls:
        turn["tool_calls"] = [_call(call, probed.arguments_as_text) for call in message.tool_calls]
    return turn


def _call(call: AnyToolCall, arguments_as_text: bool) -> dict[str, Any]:
    arguments = call.function.arguments or {}
    if not arguments_as_text:
        arguments = arguments_object(arguments)
    elif not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return {"id": call.id or "", "type": "function", "function": {"name": call.function.name, "arguments": arguments}}


def parse_tool_arguments(arguments: str | dict[str, Any]) -> dict[str, Any]:
    """A call's arguments as an object. Those of a call that was cut short, or malformed, count as none."""
    try:
        parsed = from_json(arguments, allow_inf_nan=False) if isinstance(arguments, str) else arguments
    except ValueError:
        return {}
    return parsed if isinstance(parsed, dict) else {}


def requested_thinking(options: TemplateOptions) -> bool | None:
    given = options.chat_template_kwargs or {}
    for name in ("enable_thinking", "thinking"):  # Qwen's and GLM's name, and DeepSeek's
        if isinstance(given.get(name), bool):
            return bool(given[name])
    return None if options.reasoning_effort is None else options.reasoning_effort != "none"


def _variables(options: TemplateOptions, probed: ProbedTemplate) -> dict[str, Any]:
    given = {name: value for name, value in (options.chat_template_kwargs or {}).items() if value is not None}
    for name in _RESERVED_VARIABLES:
        if name in given:
            raise invalid(f"chat_template_kwargs.{name}", "this variable can't be set")
    if options.continue_final_message and options.add_generation_prompt:
        raise invalid("continue_final_message", "can't be combined with add_generation_prompt")
    starts_answer = not options.continue_final_message and options.add_generation_prompt is not False
    variables: dict[str, Any] = {"add_generation_prompt": starts_answer}
    if (thinking := requested_thinking(options)) is not None:
        variables |= {"enable_thinking": thinking, "thinking": thinking}
        if probed.has_thinking_mode:
            variables["thinking_mode"] = THINKING_MODES[thinking]
    if options.reasoning_effort is not None and (options.reasoning_effort != "none" or probed.knows_no_effort):
        variables["reasoning_effort"] = options.reasoning_effort
    return variables | given
