"""Builds the target model and the draft that the settings name."""

from dataclasses import dataclass, replace
from pathlib import Path

from twostroke.checkpoint.config import Checkpoint
from twostroke.cluster.settings import Settings
from twostroke.engine.distributed.collectives import ALONE, Ranks
from twostroke.engine.drafts.base import Draft
from twostroke.engine.drafts.dspark import Dspark
from twostroke.engine.drafts.eagle3 import Eagle3
from twostroke.engine.drafts.mtp import Mtp
from twostroke.engine.drafts.spec import UNLIMITED, DraftSpec, DsparkSpec, Eagle3Spec, MtpSpec
from twostroke.engine.loader.model_config import DUMMY, read_model_config
from twostroke.engine.models.base import Model
from twostroke.engine.models.transformer import Transformer
from twostroke.engine.models.weight_loader import WeightLoader
from twostroke.engine.models.weights import DummyWeights, Weights, fingerprint
from twostroke.engine.runner.plan import Identity
from twostroke.kernels.interface import Kernels

TRAINING_ONLY = ("t2d", "verifier_norm.weight", "verifier_lm_head.weight")


@dataclass(frozen=True)
class LoadedModel:
    model: Model
    draft: Draft | None
    identity: Identity
    most_drafts: int = UNLIMITED  # that the draft can propose in one step


def load_model(
    settings: Settings, checkpoint: Checkpoint, kernels: Kernels, positions: int, ranks: Ranks = ALONE
) -> LoadedModel:
    model_config = read_model_config(settings, checkpoint)
    target, spec, dummy = model_config.target, model_config.draft, model_config.fingerprint == DUMMY

    def open_weights(folder: Path) -> Weights:
        return DummyWeights(folder, kernels.device) if dummy else Weights(folder)

    weights = open_weights(checkpoint.folder)
    load = WeightLoader(kernels, weights, ranks, target.hidden, target.eps, positions, int8=settings.quantize == "int8")
    model = Transformer(load, target)
    mtp_layers = [weights.names(prefix) for prefix in model_config.mtp_prefixes]
    weights.refuse_leftovers(unused=(name for layer in mtp_layers for name in layer))
    sharding = f"/tp{ranks.size}" if ranks.size > 1 else ""
    identity = Identity(
        model=model_config.fingerprint,
        precision=settings.quantize or _running_precision(kernels, weights.precisions()[1]),
        kv_layout=kernels.kv_layout + sharding,
        arithmetic=kernels.arithmetic + sharding,
        draft_kind=model_config.draft_kind,
    )
    if spec is None:
        return LoadedModel(model, None, identity)

    native = isinstance(spec, MtpSpec) and bool(spec.prefix)
    weights = weights if native else open_weights(spec.folder)
    load = replace(load, weights=weights, hidden=spec.hidden, eps=spec.eps, int8=settings.draft_quantize == "int8")
    draft = _build_draft(load, spec, model)
    weights.refuse_leftovers(unused=(name for layer in mtp_layers[1:] for name in layer) if native else TRAINING_ONLY)
    stored, widened = weights.precisions(mtp_layers[0] if native else None)
    identity = replace(
        identity,
        draft=model_config.fingerprint if dummy or native else fingerprint(spec.folder),
        draft_source=str(spec.folder),
        draft_stored_precision=stored,
        draft_precision=settings.draft_quantize or _running_precision(kernels, widened),
    )
    return LoadedModel(model, draft, identity, spec.most_drafts)


def _running_precision(kernels: Kernels, loaded: str) -> str:
    """A GPU's products take one type on both sides, so there every weight is converted to the activations'."""
    return str(kernels.dtype).removeprefix("torch.") if kernels.name == "gpu" else loaded


def _build_draft(load: WeightLoader, spec: DraftSpec, target: Transformer) -> Draft:
    match spec:
        case MtpSpec():
            return Mtp(load, spec, target)
        case Eagle3Spec():
            return Eagle3(load, spec, target)
        case DsparkSpec():
            return Dspark(load, spec, target)
    raise TypeError(f"no draft is built from {type(spec).__name__}")
