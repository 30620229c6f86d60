import re
import shutil
from functools import reduce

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
from twostroke.cluster.sampling import SamplingParams
from twostroke.engine.runner.plan import Plan, PlanEntry
from twostroke.engine.runner.warmup import map_first_pages

TOKENS = some_tokens(70)
EXACT = {"atol": 2e-4, "rtol": 0}  # on logits of up to about 10
UNROUNDED = {"activations": "float32", "kv_dtype": "float32"}


@pytest.mark.parametrize("kernels", ["reference", "cpu"])
@pytest.mark.parametrize("name", [*FAMILIES, "gemma4_text small"])
def test_logits_match_transformers(family, name, kernels):
    folder, oracle = family(name)
    assert_close(logits_of(open_runner(folder, kernels=kernels), TOKENS), oracle_logits(oracle, TOKENS), **EXACT)


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("qwen3_5_text", "A_log"),
        ("qwen3_5_text", "dt_bias"),
        ("qwen3_5_text", "conv1d"),
        ("qwen3_5_moe_text", "shared_expert_gate"),
        ("deepseek_v32", {"index_topk": 6}),
        ("deepseek_v32", r"indexer\.k_norm\.bias"),
        ("glm_moe_dsa", "e_score_correction_bias"),
        ("deepseek_v4", {"sliding_window": 10}),
        ("deepseek_v4", {"index_topk": 6}),
        ("deepseek_v4", {"swiglu_limit": 3.0}),
        ("deepseek_v4", "sink"),
        ("deepseek_v4", "tid2eid"),
        ("deepseek_v4", r"layers\.2\..*compressor\.ape"),
        ("deepseek_v4", r"indexer.*\.ape"),
        ("deepseek_v4", "hc_ffn_base"),
        ("gpt_oss", {"sliding_window": 10}),
        ("gpt_oss", "sinks"),
        ("gemma3_text", {"query_pre_attn_scalar": 12}),
        ("gemma4_text", {"final_logit_softcapping": 10.0}),
        ("gemma4_text", "per_expert_scale"),
        ("minimax_m2", "k_norm"),
        ("minimax_m3_vl_text", {"index_topk_blocks": 4}),
    ],
    ids=str,
)
def test_a_planted_fault_shows_in_the_logits(family, tmp_path, name, fault):
    """A changed key, or the tensors of one name with their values in reverse."""
    folder, oracle = family(name)
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    if isinstance(fault, dict):
        edit_config(tmp_path, **fault)
    else:
        edit_tensors(
            tmp_path,
            lambda own: own.update(
                {key: own[key].flip([*range(own[key].dim())]) for key in own if re.search(fault, key)}
            ),
        )
    error = (logits_of(open_runner(tmp_path, kernels="reference"), TOKENS) - oracle_logits(oracle, TOKENS)).abs().max()
    assert error > 10 * EXACT["atol"]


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
        ("qwen3_5_text", {"linear_conv_kernel_dim": 2, "linear_num_key_heads": 4, "tie_word_embeddings": True}),
        ("qwen3_5_text", {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "attention_bias": True}),
        ("glm4_moe", {"n_group": 1, "topk_group": 1, "use_qk_norm": False, "num_nextn_predict_layers": 0}),
        ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False}),
        ("deepseek_v3", {"attention_bias": True, "num_attention_heads": 15, "num_key_value_heads": 15}),
    ],
)
def test_options_of_a_family(tmp_path, name, changes):
    folder = write_family(tmp_path, name, **changes)
    assert_close(logits_of(open_runner(folder), TOKENS), oracle_logits(load_oracle(folder), TOKENS), **EXACT)


def test_deepseek_v4_through_several_runs_of_128_under_its_published_names_and_keys(family, tmp_path):
    folder, oracle = family("deepseek_v4 dspark")
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    published = {
        r"^model\.": "",
        "embed_tokens": "embed",
        "lm_head": "head",
        r"hc_head\.hc": "hc_head",
        r"attn\.norm": "attn.kv_norm",
    }

    def rename(tensors):
        for name in list(tensors):
            tensors[reduce(lambda name, rule: re.sub(*rule, name), published.items(), name)] = tensors.pop(name)
        assert {"layers.0.attn.indexer.compressor.ape", "mtp.2.hc_head_fn", "layers.1.ffn.experts.0.w1.weight"} < {
            *tensors
        }

    edit_tensors(tmp_path, rename)
    saved = "layer_types", "mlp_layer_types", "compress_rates", "rope_parameters", "partial_rotary_factor"
    scaling = {key.removeprefix("rope_"): value for key, value in YARN.items() if key != "rope_theta"}
    edit_config(tmp_path, *saved, compress_ratios=[4, 0, 128, 0, 0, 0], num_hash_layers=1, rope_scaling=scaling)
    runner = open_runner(tmp_path, "dspark", max_model_len=512, step_tokens=512, max_running=32)
    tokens, found = some_tokens(450), []
    runner.open(0, tokens, SamplingParams())
    map_first_pages(runner, 0, len(tokens))
    runner.step(
        Plan([PlanEntry(0, 450, scored=449)], before_sampling=lambda logits: found.append(logits.values.clone()))
    )()
    assert_close(found[0], oracle_logits(oracle, tokens), **EXACT)


@pytest.mark.parametrize("name", ["deepseek_v4", "glm_moe_dsa"])
def test_an_int8_cache_of_selected_entries_stays_close_and_invariant(family, name):
    folder, oracle = family(name)
    runner = open_runner(folder, kv_dtype="int8")
    logits = logits_of(runner, TOKENS)
    assert 1e-5 < (logits - oracle_logits(oracle, TOKENS)).abs().median() < 0.03
    assert torch.equal(logits_of(runner, TOKENS, [1, 30, 2, 37], company=True), logits)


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
        pytest.param({"quantize": "int4"}, 0.3, marks=pytest.mark.long),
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


@pytest.mark.parametrize("name", ["llama", "deepseek_v3", "qwen3_5_moe_text", "deepseek_v4", "glm_moe_dsa"])
def test_dummy_weights_need_only_a_config_and_are_the_same_every_time(family, tmp_path, name):
    shutil.copy(family(name)[0] / "config.json", tmp_path)
    drafted, plain = (open_runner(tmp_path, draft, load_format="dummy") for draft in ("mtp", "none"))
    assert drafted.identity.details["draft_kind"] == "mtp"
    assert 0.3 < logits_of(plain, TOKENS).std() < 3
    assert generate(drafted, TOKENS, 12, drafts=3) == generate(plain, TOKENS, 12)
