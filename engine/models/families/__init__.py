"""Each family turns its config.json into an `Architecture`. Nothing here imports torch."""

from collections.abc import Callable

from twostroke.checkpoint.defaults import family_of
from twostroke.cluster.values import shown
from twostroke.engine.models.config import Config
from twostroke.engine.models.families import deepseek_v3, glm4_moe, llama, mistral, qwen2, qwen3, qwen3_moe
from twostroke.engine.models.spec import Architecture

FAMILIES: dict[str, Callable[[Config], Architecture]] = {
    "llama": llama.describe,
    "mistral": mistral.describe,
    "qwen2": qwen2.describe,
    "qwen3": qwen3.describe,
    "qwen3_moe": qwen3_moe.describe,
    "glm4_moe": glm4_moe.describe,
    "deepseek_v3": deepseek_v3.describe,
}


def describe(config: Config) -> Architecture:
    model_type, classes = str(config.get("model_type")), [str(name) for name in config.sequence("architectures")]
    family = family_of(model_type)
    # The same model_type also covers classifiers and drafts. A bare model has an output layer if that is tied.
    bare = f"{family.replace('_', '')}model"
    if family not in FAMILIES or (classes and not classes[0].endswith("ForCausalLM") and classes[0].lower() != bare):
        named = f"{shown(classes[0])} (model_type {shown(model_type)})" if classes else shown(model_type)
        raise config.fault(f"the architecture {named} is not supported, only causal models of {', '.join(FAMILIES)}")
    if not config.switch("is_causal", True):
        raise config.fault("is_causal is false, and only causal models are supported")
    return FAMILIES[family](config)
