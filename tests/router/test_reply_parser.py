import json

import pytest

from tests.support.replies import BEGIN, CALL, CLOSE, END, FORMATS, NS, SEP, THINK, form_of, parse
from twostroke.router.api.chat.reply_parser import ReplyForm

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
    (
        "deepseek_v32",
        '\n\n<｜DSML｜function_calls>\n<｜DSML｜invoke name="count">\n<｜DSML｜parameter name="n" string="false">7'
        '</｜DSML｜parameter>\n</｜DSML｜invoke>\n<｜DSML｜invoke name="ping">\n\n</｜DSML｜invoke>\n'
        "</｜DSML｜function_calls>",
    ),
    (
        "kimi_k2",
        '<|tool_calls_section_begin|><|tool_call_begin|>functions.count:0<|tool_call_argument_begin|>{"n": 7}'
        "<|tool_call_end|><|tool_call_begin|>functions.ping:1<|tool_call_argument_begin|>{}<|tool_call_end|>"
        "<|tool_calls_section_end|>",
    ),
    ("gemma4", "<|tool_call>call:count{n:7}<tool_call|><|tool_call>call:ping{}<tool_call|>"),
    (
        "minimax_m2",
        '\n<minimax:tool_call>\n<invoke name="count">\n<parameter name="n">7</parameter>\n</invoke>\n'
        '<invoke name="ping">\n</invoke>\n</minimax:tool_call>',
    ),
    (
        "minimax_m3",
        f'{NS}<tool_call>\n{NS}<invoke name="count">{NS}<n>7{NS}</n>{NS}</invoke>\n'
        f'{NS}<invoke name="ping">{NS}</invoke>\n{NS}</tool_call>',
    ),
]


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
