"""Bad and odd input, and who may send any."""

import base64
import json
import threading

import anthropic
import openai
import pytest

from tests.support.plain_http import connect, finish, send
from tests.support.scripted import scripted_router
from twostroke.router.api import limits

HI = [{"role": "user", "content": "Hi"}]
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        *(({name: value}, name) for name in ("temperature", "top_p", "min_p") for value in (-0.1, 101, "1", True)),
        *(({name: value}, name) for name in ("n", "best_of", "max_tokens") for value in (0, 1.5, 2**31, "1", True)),
        *(({name: 10**30}, name) for name in ("seed", "top_k", "min_tokens", "top_logprobs", "draft_length")),
        *(({name: -2.1}, name) for name in ("presence_penalty", "frequency_penalty", "repetition_penalty")),
        ({"temperature": 10**400}, "temperature"),
        ({"messages": None}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": HI * (limits.MESSAGES + 1)}, "messages"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "messages[0].role"),
        ({"messages": [*HI, {"role": "user"}]}, "messages[1].content"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0].type"),
        ({"messages": [{"role": "user", "content": "a " * 3_000_000}]}, "messages"),
        ({"stop": ["a"] * (limits.STOP_STRINGS + 1)}, "stop"),
        ({"stop": "a" * (limits.STOP_LENGTH + 1)}, "stop"),
        ({"stop": ["a", 1]}, "stop[1]"),
        ({"logit_bias": {"word": 1}}, "logit_bias"),
        ({"logit_bias": {"1": 101}}, "logit_bias.1"),
        *(({"cache_salt": salt}, "cache_salt") for salt in ("", 7, "a" * (limits.CACHE_SALT_LENGTH + 1))),
        ({"n": 3, "best_of": 2}, "best_of"),
        ({"best_of": 2, "stream": True}, "best_of"),
        ({"min_tokens": 9, "max_tokens": 8}, "min_tokens"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 20, "n": 128, "max_tokens": 4000}, "logprobs"),
        ({"logit_bias": dict.fromkeys(range(100_000), "a")}, "logit_bias"),
        ({"structured_outputs": dict.fromkeys(range(100_000), "a")}, "structured_outputs"),
        ({"guided_regex": "a" * 100_000, "n": 128}, "n"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": {"type": "function", "function": {"name": "absent"}}}, "tool_choice"),
        ({"chat_template_kwargs": nested(limits.NESTING + 1)}, "chat_template_kwargs"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs.messages"),
        ({"guided_regex": "a" * limits.GRAMMAR_LENGTH}, "guided_regex"),
        ({"use_beam_search": True}, "use_beam_search"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"maxTokens": 5}, "maxTokens"),
    ],
    ids=lambda value: json.dumps(value)[:40],
)
def test_a_refusal_names_its_field(scripted, fields, param):
    reply = send(scripted.url, CHAT, {"messages": HI} | fields)
    error = reply.json["error"]
    assert (reply.status, error["param"], error["type"]) == (400, param, "invalid_request_error")
    assert error["message"].startswith(f"{param}: ")


@pytest.mark.parametrize("prompt", ["", [], [[]], ["a", [1]], [1.5], ["a"] * 513, [5] * 4096, {"a": 1}])
def test_bad_prompts(scripted, prompt):
    reply = send(scripted.url, TEXT, {"prompt": prompt})
    assert reply.status == 400 and reply.json["error"]["param"].startswith("prompt")


@pytest.mark.parametrize(
    ("path", "body"),
    [(TEXT, {"prompt": ["a", "b"]}), (CHAT, {"messages": HI}), ("/v1/messages", {"messages": HI, "max_tokens": 9})],
)
def test_every_sequence_carries_the_cache_salt(scripted, path, body):
    for salt in ("天" * limits.CACHE_SALT_LENGTH, None):
        assert send(scripted.url, path, body | {"cache_salt": salt}).status == 200
        assert {request.cache_salt for request in scripted.requests} == {salt or ""}


def test_the_choices_of_one_prompt_have_one_parent(scripted):
    def parents(**fields):
        assert send(scripted.url, TEXT, {"prompt": ["a", "a"]} | fields).status == 200
        return [request.parent for request in scripted.requests]

    assert parents() == ["", ""]
    pairs = parents(n=2) + parents(best_of=2)
    assert pairs[::2] == pairs[1::2] and len(set(pairs) - {""}) == 4


def test_end_of_context(scripted):
    assert send(scripted.url, TEXT, {"prompt": [9] * 4094, "max_tokens": 100}).status == 200
    assert scripted.requests[0].params.max_tokens == 2


@pytest.mark.parametrize(
    ("body", "status", "reason"),
    [
        (b"", 400, "not valid JSON"),
        (b"[]", 400, "must be a JSON object"),
        (b'{"prompt": "\xff"}', 400, "not valid JSON"),
        (rb'{"prompt": "\ud83e"}', 400, "not valid JSON"),
        (b'{"prompt": "a", "temperature": NaN}', 400, "not valid JSON"),
        (b'{"prompt": "a", "temperature": 1e999}', 400, "temperature"),
        (b'{"prompt": "a", "seed": ' + b"9" * 100_000 + b"}", 400, "not valid JSON"),
        (b"[" * 100_000, 400, "nested more than 64"),
        (b'{"prompt": [' + b"1," * 3_000_000 + b"1]}", 413, "JSON values"),
        (json.dumps(dict.fromkeys(range(1000), 1)).encode(), 400, "unknown fields"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_bad_bodies(scripted, body, status, reason):
    reply = send(scripted.url, TEXT, body)
    assert reply.status == status and reason in reply.json["error"]["message"]


def test_a_large_body_is_refused_with_or_without_a_length(scripted):
    assert send(scripted.url, TEXT, b"", {"Content-Length": str(2**40)}).status == 413
    assert send(scripted.url, TEXT, iter([b" " * 2**20] * 17)).status == 413


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_body_saved_by_an_editor(scripted, encoding):
    body = '\r\n{"prompt": "天",\r\n "max_tokens": 5.0}\r\n'.encode(encoding)
    assert send(scripted.url, TEXT, body, {"Content-Type": "application/x-www-form-urlencoded"}).status == 200
    assert (scripted.prompt, scripted.requests[0].params.max_tokens) == ("天", 5)


def test_neutral_and_unknown_fields(scripted):
    neutral = {"use_beam_search": False, "length_penalty": 1.0, "suffix": "", "user": "someone", "tools": []}
    reply = send(scripted.url, TEXT, {"prompt": "a", "front_end\r\nSet-Cookie: 天": 1} | neutral)
    assert (reply.status, reply.headers["x-twostroke-ignored"]) == (200, "front_end??Set-Cookie???")


def test_a_trailing_slash_and_head_are_answered(scripted):
    assert send(scripted.url, "/v1/models/").json == send(scripted.url, "/v1/models").json
    assert send(scripted.url, "/health", method="HEAD").status == 200


def test_unknown_routes(scripted):
    assert send(scripted.url, "/v1/embeddings", {}).json["error"]["message"] == "Not Found: POST /v1/embeddings"
    reply = send(scripted.url, CHAT)
    assert (reply.status, reply.headers["allow"]) == (405, "POST")


def test_large_prompts_hold_up_no_other_request(scripted, monkeypatch):
    encode, entered, release = scripted.model.encode, threading.Semaphore(0), threading.Event()

    def held_when_large(text, *arguments, **options):
        if len(text) > limits.LARGE_BODY:
            entered.release()
            assert release.wait(120)
        return encode(text, *arguments, **options)

    monkeypatch.setattr(scripted.model, "encode", held_when_large)
    scripted.script = ["a", "b"]
    large = [connect(scripted.url, TEXT, {"prompt": "a " * limits.LARGE_BODY}) for _ in range(6)]
    try:
        assert entered.acquire(timeout=120)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in scripted.chat(stream=True)) == "ab"
    finally:
        release.set()
    assert [finish(connection).status for connection in large] == [400] * 6


@pytest.fixture(scope="module")
def guarded(byte_level):
    with scripted_router(byte_level, api_key="sesame", cors_origins=("http://chat.test",)) as scripted:
        yield scripted


def test_the_key_guards_everything_but_health(guarded):
    paths = send(guarded.url, "/openapi.json", headers={"X-Api-Key": "sesame"}).json["paths"]
    for headers in ({}, {"Authorization": "Bearer sesam"}, {"Authorization": "Basic é"}, {"X-Api-Key": ""}):
        for path in {*paths, "/openapi.json", "/health/../cluster", "/absent"} - {"/health"}:
            assert send(guarded.url, path, {} if "post" in paths.get(path, ()) else None, headers).status == 401
    assert send(guarded.url, "/health").status == 200


def test_each_client_can_send_the_key(guarded):
    fields = {"model": "scripted", "max_tokens": 9, "messages": HI}
    assert guarded.chat().choices[0].message.content == guarded.anthropic.messages.create(**fields).content[0].text
    with pytest.raises(openai.AuthenticationError):
        guarded.openai.with_options(api_key="wrong").models.list()
    with pytest.raises(anthropic.AuthenticationError):
        guarded.anthropic.with_options(api_key="wrong").messages.create(**fields)
    assert send(guarded.url, "/").headers["www-authenticate"].startswith("Basic ")
    assert send(guarded.url, "/", headers={"Authorization": b"Basic " + base64.b64encode(b"any:sesame")}).status == 200


def test_cors_is_an_option(scripted, guarded):
    def allowed(server, origin):
        asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        reply = send(server.url, CHAT, headers={"Origin": origin} | asked, method="OPTIONS")
        return reply.status == 200 and reply.headers["access-control-allow-origin"] == origin

    assert allowed(guarded, "http://chat.test")
    assert not allowed(guarded, "http://other.test") and not allowed(scripted, "http://chat.test")
    form = {"Origin": "http://other.test", "Content-Type": "text/plain"}  # a browser sends this without asking
    assert send(scripted.url, CHAT, {"messages": HI}, form).status == 415
