"""Qwen3.5, 3.6 and 3.8, dense or MoE: Gated DeltaNet in most layers, gated attention in the rest, and an MTP layer."""

from dataclasses import replace

from twostroke.engine.models.config import Config, architecture
from twostroke.engine.models.families import llama
from twostroke.engine.models.spec import Architecture, DeltaNetSpec, LayerSpec, MlpSpec, MoESpec, MtpLayers, MtpNames

MTP_NAMES = MtpNames("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "layers.0.", "norm")


def delta_net(config: Config) -> DeltaNetSpec:
    keys, values = config.whole("linear_num_key_heads", 16), config.whole("linear_num_value_heads", 32)
    if values % keys:
        raise config.fault(f"{values} value heads of linear attention cannot share {keys} key heads")
    sizes = config.whole("linear_key_head_dim", 128), config.whole("linear_value_head_dim", 128)
    return DeltaNetSpec(keys, values, *sizes, taps=config.whole("linear_conv_kernel_dim", 4, high=64))


def hybrid(config: Config, mlp: MlpSpec | MoESpec) -> Architecture:
    if not config.switch("attn_output_gate", True):
        raise config.fault("attn_output_gate must be true")
    attention = llama.attention(config)
    full, linear = LayerSpec(replace(attention, qk_norm=True, gated=True), mlp), LayerSpec(delta_net(config), mlp)
    period = config.whole("full_attention_interval", 4)
    usual = ["linear_attention" if (index + 1) % period else "full_attention" for index in range(config.depth)]
    layers = config.layer_types({"full_attention": full, "linear_attention": linear}, usual)
    if full not in layers:
        raise config.fault("layer_types must have a layer of full_attention")
    count = config.whole("mtp_num_hidden_layers", 1, low=0, high=64)
    mtp = MtpLayers(("mtp.", *(f"mtp.layers.{index}." for index in range(1, count))), full, MTP_NAMES)
    return replace(architecture(config, layers), mtp=mtp if count else None, norm_offset=1.0)


def describe(config: Config) -> Architecture:
    return hybrid(config, MlpSpec(config.whole("intermediate_size")))


def describe_moe(config: Config) -> Architecture:
    count = config.whole("num_experts", 256)
    experts = MoESpec(
        count=count,
        picked=config.whole("num_experts_per_tok", 8, high=count),
        inner=config.whole("moe_intermediate_size", 512),
        normalise=True,
        shared_inner=config.whole("shared_expert_intermediate_size", 512),
        shared_gated=True,
    )
    return hybrid(config, experts)
