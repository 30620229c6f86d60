import shutil

import pytest
import torch
from torch.testing import assert_close

from tests.support.runners import generate, logits_of, open_runner, oracle_logits, some_tokens
from tests.support.tiny_families import (
    FAMILIES,
    LLAMA3_ROPE,
    YARN,
    edit_config,
    edit_tensors,
    load_oracle,
    write_family,
)

TOKENS = some_tokens(70)
EXACT = {"atol": 2e-4, "rtol": 0}  # on logits of up to about 10
UNROUNDED = {"activations": "float32", "kv_dtype": "float32"}


@pytest.mark.parametrize("kernels", ["reference", "cpu"])
@pytest.mark.parametrize("name", FAMILIES)
def test_logits_match_transformers(family, name, kernels):
    folder, oracle = family(name)
    assert_close(logits_of(open_runner(folder, kernels=kernels), TOKENS), oracle_logits(oracle, TOKENS), **EXACT)


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_do_not_depend_on_chunks_company_or_threads(family, name):
    folder, _ = family(name)
    whole = logits_of(open_runner(folder, threads=2), TOKENS)
    assert torch.equal(logits_of(open_runner(folder, threads=1), TOKENS, [1, 1, 14, 17, 1, 4, 32], company=True), whole)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}, "num_key_value_heads": 1}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 3.0}, "num_key_value_heads": 4}),
        ("llama", {"rope_parameters": YARN | {"beta_fast": 4, "truncate": False, "attention_factor": 0.9}}),
        ("mistral", {"sliding_window": None}),
        ("qwen2", {"use_sliding_window": False}),
        ("qwen3", {"attention_bias": True, "use_sliding_window": True, "sliding_window": 17, "max_window_layers": 1}),
        ("qwen3_moe", {"norm_topk_prob": False, "decoder_sparse_step": 2, "mlp_only_layers": []}),
        ("glm4_moe", {"n_group": 1, "topk_group": 1, "use_qk_norm": False, "num_nextn_predict_layers": 0}),
        ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False}),
        ("deepseek_v3", {"attention_bias": True, "num_attention_heads": 15, "num_key_value_heads": 15}),
    ],
)
def test_options_of_a_family(tmp_path, name, changes):
    folder = write_family(tmp_path, name, **changes)
    assert_close(logits_of(open_runner(folder), TOKENS), oracle_logits(load_oracle(folder), TOKENS), **EXACT)


def test_the_rope_keys_of_transformers_4_read_alike(family, tmp_path):
    folder, oracle = family("llama")
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    scaling = {key.removeprefix("rope_"): value for key, value in LLAMA3_ROPE.items() if key != "rope_theta"}
    edit_config(tmp_path, "rope_parameters", rope_theta=LLAMA3_ROPE["rope_theta"], rope_scaling=scaling)
    assert_close(logits_of(open_runner(tmp_path), TOKENS), oracle_logits(oracle, TOKENS), **EXACT)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sharded_16_bit_checkpoints(tmp_path, dtype):
    folder = write_family(tmp_path, "deepseek_v3", dtype, shard="60KB", num_nextn_predict_layers=0)
    assert len(list(folder.glob("*.safetensors"))) > 3
    runner = open_runner(folder, **UNROUNDED)
    assert runner.identity.details["precision"] == str(dtype).removeprefix("torch.")
    assert_close(logits_of(runner, TOKENS), oracle_logits(load_oracle(folder), TOKENS), **EXACT)


def test_block_scaled_fp8(family, tmp_path):
    """The oracle loads the same values, multiplied out here one block at a time."""
    quantized, plain = (shutil.copytree(family("deepseek_v3")[0], tmp_path / name) for name in ("fp8", "plain"))
    height, width, widened = 16, 24, {}

    def quantize(tensors):
        for name in [name for name in tensors if "_proj" in name]:
            weight = tensors[name]
            scales = torch.empty(-(-weight.shape[0] // height), -(-weight.shape[1] // width))
            tensors[name], widened[name] = weight.to(torch.float8_e4m3fn), weight.clone()
            for row, column in torch.ones_like(scales).nonzero().tolist():
                block = slice(row * height, (row + 1) * height), slice(column * width, (column + 1) * width)
                scales[row, column] = weight[block].abs().max() / 448
                tensors[name][block] = (weight[block] / scales[row, column]).to(torch.float8_e4m3fn)
                widened[name][block] = tensors[name][block].float() * scales[row, column]
            tensors[f"{name}_scale_inv"] = scales

    edit_tensors(quantized, quantize)
    edit_config(quantized, quantization_config={"quant_method": "fp8", "weight_block_size": [height, width]})
    edit_tensors(plain, lambda tensors: tensors.update(widened))
    runner = open_runner(quantized, draft="auto")
    assert (runner.identity.details["draft_stored_precision"], runner.identity.details["draft_running_precision"]) == (
        "float8_e4m3fn",
        "float8_e4m3fn",
    )
    assert_close(logits_of(runner, TOKENS), oracle_logits(load_oracle(plain), TOKENS), **EXACT)


@pytest.mark.parametrize(
    ("settings", "bound"),
    [
        ({"quantize": "int8"}, 0.05),
        ({"quantize": "int4"}, 0.3),
        ({"kv_dtype": "int8"}, 0.012),
        ({"kv_dtype": "float16"}, 5e-4),
    ],
)
def test_lower_precisions_of_experts_and_latents_stay_close_and_invariant(family, settings, bound):
    folder, oracle = family("deepseek_v3")
    runner = open_runner(folder, **settings)
    logits = logits_of(runner, TOKENS)
    assert 1e-5 < (logits - oracle_logits(oracle, TOKENS)).abs().median() < bound
    assert torch.equal(logits_of(runner, TOKENS, [1, 30, 2, 37], company=True), logits)


def test_latent_pages_hold_only_the_compressed_kv(family):
    runner = open_runner(family("deepseek_v3")[0], kernels="reference")
    layers, rank, rotated = 3, 40, 8
    assert runner.layout.groups[0].page_bytes == layers * 16 * (rank + rotated) * 4


@pytest.mark.parametrize("name", ["llama", "deepseek_v3"])
def test_dummy_weights_need_only_a_config_and_are_the_same_every_time(family, tmp_path, name):
    shutil.copy(family(name)[0] / "config.json", tmp_path)
    drafted, plain = (open_runner(tmp_path, draft, load_format="dummy") for draft in ("mtp", "none"))
    assert drafted.identity.details["draft_kind"] == "mtp"
    assert 0.3 < logits_of(plain, TOKENS).std() < 3
    assert generate(drafted, TOKENS, 12, drafts=3) == generate(plain, TOKENS, 12)
