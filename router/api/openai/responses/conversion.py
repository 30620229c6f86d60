"""The chat request that a request to the Responses API stands for."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from twostroke.router.api import limits
from twostroke.router.api.body import validate
from twostroke.router.api.chat.protocol import ConvertedChatRequest
from twostroke.router.api.errors import invalid
from twostroke.router.api.openai.responses.history import texts
from twostroke.router.api.openai.responses.protocol import (
    CallItem,
    ChosenTool,
    ChosenTools,
    CustomCallItem,
    FreeformTool,
    FunctionCallItem,
    FunctionTool,
    InputFormat,
    InputTokensRequest,
    Item,
    MessageItem,
    Namespace,
    ReasoningItem,
    ResponsesRequest,
    ResultItem,
    SchemaFormat,
    SkippedTool,
    ToolsItem,
)
from twostroke.router.api.protocol import JsonObject, SamplingFields


class ToolName(NamedTuple):
    namespace: str | None
    name: str

    @property
    def flat(self) -> str:
        """Models know no namespaces."""
        return f"{self.namespace}__{self.name}" if self.namespace else self.name


def as_chat_request(
    body: InputTokensRequest, items: Sequence[Item]
) -> tuple[ConvertedChatRequest, dict[str, ToolName]]:
    """Also returns each tool's own name, by the one that the model knows."""
    names: dict[str, ToolName] = {}
    tools: dict[str, JsonObject] = {}
    for name, definition in _tools(body, items):
        if len(name.flat) > limits.NAME_LENGTH:
            raise invalid("tools", f"a name with its namespace is longer than {limits.NAME_LENGTH} characters")
        if names.setdefault(name.flat, name) != name:
            raise invalid("tools", f"{name.flat!r} names two tools, once namespace and name are joined by __")
        if tools.get(name.flat, definition)["type"] != definition["type"]:
            raise invalid("tools", f"{name.flat!r} names both a function and a custom tool")
        tools[name.flat] = definition  # a later declaration replaces an earlier one
    last = items[-1] if items else None
    unfinished = isinstance(last, MessageItem) and last.role == "assistant" and last.status not in (None, "completed")
    chat: dict[str, Any] = {
        "messages": _messages(body.instructions, items),
        "continue_final_message": unfinished,
        "chat_template_kwargs": body.chat_template_kwargs,
        "reasoning_effort": body.reasoning.effort,
        "tools": list(tools.values()),
        "tool_choice": _tool_choice(body.tool_choice),
        "parallel_tool_calls": body.parallel_tool_calls,
        "response_format": {"type": body.text.format.type},
    }
    if isinstance(answer := body.text.format, SchemaFormat):
        chat["response_format"]["json_schema"] = {"schema": answer.schema_, "strict": answer.strict}
    if isinstance(body, ResponsesRequest):
        chat |= {name: getattr(body, name) for name in SamplingFields.model_fields}
        chat["max_tokens"] = 0 if body.prompt_cache_options.prewarm else body.max_output_tokens
    return validate(ConvertedChatRequest, chat), names


def _messages(instructions: str | None, items: Sequence[Item]) -> list[JsonObject]:
    messages: list[JsonObject] = [{"role": "system", "content": instructions}] if instructions else []
    for answers, run in groupby((item for item in items if not isinstance(item, ToolsItem)), _is_the_models):
        if answers:
            messages.append(_assistant_turn(list(run)))
            continue
        for item in run:
            if isinstance(item, ResultItem):
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _content(item.output)})
            elif isinstance(item, MessageItem):
                messages.append({"role": item.role, "content": _content(item.content)})
    if not 0 < len(messages) <= limits.MESSAGES:
        raise invalid("input", f"must make 1 to {limits.MESSAGES:,} messages, not {len(messages):,}")
    return messages


def _is_the_models(item: Item) -> bool:
    return isinstance(item, ReasoningItem | CallItem) or (isinstance(item, MessageItem) and item.role == "assistant")


def _content(content: Any) -> str | list[JsonObject]:
    parts = list(texts(content))
    return "".join(parts) if len(parts) < 2 else [{"type": "text", "text": text} for text in parts]


def _assistant_turn(items: Sequence[Item]) -> JsonObject:
    said: list[str] = []
    thoughts: list[str] = []
    calls: list[JsonObject] = []
    for item in items:
        match item:
            case MessageItem():
                said += texts(item.content)
            case ReasoningItem():
                thoughts += texts(item.content)
            case FunctionCallItem():
                called = {"name": ToolName(item.namespace, item.name).flat, "arguments": item.arguments}
                calls.append({"id": item.call_id, "function": called})
            case CustomCallItem():
                called = {"name": ToolName(item.namespace, item.name).flat, "input": item.input}
                calls.append({"id": item.call_id, "type": "custom", "custom": called})
    content = "\n".join(said) if said else None
    return {"role": "assistant", "content": content, "reasoning": "\n".join(thoughts), "tool_calls": calls}


def _tools(body: InputTokensRequest, items: Sequence[Item]) -> Iterator[tuple[ToolName, JsonObject]]:
    declared = (tool for item in items if isinstance(item, ToolsItem) for tool in item.tools)
    for tool in (*(body.tools or ()), *declared):
        if isinstance(tool, Namespace):
            for index, member in enumerate(tool.tools):  # what the namespace is for is said once
                yield _tool(member, tool.name, "" if index else tool.description)
        elif not isinstance(tool, SkippedTool):
            yield _tool(tool)


def _tool(
    tool: FunctionTool | FreeformTool, namespace: str | None = None, preface: str = ""
) -> tuple[ToolName, JsonObject]:
    name = ToolName(namespace, tool.name)
    description = f"{preface}\n\n{tool.description or ''}".strip() if preface else tool.description
    fields: JsonObject = {"name": name.flat, "description": description}
    if isinstance(tool, FunctionTool):
        fields |= {"parameters": tool.parameters, "strict": tool.strict}
    elif isinstance(tool.format, InputFormat):
        fields["format"] = {"type": "grammar", "grammar": tool.format.model_dump(exclude={"type"})}
    return name, {"type": tool.type, tool.type: fields}


def _tool_choice(choice: str | ChosenTool | ChosenTools) -> str | JsonObject:
    if isinstance(choice, ChosenTool):
        return {"type": choice.type, choice.type: {"name": ToolName(choice.namespace, choice.name).flat}}
    if isinstance(choice, ChosenTools):
        allowed = {"mode": choice.mode, "tools": [_tool_choice(tool) for tool in choice.tools]}
        return {"type": "allowed_tools", "allowed_tools": allowed}
    return choice
