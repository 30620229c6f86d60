"""The chat request that a body of Anthropic's Messages API stands for."""

import base64
import json
from collections.abc import Sequence
from typing import Any

from twostroke.router.api.anthropic.protocol import (
    ContentSource,
    Conversation,
    CustomTool,
    DocumentBlock,
    ImageBlock,
    MessageParam,
    MessagesRequest,
    SearchResultBlock,
    TextBlock,
    TextSource,
    ThinkingBlock,
    ToolReferenceBlock,
    ToolResultBlock,
    ToolUseBlock,
)
from twostroke.router.api.body import validate
from twostroke.router.api.chat.protocol import UNREAD_FILE, UNSEEN_IMAGE, ConvertedChatRequest
from twostroke.router.api.errors import invalid

_SHARED_FIELDS = {"max_tokens", "stream", "temperature", "top_p", "top_k", "seed", "cache_salt", "priority"}
_BILLING_HEADER = "x-anthropic-billing-header:"
_SIGNATURE_START = "twostroke:"

Readable = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock | ToolReferenceBlock


class ConvertedRequest(ConvertedChatRequest):
    omit_thinking: bool = False


def as_chat_request(body: Conversation) -> ConvertedRequest:
    messages = _history(body)
    last_role = messages[-1]["role"] if messages else None
    chat: dict[str, Any] = {
        "messages": messages,
        "continue_final_message": last_role == "assistant",
        "chat_template_kwargs": body.chat_template_kwargs,
        "tools": [{"function": _function(tool)} for tool in _loaded_tools(body)],
    }
    if thinking := body.thinking:
        thinks = _follows_a_tool(body) if thinking.type == "between_tools" else thinking.type != "disabled"
        chat["chat_template_kwargs"] = {"enable_thinking": thinks} | (body.chat_template_kwargs or {})
        chat["omit_thinking"] = thinking.display == "omitted"
    if choice := body.tool_choice:
        if choice.type == "tool" and choice.name is None:
            raise invalid("tool_choice.name", "Field required", "missing_parameter")
        names = {"any": "required", "tool": {"function": {"name": choice.name}}}
        chat["tool_choice"] = names.get(choice.type, choice.type)
        chat["parallel_tool_calls"] = not choice.disable_parallel_tool_use
    if output_format := (body.output_config and body.output_config.format) or body.output_format:
        if body.output_format not in (None, output_format):
            raise invalid("output_format", "differs from output_config.format; give one of them")
        named = {"schema": output_format.schema_, "strict": True}
        chat["response_format"] = {"type": "json_schema", "json_schema": named}
    if isinstance(body, MessagesRequest):
        chat |= body.model_dump(include=_SHARED_FIELDS) | {"stop": body.stop_sequences}
    return validate(ConvertedRequest, chat)


def signature_of(thinking: str) -> str:
    """Reasoning that isn't shown travels in its block's signature, so that the next turn's prompt still has it."""
    return _SIGNATURE_START + base64.b64encode(thinking.encode()).decode()


def _thinking(block: ThinkingBlock) -> str:
    if block.thinking or not (block.signature or "").startswith(_SIGNATURE_START):
        return block.thinking or ""
    try:
        return base64.b64decode((block.signature or "").removeprefix(_SIGNATURE_START)).decode()
    except ValueError:
        raise invalid("messages", "the signature of a thinking block is damaged") from None


def _history(body: Conversation) -> list[dict[str, Any]]:
    system = _system(body.system or "")
    messages = [{"role": "system", "content": system}] if system else []
    last_question = max((index for index, turn in enumerate(body.messages) if turn.role == "user"), default=0)
    for index, turn in enumerate(body.messages):
        if turn.content is None and turn.role != "system":
            raise invalid(f"messages[{index}].content", "Field required", "missing_parameter")
        if turn.role != "assistant" and any(isinstance(block, ToolUseBlock) for block in _blocks(turn)):
            raise invalid(f"messages[{index}].content", "only an assistant turn may have a tool_use block")
        cleared = turn.role == "system" and turn.clear_at == "next_user_message" and index < last_question
        if turn.content is not None and not cleared:
            messages += _messages(turn)
    return messages


def _system(system: str | list[TextBlock]) -> str:
    """Claude Code starts it with a line for billing. That has a nonce, which would defeat the prefix cache."""
    text = _text(system)
    return text.partition("\n")[2] if text.startswith(_BILLING_HEADER) else text


def _messages(turn: MessageParam) -> list[dict[str, Any]]:
    """One turn as chat messages, of which each tool result is one."""
    if not isinstance(turn.content, list):
        return [{"role": turn.role, "content": turn.content}]
    results, texts, thoughts, calls = [], [], [], []
    for block in turn.content:
        match block:
            case TextBlock() | DocumentBlock() | SearchResultBlock():
                texts.append(block)
            case ThinkingBlock():
                thoughts.append(_thinking(block))
            case ToolUseBlock():
                calls.append({"id": block.id, "function": {"name": block.name, "arguments": block.input}})
            case ToolResultBlock():
                content = ("Error: " if block.is_error or block.status == "failed" else "") + _text(block.content or "")
                results.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": content})
    message = {"role": turn.role, "content": _text(texts), "reasoning": "".join(thoughts), "tool_calls": calls}
    return [*results, message] if texts or calls or not results else [*results]


def _text(content: str | Sequence[Readable]) -> str:
    return content if isinstance(content, str) else "\n".join(map(_block_text, content))


def _block_text(block: Readable) -> str:
    match block:
        case TextBlock():
            return block.text
        case ImageBlock():
            return UNSEEN_IMAGE
        case ToolReferenceBlock():
            return f"[The tool {block.tool_name} is available]"
        case SearchResultBlock():
            return "\n".join((block.title, block.source, _text(block.content)))
        case DocumentBlock(source=TextSource(data=content) | ContentSource(content=content)):
            text = _text(content)
        case _:
            text = UNREAD_FILE
    return "\n".join(filter(None, (block.title, block.context, text)))


def _blocks(turn: MessageParam) -> Sequence[object]:
    return turn.content if isinstance(turn.content, list) else ()


def _follows_a_tool(body: Conversation) -> bool:
    question = next((turn for turn in reversed(body.messages) if turn.role == "user"), None)
    return question is not None and any(isinstance(block, ToolResultBlock) for block in _blocks(question))


def _loaded_tools(body: Conversation) -> list[CustomTool]:
    """A deferred tool is offered once something names it. With no other tool, nothing could."""
    tools = body.tools or []
    if len({bool(tool.defer_loading) for tool in tools}) < 2:
        return tools
    named = {body.tool_choice and body.tool_choice.name}
    for block in (block for turn in body.messages for block in _blocks(turn)):
        if isinstance(block, ToolUseBlock):
            named.add(block.name)
        elif isinstance(block, ToolResultBlock) and isinstance(block.content, list):
            named.update(item.tool_name for item in block.content if isinstance(item, ToolReferenceBlock))
    return [tool for tool in tools if not tool.defer_loading or tool.name in named]


def _function(tool: CustomTool) -> dict[str, Any]:
    description = tool.description
    if tool.input_examples:
        examples = f"Example inputs: {json.dumps(tool.input_examples, ensure_ascii=False)}"
        description = f"{description}\n\n{examples}" if description else examples
    return {"name": tool.name, "description": description, "parameters": tool.input_schema, "strict": tool.strict}
