"""Llama 2 and 3, SmolLM2, and whatever else is saved as LlamaForCausalLM."""

from twostroke.engine.models.config import Config, architecture
from twostroke.engine.models.rope import read_rope
from twostroke.engine.models.spec import Architecture, AttentionSpec, LayerSpec, MlpSpec


def attention(config: Config) -> AttentionSpec:
    """Grouped-query attention, which the other families vary."""
    queries = config.whole("num_attention_heads")
    kv = config.whole("num_key_value_heads", queries)
    if queries % kv:
        raise config.fault(f"{queries} attention heads cannot share {kv} key-value heads")
    size = config.whole("head_dim", config.whole("hidden_size") // queries)
    bias = config.switch("attention_bias")
    return AttentionSpec(queries, kv, size, read_rope(config, size), qkv_bias=bias, out_bias=bias)


def mlp(config: Config) -> MlpSpec:
    return MlpSpec(config.whole("intermediate_size"), config.switch("mlp_bias"))


def describe(config: Config) -> Architecture:
    return architecture(config, [LayerSpec(attention(config), mlp(config))] * config.depth)
