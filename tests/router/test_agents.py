"""Reasoning and tool calls as the `openai` and `anthropic` clients assemble them, from scripted model output."""

import json

import anthropic
import openai
import pytest

from tests.support.plain_http import send
from tests.support.replies import grammar_allows
from tests.support.scripted import KEEP_ALIVE, scripted_router
from twostroke.router.core.sequence import DispatchError

HI = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
TOOLS = [{"type": "function", "function": {"name": "count", "parameters": SCHEMA}}]
CALL = '<tool_call>\n{"name": "count", "arguments": {"n": 7}}\n</tool_call>'
ANSWER = f"<think>\nCount 天.\n</think>\n\nOn it.\n{CALL}\n{CALL.replace('7', '8')}"
THINK = {"chat_template_kwargs": {"enable_thinking": True}}


def assembled(scripted, **fields):
    with scripted.openai.chat.completions.stream(model="scripted", messages=HI, **fields) as stream:
        return stream.get_final_completion().choices[0]


def summary(choice):
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    return getattr(message, "reasoning_content", None), message.content or None, calls, choice.finish_reason


@pytest.mark.parametrize("script", [[ANSWER], list(ANSWER)], ids=["one step", "a character a step"])
def test_reasoning_content_and_calls(scripted, script):
    scripted.script = script
    expected = ("Count 天.", "On it.", [("count", '{"n": 7}'), ("count", '{"n": 8}')], "tool_calls")
    whole = scripted.chat(tools=TOOLS).choices[0]
    assert summary(whole) == summary(assembled(scripted, tools=TOOLS)) == expected
    assert len({call.id for call in whole.message.tool_calls}) == 2


def test_a_streamed_call_split_at_every_position(scripted):
    for cut in range(1, len(CALL)):
        scripted.script = [CALL[:cut], CALL[cut:]]
        assert summary(assembled(scripted, tools=TOOLS)) == (None, None, [("count", '{"n": 7}')], "tool_calls")


def test_calls_are_read_only_when_tools_may_be_called(scripted):
    scripted.script = [CALL]
    for fields in ({}, {"tools": TOOLS, "tool_choice": "none"}):
        assert summary(scripted.chat(**fields).choices[0]) == (None, CALL, [], "stop")


def test_an_answer_goes_back_into_the_conversation(scripted):
    scripted.script = [ANSWER]
    message = scripted.chat(tools=TOOLS, parallel_tool_calls=False).choices[0].message
    scripted.chat([*HI, message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Done"}])
    assert '<think>Count 天.</think>On it.<tool_call>count {"n": 7}</tool_call>' in scripted.prompt
    assert "tool\nDone" in scripted.prompt


def test_thinking_modes(scripted):
    scripted.script = ["Hm.</think>Yes"]
    assert summary(scripted.chat(extra_body=THINK).choices[0])[:2] == ("Hm.", "Yes")
    assert summary(scripted.chat(reasoning_effort="none").choices[0])[:2] == (None, "Hm.</think>Yes")
    assert scripted.requests[0].params.thinking is False


@pytest.mark.parametrize("begun", ["<think>So", [{"type": "text", "text": "<think>So"}]], ids=["string", "parts"])
def test_reasoning_can_be_continued(scripted, begun):
    scripted.script = ["me.</think>Yes"]
    answer = scripted.chat([*HI, {"role": "assistant", "content": begun}], extra_body={"continue_final_message": True})
    assert summary(answer.choices[0])[:2] == ("me.", "Yes")


@pytest.mark.parametrize(
    ("thinking", "text", "allowed"),
    [
        (True, "Free text</think>\n\nyes", True),
        (True, "Free text</think>maybe", False),
        (None, "<think>Free text</think>\n\nyes", True),
        (None, "yes", True),
        (None, "Free text", False),
        (False, "<think></think>yes", False),
    ],
)
def test_a_grammar_leaves_reasoning_free(scripted, thinking, text, allowed):
    scripted.chat(extra_body={"guided_choice": ["yes", "no"], "chat_template_kwargs": {"enable_thinking": thinking}})
    assert grammar_allows(scripted, text) == allowed


@pytest.mark.parametrize("schema", [{"type": "object"}, {"properties": {"name": {"type": "string"}}}])
def test_tools_beside_a_response_format(scripted, schema):
    fields = {
        "tools": TOOLS,
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
    }
    call = '{"name": "count", "arguments": {"n": 7}}'
    for text, expected in [
        *((text, (None, text, [], "stop")) for text in ('{"name": "Ada", "age": 36}', '{"name": "counter"}', "{}")),
        (call, (None, None, [("count", '{"n": 7}')], "tool_calls")),
    ]:
        scripted.script = [text]
        assert summary(scripted.chat(**fields).choices[0]) == expected
        assert grammar_allows(scripted, text)
    assert not grammar_allows(scripted, "Hello")


def test_required_calls_are_a_list(scripted):
    call = '{"name": "count", "arguments": {"n": 7}}'
    scripted.script = list(f"[{call}, {call}]")
    fields = {"tools": TOOLS, "tool_choice": "required"}
    assert summary(assembled(scripted, **fields)) == (None, None, [("count", '{"n": 7}')] * 2, "tool_calls")
    assert grammar_allows(scripted, f"[{call}, {call}]") and not grammar_allows(scripted, "[]")
    assert summary(scripted.chat(max_tokens=4, **fields).choices[0]) == (None, None, [], "length")


def test_a_format_whose_marks_are_special_tokens(byte_level):
    with scripted_router(byte_level, tool_call_parser="mistral") as scripted:
        scripted.script = ["[TOOL_CALLS]", "count[ARGS]", '{"n": 7}']
        assert summary(scripted.chat(tools=TOOLS).choices[0]) == (None, None, [("count", '{"n": 7}')], "tool_calls")


def test_stream_interval(byte_level):
    with scripted_router(byte_level, stream_interval=4) as scripted:
        scripted.script = list("0123456789")
        assert [chunk.choices[0].delta.content for chunk in scripted.chat(stream=True)] == [
            "",
            "0",
            "1234",
            "5678",
            "9",
        ]


def test_keep_alives_and_failures(scripted):
    failure = DispatchError(503, "no_worker", "no decode worker", 5)
    body = {"messages": HI, "stream": True}
    scripted.script = [failure]
    reply = send(scripted.url, "/v1/chat/completions", body)
    assert (reply.status, reply.headers["retry-after"], reply.json["error"]["code"]) == (503, "5", "no_worker")

    scripted.script = [KEEP_ALIVE, "a", KEEP_ALIVE, failure]
    reply = send(scripted.url, "/v1/chat/completions", body)
    assert reply.status == 200 and "\n\n: keep-alive\n\n" in reply.text
    assert json.loads(reply.events[-2])["error"]["code"] == "no_worker"
    with pytest.raises(openai.APIError, match="no decode worker"):
        list(scripted.chat(stream=True))
    with pytest.raises(anthropic.APIError, match="no decode worker"):
        list(scripted.anthropic.messages.create(model="scripted", max_tokens=9, **body))


def both_ways(scripted, **fields):
    """A message, after checking that its stream assembles to the same."""
    fields = {"model": "scripted", "max_tokens": 500, "messages": HI} | fields
    whole = scripted.anthropic.messages.create(**fields)
    with scripted.anthropic.messages.stream(**fields) as stream:
        streamed = stream.get_final_message()
    names = {"type", "text", "thinking", "name", "input"}
    described = [
        ([block.model_dump(include=names) for block in message.content], message.stop_reason, message.stop_sequence)
        for message in (whole, streamed)
    ]
    assert described[0] == described[1] and whole.usage == streamed.usage
    return described[0]


def test_anthropic_blocks(scripted):
    scripted.script = list(ANSWER)
    blocks, reason, _ = both_ways(scripted, tools=[{"name": "count", "input_schema": SCHEMA}])
    assert reason == "tool_use"
    assert blocks == [
        {"type": "thinking", "thinking": "Count 天."},
        {"type": "text", "text": "On it."},
        {"type": "tool_use", "name": "count", "input": {"n": 7}},
        {"type": "tool_use", "name": "count", "input": {"n": 8}},
    ]


def test_anthropic_endings(scripted):
    scripted.script = list("0123")
    assert both_ways(scripted) == ([{"type": "text", "text": "0123"}], "end_turn", None)
    assert both_ways(scripted, max_tokens=2) == ([{"type": "text", "text": "01"}], "max_tokens", None)
    assert both_ways(scripted, stop_sequences=["12"]) == ([{"type": "text", "text": "0"}], "stop_sequence", "12")
    scripted.script = []
    assert both_ways(scripted) == ([], "end_turn", None)


def test_anthropic_history_makes_the_same_prompt_as_openais(scripted):
    call = {"id": "1", "type": "function", "function": {"name": "count", "arguments": '{"n": 7}'}}
    history = [
        {"role": "system", "content": "Be brief."},
        *HI,
        {"role": "assistant", "content": "On it.", "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "7"},
        {"role": "user", "content": "And?"},
    ]
    scripted.chat(history, tools=TOOLS, extra_body=THINK)
    expected = scripted.prompt
    thought = {"type": "thinking", "thinking": "Hm.", "signature": ""}
    use = {"type": "tool_use", "id": "1", "name": "count", "input": {"n": 7}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "7"}]}
    both_ways(
        scripted,
        system=[{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
        messages=[
            *HI,
            {"role": "assistant", "content": [thought, {"type": "text", "text": "On it."}, use]},
            {"role": "user", "content": [result, {"type": "text", "text": "And?"}]},
        ],
        tools=[{"name": "count", "input_schema": SCHEMA}],
        thinking={"type": "enabled", "budget_tokens": 1024},
        metadata={"user_id": "someone"},
    )
    assert scripted.prompt == expected
    both_ways(scripted, messages=[*HI, {"role": "assistant", "content": "It is"}])
    assert scripted.prompt.endswith("assistant\nIt is")


def test_anthropic_errors(scripted):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    with pytest.raises(anthropic.BadRequestError, match=r"messages\[0\]\.content\[0\]") as refusal:
        both_ways(scripted, messages=[{"role": "user", "content": [image]}])
    assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == ("error", "invalid_request_error")
