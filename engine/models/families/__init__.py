"""Each family turns its config.json into an `Architecture`. Nothing here imports torch."""

from collections.abc import Callable

from twostroke.checkpoint.defaults import family_of
from twostroke.cluster.values import shown
from twostroke.engine.models.config import Config
from twostroke.engine.models.families import (
    deepseek_v3,
    deepseek_v4,
    deepseek_v32,
    gemma,
    glm4_moe,
    gpt_oss,
    llama,
    minimax,
    mistral,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
)
from twostroke.engine.models.spec import Architecture

FAMILIES: dict[str, Callable[[Config], Architecture]] = {
    "llama": llama.describe,
    "mistral": mistral.describe,
    "qwen2": qwen2.describe,
    "qwen3": qwen3.describe,
    "qwen3_moe": qwen3_moe.describe,
    "qwen3_5_text": qwen3_5.describe,
    "qwen3_5_moe_text": qwen3_5.describe_moe,
    "glm4_moe": glm4_moe.describe,
    "deepseek_v3": deepseek_v3.describe,
    "deepseek_v32": deepseek_v32.describe,
    "glm_moe_dsa": deepseek_v32.describe_glm,
    "deepseek_v4": deepseek_v4.describe,
    "gpt_oss": gpt_oss.describe,
    "gemma3_text": gemma.describe_3,
    "gemma4_text": gemma.describe_4,
    "minimax_m2": minimax.describe_m2,
    "minimax_m3_vl_text": minimax.describe_m3,
}
UNCHECKABLE = {"kimi_k3": "Kimi K3", "deepseek_v41": "DeepSeek-V4.1"}
GENERATING = ("ForCausalLM", "ForConditionalGeneration")


def describe(config: Config) -> Architecture:
    model_type, classes = str(config.get("model_type")), [str(name) for name in config.sequence("architectures")]
    family = family_of(model_type)
    if family in UNCHECKABLE:
        raise config.fault(
            f"{UNCHECKABLE[family]} ({family}) is not supported: transformers has no model to check it against"
        )
    # The same model_type also covers classifiers and drafts. A bare model has an output layer if that is tied.
    bare = f"{family}model".replace("_", "")
    causal = not classes or classes[0].endswith(GENERATING) or classes[0].lower().replace("_", "") == bare
    if family not in FAMILIES or not causal:
        named = f"{shown(classes[0])} (model_type {shown(model_type)})" if classes else shown(model_type)
        raise config.fault(f"the architecture {named} is not supported, only causal models of {', '.join(FAMILIES)}")
    if not config.switch("is_causal", True):
        raise config.fault("is_causal is false, and only causal models are supported")
    return FAMILIES[family](config)
