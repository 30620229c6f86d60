import json
import random

import pytest

from twostroke.router.api.chat.reply_parser import ReasoningTags, ReplyForm, ReplyParser
from twostroke.router.api.chat.tool_formats import TOOL_FORMATS

FORMATS = {tool_format.name: tool_format for tool_format in TOOL_FORMATS}
THINK = ReasoningTags("<think>", "</think>")
SCHEMAS = {"count": {"properties": {"n": {"type": "integer"}, "s": {"type": "string"}}}, "ping": {}}
BEGIN, END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
CALL, SEP, CLOSE = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"

# count({"n": 7}) and ping({}), as each family's published template writes them.
TWO_CALLS = [
    (
        "hermes",
        '<tool_call>\n{"name": "count", "arguments": {"n": 7}}\n</tool_call>\n'
        '<tool_call>\n{"name": "ping"}</tool_call>',
    ),
    ("llama3_json", '{"name": "count", "parameters": {"n": 7}}; {"name": "ping", "parameters": {}}'),
    ("llama3_json", '<|python_tag|>{"type": "function", "name": "count", "parameters": {"n": 7}}\n{"name": "ping"}'),
    ("mistral", '[TOOL_CALLS] [{"name": "count", "arguments": {"n": 7}, "id": "abc"}, {"name": "ping"}]'),
    ("mistral", '[TOOL_CALLS]count[CALL_ID]abcdefghi[ARGS]{"n": 7}[TOOL_CALLS]ping[ARGS]{}'),
    (
        "deepseek_v3",
        f'{BEGIN}{CALL}function{SEP}count\n```json\n{{"n": 7}}\n```{CLOSE}\n'
        f"{CALL}function{SEP}ping\n```json\n{{}}\n```{CLOSE}{END}",
    ),
    ("deepseek_v31", f'{BEGIN}{CALL}count{SEP}{{"n": 7}}{CLOSE}{CALL}ping{SEP}{{}}{CLOSE}{END}'),
    (
        "glm45",
        "\n<tool_call>count\n<arg_key>n</arg_key>\n<arg_value>7</arg_value>\n</tool_call>\n<tool_call>ping\n</tool_call>",
    ),
    (
        "qwen3_coder",
        "<tool_call>\n<function=count>\n<parameter=n>\n7\n</parameter>\n</function>\n</tool_call>\n"
        "<tool_call>\n<function=ping>\n</function>\n</tool_call>",
    ),
]


def form_of(name, **more):
    return ReplyForm(tool_format=FORMATS[name], bare_calls=FORMATS[name].bare, schemas=SCHEMAS, **more)


def joined(form, pieces):
    parser, parts = ReplyParser(form), []
    for index, piece in enumerate(pieces):
        for kind, text in parser.feed(piece, last=index == len(pieces) - 1):
            if parts and parts[-1][0] == kind != "call":
                text = parts.pop()[1] + text
            parts.append((kind, text))
    return parts


def parse(form, text):
    """The parts of the whole text, after checking that every way to split it gives the same."""
    whole = joined(form, [text])
    for pieces in ([*text, ""], *([text[:cut], text[cut:]] for cut in range(len(text) + 1))):
        assert joined(form, pieces) == whole, pieces
    return whole


@pytest.mark.parametrize(("name", "text"), TWO_CALLS)
def test_calls_split_at_every_position(name, text):
    calls = [("call", "count"), ("arguments", '{"n": 7}'), ("call", "ping"), ("arguments", "{}")]
    assert parse(form_of(name), text) == calls
    assert parse(form_of(name, single_call=True), text) == calls[:2]
    assert parse(form_of(name, reasoning=THINK), f"<think>\nHm.\n</think>\n\n{text}") == [("reasoning", "Hm."), *calls]


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_reads_what_it_writes(name):
    arguments = {"n": 7, "s": "12", "other": ['} "</tool_call>" \\', {"天": None}], "text": "a\n b"}
    (_, called), (_, text) = parse(form_of(name), FORMATS[name].write("count", arguments))
    assert (called, json.loads(text)) == ("count", arguments)


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        (
            'Sure.\n<tool_call>{"arguments": {"n": 7}, "name": "count"}</tool_call>\nDone. ',
            [("content", "Sure."), ("call", "count"), ("arguments", '{"n": 7}'), ("content", "Done. ")],
        ),
        (r'<tool_call>{"name": "count", "arguments": "{\"n\": 7}"}', [("call", "count"), ("arguments", '{"n": 7}')]),
        ('<tool_call>{"name": "count", "arguments": {"n', [("call", "count"), ("arguments", '{"n')]),
    ],
)
def test_irregular_calls(text, parts):
    assert parse(form_of("hermes"), text) == parts


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    "text",
    [" a < b \n", "Use <tool_call> tags", '<tool_call>{"na', "<tool", '{"name": "Ada", "age": 36} ', "[TOOL_CALLS]"],
)
def test_what_is_no_call_stays_content(name, text):
    assert parse(form_of(name), text) == [("content", text)]


@pytest.mark.parametrize(
    ("opened", "text", "parts"),
    [
        (False, "\n<think>\na\n\nb\n</think>\n\nc", [("reasoning", "a\n\nb"), ("content", "c")]),
        (True, "a</think>b</think>", [("reasoning", "a"), ("content", "b</think>")]),
        (True, "cut short </thi", [("reasoning", "cut short </thi")]),
        (False, " a <think>b</think>", [("content", " a <think>b</think>")]),
        (False, "<think>\n\n</think>\n\nc", [("content", "c")]),
    ],
)
def test_reasoning(opened, text, parts):
    assert parse(ReplyForm(reasoning=THINK, starts_in_reasoning=opened), text) == parts


@pytest.mark.parametrize(("name", "text"), TWO_CALLS)
def test_damaged_calls_read_the_same_however_they_are_split(name, text):
    rng = random.Random(0)
    for _ in range(300):
        start, end = sorted(rng.sample(range(len(text)), 2))
        damaged = text[:start] + rng.choice(["", '"', "\\", "}", "]", ",", " ", text]) + text[end:]
        form = form_of(name, reasoning=THINK)
        assert joined(form, [*damaged, ""]) == joined(form, [damaged]), damaged


def test_arguments_stream_before_the_call_ends():
    parser = ReplyParser(form_of("hermes"))
    assert parser.feed('<tool_call>{"name": "count", "arguments": {"s": "ab') == [
        ("call", "count"),
        ("arguments", '{"s": "ab'),
    ]
