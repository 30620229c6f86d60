"""Calls that are nearly right: one that is returned has arguments that parse, and text that can't be made one stays."""

import json
import random
import re

import pytest
from pydantic_core import from_json

from tests.support.replies import (
    BEGIN,
    CALL,
    CLOSE,
    END,
    FORMATS,
    ROUTED_FORMATS,
    SCHEMAS,
    SEP,
    THINK,
    form_of,
    joined,
    parse,
    reasoning_of,
    thought,
)
from tests.support.scripted import scripted_router
from twostroke.router.api.chat.reply_parser import HELD_ARGUMENTS, ReplyParser
from twostroke.router.api.chat.scanner import Scanner

SEVEN, PING = ("count", {"n": 7}), ("ping", {})
LONG = "word " * (HELD_ARGUMENTS // 4)


def hermes(arguments):
    return f'<tool_call>\n{{"name": "count", "arguments": {arguments}}}\n</tool_call>'


def qwen(inside):
    return f"<tool_call>\n<function=count>\n{inside}\n</tool_call>"


def loaded(arguments):
    """As the strictest of clients reads them."""
    value = from_json(arguments, allow_inf_nan=False)
    assert isinstance(value, dict) and json.loads(json.dumps(value, allow_nan=False)) == json.loads(arguments)
    return value


def meaning(parts):
    """Each call as its name and its arguments, and the texts between."""
    items = []
    for (kind, text), (next_kind, next_text) in zip(parts, [*parts[1:], (None, None)], strict=False):
        if kind == "call":
            assert next_kind == "arguments"
            items.append((text, loaded(next_text)))
        elif kind != "arguments":
            items.append(text)
    return items


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ('{"s": "a\nb\tc\x00"}', {"s": "a\nb\tc\x00"}),
        (r'{"s": "\d+ C:\users it\'s \u00e9 \ud83e\udd9c"}', {"s": r"\d+ C:\users it's é 🦜"}),
        (r'{"s": "\ud83e \udd9c"}', {"s": "\ufffd \ufffd"}),
        ("{'s': 'a \"b\"', 'n': [True, False, None]}", {"s": 'a "b"', "n": [True, False, None]}),
        ('{"n": [1, 2,],\xa0}', {"n": [1, 2]}),
        ('{"n": [1, 2}', {"n": [1, 2]}),
        ('{"n": 7}}', {"n": 7}),
        ('{"n": 1e999}', {"n": "1e999"}),
        (r'"{\"s\": \"a\nb\"}"', {"s": "a\nb"}),
        *((nothing, {}) for nothing in ("null", '""', "")),
    ],
)
def test_slips_in_json_are_mended(arguments, expected):
    assert meaning(parse(form_of("hermes"), hermes(arguments) + "Done")) == [("count", expected), "Done"]


def test_valid_json_stays_as_it_was_written():
    arguments = '{ "n":7.50 ,\n "s":["\\u00e9\\/é", {}]}'
    assert parse(form_of("hermes"), hermes(arguments))[1] == ("arguments", arguments)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("hermes", '<tool_call>{"name": "count", "arguments": {"n": 7}</tool_call>Done', [SEVEN, "Done"]),
        ("hermes", '<tool_call>{"name": "count", "arguments": {"n": 7\n</tool_call>Done', [SEVEN, "Done"]),
        ("hermes", '<tool_call>{"name": "count", "arguments": {"n": 7<tool_call>{"name": "ping"', [SEVEN, PING]),
        ("hermes", '<tool_call>{"name": "count", "arguments": {"n": 7}}\n{"name": "ping"}</tool_call>', [SEVEN, PING]),
        ("hermes", '<tool_call>\n```json\n[{"name": "ping"}]\n```\n</tool_call>', [PING]),
        ("hermes", '<tool_call>{"name": "other", "arguments": {}}</tool_call>', [("other", {})]),
        ("hermes", 'Use <tool_call> so: <tool_call>{"name": "ping"}', ["Use <tool_call> so:", PING]),
        ("llama3_json", '{"name": "count", "parameters": {"n": 7', [SEVEN]),
        ("llama3_json", '{"name": "count", "parameters": {"n": 7}; {"name": "ping"}', [SEVEN, PING]),
        (
            "mistral",
            '[TOOL_CALLS][{"name": "count", "arguments": {"n": 7}, {"name": "ping"]Done',
            [SEVEN, PING, "Done"],
        ),
        ("mistral", '[TOOL_CALLS]count[ARGS]{"n": 7[TOOL_CALLS]ping[ARGS]', [SEVEN, PING]),
        ("mistral", '[TOOL_CALLS]count{"n": 7}', [SEVEN]),
        ("deepseek_v3", f'{BEGIN}{CALL}function{SEP}count\n```json\n{{"n": 7\n```{CLOSE}{END}Done', [SEVEN, "Done"]),
        ("deepseek_v3", f"{BEGIN}{CALL}function{SEP}ping\n```json\n```{CLOSE}{END}", [PING]),
        ("deepseek_v31", f"{BEGIN}{CALL}ping{SEP}{CLOSE}{END}Done", [PING, "Done"]),
        ("deepseek_v31", f'{BEGIN}{CALL}ping{CLOSE}{CALL}count{SEP}{{"n": 7{END}', [PING, SEVEN]),
        ("deepseek_v31", f"{CALL}ping{SEP}null{CLOSE}", [PING]),
        (
            "deepseek_v31",
            f"{BEGIN}{CALL}count{SEP}7!{CLOSE}{CALL}ping{SEP}{{}}",
            [f"{BEGIN}{CALL}count{SEP}7!{CLOSE}", PING],
        ),
        (
            "qwen3_coder",
            "So:\n<function=count>\n<parameter=n>\n7\n</parameter>\n</function>\nDone",
            ["So:", SEVEN, "Done"],
        ),
        ("qwen3_coder", "<function=ping>\n</function>\n</tool_call>", [PING]),
        (
            "qwen3_coder",
            qwen("<parameter=n>\n7\n<parameter=s>\na\n</function>") + "Done",
            [("count", {"n": 7, "s": "a"}), "Done"],
        ),
        ("qwen3_coder", qwen("<parameter=n>7<parameter=s>a</parameter></function>"), [("count", {"n": 7, "s": "a"})]),
        ("qwen3_coder", qwen("<parameter=n>\n7\n</parameter>") * 2, [SEVEN, SEVEN]),
        ("qwen3_coder", qwen("<parameter=n>\n7") * 2, [SEVEN, SEVEN]),
        (
            "qwen3_coder",
            qwen("<parameter=n>\n7\n</parameter>\n</function>\n<function=ping>\n</function>"),
            [SEVEN, PING],
        ),
        ("qwen3_coder", qwen("<parameter=n>\n7\n<function=ping>"), [SEVEN, PING]),
        ("qwen3_coder", "<function=count><parameter=n>7</parameter>\nDone", [SEVEN, "Done"]),
        ("qwen3_coder", qwen("<parameter=n>7</parameter>,<parameter=s>a</parameter>"), [("count", {"n": 7, "s": "a"})]),
        ("qwen3_coder", qwen('{"n": 7}\n</function>'), [SEVEN]),
        ("qwen3_coder", hermes('{"n": 7}'), [SEVEN]),
        (
            "glm45",
            "<tool_call>count<arg_key>n</arg_key><arg_value>7\n<arg_key>s</arg_key>a\n</tool_call>",
            [("count", {"n": 7, "s": "a"})],
        ),
        ("glm45", "<tool_call>count<arg_key>n</arg_key><arg_value>7</arg_value><tool_call>ping", [SEVEN, PING]),
        ("glm45", '<tool_call>count\n{"n": 7}\n</tool_call>', [SEVEN]),
    ],
)
def test_the_calls_that_were_meant(name, text, expected):
    assert meaning(parse(form_of(name), text)) == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(("hermes", hermes(bad)) for bad in ('{"n": seven}', '{"s": "say("hi")"}', '{"n": NaN}', '{"s": "a}', "[7]")),
        ("hermes", hermes('{"n": ' + "[" * 70)),
        ("hermes", hermes('"seven"')),
        ("hermes", '<tool_call>{"name": "count", "n": 7}</tool_call>'),
        ("hermes", '<tool_call>{"name": "count", "arguments": {"s": "a"}, "n": 7}</tool_call>'),
        ("hermes", '<tool_call>{"name": "<function name>", "arguments": {}}</tool_call>'),
        ("llama3_json", '{"name": "count", "description": "Counts", "parameters": {"type": "object"}}'),
        ("llama3_json", "<|python_tag|>print(7)"),
        ("glm45", "Put a call between <tool_call> and </tool_call>."),
        ("glm45", "Write <tool_call>, the name, and <arg_key> for each argument, then </tool_call>."),
        ("glm45", "<tool_call>name</tool_call>"),
        ("mistral", "It writes [TOOL_CALLS] and [ARGS]"),
        ("deepseek_v31", f"It writes {BEGIN}{CALL} and {SEP} in turn"),
        ("qwen3_coder", "<function=other>\n<parameter=n>\n7\n</parameter>\n</function>"),
        ("qwen3_coder", "Write <function=ping> to call it."),
    ],
)
def test_what_cannot_be_made_a_call_stays_content(name, text):
    assert parse(form_of(name), text) == [("content", text)]


@pytest.mark.parametrize("name", ["qwen3_coder", "glm45"])
def test_a_bare_string_may_hold_tags(name):
    text = "\n  <a><parameter=c> <parameter>b</parameter> <arg_value>d</arg_value> e\n</function>\n</tool_call>\n</a>\n"
    assert meaning(parse(form_of(name), FORMATS[name].write("count", {"s": text, "n": 7}))) == [
        ("count", {"s": text, "n": 7})
    ]


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "openai"])
def test_a_call_ends_the_reasoning(name):
    form, call = form_of(name, reasoning=THINK, starts_in_reasoning=True), FORMATS[name].write(*SEVEN)
    opener = FORMATS[name].opener
    call = opener + call.removeprefix(opener)
    parts = parse(form, f"Hm.\n{call}\n</think>\nDone")
    assert (parts[0], meaning(parts[1:-1]), parts[-1]) == (("reasoning", "Hm."), [SEVEN], ("content", "Done"))
    for musing in (f"Use {opener} now", f'Use {opener}{{"name": "co', f"Use {opener}"):
        parts = parse(form, f"{musing}</think>{call}")
        assert (parts[0], meaning(parts[1:])) == (("reasoning", musing), [SEVEN])


STRING, NULL = {"type": "string"}, {"type": "null"}


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"$ref": "#/$defs/Level"}, "1", "1"),
        ({"allOf": [{"$ref": "#/$defs/Level"}]}, "1", "1"),
        ({"anyOf": [{"$ref": "#/$defs/Level"}, NULL]}, "1", "1"),
        ({"anyOf": [{"$ref": "#/$defs/Level"}, NULL]}, "null", None),
        ({"$ref": "#/properties/other/anyOf/0"}, "true", "true"),
        ({"$ref": "#/properties/value"}, "1", 1),
        ({"const": "1"}, "1", "1"),
        ({"enum": [1, "many"]}, "1", 1),
        ({"enum": [1, "many"]}, "many", "many"),
        ({"type": "string", "description": 'not "null"'}, "null", "null"),
        ({"type": "string", "nullable": True}, "None", None),
        ({"type": ["string", "integer"]}, "1.10", "1.10"),
        ({"anyOf": [STRING, {"type": "array"}]}, '["a"]', ["a"]),
        ({"anyOf": [STRING, {"type": "array"}]}, "[1, 2", "[1, 2"),
        ({"type": "object"}, "{'a': True}", {"a": True}),
        ({"type": "boolean"}, "False", False),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": [{}], "enum": 3, "anyOf": 3, "$ref": 3}, "1", 1),
    ],
)
def test_the_schema_gives_a_bare_value_its_type(schema, text, expected):
    level = {"type": "string", "enum": ["1", "2"]}
    root = {"properties": {"value": schema, "other": {"anyOf": [STRING]}}, "$defs": {"Level": level}}
    for name in ("qwen3_coder", "glm45"):
        parts = joined(form_of(name, {"f": root}), [FORMATS[name].write("f", {"value": text})])
        assert repr(meaning(parts)) == repr([("f", {"value": expected})])


@pytest.mark.parametrize(
    "root",
    [{"additionalProperties": STRING}, {"$ref": "#/$defs/A", "$defs": {"A": {"properties": {"value": STRING}}}}],
)
def test_an_argument_that_is_declared_indirectly(root):
    parts = joined(form_of("glm45", {"f": root}), [FORMATS["glm45"].write("f", {"value": "1"})])
    assert meaning(parts) == [("f", {"value": "1"})]


@pytest.mark.parametrize("name", FORMATS)
def test_a_short_call_that_is_cut_is_whole_or_content(name):
    call = ("count", {"s": "rm -r /tmp/build", "n": 75})
    text = FORMATS[name].write(*call)
    for end in range(1, len(text) + 1):
        only_header = name == "openai" and text[:end].rstrip() in "<|channel|>commentary"
        allowed = [[text[:end]], [call], *[[]] * only_header]
        assert meaning(joined(form_of(name), [text[:end]], cut=True)) in allowed


@pytest.mark.parametrize("name", FORMATS)
def test_a_long_call_is_streamed_and_closed_where_it_breaks_off(name):
    parser, text = ReplyParser(form_of(name)), FORMATS[name].write("count", {"n": 7, "s": LONG + "§"})
    assert parser.feed(text.partition("§")[0]) == [("call", "count"), ("arguments", f'{{"n": 7, "s": "{LONG}')]
    assert parser.feed("", last=True, cut=True) == [("arguments", '"}')]
    assert not parser.awaits_results


def test_the_rest_of_a_long_malformed_call_is_content():
    parts = parse(form_of("hermes"), hermes(f'{{"s": "{LONG}", "n": [seven]}}'))
    assert meaning(parts) == [("count", {"s": LONG, "n": []}), "seven]}}\n</tool_call>"]


SCRAPS = [
    *"\"'\\{}[],:;<> \n\x00é🦜",
    "\\u",
    "\\ud83e",
    "null",
    "1e999",
    "-",
    "```",
    *THINK.marks,
    "<parameter=s>",
    LONG,
]


def random_value(rng, depth=0):
    match rng.randrange(4 if depth < 2 else 2):
        case 0:
            return rng.choice([None, True, 0, -12, 2.5e-7])
        case 1:
            return "".join(rng.choices([scrap for scrap in SCRAPS if scrap != "<parameter=s>"], k=rng.randrange(5)))
        case 2:
            return [random_value(rng, depth + 1) for _ in range(rng.randrange(3))]
    return {key: random_value(rng, depth + 1) for key in rng.sample("abc", rng.randrange(3))}


def random_reply(rng, name):
    """A well-formed reply, and its calls."""
    arguments = [{"s": str(random_value(rng)), "other": [random_value(rng)], "n": 7} for _ in range(rng.randint(1, 2))]
    calls = [rng.choice([("count", each), ("count", each), PING]) for each in arguments]
    return rng.choice(["", thought(name)]) + "\n".join(FORMATS[name].write(*call) for call in calls), calls


def damage(rng, name, text):
    for _ in range(rng.randrange(4)):
        start = rng.randrange(len(text) + 1)
        end = start + rng.choice([0, 0, 1, 1, rng.randrange(30)])
        text = text[:start] + rng.choice(["", rng.choice(SCRAPS), rng.choice(FORMATS[name].marks())]) + text[end:]
    return text[: rng.randrange(len(text) + 1)] if rng.random() < 0.3 else text


def split(rng, text):
    cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randint(1, 12)))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


@pytest.mark.parametrize("rounds", [150, pytest.param(3000, marks=pytest.mark.long)])
@pytest.mark.parametrize("name", FORMATS)
def test_calls_that_are_cut_corrupted_and_split(name, rounds):
    rng, with_calls, tags = random.Random(name), 0, reasoning_of(name)
    for _ in range(rounds):
        form = form_of(name, reasoning=tags)
        text, calls = random_reply(rng, name)
        assert [item for item in meaning(joined(form, split(rng, text))) if item != "Hm."] == calls, text

        text, cut = damage(rng, name, text), rng.random() < 0.5
        form = form_of(name, reasoning=tags, single_call=rng.random() < 0.2, starts_in_reasoning=rng.random() < 0.1)
        whole = joined(form, [text], cut)
        assert joined(form, [*text, ""], cut) == joined(form, split(rng, text), cut) == whole, text
        items = meaning(whole)
        if not all(isinstance(item, str) for item in items):
            with_calls += 1
        elif name == "openai":
            kept = iter("".join(items))
            assert all(letter in kept for letter in without_headers(text)), text
        else:
            assert without_reasoning_tags("".join(items)) == without_reasoning_tags(text)
    assert rounds * 0.3 < with_calls < rounds * 0.9


def without_reasoning_tags(text):
    """Letter by letter, since damage can put one tag inside another."""
    return re.sub(r"[\s</>think]", "", text)


def without_headers(text):
    """All of Harmony's text that must stay, in its order."""
    header = r"<\|(start|channel)\|>((?!to=).)*?(<\|message\|>|$)"
    return re.sub(rf"(?s){header}|<\|end\|>|\s", "", text)


def from_openai(choice):
    message = choice.message
    calls = [(call.function.name, loaded(call.function.arguments)) for call in message.tool_calls or ()]
    return message.content or "", calls, choice.finish_reason


def from_anthropic(message):
    text = "".join(block.text for block in message.content if block.type == "text")
    calls = [(block.name, block.input) for block in message.content if block.type == "tool_use"]
    return text, calls, {"tool_use": "tool_calls", "max_tokens": "length", "end_turn": "stop"}[message.stop_reason]


@pytest.mark.parametrize("name", ROUTED_FORMATS)
def test_both_clients_get_the_same_calls_streamed_and_not(name, byte_level, thinking_template):
    rng, endings = random.Random(name), set()
    functions = [{"type": "function", "function": {"name": n, "parameters": s}} for n, s in SCHEMAS.items()]
    tools = [{"name": n, "input_schema": s} for n, s in SCHEMAS.items()]
    with scripted_router(byte_level, chat_template=str(thinking_template), tool_call_parser=name) as scripted:
        for turn in range(8):
            text = random_reply(rng, name)[0]
            tokens = scripted.model.encode(damage(rng, name, text) if turn % 2 else text, "script", False)
            scripted.script = [piece for piece in split(rng, tokens) if piece]
            limit = rng.randint(1, len(tokens) + 1) if turn % 3 == 0 else 4000
            fields = {"model": "scripted", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": limit}

            whole = from_openai(scripted.openai.chat.completions.create(tools=functions, **fields).choices[0])
            with scripted.openai.chat.completions.stream(tools=functions, **fields) as stream:
                assert from_openai(stream.until_done().current_completion_snapshot.choices[0]) == whole
            assert from_anthropic(scripted.anthropic.messages.create(tools=tools, **fields)) == whole
            with scripted.anthropic.messages.stream(tools=tools, **fields) as stream:
                assert from_anthropic(stream.get_final_message()) == whole
            endings.add(whole[2])
    assert endings >= {"tool_calls", "length"}


@pytest.mark.parametrize("name", FORMATS)
def test_no_character_is_read_more_than_a_few_times(name, monkeypatch):
    """Nor does a step search or copy more than a short stretch, so time is linear."""
    take, read = Scanner.take, []

    def counted(scanner, length):
        assert len(scanner.text) < 1000
        read.append(len(taken := take(scanner, length)))
        return taken

    monkeypatch.setattr(Scanner, "take", counted)
    call = FORMATS[name].write("count", {"s": "§"})
    start = call.partition("§")[0]
    for repeated in (call, start, " ", "\\", *FORMATS[name].marks(), "<function=count><parameter=x>1</function>"):
        for lead in ("", start, reasoning_of(name).opening):
            text = lead + repeated * (1500 // len(repeated))
            read.clear()
            joined(form_of(name, reasoning=reasoning_of(name)), [text])
            assert sum(read) < 6 * len(text), (lead, repeated)


def test_harmony_s_end_marks_are_text_where_no_header_follows():
    thinks = "<|channel|>analysis<|message|>Phi has <|end|> for it<|end|>"
    text = f"{thinks}<|start|>assistant<|channel|>final<|message|>`<|call|>` stops it<|end|>\n"
    parts = parse(form_of("openai", reasoning=reasoning_of("openai")), text)
    assert parts == [("reasoning", "Phi has <|end|> for it"), ("content", "`<|call|>` stops it")]
