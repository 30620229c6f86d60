"""Builds the target model and the draft that the settings name."""

from dataclasses import dataclass, replace
from pathlib import Path

from twostroke.cluster.checkpoint import Checkpoint
from twostroke.cluster.settings import Settings
from twostroke.engine.blueprint import DUMMY, read_blueprint
from twostroke.engine.drafts.base import Draft
from twostroke.engine.drafts.dspark import Dspark
from twostroke.engine.drafts.eagle3 import Eagle3
from twostroke.engine.drafts.mtp import Mtp
from twostroke.engine.drafts.spec import UNLIMITED, DraftSpec, DsparkSpec, Eagle3Spec, MtpSpec
from twostroke.engine.models.base import Model
from twostroke.engine.models.loader import Loader
from twostroke.engine.models.transformer import Transformer
from twostroke.engine.parallel.ranks import ALONE, Ranks
from twostroke.engine.plan import Identity
from twostroke.engine.weights import DummyWeights, Weights, fingerprint
from twostroke.kernels.interface import Kernels

TRAINING_ONLY = ("t2d", "verifier_norm.weight", "verifier_lm_head.weight")


@dataclass(frozen=True)
class Assembly:
    model: Model
    draft: Draft | None
    identity: Identity
    most_drafts: int = UNLIMITED  # that the draft can propose in one step


def assemble(
    settings: Settings, checkpoint: Checkpoint, kernels: Kernels, positions: int, ranks: Ranks = ALONE
) -> Assembly:
    blueprint = read_blueprint(settings, checkpoint)
    target, spec, dummy = blueprint.target, blueprint.draft, blueprint.fingerprint == DUMMY

    def open_weights(folder: Path) -> Weights:
        return DummyWeights(folder, kernels.device) if dummy else Weights(folder)

    weights = open_weights(checkpoint.folder)
    load = Loader(kernels, weights, ranks, target.hidden, target.eps, positions, int8=settings.quantize == "int8")
    model = Transformer(load, target)
    mtp_layers = [weights.names(prefix) for prefix in blueprint.mtp_prefixes]
    weights.refuse_leftovers(unused=(name for layer in mtp_layers for name in layer))
    sharding = f"/tp{ranks.size}" if ranks.size > 1 else ""
    identity = Identity(
        model=blueprint.fingerprint,
        precision=settings.quantize or _running_precision(kernels, weights.precisions()[1]),
        kv_layout=kernels.kv_layout + sharding,
        arithmetic=kernels.arithmetic + sharding,
        draft_kind=blueprint.draft_kind,
    )
    if spec is None:
        return Assembly(model, None, identity)

    native = isinstance(spec, MtpSpec) and bool(spec.prefix)
    weights = weights if native else open_weights(spec.folder)
    load = replace(load, weights=weights, hidden=spec.hidden, eps=spec.eps, int8=settings.draft_quantize == "int8")
    draft = _build_draft(load, spec, model)
    weights.refuse_leftovers(unused=(name for layer in mtp_layers[1:] for name in layer) if native else TRAINING_ONLY)
    stored, widened = weights.precisions(mtp_layers[0] if native else None)
    identity = replace(
        identity,
        draft=blueprint.fingerprint if dummy or native else fingerprint(spec.folder),
        draft_source=str(spec.folder),
        draft_stored_precision=stored,
        draft_precision=settings.draft_quantize or _running_precision(kernels, widened),
    )
    return Assembly(model, draft, identity, spec.most_drafts)


def _running_precision(kernels: Kernels, loaded: str) -> str:
    """A GPU's products take one type on both sides, so there every weight is converted to the activations'."""
    return str(kernels.dtype).removeprefix("torch.") if kernels.name == "gpu" else loaded


def _build_draft(load: Loader, spec: DraftSpec, target: Transformer) -> Draft:
    match spec:
        case MtpSpec():
            return Mtp(load, spec, target)
        case Eagle3Spec():
            return Eagle3(load, spec, target)
        case DsparkSpec():
            return Dspark(load, spec, target)
    raise TypeError(f"no draft is built from {type(spec).__name__}")
