"""FP8 weights as each quantizing tool declares and scales them, and the refusal of what is not supported."""

import json
import shutil

import pytest
import torch
from torch.testing import assert_close

from tests.support.runners import logits_of, open_runner, oracle_logits, some_tokens
from tests.support.tiny_families import edit_config, edit_tensors, load_oracle
from twostroke.checkpoint.quantization import Quantization
from twostroke.cluster.errors import UserError
from twostroke.engine.models.quantized_layouts import StoredMatrix, read_quantized
from twostroke.engine.models.weights import Weights
from twostroke.kernels.quantized import widen

TOKENS = some_tokens(40)
DOWN = "model.layers.0.mlp.down_proj.weight"
ALL = 10**6  # a block's size that covers a whole side


def compressed(format="float-quantized", **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8} | weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups, "sparsity_config": {}}


def modelopt(algorithm):
    return {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8"}}


def mixed(*algorithms):
    layers = {f"model.layers.{index}": {"quant_algo": each} for index, each in enumerate(algorithms)}
    return {"producer": {}, "quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}


def declare(folder, declared):
    if "producer" in declared:
        (folder / "hf_quant_config.json").write_text(json.dumps(declared))
    else:
        edit_config(folder, quantization_config=declared)


def quantize(weight, height, width):
    """The FP8 values, their scales, which are powers of two, and the products, worked out one block at a time."""
    scales = torch.empty(-(-weight.shape[0] // height), -(-weight.shape[1] // width))
    values, products = weight.to(torch.float8_e4m3fn), weight.clone()
    for row, column in torch.ones_like(scales).nonzero().tolist():
        block = slice(row * height, (row + 1) * height), slice(column * width, (column + 1) * width)
        scales[row, column] = (weight[block].abs().max() / 448).log2().ceil().exp2() * 2 ** ((row + column) % 3)
        values[block] = (weight[block] / scales[row, column]).to(torch.float8_e4m3fn)
        products[block] = values[block].float() * scales[row, column]
    return values, scales, products


def exponents(scales):
    return (scales.log2() + 127).to(torch.uint8)


FP8 = {"quant_method": "fp8"}
# What is declared, the block, the scales' name, and their stored form
LAYOUTS = {
    "AutoFP8": (FP8 | {"activation_scheme": "static"}, (ALL, ALL), "weight_scale", torch.squeeze),
    "blocks": (FP8 | {"weight_block_size": [16, 24]}, (16, 24), "weight_scale", torch.clone),
    "exponents": (FP8 | {"weight_block_size": [8, 32], "scale_fmt": "ue8m0"}, (8, 32), "scale", exponents),
    "FBGEMM": ({"quant_method": "fbgemm_fp8"}, (1, ALL), "weight_scale", torch.clone),
    "llm-compressor, by channel": (compressed(strategy="channel"), (1, ALL), "weight_scale", torch.Tensor.bfloat16),
    "llm-compressor, by tensor": (compressed("naive-quantized"), (ALL, ALL), "weight_scale", torch.flatten),
    "llm-compressor, by block": (compressed(block_structure=[48, 48]), (48, 48), "weight_scale", torch.clone),
    "ModelOpt": (modelopt("FP8"), (ALL, ALL), "weight_scale", torch.squeeze),
    "ModelOpt, mixed": (mixed("FP8", "NVFP4"), (ALL, ALL), "weight_scale", torch.squeeze),
    "ModelOpt, by channel": (modelopt("FP8_PER_CHANNEL_PER_TOKEN"), (1, ALL), "weight_scale", torch.flatten),
}


@pytest.fixture
def folder(family, tmp_path):
    return shutil.copytree(family("qwen3")[0], tmp_path / "model")


def assert_gives(folder, oracle):
    logits = logits_of(open_runner(folder, kernels="reference"), TOKENS)
    assert_close(logits, oracle_logits(oracle, TOKENS), atol=2e-4, rtol=0)


@pytest.mark.parametrize("tool", LAYOUTS)
def test_fp8_gives_the_logits_of_its_products(folder, tool):
    (declared, block, suffix, stored), oracle = LAYOUTS[tool], load_oracle(folder)

    def convert(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight") or name == "lm_head.weight"]:
            tensors[name], scales, oracle.get_parameter(name).data = quantize(tensors[name], *block)
            stem = name.removesuffix("weight")
            tensors |= {stem + suffix: stored(scales), f"{stem}input_scale": torch.ones(1)}
        tensors |= {f"model.layers.0.self_attn.{name}": torch.ones(1) for name in ("k_scale", "v_proj.v_scale")}

    edit_tensors(folder, convert)
    declare(folder, declared)
    assert_gives(folder, oracle)


def test_fp8_experts_saved_as_one_tensor(family, tmp_path):
    oracle = load_oracle(family("qwen3_moe")[0])
    oracle.save_pretrained(tmp_path, save_original_format=False)

    def convert(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            parts = zip(*(quantize(expert, 16, 16) for expert in tensors[name]))
            tensors[name], tensors[f"{name}_scale_inv"], oracle.get_parameter(name).data = map(torch.stack, parts)

    edit_tensors(tmp_path, convert)
    declare(tmp_path, FP8 | {"weight_block_size": [16, 16]})
    assert_gives(tmp_path, oracle)


@pytest.mark.parametrize("declared", [modelopt(None), compressed("dense") | {"config_groups": {}}, {}])
def test_plain_weights_whose_kv_alone_was_calibrated(family, folder, declared):
    declare(folder, declared)
    assert_gives(folder, family("qwen3")[1])


@pytest.mark.parametrize(
    ("declared", "named"),
    [
        (modelopt("NVFP4_AWQ"), r"hf_quant_config\.json: weights quantized by 'modelopt NVFP4_AWQ'"),
        (modelopt("W4A16_AWQ"), "modelopt W4A16_AWQ"),
        ({"producer": {}, "quant_algo": "INT8_SQ"}, "modelopt INT8_SQ"),
        ({"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}, "modelopt MIXED_PRECISION"),
        (mixed("FP8", "W4A8_AWQ"), "modelopt W4A8_AWQ"),
        ({"quant_method": "gptq", "bits": 3}, "gptq of 3 bits"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "marlin of 4 bits"),
        (compressed("pack-quantized", type="int", num_bits=5), "compressed-tensors pack-quantized int5"),
        (compressed("marlin-24", type="int"), "compressed-tensors marlin-24"),
        (compressed() | {"transform_config": {"config_groups": {"u": {}}}}, "with transforms"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (compressed() | {"config_groups": [1]}, "quantization_config is malformed"),
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"group_size": 64, "bits": 4}, "a method with group_size, bits"),
        (FP8 | {"weight_block_size": [128]}, "weight_block_size must hold two numbers"),
    ],
)
def test_any_other_quantization_is_refused_by_name(folder, declared, named):
    declare(folder, declared)
    with pytest.raises(UserError, match=named):
        open_runner(folder, kernels="reference")


@pytest.mark.parametrize(
    ("extras", "named"),
    [
        ({"_scale": torch.ones(5, 1)}, r"has shape \[5, 1\], which can't scale \[64, 104\]"),
        ({"_scale": torch.ones(1), "_zero_point": torch.ones(1)}, "must be symmetric"),
    ],
)
def test_scales_that_do_not_fit(folder, extras, named):
    def convert(tensors):
        tensors[DOWN] = tensors[DOWN].to(torch.float8_e4m3fn)
        tensors |= {DOWN + suffix: tensor for suffix, tensor in extras.items()}

    edit_tensors(folder, convert)
    with pytest.raises(UserError, match=named):
        open_runner(folder, kernels="reference")


@pytest.mark.parametrize("bits", [4, 8])
def test_a_gptq_zero_point_of_0_borrows_from_its_neighbour(tmp_path, bits):
    """GPTQModel writes its first format by taking one from every field of a whole word at once."""
    count = 32 // bits
    zeros = [0, 5, 0, 0, 9, 15, 1, 0][:count]
    word = sum((zero - 1) << bits * place for place, zero in enumerate(zeros)) % 2**32
    tensors = {"qzeros": torch.tensor([[word]]).int(), "scales": torch.ones(1, count)}
    stored = StoredMatrix(tmp_path, "", count, count, Quantization(f"int{bits}", "gptq"), tensors.get)
    weight = read_quantized(stored, "qweight", torch.zeros(1, count, dtype=torch.int32))
    assert (-widen(weight)[:, 0]).tolist() == zeros


@pytest.mark.parametrize(
    "declared", [{"quant_method": "mxfp8", "weight_block_size": [1, 32]}, mixed("MXFP8", "NVFP4")["quantization"]]
)
def test_mxfp8_with_bare_exponents(family, tmp_path, declared):
    shutil.copytree(family("qwen3")[0], tmp_path, dirs_exist_ok=True)
    name, codes = "model.layers.0.mlp.up_proj.weight", torch.randn(104, 64).to(torch.float8_e4m3fn)
    exponents = torch.randint(120, 130, (104, 2), dtype=torch.uint8)
    edit_tensors(tmp_path, lambda tensors: tensors.update({name: codes, f"{name}_scale_inv": exponents}))
    edit_config(tmp_path, quantization_config=declared)
    expected = codes.float() * 2.0 ** (exponents - 127.0).repeat_interleave(32, dim=1)
    assert torch.equal(Weights(tmp_path).take(name, 104, 64), expected)
