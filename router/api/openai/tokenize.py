"""POST /tokenize and /detokenize, in vLLM's shapes."""

from typing import Literal

from typing_extensions import TypedDict

from twostroke.router.api.body import RequestBody
from twostroke.router.api.chat.format import ChatFormat
from twostroke.router.api.chat.protocol import ChatMessages, TemplateOptions
from twostroke.router.api.errors import invalid
from twostroke.router.api.protocol import TokenIds
from twostroke.router.api.served_model import ServedModel


class TokenizeRequest(RequestBody, TemplateOptions):
    prompt: str | None = None
    messages: ChatMessages | None = None
    tool_choice: Literal["none", "auto"] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class TokenizeResponse(TypedDict):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str | None] | None


class DetokenizeRequest(RequestBody):
    tokens: TokenIds


class DetokenizeResponse(TypedDict):
    prompt: str


def tokenize(chat: ChatFormat, body: TokenizeRequest) -> TokenizeResponse:
    model = chat.model
    if body.prompt is not None and body.messages is None:
        ids = model.encode(body.prompt, "prompt", body.add_special_tokens is not False, model.max_tokenize_len)
    elif body.messages is not None and body.prompt is None:
        options = body.model_copy(update={"tools": None}) if body.tool_choice == "none" else body
        ids = chat.tokenize(body.messages, options, bool(body.add_special_tokens))
    else:
        raise invalid("prompt", "give either prompt or messages")
    names = [model.tokenizer.id_to_token(token) for token in ids] if body.return_token_strs else None
    return {"count": len(ids), "max_model_len": model.max_model_len, "tokens": ids, "token_strs": names}


def detokenize(model: ServedModel, body: DetokenizeRequest) -> DetokenizeResponse:
    if len(body.tokens) > model.max_tokenize_len:
        raise invalid("tokens", f"at most {model.max_tokenize_len:,} are allowed")
    model.check_ids(body.tokens, "tokens")
    return {"prompt": model.decode(body.tokens)}
