"""What the settings ask a worker to load. It imports no torch, so the launcher checks it before any worker starts."""

import logging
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
from twostroke.cluster.settings import Settings
from twostroke.engine.drafts.layouts import describe_draft, trained_mtp
from twostroke.engine.drafts.spec import DraftSpec, ModelSpec, MtpSpec
from twostroke.engine.models.config import Config
from twostroke.engine.models.families import describe
from twostroke.engine.models.spec import Architecture, AttentionSpec, LayerSpec, MoESpec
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

    @property
    def mtp_prefixes(self) -> list[str]:
        return mtp_prefixes(self.target)


def read_architecture(checkpoint: Checkpoint) -> Architecture:
    """Needs no weights, so a model that is not supported is refused before they are downloaded."""
    target = describe(Config(checkpoint.config, str(checkpoint.folder / "config.json")))
    read_quantization(checkpoint.folder)
    return target


def read_model_config(settings: Settings, checkpoint: Checkpoint) -> ModelConfig:
    """Raises UserError for an architecture that is not supported, or a draft that does not fit it."""
    config = Config(checkpoint.config, str(checkpoint.folder / "config.json"))
    target = read_architecture(checkpoint)
    identity = DUMMY if settings.load_format == "dummy" else fingerprint(checkpoint.folder)
    draft = _choose_draft(settings, checkpoint.folder, config, target, identity)
    for layer in set(target.layers):
        _check_shardable(layer, settings.tp, "the model")
    if draft is None:
        return ModelConfig(target, identity, None, "none" if settings.draft == "none" else "lookup")
    for layer in draft.layers:
        _check_shardable(layer, settings.tp, "the draft")
    schedule = settings.draft_schedule
    if schedule and max(schedule.lengths) > draft.most_drafts:
        longest = max(schedule.lengths)
        raise UserError(f"--draft-length {longest} is more than the {draft.most_drafts} that {settings.draft} proposes")
    return ModelConfig(target, identity, draft, draft.kind)


def mtp_prefixes(target: Architecture) -> list[str]:
    return [f"model.layers.{len(target.layers) + index}." for index in range(target.mtp_layers)]


def shipped_head(target: str) -> Path | None:
    heads = Path(str(resources.files("twostroke.engine"))) / "heads"
    configs = sorted(heads.glob("*/config.json"))
    return next((path.parent for path in configs if read_config(path)["target"]["fingerprint"] == target), None)


def _choose_draft(
    settings: Settings, folder: Path, config: Config, target: Architecture, identity: str
) -> DraftSpec | None:
    if settings.draft in ("none", "lookup"):
        return None
    if settings.draft not in ("auto", "mtp"):
        return _checked(_read_draft(settings, _resolve_draft(settings), config, target, identity), folder)
    if target.mtp_layers:
        # Fine-tunes and conversions often drop the layer and leave its count in the config.
        prefix = mtp_prefixes(target)[0]
        if identity == DUMMY or any(name.startswith(prefix) for name in list_tensors(folder)):
            return MtpSpec(folder, target.hidden, target.eps, target.vocab, target.layers[-1:], prefix)
    if head := shipped_head(identity):
        return _read_draft(settings, head, config, target, identity)
    if settings.draft == "auto":
        return None if identity == DUMMY else _sibling(settings, folder, config, target, identity)
    if identity == DUMMY:
        return trained_mtp(folder, config.with_defaults(draft_vocab_size=min(target.vocab, DUMMY_DRAFT_VOCAB)), target)
    raise UserError(f"{settings.model} has no MTP layer or head: make one with `twostroke draft train`")


def _sibling(settings: Settings, folder: Path, config: Config, target: Architecture, identity: str) -> DraftSpec | None:
    """The smaller model that the golden table names, if it can be had and used."""
    if (name := sibling_of(settings)) is None:
        return None
    try:
        if not is_cached(name):
            log.warning("downloading %s, the draft that the golden table names; --draft lookup needs none", name)
        draft = _checked(_read_draft(settings, resolve(name), config, target, identity), folder)
        for layer in set(draft.layers):
            _check_shardable(layer, settings.tp, "the draft")
    except UserError as error:
        log.warning("drafting by lookup, and not with %s: %s", name, error)
        return None
    return draft


def _checked(draft: DraftSpec, target_folder: Path) -> DraftSpec:
    if isinstance(draft, ModelSpec) and not same_vocabulary(draft.folder, target_folder):
        raise UserError(f"the draft {draft.folder} has another vocabulary than {target_folder}")
    return draft


def _resolve_draft(settings: Settings) -> Path:
    try:
        return resolve(settings.draft, weights=settings.load_format != "dummy")
    except UserError as error:
        raise UserError(f"--draft must be auto, none, lookup, mtp or a draft's folder or name: {error}") from None


def _read_draft(settings: Settings, folder: Path, config: Config, target: Architecture, identity: str) -> DraftSpec:
    own = Config(read_config(folder / "config.json"), str(folder / "config.json"))
    made_for = own.section("target")
    if identity != DUMMY and made_for.get("fingerprint") not in (None, identity):
        raise UserError(
            f"the draft {folder} was made for another model, {made_for.get('name')} "
            f"(weights {made_for.get('fingerprint')}), not for {settings.model} (weights {identity})"
        )
    draft = describe_draft(folder, own, target, config)
    read_quantization(folder)
    if identity != DUMMY:
        tensors = list_tensors(folder)  # refuses missing and damaged files
        if isinstance(draft, ModelSpec) and not {"model.norm.weight", "norm.weight"} & tensors.keys():
            raise own.fault("a head without a final norm, as EAGLE-1 and EAGLE-2 are, is not a draft that is supported")
    return draft


def _check_shardable(layer: LayerSpec, ranks: int, owner: str) -> None:
    heads = "attention heads" if isinstance(layer.attention, AttentionSpec) else "latent attention heads"
    inner = "columns in each expert" if isinstance(layer.mlp, MoESpec) else "columns in its MLP"
    for count, what in ((layer.attention.queries, heads), (layer.mlp.inner, inner)):
        if ranks > count:
            raise UserError(f"--tp {ranks} is too many ranks: {owner} has only {count} {what}")
