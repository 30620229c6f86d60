"""The end of the prepare step: the sequences to generate, from a request's fields and the model's defaults."""

import dataclasses
import secrets
from dataclasses import dataclass
from typing import Any

from twostroke.cluster.messages import TextOptions
from twostroke.cluster.sampling import SamplingParams
from twostroke.router.api import limits
from twostroke.router.api.errors import invalid, too_long
from twostroke.router.api.grammar import Constraint
from twostroke.router.api.protocol import GenerationRequest
from twostroke.router.api.served_model import ServedModel
from twostroke.router.core.sequence import SequenceRequest

_BIAS_BYTES = 16
_COLDEST = 1e-5  # a lower temperature is greedy: dividing by it could overflow


@dataclass(frozen=True)
class Prompts:
    """What a route has made of the fields that are its own."""

    param: str  # the field that the prompts came from
    token_ids: list[list[int]]
    max_tokens: int | None
    default_max_tokens: int
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    grammar: Constraint | None = None
    thinking: bool | None = None
    continues_prompt: bool = True
    needs_special_tokens: bool = False


@dataclass(frozen=True)
class PreparedRequest:
    """A request that is ready to be submitted. A route adds what its response needs."""

    id: str
    body: GenerationRequest
    sequences: list[SequenceRequest]
    grammar: Constraint | None


def make_sequences(
    request_id: str, body: GenerationRequest, prompts: Prompts, model: ServedModel, kv_limit: int | None
) -> list[SequenceRequest]:
    """Return `best_of` (or `n`) sequences for each prompt. `kv_limit` is the most tokens that a worker can hold."""
    count = _sequences_a_prompt(body, prompts)
    params = _sampling_params(body, prompts, model)
    stop = [body.stop] if isinstance(body.stop, str) else body.stop or []
    options = TextOptions(
        stop=tuple(dict.fromkeys(filter(None, stop))),
        include_stop=bool(body.include_stop_str_in_output),
        skip_special_tokens=body.skip_special_tokens is not False and not prompts.needs_special_tokens,
        continues_prompt=prompts.continues_prompt,
    )
    total = count * len(prompts.token_ids)
    _check_repeated_size(params, options, total)
    if params.logprobs is not None and not body.stream:
        room = limits.LOGPROB_ENTRIES // (total * (params.logprobs + 1))
        prompts = dataclasses.replace(prompts, default_max_tokens=min(prompts.default_max_tokens, room))
    sequences: list[SequenceRequest] = []
    for index, prompt in enumerate(prompts.token_ids):
        parent = f"{request_id}-prompt-{index}" if count > 1 else ""
        max_tokens = _max_tokens(body, prompts, len(prompt), model, kv_limit)
        for choice in range(count):
            name = request_id if total == 1 else f"{request_id}-{len(sequences)}"
            own = dataclasses.replace(params, max_tokens=max_tokens, choice=choice)
            sequences.append(SequenceRequest(name, prompt, own, options, body.cache_salt or "", parent))
    _check_logprob_volume(body, sequences)
    return sequences


def _sequences_a_prompt(body: GenerationRequest, prompts: Prompts) -> int:
    n = body.n or 1
    count = body.best_of or n
    if count < n:
        raise invalid("best_of", f"must be at least n ({n})")
    if count > n and body.stream:
        raise invalid("best_of", "can't be streamed, since the best is known only at the end")
    if count * len(prompts.token_ids) > limits.SEQUENCES:
        raise invalid("best_of" if count > n else "n", f"prompts times choices may be at most {limits.SEQUENCES}")
    return count


def _max_tokens(
    body: GenerationRequest, prompts: Prompts, prompt_length: int, model: ServedModel, kv_limit: int | None
) -> int:
    wanted = body.max_completion_tokens or prompts.max_tokens
    if prompt_length == 0:
        raise invalid(prompts.param, "the prompt is empty")
    limit = min(model.max_model_len, kv_limit or model.max_model_len)
    if prompt_length + (wanted != 0) > limit:
        cause = ", since a worker's KV pool holds no more (--kv-tokens)" if limit < model.max_model_len else ""
        raise too_long(prompts.param, prompt_length, limit, cause=cause)
    if wanted is None:
        wanted = max(model.defaults.max_completion_tokens or prompts.default_max_tokens, body.min_tokens or 0, 1)
    elif (body.min_tokens or 0) > wanted:
        raise invalid("min_tokens", f"must be at most max_tokens ({wanted})")
    return min(wanted, limit - prompt_length)


def _sampling_params(body: GenerationRequest, prompts: Prompts, model: ServedModel) -> SamplingParams:
    def given(name: str, neutral: float) -> Any:
        values = (getattr(body, name), getattr(model.defaults, name), neutral)
        return next(value for value in values if value is not None)

    if prompts.grammar is not None:
        for name in ("ignore_eos", "min_tokens"):  # a finished grammar allows nothing but the end
            if getattr(body, name):
                raise invalid(name, f"can't be combined with a constrained answer ({prompts.grammar.param})")
    model.check_ids(body.stop_token_ids or [], "stop_token_ids")
    stop_token_ids = [*(body.stop_token_ids or ()), *(() if body.ignore_eos else model.eos_token_ids)]
    temperature, top_p, top_k = given("temperature", 1.0), given("top_p", 1.0), given("top_k", 0)
    ranked = (body.best_of or 0) > (body.n or 1)
    return SamplingParams(
        temperature=float(temperature) if temperature >= _COLDEST and top_p > 0 else 0.0,
        top_p=float(top_p or 1),
        top_k=top_k if 0 < top_k < model.vocab_size else 0,
        min_p=float(given("min_p", 0)),
        seed=secrets.randbits(63) if body.seed in (None, -1) else body.seed % 2**63,
        stop_token_ids=tuple(dict.fromkeys(stop_token_ids)),
        min_tokens=body.min_tokens or 0,
        presence_penalty=float(body.presence_penalty or 0),
        frequency_penalty=float(body.frequency_penalty or 0),
        repetition_penalty=float(given("repetition_penalty", 1)),
        logit_bias=_logit_bias(body.logit_bias or {}, model),
        logprobs=0 if ranked and prompts.logprobs is None else prompts.logprobs,
        prompt_logprobs=prompts.prompt_logprobs,
        grammar=prompts.grammar.lark if prompts.grammar else None,
        thinking=prompts.thinking,
        draft_length=body.draft_length,
        priority=body.priority or 0,
    )


def _logit_bias(given: dict[str, float], model: ServedModel) -> tuple[tuple[int, float], ...]:
    try:
        biases = {int(token): float(bias) for token, bias in given.items()}
    except ValueError:
        raise invalid("logit_bias", "its keys must be token ids") from None
    model.check_ids(list(biases), "logit_bias")
    return tuple((token, bias) for token, bias in sorted(biases.items()) if bias)


def _check_repeated_size(params: SamplingParams, options: TextOptions, sequences: int) -> None:
    size = len(params.grammar or "") + sum(map(len, options.stop)) + _BIAS_BYTES * len(params.logit_bias)
    if size * sequences > limits.REPEATED_BYTES:
        problem = (
            f"with this grammar, stop and logit_bias, prompts times choices may be {limits.REPEATED_BYTES // size}"
        )
        raise invalid("n", f"{problem} at most")


def _check_logprob_volume(body: GenerationRequest, sequences: list[SequenceRequest]) -> None:
    entries = 0
    for sequence in sequences:
        params = sequence.params
        if params.prompt_logprobs is not None:
            entries += len(sequence.prompt) * (params.prompt_logprobs + 1)
        if params.logprobs is not None and not body.stream:
            entries += params.max_tokens * (params.logprobs + 1)
    if entries > limits.LOGPROB_ENTRIES:
        problem = f"one response may hold at most {limits.LOGPROB_ENTRIES:,}; ask for fewer tokens, choices or prompts"
        raise invalid("logprobs", problem)
