"""What the Responses API answers with."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict

from twostroke.router.api.errors import ErrorDetails, error_body
from twostroke.router.api.openai.responses.protocol import ItemStatus
from twostroke.router.api.protocol import JsonObject
from twostroke.router.api.response import dump
from twostroke.router.core.sequence import DispatchError

PATH = "/v1/responses"

EndStatus = Literal["completed", "incomplete", "failed", "cancelled"]


class OutputPart(TypedDict):
    type: Literal["output_text", "reasoning_text"]
    text: str
    annotations: NotRequired[list[JsonObject]]


class OutputItem(TypedDict):
    id: str
    type: Literal["message", "reasoning", "function_call", "custom_tool_call"]
    status: ItemStatus
    role: NotRequired[Literal["assistant"]]
    content: NotRequired[list[OutputPart]]
    summary: NotRequired[list[JsonObject]]
    call_id: NotRequired[str]
    name: NotRequired[str]
    namespace: NotRequired[str]
    arguments: NotRequired[str]
    input: NotRequired[str]


class InputTokensDetails(TypedDict):
    cached_tokens: int
    cache_write_tokens: int


class OutputTokensDetails(TypedDict):
    reasoning_tokens: int


class ResponseUsage(TypedDict):
    input_tokens: int
    output_tokens: int
    total_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens_details: OutputTokensDetails


class IncompleteDetails(TypedDict):
    reason: Literal["max_output_tokens"]


class ResponseError(TypedDict):
    code: Literal["server_error", "invalid_prompt", "context_length_exceeded"]
    message: str


class ResponseHead(TypedDict):
    """The part that never changes, which is mostly the request's own fields."""

    id: str
    object: Literal["response"]
    created_at: int
    model: str
    background: bool
    instructions: str | None
    max_output_tokens: int | None
    metadata: dict[str, str]
    parallel_tool_calls: bool
    previous_response_id: str | None
    reasoning: JsonObject
    temperature: float | None
    text: JsonObject
    tool_choice: str | JsonObject
    tools: list[JsonObject]
    top_p: float | None
    truncation: Literal["auto", "disabled"]


class ResponseState(TypedDict):
    status: Literal["queued", "in_progress", "completed", "incomplete", "failed", "cancelled"]
    store: bool  # it turns false if the store couldn't take the response
    output: list[OutputItem]
    usage: ResponseUsage | None
    completed_at: int | None
    incomplete_details: IncompleteDetails | None
    error: ResponseError | None


class ResponseObject(ResponseHead, ResponseState):
    pass


class ResponseEvent(TypedDict):
    type: Literal[
        "response.created", "response.queued", "response.in_progress",
        "response.completed", "response.incomplete", "response.failed",
        "response.output_item.added", "response.output_item.done",
        "response.content_part.added", "response.content_part.done",
        "response.output_text.delta", "response.output_text.done",
        "response.reasoning_text.delta", "response.reasoning_text.done",
        "response.function_call_arguments.delta", "response.function_call_arguments.done",
        "response.custom_tool_call_input.delta", "response.custom_tool_call_input.done",
    ]  # fmt: skip
    sequence_number: int
    response: NotRequired[ResponseObject]
    output_index: NotRequired[int]
    item: NotRequired[OutputItem]
    item_id: NotRequired[str]
    content_index: NotRequired[int]
    part: NotRequired[OutputPart]
    delta: NotRequired[str]
    text: NotRequired[str]
    logprobs: NotRequired[list[JsonObject]]
    name: NotRequired[str]
    arguments: NotRequired[str]
    input: NotRequired[str]


class InterruptionEvent(TypedDict):
    """It ends one stream of a background response, which goes on. OpenAI's clients raise what is in `error`."""

    type: Literal["error"]
    sequence_number: int
    code: str
    message: str
    param: str | None
    error: ErrorDetails


StreamedEvent = ResponseEvent | InterruptionEvent


class InputItemList(TypedDict):
    object: Literal["list"]
    data: list[JsonObject]
    first_id: str
    last_id: str
    has_more: bool


class DeletedResponse(TypedDict):
    id: str
    object: Literal["response"]
    deleted: Literal[True]


class InputTokenCount(TypedDict):
    object: Literal["response.input_tokens"]
    input_tokens: int


def new_state(store: bool, queued: bool = False) -> ResponseState:
    return {
        "status": "queued" if queued else "in_progress",
        "store": store,
        "output": [],
        "usage": None,
        "completed_at": None,
        "incomplete_details": None,
        "error": None,
    }


def response_error(error: ErrorDetails) -> ResponseError:
    """A response has fewer codes than an HTTP error, so the message has ours."""
    if error["code"] == "context_length_exceeded":
        return {"code": "context_length_exceeded", "message": error["message"]}
    message = f"{error['message']} ({error['code']})"
    return {"code": "server_error" if error["type"] == "server_error" else "invalid_prompt", "message": message}


def failed_state(error: DispatchError, store: bool) -> ResponseState:
    state = new_state(store)
    state["status"], state["error"] = "failed", response_error(error_body(error, PATH)["error"])
    return state


def response_json(head: str, state: ResponseState) -> str:
    """`head` is JSON already: it may be megabytes long, and a stream repeats it."""
    return f"{head[:-1]},{dump(state)[1:]}"


def event(kind: str, number: int, fields: str) -> str:
    """`fields` is a JSON object."""
    return f'event: response.{kind}\ndata: {{"type":"response.{kind}","sequence_number":{number},{fields[1:]}\n\n'


def response_event(kind: str, number: int, response: str) -> str:
    return event(kind, number, f'{{"response":{response}}}')
