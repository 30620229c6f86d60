"""The forms that a conversation is given for a template, on small templates that each have a real one's traits."""

import pytest

from tests.support.conversations import (
    ANSWER,
    ASK,
    ASK_AGAIN,
    CONVERSATIONS,
    OPEN,
    SYSTEM,
    agent,
    calls,
    chat_format,
    check_template,
    our_prompt,
    request,
    result,
    say,
)
from tests.support.toy_tokenizers import CHATML
from twostroke.cluster.settings import Settings
from twostroke.router.api.errors import ApiError
from twostroke.router.api.served_model import ServedModel
from twostroke.text.chat_template import ChatTemplate

# As in Mistral's templates: questions and answers alternate, and calls and results count as neither.
ALTERNATION = """
{%- set talk = messages | rejectattr("role", "in", ["system", "tool"]) | rejectattr("tool_calls") | list %}
{%- for m in talk %}{{ "" if m.role == loop.cycle("user", "assistant") else raise_exception("alternate") }}{% endfor %}
{%- if messages[1:] | selectattr("role", "eq", "system") | list %}{{ raise_exception("one system turn") }}{% endif %}
{%- if tools %}(tools {{ tools | tojson }}){% endif %}"""

# Like Ministral 3's: content can't be null, and reasoning is a part of the content.
THINKING_PARTS = (
    ALTERNATION
    + """
{%- for m in messages %}({{ {"system": "S", "user": "U", "assistant": "A", "tool": "T"}[m.role] + " " }}
    {%- if m.content is string %}{{ m.content }}
    {%- elif m.content | length %}
        {%- for part in m.content %}{{ part.text or "[THINK]" + part.thinking + "[/THINK]" }}{% endfor %}
    {%- endif %}
    {%- for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %})
{%- endfor %}"""
)

# Like Mistral Nemo's: ids have nine characters, a call hides its turn's text, and system text needs a final question.
SHORT_IDS = (
    ALTERNATION
    + """
{%- macro id(given) %}{{ given if given | length == 9 else raise_exception("bad id") }}{% endmacro %}
{%- for m in messages %}
    {%- if m.role == "system" %}{{ m.content + "|" if messages[-1].role == "user" else "" }}
    {%- elif m.tool_calls %}[TOOL_CALLS]{{ m.tool_calls | map(attribute="function") | list | tojson }}
        {%- for c in m.tool_calls %}#{{ id(c.id) }}{% endfor %}
    {%- elif m.role == "tool" %}(T#{{ id(m.tool_call_id) }} {{ m.content + "" }})
    {%- else %}({{ {"user": "U", "assistant": "A"}[m.role] + " " + m.content }})
    {%- endif %}
{%- endfor %}"""
)

USER_PARTS = """
{%- for m in messages %}<{{ m.role }}>
    {%- if m.role == "user" %}{{ m.content | map(attribute="text") | join }}{% else %}{{ m.content }}{% endif %}
{%- endfor %}"""


@pytest.fixture(scope="module")
def model(byte_level):
    return ServedModel(Settings(model=str(byte_level)))


@pytest.fixture(scope="module")
def tokenizer(byte_level):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(byte_level)


@pytest.mark.parametrize("template", [THINKING_PARTS, SHORT_IDS, USER_PARTS], ids=["thinking", "ids", "parts"])
def test_a_prompt_is_that_of_transformers_or_else_holds_all_the_text(model, tokenizer, template):
    check_template(model, tokenizer, template)


def prompt_of(model, template, body):
    return our_prompt(chat_format(model, default=template), CONVERSATIONS[body] if isinstance(body, str) else body)


CALL = '[TOOL_CALLS]TOOL1[ARGS]{"city": "CITY1 東京"}'


@pytest.mark.parametrize(
    ("conversation", "ending"),
    [
        ("a call with empty content", f'(A {CALL})(T RESULT1 is "mild"\n)'),
        ("text beside a result", f'(A {CALL})(T RESULT1 is "mild"\n\n\nASK2?)'),
        ("reasoning, text and a call", f'(A [THINK]THOUGHT1[/THINK]SAY1{CALL})(T RESULT1 is "mild"\n)'),
    ],
)
def test_a_strict_template_still_writes_calls_in_its_own_way(model, conversation, ending):
    assert prompt_of(model, THINKING_PARTS, conversation).endswith(ending)


def test_a_shortened_id_still_links_a_result_to_its_call(model):
    prompt = prompt_of(model, SHORT_IDS, "parallel calls")
    ids = [piece[:9] for piece in prompt.split("#")[1:]]
    assert len(set(ids)) == 3 and ids[3:] == [ids[1], ids[0], ids[2]]


def test_parsers_follow_what_a_template_writes_and_not_its_source(model):
    chat = chat_format(model, default=CHATML + "{# <think> [TOOL_CALLS] <arg_key> tools tool_calls #}")
    assert (chat.tool_format.name, chat.reasoning) == ("hermes", None)
    assert our_prompt(chat, CONVERSATIONS["two rounds"]) == prompt_of(model, CHATML, "two rounds")
    split = THINKING_PARTS.replace("[TOOL_CALLS]", '{{ "[TOOL" ~ "_CALLS]" }}').replace("THINK]", 'TH" + "INK]')
    chat = chat_format(model, default=split)
    assert (chat.tool_format.name, chat.reasoning.opening) == ("mistral", "[THINK]")


def test_a_template_for_tools_is_probed_with_tools(model):
    chat = chat_format(model, default=CHATML, tool_use="{{ tools | length }}" + THINKING_PARTS)
    assert chat.tool_format.name == "mistral"
    assert our_prompt(chat, CONVERSATIONS["text beside a result"]).startswith("2(tools ")
    assert "assistant\n[TOOL_CALLS][" in our_prompt(chat, CONVERSATIONS["calls without tools"])


def test_a_template_without_tools_gets_a_preamble_and_plain_turns(model):
    system, *turns = prompt_of(model, CHATML, agent(SYSTEM, ASK_AGAIN, calls(None, 1, 2), result(1), result(2))).split(
        "<|im_start|>"
    )[1:]
    assert system.startswith("system\nRULE1 holds.\n\n") and "USE2" in system and "<tool_call>" in system
    assert [turn.partition("\n")[0] for turn in turns] == ["user", "assistant", "user", "assistant"]
    assert turns[1].count("<tool_call>") == turns[2].count("<tool_response>") == 2


def test_a_developer_is_the_system_unless_the_template_knows_better(model):
    assert prompt_of(model, CHATML, "developer").startswith("<|im_start|>system\nRULE2.")
    knowing = CHATML.replace("m['role']", "{'developer': 'dev'}.get(m.role, m.role)")
    assert prompt_of(model, knowing, "developer").startswith("<|im_start|>dev\nRULE2.")


def test_no_effort_is_passed_only_to_a_template_that_knows_it(model):
    body = request(ASK, reasoning_effort="none")
    assert prompt_of(model, "{{ reasoning_effort or 'medium' }}" + CHATML, body).startswith("medium")
    assert prompt_of(model, "{{ {'none': 0}.get(reasoning_effort, 9) }}" + CHATML, body).startswith("0")


@pytest.mark.parametrize("arguments", ['{"city": "CUT1', '["CUT1"]', "CUT1"])
@pytest.mark.parametrize("template", [CHATML, THINKING_PARTS], ids=["plain", "native"])
def test_arguments_that_are_no_object_are_kept(model, template, arguments):
    turn = say("assistant", "", tool_calls=[{"id": "call_1", "function": {"name": "TOOL1", "arguments": arguments}}])
    assert "CUT1" in prompt_of(model, template, agent(ASK, turn, result(1)))


def test_text_that_no_form_keeps_is_refused_by_name(model):
    forgetful = CHATML.replace("in messages", "in messages[-3:]")
    assert "ASK1" in prompt_of(model, forgetful, request(ASK, ANSWER, ASK_AGAIN))
    with pytest.raises(ApiError, match="leaves this out") as refusal:
        prompt_of(model, forgetful, request(ASK_AGAIN, ANSWER, ASK_AGAIN, ANSWER, ASK_AGAIN))  # though it recurs
    assert (refusal.value.status, refusal.value.param) == (400, "messages[0]")
    with pytest.raises(ApiError, match="leaves out the final message"):
        prompt_of(model, CHATML.replace("in messages", "in messages[:1]"), request(ASK, say("assistant", ""), **OPEN))


def test_the_number_of_renderings_is_small_and_does_not_grow_with_the_conversation(model, monkeypatch):
    renderings, render = [], ChatTemplate.render
    monkeypatch.setattr(ChatTemplate, "render", lambda *arguments: renderings.append(1) or render(*arguments))

    def count(work, *arguments):
        renderings.clear()
        work(*arguments)
        return len(renderings)

    assert count(lambda: chat_format(model, default=CHATML)) < 50
    chat, step = chat_format(model, default=CHATML), [calls("SAY1", 1, 2), result(1), result(2), SYSTEM]
    assert count(our_prompt, chat, request(SYSTEM, ASK)) == 2
    assert count(our_prompt, chat, agent(ASK, *step)) == count(our_prompt, chat, agent(ASK, *step * 1000)) == 3
