"""Launch lines in the manner of vLLM's recipes (github.com/vllm-project/recipes), through the real parser."""

import re
import shlex

import pytest
import typer
from hypothesis import given, settings, strategies

from tests.support.checkout import REPOSITORY
from twostroke.cli.main import app
from twostroke.cli.options import add_settings_command
from twostroke.cluster.errors import UserError
from twostroke.cluster.settings import Settings, flag_name
from twostroke.deploy import vllm
from twostroke.deploy.config import ENVIRONMENT

_taken = []
_probe = typer.Typer()
add_settings_command(_probe, "serve", _taken.append, leave_out=["worker_id"])
_command = typer.main.get_command(_probe)


def parse(line):
    _command.main(shlex.split(line) if isinstance(line, str) else line, standalone_mode=False)
    return _taken.pop()


def refusal(line):
    with pytest.raises(UserError) as error:
        parse(line)
    return str(error.value)


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for variable in (*ENVIRONMENT.values(), vllm.KEY_VARIABLE):
        monkeypatch.delenv(variable, raising=False)


@pytest.fixture
def config(tmp_path):
    def write(text):
        (tmp_path / "serve.yaml").write_text(text)
        return f"--config {shlex.quote(str(tmp_path / 'serve.yaml'))}"

    return write


ACCEPTED = {
    "experts": ("m -tp 4 -ep -asc 2", Settings("m", tp=4, expert_parallel=True, routers=2), "--tensor-parallel-size"),
    "llama": (
        "--model meta-llama/Llama-3.1-8B-Instruct --dtype bfloat16 --max-model-len 8k --max-num-seqs 64 "
        "--gpu-memory-utilization 0.85 --disable-log-requests --enable-auto-tool-choice --tool-call-parser llama3_json "
        """-sc '{"method": "eagle3", "model": "RedHatAI/Llama-3.1-8B-Instruct-speculator.eagle3", """
        """"num_speculative_tokens": 3}'""",
        Settings(
            "meta-llama/Llama-3.1-8B-Instruct", max_model_len=8000, max_running=64, gpu_memory_fraction=0.85,
            tool_call_parser="llama3_json", draft="RedHatAI/Llama-3.1-8B-Instruct-speculator.eagle3", draft_length=3,
        ),
        "--dtype --disable-log-requests --enable-auto-tool-choice",
    ),
    "qwen3": (
        "Qwen/Qwen3-32B --host 0.0.0.0 --port 8080 -tp 2 --data-parallel-size 1 --seed 7 --max-model-len 32K "
        "--max-num-batched-tokens 4096 --kv-cache-dtype fp8 --no-enable-prefix-caching --async-scheduling",
        Settings(
            "Qwen/Qwen3-32B", host="0.0.0.0", port=8080, tp=2, max_model_len=32768, step_tokens=4096, kv_dtype="fp8",
            prefix_cache_tokens=0, overlap="on",
        ),
        "--tensor-parallel-size --seed",
    ),
    "qwen3.5": (
        "Qwen/Qwen3.5-35B-A3B-FP8 --language-model-only --enable-prefix-caching --reasoning-parser qwen3 "
        "--tool-call-parser qwen3_xml --load-format fastsafetensors --served-model-name qwen default "
        """--speculative-config '{"method": "qwen3_5_mtp", "num_speculative_tokens": 2}'""",
        Settings(
            "Qwen/Qwen3.5-35B-A3B-FP8", reasoning_parser="qwen3", tool_call_parser="qwen3_coder", draft="mtp",
            draft_length=2, served_model_name=["qwen", "default"],
        ),
        "--language-model-only --enable-prefix-caching",
    ),
    "glm": (
        "zai-org/GLM-5.2-FP8 --tensor-parallel-size=8 --kv-cache-dtype fp8_e4m3 --speculative-config.method mtp "
        "--speculative-config.num_speculative_tokens 5 --tool-call-parser glm47 --reasoning-parser glm45 "
        "--served-model-name glm",
        Settings(
            "zai-org/GLM-5.2-FP8", tp=8, kv_dtype="fp8", draft="mtp", draft_length=5, tool_call_parser="glm45",
            reasoning_parser="glm45", served_model_name="glm",
        ),
        "--tensor-parallel-size",
    ),
    "deepseek-v4": (
        "deepseek-ai/DeepSeek-V4-Flash --trust-remote-code --tensor_parallel_size 4 --pipeline-parallel-size 1 "
        """--block-size 256 --compilation-config '{"cudagraph_mode": "FULL_AND_PIECEWISE"}' """
        "--attention_config.use_fp4_indexer_cache True --tokenizer-mode deepseek_v4 --tool-call-parser deepseek_v4 "
        "--reasoning-parser deepseek_v4",
        Settings("deepseek-ai/DeepSeek-V4-Flash", tp=4, tool_call_parser="deepseek_v4", reasoning_parser="deepseek_v4"),
        "--trust-remote-code --tensor-parallel-size --block-size --compilation-config --attention-config "
        "--tokenizer-mode",
    ),
    "gemma": (
        """google/gemma-4-31B-it --max-model-len -1 --limit-mm-per-prompt '{"image": 0, "audio": 0}' -O3 """
        "--revision 0a1b2c3 --tool-call-parser gemma4 --chat-template tools.jinja",
        Settings("google/gemma-4-31B-it", revision="0a1b2c3", tool_call_parser="gemma4", chat_template="tools.jinja"),
        "--limit-mm-per-prompt.image --limit-mm-per-prompt.audio --optimization-level",
    ),
}  # fmt: skip
REFUSED = {
    "kimi": (
        "moonshotai/Kimi-K2-Instruct --trust-remote-code --data-parallel-size 16 --data-parallel-size-local 8 "
        "--data-parallel-address head --data-parallel-rpc-port 29550 --enable-expert-parallel --max-num-seqs 256 "
        "--tool-call-parser kimi_k2",
        "--data-parallel-size --data-parallel-size-local --data-parallel-address --data-parallel-rpc-port",
    ),
    "deepseek-v3.2": (
        "deepseek-ai/DeepSeek-V3.2 -dp 8 -ep --all2all-backend deepep_low_latency --tokenizer-mode deepseek_v32 "
        """--kv-transfer-config '{"kv_connector": "NixlConnector", "kv_role": "kv_both"}'""",
        "--data-parallel-size --all2all-backend --kv-transfer-config",
    ),
    "minimax": (
        "MiniMaxAI/MiniMax-M2.5 -tp 4 -pp 2 --tool-call-parser minimax_m2 --reasoning-parser minimax_m2_append_think "
        """--kv-cache-dtype fp8_e5m2 --hf-overrides '{"max_position_embeddings": 400000}' """
        """--speculative-config '{"method": "medusa", "model": "heads", "parallel_drafting": true}'""",
        "--pipeline-parallel-size --reasoning-parser --kv-cache-dtype --hf-overrides --speculative-config.method "
        "--speculative-config.parallel_drafting",
    ),
}


@pytest.mark.parametrize("name", ACCEPTED)
def test_a_recipe_gives_the_settings_and_a_note_on_each_flag_that_is_not_followed(name, caplog):
    line, expected, noted = ACCEPTED[name]
    assert parse(line) == expected
    named = [flag for message in caplog.messages for flag in message.split(": ")[1].split(", ")]
    assert sorted(named) == sorted(noted.split())


@pytest.mark.parametrize("name", REFUSED)
def test_a_recipe_is_refused_with_all_that_is_unsupported_and_nothing_else(name):
    line, unsupported = REFUSED[name]
    message = refusal(line)
    assert sorted(re.findall(r"(?m)^  (?:unknown flag )?(--\S+)", message)) == sorted(unsupported.split())
    assert "did you mean" not in message


def test_a_recipe_with_a_config_file(config):
    file = config(
        "no-enable-prefix-caching: true\nmax-cudagraph-capture-size: 2048\nmax-num-batched-tokens: 8K\n"
        "stream-interval: 20\nasync-scheduling: true\n"
        """speculative-config: '{"model": "nvidia/gpt-oss-120b-Eagle3-v3", "num_speculative_tokens": 7, """
        """"method": "eagle3", "draft_tensor_parallel_size": 1}'"""
    )
    assert parse(f"openai/gpt-oss-120b {file} --tensor-parallel-size 2 --tool-call-parser openai") == Settings(
        "openai/gpt-oss-120b", tp=2, prefix_cache_tokens=0, step_tokens=8192, stream_interval=20, overlap="on",
        draft="nvidia/gpt-oss-120b-Eagle3-v3", draft_length=7, tool_call_parser="openai",
    )  # fmt: skip


def test_flags_override_a_file_whichever_name_either_uses(config):
    file = config(
        "tensor_parallel_size: 4\nmax-running: 9\nno-enable-prefix-caching: true\nenable-expert-parallel: true\n"
        "max-num-batched-tokens:\nspeculative-config:\n  method: ngram\n  num_speculative_tokens: 4"
    )
    line = f"m {file} --tp 2 --max-num-seqs 3 --enable-prefix-caching --no-enable-expert-parallel --spec-tokens 2"
    assert parse(line) == Settings("m", tp=2, max_running=3, draft="lookup", draft_length=2)


def test_a_file_may_list_its_one_key(config):
    assert parse("m " + config("api-key:\n  - '007'")).api_key == "007"
    for text in ("api-key: []", "api-key: ['']", "api-key: [null]", "api-key: [a, b]"):
        assert "api_key" in refusal("m " + config(text))


def test_a_key_in_vllms_variable_is_not_dropped_in_silence(monkeypatch, caplog):
    monkeypatch.setenv("VLLM_API_KEY", "sesame")
    assert parse("m --api-key other").api_key == "other" and not caplog.messages
    assert parse("m").api_key is None
    assert caplog.messages == ["note: $VLLM_API_KEY: it is not read, so no key is required; set $TWOSTROKE_API_KEY"]


def test_one_message_names_what_a_file_and_the_flags_ask_in_vain(config):
    file = config("enable-lora: true\nprefil: 2")
    lines = refusal(f"m {file} --uds /run/s --hf-token sesame").splitlines()
    assert len(lines) == 5 and not any("sesame" in line for line in lines)
    assert lines[1].endswith("serve.yaml: enable_lora is not supported: merge the adapter into the model")
    assert lines[2].endswith("serve.yaml: unknown setting 'prefil'; did you mean prefill?")


@pytest.mark.parametrize(
    ("line", "values"),
    [
        ("--served-model-name a m", {"served_model_name": "a"}),
        ("--served-model-name a b --port 8000 m", {"served_model_name": ["a", "b"]}),
        ("--served_model_name=a --served-model-name b --model=m", {"served_model_name": ["a", "b"]}),
        ("--api-key -k m", {"api_key": "-k"}),
        ("--enforce-eager m --cudagraph-capture-sizes 1 2 4 -cc.mode 3 -cc.custom_ops+ all", {}),
        ("--log_text --max_running=2 -- m", {"log_text": True, "max_running": 2}),
        ("m --async-scheduling --no-async-scheduling", {"overlap": "off"}),
        ("m --tp 2 -tp 2 --dtype float32 -q awq", {"tp": 2, "activations": "float32"}),
        ("m -q fp8 --shutdown-timeout 5", {"quantize": "fp8", "drain_timeout": 5}),
        ("m --kv-offloading-size 1.5", {"kv_host_bytes": 3 * 2**29}),
        ("""m --allowed-origins '["http://a", "http://b"]'""", {"cors_origins": ["http://a", "http://b"]}),
        ("m --spec-method deepseek_mtp --spec-model m", {"draft": "mtp"}),
        ("m --spec-method dspark --spec-model d -sc.revision v2", {"draft": "d", "draft_revision": "v2"}),
        ("m --spec-model '[ngram]'", {"draft": "lookup"}),
        (
            "m --spec-tokens 6 -sc.num_speculative_tokens_per_batch_size '[[17, 64, 3], [1, 16, 6]]'",
            {"draft_length": "1-16:6,17-:3"},
        ),
        (
            "m --spec-tokens 3 -sc.rejection_sample_method synthetic -sc.synthetic_acceptance_length 2.5",
            {"draft_length": 3, "acceptance": 2.5},
        ),
    ],
)
def test_spellings(line, values):
    assert parse(line) == Settings("m", **values)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m --max-num-seq 4", "unknown flag --max-num-seq; did you mean --max-num-seqs?"),
        ("m --max-runing 4", "unknown flag --max-runing; did you mean --max-running?"),
        ("m --max-num-active-seqs 4", "unknown flag --max-num-active-seqs"),
        ("m --prefill-gpus 2", "unknown flag --prefill-gpus"),
        ("m -r 1", "unknown flag -r"),
        ("m --max-num-seqs many", "--max-num-seqs must be a whole number, not 'many'"),
        ("m --max-num-seqs --port 1", "--max-num-seqs needs a value"),
        ("m --tp 2 --tensor-parallel-size 4", "--tensor-parallel-size contradicts --tp"),
        ("m --model n", "the model is given twice, as MODEL and with --model"),
        ("m --api-key a b", "--api-key is not supported: there is one key, not several"),
        ("m --secret 0123456789abcdef", "`twostroke serve` has no flag --secret"),
        ("m -sc [1]", "--speculative-config must hold `name: value` pairs"),
        (
            "m --spec-tokens 2 -sc.num_speculative_tokens 3",
            "--speculative-config.num_speculative_tokens is given twice",
        ),
        (
            "m --spec-tokens 3 -sc.synthetic_acceptance_length 2",
            "--speculative-config.synthetic_acceptance_length needs a rejection_sample_method of synthetic",
        ),
    ],
)
def test_a_mistake_is_named_as_it_was_typed(line, message):
    assert refusal(line) == message


_WORDS = [*map(flag_name, vllm.KNOWN), *vllm.SHORT, "--api-key", "--served-model-name", "--load-format", "--tp"]
_VALUES = ["1", "0", "", "x", "-1", "{}", "[]", "null", '{"method": [], "model": {}}', "[[1, 2, []]]", "a\nb", "nan"]


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(strategies.lists(strategies.tuples(*map(strategies.sampled_from, (_WORDS, _VALUES))), max_size=3))
def test_any_flags_give_settings_or_a_user_error(pairs):
    try:
        assert parse(["m", *(f"{flag}={value}" for flag, value in pairs)]).model == "m"
    except UserError as error:
        assert "--" in str(error)


def test_every_command_has_a_short_flag_for_help(capsys):
    def paths(command, path):
        yield path
        for name, each in getattr(command, "commands", {}).items():
            yield from paths(each, [*path, name])

    root = typer.main.get_command(app)
    for path in paths(root, []):
        root.main([*path, "-h"], prog_name="twostroke", standalone_mode=False)
        assert " ".join(["twostroke", *path]) in capsys.readouterr().out


def test_the_manual_has_every_flag_and_key():
    page = (REPOSITORY / "docs/from-vllm.md").read_text()
    for key in (*vllm.KNOWN, *vllm.SHORT):
        name, _, inner = key.partition(".")
        assert re.search(rf"`{name if key in vllm.SHORT else flag_name(name)}[` 3]", page), key
        assert name != vllm.SPECULATIVE or f"`{inner or flag_name(name)}`" in page, key
