"""The prepare step: chat templates, tokens and the model's defaults. The oracle is transformers."""

import functools
import json
import shutil
import subprocess
import sys

import pytest

from twostroke.checkpoint.config import Checkpoint
from twostroke.cluster.errors import UserError
from twostroke.cluster.settings import Settings
from twostroke.router.api.body import validate
from twostroke.router.api.chat.format import ChatFormat
from twostroke.router.api.chat.prompt import prepare_chat
from twostroke.router.api.chat.protocol import ChatRequest
from twostroke.router.api.errors import ApiError
from twostroke.router.api.openai.completions import CompletionRequest, prepare_completion
from twostroke.router.api.openai.responses.stored import StoredResponses
from twostroke.router.api.served_model import ServedModel
from twostroke.router.app import create_app

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HI = [{"role": "user", "content": "Hi"}]
TOOLS = [
    {"type": "function", "function": {"name": "count", "description": "<b>数</b>", "parameters": {"z": 1, "a": 2}}}
]


def dialogue(arguments):
    call = {"id": "call_1", "type": "function", "function": {"name": "count", "arguments": arguments}}
    return [
        {"role": "system", "content": "Be brief.\n\n1"},
        {"role": "user", "content": " 天気🦜 {{ 7 * 7 }} "},
        {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": "7"},
    ]


def served(folder, template=None, tmp_path=None, **settings):
    if template is not None:
        settings["chat_template"] = str(tmp_path / "template.jinja")
        (tmp_path / "template.jinja").write_text(template)
    return ServedModel(Settings(model=str(folder), **settings))


def chat(model, messages=HI, **fields):
    body = validate(ChatRequest, {"messages": messages, **fields})
    return prepare_chat(ChatFormat(model), body, "id", None).sequences[0]


def completion(model, kv_limit=None, **fields):
    return prepare_completion(model, validate(CompletionRequest, fields), "id", kv_limit).sequences[0]


@functools.cache
def oracle(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


@pytest.mark.real_model
def test_the_real_model_reads_as_in_transformers():
    checkpoint = Checkpoint.open(REAL, weights=False)
    assert (checkpoint.eos_token_ids, checkpoint.context_length, checkpoint.vocab_size) == ((2,), 8192, 49152)
    model, tokenizer, messages = served(REAL), oracle(checkpoint.folder), dialogue("")[:2]
    assert chat(model, messages).prompt == tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
    ids = list(range(checkpoint.vocab_size))
    assert model.decode(ids) == tokenizer.decode(ids)


@pytest.mark.parametrize("thinking", [True, False, None])
def test_tools_and_thinking_render_as_in_transformers(byte_level, thinking_template, thinking):
    model = served(byte_level, chat_template=str(thinking_template))
    given = {} if thinking is None else {"enable_thinking": thinking}
    request = chat(model, dialogue('{"n": 7}'), tools=TOOLS, chat_template_kwargs=given)
    expected = oracle(byte_level).apply_chat_template(
        dialogue({"n": 7}), TOOLS, chat_template=thinking_template.read_text(), add_generation_prompt=True, **given
    )
    assert request.prompt == expected.input_ids
    assert request.params.thinking is (thinking is not False)  # it selects the golden row


def test_template_functions_are_those_of_transformers(byte_level, tmp_path):
    template = """
        {% set seen = namespace(count=0) %}
        {% for message in messages %}
            {% if loop.index > 2 %}{% break %}{% endif %}
            {% generation %}{{ message | tojson(indent=2) }}{% endgeneration %}
            {% set seen.count = seen.count + 1 %}
        {% endfor %}
        {{ seen.count }} {{ eos_token }} {{ strftime_now("%%") }} {{ tools is none }} {{ mood }}"""
    model, messages = served(byte_level, template, tmp_path), dialogue("")[:2]
    expected = oracle(byte_level).apply_chat_template(messages, chat_template=template, mood="calm")
    assert chat(model, messages, chat_template_kwargs={"mood": "calm"}).prompt == expected.input_ids


def test_a_final_message_can_be_continued(byte_level):
    messages = [*HI, {"role": "assistant", "content": "It "}]
    expected = oracle(byte_level).apply_chat_template(messages, continue_final_message=True)
    assert chat(served(byte_level), messages, continue_final_message=True).prompt == expected.input_ids


@pytest.mark.parametrize(
    ("expression", "reason"),
    [
        ("messages.__class__.__mro__", "unsafe"),
        ("messages.append(1)", "unsafe"),
        ("range(10**9) | list", "too big"),
        ("raise_exception('Roles must alternate')", "Roles must alternate"),
    ],
)
def test_templates_are_sandboxed(byte_level, tmp_path, expression, reason):
    with pytest.raises(ApiError, match=reason) as refusal:
        chat(served(byte_level, f"{{{{ messages | length }}}}{{{{ {expression} }}}}", tmp_path))
    assert (refusal.value.status, refusal.value.param) == (400, "messages")


@pytest.mark.parametrize("template", ["{% for m in messages %}", "Not a template"])
def test_a_bad_template_file_stops_the_start(byte_level, tmp_path, template):
    with pytest.raises(UserError, match=r"template\.jinja is not a"):
        create_app(model := served(byte_level, template, tmp_path), None, StoredResponses(model, None))


def test_a_template_file_from_windows_reads_like_a_clean_one(byte_level, thinking_template, tmp_path):
    (tmp_path / "saved.jinja").write_text(thinking_template.read_text(), encoding="utf-8-sig", newline="\r\n")
    clean, saved = (
        served(byte_level, chat_template=str(path)) for path in (thinking_template, tmp_path / "saved.jinja")
    )
    assert chat(saved).prompt == chat(clean).prompt


def test_content_as_parts(byte_level):
    model = served(byte_level)
    assert chat(model, [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]).prompt == chat(model).prompt


def test_a_template_without_tools_still_shows_them(byte_level):
    model = served(byte_level)
    prompt = model.decode(chat(model, dialogue('{"n": 7}'), tools=TOOLS).prompt)
    assert '{"name": "count", "description": "<b>数</b>"' in prompt
    assert '<tool_call>\n{"name": "count", "arguments": {"n": 7}}\n</tool_call>' in prompt
    assert "user\n<tool_response>\n7\n</tool_response>" in prompt


def test_marks_of_calls_that_are_special_tokens_are_kept_in_the_reply(byte_level):
    model = served(byte_level, tool_call_parser="mistral")
    assert not chat(model, tools=TOOLS).options.skip_special_tokens
    assert chat(model).options.skip_special_tokens


def test_double_bos(sentencepiece):
    model, tokenizer = served(sentencepiece), oracle(sentencepiece)
    assert chat(model).prompt == tokenizer.apply_chat_template(HI).input_ids
    assert completion(model, prompt="It rains.").prompt == tokenizer("It rains.").input_ids
    for request in (chat(model), chat(model, add_special_tokens=True), completion(model, prompt="<s>It rains.")):
        assert request.prompt[0] == 1 and request.prompt.count(1) == 1


def test_model_defaults(byte_level, tmp_path):
    folder = shutil.copytree(byte_level, tmp_path / "model")
    config = {"temperature": 0.6, "top_k": 20, "eos_token_id": [0, 1], "max_new_tokens": 77}
    (folder / "generation_config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    model = served(folder)
    usual, explicit = chat(model).params, chat(model, temperature=0, top_k=-1, max_tokens=99).params
    assert (usual.temperature, usual.top_k, usual.max_tokens, usual.stop_token_ids) == (0.6, 20, 77, (0, 1, 2))
    assert (explicit.temperature, explicit.top_k, explicit.max_tokens) == (0, 0, 99)
    (folder / "generation_config.json").write_text('{"top_p": 7}')
    with pytest.raises(UserError, match=r"generation_config\.json: top_p"):
        served(folder)


def test_a_length_shrinks_to_the_pool(byte_level):
    model = served(byte_level)
    assert completion(model, 10, prompt=[5] * 4).params.max_tokens == 6
    assert completion(model, 10, prompt=[5] * 4, max_tokens=50).params.max_tokens == 6


def test_a_defaulted_length_shrinks_to_the_logprobs_that_a_response_holds(byte_level):
    assert chat(served(byte_level), logprobs=True, top_logprobs=19, n=100).params.max_tokens == 500


def test_only_the_start_of_a_huge_prompt_is_tokenized(byte_level):
    model, lengths = served(byte_level), []

    class Counting:
        def encode_batch_fast(self, texts, **options):
            lengths.append(len(texts[0]))
            return tokenizer.encode_batch_fast(texts, **options)

    tokenizer, model.tokenizer = model.tokenizer, Counting()
    with pytest.raises(ApiError, match="maximum context length is 4096"):
        model.encode("It rains. " * 1_500_000, "prompt", False)
    assert sum(lengths) < 50_000
    long_tokens = "<|endoftext|>" * 4096
    assert model.encode(long_tokens, "prompt", False) == [0] * 4096


def test_the_router_imports_neither_torch_nor_transformers(byte_level):
    program = (
        "import sys, twostroke.router.main as main, twostroke.detokenizer.worker;"
        "model = main.ServedModel(main.Settings(model=sys.argv[1]));"
        "main.create_app(model, None, main.StoredResponses(model, None));"
        "print({'torch', 'transformers', 'numba'} & set(sys.modules))"
    )
    result = subprocess.run([sys.executable, "-c", program, byte_level], capture_output=True, text=True, check=True)
    assert result.stdout == "set()\n"
