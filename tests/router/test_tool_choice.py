"""Which calls a reply may hold: `tool_choice`, `strict`, custom tools and the legacy fields."""

import json
import random
import re
import shutil

import jsonschema
import numpy as np
import openai
import pytest
from tokenizers import Tokenizer

from tests.support.grammars import record
from tests.support.replies import (
    FORMATS,
    NS,
    ROUTED_FORMATS,
    SPECIAL_MARKS,
    grammar_allows,
    grammar_matcher,
    said,
    thought,
)
from tests.support.scripted import scripted_router

HI = [{"role": "user", "content": "Hi"}]
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}


def function(name, parameters=None, **more):
    return {"type": "function", "function": {"name": name, **more} | ({"parameters": parameters} if parameters else {})}


def custom(name, syntax=None, definition=None):
    grammar = {"type": "grammar", "grammar": {"syntax": syntax, "definition": definition}}
    return {"type": "custom", "custom": {"name": name, "format": grammar if syntax else {"type": "text"}}}


def allowed(mode, *tools):
    listed = [{"type": tool["type"], tool["type"]: {"name": tool[tool["type"]]["name"]}} for tool in tools]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": listed}}


COUNT, PING = function("count", record(n=DIGIT)), function("ping")
STRICT_COUNT = function("count", record(n=DIGIT), strict=True)
NOTE = function(
    "note",
    record(
        text={"type": "string", "title": "Text"},
        level={"anyOf": [{"$ref": "#/$defs/Level"}, {"type": "null"}]},
        digits={"type": "array", "items": {"$ref": "#/$defs/Digit"}, "maxItems": 2},
    )
    | {"$defs": {"Level": {"type": "string", "enum": ["1", "very high"]}, "Digit": DIGIT}, "required": ["text"]},
    strict=True,
)
CODE = function("code", record(code={"type": "string", "pattern": "^[A-Z]{2}$"}), strict=True)
SHELL, TIME = custom("shell"), custom("time", "regex", r'\d\d:\d\d "(am|pm)"')
PATCH = custom(
    "patch", "lark", 'start: "Begin\\n" line+ "End" // a comment }\nline: "+" /[a-z"<]+/ LF\n%import common.LF'
)
INPUTS = {"shell": r"(?s).*", "time": r'\d\d:\d\d "(am|pm)"', "patch": r'Begin\n(\+[a-z"<]+\n)+End'}
write = FORMATS["hermes"].write


@pytest.fixture(scope="module")
def scripted(byte_level, thinking_template):
    with scripted_router(byte_level, chat_template=str(thinking_template), tool_call_parser="hermes") as router:
        yield router


def summary(choice):
    calls = [
        (call["custom"]["name"], call["custom"]["input"])
        if call["type"] == "custom"
        else (call["function"]["name"], json.loads(call["function"]["arguments"]))
        for call in choice.message.to_dict(warnings=False).get("tool_calls") or ()
    ]
    return choice.message.content or None, calls, choice.finish_reason


def streamed(scripted, **fields):
    """The client's own type for a chunk knows no custom calls, so this one doesn't validate, as by default."""
    client = openai.OpenAI(base_url=f"{scripted.url}/v1", api_key="none")
    with client, client.chat.completions.stream(model="scripted", messages=HI, **fields) as stream:
        return stream.until_done().current_completion_snapshot.choices[0]


def answer(scripted, text, **fields):
    scripted.script = [text[at : at + 7] for at in range(0, len(text), 7)]
    whole = summary(scripted.chat(**fields).choices[0])
    assert summary(streamed(scripted, **fields)) == whole
    return whole


def test_none_after_a_tool_result_gives_a_plain_answer(byte_level):
    call = {"id": "1", "type": "function", "function": {"name": "count", "arguments": '{"n": 7}'}}
    history = [
        *HI,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Seven"},
    ]
    with scripted_router(byte_level) as scripted:
        scripted.chat(history, tools=[COUNT, PING])
        assert "ping" in scripted.prompt
        scripted.chat(history, tools=[COUNT, PING], tool_choice="none")
        assert "ping" not in scripted.prompt and '{"n": 7}' in scripted.prompt and "Seven" in scripted.prompt
        assert grammar_allows(scripted, "It is <b>seven</b>.") and not grammar_allows(
            scripted, write("count", {"n": 7})
        )

        assert not grammar_allows(scripted, 'So: <tool_call name="count">')

        scripted.chat(tools=[COUNT], tool_choice="none")
        assert scripted.requests[0].params.grammar is None
        fields = {"model": "scripted", "messages": HI, "tool_choice": {"type": "none"}}
        fields["tools"] = [{"name": "ping", "input_schema": {"type": "object"}}]
        scripted.anthropic.messages.create(max_tokens=9, **fields)
        assert "ping" not in scripted.prompt
        assert scripted.anthropic.messages.count_tokens(**fields).input_tokens == len(scripted.requests[0].prompt)


@pytest.mark.parametrize("choice", ["auto", "none"])
def test_tokenize_gives_the_prompt_of_that_choice(scripted, choice):
    scripted.chat(tools=[COUNT], tool_choice=choice)
    body = {"messages": HI, "tools": [COUNT], "tool_choice": choice}
    assert scripted.openai.post(f"{scripted.url}/tokenize", body=body, cast_to=object)["tokens"] == (
        scripted.requests[0].prompt
    )


@pytest.fixture(scope="module")
def marked_folder(byte_level, tmp_path_factory):
    """A tokenizer with tokens for the marks that real ones have them for, and one with none."""

    def made(with_tokens):
        folder = shutil.copytree(byte_level, tmp_path_factory.mktemp("marks"), dirs_exist_ok=True)
        text = (folder / "tokenizer.json").read_text()
        if not with_tokens:
            text = re.sub(r'"(<\S*tool\S*>|\[TOOL_CALLS\]|\[ARGS\]|<\|python_tag\|>)"', r'"<\1>"', text)
        tokenizer = Tokenizer.from_str(text)
        if with_tokens:
            tokenizer.add_tokens(sorted({mark for name in ("glm45", "deepseek_v3") for mark in FORMATS[name].marks()}))
            tokenizer.add_special_tokens(SPECIAL_MARKS)
        tokenizer.save(str(folder / "tokenizer.json"))
        config = json.loads((folder / "config.json").read_text())
        config |= {"vocab_size": tokenizer.get_vocab_size(), "max_position_embeddings": 32768}
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    return {"tokens": made(True), "spelled": made(False)}


# Liked enough that nested arguments come to an end
OWN_ENDINGS = {
    **{name: [">", "</｜DSML｜parameter>", "</｜DSML｜invoke>"] for name in ("deepseek_v32", "deepseek_v4")},
    "minimax_m2": [">", "</invoke>"],
    "minimax_m3": [">", "</invoke>", f"{NS}</", f"{NS}</invoke>"],
    "gemma4": [":", '<|"|>'],
}


def random_answer(scripted, rng, start):
    """Tokens that the request's grammar allows: `start`, and then by chance, with a liking for marks and the end."""
    model, matcher = scripted.model, grammar_matcher(scripted)
    tokens = model.encode(start, "start", False)
    assert matcher.consume_tokens(tokens), start
    endings = [
        '"',
        "}",
        "]",
        "End",
        "\n",
        "</parameter>",
        "</arg_value>",
        "</function>",
        "</tool_call>",
        "</tool_input>",
    ]
    endings += OWN_ENDINGS.get(model.settings.tool_call_parser, []) * 5
    liked = [model.encode(text, "text", False) for text in endings]
    while not (matcher.is_accepting() and (matcher.is_stopped() or rng.random() < 0.3)):
        step = rng.choice(liked)
        if rng.random() < 0.3 or matcher.validate_tokens(step) < len(step):
            mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            step = [int(rng.choice(np.flatnonzero(mask)))]
        assert matcher.consume_tokens(step), matcher.get_error()
        tokens += step
    return tokens


@pytest.mark.parametrize("rounds", [1, pytest.param(15, marks=pytest.mark.long)])
@pytest.mark.parametrize("marks", ["tokens", "spelled"])
@pytest.mark.parametrize("name", ROUTED_FORMATS)
def test_under_auto_a_call_that_starts_fits_its_tool(name, marks, rounds, marked_folder, thinking_template):
    tools, tool_format = [STRICT_COUNT, NOTE, CODE, PING, SHELL, TIME, PATCH], FORMATS[name]
    schemas = {tool["function"]["name"]: tool["function"].get("parameters", {}) for tool in tools[:4]}
    with scripted_router(marked_folder[marks], chat_template=str(thinking_template), tool_call_parser=name) as scripted:
        scripted.chat(tools=tools)
        note = tool_format.write("note", {"text": 'a <b> "c"\nd', "level": "1", "digits": [1, 2]})
        own = [tool_format.write("count", {"n": 7}), tool_format.write("ping", {"any": "thing"}), note]
        prose = [said(name, text) for text in ("", "No <b>call</b>.", '{"name": "Ada"}')]
        for text in (*prose, *own, thought(name) + note):
            assert grammar_allows(scripted, text), text
        if not tool_format.bare and name != "openai":
            assert grammar_allows(scripted, f"First:\n{own[0]}\n{note}\nDone.")
        for call in (
            ("count", {"n": 12}),
            ("count", {}),
            ("note", {"text": "", "level": "2"}),
            ("code", {"code": "a"}),
        ):
            assert not grammar_allows(scripted, tool_format.write(*call)), call

        rng = random.Random(name + marks)
        for called in [*schemas, *INPUTS] * rounds:
            start = re.match(f'(?s).*?{called}"?', tool_format.write(called, {}))[0]
            scripted.script = [random_answer(scripted, rng, start)]
            _, calls, finish = summary(scripted.chat(tools=tools).choices[0])
            assert calls[:1] and (calls[0][0], finish) == (called, "tool_calls"), scripted.model.decode(
                scripted.script[0]
            )
            for tool, given in calls:
                if tool in INPUTS:
                    assert re.fullmatch(INPUTS[tool], given)
                else:
                    jsonschema.validate(given, schemas[tool])


def test_no_spelling_of_a_bare_call_escapes_the_grammar(marked_folder):
    with scripted_router(marked_folder["tokens"], tool_call_parser="llama3_json") as scripted:
        for others in (0, 511):
            scripted.chat(tools=[STRICT_COUNT, *(function(f"tool_number_{index}") for index in range(others))])
            for start, end in [
                ('{"name":"count","parameters":', "}"),
                ("\n{'name': 'count', 'arguments': ", "}"),
                ('{"id": 1, "name": "count", "parameters": ', "}"),
                ('{"parameters": ', ', "name": "count"}'),
            ]:
                assert not grammar_allows(scripted, start + '{"n": 12}' + end)
            assert grammar_allows(scripted, '{"name":"count","parameters":{"n": 7}}')
            assert grammar_allows(scripted, '{"name": "Ada"}') == (not others)  # too many names to tell it from

        scripted.chat([*HI, {"role": "tool", "content": "7"}], tools=[COUNT], tool_choice="none")
        assert grammar_allows(scripted, "<b>7</b> {}") and not grammar_allows(scripted, '{"name": "count"}')


def test_tools_that_are_not_strict_need_no_grammar(scripted):
    scripted.chat(tools=[COUNT, SHELL])
    assert scripted.requests[0].params.grammar is None
    scripted.chat(tools=[STRICT_COUNT], max_tokens=2, extra_body={"ignore_eos": True})
    assert scripted.requests[0].params.grammar is None


def test_anthropics_strict_tools(scripted):
    scripted.script = ["On it.", write("count", {"n": 7})]
    tools = [{"name": "count", "input_schema": record(n=DIGIT), "strict": True}]
    message = scripted.anthropic.messages.create(model="scripted", max_tokens=99, messages=HI, tools=tools)
    assert (message.content[0].text, message.content[1].input, message.stop_reason) == ("On it.", {"n": 7}, "tool_use")
    assert grammar_allows(scripted, "".join(scripted.script)) and not grammar_allows(
        scripted, write("count", {"n": 12})
    )


def test_allowed_tools(byte_level):
    with scripted_router(byte_level) as scripted:
        tools, seven = [COUNT, PING, SHELL], write("count", {"n": 7})
        scripted.chat(tools=tools)
        prompt = scripted.prompt

        fields = {"tools": tools, "tool_choice": allowed("auto", COUNT, SHELL)}
        assert answer(scripted, seven, **fields) == (None, [("count", {"n": 7})], "tool_calls")
        assert answer(scripted, write("ping", {}), **fields) == (write("ping", {}), [], "stop")
        assert [grammar_allows(scripted, text) for text in ("No", seven, write("ping", {}))] == [True, True, False]
        assert scripted.prompt == prompt

        scripted.chat(tools=tools, tool_choice=allowed("auto"))
        assert [grammar_allows(scripted, text) for text in ("No", seven)] == [True, False]

        scripted.chat(tools=tools, tool_choice=allowed("required", PING))
        texts = ("No", '[{"name": "ping", "arguments": {}}]', '[{"name": "count", "arguments": {"n": 7}}]')
        assert [grammar_allows(scripted, text) for text in texts] == [False, True, False]
        assert scripted.prompt == prompt


@pytest.mark.parametrize("parallel", [True, False])
def test_parallel_tool_calls(scripted, parallel):
    call, fields = '{"name": "count", "arguments": {"n": 7}}', {"parallel_tool_calls": parallel}
    twice = write("count", {"n": 7}) * 2
    assert answer(scripted, twice, tools=[COUNT], **fields)[1] == [("count", {"n": 7})] * (1 + parallel)
    scripted.chat(tools=[STRICT_COUNT], **fields)
    assert grammar_allows(scripted, write("count", {"n": 7})) and grammar_allows(scripted, twice) == parallel
    for choice in ("required", allowed("required", COUNT)):
        scripted.chat(tools=[COUNT], tool_choice=choice, **fields)
        assert (grammar_allows(scripted, f"[{call}, {call}]"), grammar_allows(scripted, call)) == (
            parallel,
            not parallel,
        )


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"input": 'echo "é"\n' * 40}, 'echo "é"\n' * 40),
        ({"command": "ls"}, "ls"),
        ({"shell": "sh", "input": "ls"}, "ls"),
        ({"a": 1, "b": 2}, '{"a": 1, "b": 2}'),
        ("ls", "ls"),
        ({}, ""),
    ],
)
def test_a_custom_tools_input(scripted, arguments, expected):
    text = write("shell", arguments) + write("ping", {})
    assert answer(scripted, text, tools=[SHELL, PING]) == (None, [("shell", expected), ("ping", {})], "tool_calls")


def test_a_custom_call_goes_back_into_the_conversation(byte_level):
    with scripted_router(byte_level) as scripted:
        scripted.script = [write("shell", {"input": "ls -l"})]
        message = scripted.chat(tools=[SHELL]).choices[0].message
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "total 0"}
        scripted.chat([*HI, message, result], tools=[SHELL, TIME])
        assert scripted.script[0] in scripted.prompt and "total 0" in scripted.prompt and "(am|pm)" in scripted.prompt


def test_a_forced_call_is_streamed_from_its_start(scripted):
    scripted.script = ['{"name": "shell", "arguments": {"input": "l', "s", '"}}']
    with openai.OpenAI(base_url=f"{scripted.url}/v1", api_key="none") as client:
        choice = {"type": "custom", "custom": {"name": "shell"}}
        chunks = client.chat.completions.create(
            model="scripted", messages=HI, tools=[SHELL], tool_choice=choice, stream=True
        )
        calls = [call.custom for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert calls == [{"name": "shell", "input": "l"}, {"input": "s"}]


def test_legacy_functions(scripted):
    scripted.script = list(write("count", {"n": 7}) * 2)
    fields = {"functions": [COUNT["function"], PING["function"]]}
    for choice in (scripted.chat(**fields).choices[0], streamed(scripted, **fields)):
        call = choice.message.function_call
        assert (call.name, call.arguments, choice.finish_reason) == ("count", '{"n": 7}', "function_call")
        assert not choice.message.tool_calls
    scripted.script = ['{"name": "ping", "arguments": {}}']
    assert scripted.chat(function_call={"name": "ping"}, **fields).choices[0].message.function_call.name == "ping"
    assert grammar_allows(scripted, scripted.script[0]) and not grammar_allows(scripted, "No")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tools": [COUNT], "tool_choice": allowed("auto", PING)}, "'ping' is not among the tools"),
        ({"tools": [COUNT], "tool_choice": allowed("required")}, "at least one tool"),
        ({"tools": [COUNT], "tool_choice": {"type": "other"}}, "tool_choice: its type must be one of"),
        ({"tools": [COUNT, custom("count")]}, "both a function and a custom tool"),
        ({"tools": [{"type": "web_search"}]}, "tools[0]: its type must be one of function, custom"),
        ({"tools": [{"type": "custom"}]}, "tools[0].custom: Field required"),
        ({"tools": [custom("a", "peg", "")]}, "tools[0].custom.format.grammar.syntax"),
        ({"tools": [custom("a", "ebnf", "")]}, "needs a rule named root"),
        ({"tools": [custom("a", "lark", "start: absent")]}, "absent"),
        ({"tools": [custom("a", "regex", "(")]}, "tools"),
        ({"tools": [function("f", record(a={"type": "array", "uniqueItems": True}), strict=True)]}, "uniqueItems"),
    ],
)
def test_refusals(scripted, fields, message):
    with pytest.raises(openai.BadRequestError) as refusal:
        scripted.chat(**fields)
    assert message in refusal.value.body["message"]


def test_on_a_real_cluster(client):
    """Its model has random weights, so the grammar makes all the order."""
    fields = {"model": "tiny", "messages": HI, "seed": 0, "n": 4, "max_tokens": 300}
    for choice in client.chat.completions.create(tools=[TIME], tool_choice="required", **fields).choices:
        _, [(_, given)], finish = summary(choice)
        assert re.fullmatch(INPUTS["time"], given) and finish == "tool_calls"
    for choice in client.chat.completions.create(tools=[STRICT_COUNT], **fields | {"max_tokens": 20}).choices:
        assert choice.message.content and not choice.message.tool_calls
