"""The prepare step of the Responses API."""

import time
from bisect import bisect_left
from dataclasses import dataclass, replace

from twostroke.router.api.chat.format import ChatFormat
from twostroke.router.api.chat.prompt import PreparedChat, prepare_chat, template_options
from twostroke.router.api.chat.protocol import ConvertedChatRequest
from twostroke.router.api.errors import PromptTooLong, invalid
from twostroke.router.api.openai.responses.conversion import ToolName, as_chat_request
from twostroke.router.api.openai.responses.history import conversation, listed_items, listed_tools
from twostroke.router.api.openai.responses.output import (
    InputTokenCount,
    ResponseHead,
    failed_state,
    new_state,
    response_event,
    response_json,
)
from twostroke.router.api.openai.responses.plan import Plan
from twostroke.router.api.openai.responses.protocol import InputTokensRequest, ResponsesRequest
from twostroke.router.api.response import dump_in_pieces
from twostroke.router.api.served_model import ServedModel

_LOGPROBS = "message.output_text.logprobs"
_ANSWER_SHARE = 4  # truncation leaves the answer up to this part of the context


@dataclass(frozen=True)
class PreparedResponse(PreparedChat):
    head: str  # a `ResponseHead`, as JSON
    tool_names: dict[str, ToolName]
    stored_input: bytes | None  # None unless the response is to be stored
    plan: Plan | None = None  # of a background response
    stored_plan: bytes = b""


def prepare_response(
    chat: ChatFormat, body: ResponsesRequest, request_id: str, kv_limit: int | None
) -> PreparedResponse:
    model = chat.model
    stored = body.store and model.settings.response_store_bytes > 0
    if body.background and not stored:
        cause = "this server stores none (--response-store-bytes 0)" if body.store else "store is false"
        raise invalid("background", f"needs the response to be stored, but {cause}")
    if _LOGPROBS in (body.include or ()):
        raise invalid("include", f"{_LOGPROBS} is not supported; use /v1/chat/completions", "unsupported_parameter")
    items = conversation(body, model.settings.max_body_bytes)
    request, names = as_chat_request(body, items)
    head = "".join(dump_in_pieces(_head(body, request_id, model)))
    try:
        if body.truncation == "auto":
            request = _truncated(chat, request, kv_limit)
        prepared = prepare_chat(chat, request, request_id, kv_limit)
    except PromptTooLong as error:
        if body.stream and not body.background:
            error.events = _failed_stream(head, error)
        raise
    stored_input = "".join(dump_in_pieces(listed_items(items, request_id))).encode() if stored else None
    response = PreparedResponse(**vars(prepared), head=head, tool_names=names, stored_input=stored_input)
    if not body.background:
        return response
    plan = Plan(prepared.sequences[0], head, names, prepared.form, model.settings.stream_interval)
    return replace(response, plan=plan, stored_plan=plan.dump())


def count_input_tokens(chat: ChatFormat, body: InputTokensRequest) -> InputTokenCount:
    request, _ = as_chat_request(body, conversation(body, chat.model.settings.max_body_bytes))
    if body.truncation == "auto":
        request = _truncated(chat, request, None)
    return {"object": "response.input_tokens", "input_tokens": _prompt_length(chat, request)}


def _prompt_length(chat: ChatFormat, request: ConvertedChatRequest) -> int:
    return len(chat.tokenize(request.messages, template_options(request), add_special_tokens=False))


def _truncated(chat: ChatFormat, request: ConvertedChatRequest, kv_limit: int | None) -> ConvertedChatRequest:
    """Without as many of the oldest turns as the answer needs. System turns stay, and the rest starts with a user's."""
    messages, limit = request.messages, min(chat.model.max_model_len, kv_limit or chat.model.max_model_len)
    room = min(request.max_tokens or limit, limit // _ANSWER_SHARE)

    def starting_at(start: int) -> ConvertedChatRequest:
        kept = [message for message in messages[:start] if message.role in ("system", "developer")]
        return request.model_copy(update={"messages": kept + messages[start:]})

    def fits(start: int) -> bool:
        try:
            return _prompt_length(chat, starting_at(start)) + room <= limit
        except PromptTooLong:
            return False

    if fits(0):
        return request
    starts = [index for index, message in enumerate(messages) if message.role == "user"] or [0]
    return starting_at(starts[bisect_left(starts, True, hi=len(starts) - 1, key=fits)])


def _head(body: ResponsesRequest, request_id: str, model: ServedModel) -> ResponseHead:
    choice = body.tool_choice
    return {
        "id": request_id,
        "object": "response",
        "created_at": int(time.time()),
        "model": model.name,
        "background": body.background,
        "instructions": body.instructions,
        "max_output_tokens": body.max_output_tokens,
        "metadata": body.metadata or {},
        "parallel_tool_calls": body.parallel_tool_calls,
        "previous_response_id": body.previous_response_id,
        "reasoning": body.reasoning.model_dump(),
        "temperature": body.temperature,
        "text": body.text.model_dump(by_alias=True, exclude_none=True),
        "tool_choice": choice if isinstance(choice, str) else choice.model_dump(exclude_none=True),
        "tools": listed_tools(body.tools or ()),
        "top_p": body.top_p,
        "truncation": body.truncation,
    }


def _failed_stream(head: str, error: PromptTooLong) -> str:
    """Codex knows that its context is full from this event, and not from a 400."""
    created = response_event("created", 0, response_json(head, new_state(store=False)))
    return created + response_event("failed", 1, response_json(head, failed_state(error, store=False)))
