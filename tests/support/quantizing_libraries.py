"""Has each quantizing library write a checkpoint in its layout, and beside it a plain one of its dequantized weights.

python -m tests.support.quantizing_libraries MODEL OUT [LAYOUT ...]

It is a process of its own because transformers behaves otherwise once it can import these libraries.
"""

import json
import os
import runpy
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest.mock import MagicMock

import torch
from safetensors.torch import load_file, save_file

ROOT = Path(__file__).parents[2]
LIBRARIES = ROOT / "build" / "oracles"  # `make test` installs them


def write_layouts(model, out, *names):
    """For each layout, the folders out/NAME and out/NAME-plain."""
    command = [sys.executable, "-m", "tests.support.quantizing_libraries", str(model), str(out), *names]
    environment = os.environ | {"PYTHONPATH": str(LIBRARIES), "HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-4000:]


def random_words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def random_scales(weight, *shape, spread):
    """Of few bits, so that a library's 16-bit products are exact."""
    return torch.randint(4, 8, shape) * 2.0 ** (weight.std() / spread / 6).log2().round()


def by_matrix(convert, declared, file="config.json"):
    """`convert` gives a matrix's stored tensors, by the ends of their names, and its dequantized weight."""

    def write(model, quantized, plain):
        stored = load_file(model / "model.safetensors")
        values = dict(stored)
        for name in [name for name in stored if "_proj" in name and name.endswith(".weight")]:
            tensors, values[name] = convert(stored.pop(name), name)
            stored |= {name.removesuffix("weight") + ending: tensor for ending, tensor in tensors.items()}
        save(quantized, stored)
        save(plain, values)
        config = json.loads((quantized / file).read_text()) if file == "config.json" else {}
        (quantized / file).write_text(json.dumps(config | declared))

    return write


def save(folder, tensors):
    save_file(
        {name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )


def awq(weight, _):
    dequantize = runpy.run_path(LIBRARIES / "awq/utils/packing_utils.py")["dequantize_gemm"]  # the rest needs a GPU
    outputs, inputs = weight.shape
    codes, zeros = random_words(inputs, outputs // 8), random_words(inputs // 128, outputs // 8)
    scales = random_scales(weight, inputs // 128, outputs, spread=6).half()
    return {"qweight": codes, "qzeros": zeros, "scales": scales}, dequantize(codes, zeros, scales, 4, 128).T.float()


def gptq(weight, name, bits, group, symmetric=False, act_order=False, version=1):
    sys.modules.setdefault("datasets", MagicMock(__spec__=MagicMock(), __version__="0"))  # only calibration uses it
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    outputs, inputs = weight.shape
    layer = (qlinear_torch_zp if version == 1 else qlinear_torch).QuantLinear(
        bits, group, inputs, outputs, False, g_idx=True
    )
    layer.qweight, layer.qzeros = random_words(*layer.qweight.shape), random_words(*layer.qzeros.shape) & 0x7E7E7E7E
    layer.scales = random_scales(weight, *layer.scales.shape, spread=2**bits / 3)
    if symmetric:
        layer.qzeros.fill_(0x77777777)
    if act_order:  # matrices over one input have one Hessian, and so one order
        seed = len(name.rpartition("_proj")[0].rpartition(".")[0]) + ("o_proj" in name or "down_proj" in name)
        layer.g_idx = layer.g_idx[torch.randperm(inputs, generator=torch.Generator().manual_seed(seed))]
    tensors = layer.state_dict() | {"scales": layer.scales.half(), "bias": torch.zeros(outputs).half()}
    values, layer.outfeatures = [], 128  # with a g_idx, it fails on more outputs than inputs
    for parts in zip(*[each.chunk(outputs // 128, dim=1) for each in (layer.qweight, layer.qzeros, layer.scales)]):
        layer.qweight, layer.qzeros, layer.scales = parts
        values.append(layer(torch.eye(inputs)).T)
    return tensors, torch.cat(values)


def modelopt(weight, _):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    codes, scales, overall = NVFP4QTensor.quantize(weight, 16)
    values = codes.dequantize(torch.float32, scale=scales, double_scale=overall, block_sizes={-1: 16})
    tensors = {"weight": codes._quantized_data, "weight_scale": scales, "weight_scale_2": overall}
    return tensors | {"input_scale": torch.ones(())}, values


def deepseek_v4(weight, name):
    """Experts in FP4, and the rest in blocks of FP8, all with exponents for scales."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    outputs, inputs = weight.shape
    if ".experts." in name:
        codes, grid, spread = (
            torch.randint(-128, 128, (outputs, inputs // 2), dtype=torch.int8),
            (outputs, inputs // 32),
            3,
        )
    else:
        codes, grid, spread = (100 * torch.randn_like(weight)).clamp(-448, 448), (outputs // 128, inputs // 128), 100
        codes = codes.to(torch.float8_e4m3fn)
    scales = ((weight.std() / spread).log2().round() - torch.randint(2, grid)).exp2().to(torch.float8_e8m0fnu)
    return {"weight": codes, "scale": scales}, Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)


def gpt_oss(model, quantized, plain):
    """Its tensors of all experts, in a family that twostroke has."""
    from transformers import AutoModelForCausalLM
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    stored = AutoModelForCausalLM.from_pretrained(model).state_dict()
    values = dict(stored)
    for name in [name for name in stored if ".experts." in name]:
        *rows, inputs = (weight := stored.pop(name)).shape
        blocks = stored[f"{name}_blocks"] = torch.randint(256, (*rows, inputs // 32, 16), dtype=torch.uint8)
        exponents = 127 + int((weight.std() / 3).log2()) - torch.randint(2, (*rows, inputs // 32), dtype=torch.uint8)
        stored[f"{name}_scales"] = exponents
        values[name] = convert_moe_packed_tensors(blocks, exponents, dtype=torch.float32).transpose(1, 2)
    save(quantized, stored)
    save(plain, values)
    config = json.loads((model / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (quantized / "config.json").write_text(json.dumps(config))


def compressed_tensors(model, quantized, plain, preset, **changes):
    """Rounds to nearest, as llm-compressor does without data. The library does the rest."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
    from transformers import AutoModelForCausalLM

    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = arguments = scheme.weights.model_copy(update=changes)
    network = AutoModelForCausalLM.from_pretrained(model, dtype="auto").requires_grad_(False)
    apply_quantization_config(network, QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"]))
    for layer in [layer for layer in network.modules() if hasattr(layer, "weight_scale")]:
        weight, overall = layer.weight, None
        if hasattr(layer, "weight_global_scale"):
            overall = layer.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
        rows, columns = (*layer.weight_scale.shape, 1)[:2]
        cells = weight.view(rows, -1, columns, weight.shape[1] // columns)
        scales, zeros = calculate_qparams(cells.amin((1, 3)), cells.amax((1, 3)), arguments, overall)
        layer.weight_scale.copy_(scales.view(layer.weight_scale.shape))
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.copy_(zeros.view(layer.weight_zero_point.shape))

    def state():
        tied = network.config.tie_word_embeddings
        return {name: each.clone() for name, each in network.state_dict().items() if not (tied and "lm_head" in name)}

    names, compressor = set(state()), ModelCompressor.from_pretrained_model(network)
    compressor.compress_model(network)
    compressor.update_config(quantized)
    save(quantized, state())
    compressor.decompress_model(network)
    save(plain, {name: each for name, each in state().items() if name in names and name.endswith((".weight", ".bias"))})


def declaring(method, **more):
    return {"quantization_config": {"quant_method": method} | more}


def gptq_layout(bits, group, **options):
    more = {"sym": bool(options.get("symmetric")), "desc_act": bool(options.get("act_order"))}
    more["checkpoint_format"] = "gptq_v2" if options.get("version") == 2 else "gptq"
    return by_matrix(
        partial(gptq, bits=bits, group=group, **options), declaring("gptq", bits=bits, group_size=group, **more)
    )


DENSE = {
    "awq": by_matrix(awq, declaring("awq", bits=4, group_size=128, zero_point=True, version="GEMM")),
    "gptq": gptq_layout(4, 128, symmetric=True),
    "gptq-act-order": gptq_layout(4, 128, symmetric=True, act_order=True),
    "gptq-v2": gptq_layout(4, 32, version=2),
    "gptq-8-bits": gptq_layout(8, -1),
    "modelopt-nvfp4": by_matrix(modelopt, {"quantization": {"quant_algo": "NVFP4"}}, "hf_quant_config.json"),
    **{
        preset: partial(compressed_tensors, preset=preset)
        for preset in ("W4A16", "W4A16_ASYM", "W8A16", "W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4", "MXFP4A16")
    },
    "W4A16-of-64": partial(compressed_tensors, preset="W4A16", group_size=64),
}
MOE = {
    "deepseek-v4": by_matrix(deepseek_v4, declaring("fp8", weight_block_size=[128, 128]) | {"expert_dtype": "fp4"}),
    "gpt-oss": gpt_oss,
    "awq-experts": DENSE["awq"],
}


def main(model, out, *names):
    for name in names:
        torch.manual_seed(0)
        folders = [shutil.copytree(model, Path(out, name + ending)) for ending in ("", "-plain")]
        (DENSE | MOE)[name](Path(model), *folders)


if __name__ == "__main__":
    main(*sys.argv[1:])
