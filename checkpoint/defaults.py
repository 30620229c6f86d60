"""Completes a config.json as transformers does. A key that is left out has the size of its family's first model."""

from typing import Any

_ALIASES = {"kimi_k2": "deepseek_v3", "ministral": "mistral"}
_SIZE_KEYS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "max_position_embeddings",
)
_SIZES = {
    "llama": (32000, 4096, 11008, 32, 32, 2048),
    "mistral": (32000, 4096, 14336, 32, 32, 131072),
    "qwen2": (151936, 4096, 22016, 32, 32, 32768),
    "qwen3": (151936, 4096, 22016, 32, 32, 32768),
    "qwen3_moe": (151936, 2048, 6144, 24, 32, 32768),
    "glm4_moe": (151552, 4096, 10944, 46, 96, 131072),
    "deepseek_v3": (129280, 7168, 18432, 61, 128, 4096),
}
_EXPERTS = {"num_local_experts": 128, "num_experts_per_tok": 8}
_LATENTS = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_OTHERS = {
    "qwen3_moe": _EXPERTS | {"moe_intermediate_size": 768, "num_key_value_heads": 4},
    "glm4_moe": _EXPERTS | {"moe_intermediate_size": 1408, "num_key_value_heads": 8},
    "deepseek_v3": _EXPERTS | _LATENTS | {"moe_intermediate_size": 2048, "num_local_experts": 256},
}


def family_of(model_type: object) -> str:
    return _ALIASES.get(str(model_type), str(model_type))


def completed(config: dict[str, Any]) -> dict[str, Any]:
    family = family_of(config.get("model_type"))
    if family not in _SIZES:
        return config
    config = dict(zip(_SIZE_KEYS, _SIZES[family], strict=True)) | _OTHERS.get(family, {}) | config
    return config if family == "glm4_moe" else _rotating_whole_heads(config)


def _rotating_whole_heads(config: dict[str, Any]) -> dict[str, Any]:
    """These families ignore partial_rotary_factor, wherever it stands."""
    return {
        key: _rotating_whole_heads(value) if key.startswith("rope_") and isinstance(value, dict) else value
        for key, value in config.items()
        if key != "partial_rotary_factor"
    }
