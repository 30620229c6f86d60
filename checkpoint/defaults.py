"""Completes a config.json as transformers does. A key that is left out has the size of its family's first model."""

from collections.abc import Mapping
from typing import Any

from twostroke.checkpoint.wrappers import text_config

_ALIASES = {"kimi_k2": "deepseek_v3", "ministral": "mistral", "minimax_m3": "minimax_m3_vl_text"}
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
    "qwen3_5_text": (248320, 4096, 12288, 32, 16, 32768),
    "qwen3_5_moe_text": (248320, 2048, 512, 40, 16, 32768),
    "glm4_moe": (151552, 4096, 10944, 46, 96, 131072),
    "deepseek_v3": (129280, 7168, 18432, 61, 128, 4096),
    "deepseek_v32": (129280, 7168, 18432, 61, 128, 163840),
    "glm_moe_dsa": (154880, 6144, 12288, 78, 64, 202752),
    "deepseek_v4": (129280, 4096, 2048, 43, 64, 1048576),
    "gpt_oss": (201088, 2880, 2880, 36, 64, 131072),
    "gemma3_text": (262208, 2304, 9216, 26, 8, 131072),
    "gemma4_text": (262144, 2304, 9216, 30, 8, 131072),
    "minimax_m2": (200064, 3072, 1536, 62, 48, 196608),
    "minimax_m3_vl_text": (200064, 6144, 3072, 60, 64, 524288),
}
_EXPERTS = {"num_local_experts": 128, "num_experts_per_tok": 8}
_LATENTS = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_QWEN3_5 = {"head_dim": 256, "partial_rotary_factor": 0.25}
_SPARSE = _EXPERTS | _LATENTS | {"moe_intermediate_size": 2048, "num_local_experts": 256, "index_topk": 2048}
_SPARSE_MLP = {"first_k_dense_replace": 3, "routed_scaling_factor": 2.5}
_GLM5 = {"q_lora_rank": 2048, "index_n_heads": 32, "qk_nope_head_dim": 192, "v_head_dim": 256, "rms_norm_eps": 1e-5}
_GPT_OSS = {
    "head_dim": 64,
    "num_key_value_heads": 8,
    "attention_bias": True,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150_000.0,
}
_GPT_OSS_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
_GEMMA = {"head_dim": 256, "num_key_value_heads": 4, "tie_word_embeddings": True, "rope_theta": 1e6}
_GEMMA4_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25}
_PARTLY_ROTATED = (
    "glm4_moe",
    "qwen3_5_text",
    "qwen3_5_moe_text",
    "deepseek_v4",
    "gemma4_text",
    "minimax_m2",
    "minimax_m3_vl_text",
)
# Where kinds of layer have a rope each: the key of the one that reaches furthest, and of the windows'
_ROPE_KEYS = {
    "deepseek_v4": ("compress", "main"),
    **dict.fromkeys(("gemma3_text", "gemma4_text"), ("full_attention", "sliding_attention")),
}
_OTHERS: dict[str, Mapping[str, Any]] = {
    "qwen3_moe": _EXPERTS | {"moe_intermediate_size": 768, "num_key_value_heads": 4},
    "qwen3_5_text": _QWEN3_5 | {"num_key_value_heads": 4},
    "qwen3_5_moe_text": _QWEN3_5 | {"num_key_value_heads": 2},
    "glm4_moe": _EXPERTS | {"moe_intermediate_size": 1408, "num_key_value_heads": 8},
    "deepseek_v3": _EXPERTS | _LATENTS | {"moe_intermediate_size": 2048, "num_local_experts": 256},
    "deepseek_v32": {**_SPARSE, **_SPARSE_MLP, "q_lora_rank": 1536, "index_n_heads": 64, "n_group": 8, "topk_group": 4},
    "glm_moe_dsa": {**_SPARSE, **_SPARSE_MLP, **_GLM5},
    "deepseek_v4": {"index_n_heads": 64, "index_topk": 512},
    "gpt_oss": {**_GPT_OSS, "rope_parameters": _GPT_OSS_ROPE},
    "gemma3_text": {**_GEMMA, "sliding_window": 4096},
    "gemma4_text": {**_GEMMA, "sliding_window": 512, "rope_parameters": _GEMMA4_ROPE},
    "minimax_m2": {"head_dim": 128, "num_key_value_heads": 8, "rope_theta": 5e6},
    "minimax_m3_vl_text": {"head_dim": 128, "num_key_value_heads": 4, "rope_theta": 5e6},
}


def family_of(model_type: object) -> str:
    return _ALIASES.get(str(model_type), str(model_type))


def completed(config: dict[str, Any]) -> dict[str, Any]:
    config = text_config(config)
    family = family_of(config.get("model_type"))
    if family not in _SIZES:
        return config
    config = {**dict(zip(_SIZE_KEYS, _SIZES[family], strict=True)), **_OTHERS.get(family, {}), **config}
    ropes, keys = config.get("rope_parameters"), _ROPE_KEYS.get(family, ())
    if isinstance(ropes, dict) and ropes.keys() & keys:
        config |= dict(zip(("rope_parameters", "local_rope_parameters"), map(ropes.get, keys), strict=True))
    return config if family in _PARTLY_ROTATED else _rotating_whole_heads(config)


def _rotating_whole_heads(config: dict[str, Any]) -> dict[str, Any]:
    """These families ignore partial_rotary_factor, wherever it stands."""
    return {
        key: _rotating_whole_heads(value) if key.startswith("rope_") and isinstance(value, dict) else value
        for key, value in config.items()
        if key != "partial_rotary_factor"
    }
