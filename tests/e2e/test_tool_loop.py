"""An agent's loop with a real model whose chat template knows nothing of tools."""

import json

import anthropic
import pytest

from tests.support.clusters import start_cluster

pytestmark = [pytest.mark.long, pytest.mark.real_model, pytest.mark.timeout(1800)]

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the current weather in a city.", "parameters": CITY}


@pytest.fixture(scope="module")
def server():
    settings = {"prefill": 0, "quantize": "int4", "draft": "none", "max_model_len": 2048}
    with start_cluster("HuggingFaceTB/SmolLM2-1.7B-Instruct", **settings) as running:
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


def run_responses_loop(server, question, functions, result):
    """The server keeps the history."""
    fields = {"input": question, "tools": [{"type": "function"} | function for function in functions]}
    calls = []
    with server.client() as client:
        for _ in range(3):
            with client.responses.stream(
                model=server.model_name, temperature=0, max_output_tokens=60, **fields
            ) as stream:
                response = stream.get_final_response()
            if not (made := [item for item in response.output if item.type == "function_call"]):
                return calls, response.output_text
            calls += [(call.name, json.loads(call.arguments)) for call in made]
            results = [{"type": "function_call_output", "call_id": call.call_id, "output": result} for call in made]
            fields |= {"previous_response_id": response.id, "input": results}
    return calls, None


def run_messages_loop(server, question, functions, result):
    messages, calls = [{"role": "user", "content": question}], []
    tools = [{"name": f["name"], "description": f["description"], "input_schema": f["parameters"]} for f in functions]
    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0, timeout=170) as client:
        for _ in range(3):
            blocks = client.messages.create(
                model=server.model_name, messages=messages, tools=tools, max_tokens=60, extra_body={"temperature": 0}
            ).content
            if not (made := [block for block in blocks if block.type == "tool_use"]):
                return calls, "".join(block.text for block in blocks)
            calls += [(call.name, call.input) for call in made]
            results = [{"type": "tool_result", "tool_use_id": call.id, "content": result} for call in made]
            messages += [{"role": "assistant", "content": blocks}, {"role": "user", "content": results}]
    return calls, None


@pytest.mark.parametrize(
    ("question", "city", "result"),
    [
        ("What's the weather in Paris?", "Paris", '{"temperature": 17, "condition": "cloudy"}'),
        ("How warm is it in Tokyo right now?", "Tokyo", "17 degrees and sunny"),
    ],
)
def test_a_weather_loop_ends_in_the_same_answer_on_all_three_apis(server, question, city, result):
    calls, answer = run_loop(server, question, [WEATHER], result)
    assert calls == [("get_weather", {"city": city})]
    assert "17" in answer and "tool_" not in answer
    assert run_responses_loop(server, question, [WEATHER], result) == (calls, answer)
    assert run_messages_loop(server, question, [WEATHER], result) == (calls, answer)
    print(f"all three answer {answer!r}")


def test_a_question_that_needs_no_tool_gets_a_plain_answer(server):
    calls, answer = run_loop(server, "Who wrote Hamlet?", [WEATHER], "")
    assert not calls and "Shakespeare" in answer
