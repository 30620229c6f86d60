"""The prepare step of a chat: its prompt's tokens, and the form that the reply may take."""

from dataclasses import dataclass
from typing import Literal

from twostroke.router.api import grammar
from twostroke.router.api.chat.format import ChatFormat, requested_thinking
from twostroke.router.api.chat.harmony import HARMONY
from twostroke.router.api.chat.harmony_grammar import harmony_constraint
from twostroke.router.api.chat.protocol import ChatRequest, TemplateOptions
from twostroke.router.api.chat.reasoning import ReasoningTags
from twostroke.router.api.chat.reply_parser import ReplyForm
from twostroke.router.api.chat.tool_grammar import FreeText, calls_constraint
from twostroke.router.api.chat.tools import (
    AllowedToolsChoice,
    AnyTool,
    CustomTool,
    NamedCustomToolChoice,
    NamedToolChoice,
)
from twostroke.router.api.errors import invalid
from twostroke.router.api.sequences import PreparedRequest, Prompts, make_sequences


@dataclass(frozen=True)
class PreparedChat(PreparedRequest):
    body: ChatRequest
    form: ReplyForm


def prepare_chat(chat: ChatFormat, body: ChatRequest, request_id: str, kv_limit: int | None) -> PreparedChat:
    model = chat.model
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs", "needs logprobs: true")
    tools, mode = _callable_tools(body)
    prompt = chat.render(body.messages, template_options(body))
    token_ids = model.encode(prompt, "messages", add_special_tokens=bool(body.add_special_tokens))

    tags, starts_in_reasoning = (chat.reasoning, False) if chat.channels else _reasoning(chat.reasoning, prompt, body)
    named = isinstance(body.tool_choice, NamedToolChoice | NamedCustomToolChoice)
    single_call = named or body.parallel_tool_calls is False
    constraint, tool_format = grammar.requested_constraint(body), None
    if tools and mode == "auto" and constraint is None and chat.tool_format is None:
        raise invalid("tool_choice", "auto needs a tool-call parser, but the server runs with --tool-call-parser none")
    if chat.channels:
        tool_format = HARMONY if tools else None
        if mode == "required" or constraint or _restricts_calls(body, tools):
            constraint = harmony_constraint(
                model.tokenizer,
                tools,
                constraint,
                only_calls=mode == "required",
                reasons=tags is not None,
                in_answer=bool(body.continue_final_message),
            )
    elif mode == "required":
        constraint = calls_constraint(tools, single_call)
    elif tools and constraint:
        constraint = grammar.either(constraint, calls_constraint(tools, single=True))
    elif constraint is None:
        tool_format = chat.tool_format if tools else None
        if chat.tool_format is not None and _restricts_calls(body, tools):
            free_text = FreeText(chat.tool_format, model.tokenizer, tags.marks if tags else ())
            constraint = free_text.with_calls(tools, single_call) if tools else free_text.without_calls()

    form = ReplyForm(
        reasoning=tags,
        starts_in_reasoning=starts_in_reasoning,
        tool_format=tool_format,
        bare_calls=tool_format.bare if tool_format else bool(tools),
        only_calls=mode == "required",
        constrained=constraint is not None,
        schemas={tool.function.name: tool.function.parameters or {} for tool in tools},
        custom={tool.custom.name for tool in tools if isinstance(tool, CustomTool)},
        offered_only=isinstance(body.tool_choice, AllowedToolsChoice),
        single_call=single_call,
        channels=chat.channels,
    )
    thinking = requested_thinking(body)
    if thinking is None and chat.reasoning is not None and model.settings.thinking is None:
        thinking = tags is not None
    before_answer = None if chat.channels else tags  # Harmony's grammar has its own reasoning
    special_marks = (tags and chat.special_reasoning_marks) or (tool_format and chat.special_call_marks)
    prompts = Prompts(
        "messages",
        [token_ids],
        max_tokens=body.max_tokens,
        default_max_tokens=model.max_model_len,
        logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        grammar=constraint and grammar.whole_grammar(constraint, model.tokenizer, before_answer, starts_in_reasoning),
        thinking=thinking,
        continues_prompt=bool(body.continue_final_message),
        needs_special_tokens=chat.channels or bool(special_marks),
    )
    return PreparedChat(
        request_id, body, make_sequences(request_id, body, prompts, model, kv_limit), prompts.grammar, form
    )


def template_options(body: ChatRequest) -> TemplateOptions:
    """Other choices than none leave the tools in the prompt, so that it stays in the cache from turn to turn."""
    return body.model_copy(update={"tools": None}) if body.tool_choice == "none" else body


def _callable_tools(body: ChatRequest) -> tuple[list[AnyTool], Literal["none", "auto", "required"]]:
    offered: dict[str, AnyTool] = {}
    for index, tool in enumerate(body.tools or ()):
        if offered.setdefault(tool.function.name, tool).type != tool.type:
            raise invalid(f"tools[{index}]", f"{tool.function.name!r} names both a function and a custom tool")
    choice = body.tool_choice or "auto"
    if isinstance(choice, str):
        tools, mode = [] if choice == "none" else list(offered.values()), choice
    else:
        listed = choice.allowed_tools.tools if isinstance(choice, AllowedToolsChoice) else [choice]
        mode = choice.allowed_tools.mode if isinstance(choice, AllowedToolsChoice) else "required"
        names = dict.fromkeys(entry.function.name for entry in listed)
        if unknown := [name for name in names if name not in offered]:
            raise invalid("tool_choice", f"{unknown[0]!r} is not among the tools")
        tools = [offered[name] for name in names]
    if mode == "required" and not tools:
        raise invalid("tool_choice", "required needs at least one tool")
    return tools, mode


def _restricts_calls(body: ChatRequest, tools: list[AnyTool]) -> bool:
    """Whether a free reply needs a grammar, lest the model make a call that it may not."""
    if body.ignore_eos or body.min_tokens:  # no grammar goes with these
        return False
    if isinstance(body.tool_choice, AllowedToolsChoice):
        return True
    if body.tool_choice == "none":  # it would imitate the earlier calls
        return any(message.tool_calls or message.role == "tool" for message in body.messages)
    return any(tool.grammar if isinstance(tool, CustomTool) else tool.function.strict for tool in tools)


def _reasoning(tags: ReasoningTags | None, prompt: str, body: ChatRequest) -> tuple[ReasoningTags | None, bool]:
    """The tags of the reasoning that may still come, and whether the prompt has already opened it."""
    if tags is None:
        return None, False
    ending = prompt.rstrip()
    if ending.endswith(tags.opening):
        return tags, True
    if body.continue_final_message:
        content = body.messages[-1].content or ""
        begun = content if isinstance(content, str) else "\n".join(part.text or "" for part in content)
        inside = begun.rfind(tags.opening) > begun.rfind(tags.closing)
        return tags if inside else None, inside
    return None if ending.endswith(tags.closing) else tags, False
