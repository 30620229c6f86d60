"""Every chat template that the trl package ships, on agents' conversations. The oracle is transformers."""

import re
from pathlib import Path

import pytest

from tests.support.conversations import (
    ASK,
    CONVERSATIONS,
    agent,
    calls,
    chat_format,
    check_template,
    our_prompt,
    parts,
    request,
    result,
    say,
)
from twostroke.cluster.settings import Settings
from twostroke.router.api import limits
from twostroke.router.api.errors import ApiError
from twostroke.router.api.served_model import ServedModel

FOLDER = Path(__file__).parents[2] / "build/trl/trl/chat_templates"
# Those for training are trl's own variants, which no model ships.
NAMES = [
    pytest.param(path.stem, marks=[pytest.mark.long] if path.stem.endswith("_training") else [])
    for path in sorted(FOLDER.glob("*.jinja"))
]


@pytest.fixture(scope="module")
def model(byte_level):
    return ServedModel(Settings(model=str(byte_level)))


@pytest.fixture(scope="module")
def tokenizer(byte_level):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(byte_level)


def source(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def test_the_templates_are_installed():
    assert len(NAMES) > 200, f"`make test` installs them in {FOLDER}"


@pytest.mark.parametrize("name", NAMES)
def test_a_prompt_is_that_of_transformers_or_else_holds_all_the_text(model, tokenizer, name):
    check_template(model, tokenizer, source(name))


def prompt_of(model, name, conversation):
    return our_prompt(chat_format(model, default=source(name)), CONVERSATIONS[conversation])


@pytest.mark.parametrize(
    ("name", "tool_format", "reasoning"),
    [
        ("qwen2_5", "hermes", None),
        ("qwen3", "hermes", "<think>"),
        ("qwen3_instruct_2507", "hermes", None),
        ("qwen3_coder", "qwen3_coder", None),
        ("qwen3_5_think", "qwen3_coder", "<think>"),
        ("glm4moe", "glm45", "<think>"),
        ("glm4_7", "glm45", "<think>"),
        ("llama3_1", "llama3_json", None),
        ("llama3_2", "llama3_json", None),
        ("mistral_medium_3_5", "mistral", "[THINK]"),
        ("deepseek_r1_distill_v2", "deepseek_v3", "<think>"),
        ("deepseekv3_v2", "deepseek_v3", "<think>"),
        ("deepseekv3_v3", "deepseek_v3", None),
        ("deepseekv3_v5", "deepseek_v31", "<think>"),
        ("smollm2", "hermes", None),
        ("phi3", "hermes", None),
        ("gptoss", "openai", "<|channel|>analysis<|message|>"),
        *((f"gemma4{version}", "gemma4", "<|channel>thought") for version in ("", "_v5", "_v8", "_v10")),
    ],
)
def test_the_parsers_are_the_model_s_own(model, caplog, name, tool_format, reasoning):
    chat = chat_format(model, default=source(name))
    assert (chat.tool_format.name, chat.reasoning and chat.reasoning.opening) == (tool_format, reasoning)
    assert not caplog.records


def test_a_format_without_a_parser_is_reported(model, caplog):
    chat_format(model, default=source("deepseekv4_1_flash"))
    assert "No parser reads tool calls" in caplog.text


@pytest.mark.parametrize("name", ["deepseekv3_v2", "deepseekv3_v3", "deepseek_r1_distill"])  # R1-0528, V3
@pytest.mark.parametrize("conversation", ["a call with empty content", "a call with null content", "text and a call"])
def test_deepseek_sees_its_calls_and_results_in_its_own_marks(model, name, conversation):
    prompt = prompt_of(model, name, conversation)
    assert 'function<｜tool▁sep｜>TOOL1\n```json\n{"city": "CITY1 東京"}\n```' in prompt
    assert "<｜tool▁output▁begin｜>RESULT1" in prompt


def test_llama_gets_one_call_a_turn_and_each_result_behind_its_call(model):
    turns = prompt_of(model, "llama3_1", "parallel calls").split("<|start_header_id|>")[3:-1]
    assert [(turn.partition("<")[0], re.search(r"(CITY|RESULT)\d", turn)[0]) for turn in turns] == [
        pair for n in "123" for pair in (("assistant", f"CITY{n}"), ("ipython", f"RESULT{n}"))
    ]


@pytest.mark.parametrize("name", ["qwen3_5_think", "deepseek_r1_distill", "gptoss", "gemma3", "mistral_v3"])
@pytest.mark.parametrize("conversation", ["two system turns", "a late system turn", "system and developer"])
def test_system_turns_are_merged_where_one_is_allowed(model, name, conversation):
    assert "RULE1 holds.\n\nRULE2." in prompt_of(model, name, conversation)


STEPS = agent(
    *(ASK, calls(None, 1, reasoning_content="THOUGHT1"), result(1)),
    *(calls("SAY2", 2, reasoning_content="THOUGHT2"), result(2)),
)


@pytest.mark.parametrize("name", ["gemma4_v5", "gemma4_v10"])
def test_gemma_sees_text_and_a_call_as_it_wrote_them_and_its_turn_goes_on(model, name):
    prompt = our_prompt(chat_format(model, default=source(name)), STEPS)
    assert "<tool_response|><|channel>thought\nTHOUGHT2\n<channel|>SAY2<|tool_call>call:TOOL2" in prompt
    assert prompt.endswith("<tool_response|>")


def test_gpt_oss_never_sees_the_steps_of_an_answer_as_final_messages(model):
    prompt = our_prompt(chat_format(model, default=source("gptoss")), STEPS)
    messages = re.findall(r"(?s)assistant<\|channel\|>(analysis|final)<\|message\|>(.*?)<", prompt)
    assert messages == [("analysis", "THOUGHT1"), ("analysis", "THOUGHT2\n\nSAY2")]


def test_a_template_that_reads_only_parts_gets_them(model):
    assert prompt_of(model, "idefics3", "question").endswith(
        "User:  ASK1 <b>{{ 7 }}</b>? <end_of_utterance>\nAssistant:"
    )


@pytest.mark.parametrize("name", ["gemma4_v10", "inkling"])
def test_a_quadratic_template_is_stopped(model, monkeypatch, name):
    chat = chat_format(model, default=source(name))
    monkeypatch.setattr(limits, "TEMPLATE_SECONDS_IN_ALL", 0.1)
    with pytest.raises(ApiError, match=r"takes over 0\.1 s"):
        our_prompt(chat, agent(ASK, *[calls("", 1), result(1)] * 2000))


def test_indenting_a_deep_schema_is_stopped(model, monkeypatch):
    """Each of its values gets a line of over 200 characters, with no lookup in between."""
    chat, nested = chat_format(model, default=source("llama3_1")), [0] * 200_000
    for _ in range(56):
        nested = [nested]
    monkeypatch.setattr(limits, "TEMPLATE_SECONDS_IN_ALL", 0.1)
    with pytest.raises(ApiError, match=r"takes over 0\.1 s"):
        our_prompt(chat, request(ASK, tools=[{"function": {"name": "deep", "parameters": {"default": nested}}}]))


def test_an_ordinary_chat_with_the_default_model_is_not_rewritten_for_having_parts(model, tokenizer):
    messages = [say("assistant", "Hello."), say("user", "One"), say("user", "Two\nThree")]
    expected = tokenizer.apply_chat_template(
        messages, chat_template=source("smollm2"), add_generation_prompt=True, tokenize=False
    )
    body = request(*messages[:2], say("user", parts("Two", "Three")))
    assert our_prompt(chat_format(model, default=source("smollm2")), body) == expected
