"""The shipped recipes, and what `sweep --check` says that their ranks need."""

import json
from dataclasses import replace

import pytest
import yaml
from typer.testing import CliRunner

from tests.deploy.test_fit import LLAMA_8B
from tests.support.clusters import run_cli
from tests.support.recipes import RECIPES, read_recipe, write_tiny_v4
from tests.support.tiny_families import write_family
from twostroke.bench.sweep import run
from twostroke.bench.sweep.file import read_sweep
from twostroke.bench.sweep.memory import rank_needs
from twostroke.cli.main import app
from twostroke.cluster.errors import UserError
from twostroke.cluster.settings import Settings
from twostroke.deploy.slurm.cluster import nodes_needed
from twostroke.engine.loader.gpu_plan import CONTEXT_BYTES, GRAPH_BYTES, PLAIN_ROW_WIDTHS, SPARE_BYTES
from twostroke.golden import lookup

GB = 10**9
KV_A_TOKEN = 32 * 2 * 8 * 128 * 2  # of Llama-3.1-8B: layers, keys and values, heads, their width, bytes


@pytest.fixture
def llama(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    return Settings(tmp_path, draft="none", max_model_len=8192)


def check(path, *flags):
    result = CliRunner().invoke(app, ["sweep", str(path), "--check", *flags])
    assert result.exception is None or isinstance(result.exception, UserError), result.exc_info
    return result.stdout, str(result.exception or "")


def test_the_v4_recipe_has_the_arms_of_its_original(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7")
    arms = read_sweep(RECIPES / "deepseek-v4-pro.yaml", prompts=False).arms
    found = [
        (
            [point.max_concurrency for point in arm.runs],
            f"{arm.settings.layout('prefill')} to {arm.settings.layout('decode')}",
            lookup.resolve(arm.settings).synthetic_length(int(arm.settings.draft_length)),
            run._gpus(arm.settings),
        )
        for arm in arms
    ]
    assert found == [
        ([4], "TP4 to TP4", 3.77, 8),
        ([16], "TP4 to TP8", 3.77, 12),
        ([32, 48], "TP4 to TP8", 3.01, 12),
        ([128, 192, 256], "TP8 + DP attention + EP to TP8 + DP attention", 3.01, 16),
    ]
    assert [nodes_needed(arm.settings, gpus=8) for arm in arms] == [2, 2, 2, 2]
    assert [nodes_needed(arm.settings, gpus=4) for arm in arms] == [2, 3, 3, 4]


def test_a_rank_s_needs_are_those_of_arithmetic(llama):
    prefill, decode = rank_needs("a", replace(llama, prefill_tp=2, decode_tp=4), 80 * GB)
    for needs, ranks in ((prefill, 2), (decode, 4)):
        assert needs.kv_bytes_per_token == KV_A_TOKEN // ranks
        assert 15.0 * GB / ranks < needs.weight_bytes <= 15.02 * GB / ranks + 1.06 * GB  # with the embedding
        step = 4096 * (4 * 128256 + 2 * PLAIN_ROW_WIDTHS * 4096)  # its logits and activations
        rest = needs.weight_bytes + CONTEXT_BYTES + SPARE_BYTES + step + 48 * 32 * GRAPH_BYTES
        assert needs.least_bytes == pytest.approx(rest + 8192 * needs.kv_bytes_per_token, rel=1e-3)
        assert needs.kv_tokens == pytest.approx((72 * GB - rest) / needs.kv_bytes_per_token, abs=48)


def test_with_data_parallel_attention_each_rank_s_pool_adds_to_the_worker_s(llama):
    (alone,), (four,) = (rank_needs("a", replace(llama, prefill=0, tp=tp, dp_attention=True), 80 * GB) for tp in (1, 4))
    assert (four.weight_bytes, four.kv_bytes_per_token) == (alone.weight_bytes, KV_A_TOKEN)
    assert 3.9 * alone.kv_tokens < four.kv_tokens < 4 * alone.kv_tokens


def test_check_names_the_arms_that_do_not_fit(llama, tmp_path):
    path = tmp_path / "sweep.yaml"
    path.write_text(f"model: {llama.model}\ndraft: none\nconcurrency: 1\narms: {{one: , two: {{tp: 2}}}}")
    assert check(path, "--gpu-memory", "32GiB")[1] == ""
    shown, error = check(path, "--gpu-memory", "20 GB")
    assert error == "these arms don't fit GPUs of 20 GB: one" and shown.count(" NO ") == shown.count(" yes ") == 2
    assert "give a unit" in check(path, "--gpu-memory", "80")[1]
    assert "--gpu-memory" in check(path, "--gpu-memory", "lots")[1]


def test_check_tells_the_needs_of_the_v4_recipe_before_its_traces_are_at_hand(tmp_path):
    model = write_tiny_v4(tmp_path / "v4")
    for file in model.iterdir():
        if file.name != "config.json":
            file.unlink()
    recipe = read_recipe("deepseek-v4-pro.yaml") | {"model": str(model), "max_model_len": 512}
    recipe["arms"] = [arm | {"prefill_tp": 1, "decode_tp": 2} for arm in recipe["arms"]]
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    shown, error = check(tmp_path / "recipe.yaml", "--gpu-memory", "288GB")
    assert shown.count(" yes ") == 8 and "traces" in error

    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe | {"max_model_len": "1M"}))
    error = check(tmp_path / "recipe.yaml")[1]
    assert "traces" in error and "--max-model-len" in error


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("draft: MTP", "has no MTP layer"),
        ("tool_call_parser: Hermez", "--tool-call-parser is not supported"),
        ("reasoning_parser: thought", "--reasoning-parser is not supported"),
        ("chat_template: missing.jinja", "missing.jinja"),
        ("rank_hosts: 'other:29000'", "started by hand"),
        ("kv_dtype: float32", "not supported by the gpu kernels"),
        ("tp: 64", "too many ranks"),
    ],
)
def test_check_refuses_what_a_launch_would(llama, tmp_path, setting, cause):
    path = tmp_path / "sweep.yaml"
    path.write_text(f"model: {llama.model}\ndraft: none\nconcurrency: 1\narms: [{{{setting}}}]")
    assert cause in check(path, "--gpu-memory", "80GB")[1]


@pytest.mark.long
def test_the_qwen_recipe_runs_in_miniature(tmp_path):
    model = write_family(tmp_path / "qwen", "qwen3_5_text", max_position_embeddings=2048)
    recipe = read_recipe("qwen3.5-one-gpu.yaml") | {"model": str(model), "max_model_len": 2048, "concurrency": [1, 4]}
    recipe["bench"] |= {"output_len": 16, "prefix_len": 64, "input_len": 16, "ignore_eos": True}
    recipe["arms"][-1] |= {"quantize": "int8", "kv_dtype": "int8"}  # as a CPU has them
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    done = run_cli("sweep", tmp_path / "recipe.yaml", "--out", tmp_path / "out", timeout=550)
    assert done.returncode == 0, done.stdout + done.stderr
    results = [json.loads(path.read_text()) for path in (tmp_path / "out").glob("*.json")]
    texts = {(each["max_concurrency"], each["text_sha256"]) for each in results if "FP8" not in each["arm"]}
    assert len(results) == 8 and len(texts) == 2
