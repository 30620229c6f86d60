"""DSML, Harmony, Kimi's, Gemma 4's and MiniMax's formats, with the marks as special tokens and as text."""

import json
import re
import shutil
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from tests.support.conversations import ASK, agent, calls, chat_format, our_prompt, result
from tests.support.grammars import record
from tests.support.replies import FORMATS, NS, SPECIAL_MARKS, form_of, grammar_allows, joined, parse, reasoning_of
from tests.support.scripted import scripted_router
from twostroke.cluster.errors import UserError
from twostroke.cluster.settings import Settings
from twostroke.router.api.body import validate
from twostroke.router.api.chat.format import ChatFormat
from twostroke.router.api.chat.prompt import prepare_chat
from twostroke.router.api.chat.protocol import ChatRequest
from twostroke.router.api.chat.reply_parser import ReplyForm
from twostroke.router.api.served_model import ServedModel
from twostroke.text.detokenizer import Detokenizer
from twostroke.text.templates import shipped_templates

TRL = Path(__file__).parents[2] / "build/trl/trl/chat_templates"
HI = [{"role": "user", "content": "Hi"}]

# trl has none of Kimi's or MiniMax's templates. These are cut down to the shape in which those write a turn.
SKETCH = """\
{{ tools | tojson if tools }}
{% for m in messages %}
[{{ m.role }} {{ m.tool_call_id }}]REASONING{{ m.content }}
{%- if m.tool_calls %}CALLS{% endif %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}[assistant ]START{% endif %}"""


def sketch(calls, reasoning, start):
    return SKETCH.replace("CALLS", calls).replace("REASONING", reasoning).replace("START", start)


THINKS = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
KIMI = sketch(
    "<|tool_calls_section_begin|>{% for c in m.tool_calls %}<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>"
    "{{ c.function.arguments | tojson }}<|tool_call_end|>{% endfor %}<|tool_calls_section_end|>",
    THINKS,
    "<think>",
)
M2 = sketch(
    '<minimax:tool_call>\n{% for c in m.tool_calls %}<invoke name="{{ c.function.name }}">\n'
    '{% for k, v in c.function.arguments.items() %}<parameter name="{{ k }}">{{ v if v is string else v | tojson }}'
    "</parameter>\n{% endfor %}</invoke>\n{% endfor %}</minimax:tool_call>",
    THINKS,
    "<think>",
)
M3 = (
    "{% macro xml(v) %}{% if v is mapping %}{% for k in v %}^<{{ k }}>{{ xml(v[k]) }}^</{{ k }}>{% endfor %}"
    "{% elif v is string %}{{ v }}{% elif v is iterable %}{% for i in v %}^<item>{{ xml(i) }}^</item>{% endfor %}"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
    + sketch(
        '^<tool_call>\n{% for c in m.tool_calls %}^<invoke name="{{ c.function.name }}">'
        "{{ xml(c.function.arguments) }}^</invoke>\n{% endfor %}^</tool_call>",
        THINKS.replace("think>", "mm:think>"),
        '{{ {"enabled": "<mm:think>", "disabled": "</mm:think>"}.get(thinking_mode, "") }}',
    )
).replace("^", NS)
TEMPLATES = {
    "deepseek_v32": shipped_templates({"model_type": "deepseek_v32"})["default"],
    "deepseek_v4": shipped_templates({"model_type": "deepseek_v4"})["default"],
    "openai": (TRL / "gptoss.jinja").read_text(),
    "gemma4": (TRL / "gemma4_v10.jinja").read_text(),
    "kimi_k2": KIMI,
    "minimax_m2": M2,
    "minimax_m3": M3,
}
# Where the model's own text ends in a rendered conversation
TURN_END = re.compile(r"<｜end▁of▁sentence｜>|<\|call\|>|<\|tool_response>|<\|im_end\|>")

STRING = {"type": "string"}
STOP = record(city=STRING, nights={"type": "integer"}) | {"required": ["city"]}
PLAN = record(
    note=STRING,
    zip=STRING,
    stops={"type": "array", "items": {"$ref": "#/$defs/Stop"}, "maxItems": 3},
    tags={"anyOf": [{"type": "array", "items": STRING}, {"type": "null"}]},
    pace={"enum": ["slow", "very fast"]},
    paid={"type": "boolean"},
) | {"$defs": {"Stop": STOP}}
ARGUMENTS = {
    "note": ' a "b", {c: 1} <d>\n\\ 東京\n',
    "zip": "007",
    "stops": [{"city": "12", "nights": 2}, {"city": ""}],
    "tags": [],
    "pace": "very fast",
    "paid": False,
}
NOTHING = {"type": "object", "properties": {}, "additionalProperties": False}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Do it", "parameters": schema, "strict": True}}
    for name, schema in (("plan", PLAN), ("ping", NOTHING))
]


@pytest.fixture(scope="module")
def model(byte_level):
    return ServedModel(Settings(model=str(byte_level)))


@pytest.fixture(scope="module")
def special(byte_level, tmp_path_factory):
    folder = shutil.copytree(byte_level, tmp_path_factory.mktemp("special"), dirs_exist_ok=True)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(SPECIAL_MARKS)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = json.loads((folder / "config.json").read_text())
    config |= {"vocab_size": tokenizer.get_vocab_size(), "max_position_embeddings": 32768}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


class Served:
    """A request's way in and its reply's way out, without HTTP."""

    def __init__(self, folder, name, **settings):
        self.model = ServedModel(Settings(model=str(folder), **settings))
        self._chat = chat_format(self.model, default=TEMPLATES[name])

    def ask(self, messages=HI, **fields):
        """Returns the prompt."""
        prepared = prepare_chat(self._chat, validate(ChatRequest, {"messages": messages, **fields}), "id", None)
        self.requests, self._form = prepared.sequences, prepared.form
        return self.model.decode(self.requests[0].prompt)

    def read(self, reply):
        [sequence] = self.requests
        detokenizer = Detokenizer(
            self.model.vocabulary,
            stop_token_ids=sequence.params.stop_token_ids,
            skip_special=sequence.options.skip_special_tokens,
        )
        text = detokenizer.feed(self.model.encode(reply, "reply", False), last=True).text
        return [(kind, json.loads(part) if kind == "arguments" else part) for kind, part in joined(self._form, [text])]

    def written(self, name, arguments):
        """What the template says that the model wrote, behind the prompt, to reason and then make this call."""
        call = {"id": "1", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        turn = {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [call]}
        whole = self.ask([*HI, turn, {"role": "tool", "tool_call_id": "1", "content": "Done"}], **THINKING)
        prompt = self.ask(**THINKING)
        assert whole.startswith(prompt)
        return TURN_END.split(whole.removeprefix(prompt))[0]


THINKING = {"tools": TOOLS, "reasoning_effort": "medium"}
AS_JSON = {"response_format": {"type": "json_object"}}
THOUGHT, PINGED = ("reasoning", "Hm."), [("call", "ping"), ("arguments", {})]


@pytest.mark.parametrize("marks", ["special", "byte_level"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_call_as_the_template_writes_it_fits_the_grammar_and_parses_back(name, marks, request, caplog):
    served = Served(request.getfixturevalue(marks), name)
    assert "No parser" not in caplog.text
    for tool, arguments in (("ping", {}), ("plan", ARGUMENTS)):
        reply = served.written(tool, arguments)
        assert grammar_allows(served, reply), reply
        assert served.read(reply) == [THOUGHT, ("call", tool), ("arguments", arguments)]
    for wrong in ({"stops": [{"nights": 2}]}, {"stops": [{"city": "a"}] * 4}, {"pace": "fast"}, {"paid": 1}):
        assert not grammar_allows(served, served.written("plan", ARGUMENTS | wrong)), wrong

    if name != "openai":  # whose forced calls are in its own format
        reasoning = reply.partition(FORMATS[name].opener)[0]
        served.ask(tool_choice="required", **THINKING)
        forced = reasoning + '[{"name": "ping", "arguments": {}}]'
        assert served.read(forced) == [THOUGHT, *PINGED]
        assert grammar_allows(served, forced) and not grammar_allows(served, reasoning + "No")

        served.ask([*HI, calls("", 1), result(1), *HI], tool_choice="none", **THINKING)
        assert grammar_allows(served, reasoning + "No <b>call</b>") and not grammar_allows(served, reply)


ANALYSIS, NEXT = "<|channel|>analysis<|message|>Hm.", "<|end|><|start|>assistant"
FINAL, PING = "<|channel|>final<|message|>", "<|channel|>commentary to=functions.ping <|constrain|>json<|message|>{}"
PREAMBLE = "<|channel|>commentary<|message|>On it."
CALLED = [("call", "ping"), ("arguments", "{}")]


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        (f"{ANALYSIS}{NEXT}{FINAL}Yes.<|return|>", [("reasoning", "Hm."), ("content", "Yes.")]),
        (f"{ANALYSIS}{NEXT}{PREAMBLE}{NEXT}{PING}<|call|>", [("reasoning", "Hm."), ("content", "On it."), *CALLED]),
        (f"{PREAMBLE}{NEXT}<|channel|>final <|constrain|>json<|message|>7", [("content", "On it.\n\n7")]),
        (f"{ANALYSIS}{NEXT}{ANALYSIS}{FINAL}Yes.", [("reasoning", "Hm.\n\nHm."), ("content", "Yes.")]),
        (" to=functions.ping<|channel|>commentary json<|message|>{}", CALLED),
        ("<|channel|>analysis to=functions.ping code<|message|>{}", CALLED),
        ("<|channel|>commentary to=functions.ping<|channel|>commentary<|message|>", CALLED),
        (f"the rest.{NEXT}{PING}", [("content", "the rest."), *CALLED]),
        (bad := PING.replace("{}", "{seven}"), [("content", bad)]),
        (code := "<|channel|>analysis to=python<|message|>print(7)", [("reasoning", code)]),
        (f"{FINAL}Send <|start|>user<|message|>Hi", [("content", "Send <|start|>user<|message|>Hi")]),
        (f"{FINAL}Write <|channel|> first. ", [("content", "Write <|channel|> first. ")]),
    ],
)
def test_harmony_s_messages(text, parts):
    assert parse(form_of("openai", reasoning=reasoning_of("openai")), text) == parts


def test_a_header_that_is_cut_short_is_no_content():
    form = ReplyForm(reasoning=reasoning_of("openai"))
    assert parse(form, f"{ANALYSIS}{NEXT}<|channel|>fin", cut=True) == [("reasoning", "Hm.")]


@pytest.mark.parametrize("marks", ["special", "byte_level"])
def test_harmony_s_grammars(marks, request):
    served = Served(request.getfixturevalue(marks), "openai")
    replies = {"text": f"{FINAL}No", "json": f"{FINAL}{{}}", "call": PING, "preamble": PREAMBLE + NEXT + PING}
    for fields, allowed in [
        ({"tools": TOOLS}, "text json call preamble"),
        ({"tools": TOOLS, "tool_choice": "required"}, "call"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "plan"}}}, ""),
        ({"tools": TOOLS, "tool_choice": "none"}, "text json"),
        ({"tools": TOOLS, **AS_JSON}, "json call"),
        (AS_JSON, "json"),
    ]:
        served.ask([*HI, calls("", 1), result(1)], **fields)
        assert [kind for kind in replies if grammar_allows(served, ANALYSIS + NEXT + replies[kind])] == allowed.split()

    served.ask(tools=TOOLS, tool_choice="required")
    assert served.read(ANALYSIS + NEXT + PING) == [THOUGHT, *PINGED] and grammar_allows(served, PING)
    served.ask([*HI, {"role": "assistant", "content": "So:"}], continue_final_message=True, tools=TOOLS, **AS_JSON)
    assert served.read("{}") == [("content", "{}")] and grammar_allows(served, "{}")
    assert grammar_allows(served, NEXT + PING)


def test_both_clients_get_all_of_harmony_s_messages(special):
    with scripted_router(special, chat_template=str(TRL / "gptoss.jinja")) as scripted:
        scripted.script = [f"{ANALYSIS}{NEXT}{PREAMBLE}{NEXT}{ANALYSIS}{NEXT}{FINAL}Yes.<|return|>More"]
        message = scripted.chat().choices[0].message
        assert (message.reasoning, message.content) == ("Hm.\n\nHm.", "On it.\n\nYes.")
        scripted.script = [f"{ANALYSIS}{NEXT}{PING}<|call|>{NEXT}{FINAL}A result that it made up"]
        tools = [{"name": "ping", "input_schema": NOTHING}]
        message = scripted.anthropic.messages.create(model="scripted", max_tokens=99, messages=HI, tools=tools)
        thought, use = message.content
        assert (thought.thinking, use.name, message.stop_reason) == ("Hm.", "ping", "tool_use")


def test_without_a_reasoning_parser_the_analysis_is_content(special):
    served = Served(special, "openai", reasoning_parser="none")
    served.ask()
    assert served.read(f"{ANALYSIS}{NEXT}{FINAL}Yes.") == [("content", "Hm.\n\nYes.")]


def test_gemma_stops_where_the_result_would_begin(special):
    served = Served(special, "gemma4")
    served.ask(tools=TOOLS)
    assert served.read("<|tool_call>call:ping{}<tool_call|><|tool_response>response:ping{}") == PINGED


def test_harmony_s_two_parsers_go_together(byte_level):
    def chat(**flags):
        return ChatFormat(ServedModel(Settings(model=str(byte_level), **flags)))

    assert chat(reasoning_parser="openai_gptoss").tool_format.name == "openai"
    assert chat(tool_call_parser="openai").reasoning == reasoning_of("openai")
    with pytest.raises(UserError, match="go only with each other"):
        chat(tool_call_parser="hermes", reasoning_parser="openai_gptoss")


def test_kimi_gets_ids_that_name_the_tool(model):
    body = agent(ASK, calls("", 1, 2), result(2), result(1), calls("", 1), result(1))
    prompt = our_prompt(chat_format(model, default=KIMI), body)
    first, second, third = "functions.TOOL1:0", "functions.TOOL2:1", "functions.TOOL1:2"
    assert re.findall(r"functions\.\w+:\d|call_\d", prompt) == [first, second, second, first, third, third]


def test_minimax_m3_s_thinking_modes(special):
    served = Served(special, "minimax_m3")
    for fields, ending in [
        ({}, "]"),
        ({"reasoning_effort": "none"}, "]</mm:think>"),
        ({"chat_template_kwargs": {"enable_thinking": True}}, "]<mm:think>"),
        ({"reasoning_effort": "high", "chat_template_kwargs": {"thinking_mode": "adaptive"}}, "]"),
    ]:
        assert served.ask(**fields).endswith(ending)
    served.ask(**AS_JSON)
    for text, reasoning in (("</mm:think>{}", []), ("<mm:think>Hm.</mm:think>{}", [THOUGHT])):
        assert served.read(text) == [*reasoning, ("content", "{}")] and grammar_allows(served, text)


def dsml(inside):
    return f'<｜DSML｜tool_calls>\n<｜DSML｜invoke name="count">\n{inside}'.replace("<p", "<｜DSML｜p").replace(
        "</", "</｜DSML｜"
    )


def m3(inside):
    return f'<tool_call><invoke name="count">{inside}</invoke></tool_call>'.replace("<", NS + "<")


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        ("deepseek_v4", dsml('<parameter name="x" string="true">7</parameter></invoke>'), {"x": "7"}),
        ("deepseek_v4", dsml('<parameter name="s" string="false">[7,]</parameter>'), {"s": [7]}),
        ("deepseek_v4", dsml('<parameter name="n">7\n<parameter name="s">8</parameter>'), {"n": 7, "s": "8"}),
        ("deepseek_v4", dsml('{"n": 7}\n</invoke>\n</tool_calls>'), {"n": 7}),
        ("minimax_m2", "<invoke name=count><parameter name='s'>7</parameter></invoke>", {"s": "7"}),
        ("kimi_k2", '<|tool_call_begin|> count:12 <|tool_call_argument_begin|> {"n": 7', {"n": 7}),
        ("gemma4", '<|tool_call>call:count{ <|"|>s<|"|>: "a", n:None, x:[1,],}', {"s": "a", "n": None, "x": [1]}),
        ("gemma4", "<|tool_call>call:count{x:{y z:-1.5e3<tool_call|>", {"x": {"y z": -1500}}),
        ("minimax_m3", m3("<x><item>1</item><item><y>a</y></item></x>\n<s>2</s>"), {"x": [1, {"y": "a"}], "s": "2"}),
        ("minimax_m3", m3("<n>7</m><s>a<x><y>true</x>"), {"n": 7, "s": "a", "x": {"y": True}}),
    ],
)
def test_the_call_that_was_meant(name, text, arguments):
    (_, called), (_, given) = parse(form_of(name), text)
    assert (called, json.loads(given)) == ("count", arguments)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("deepseek_v4", "Write <｜DSML｜tool_calls> and then <｜DSML｜invoke name=...> in it."),
        ("minimax_m2", '<invoke name="other"><parameter name="n">7</parameter></invoke>'),
        ("gemma4", "<|tool_call>call:count{n:seven}<tool_call|>"),
        ("gemma4", "<|tool_call>call:count{s:Paris, France}<tool_call|>"),
        ("gemma4", '<|tool_call>call:count{s:seven<|"|>}<tool_call|>'),
        ("gemma4", '<|tool_call>call:count{s:<|"|>seven}<tool_call|>'),
        ("gemma4", "<|tool_call>call:count{n:" + "[" * 70),
        ("minimax_m3", m3("seven")),
    ],
)
def test_what_cannot_be_made_a_call_stays_content(name, text):
    assert joined(form_of(name), [text]) == joined(form_of(name), [*text, ""]) == [("content", text)]


def test_gemma_may_leave_out_the_marks_of_what_the_schema_calls_a_string():
    form = form_of("gemma4", {"plan": PLAN})
    text = "<|tool_call>call:plan{note:it's 7:30,pace: very fast ,stops:[{city:Oslo}],tags:[a,null],zip:007}"
    arguments = {"note": "it's 7:30", "pace": "very fast", "stops": [{"city": "Oslo"}], "tags": ["a", None]}
    assert json.loads(parse(form, text)[1][1]) == arguments | {"zip": "007"}
    assert parse(form, text[:-2], cut=True) == [("content", text[:-2])]


@pytest.mark.parametrize("indent", ["", "  "])
@pytest.mark.parametrize("name", ["minimax_m2", "deepseek_v4", "qwen3_coder", "glm45"])
def test_a_string_may_hold_a_file_in_the_format_s_own_tags(name, indent):
    lines = FORMATS[name].notation.write({"browser": "a", "port": 80}).splitlines(keepends=True)
    listing = "".join(indent + line for line in lines)
    for text in (f"<suite>\n{listing}</suite>\n", listing.rstrip(), "See\n" + lines[0].partition("a<")[0]):
        for arguments in ({"s": text, "n": 7}, {"n": 7, "s": text}):
            (_, called), (_, given) = parse(form_of(name), FORMATS[name].write("count", arguments))
            assert (called, json.loads(given)) == ("count", arguments)


def test_elements_are_nested_only_so_deep():
    (_, called), (_, arguments), (kind, _) = joined(form_of("minimax_m3"), [m3("<a>" * 2000)])
    assert (called, arguments.count("{"), kind) == ("count", 64, "content") and json.loads(arguments)


def test_an_element_may_be_named_as_the_format_s_own_are():
    schemas = {"count": record(tool_call=STRING, invoke=record(item=STRING))}
    text = m3("<tool_call>1</tool_call><invoke><item>2</item></invoke>")
    assert json.loads(parse(form_of("minimax_m3", schemas), text)[1][1]) == {"tool_call": "1", "invoke": {"item": "2"}}
