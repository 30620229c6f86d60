"""Refusals, in the shapes that OpenAI's and Anthropic's clients read."""

from typing import Literal, NotRequired

from starlette.responses import JSONResponse, Response
from typing_extensions import TypedDict

from twostroke.router.core.sequence import DispatchError

_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
# These routes' own names for fields of the chat request that their body becomes.
_ANTHROPIC_NAMES = {"response_format": "output_config.format"}
_RESPONSES_NAMES = {"response_format": "text.format", "messages": "input"}
_MESSAGE_LENGTH = 1000


class ErrorDetails(TypedDict):
    message: str
    type: str
    param: str | None
    code: str


class ErrorBody(TypedDict):
    type: NotRequired[Literal["error"]]  # on Anthropic's routes
    error: ErrorDetails


class ApiError(DispatchError):
    """A refusal that can name the field at fault."""

    def __init__(self, message: str, param: str | None = None, *, status: int = 400, code: str = "invalid_value"):
        super().__init__(status, code, _printable(message))
        self.param = param and _printable(param)


def invalid(param: str, problem: str, code: str = "invalid_value") -> ApiError:
    return ApiError(f"{param}: {problem}", param, code=code)


class PromptTooLong(ApiError):
    """Agents recognise each API's own words for this, and shorten their history."""

    anthropic_message: str
    events: str | None = None  # a stream that says so, in place of the HTTP error


def too_long(param: str, tokens: int, limit: int, exact: bool = True, cause: str = "") -> ApiError:
    """`limit` includes the answer. Unless `exact`, `tokens` is an estimate."""
    count = f"{tokens}" if exact else f"more than {limit}"
    problem = f"the prompt has {count} tokens, but the maximum context length is {limit} tokens, answer included"
    error = PromptTooLong(f"{param}: {problem}{cause}", param, code="context_length_exceeded")
    error.anthropic_message = f"prompt is too long: {tokens} tokens > {min(limit, tokens - 1)} maximum"
    return error


def error_body(error: DispatchError, path: str) -> ErrorBody:
    anthropic = path.startswith("/v1/messages")
    if error.status < 500:
        kind = _TYPES.get(error.status, "invalid_request_error")
    else:
        kind = "api_error" if anthropic else "server_error"
    param, message = getattr(error, "param", None), error.message
    if anthropic and isinstance(error, PromptTooLong):
        message = error.anthropic_message
    elif anthropic and param in _ANTHROPIC_NAMES and error.code != "unknown_parameter":
        param, message = _ANTHROPIC_NAMES[param], message.replace(param, _ANTHROPIC_NAMES[param], 1)
    elif path.startswith("/v1/responses") and error.code != "unsupported_parameter":
        if param and (own := _RESPONSES_NAMES.get(param.partition("[")[0])):  # messages are not counted as items are
            param, message = own, message.replace(param, own, 1)
        message = message.replace("combined with response_format", "combined with text.format")
    details: ErrorDetails = {"message": message, "type": kind, "param": param, "code": error.code}
    return {"type": "error", "error": details} if anthropic else {"error": details}


def error_response(error: DispatchError, path: str, headers: dict[str, str] | None = None) -> Response:
    if isinstance(error, PromptTooLong) and error.events:
        return Response(error.events, headers=headers, media_type="text/event-stream")
    retry = {} if error.retry_after is None else {"retry-after": str(error.retry_after)}
    return JSONResponse(error_body(error, path), error.status, retry | (headers or {}))


def _printable(text: str) -> str:
    """Messages quote the client's own input, which may be huge or hold half a surrogate pair."""
    return text[:_MESSAGE_LENGTH].encode(errors="replace").decode()
