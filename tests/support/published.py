"""Tiny checkpoints of the newer families, in the formats that they are published in."""

import re
import shutil

import torch

from tests.support.quantized import small_float
from tests.support.tiny_families import edit_config, edit_tensors, write_family

BLOCK = 16
E2M1 = torch.tensor([small_float(code, 2, 1) for code in range(16)])


def powers_of_two(size, *shape):
    return (torch.as_tensor(size).log2().round() - torch.randint(2, shape)).exp2()


def fp8(weight, name="weight_scale_inv", dtype=torch.float32):
    rows, columns = weight.shape
    scales = powers_of_two(weight.std() / 32, -(-rows // BLOCK), -(-columns // BLOCK))
    spread = scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[:rows, :columns]
    codes = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
    return {"weight": codes, name: scales.to(dtype)}, codes.float() * spread


def fp8_with_exponents(weight):
    return fp8(weight, "scale", torch.float8_e8m0fnu)


def nibbles(weight, group, table):
    """Random codes, two to a byte; their groups' scales; and the products."""
    rows, columns = weight.shape
    codes, scales = torch.randint(16, weight.shape), powers_of_two(weight.std() / table.std(), rows, columns // group)
    packed = (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8)
    return packed, scales, table[codes] * scales.repeat_interleave(group, 1)


def fp4(weight):
    packed, scales, values = nibbles(weight, 32, E2M1)
    return {"weight": packed.view(torch.int8), "scale": scales.to(torch.float8_e8m0fnu)}, values


def nvfp4(weight):
    packed, scales, values = nibbles(weight, 16, E2M1)
    overall = scales.max() / 8
    stored = {"weight": packed, "weight_scale": (scales / overall).to(torch.float8_e4m3fn), "weight_scale_2": overall}
    return stored | {"input_scale": torch.ones(())}, values


def int4(weight):
    packed, scales, values = nibbles(weight, 32, torch.arange(-8.0, 8))
    shape = torch.tensor(weight.shape)
    return {"weight_packed": packed.view(torch.int32), "weight_scale": scales.bfloat16(), "weight_shape": shape}, values


BLOCKS = {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"group_0": {"weights": {"type": "int", "num_bits": 4, "group_size": 32, "symmetric": True}}},
}
EXPERT = r"\.experts\.\d+\."
V4_DENSE = r"\.(wq_a|wq_b|wkv|wo_a|wo_b|w[123]|[eh]_proj|main_proj)\.(?<!compressor\.wkv\.)"
# The family, what it declares, and how each matrix is stored: by the first pattern in its name
PUBLISHED = {
    "Qwen3.5, FP8": ("qwen3_5_moe_text", BLOCKS, {r"_proj(_qkv|_z)?\.": fp8}),
    "Qwen3.5, NVFP4": ("qwen3_5_moe_text", NVFP4, {rf"{EXPERT}|self_attn\.[qkv]_proj|in_proj_(qkv|z)": nvfp4}),
    "DeepSeek-V3.2": ("deepseek_v32", BLOCKS, {r"(?<!eh)(?<!weights)_proj|indexer\.w[qk]": fp8}),
    "GLM-5": ("glm_moe_dsa", BLOCKS, {r"(?<!eh)(?<!weights)_proj|indexer\.w[qk]": fp8}),
    "DeepSeek-V4": ("deepseek_v4", BLOCKS | {"expert_dtype": "fp4"}, {EXPERT: fp4, V4_DENSE: fp8_with_exponents}),
    "DeepSeek-V4, NVFP4": (
        "deepseek_v4 dspark",
        BLOCKS | {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"layers.0.ffn.experts": NVFP4}},
        {rf"^mtp.*{EXPERT}": fp4, EXPERT: nvfp4, V4_DENSE: fp8_with_exponents},
    ),
    "Kimi K2.5": ("deepseek_v3", INT4, {EXPERT: int4}),
    "MiniMax M2": ("minimax_m2", BLOCKS, {rf"_proj\.|{EXPERT}": fp8}),
    "MiniMax M3": ("minimax_m3_vl_text", BLOCKS, {rf"_proj\.|{EXPERT}": fp8}),
}


def write_published(out, title, **changes):
    """The quantized folder, and a plain one with the same values."""
    name, declared, stored_by = PUBLISHED[title]
    sizes = {"moe_intermediate_size": 64} | ({"intermediate_size": 64} if re.search("v4|minimax", name) else {})
    plain = write_family(out / "plain", name, **sizes | changes)
    quantized, values, used = shutil.copytree(plain, out / "quantized"), {}, set()

    def quantize(tensors):
        for key in [key for key, tensor in tensors.items() if key.endswith(".weight") and tensor.dim() == 2]:
            if pattern := next((pattern for pattern in stored_by if re.search(pattern, key)), None):
                parts, values[key] = stored_by[pattern](tensors.pop(key))
                tensors |= {key.removesuffix("weight") + ending: part for ending, part in parts.items()}
                used.add(pattern)

    edit_tensors(quantized, quantize)
    assert used == set(stored_by)
    edit_config(quantized, quantization_config=declared)
    edit_tensors(plain, lambda tensors: tensors.update(values))
    return quantized, plain
