"""What the settings ask a worker to load. It imports no torch, so the launcher checks it before any worker starts."""

import logging
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from twostroke.checkpoint.config import Checkpoint
from twostroke.checkpoint.fingerprint import same_vocabulary
from twostroke.checkpoint.folder import read_config
from twostroke.checkpoint.hub import is_cached, resolve
from twostroke.checkpoint.quantization import read_quantization
from twostroke.checkpoint.tensor_index import fingerprint, list_tensors
from twostroke.cluster.errors import UserError
from twostroke.cluster.pages import PAGE_TOKENS
from twostroke.cluster.parallel import ParallelLayout
from twostroke.cluster.settings import Settings
from twostroke.engine.drafts.layouts import LONGEST_BLOCK, describe_draft, own_draft, trained_mtp, with_block
from twostroke.engine.drafts.spec import DraftSpec, DsparkSpec, ModelSpec
from twostroke.engine.models.config import Config
from twostroke.engine.models.families import describe
from twostroke.engine.models.spec import (
    Architecture,
    CompressedAttentionSpec,
    DeltaNetSpec,
    LayerSpec,
    MLASpec,
    MlpSpec,
    MoESpec,
)
from twostroke.golden.lookup import sibling_of

log = logging.getLogger(__name__)

DUMMY = "dummy"  # in place of a fingerprint
DUMMY_DRAFT_VOCAB = 32_000


@dataclass(frozen=True)
class ModelConfig:
    target: Architecture
    fingerprint: str
    draft: DraftSpec | None
    draft_kind: str  # none and lookup have no spec


@dataclass(frozen=True)
class Known:
    """What is known of the target's weights."""

    identity: str  # their fingerprint, `DUMMY`, or empty
    names: Collection[str] | None  # of their tensors
    loads: bool  # whether a draft's weights are needed too


def read_architecture(checkpoint: Checkpoint) -> Architecture:
    """Needs no weights, so a model that is not supported is refused before they are downloaded."""
    target = describe(Config(checkpoint.config, str(checkpoint.folder / "config.json")))
    read_quantization(checkpoint.folder)
    return target


def read_model_config(settings: Settings, checkpoint: Checkpoint, known: Known | None = None) -> ModelConfig:
    """Raises UserError for an architecture that is not supported, or a draft that does not fit it."""
    config = Config(checkpoint.config, str(checkpoint.folder / "config.json"))
    target = read_architecture(checkpoint)
    if settings.load_format == "dummy":
        known = Known(DUMMY, None, loads=False)
    known = known or Known(fingerprint(checkpoint.folder), list_tensors(checkpoint.folder), loads=True)
    identity = known.identity
    _check_shardable(target, settings.layout(), "the model")
    draft = _choose_draft(settings, checkpoint.folder, config, target, known)
    if draft is None:
        return ModelConfig(target, identity, None, "none" if settings.draft == "none" else "lookup")
    schedule = settings.draft_schedule
    if schedule and (longest := max(schedule.lengths)) > draft.most_drafts:
        if isinstance(draft, DsparkSpec) and draft.prefix and longest <= LONGEST_BLOCK:
            return ModelConfig(target, identity, with_block(draft, longest), draft.kind)
        raise UserError(f"--draft-length {longest} is more than the {draft.most_drafts} that {settings.draft} proposes")
    return ModelConfig(target, identity, draft, draft.kind)


def asked_slots(settings: Settings) -> int:
    """On one rank: --max-running is the worker's."""
    return -(-settings.max_running // settings.layout().replicas)


def asked_pages(settings: Settings) -> int:
    """Likewise, by --kv-tokens."""
    assert settings.kv_tokens is not None
    return max(settings.kv_tokens // PAGE_TOKENS // settings.layout().replicas, 1)


def shipped_head(key: str, value: str) -> Path | None:
    """The one whose target has that name or fingerprint."""
    heads = Path(str(resources.files("twostroke.engine"))) / "heads"
    configs = sorted(heads.glob("*/config.json"))
    return next((path.parent for path in configs if read_config(path)["target"][key] == value), None)


def _choose_draft(
    settings: Settings, folder: Path, config: Config, target: Architecture, known: Known
) -> DraftSpec | None:
    def read(draft_folder: Path) -> DraftSpec:
        draft = _read_draft(settings, draft_folder, config, target, known)
        if isinstance(draft, ModelSpec) and not same_vocabulary(draft.folder, folder):
            raise UserError(f"the draft {draft.folder} has another vocabulary than {folder}")
        _check_shardable(draft, settings.layout(), "the draft")
        return draft

    if settings.draft in ("none", "lookup"):
        return None
    own = own_draft(folder, target)
    names_own = own is not None and settings.draft == own.kind and not os.path.isdir(settings.draft)
    if settings.draft not in ("auto", "mtp") and not names_own:
        return read(_resolve_draft(settings, known))
    # Fine-tunes and conversions often drop the draft and leave it in the config.
    if own and (known.names is None or any(name.startswith(own.prefix) for name in known.names)):
        if settings.draft not in ("auto", own.kind):
            raise UserError(f"{settings.model} has DSpark in place of an MTP layer: use --draft dspark, or auto")
        return own
    if settings.draft == "dspark":
        raise UserError(f"{settings.model} lacks the tensors of its DSpark")
    if head := shipped_head("fingerprint", known.identity) if known.identity else shipped_head("name", settings.model):
        return read(head)
    if settings.draft == "auto":
        return None if known.identity == DUMMY else _sibling(settings, known, read)
    if known.identity == DUMMY:
        return trained_mtp(folder, config.with_defaults(draft_vocab_size=min(target.vocab, DUMMY_DRAFT_VOCAB)), target)
    raise UserError(f"{settings.model} has no MTP layer or head: make one with `twostroke draft train`")


def _sibling(settings: Settings, known: Known, read: Callable[[Path], DraftSpec]) -> DraftSpec | None:
    """The smaller model that the golden table names, if it can be had and used."""
    if (name := sibling_of(settings)) is None:
        return None
    try:
        if known.loads and not is_cached(name):
            log.warning("downloading %s, the draft that the golden table names; --draft lookup needs none", name)
        return read(resolve(name, weights=known.loads))
    except UserError as error:
        log.warning("drafting by lookup, and not with %s: %s", name, error)
        return None


def _resolve_draft(settings: Settings, known: Known) -> Path:
    try:
        return resolve(settings.draft, weights=known.loads)
    except UserError as error:
        raise UserError(f"--draft must be auto, none, lookup, mtp or a draft's folder or name: {error}") from None


def _read_draft(settings: Settings, folder: Path, config: Config, target: Architecture, known: Known) -> DraftSpec:
    own = Config(read_config(folder / "config.json"), str(folder / "config.json"))
    made_for = own.section("target")
    if known.identity not in (DUMMY, "") and made_for.get("fingerprint") not in (None, known.identity):
        raise UserError(
            f"the draft {folder} was made for another model, {made_for.get('name')} "
            f"(weights {made_for.get('fingerprint')}), not for {settings.model} (weights {known.identity})"
        )
    draft = describe_draft(folder, own, target, config)
    read_quantization(folder)
    if known.loads:
        tensors = list_tensors(folder)  # refuses missing and damaged files
        if isinstance(draft, ModelSpec) and not {"model.norm.weight", "norm.weight"} & tensors.keys():
            raise own.fault("a head without a final norm, as EAGLE-1 and EAGLE-2 are, is not a draft that is supported")
    return draft


def _check_shardable(spec: Architecture | DraftSpec, layout: ParallelLayout, owner: str) -> None:
    if layout.dp_attention and isinstance(spec, ModelSpec):  # each rank has all of it
        return
    for layer in set(spec.layers):
        shared_out = [] if layout.dp_attention else [_heads(layer), (spec.hidden, "columns in its hidden state")]
        for mlp in (layer.mlp, getattr(layer.residual, "experts", None)):
            if isinstance(mlp, MoESpec):
                whole = layout.expert_parallel
                shared_out.append((mlp.count, "routed experts") if whole else (mlp.inner, "columns in each expert"))
            elif isinstance(mlp, MlpSpec) and not layout.dp_attention:
                shared_out.append((mlp.inner, "columns in its MLP"))
        for count, what in shared_out:
            if layout.tp > count:
                raise UserError(f"--tp {layout.tp} is too many ranks: {owner} has only {count} {what}")


def _heads(layer: LayerSpec) -> tuple[int, str]:
    if isinstance(layer.attention, DeltaNetSpec):
        return layer.attention.values, "value heads of linear attention"
    if isinstance(layer.attention, CompressedAttentionSpec):
        return layer.attention.out_groups, "groups of attention heads"
    return layer.attention.queries, "latent " * isinstance(layer.attention, MLASpec) + "attention heads"
