"""GET /openapi.json. Request bodies come from their pydantic models, and responses from the types here."""

from collections.abc import Sequence
from typing import Any, Literal, NotRequired

from pydantic import TypeAdapter
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from twostroke.router.api.answer import Json
from twostroke.router.api.intake import Route


class ErrorDetails(TypedDict):
    message: str
    type: str
    param: str | None
    code: str


class Error(TypedDict):
    error: ErrorDetails


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[Literal["cached_tokens"], int]
    completion_tokens_details: dict[Literal["accepted_prediction_tokens", "rejected_prediction_tokens"], int]


class Choice(TypedDict):
    index: int
    finish_reason: Literal["stop", "length", "tool_calls"]
    stop_reason: str | int | None
    token_ids: NotRequired[list[int]]
    prompt_token_ids: NotRequired[list[int]]


class TextLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class TextChoice(Choice):
    text: str
    logprobs: TextLogprobs | None


class TokenLogprob(TypedDict):
    token: str
    logprob: float
    bytes: list[int]
    top_logprobs: NotRequired[list["TokenLogprob"]]


class ChatLogprobs(TypedDict):
    content: list[TokenLogprob]


class MadeCall(TypedDict):
    id: str
    type: Literal["function"]
    function: dict[Literal["name", "arguments"], str]


class AssistantMessage(TypedDict):
    role: Literal["assistant"]
    content: str | None
    reasoning: NotRequired[str]
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[MadeCall]]


class ChatChoice(Choice):
    message: AssistantMessage
    logprobs: ChatLogprobs | None


class Envelope(TypedDict):
    id: str
    created: int
    model: str
    usage: Usage


class Completion(Envelope):
    object: Literal["text_completion"]
    choices: list[TextChoice]


class ChatCompletion(Envelope):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class ContentBlock(TypedDict):
    type: Literal["text", "thinking", "tool_use"]
    text: NotRequired[str]
    thinking: NotRequired[str]
    id: NotRequired[str]
    name: NotRequired[str]
    input: NotRequired[Json]


class AnthropicMessage(TypedDict):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[ContentBlock]
    stop_reason: Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"]
    stop_sequence: str | None
    usage: dict[Literal["input_tokens", "output_tokens"], int]


class TokenCount(TypedDict):
    input_tokens: int


class Tokenized(TypedDict):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Detokenized(TypedDict):
    prompt: str


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]


class Health(TypedDict):
    status: Literal["ok"]


class Worker(TypedDict):
    id: str
    role: Literal["prefill", "decode", "detokenizer"]
    pid: int
    host: str
    state: str
    requests: int
    kv_pages_used: int
    prompt_tokens_computed: NotRequired[int]


class Cluster(TypedDict):
    acceptance: Literal["real", "synthetic"]
    workers: list[Worker]


_REPLIES: dict[str, Any] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": Completion,
    "/v1/messages": AnthropicMessage,
    "/v1/messages/count_tokens": TokenCount,
    "/tokenize": Tokenized,
    "/detokenize": Detokenized,
}
_GETS: dict[str, tuple[str, Any, tuple[int, ...]]] = {
    "/v1/models": ("List the served model", ModelList, (401,)),
    "/v1/models/{model}": ("Describe the served model", ModelCard, (401, 404)),
    "/health": ("Whether a request would be served", Health, (503,)),
    "/cluster": ("The workers and their load", Cluster, (401,)),
    "/metrics": ("Prometheus metrics", "text/plain", (401,)),
    "/": ("A page to chat and to watch the cluster", "text/html", (401,)),
}
_EVENT = {"type": "object", "properties": {"event": {"type": "string"}, "data": {"type": "string"}}}
_FAILURES = {
    400: "The request is invalid, or can never fit",
    401: "The API key is missing or wrong",
    404: "No such model",
    408: "The body did not arrive in time",
    413: "The body is too large",
    415: "A browser sent something other than JSON",
    429: "The queue is full; see Retry-After",
    500: "The request crashed its workers",
    503: "No worker is available, or the server is shutting down",
}


def describe(routes: Sequence[Route], model_name: str) -> Json:
    replies = [*_REPLIES.values(), *(reply for _, reply, _ in _GETS.values() if not isinstance(reply, str))]
    types = [Error, *replies, *(route.body for route in routes)]
    references, definitions = TypeAdapter.json_schemas(
        [(kind, "validation", TypeAdapter(kind)) for kind in types], ref_template="#/components/schemas/{model}"
    )

    def content(kind: Any) -> Json:
        if isinstance(kind, str):
            return {kind: {"schema": {"type": "string"}}}
        return {"application/json": {"schema": references[kind, "validation"]}}

    def operation(summary: str, success: Json, failures: Sequence[int]) -> Json:
        responses = {str(status): {"description": _FAILURES[status], "content": content(Error)} for status in failures}
        return {"summary": summary, "responses": {"200": {"description": "Success", "content": success}} | responses}

    paths: Json = {}
    for route in routes:
        definitions["$defs"][route.body.__name__]["properties"]["model"] = {"enum": [model_name, None]}
        events = {"text/event-stream": {"schema": _EVENT}} if "stream" in route.body.model_fields else {}
        post = operation(route.summary, content(_REPLIES[route.path]) | events, list(_FAILURES))
        paths[route.path] = {"post": post | {"requestBody": {"required": True, "content": content(route.body)}}}
    for path, (summary, reply, failures) in _GETS.items():
        paths[path] = {"get": operation(summary, content(reply), failures)}
    model = {"name": "model", "in": "path", "required": True, "schema": {"enum": [model_name]}}
    paths["/v1/models/{model}"]["parameters"] = [model]
    paths["/health"]["get"]["security"] = []
    keys = {"bearer": {"type": "http", "scheme": "bearer"}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "twostroke", "version": "1"},
        "paths": paths,
        "components": {"schemas": definitions["$defs"], "securitySchemes": keys},
        "security": [{}, {"bearer": []}],
    }
