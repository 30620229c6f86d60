"""Gemma 3 and 4: norms around each block, GELU, and mostly windows, which have a rope of their own."""

from collections.abc import Iterable
from dataclasses import replace

from twostroke.cluster.values import shown
from twostroke.engine.models.config import Config, architecture
from twostroke.engine.models.families import llama
from twostroke.engine.models.rope import with_rope
from twostroke.engine.models.spec import Architecture, AttentionSpec, LayerSpec, MlpSpec, MoESpec, SandwichSpec
from twostroke.kernels.activation import TANH_GELU


def sliding_layers(config: Config) -> list[bool]:
    period = config.whole("sliding_window_pattern", 6)
    usual = ["sliding_attention" if (index + 1) % period else "full_attention" for index in range(config.depth)]
    return config.layer_types({"sliding_attention": True, "full_attention": False}, usual)


def attention(config: Config, sliding: bool) -> AttentionSpec:
    if sliding:
        local = {"rope_theta": config.number("rope_local_base_freq", 10_000.0)}
        config = with_rope(config, local | dict(config.section("local_rope_parameters").entries))
    return replace(llama.attention(config), qk_norm=True, window=config.whole("sliding_window") if sliding else 0)


def model(config: Config, layers: Iterable[LayerSpec]) -> Architecture:
    if config.get("hidden_activation") not in (None, "gelu_pytorch_tanh"):
        raise config.fault(
            f"the activation {shown(config.get('hidden_activation'))} is not supported, only gelu_pytorch_tanh"
        )
    if config.get("use_bidirectional_attention") not in (None, False, "vision"):
        raise config.fault("use_bidirectional_attention is set, and only causal models are supported")
    plain = architecture(
        Config({**config.entries, "per_layer_config": None, "hidden_act": None}, config.source), layers
    )
    return replace(
        plain, embedding_scale=plain.hidden**0.5, logit_cap=config.number("final_logit_softcapping", 0.0, low=0)
    )


def describe_3(config: Config) -> Architecture:
    scale, mlp = (
        config.number("query_pre_attn_scalar", 256) ** -0.5,
        MlpSpec(config.whole("intermediate_size"), False, TANH_GELU),
    )
    attentions = (replace(attention(config, sliding), scale=scale) for sliding in sliding_layers(config))
    return replace(model(config, (LayerSpec(each, mlp, SandwichSpec()) for each in attentions)), norm_offset=1.0)


def describe_4(config: Config) -> Architecture:
    sliding, experts = [*sliding_layers(config)[:-1], False], None
    if config.switch("enable_moe_block"):
        count = config.whole("num_experts")
        sizes = count, config.whole("top_k_experts", high=count), config.whole("moe_intermediate_size")
        experts = MoESpec(*sizes, normalise=True, activation=TANH_GELU, scaled_router=True)
    sandwich = SandwichSpec(experts, scalar=True, inputs=config.whole("hidden_size_per_layer_input", 256, low=0))
    with_kv = config.depth - config.whole("num_kv_shared_layers", 0, low=0, high=config.depth)
    last_with_kv, layers = {kind: index for index, kind in enumerate(sliding[:with_kv])}, []
    if len(last_with_kv) < len(set(sliding)):
        raise config.fault("num_kv_shared_layers leaves a type of layer without KV, as only an assistant has")
    for index, slides in enumerate(sliding):
        own, shares = attention(_of_layer(config, index, slides), slides), index >= with_kv
        from_keys, source = config.switch("attention_k_eq_v") and not slides, last_with_kv[slides] if shares else None
        own = replace(own, scale=1.0, value_norm=True, values_from_keys=from_keys, kv_source=source)
        inner = config.whole("intermediate_size") * (1 + (shares and config.switch("use_double_wide_mlp")))
        layers.append(LayerSpec(own, MlpSpec(inner, False, TANH_GELU), sandwich))
    return model(config, layers)


def _of_layer(config: Config, index: int, sliding: bool) -> Config:
    """Full layers have wider heads. transformers saves that by the layer's number, padded with zeros."""
    by_layer, changes = config.section("per_layer_config"), {}
    for key in by_layer.entries:
        if key.isdecimal() and int(key) == index:
            changes = dict(by_layer.section(key).entries)
    if unknown := changes.keys() - {"head_dim", "num_key_value_heads"}:
        raise by_layer.fault(f"layers can't differ in {shown(min(unknown))}")
    if "per_layer_config" not in config.entries and not sliding:
        changes = {"head_dim": config.whole("global_head_dim", 512)}
        if config.switch("attention_k_eq_v") and config.get("num_global_key_value_heads"):
            changes["num_key_value_heads"] = config.get("num_global_key_value_heads")
    return Config({**config.entries, **changes}, config.source)
