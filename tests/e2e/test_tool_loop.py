"""An agent's loop with a real model whose chat template knows nothing of tools."""

import json

import pytest

from tests.support.clusters import start_cluster

pytestmark = [pytest.mark.long, pytest.mark.real_model, pytest.mark.timeout(1800)]

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the current weather in a city.", "parameters": CITY}


@pytest.fixture(scope="module")
def server():
    with start_cluster(
        "HuggingFaceTB/SmolLM2-1.7B-Instruct", prefill=0, quantize="int8", max_model_len=2048
    ) as running:
        yield running


def run_loop(server, question, functions, result):
    """The calls that the model makes, each answered with `result`, and its answer. None if it calls on and on."""
    messages, calls = [{"role": "user", "content": question}], []
    tools = [{"type": "function", "function": function} for function in functions]
    with server.client() as client:
        for _ in range(3):
            completion = client.chat.completions.create(
                model=server.model_name, messages=messages, tools=tools, temperature=0, max_tokens=60
            )
            reply = completion.choices[0].message
            if not reply.tool_calls:
                return calls, reply.content
            calls += [(call.function.name, json.loads(call.function.arguments)) for call in reply.tool_calls]
            messages += [reply, *({"role": "tool", "tool_call_id": c.id, "content": result} for c in reply.tool_calls)]
    return calls, None


@pytest.mark.parametrize(
    ("question", "city", "result"),
    [
        ("What's the weather in Paris?", "Paris", '{"temperature": 17, "condition": "cloudy"}'),
        ("How warm is it in Tokyo right now?", "Tokyo", "17 degrees and sunny"),
    ],
)
def test_a_weather_loop_ends_in_an_answer(server, question, city, result):
    calls, answer = run_loop(server, question, [WEATHER], result)
    assert calls == [("get_weather", {"city": city})]
    assert "17" in answer and "tool_" not in answer


def test_a_question_that_needs_no_tool_gets_a_plain_answer(server):
    calls, answer = run_loop(server, "Who wrote Hamlet?", [WEATHER], "")
    assert not calls and "Shakespeare" in answer
