"""The body of Anthropic's Messages API, and the chat request that it stands for."""

from typing import Annotated, Any, Literal

from pydantic import Field

from twostroke.router.api import limits
from twostroke.router.api.body import RequestBody, Schema, validate
from twostroke.router.api.chat.protocol import ChatRequest
from twostroke.router.api.errors import invalid
from twostroke.router.api.protocol import (
    CacheSalt,
    JsonObject,
    Name,
    PositiveCount,
    Probability,
    StopStrings,
    Temperature,
    TopK,
    items,
)


class TextBlock(Schema):
    type: Literal["text"]
    text: str


Texts = str | Annotated[list[TextBlock], items(limits.CONTENT_PARTS)]


class ThinkingBlock(Schema):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str | None = None


class ToolUseBlock(Schema):
    type: Literal["tool_use"]
    id: str
    name: Name
    input: JsonObject


class ToolResultBlock(Schema):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Texts | None = None
    is_error: bool | None = None


Block = Annotated[TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock, Field(discriminator="type")]


class MessageParam(Schema):
    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[Block], items(limits.CONTENT_PARTS)]


class CustomTool(Schema):
    type: Literal["custom"] | None = None
    name: Name
    description: str | None = None
    input_schema: JsonObject
    strict: bool | None = None


class ToolUseChoice(Schema):
    type: Literal["auto", "any", "tool", "none"]
    name: Name | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Schema):
    type: Literal["enabled", "adaptive", "disabled"]


class OutputFormat(Schema):
    type: Literal["json_schema"]
    schema_: JsonObject = Field(alias="schema")


class OutputConfig(Schema):
    format: OutputFormat | None = None


class CountTokensRequest(RequestBody):
    messages: Annotated[list[MessageParam], items(limits.MESSAGES, 1)]
    system: Texts | None = None
    tools: Annotated[list[CustomTool], items(limits.TOOLS)] | None = None
    tool_choice: ToolUseChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    chat_template_kwargs: JsonObject | None = None


class MessagesRequest(CountTokensRequest):
    max_tokens: PositiveCount
    stream: bool | None = None
    stop_sequences: StopStrings | None = None
    temperature: Temperature | None = None
    top_p: Probability | None = None
    top_k: TopK | None = None
    seed: int | None = None
    cache_salt: CacheSalt | None = None


def as_chat_request(body: CountTokensRequest) -> ChatRequest:
    messages = [{"role": "system", "content": _text(body.system)}] if body.system else []
    for turn in body.messages:
        messages += _messages(turn)
    chat: dict[str, Any] = {
        "messages": messages,
        "continue_final_message": messages[-1]["role"] == "assistant",
        "chat_template_kwargs": body.chat_template_kwargs,
        "tools": [{"function": _function(tool)} for tool in body.tools or ()],
    }
    if body.thinking:
        switch = {"enable_thinking": body.thinking.type != "disabled"}
        chat["chat_template_kwargs"] = switch | (body.chat_template_kwargs or {})
    if choice := body.tool_choice:
        if choice.type == "tool" and choice.name is None:
            raise invalid("tool_choice.name", "Field required", "missing_parameter")
        names = {"any": "required", "tool": {"function": {"name": choice.name}}}
        chat["tool_choice"] = names.get(choice.type, choice.type)
        chat["parallel_tool_calls"] = not choice.disable_parallel_tool_use
    if body.output_config and body.output_config.format:
        chat["response_format"] = {"type": "json_schema", "json_schema": {"schema": body.output_config.format.schema_}}
    if isinstance(body, MessagesRequest):
        chat |= body.model_dump(include={"max_tokens", "stream", "temperature", "top_p", "top_k", "seed"})
        chat |= {"stop": body.stop_sequences, "cache_salt": body.cache_salt}
    return validate(ChatRequest, chat)


def _function(tool: CustomTool) -> dict[str, Any]:
    return {"name": tool.name, "description": tool.description, "parameters": tool.input_schema, "strict": tool.strict}


def _text(content: str | list[TextBlock] | None) -> str:
    return "\n".join(block.text for block in content) if isinstance(content, list) else content or ""


def _messages(turn: MessageParam) -> list[dict[str, Any]]:
    """One turn as chat messages, of which each tool result is one."""
    if isinstance(turn.content, str):
        return [{"role": turn.role, "content": turn.content}]
    results, texts, thoughts, calls = [], [], [], []
    for block in turn.content:
        match block:
            case TextBlock():
                texts.append(block)
            case ThinkingBlock():
                thoughts.append(block.thinking or "")
            case ToolUseBlock():
                calls.append({"id": block.id, "function": {"name": block.name, "arguments": block.input}})
            case ToolResultBlock():
                content = ("Error: " if block.is_error else "") + _text(block.content)
                results.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": content})
    message = {"role": turn.role, "content": _text(texts), "reasoning": "".join(thoughts), "tool_calls": calls}
    return [*results, message] if texts or calls or not results else [*results]
