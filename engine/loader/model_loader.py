"""Builds the target model and the draft that the settings name."""

import hashlib
import logging
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from twostroke.checkpoint.config import Checkpoint, rope_parameters
from twostroke.checkpoint.fingerprint import text_fingerprint
from twostroke.checkpoint.hub import commit_of
from twostroke.checkpoint.quantization import FP8
from twostroke.checkpoint.tensor_index import PLAIN
from twostroke.cluster.messages import Fingerprint
from twostroke.cluster.pages import PAGE_TOKENS
from twostroke.cluster.settings import Settings
from twostroke.engine.distributed.collectives import ALONE, Ranks
from twostroke.engine.drafts.base import Draft
from twostroke.engine.drafts.dspark import Dspark, StreamDspark
from twostroke.engine.drafts.eagle3 import Eagle3
from twostroke.engine.drafts.model import DraftModel
from twostroke.engine.drafts.mtp import Mtp
from twostroke.engine.drafts.spec import UNLIMITED, DraftSpec, DsparkSpec, Eagle3Spec, ModelSpec, MtpSpec
from twostroke.engine.drafts.stream_mtp import StreamMtp
from twostroke.engine.kv_cache.storage import RecurrentLayer
from twostroke.engine.loader.model_config import DUMMY, ModelConfig, read_model_config
from twostroke.engine.loader.weight_cache import SMALLEST_CHECKPOINT, Built, WeightCache, identify
from twostroke.engine.models.base import Model
from twostroke.engine.models.spec import Architecture, StreamsSpec
from twostroke.engine.models.transformer import Transformer
from twostroke.engine.models.weight_loader import Packed, WeightLoader
from twostroke.engine.models.weights import DummyWeights, Weights, fingerprint
from twostroke.engine.runner.plan import Identity, Limits
from twostroke.engine.runner.runner import cached_layers, layout_planner
from twostroke.kernels.interface import Kernels

log = logging.getLogger(__name__)

KV_FORMAT = 1  # raise it when the same model and tokens come to give other bytes in a page
TRAINING_ONLY = ("t2d", "verifier_norm.weight", "verifier_lm_head.weight")


@dataclass(frozen=True)
class LoadedModel:
    model: Model
    draft: Draft | None
    identity: Identity
    most_drafts: int = UNLIMITED  # that the draft can propose in one step

    def pool_bytes(self, kernels: Kernels, limits: Limits) -> Callable[[int], int]:
        """What the KV pools would take, by `Limits.pages`."""
        plan = layout_planner(cached_layers(kernels, self.model, self.draft), self.draft)
        return lambda pages: plan(replace(limits, pages=pages)).nbytes

    def slot_bytes(self, kernels: Kernels, drafts: int) -> int:
        """What each running request takes beside the pools."""
        layers = [layer for layer in self.model.cached_layers if isinstance(layer, RecurrentLayer)]
        return sum(each.make_cache(1).nbytes + drafts * each.draft_width * kernels.dtype.itemsize for each in layers)


def load_model(
    settings: Settings, checkpoint: Checkpoint, kernels: Kernels, positions: int, ranks: Ranks = ALONE
) -> LoadedModel:
    config = read_model_config(settings, checkpoint)
    target, weights = config.target, _open_weights(settings, checkpoint.folder, kernels)
    load = WeightLoader(
        kernels, weights, ranks, target.hidden, target.eps, positions, settings.quantize, target.norm_offset
    )
    spare = spare_tensors(weights, target.draft_prefixes)
    model = _build(settings, load, spare, lambda own: Transformer(own, target), [weights], target)
    if ranks.first:
        _warn_of_what_is_ignored(checkpoint, weights, target.draft_prefixes)
    identity = _identify(checkpoint, config, load)
    if config.draft is None:
        return LoadedModel(model, None, identity)
    return _with_draft(settings, config, config.draft, load, model, identity)


def _with_draft(
    settings: Settings, config: ModelConfig, spec: DraftSpec, load: WeightLoader, model: Transformer, identity: Identity
) -> LoadedModel:
    kernels, native = load.kernels, is_own(spec)
    head = load.weights if native else _open_weights(settings, spec.folder, kernels)
    load_head, unused, own = draft_loader(settings, config.target, spec, load, head)
    quantize = load_head.quantize
    make, key = partial(make_draft, spec=spec, target=model), (config.target, spec, quantize, kernels.int8_guesses)
    draft = _build(settings, load_head, unused, make, [load.weights, head], key)

    stored, own_weights = head.precision(own), not native and config.fingerprint != DUMMY
    running = _running_precision(kernels, stored, quantize)
    required = identity.fingerprint.required | _describe(replace(spec, folder=Path()), "draft's ")
    required["draft"] = f"{spec.kind} {fingerprint(spec.folder) if own_weights else config.fingerprint}"
    advisory = identity.fingerprint.advisory | {"draft precision": running}
    details = identity.details | {
        "draft_checkpoint": str(spec.folder),
        "draft_stored_precision": stored,
        "draft_running_precision": running,
    }
    if commit := commit_of(spec.folder):
        details["draft_revision"] = commit
    return LoadedModel(model, draft, Identity(Fingerprint(required, advisory), details), spec.most_drafts)


def is_own(spec: DraftSpec) -> bool:
    """Whether it is inside the target's checkpoint."""
    return isinstance(spec, MtpSpec | DsparkSpec) and bool(spec.prefix)


def draft_loader(
    settings: Settings, target: Architecture, spec: DraftSpec, load: WeightLoader, head: Weights
) -> tuple[WeightLoader, set[str], list[str] | None]:
    """With the tensors that it may leave unread, and for a checkpoint's own draft, that draft's."""
    quantize, unused, own = settings.draft_quantize, set(TRAINING_ONLY), None
    offset = spec.norm_offset if isinstance(spec, MtpSpec) else 0.0
    if is_own(spec):
        own = [name for name in head.names(target.draft_prefixes[0]) if not name.startswith(target.draft_prefixes[1:])]
        unused = set(head.names("")) - set(own)
    elif isinstance(spec, ModelSpec):  # beside a quantized target, its 16 bits would take a good part of each step
        quantize, offset = quantize or (settings.quantize and "int8"), spec.architecture.norm_offset
        unused = spare_tensors(head, spec.architecture.draft_prefixes)
        load = replace(
            load, all_ranks=load.ranks
        )  # under data-parallel attention, each rank catches up in its own time
    return (
        replace(load, weights=head, hidden=spec.hidden, eps=spec.eps, quantize=quantize, norm_offset=offset),
        unused,
        own,
    )


def _open_weights(settings: Settings, folder: Path, kernels: Kernels) -> Weights:
    return DummyWeights(folder, kernels.device) if settings.load_format == "dummy" else Weights(folder)


def _build(
    settings: Settings,
    load: WeightLoader,
    unused: set[str],
    make: Callable[[WeightLoader], Built],
    sources: list[Weights],
    key: object,
) -> Built:
    """`make` a model, from the host's packed copy if it can have one. `sources` and `key` decide that copy's bytes."""

    def build(packed: Packed) -> Built:
        fresh, built = not packed, make(replace(load, packed=packed))
        if fresh:  # cached weights were checked before they were written
            load.weights.refuse_leftovers(unused)
        return built

    wanted = settings.weight_cache_gb and load.kernels.packing and settings.load_format != "dummy"
    files = identify(file for each in sources for file in each.files()) if wanted and sys.platform == "linux" else []
    if not files or sum(file[1] for file in files) < SMALLEST_CHECKPOINT:
        return build({})
    ranks = load.all_ranks
    key = files, key, load.kernels.packing, ranks.rank, ranks.layout, ranks.exact, settings.quantize
    return WeightCache(int(settings.weight_cache_gb * 1e9)).build(key, build)


def _identify(checkpoint: Checkpoint, config: ModelConfig, load: WeightLoader) -> Identity:
    """As it is without a draft."""
    kernels = load.kernels
    # Plain torch picks its order of sums by a matrix's shape.
    sharding = f"/{load.all_ranks.layout}" if load.all_ranks.size > 1 and kernels.name == "reference" else ""
    precision = _running_precision(kernels, load.weights.precision(), load.quantize)
    required = text_fingerprint(checkpoint).required | _describe(config.target, "")
    required |= {
        "weights": config.fingerprint,
        "draft": "none or lookup",  # only a draft with weights has KV and a hidden state
        "precision": precision,
        "page size": str(PAGE_TOKENS),
        "KV layout": kernels.kv_layout,
        "KV format": str(KV_FORMAT),
    }
    inputs = "/int8 inputs" if kernels.int8_inputs and precision not in PLAIN.values() else ""
    details = {"precision": precision} | ({} if config.draft_kind == "none" else {"draft_kind": config.draft_kind})
    if commit := commit_of(checkpoint.folder):
        details["revision"] = commit
    return Identity(Fingerprint(required, {"arithmetic": kernels.arithmetic + sharding + inputs}), details)


def spare_tensors(weights: Weights, draft_prefixes: tuple[str, ...]) -> set[str]:
    """What the target's logits don't depend on: other heads, and MTP layers whether or not the config counts them."""
    found = [name.removesuffix("eh_proj.weight") for name in weights.names("model.") if name.endswith("eh_proj.weight")]
    layers = (weights.names(prefix) for prefix in (*draft_prefixes, *found))
    return set(weights.other_heads()).union(*layers)


def _warn_of_what_is_ignored(checkpoint: Checkpoint, weights: Weights, draft_prefixes: tuple[str, ...]) -> None:
    folder, config = checkpoint.folder, checkpoint.config
    if heads := sorted(
        {name.partition(".")[0] for name in weights.other_heads() if not name.startswith(draft_prefixes)}
    ):
        log.warning("%s: %s is no part of the language model, and is not loaded", folder, ", ".join(heads[:8]))
    # Merging tools leave the adapter beside the merged weights, so whether it is still to be applied can't be told.
    if (folder / "adapter_config.json").is_file():
        log.warning("%s: its PEFT adapter is not applied, only the model's own weights are served", folder)
    theta = rope_parameters(config | {"rope_scaling": None}, folder)["rope_theta"]
    if theta and (rope_parameters(config, folder)["rope_theta"] or 10_000) != theta:
        log.warning("%s: rope_scaling replaces rope_parameters, with its rope_theta of %s; merge them", folder, theta)


def _describe(spec: Architecture | DraftSpec, owner: str) -> dict[str, str]:
    """The whole architecture, and by name the parts of it that people change in a config."""
    attentions = [layer.attention for layer in spec.layers]
    windows = dict.fromkeys(getattr(attention, "window", 0) for attention in attentions)
    return {
        f"{owner}rope": _digest([getattr(attention, "rope", None) for attention in attentions]),
        f"{owner}sliding window": " and ".join(str(window or "none") for window in windows),
        f"{owner}architecture": _digest(spec),
    }


def _digest(value: object) -> str:
    """Floats count as the kernels get them, so that another host's last bit of a power makes no difference."""
    text = re.sub(r"\d+(\.\d+(e[-+]\d+)?|e[-+]\d+)", lambda found: str(np.float32(found[0])), repr(value))
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _running_precision(kernels: Kernels, stored: str, quantize: str | None) -> str:
    if quantize:
        return quantize if stored in (*PLAIN.values(), FP8) else f"{stored}, else {quantize}"
    # A GPU's GEMMs take one type on both sides, so there every plain weight is converted to the activations'.
    return str(kernels.dtype).removeprefix("torch.") if kernels.name == "gpu" and stored in PLAIN.values() else stored


def make_draft(load: WeightLoader, spec: DraftSpec, target: Transformer) -> Draft:
    match spec:
        case MtpSpec() if isinstance(streams := spec.layers[0].residual, StreamsSpec):
            return StreamMtp(load, spec, streams, target)
        case MtpSpec():
            return Mtp(load, spec, target)
        case ModelSpec():
            return DraftModel(load, spec, target)
        case Eagle3Spec():
            return Eagle3(load, spec, target)
        case DsparkSpec():
            return (StreamDspark if spec.prefix else Dspark)(load, spec, target)
    raise TypeError(f"no draft is built from {type(spec).__name__}")
