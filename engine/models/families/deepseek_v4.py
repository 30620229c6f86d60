"""DeepSeek-V4: residual streams, compressed attention, experts that early layers pick by token, and MTP or DSpark."""

from dataclasses import replace

from twostroke.engine.models.config import Config, architecture
from twostroke.engine.models.families import deepseek_v32
from twostroke.engine.models.rope import read_rope, rope_section, with_rope
from twostroke.engine.models.spec import (
    Architecture,
    CompressedAttentionSpec,
    DsparkLayers,
    LayerSpec,
    MoESpec,
    MtpLayers,
    Rope,
    StreamsSpec,
)
from twostroke.kernels.activation import Activation

WINDOW, SPARSE, HEAVY = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"
DSPARK_LAYERS = 3  # where compress_ratios doesn't tell; num_nextn_predict_layers says 1 all the same


def ropes(config: Config, size: int) -> tuple[Rope, Rope]:
    """For layers with only a window, and for the others."""
    share = config.number("partial_rotary_factor", config.number("qk_rope_head_dim", size / 8) / size)
    plain = config.section("local_rope_parameters").entries or {"rope_theta": config.get("rope_theta")}
    stretched = {"attention_factor": 1.0, **rope_section(config).entries}
    if not config.get("local_rope_parameters"):
        stretched["rope_theta"] = config.number("compress_rope_theta", 160_000.0)
    first, second = (with_rope(config, {**each, "partial_rotary_factor": share}) for each in (plain, stretched))
    return read_rope(first, size), read_rope(second, size)


def attentions(config: Config) -> dict[str, CompressedAttentionSpec]:
    queries, groups, size = (
        config.whole("num_attention_heads"),
        config.whole("o_groups", 8),
        config.whole("head_dim", 512),
    )
    if queries % groups or config.whole("num_key_value_heads", 1) > 1:
        raise config.fault(f"{queries} attention heads must share one key-value head, and form {groups} equal o_groups")
    plain, stretched = ropes(config, size)
    rank, window = config.whole("q_lora_rank", 1024), config.whole("sliding_window", 128)
    own = CompressedAttentionSpec(queries, rank, size, plain, window, groups, config.whole("o_lora_rank", 1024))
    rates = config.section("compress_rates")
    sparse = power_of_two(rates, SPARSE, config.whole("compress_rate_csa", 4))
    heavy = power_of_two(rates, HEAVY, config.whole("compress_rate_hca", 128))
    indexer = deepseek_v32.indexer(config, plain.size, interleaved=True)
    return {
        WINDOW: own,
        SPARSE: replace(own, rope=stretched, ratio=sparse, indexer=indexer),
        HEAVY: replace(own, rope=stretched, ratio=heavy),
    }


def power_of_two(config: Config, key: str, default: int) -> int:
    value = config.whole(key, default, low=2, high=1024)
    if value.bit_count() > 1:
        raise config.fault(f"{key} must be a power of two, not {value}")
    return value


def experts(config: Config) -> MoESpec:
    if config.get("scoring_func") not in (None, "sqrtsoftplus", "sigmoid"):
        raise config.fault("scoring_func must be sqrtsoftplus or sigmoid")
    count, inner = config.whole("n_routed_experts", 256), config.whole("moe_intermediate_size", 2048)
    return MoESpec(
        count=count,
        picked=config.whole("num_experts_per_tok", 6, high=count),
        inner=inner,
        normalise=True,
        sigmoid=config.get("scoring_func") == "sigmoid",
        sqrt_softplus=config.get("scoring_func") != "sigmoid",
        scale=config.number("routed_scaling_factor", 1.5),
        shared_inner=inner,
        activation=Activation(limit=config.number("swiglu_limit", 10.0)),
    )


def describe(config: Config) -> Architecture:
    depth, kinds, routed = config.depth, attentions(config), experts(config)
    ratios = config.indices("compress_ratios")
    if not set(ratios) <= {0, 4, 128}:
        raise config.fault("compress_ratios must hold 0, 4 and 128 only")
    usual = [{0: WINDOW, 4: SPARSE, 128: HEAVY}[ratio] for ratio in ratios]
    usual = usual or [SPARSE if index > 1 and index % 2 else HEAVY for index in range(depth)]
    hashed = ["hash_moe" if index < config.whole("num_hash_layers", 3, low=0) else "moe" for index in range(depth)]
    mlps = {"moe": routed, "hash_moe": replace(routed, hashed_tokens=config.whole("vocab_size"))}
    rounds = config.whole("hc_sinkhorn_iters", 20, high=1000)
    streams = StreamsSpec(power_of_two(config, "hc_mult", 4), config.number("hc_eps", 1e-6, low=0), rounds)
    pairs = zip(config.layer_types(kinds, usual), config.layer_types(mlps, hashed, "mlp_layer_types"), strict=True)
    model = architecture(config, (LayerSpec(attention, mlp, streams) for attention, mlp in pairs))

    if not (block := config.whole("dspark_block_size", 0, low=0, high=64)):
        prefixes = tuple(
            f"mtp.{index}." for index in range(config.whole("num_nextn_predict_layers", 1, low=0, high=64))
        )
        return replace(model, mtp=MtpLayers(prefixes, LayerSpec(kinds[WINDOW], routed, streams)) if prefixes else None)
    read = config.indices("dspark_target_layer_ids")
    if not read or max(read) >= depth or len(set(read)) < len(read):
        raise config.fault(f"dspark_target_layer_ids must be different layers among the {depth}")
    # Each row of a block sees the window before the block, and all of the block.
    layer = LayerSpec(replace(kinds[WINDOW], window=kinds[WINDOW].window + block), routed, streams)
    mask, rank = (
        config.whole("dspark_noise_token_id", low=0, high=model.vocab - 1),
        config.whole("dspark_markov_rank", 256),
    )
    count = len(ratios[depth:]) or DSPARK_LAYERS
    return replace(model, dspark=DsparkLayers((layer,) * count, tuple(index + 1 for index in read), block, mask, rank))
