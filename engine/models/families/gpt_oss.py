"""gpt-oss: windows in every other layer, attention sinks, and experts with biases and a clamped activation."""

from dataclasses import replace

from twostroke.engine.models.config import Config, architecture
from twostroke.engine.models.families import llama
from twostroke.engine.models.spec import Architecture, LayerSpec, MoESpec
from twostroke.kernels.activation import Activation


def describe(config: Config) -> Architecture:
    full, count = replace(llama.attention(config), sinks=True), config.whole("num_local_experts", 128)
    activation = Activation(
        config.number("swiglu_alpha", 1.702), limit=config.number("swiglu_limit", 7.0), up_offset=1.0
    )
    picked, inner = config.whole("num_experts_per_tok", 4, high=count), config.whole("intermediate_size")
    experts = MoESpec(count, picked, inner, normalise=True, activation=activation, gpt_oss=True)
    kinds = {"full_attention": full, "sliding_attention": replace(full, window=config.whole("sliding_window", 128))}
    attentions = config.layer_types(kinds, ["sliding_attention", "full_attention"] * config.depth)
    return architecture(config, (LayerSpec(attention, experts) for attention in attentions))
