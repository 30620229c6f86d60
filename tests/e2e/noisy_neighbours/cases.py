"""The heavy clients, and the largest legal request of each kind."""

import itertools
import json
import time
from collections.abc import Callable
from typing import NamedTuple

from tests.e2e.noisy_neighbours.cluster import CONTEXT, LETTER, LONGEST_TOKEN, STRAY_BYTE, VOCABULARY
from tests.support.clients import prompt_of
from twostroke.cluster.settings import Settings
from twostroke.router.api import limits

CHAT, TEXT, TOKENIZE = "/v1/chat/completions", "/v1/completions", "/tokenize"
HI = [{"role": "user", "content": "Hi"}]
SHORT = {"messages": HI, "max_tokens": 4}
BODY_BYTES = Settings().max_body_bytes - 1000
RUNS = itertools.count(1000)  # a case runs several times, and no run may find its prompt or grammar in a cache


class Case(NamedTuple):
    make: Callable  # takes a share of the limit, and returns what the client does with its `Sockets`
    scaled: bool = True
    bystander: dict | None = None  # a light chat that another client sends meanwhile
    vocabulary: int = VOCABULARY
    context: int = CONTEXT


def encoded(body):
    return json.dumps(body, separators=(",", ":")).encode()


def request(path, body_at, most, statuses=(200,)):
    """One request, read to its end. `body_at` takes its size, which may be up to `most`."""

    def make(share):
        salt = {"cache_salt": str(next(RUNS))} if path in (CHAT, TEXT) else {}
        data = encoded(body_at(int(most * share)) | salt)
        return lambda sockets: sockets.read(sockets.post(path, data), statuses)

    return Case(make)


def once(path, body, statuses=(200,), **options):
    return request(path, lambda _: body, 0, statuses)._replace(scaled=False, **options)


def slow_reader(share):
    body = {"messages": HI, "n": 128, "logprobs": True, "top_logprobs": 20, "max_tokens": 8000, "ignore_eos": True}

    def client(sockets):
        connection = sockets.post(CHAT, encoded(body | {"stream": True}))
        sockets.wait(8)
        sockets.read(connection, seconds=4)

    return client


def abandoned(path, body, count, seconds, **options):
    def make(share):
        data = encoded(body)

        def client(sockets):
            for _ in range(count):
                sockets.post(path, data)
            sockets.wait(seconds)

        return client

    return Case(make, scaled=False, **options)


def cached_hand_off(share):
    """With one token there is no hand-off, so the second request finds all its KV on the prefill worker."""
    prompt = prompt_of(CONTEXT - 8, time.time())

    def client(sockets):
        for tokens in (1, 8):
            sockets.read(sockets.post(TEXT, encoded({"prompt": prompt, "max_tokens": tokens, "ignore_eos": True})))

    return client


def stalled_bodies(share):
    data = b" " * BODY_BYTES

    def client(sockets):
        for _ in range(int(20 * share)):
            sockets.post(TEXT, data, missing=1)
        sockets.wait(1)

    return client


def raw(data_at, most, statuses=(200,)):
    def make(share):
        data = data_at(int(most * share))
        return lambda sockets: sockets.read(sockets.send(data), statuses)

    return Case(make)


def parts(messages, count):
    return [{"role": "user", "content": [{"type": "text", "text": "a"}] * count}] * messages


def tools(count):
    parameters = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
    return [{"type": "function", "function": {"name": f"t{i}", "parameters": parameters}} for i in range(count)]


def words(count, length):
    run = next(RUNS)
    return [f"{run}{i:0{length - 4}}" for i in range(count)]


def multiples(count):
    properties = {f"f{i}": {"type": "integer", "multipleOf": 86400 + i} for i in range(count)}
    return {"type": "object", "properties": properties, "required": list(properties)}


def only(token, **fields):
    return {"prompt": "a", "logit_bias": {token: 100}, "ignore_eos": True} | fields


def one_byte_chunks(count):
    data = encoded(SHORT)
    head = f"POST {CHAT} HTTP/1.1\r\nHost: a\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n\r\n".encode()
    return head + b"1\r\n \r\n" * count + b"%x\r\n%s\r\n0\r\n\r\n" % (len(data), data)


GET = b"GET /v1/models HTTP/1.1\r\nHost: a\r\n"
LAST = b"Connection: close\r\n\r\n"
EITHER = (200, 400)  # a grammar may be refused for its cost
LONG_PROMPT = prompt_of(CONTEXT - 8, 0)
LIGHT_BODY = SHORT | {"user": "a" * 70_000}
LIGHT_GRAMMAR = SHORT | {"guided_choice": ["yes", "no"]}

CASES = {
    "slow-reader": Case(slow_reader, scaled=False),
    "costly-schema": abandoned(CHAT, SHORT | {"guided_json": multiples(16), "n": 2}, 1, 2, bystander=LIGHT_GRAMMAR),
    "slow-schema": abandoned(CHAT, SHORT | {"guided_json": multiples(4), "n": 2}, 1, 2, bystander=LIGHT_GRAMMAR),
    "abandoned-bodies": abandoned(CHAT, {"messages": parts(13, limits.CONTENT_PARTS)}, 10, 0.5, bystander=LIGHT_BODY),
    "queued-bodies": abandoned(TOKENIZE, {"prompt": "a " * 2**17}, 100, 2, bystander=LIGHT_BODY),
    "forty-choices": once(TEXT, {"prompt": prompt_of(2000, 0), "n": 40, "max_tokens": 64, "ignore_eos": True}),
    "cached-hand-off": Case(cached_hand_off, scaled=False),
    # What arrives
    "headers": raw(lambda size: GET + b"a: b\r\n" * (size // 6) + LAST, limits.HEAD_BYTES - 100),
    "pipeline": raw(lambda count: (GET + b"\r\n") * (count - 1) + GET + LAST, limits.PIPELINED_REQUESTS),
    "one-byte-chunks": raw(one_byte_chunks, limits.BODY_CHUNKS - 10),
    "stalled-bodies": Case(stalled_bodies, bystander=LIGHT_BODY),
    "body-bytes": request(CHAT, lambda size: SHORT | {"user": "a" * size}, BODY_BYTES),
    "json-values": request(CHAT, lambda count: SHORT | {"metadata": {"a": [0.5] * count}}, limits.JSON_VALUES - 100),
    "over-the-context": request(TEXT, lambda size: {"prompt": "a" * size}, BODY_BYTES, (400,)),
    # What is rendered and tokenized
    "messages": request(TOKENIZE, lambda count: {"messages": HI * count}, limits.MESSAGES),
    "parts": request(TOKENIZE, lambda count: {"messages": parts(31, count)}, limits.CONTENT_PARTS),
    "tools": request(TOKENIZE, lambda count: {"messages": HI, "tools": tools(count)}, limits.TOOLS),
    "tokenize": request(TOKENIZE, lambda size: {"prompt": "a" * size, "return_token_strs": True}, 2**18),
    "one-long-word": request(TOKENIZE, lambda size: {"prompt": " " * size}, BODY_BYTES),
    "detokenize": request("/detokenize", lambda count: {"tokens": [LONGEST_TOKEN] * count}, limits.TOKENIZE_TOKENS),
    # What is generated
    "prompt": request(TEXT, lambda count: {"prompt": prompt_of(count, time.time()), "max_tokens": 8}, CONTEXT - 8),
    "prompts": request(
        TEXT,
        lambda count: {"prompt": [LONG_PROMPT[: limits.JSON_VALUES // limits.SEQUENCES - 2]] * count, "max_tokens": 2},
        limits.SEQUENCES,
    ),
    "choices-with-echo": request(
        TEXT,
        lambda n: {"prompt": [LONG_PROMPT] * 4, "n": n, "max_tokens": 2, "echo": True, "return_token_ids": True},
        limits.CHOICES,
    ),
    "logprobs": request(
        CHAT,
        lambda n: {"messages": HI, "n": n, "logprobs": True, "top_logprobs": 20, "max_tokens": 372, "ignore_eos": True},
        limits.CHOICES,
    ),
    "prompt-logprobs": request(
        TEXT,
        lambda count: {"prompt": [LONG_PROMPT[:count]] * 3, "echo": True, "logprobs": 20, "max_tokens": 0},
        limits.LOGPROB_ENTRIES // 63,
    ),
    "stop-strings": request(  # every one is always about to match
        TEXT,
        lambda size: only(LONGEST_TOKEN, n=63, max_tokens=256, stop=[f"{' ' * (size - 2)}{i:02}" for i in range(64)]),
        limits.STOP_LENGTH,
    ),
    "logit-bias": request(
        TEXT,
        lambda count: only(LETTER, n=63, max_tokens=64, logit_bias=dict.fromkeys(range(count), 1)),
        limits.LOGIT_BIAS,
    ),
    "invalid-text": request(TEXT, lambda count: only(STRAY_BYTE, max_tokens=count, stream=True), CONTEXT // 4),
    # Grammars
    "guided-choice": request(CHAT, lambda count: SHORT | {"guided_choice": words(count, 16)}, limits.GRAMMAR_CHOICES),
    "schema": request(
        CHAT,
        lambda size: SHORT | {"guided_json": {"enum": words(size // 50, 46)}},
        limits.GRAMMAR_LENGTH - 5000,
        EITHER,
    ),
    "regex": request(
        CHAT, lambda count: SHORT | {"guided_regex": f"(.{{1,50}} ){{1,{count}}}{next(RUNS)}", "n": 128}, 2000, EITHER
    ),
    "first-grammar": once(CHAT, SHORT | {"guided_json": {"type": "object"}}, vocabulary=152_000),
    "one-scored-prompt": request(
        TEXT,
        lambda count: {"prompt": prompt_of(count, 0), "echo": True, "logprobs": 20, "max_tokens": 0, "stream": True},
        limits.LOGPROB_ENTRIES // 21,
    )._replace(context=2**16),
}
