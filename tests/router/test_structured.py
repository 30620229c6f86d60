"""Constrained answers from a real cluster. Its model has random weights, so all the order comes from the grammar."""

import json
import re

import anthropic
import jsonschema
import openai
import pydantic
import pytest

from tests.support.grammars import multiples, record
from twostroke.text.tokenizer import load_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions

HI = [{"role": "user", "content": "Hi"}]
WORD = {"type": "string", "maxLength": 8}
DIGIT = {"type": "integer", "minimum": -9, "maximum": 9}


SCHEMAS = [
    record(name=WORD, age={"type": "integer", "minimum": 0, "maximum": 120}),
    record(colour={"enum": ["red", "緑", None, 3]}, sure={"type": "boolean"}),
    {"type": "array", "items": DIGIT, "minItems": 2, "maxItems": 5},
    record(code={"type": "string", "pattern": "^[A-Z]{3}-[0-9]{2}$"}),
    record(day={"type": "string", "format": "date"}, id={"type": "string", "format": "uuid"}),
    {"anyOf": [record(a=DIGIT), WORD, {"type": "null"}]},
    {
        "$defs": {"node": record(value=DIGIT, next={"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]})},
        "$ref": "#/$defs/node",
    },
    {"type": "array", "prefixItems": [{"const": 'a "quoted"\nline'}, DIGIT], "items": False, "minItems": 2},
    record(share={"type": "number", "minimum": 0, "maximum": 1}),
    {"type": "object", "properties": {"text": {"type": "string"}, "n": DIGIT}, "required": ["n"]},
]
TOOLS = [
    {"type": "function", "function": {"name": "count", "parameters": record(n=DIGIT)}},
    {"type": "function", "function": {"name": "walk", "parameters": SCHEMAS[6]}},
    {"type": "function", "function": {"name": "ping"}},
]
PARAMETERS = {tool["function"]["name"]: tool["function"].get("parameters", record()) for tool in TOOLS}


def as_format(schema, strict=None):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema, "strict": strict}}


@pytest.fixture
def chat(client):
    return lambda **fields: client.chat.completions.create(model="tiny", messages=HI, **{"seed": 0} | fields)


def test_a_hundred_sampled_answers_validate(chat):
    endings = []
    for schema in SCHEMAS:
        for choice in chat(response_format=as_format(schema), n=10, max_tokens=150).choices:
            endings.append(choice.finish_reason)
            if choice.finish_reason != "length":
                jsonschema.validate(json.loads(choice.message.content), schema)
    print(f"{endings.count('stop')} validated, {endings.count('length')} ended with length")
    assert len(endings) == 100 and endings.count("stop") >= 80


def test_the_text_is_the_same_streamed_and_without_drafts(chat):
    fields = {"response_format": as_format(SCHEMAS[0])}
    text = chat(**fields).choices[0].message.content
    assert chat(extra_body={"draft_length": 0}, **fields).choices[0].message.content == text
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chat(stream=True, **fields)) == text


def test_the_clients_own_parsing(client):
    class Pet(pydantic.BaseModel):
        tame: bool
        legs: int = pydantic.Field(ge=0, le=8)

    response = client.chat.completions.parse(model="tiny", messages=HI, response_format=Pet)
    assert isinstance(response.choices[0].message.parsed, Pet)


@pytest.mark.parametrize("place", [{"schema": SCHEMAS[1]}, {"json_schema": {"schema": SCHEMAS[1]}}])
def test_a_schema_beside_json_object_is_enforced(chat, place):
    for choice in chat(response_format={"type": "json_object"} | place, n=3).choices:
        jsonschema.validate(json.loads(choice.message.content), SCHEMAS[1])


def test_a_json_schema_format_without_a_schema_gives_an_object(chat):
    choices = chat(response_format={"type": "json_schema", "json_schema": {"name": "a"}}, n=3, max_tokens=2).choices
    assert all(choice.message.content.startswith("{") for choice in choices)


@pytest.mark.parametrize("count", [2100, 10_000])
def test_thousands_of_choices(chat, count):
    words = [f"{index * 7919:x} is the label of class {index}" for index in range(count)]
    assert all(choice.message.content in words for choice in chat(extra_body={"guided_choice": words}, n=2).choices)


def test_a_tool_with_patterns_and_bounds_as_generators_write_them(chat):
    address = {"type": "string", "pattern": r"^(?!\.)[a-z.]+@[a-z]+$", "maxLength": 6}
    number = {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}
    schema = record(to=address, id=number, path=WORD | {"pattern": r"^[^\0]*$"})
    tools = [{"type": "function", "function": {"name": "send", "parameters": schema}}]
    for choice in chat(tools=tools, tool_choice="required", parallel_tool_calls=False, n=3).choices:
        jsonschema.validate(json.loads(choice.message.tool_calls[0].function.arguments), schema)


def test_json_object(chat, tiny_model):
    closers = dict.fromkeys(load_tokenizer(tiny_model).encode('"}').ids, 6)
    choices = chat(response_format={"type": "json_object"}, logit_bias=closers, n=4, max_tokens=300).choices
    assert {type(json.loads(choice.message.content)) for choice in choices if choice.finish_reason == "stop"} == {dict}


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_regex": r"\d{2}/\d{2} (am|天)"}, r"[0-9]{2}/[0-9]{2} (am|天)"),
        ({"structured_outputs": {"regex": "a\n[bc]"}}, "a\n[bc]"),
        ({"guided_choice": ["yes", 'a "no"\\', "🦜"]}, r'yes|a "no"\\|🦜'),
        ({"structured_outputs": {"choice": ["", "x"]}}, "x?"),
        ({"guided_json": json.dumps(DIGIT)}, r"-?\d"),
        ({"guided_grammar": 'root ::= "SELECT " name\nname ::= [a-z]{1,3} "s"'}, "SELECT [a-z]{1,3}s"),
        ({"structured_outputs": {"grammar": 'start: "SELECT " name\nname: "id" | /[0-9]/'}}, "SELECT (id|[0-9])"),
    ],
)
def test_regexes_choices_and_grammars(client, fields, pattern):
    for choice in client.completions.create(model="tiny", prompt="a", n=5, seed=0, extra_body=fields).choices:
        assert re.fullmatch(pattern, choice.text) and choice.finish_reason == "stop"


LENIENT = {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"response_format": as_format({"type": "nonsense"})}, "`type` at #"),
        ({"response_format": as_format({"$ref": "#/$defs/absent"})}, "leads nowhere"),
        ({"response_format": as_format({"$ref": "#"})}, "nothing fits it"),
        ({"response_format": as_format({"type": "integer", "minimum": 2, "maximum": 1})}, "greater than maximum"),
        ({"response_format": as_format(LENIENT, True)}, "`uniqueItems` at #"),
        ({"guided_json": "{"}, "not valid JSON"),
        ({"guided_json": multiples(16), "n": 2}, "`multipleOf` at #"),
        ({"guided_regex": "(a"}, "unclosed group"),
        ({"guided_regex": "(" * 20_000 + "a" + ")" * 20_000}, "nested"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "combined with guided_choice"),
        ({"ignore_eos": True, "guided_regex": "a"}, "combined with a constrained answer"),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_a_bad_constraint_is_a_400_that_names_its_field_and_cause(chat, fields, cause):
    with pytest.raises(openai.BadRequestError) as refused:
        chat(extra_body=fields, stream=True)
    assert refused.value.param == next(iter(fields)) and cause in refused.value.body["message"]


def test_required_and_named_tool_calls(chat):
    choices = chat(tools=TOOLS, tool_choice="required", n=30, max_tokens=400).choices
    calls = [
        call.function for choice in choices if choice.finish_reason != "length" for call in choice.message.tool_calls
    ]
    for call in calls:
        jsonschema.validate(json.loads(call.arguments), PARAMETERS[call.name])
    assert len({call.name for call in calls}) > 1 and all(choice.message.content is None for choice in choices)
    for choice in chat(tools=TOOLS, tool_choice={"type": "function", "function": {"name": "count"}}, n=3).choices:
        [call] = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name) == ("tool_calls", "count")
        jsonschema.validate(json.loads(call.function.arguments), PARAMETERS["count"])


def test_anthropic_client_on_a_real_cluster(cluster, client):
    with anthropic.Anthropic(base_url=cluster.url, api_key="none") as claude:
        fields = {"model": "tiny", "max_tokens": 12, "messages": HI}
        expected = client.chat.completions.create(temperature=0, **fields)
        message = claude.messages.create(extra_body={"temperature": 0}, **fields)
        assert message.content[0].text == expected.choices[0].message.content
        assert claude.messages.count_tokens(model="tiny", messages=HI).input_tokens == expected.usage.prompt_tokens

        tools = [{"name": "count", "input_schema": PARAMETERS["count"]}]
        forced = {"tools": tools, "tool_choice": {"type": "tool", "name": "count"}, "max_tokens": 100}
        with claude.messages.stream(**fields | forced) as stream:
            message = stream.get_final_message()
        assert message.stop_reason == "tool_use"
        jsonschema.validate(message.content[0].input, PARAMETERS["count"])
