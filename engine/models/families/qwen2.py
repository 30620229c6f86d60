"""Qwen2 and Qwen2.5: biases on the queries, keys and values, and an optional window in the later layers."""

from dataclasses import replace

from twostroke.engine.models.config import Config, architecture
from twostroke.engine.models.families import llama
from twostroke.engine.models.spec import Architecture, AttentionSpec, LayerSpec


def sliding_window(config: Config) -> int:
    size = config.with_defaults(sliding_window=4096).whole("sliding_window", 0, low=0)
    return size if config.switch("use_sliding_window") else 0


def windows(config: Config, size: int, first_sliding: int) -> list[int]:
    """Each layer's window, or 0. Where there is a list of layer_types, it decides."""
    types = ["full_attention" if kind == "attention" else kind for kind in config.sequence("layer_types")]
    if not types:
        return [size if index >= first_sliding else 0 for index in range(config.depth)]
    if len(types) < config.depth or any(kind not in ("full_attention", "sliding_attention") for kind in types):
        raise config.fault(f"layer_types must be full_attention or sliding_attention for {config.depth} layers")
    return [size if kind == "sliding_attention" else 0 for kind in types[: config.depth]]


def dense(config: Config, attention: AttentionSpec) -> Architecture:
    sizes = windows(config, sliding_window(config), config.whole("max_window_layers", 28, low=0))
    return architecture(config, (LayerSpec(replace(attention, window=size), llama.mlp(config)) for size in sizes))


def describe(config: Config) -> Architecture:
    return dense(config, replace(llama.attention(config), qkv_bias=True, out_bias=False))
