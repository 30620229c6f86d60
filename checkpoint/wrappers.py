"""The language model inside a multimodal checkpoint: its config, and its tensors under the names of a plain one."""

import re
from typing import Any

# The model_type of each wrapper that passes text straight to its language model, with that model's usual one
TEXT_TYPES = {
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "kimi_k25": "deepseek_v3",
    "mistral3": "mistral",
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "minimax_m3_vl": "minimax_m3_vl_text",
}
_OUTER_KEYS = ("architectures", "dtype", "torch_dtype", "eos_token_id", "quantization_config", "tie_word_embeddings")
_ENCODER = re.compile(
    r"(model\.)?(visual|(vision|audio)_tower|embed_(vision|audio)|(mm|multi_modal)_projector|patch_merge_mlp)\."
)
_PREFIX = re.compile(r"(model\.)?language_model\.(model\.)?")


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """Any other config is returned as it is."""
    text_type, text = TEXT_TYPES.get(str(config.get("model_type"))), config.get("text_config")
    if text_type is None:
        return config
    if not isinstance(text, dict):  # a fine-tune of the language model alone may keep the wrapper's type
        return config | {"model_type": text_type}
    return {"model_type": text_type} | text | {key: config[key] for key in _OUTER_KEYS if config.get(key)}


def text_name(name: str) -> str | None:
    """None for a tensor that only images or sound go through."""
    if _ENCODER.match(name):
        return None
    if not (prefix := _PREFIX.match(name)):
        return name
    rest = re.sub(r"^blocks\.", "layers.", name[prefix.end() :])  # as transformers saves Kimi's
    return rest if rest.startswith("lm_head.") else f"model.{rest}"
