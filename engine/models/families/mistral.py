"""Mistral: Llama with a sliding window."""

from dataclasses import replace

from twostroke.engine.models.config import Config, architecture
from twostroke.engine.models.families import llama, qwen2
from twostroke.engine.models.spec import Architecture, LayerSpec


def describe(config: Config) -> Architecture:
    config = config.with_defaults(sliding_window=4096, num_key_value_heads=8)
    attention, mlp = llama.attention(config), llama.mlp(config)
    windows = qwen2.windows(config, config.whole("sliding_window", 0, low=0), first_sliding=0)
    return architecture(config, (LayerSpec(replace(attention, window=window), mlp) for window in windows))
