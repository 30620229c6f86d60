"""Our templates for DeepSeek-V3.2 and V4. The expected prompts are those of DeepSeek's own encoders."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from tests.support.conversations import (
    ANSWER,
    ASK_AGAIN,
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
from twostroke.checkpoint.config import Checkpoint
from twostroke.cluster.settings import Settings
from twostroke.router.api.chat.format import ChatFormat
from twostroke.router.api.errors import ApiError
from twostroke.router.api.served_model import ServedModel
from twostroke.text.prompt_encoder import PromptEncoder
from twostroke.text.templates import shipped_templates

BOS, EOS, USER, ASSISTANT = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<｜User｜>", "<｜Assistant｜>"
HI, THOUGHT = say("user", "Hi"), {"reasoning_content": "Hm."}
ON, OFF = ({"chat_template_kwargs": {"thinking": thinking}} for thinking in (True, False))
BOTH = ["deepseek_v32", "deepseek_v4"]
ROUNDS = (SYSTEM, HI, calls("SAY1", 1, 2, **THOUGHT), result(2, "B"), result(1, "A"), ANSWER | THOUGHT, ASK_AGAIN)


@pytest.fixture(scope="module")
def model(byte_level):
    return ServedModel(Settings(model=str(byte_level)))


def source(model_type, **config):
    return shipped_templates({"model_type": model_type, **config})["default"]


@pytest.fixture(scope="module")
def chats(model):
    return {name: chat_format(model, default=source(name)) for name in BOTH}


@pytest.mark.parametrize("name", BOTH)
def test_no_conversation_loses_text(model, byte_level, chats, name):
    check_template(model, AutoTokenizer.from_pretrained(byte_level), source(name))
    assert (chats[name].tool_format.name, chats[name].reasoning.opening) == (name, "<think>")


@pytest.mark.parametrize("name", BOTH)
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (request(HI, **OFF), "</think>"),
        (request(HI, **ON), "<think>"),
        (request(HI, reasoning_effort="medium"), "<think>"),
        (request(HI, chat_template_kwargs={"thinking_mode": "thinking"}), "<think>"),
        (request(HI, reasoning_effort="none"), "</think>"),
        (request(HI, chat_template_kwargs={"reasoning_effort": "none"}), "</think>"),
        (request(HI, ANSWER | THOUGHT, HI, **ON), f"</think>ANSWER1.{EOS}{USER}Hi{ASSISTANT}<think>"),
        (request(HI, say("assistant", "<think>Hm.</think>A"), HI, **ON), f"</think>A{EOS}{USER}Hi{ASSISTANT}<think>"),
        (request(HI, say("assistant", "It is "), **OPEN, **OFF), "</think>It is "),
        (request(HI, say("assistant", "It", **THOUGHT), **OPEN, **ON), "<think>Hm.</think>It"),
        (request(HI, say("assistant", "<think>So"), **OPEN, **ON), "<think>So"),
    ],
)
def test_a_chat(chats, name, body, expected):
    assert our_prompt(chats[name], body) == f"{BOS}{USER}Hi{ASSISTANT}{expected}"


def test_only_v4_thinks_unasked(chats):
    assert [our_prompt(chats[name], request(HI)).partition(ASSISTANT)[2] for name in BOTH] == ["</think>", "<think>"]


@pytest.mark.parametrize("role", ["system", "developer"])
@pytest.mark.parametrize("name", BOTH)
def test_a_late_system_turn_is_the_user_s_and_leaves_the_prompt_s_start_alone(chats, name, role):
    def prompt(*turns):
        return our_prompt(chats[name], agent(SYSTEM, HI, *turns, **ON))

    late, call = say(role, "RULE2"), calls("", 1, **THOUGHT)
    assert prompt(late) == prompt().replace(f"{USER}Hi", f"{USER}Hi\n\nRULE2")
    assert prompt(ANSWER, late, HI) == prompt(ANSWER, say("user", "RULE2\n\nHi"))
    assert prompt(call, result(1), late).startswith(prompt(call, result(1)).rpartition("mild")[0])
    assert prompt(say(role, "")) == prompt()


def test_v32_keeps_results_in_the_assistant_s_turn(chats):
    invokes = "".join(
        f'<｜DSML｜invoke name="TOOL{n}">\n'
        f'<｜DSML｜parameter name="city" string="true">CITY{n} 東京</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
        for n in (1, 2)
    )
    called = (
        f"SAY1\n\n<｜DSML｜function_calls>\n{invokes}</｜DSML｜function_calls>{EOS}"
        "\n\n<function_results>\n<result>A</result>\n<result>B</result>\n</function_results>\n\n"
    )
    start, _, rest = our_prompt(chats["deepseek_v32"], agent(*ROUNDS, **ON)).partition(f"\n</functions>\n{USER}Hi")
    assert start.startswith(f"{BOS}RULE1 holds.\n\n## Tools\n\nYou have access")
    assert rest == f"{ASSISTANT}</think>{called}</think>ANSWER1.{EOS}{USER}ASK2?{ASSISTANT}<think>"
    assert our_prompt(chats["deepseek_v32"], agent(*ROUNDS[:5], **ON)).endswith(f"<think>Hm.</think>{called}<think>")


@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize(
    "body", [agent(*ROUNDS), agent(*ROUNDS[:5], HI), request(SYSTEM, HI, HI, ANSWER | THOUGHT, HI)]
)
def test_v4_is_the_published_template_of_v41_but_for_its_marks(model, chats, body, thinking):
    later = (Path(__file__).parents[2] / "build/trl/trl/chat_templates/deepseekv4_1_flash.jinja").read_text()
    if not thinking:  # there ours alone keeps the reasoning of the answer that is under way
        body = json.loads(json.dumps(body).replace("Hm.", ""))
    body = body | {"chat_template_kwargs": {"enable_thinking": thinking}}
    expected = our_prompt(chat_format(model, default=later), body)
    expected = expected.replace("｜DSML｜ calls", "｜DSML｜tool_calls").replace("｜DSML｜ ", "｜DSML｜")
    assert our_prompt(chats["deepseek_v4"], body) == BOS + expected[expected.index("RULE1") :]


def test_v4_s_reasoning_effort_depends_on_the_release(model, chats):
    later = chat_format(model, default=source("deepseek_v4", dspark_block_size=5))
    plain, absolute, beyond = USER, "Reasoning Effort: Absolute maximum", "Reasoning Effort: Beyond maximum"
    for effort, *starts in [
        *((effort, plain, plain) for effort in ("minimal", "low")),
        *((effort, plain, absolute) for effort in (None, "medium", "high")),
        ("xhigh", absolute, absolute),
        ("max", absolute, beyond),
    ]:
        for chat, start in zip((chats["deepseek_v4"], later), starts):
            assert our_prompt(chat, request(HI, reasoning_effort=effort)).startswith(BOS + start)
    off = request(HI, reasoning_effort="max", chat_template_kwargs={"thinking": False})
    assert our_prompt(later, off).startswith(BOS + USER)


@pytest.mark.parametrize("variable", ["thinking_mode", "reasoning_effort"])
def test_an_unknown_setting_is_refused(chats, variable):
    with pytest.raises(ApiError, match=f"{variable} must be"):
        our_prompt(chats["deepseek_v4"], request(HI, chat_template_kwargs={variable: "huge"}))


def test_ours_serves_only_where_there_is_no_other(byte_level, tmp_path, thinking_template):
    folder = shutil.copytree(byte_level, tmp_path / "model")

    def edit(name, **changes):
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))

    def prompt(**settings):
        return our_prompt(ChatFormat(ServedModel(Settings(model=str(folder), **settings))), request(HI))

    edit("config.json", model_type="deepseek_v4")
    assert prompt().startswith("<|im_start|>")
    edit("tokenizer_config.json", chat_template=None)
    encoder = PromptEncoder(Checkpoint.open(folder))
    assert prompt() == encoder.decode(encoder.encode([HI])) == f"{BOS}{USER}Hi{ASSISTANT}<think>"
    assert prompt(chat_template=str(thinking_template)).startswith("<|im_start|>")
