"""POST /tokenize and /detokenize, in vLLM's shapes."""

from twostroke.router.api import limits
from twostroke.router.api.answer import Context, Json
from twostroke.router.api.errors import invalid
from twostroke.router.api.openai.schemas import DetokenizeRequest, TokenizeRequest


def tokenize(context: Context, body: TokenizeRequest) -> Json:
    model = context.model
    limit = max(model.context, limits.TOKENIZE_TOKENS)
    if body.prompt is not None and body.messages is None:
        ids = model.encode(body.prompt, "prompt", body.add_special_tokens is not False, limit)
    elif body.messages is not None and body.prompt is None:
        ids = model.encode(model.chat.render(body.messages, body), "messages", bool(body.add_special_tokens), limit)
    else:
        raise invalid("prompt", "give either prompt or messages")
    names = [model.tokenizer.id_to_token(token) for token in ids] if body.return_token_strs else None
    return {"count": len(ids), "max_model_len": model.context, "tokens": ids, "token_strs": names}


def detokenize(context: Context, body: DetokenizeRequest) -> Json:
    model = context.model
    limit = max(model.context, limits.TOKENIZE_TOKENS)
    if len(body.tokens) > limit:
        raise invalid("tokens", f"at most {limit:,} are allowed")
    model.check_ids(body.tokens, "tokens")
    return {"prompt": model.decode(body.tokens)}
