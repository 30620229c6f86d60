"""DeepSeek-V3 and R1: latent attention, experts routed by group beside shared ones, and an MTP layer."""

from collections.abc import Callable
from dataclasses import replace

from twostroke.engine.models.config import Config, architecture
from twostroke.engine.models.families import llama
from twostroke.engine.models.rope import read_rope, rope_section, yarn_gain
from twostroke.engine.models.spec import Architecture, AttentionSpec, LayerSpec, MLASpec, MlpSpec, MoESpec, MtpLayers


def attention(config: Config) -> MLASpec:
    plain, rotated = config.whole("qk_nope_head_dim"), config.whole("qk_rope_head_dim")
    scale, scaling = (plain + rotated) ** -0.5, rope_section(config)
    if scaling.get("rope_type") != "default" and scaling.get("mscale_all_dim"):
        scale *= yarn_gain(scaling.number("factor"), scaling.number("mscale_all_dim")) ** 2
    return MLASpec(
        queries=config.whole("num_attention_heads"),
        query_rank=config.whole("q_lora_rank", 0, low=0) or None,
        rank=config.whole("kv_lora_rank"),
        plain_size=plain,
        value_size=config.whole("v_head_dim"),
        rope=read_rope(config, rotated),
        interleaved=config.switch("rope_interleave", True),
        scale=scale,
        bias=config.switch("attention_bias"),
    )


def experts(config: Config) -> MoESpec:
    for key, supported in (("scoring_func", "sigmoid"), ("topk_method", "noaux_tc"), ("moe_layer_freq", 1)):
        if config.get(key) not in (None, supported):
            raise config.fault(f"{key} must be {supported}")
    count = config.whole("n_routed_experts", config.get("num_local_experts"))
    inner = config.whole("moe_intermediate_size")
    groups = config.whole("n_group", 1)
    if count % groups or (groups > 1 and count < 2 * groups):
        raise config.fault(f"{count} experts cannot form {groups} equal groups of two or more")
    top_groups = config.whole("topk_group", 1, high=groups)
    return MoESpec(
        count=count,
        picked=config.whole("num_experts_per_tok", high=count // groups * top_groups),
        inner=inner,
        normalise=config.switch("norm_topk_prob", True),
        sigmoid=True,
        groups=groups,
        top_groups=top_groups,
        scale=config.number("routed_scaling_factor", 1.0),
        shared_inner=inner * config.whole("n_shared_experts", 1, low=0),
    )


def with_experts(config: Config, heads: AttentionSpec | MLASpec) -> Architecture:
    dense = config.whole("first_k_dense_replace", low=0)
    usual = ["dense" if index < dense else "sparse" for index in range(config.depth)]
    kinds: dict[str, Callable[[Config], MlpSpec | MoESpec]] = {"dense": llama.mlp, "sparse": experts}
    mlps = config.layer_types(kinds, usual, "mlp_layer_types")
    layers = (LayerSpec(heads, mlp(config)) for mlp in mlps)
    named = config.with_defaults(num_nextn_predict_layers=config.get("num_mtp_layers"))
    model, count = architecture(config, layers), named.whole("num_nextn_predict_layers", 1, low=0, high=64)
    prefixes = tuple(f"model.layers.{config.depth + index}." for index in range(count))
    return replace(model, mtp=MtpLayers(prefixes, model.layers[-1])) if count else model


def describe(config: Config) -> Architecture:
    config = config.with_defaults(
        q_lora_rank=1536, n_group=8, topk_group=4, routed_scaling_factor=2.5, first_k_dense_replace=3
    )
    return with_experts(config, attention(config))
