"""What single fields mean, beyond having an effect."""

import json

import jsonschema
import openai
import pytest

from tests.support.plain_http import send
from twostroke.router.api import limits

HI = [{"role": "user", "content": "Hi"}]
CHAT, TEXT, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/messages"
BODIES = {CHAT: {"messages": HI}, TEXT: {"prompt": "Hi"}, MESSAGES: {"messages": HI, "max_tokens": 9}}
CALL = {"name": "count", "arguments": '{"n": 7}'}


def prompt_of(scripted, *turns):
    scripted.chat([*HI, *turns, *HI])
    return scripted.prompt


@pytest.mark.parametrize("path", BODIES)
def test_priority(scripted, path):
    for priority in (None, 1, -(2**63), 2**63 - 1):
        assert send(scripted.url, path, BODIES[path] | {"priority": priority}).status == 200
        assert scripted.requests[0].params.priority == (priority or 0)
    for priority in (2**63, 0.5, "high"):
        assert send(scripted.url, path, BODIES[path] | {"priority": priority}).json["error"]["param"] == "priority"


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize(("pool", "end"), [(None, 4096), (100, 100), (30_000, 4096)])
def test_max_tokens_beyond_the_pool_or_the_context_runs_to_its_end(scripted, monkeypatch, path, pool, end):
    monkeypatch.setattr(scripted, "max_length", pool)
    assert send(scripted.url, path, BODIES[path] | {"max_tokens": 32_000}).status == 200
    [request] = scripted.requests
    assert len(request.prompt) + request.params.max_tokens == end


def test_a_prompt_beyond_the_pool_is_too_long(scripted, monkeypatch):
    monkeypatch.setattr(scripted, "max_length", 100)
    body = {"messages": [{"role": "user", "content": "1" * 100}], "max_tokens": 1}
    assert "maximum context length is 100 tokens" in send(scripted.url, CHAT, body).json["error"]["message"]
    assert send(scripted.url, MESSAGES, body).json["error"]["message"].endswith("tokens > 100 maximum")


def test_a_refusal_is_the_turns_text(scripted):
    def said(**fields):
        return prompt_of(scripted, {"role": "assistant", **fields})

    assert said(refusal="No.", content=None) == said(content="No.")
    parts = [{"type": "text", "text": "Well."}]
    assert said(refusal="No.", content="Well.") == said(refusal="No.", content=parts) == said(content="Well.\nNo.")


def test_the_older_form_of_calls_gives_the_same_prompt(scripted):
    older = [{"role": "assistant", "function_call": CALL}, {"role": "function", "name": "count", "content": "Done"}]
    newer = [
        {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": CALL}]},
        {"role": "tool", "tool_call_id": "1", "content": "Done"},
    ]
    prompt = prompt_of(scripted, *older)
    assert prompt == prompt_of(scripted, *newer) and 'count {"n": 7}' in prompt and "Done" in prompt
    assert prompt_of(scripted, older[0], older[1] | {"content": None}) == prompt.replace("Done", "")


def test_the_older_form_of_tools_is_answered_in_that_form(scripted):
    function = {"name": "count", "parameters": {"type": "object"}}
    scripted.script = list('<tool_call>\n{"name": "count", "arguments": {"n": 7}}\n</tool_call>')
    scripted.chat(tools=[{"type": "function", "function": function}])
    expected = scripted.prompt
    with scripted.openai.chat.completions.stream(model="scripted", messages=HI, functions=[function]) as stream:
        streamed = stream.get_final_completion()
    for answer in (scripted.chat(functions=[function]), streamed):
        [choice] = answer.choices
        assert choice.message.function_call.model_dump() == CALL and not choice.message.tool_calls
        assert (choice.finish_reason, scripted.prompt) == ("function_call", expected)
    with pytest.raises(openai.BadRequestError, match="function_call: 'other' is not among"):
        scripted.chat(functions=[function], function_call={"name": "other"})


def test_a_schema_beside_json_object_is_enforced(client):
    schema = {"properties": {"yes": {"type": "boolean"}}, "required": ["yes"], "additionalProperties": False}
    schema |= {"type": "object"}
    response_format = {"type": "json_object", "schema": schema}
    answer = client.chat.completions.create(model="tiny", messages=HI, response_format=response_format, max_tokens=50)
    jsonschema.validate(json.loads(answer.choices[0].message.content), schema)


def test_a_search_with_the_defaults_is_refused(scripted):
    with pytest.raises(openai.BadRequestError, match="web_search_options"):
        scripted.chat(web_search_options={})


def test_a_refused_kind_is_quoted(scripted):
    with pytest.raises(openai.BadRequestError, match="not 'image_url'"):
        scripted.chat([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}])


@pytest.mark.parametrize("path", [CHAT, MESSAGES, f"{MESSAGES}/count_tokens", "/tokenize"])
def test_parts_are_limited_in_all(scripted, path):
    turn = {"role": "user", "content": [{"type": "text", "text": ""}] * limits.CONTENT_PARTS}
    body = {"messages": [turn] * (limits.JSON_CONTAINERS // limits.CONTENT_PARTS), "max_tokens": 1}
    reply = send(scripted.url, path, body)
    assert reply.status == 413 and "the body has more than" in reply.json["error"]["message"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    ("item", "most", "what"),
    [([], limits.JSON_CONTAINERS - 2, "objects and arrays"), ("", limits.JSON_STRINGS - 6, "strings")],
)
def test_the_limits_on_json_are_exact_and_spare_text(scripted, encoding, item, most, what):
    def reply(count):
        body = {"prompt": "Hi\\", "user": '\\"[{,嬢\\' * 140_000, "metadata": [item] * count, "n": 1}
        return send(scripted.url, TEXT, json.dumps(body, ensure_ascii=False).encode(encoding))

    assert reply(most).status == 200
    assert what in reply(most + 1).json["error"]["message"]


def test_a_part_without_text_is_refused(scripted):
    body = {"messages": [*HI, {"role": "user", "content": [{"type": "text", "text": None}]}]}
    assert send(scripted.url, CHAT, body).json["error"]["param"] == "messages[1].content[0]"
