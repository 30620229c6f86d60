"""The prepare step of a chat: its prompt's tokens, and the form that the reply may take."""

from dataclasses import dataclass

from twostroke.router.api import grammar
from twostroke.router.api.chat.format import ChatFormat, requested_thinking
from twostroke.router.api.chat.protocol import ChatRequest
from twostroke.router.api.chat.reply_parser import ReasoningTags, ReplyForm
from twostroke.router.api.chat.tool_formats import calls_constraint
from twostroke.router.api.chat.tools import Function, NamedToolChoice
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
    functions = _callable_functions(body)
    prompt = chat.render(body.messages, body)
    token_ids = model.encode(prompt, "messages", add_special_tokens=bool(body.add_special_tokens))

    single_call = body.parallel_tool_calls is False or isinstance(body.tool_choice, NamedToolChoice)
    constraint = grammar.requested_constraint(body)
    only_calls = bool(functions) and body.tool_choice not in (None, "auto")
    if only_calls:
        constraint = calls_constraint(functions, single_call)
    elif functions and constraint:
        constraint = grammar.either(constraint, calls_constraint(functions, single=True))
    tool_format = chat.tool_format if functions and constraint is None else None
    if functions and constraint is None and tool_format is None:
        raise invalid("tool_choice", "auto needs a tool-call parser, but the server runs with --tool-call-parser none")

    tags, starts_in_reasoning = _reasoning(chat.reasoning, prompt, body)
    form = ReplyForm(
        reasoning=tags,
        starts_in_reasoning=starts_in_reasoning,
        tool_format=tool_format,
        bare_calls=tool_format.bare if tool_format else bool(functions),
        only_calls=only_calls,
        schemas={function.name: function.parameters or {} for function in functions},
        single_call=single_call,
    )
    thinking = requested_thinking(body)
    if thinking is None and chat.reasoning is not None and model.settings.thinking is None:
        thinking = tags is not None
    marks = [*(tags or ()), *([tool_format.opener] if tool_format else [])]
    prompts = Prompts(
        "messages",
        [token_ids],
        max_tokens=body.max_tokens,
        default_max_tokens=model.max_model_len,
        logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        grammar=constraint and grammar.whole_grammar(constraint, model.tokenizer, tags, starts_in_reasoning),
        thinking=thinking,
        continues_prompt=bool(body.continue_final_message),
        needs_special_tokens=any(model.tokenizer.token_to_id(mark) in model.vocabulary.special_ids for mark in marks),
    )
    return PreparedChat(
        request_id, body, make_sequences(request_id, body, prompts, model, kv_limit), prompts.grammar, form
    )


def _callable_functions(body: ChatRequest) -> list[Function]:
    functions = [tool.function for tool in body.tools or ()]
    if isinstance(body.tool_choice, NamedToolChoice):
        name = body.tool_choice.function.name
        if named := [function for function in functions if function.name == name]:
            return named[:1]
        raise invalid("tool_choice", f"{name!r} is not among the tools")
    if body.tool_choice == "required" and not functions:
        raise invalid("tool_choice", "required needs at least one tool")
    return [] if body.tool_choice == "none" else functions


def _reasoning(tags: ReasoningTags | None, prompt: str, body: ChatRequest) -> tuple[ReasoningTags | None, bool]:
    """The tags of the reasoning that may still come, and whether the prompt has already opened it."""
    if tags is None:
        return None, False
    ending = prompt.rstrip()
    if ending.endswith(tags.opening):
        return tags, True
    if body.continue_final_message:
        begun = body.messages[-1].content
        inside = isinstance(begun, str) and begun.rfind(tags.opening) > begun.rfind(tags.closing)
        return tags if inside else None, inside
    return None if ending.endswith(tags.closing) else tags, False
