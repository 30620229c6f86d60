"""Qwen3-MoE: Qwen3's attention, and experts picked by a softmax."""

from dataclasses import replace

from twostroke.engine.models.config import Config, architecture
from twostroke.engine.models.families import llama, qwen2
from twostroke.engine.models.spec import Architecture, LayerSpec, MoESpec


def describe(config: Config) -> Architecture:
    attention = replace(llama.attention(config), qk_norm=True, window=qwen2.sliding_window(config))
    count = config.whole("num_experts", config.get("num_local_experts"))
    picked = config.whole("num_experts_per_tok", high=count)
    experts = MoESpec(count, picked, config.whole("moe_intermediate_size"), config.switch("norm_topk_prob"))
    dense, step = config.indices("mlp_only_layers"), config.whole("decoder_sparse_step", 1)
    mlps = (llama.mlp(config) if index in dense or (index + 1) % step else experts for index in range(config.depth))
    return architecture(config, (LayerSpec(attention, mlp) for mlp in mlps))
