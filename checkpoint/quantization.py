"""How a folder says that its weights are quantized. Of all the ways, only 8-bit floats with scales can be read."""

from pathlib import Path
from typing import Any

from twostroke.checkpoint.folder import read_config
from twostroke.cluster.errors import UserError
from twostroke.cluster.values import parse, shown

_FP8 = {
    "fp8",
    "fbgemm_fp8",
    "modelopt FP8",
    "modelopt FP8_PER_CHANNEL_PER_TOKEN",
    "compressed-tensors float-quantized",
}


def read_fp8_block(folder: Path) -> tuple[int, ...]:
    """The (height, width) that one scale covers, or () if only the scales' shapes tell. Refuses other quantizations."""
    config, source = read_config(folder / "config.json"), folder / "config.json"
    key = next((key for key in ("quantization_config", "compression_config", "quantization") if config.get(key)), "")
    declared = config.get(key)
    if not declared:
        source, key = folder / "hf_quant_config.json", "quantization"
        declared = read_config(source).get(key) or read_config(source)
    if not isinstance(declared, dict):
        raise UserError(f"{source}: {key} must be an object, not {shown(declared)}")
    try:
        scheme, block = _scheme(declared), _block(declared)
    except (AttributeError, TypeError):
        raise UserError(f"{source}: {key} is malformed") from None
    if scheme and scheme not in _FP8:
        raise UserError(f"{source}: weights quantized by {shown(scheme)} are not supported, only FP8")
    if not isinstance(block, list) or len(block) not in (0, 2):
        raise UserError(f"{source}: weight_block_size must hold two numbers")
    return tuple(parse(int, size, f"{source}: weight_block_size", low=1) for size in block)


def _scheme(declared: dict[str, Any]) -> str:
    """Empty where the weights are plain, as when only the KV cache was calibrated."""
    method = str(declared.get("quant_method") or "").casefold()
    if "quant_algo" in declared or method == "modelopt":
        algorithm = (declared.get("quantization") or declared).get("quant_algo")
        return f"modelopt {str(algorithm).upper()}" if algorithm else ""
    if method in ("compressed-tensors", "sparseml"):
        if declared.get("transform_config"):
            return "compressed-tensors with transforms"
        if (sparsity := (declared.get("sparsity_config") or {}).get("format", "dense")) != "dense":
            return f"compressed-tensors {sparsity}"
        kinds = {(weights.get("type"), weights.get("num_bits")) for weights in _weight_schemes(declared)}
        if kinds == {("float", 8)} and declared.get("format") == "naive-quantized":  # its name when inputs stay wide
            return "compressed-tensors float-quantized"
        return f"compressed-tensors {declared.get('format')}" if kinds else ""
    if declared.get("load_in_4bit") or declared.get("load_in_8bit"):
        return "bitsandbytes"
    return method or (f"a method with {', '.join(declared)}" if declared else "")


def _block(declared: dict[str, Any]) -> Any:
    blocks = [declared.get("weight_block_size"), *(each.get("block_structure") for each in _weight_schemes(declared))]
    return next(filter(None, blocks), [])


def _weight_schemes(declared: dict[str, Any]) -> list[dict[str, Any]]:
    return [group["weights"] for group in (declared.get("config_groups") or {}).values() if group.get("weights")]
