"""Reads the config.json of each draft layout, and refuses a draft that does not fit the target."""

from dataclasses import replace
from pathlib import Path

from twostroke.checkpoint.defaults import completed, family_of
from twostroke.cluster.values import check_version, shown
from twostroke.engine.drafts.spec import DraftSpec, DsparkSpec, Eagle3Spec, ModelSpec, MtpSpec
from twostroke.engine.models.config import Config
from twostroke.engine.models.families import FAMILIES, GENERATING, describe, llama, qwen3
from twostroke.engine.models.spec import (
    Architecture,
    AttentionSpec,
    CompressedAttentionSpec,
    DeltaNetSpec,
    LayerSpec,
    MlpSpec,
)

HEAD_FORMAT, HEAD_VERSION = "twostroke-draft", 2
MARKOV_TYPES = ("vanilla", "gated", "rnn")
LONGEST_BLOCK = 64


def describe_draft(folder: Path, config: Config, target: Architecture, target_config: Config) -> DraftSpec:
    if config.get("format") == HEAD_FORMAT:
        check_version(config.entries, HEAD_VERSION, config.source, oldest=1)
    speculators = config.get("speculators_model_type")
    classes = " ".join(map(str, config.sequence("architectures")))
    if speculators == "eagle3" or (not speculators and _names_eagle3(classes, config)):
        return _eagle3(folder, config, target)
    if speculators == "dspark" or (not speculators and classes in ("Qwen3DSparkModel", "DSparkDraftModel")):
        nested = config.section("dflash_config").entries  # SpecForge keeps DeepSpec's keys there
        return _dspark(folder, Config({**config.entries, **nested}, config.source), target)
    if config.get("format") == HEAD_FORMAT and config.get("kind") == "mtp":
        config.whole("version")
        return trained_mtp(folder, Config({**target_config.entries, **config.entries}, config.source), target)
    whole = Config(completed(dict(config.entries)), config.source)
    if not speculators and family_of(whole.get("model_type")) in FAMILIES and classes.endswith(GENERATING):
        return _smaller_model(folder, whole, target)
    named = speculators or config.get("kind") or classes or config.get("model_type")
    raise config.fault(
        f"{shown(named)} is not a draft that is supported: an MTP head, EAGLE-3, DSpark or a smaller model"
    )


def own_draft(folder: Path, target: Architecture) -> MtpSpec | DsparkSpec | None:
    """The draft that the target's config says is inside its checkpoint."""
    sizes = target.hidden, target.eps, target.vocab
    if own := target.dspark:
        return DsparkSpec(
            *(folder, *sizes, own.layers, own.aux_layers, own.block, own.mask_token),
            from_anchor=True,
            markov_rank=own.markov_rank,
            markov_type="vanilla",
            confidence=True,
            confidence_with_markov=True,
            prefix="mtp.",
        )
    if mtp := target.mtp:
        more = mtp.names, target.norm_offset, mtp.shares_selection
        return MtpSpec(folder, *sizes, (mtp.layer,), mtp.prefixes[0], False, *more)
    return None


def trained_mtp(folder: Path, config: Config, target: Architecture) -> MtpSpec:
    """A head from `draft train`: one plain Llama layer, with the target's sizes unless its config has others."""
    attention = replace(llama.attention(config), qkv_bias=False, out_bias=False)
    layer = LayerSpec(attention, MlpSpec(config.whole("intermediate_size")))
    vocab = config.whole("draft_vocab_size", high=target.vocab)
    return MtpSpec(folder, target.hidden, target.eps, vocab, (layer,), recall=config.switch("recall"))


def _smaller_model(folder: Path, config: Config, target: Architecture) -> ModelSpec:
    own = describe(config)
    if any(isinstance(layer.attention, DeltaNetSpec | CompressedAttentionSpec) for layer in own.layers):
        raise config.fault(
            "a model with a recurrent state or compressed KV can't be a draft; --draft auto uses the target's own"
        )
    vocab = min(own.vocab, target.vocab)
    return ModelSpec(folder, own.hidden, own.eps, vocab, own.layers, own)


def _names_eagle3(classes: str, config: Config) -> bool:
    """The first published heads call themselves LlamaForCausalLM, and only draft_vocab_size tells."""
    return "eagle3" in classes.casefold() or (classes == "LlamaForCausalLM" and "draft_vocab_size" in config.entries)


def _eagle3(folder: Path, config: Config, target: Architecture) -> Eagle3Spec:
    speculators = "speculators_model_type" in config.entries
    body = _body(config, target)
    if body.depth != 1:
        raise config.fault(f"an EAGLE-3 draft of {body.depth} layers is not supported, only of one")
    if speculators:
        aux_layers = config.indices("eagle_aux_hidden_state_layer_ids")
    else:
        outputs = config.section("eagle_config").indices("eagle_aux_hidden_state_layer_ids")
        aux_layers = [index + 1 for index in outputs or config.indices("target_layer_ids")]
    depth = len(target.layers)
    # DeepSpec copies the target's config, and then builds a Qwen3 layer whatever that says.
    is_qwen3 = body.get("model_type") == "qwen3" or config.sequence("architectures") == ["Qwen3Eagle3Model"]
    spec = (qwen3 if is_qwen3 else llama).describe(body)
    return Eagle3Spec(
        folder=folder,
        hidden=spec.hidden,
        eps=spec.eps,
        vocab=config.whole("draft_vocab_size", target.vocab, high=target.vocab),
        layers=spec.layers,
        aux_layers=_checked_aux_layers(aux_layers or sorted([2, depth // 2, depth - 3]), config, target),
        norm_before_residual=config.switch("norm_before_residual"),
        norm_before_fc=config.switch("norm_before_fc"),
        fc_norm=config.switch("fc_norm"),
        # The two layouts give this key different meanings.
        feeds_normed=speculators and config.switch("norm_output"),
        scores_normed=speculators or config.switch("norm_output", True),
    )


def _dspark(folder: Path, config: Config, target: Architecture) -> DsparkSpec:
    body = _body(config, target)
    spec = qwen3.describe(body)
    sliding = any(isinstance(layer.attention, AttentionSpec) and layer.attention.window for layer in spec.layers)
    if sliding or "sliding_attention" in body.sequence("layer_types"):
        raise config.fault("a DSpark draft with sliding-window layers is not supported")
    if "speculators_model_type" in config.entries:
        config = config.with_defaults(markov_rank=256, enable_confidence_head=True, confidence_head_with_markov=True)
        aux_layers = config.indices("aux_hidden_state_layer_ids")
    else:
        aux_layers = [index + 1 for index in config.indices("target_layer_ids", low=-1)]
    markov_rank, markov_type = config.whole("markov_rank", low=0), str(config.get("markov_head_type") or "vanilla")
    if markov_type.casefold() not in MARKOV_TYPES:
        raise config.fault(f"markov_head_type must be one of {', '.join(MARKOV_TYPES)}, not {shown(markov_type)}")
    from_anchor = config.switch("sample_from_anchor", True)
    return DsparkSpec(
        folder=folder,
        hidden=spec.hidden,
        eps=spec.eps,
        vocab=config.whole("draft_vocab_size", target.vocab, high=target.vocab),
        layers=spec.layers,
        aux_layers=_checked_aux_layers(aux_layers, config, target),
        block=config.whole("block_size", low=1 if from_anchor else 2, high=LONGEST_BLOCK),
        mask_token=config.whole("mask_token_id", low=0, high=target.vocab - 1),
        from_anchor=from_anchor,
        markov_rank=markov_rank,
        markov_type=markov_type.casefold(),
        confidence=config.switch("enable_confidence_head"),
        confidence_with_markov=markov_rank > 0 and config.switch("confidence_head_with_markov"),
    )


def _body(config: Config, target: Architecture) -> Config:
    """The config of the draft's own layers, once the sizes that it expects of the target are found right."""
    body = config.section("transformer_layer_config") if "speculators_model_type" in config.entries else config
    expected = {
        "vocabulary size": (body.whole("vocab_size"), target.vocab),
        "hidden size": (config.whole("target_hidden_size", body.whole("hidden_size")), target.hidden),
        "number of layers": (config.whole("num_target_layers", len(target.layers)), len(target.layers)),
    }
    for what, (wanted, found) in expected.items():
        if wanted != found:
            raise config.fault(f"the draft was made for another model, whose {what} is {wanted} and not {found}")
    return body


def _checked_aux_layers(aux_layers: list[int], config: Config, target: Architecture) -> tuple[int, ...]:
    if (
        not aux_layers
        or len(set(aux_layers)) < len(aux_layers)
        or not all(0 <= layer <= len(target.layers) for layer in aux_layers)
    ):
        raise config.fault(
            f"the draft was made for another model: it reads the inputs of layers {shown(aux_layers)}, "
            f"which must be different layers among this model's {len(target.layers)}"
        )
    return tuple(aux_layers)


def with_block(draft: DsparkSpec, block: int) -> DsparkSpec:
    """DeepSeek-V4's own, with another length of block. No weight depends on that, but the layers' windows do."""
    layers = []
    for layer in draft.layers:
        attention = layer.attention
        assert isinstance(attention, CompressedAttentionSpec)
        layers.append(replace(layer, attention=replace(attention, window=attention.window + block - draft.block)))
    return replace(draft, block=block, layers=tuple(layers))
