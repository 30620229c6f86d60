"""A model's way to write a conversation: from messages and tools to the prompt's text."""

import hashlib
import json
import re
from typing import Any

from pydantic_core import from_json

from twostroke.cluster.errors import UserError
from twostroke.cluster.files import read_text
from twostroke.router.api.chat.protocol import ChatMessage, TemplateOptions
from twostroke.router.api.chat.reply_parser import ReasoningTags
from twostroke.router.api.chat.tool_formats import TOOL_FORMATS, ToolFormat
from twostroke.router.api.chat.tools import AnyToolCall
from twostroke.router.api.errors import ApiError, invalid
from twostroke.router.api.served_model import ServedModel
from twostroke.text.chat_template import ChatTemplate

_THINK = ReasoningTags("<think>", "</think>")
_REASONING_FORMATS = {
    **dict.fromkeys(("think", "deepseek_r1", "deepseek_v3", "glm45", "qwen3"), _THINK),
    "mistral": ReasoningTags("[THINK]", "[/THINK]"),
}
_RESERVED_VARIABLES = ("messages", "tools", "chat_template")
_OPEN_END = "\ue000continue\ue000"  # marks where the final message ends, to cut off what the template adds
_MAX_TEMPLATE_BYTES = 2**20

Turn = dict[str, Any]  # a message as a template reads it


class ChatFormat:
    """A model's way to write a conversation: its templates, and its marks for reasoning and for tool calls."""

    def __init__(self, model: ServedModel) -> None:
        self.model, settings = model, model.settings
        sources, origin = model.chat_templates, f"the chat template of {settings.model}"
        if settings.chat_template is not None:
            origin = settings.chat_template
            sources = {"default": read_text(origin, _MAX_TEMPLATE_BYTES)}
        self._templates = {
            name: ChatTemplate(source, model.special_tokens, origin)
            for name, source in sources.items()
            if name in ("default", "tool_use")
        }
        if settings.chat_template is not None and "messages" not in self._templates["default"].variables:
            raise UserError(f"{origin} is not a chat template: it never reads `messages`")
        all_sources = "".join(template.source for template in self._templates.values())
        self.tool_format = _tool_format(settings.tool_call_parser.lower(), all_sources)
        self.reasoning = _reasoning_tags(settings.reasoning_parser.lower(), all_sources)

    def render(self, messages: list[ChatMessage], options: TemplateOptions) -> str:
        template = (self._templates.get("tool_use") if options.tools else None) or self._templates.get("default")
        if template is None:
            raise invalid("messages", "the model has no chat template; use /v1/completions, or set --chat-template")
        variables = _variables(options)
        try:
            try:
                prompt = template.render(variables | self._dialogue(template, messages, options, parse_arguments=True))
            except TypeError:  # DeepSeek's templates take a call's arguments as a string, all others as an object
                prompt = template.render(variables | self._dialogue(template, messages, options, parse_arguments=False))
        except ApiError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way on input that it didn't expect
            raise invalid("messages", f"the model's chat template refused them: {error}") from None
        if not options.continue_final_message:
            return prompt
        if _OPEN_END not in prompt:
            raise invalid("continue_final_message", "the chat template leaves out the final message")
        return prompt[: prompt.rindex(_OPEN_END)]

    def tokenize(self, messages: list[ChatMessage], options: TemplateOptions, add_special_tokens: bool) -> list[int]:
        """The prompt's tokens, even if they are more than the context holds."""
        prompt = self.render(messages, options)
        return self.model.encode(prompt, "messages", add_special_tokens, self.model.max_tokenize_len)

    def _dialogue(
        self, template: ChatTemplate, messages: list[ChatMessage], options: TemplateOptions, parse_arguments: bool
    ) -> dict[str, Any]:
        turns = [self._turn(message, index, parse_arguments) for index, message in enumerate(messages)]
        if options.continue_final_message:
            turns[-1]["content"] += _OPEN_END
        if "tool_calls" not in template.source:
            turns = [self._as_plain_text(turn) for turn in turns]
        elif re.search(r"content\W{0,2} is none", template.source):  # how this template recognises a call
            turns = [turn | {"content": turn["content"] or None} if "tool_calls" in turn else turn for turn in turns]
        tools = [tool.definition() for tool in options.tools or ()]
        if tools and "tools" not in template.variables:
            self._describe_tools(turns, tools)
        return {"messages": turns, "tools": tools or None}

    def _turn(self, message: ChatMessage, index: int, parse_arguments: bool) -> Turn:
        content = message.content
        if content is None and message.role != "assistant":
            raise invalid(f"messages[{index}].content", "Field required", "missing_parameter")
        if isinstance(content, list):
            content = "\n".join(part.text or part.refusal or "" for part in content)
        turn: Turn = {"role": "system" if message.role == "developer" else message.role, "content": content or ""}
        if message.name is not None:
            turn["name"] = message.name
        if reasoning := message.reasoning_content or message.reasoning:
            turn |= {"reasoning_content": reasoning, "reasoning": reasoning, "thinking": reasoning}
        if message.tool_call_id is not None:
            turn["tool_call_id"] = self._call_id(message.tool_call_id)
        if message.tool_calls:
            turn["tool_calls"] = [self._call(call, parse_arguments) for call in message.tool_calls]
        return turn

    def _call(self, call: AnyToolCall, parse_arguments: bool) -> dict[str, Any]:
        arguments = call.function.arguments or {}
        if parse_arguments:
            arguments = parse_tool_arguments(arguments)
        elif not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        function = {"name": call.function.name, "arguments": arguments}
        return {"id": self._call_id(call.id or ""), "type": "function", "function": function}

    def _call_id(self, given: str) -> str:
        """Mistral's templates refuse any id but nine letters or digits."""
        if self.tool_format is None or self.tool_format.name != "mistral" or (len(given) == 9 and given.isalnum()):
            return given
        return hashlib.sha256(given.encode()).hexdigest()[:9]

    def _as_plain_text(self, turn: Turn) -> Turn:
        """Spell out calls and their results, for a template that knows neither."""
        if turn["role"] == "tool":
            return {"role": "user", "content": f"<tool_response>\n{turn['content']}\n</tool_response>"}
        if "tool_calls" not in turn:
            return turn
        write = (self.tool_format or TOOL_FORMATS[-1]).write
        functions = [call["function"] for call in turn["tool_calls"]]
        calls = [write(function["name"], parse_tool_arguments(function["arguments"])) for function in functions]
        return {"role": turn["role"], "content": "\n".join(filter(None, [turn["content"], *calls]))}

    def _describe_tools(self, turns: list[Turn], tools: list[dict[str, Any]]) -> None:
        """List the tools in the system message, for a template that would leave them out."""
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = (self.tool_format or TOOL_FORMATS[-1]).write("tool_name", {"argument_name": "value"})
        text = f"You can call these tools:\n{listing}\n\nTo call one, answer in this form:\n{example}"
        if turns[0]["role"] == "system":
            turns[0]["content"] += "\n\n" + text
        else:
            turns.insert(0, {"role": "system", "content": text})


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


def _variables(options: TemplateOptions) -> dict[str, Any]:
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
    if options.reasoning_effort not in (None, "none"):
        variables["reasoning_effort"] = options.reasoning_effort
    return variables | given


def _tool_format(name: str, template: str) -> ToolFormat | None:
    for candidate in TOOL_FORMATS:
        if name == candidate.name or (name == "auto" and all(sign in template for sign in candidate.signs)):
            return candidate
    if name != "none":
        names = ", ".join(sorted(candidate.name for candidate in TOOL_FORMATS))
        raise UserError(f"--tool-call-parser must be one of auto, none, {names}; not {name[:80]!r}")
    return None


def _reasoning_tags(name: str, template: str) -> ReasoningTags | None:
    if name == "auto":
        return next((tags for tags in _REASONING_FORMATS.values() if any(tag in template for tag in tags)), None)
    if name != "none" and name not in _REASONING_FORMATS:
        names = ", ".join(sorted(_REASONING_FORMATS))
        raise UserError(f"--reasoning-parser must be one of auto, none, {names}; not {name[:80]!r}")
    return _REASONING_FORMATS.get(name)
