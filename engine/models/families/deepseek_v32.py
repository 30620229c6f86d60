"""DeepSeek-V3.2 and GLM-5: V3, with an indexer that chooses the positions that attention reads."""

from dataclasses import replace

from twostroke.engine.models.config import Config
from twostroke.engine.models.families import deepseek_v3
from twostroke.engine.models.spec import Architecture, IndexerSpec, MLASpec


def indexer(config: Config, rotated: int, interleaved: bool) -> IndexerSpec:
    size = config.whole("index_head_dim", 128, low=rotated)
    return IndexerSpec(config.whole("index_n_heads"), size, config.whole("index_topk"), interleaved)


def attention(config: Config, interleaved: bool) -> MLASpec:
    config.whole("q_lora_rank")  # the indexer reads that latent
    dense = deepseek_v3.attention(config)
    return replace(dense, indexer=indexer(config, dense.rope.size, interleaved))


def describe(config: Config) -> Architecture:
    return deepseek_v3.with_experts(config, attention(config, interleaved=False))


def describe_glm(config: Config) -> Architecture:
    """From GLM-5.2, most layers reuse an earlier one's selection. The MTP layer has its own indexer."""
    own = attention(config, config.switch("indexer_rope_interleave", True))
    kinds = {"full": own, "shared": replace(own, reuses_selection=True)}
    attentions = config.layer_types(kinds, _usual_indexer_types(config), "indexer_types")
    if attentions[0].reuses_selection:
        raise config.fault("the first of indexer_types must be full")
    model, shares = deepseek_v3.with_experts(config, own), config.switch("index_share_for_mtp_iteration")
    layers = tuple(replace(layer, attention=each) for layer, each in zip(model.layers, attentions, strict=True))
    return replace(model, layers=layers, mtp=model.mtp and replace(model.mtp, shares_selection=shares))


def _usual_indexer_types(config: Config) -> list[str]:
    if isinstance(pattern := config.get("index_topk_pattern"), str):
        return [{"F": "full", "S": "shared"}.get(letter, letter) for letter in pattern]
    period, offset = max(config.whole("index_topk_freq", 1, low=0), 1), config.whole("index_skip_topk_offset", 2, low=0)
    periodic = ["shared" if max(index - offset + 1, 0) % period else "full" for index in range(config.depth)]
    return config.sequence("index_topk_pattern") or periodic
