"""How a folder says that its weights are quantized. The tensors' own names and types tell the rest."""

import functools
import re
from dataclasses import dataclass, replace
from fnmatch import translate
from pathlib import Path
from typing import Any

from twostroke.checkpoint.folder import read_config
from twostroke.checkpoint.wrappers import text_config, text_name
from twostroke.cluster.errors import UserError
from twostroke.cluster.values import parse, shown

FP8 = "float8_e4m3fn"
_IGNORING = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules")
SUPPORTED = "FP8, MXFP4, NVFP4, and AWQ, GPTQ or compressed-tensors integers of 4 or 8 bits"


@dataclass(frozen=True)
class Quantization:
    precision: str = ""  # of the codes; empty where the weights are plain, as when only the KV cache was calibrated
    packing: str = ""  # of a `qweight`: awq, gptq or gptq_v2
    symmetric: bool = False
    blocks: tuple[tuple[int, int], ...] = ()  # the heights and widths that one scale may cover
    ignored: tuple[str, ...] = ()  # the modules that stay plain: prefixes, globs, or regular expressions after "re:"
    fp8_beside_experts: bool = False

    def estimated_bytes(self, name: str) -> float | None:
        """For each value of a matrix, with its scales, where no header tells. None if it is plain."""
        if not self.precision or name.startswith("lm_head."):
            return None
        if self.fp8_beside_experts and self.precision != FP8:
            return _BYTES["nvfp4" if "nvfp4" in self.precision else "mxfp4"] if ".experts." in name else 1.0
        return None if _any_of(self.ignored).match(name) else _BYTES[self.precision.split()[-1]]


_BYTES = {FP8: 1.0, "int8": 1.0, "mxfp4": 17 / 32, "nvfp4": 9 / 16, "int4": 35 / 64}


@functools.cache
def _any_of(patterns: tuple[str, ...]) -> re.Pattern[str]:
    globs = [text_name(each) or each for each in patterns if not each.startswith("re:")]
    parts = [each[3:] for each in patterns if each.startswith("re:")]
    parts += [translate(each + ending) for each in globs for ending in ("", ".*")]
    try:
        return re.compile("|".join(parts) or "$^")
    except re.error as error:
        raise UserError(f"the quantization_config ignores a malformed pattern: {error}") from None


_SCHEMES = {
    "": Quantization(),
    "fp8": Quantization(FP8),
    "fp8 with fp4 experts": Quantization("mxfp4"),
    "fbgemm_fp8": Quantization(FP8),
    "mxfp8": Quantization(FP8),
    "modelopt MXFP8": Quantization(FP8),
    "mxfp4": Quantization("mxfp4"),
    "modelopt FP8": Quantization(FP8),
    "modelopt FP8_PER_CHANNEL_PER_TOKEN": Quantization(FP8),
    "modelopt NVFP4": Quantization("nvfp4"),
    "modelopt W4A16_NVFP4": Quantization("nvfp4"),
    "awq gemm of 4 bits": Quantization("int4", "awq"),
    **{f"{kind} of {bits} bits": Quantization(f"int{bits}", kind) for kind in ("gptq", "gptq_v2") for bits in (4, 8)},
    "compressed-tensors float-quantized float8": Quantization(FP8),
    "compressed-tensors naive-quantized float8": Quantization(FP8),
    "compressed-tensors mxfp8-quantized float8": Quantization(FP8),
    "compressed-tensors nvfp4-pack-quantized float4": Quantization("nvfp4"),
    "compressed-tensors mxfp4-pack-quantized float4": Quantization("mxfp4"),
    **{
        f"compressed-tensors {kind}-quantized int{bits}": Quantization(f"int{bits}")
        for kind in ("pack", "int", "naive")
        for bits in (4, 8)
    },
}


def read_quantization(folder: Path) -> Quantization:
    """Refuses, by its name, a scheme that can't be read."""
    config, source = text_config(read_config(folder / "config.json")), folder / "config.json"
    key = next((key for key in ("quantization_config", "compression_config", "quantization") if config.get(key)), "")
    declared = config.get(key)
    if not declared:
        source, key = folder / "hf_quant_config.json", "quantization"
        declared = read_config(source).get(key) or read_config(source)
    if not isinstance(declared, dict):
        raise UserError(f"{source}: {key} must be an object, not {shown(declared)}")
    try:
        schemes, blocks = sorted(_schemes(declared, config)), _blocks(declared)
    except (AttributeError, TypeError):
        raise UserError(f"{source}: {key} is malformed") from None
    if unknown := [scheme for scheme in schemes if scheme not in _SCHEMES]:
        raise UserError(f"{source}: weights quantized by {shown(unknown[0])} are not supported, only {SUPPORTED}")
    if any(not isinstance(block, list) or len(block) != 2 for block in blocks):
        raise UserError(f"{source}: weight_block_size must hold two numbers")
    sizes = [[parse(int, size, f"{source}: a block's or group's size", low=1) for size in block] for block in blocks]
    return replace(
        _SCHEMES[schemes[0]],
        precision=" and ".join(sorted({_SCHEMES[scheme].precision for scheme in schemes})),
        symmetric=declared.get("sym") is True,
        blocks=tuple((height, width) for height, width in sizes),
        ignored=tuple(str(each) for key in _IGNORING if isinstance(declared.get(key), list) for each in declared[key]),
        fp8_beside_experts=declared.get("quant_method") == "fp8",
    )


def _schemes(declared: dict[str, Any], config: dict[str, Any]) -> set[str]:
    """One name, or several where layers differ."""
    method = str(declared.get("quant_method") or "").casefold()
    if "quant_algo" in declared or method.startswith("modelopt"):
        own = declared.get("quantization") or declared
        mixed = str(own.get("quant_algo")).upper() == "MIXED_PRECISION" and own.get("quantized_layers")
        algorithms = {each.get("quant_algo") for each in (mixed.values() if mixed else [own])}
        return {f"modelopt {str(algorithm).upper()}" for algorithm in algorithms if algorithm} or {""}
    if method in ("compressed-tensors", "sparseml"):
        return _compressed_schemes(declared)
    if method == "awq":
        return {f"awq {str(declared.get('version') or 'gemm').casefold()} of {declared.get('bits', 4)} bits"}
    if method == "gptq":
        kind = (
            "marlin" if declared.get("is_marlin_format") else declared.get("checkpoint_format", declared.get("format"))
        )
        return {f"{str(kind or 'gptq').casefold()} of {declared.get('bits')} bits"}
    if method == "fp8" and "fp4" in (config.get("expert_dtype"), declared.get("expert_dtype")):
        return {"fp8 with fp4 experts"}
    if declared.get("load_in_4bit") or declared.get("load_in_8bit"):
        return {"bitsandbytes"}
    return {method or (f"a method with {', '.join(declared)}" if declared else "")}


def _compressed_schemes(declared: dict[str, Any]) -> set[str]:
    if declared.get("transform_config"):
        return {"compressed-tensors with transforms"}
    if (sparsity := (declared.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        return {f"compressed-tensors {sparsity}"}
    return {
        f"compressed-tensors {group.get('format') or declared.get('format')} "
        f"{group['weights'].get('type', 'int')}{group['weights'].get('num_bits')}"
        for group in _config_groups(declared)
    } or {""}


def _blocks(declared: dict[str, Any]) -> list[Any]:
    places = [declared, *(group["weights"] for group in _config_groups(declared))]
    blocks = [place.get(key) for place in places for key in ("weight_block_size", "block_structure")]
    groups = [[1, place["group_size"]] for place in places if place.get("group_size") not in (None, -1, 0)]
    return [*filter(None, blocks), *groups]


def _config_groups(declared: dict[str, Any]) -> list[dict[str, Any]]:
    return [group for group in (declared.get("config_groups") or {}).values() if group.get("weights")]
