"""MiniMax M2, which normalises queries and keys across all heads, and M3, whose attention reads chosen blocks.

The MTP layers that their configs declare are not run.
"""

from dataclasses import replace

from twostroke.engine.models.config import Config, architecture
from twostroke.engine.models.families import llama
from twostroke.engine.models.spec import Architecture, BlocksSpec, LayerSpec, MlpSpec, MoESpec
from twostroke.kernels.activation import Activation


def describe_m2(config: Config) -> Architecture:
    size, count = config.whole("head_dim"), config.whole("num_local_experts", 256)
    attention = llama.attention(config.with_defaults(partial_rotary_factor=config.whole("rotary_dim", size) / size))
    picked = config.whole("num_experts_per_tok", 8, high=count)
    experts = MoESpec(count, picked, config.whole("intermediate_size"), normalise=True, sigmoid=True)
    return architecture(config, [LayerSpec(replace(attention, norm_across_heads=True), experts)] * config.depth)


def blocks(config: Config, kv: int, rotated: int) -> BlocksSpec:
    """The published keys, in a section of their own, go before those that transformers saves."""
    published = config.section("sparse_attention_config")

    def whole(key: str, saved: str, default: int, low: int = 1) -> int:
        return published.whole(f"sparse_{key}", config.whole(f"index_{saved}", default), low)

    if whole("num_index_heads", "n_heads", 4) != kv or published.get("sparse_init_block"):
        raise config.fault("sparse attention must have an index head for each key-value head, and no sparse_init_block")
    block, local = whole("block_size", "block_size", 128), whole("local_block", "local_blocks", 1)
    if block.bit_count() > 1:
        raise config.fault(f"the blocks of sparse attention must be a power of two, not {block}")
    return BlocksSpec(
        whole("index_dim", "head_dim", 128, rotated), block, whole("topk_blocks", "topk_blocks", 16, local), local
    )


def describe_m3(config: Config) -> Architecture:
    if config.switch("attention_output_gate"):
        raise config.fault("attention_output_gate must be false")
    full, count = replace(llama.attention(config), qk_norm=True), config.whole("num_local_experts", 128)
    marks = config.section("sparse_attention_config").indices("sparse_attention_freq") or [0] * config.depth
    kinds = {"full_attention": False, "indexed_attention": True, "minimax_m3_sparse": True}
    sparse = config.layer_types(kinds, ["indexed_attention" if mark else "full_attention" for mark in marks])
    indexed = replace(full, blocks=blocks(config, full.kv, full.rope.size)) if any(sparse) else full

    activation = Activation(
        config.number("swiglu_alpha", 1.702), limit=config.number("swiglu_limit", 7.0), up_offset=1.0
    )
    experts = MoESpec(
        count=count,
        picked=config.whole("num_experts_per_tok", 4, high=count),
        inner=config.whole("intermediate_size"),
        normalise=True,
        sigmoid=True,
        scale=config.number("routed_scaling_factor", 2.0),
        shared_inner=config.whole("shared_intermediate_size", 3072),
        activation=activation,
    )
    dense = MlpSpec(config.whole("dense_intermediate_size", 12288), activation=activation)
    usual = ["sparse" if mark else "dense" for mark in config.indices("moe_layer_freq") or [1] * config.depth]
    routed = config.layer_types({"dense": False, "sparse": True}, usual, "mlp_layer_types")
    layers = (
        LayerSpec(indexed if each else full, experts if moe else dense)
        for each, moe in zip(sparse, routed, strict=True)
    )
    return replace(architecture(Config({**config.entries, "hidden_act": None}, config.source), layers), norm_offset=1.0)
