"""Builds the target model and the draft that the settings name."""

import hashlib
import logging
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from twostroke.checkpoint.config import Checkpoint, rope_parameters
from twostroke.checkpoint.fingerprint import text_fingerprint
from twostroke.checkpoint.quantization import FP8
from twostroke.checkpoint.tensor_index import PLAIN
from twostroke.cluster.messages import Fingerprint
from twostroke.cluster.pages import PAGE_TOKENS
from twostroke.cluster.settings import Settings
from twostroke.engine.distributed.collectives import ALONE, Ranks
from twostroke.engine.drafts.base import Draft
from twostroke.engine.drafts.dspark import Dspark
from twostroke.engine.drafts.eagle3 import Eagle3
from twostroke.engine.drafts.model import DraftModel
from twostroke.engine.drafts.mtp import Mtp
from twostroke.engine.drafts.spec import UNLIMITED, DraftSpec, DsparkSpec, Eagle3Spec, ModelSpec, MtpSpec
from twostroke.engine.kv_cache.storage import measure_pages
from twostroke.engine.loader.model_config import DUMMY, read_model_config
from twostroke.engine.loader.weight_cache import SMALLEST_CHECKPOINT, Built, WeightCache, identify
from twostroke.engine.models.base import Model
from twostroke.engine.models.spec import Architecture
from twostroke.engine.models.transformer import Transformer
from twostroke.engine.models.weight_loader import Packed, WeightLoader
from twostroke.engine.models.weights import DummyWeights, Weights, fingerprint
from twostroke.engine.runner.plan import Identity, Limits
from twostroke.engine.runner.runner import cached_layers, layout_for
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
        page_bytes = measure_pages(cached_layers(kernels, self.model, self.draft))
        return lambda pages: layout_for(page_bytes, replace(limits, pages=pages), self.draft).nbytes


def load_model(
    settings: Settings, checkpoint: Checkpoint, kernels: Kernels, positions: int, ranks: Ranks = ALONE
) -> LoadedModel:
    model_config = read_model_config(settings, checkpoint)
    target, spec, dummy = model_config.target, model_config.draft, model_config.fingerprint == DUMMY

    def open_weights(folder: Path) -> Weights:
        return DummyWeights(folder, kernels.device) if dummy else Weights(folder)

    def cached(sources: list[Weights], key: object, build: Callable[[Packed], Built]) -> Built:
        files = [] if dummy or not kernels.packing else identify(file for each in sources for file in each.files())
        if (
            not settings.weight_cache_gb
            or sys.platform != "linux"
            or sum(file[1] for file in files) < SMALLEST_CHECKPOINT
        ):
            return build({})
        key = files, key, kernels.packing, ranks.rank, ranks.size, settings.quantize
        return WeightCache(int(settings.weight_cache_gb * 1e9)).build(key, build)

    weights = open_weights(checkpoint.folder)
    load = WeightLoader(kernels, weights, ranks, target.hidden, target.eps, positions, settings.quantize)
    spare = _spare_tensors(weights, model_config.mtp_prefixes)

    def build_target(packed: Packed) -> Transformer:
        fresh, model = not packed, Transformer(replace(load, packed=packed), target)
        if fresh:  # cached weights were checked before they were written
            weights.refuse_leftovers(unused=spare)
        return model

    model = cached([weights], target, build_target)
    if ranks.first:
        _warn_of_what_is_ignored(checkpoint, weights)
    precision = _running_precision(kernels, weights.precision(), settings.quantize)
    sharding = f"/tp{ranks.size}" if ranks.size > 1 else ""
    required = text_fingerprint(checkpoint).required | _describe(target, "")
    required |= {
        "weights": model_config.fingerprint,
        "draft": "none or lookup",  # only a draft with weights has KV and a hidden state
        "precision": precision,
        "page size": str(PAGE_TOKENS),
        "KV layout": kernels.kv_layout + sharding,
        "KV format": str(KV_FORMAT),
    }
    inputs = "/int8 inputs" if kernels.int8_inputs and precision not in PLAIN.values() else ""
    advisory, details = {"arithmetic": kernels.arithmetic + sharding + inputs}, {"precision": precision}
    if model_config.draft_kind != "none":
        details["draft_kind"] = model_config.draft_kind
    if spec is None:
        return LoadedModel(model, None, Identity(Fingerprint(required, advisory), details))

    native = isinstance(spec, MtpSpec) and bool(spec.prefix)
    head = weights if native else open_weights(spec.folder)
    own = head.names(model_config.mtp_prefixes[0]) if native else None
    quantize, unused = settings.draft_quantize, set(TRAINING_ONLY) if own is None else set(head.names("")) - set(own)
    if isinstance(spec, ModelSpec):  # beside a quantized target, its 16 bits would take a good part of each step
        quantize, unused = quantize or (settings.quantize and "int8"), _spare_tensors(head, [])
    load_head = replace(load, weights=head, hidden=spec.hidden, eps=spec.eps, quantize=quantize)

    def build_draft(packed: Packed) -> Draft:
        fresh, draft = not packed, _build_draft(replace(load_head, packed=packed), spec, model)
        if fresh:
            head.refuse_leftovers(unused)
        return draft

    key = target, spec, quantize, kernels.int8_guesses
    draft, stored = cached([weights, head], key, build_draft), head.precision(own)
    running = advisory["draft precision"] = _running_precision(kernels, stored, quantize)
    required["draft"] = f"{spec.kind} {model_config.fingerprint if dummy or native else fingerprint(spec.folder)}"
    required |= _describe(replace(spec, folder=Path()), "draft's ")
    details |= {
        "draft_checkpoint": str(spec.folder),
        "draft_stored_precision": stored,
        "draft_running_precision": running,
    }
    return LoadedModel(model, draft, Identity(Fingerprint(required, advisory), details), spec.most_drafts)


def _spare_tensors(weights: Weights, mtp_prefixes: list[str]) -> set[str]:
    """What the target's logits don't depend on: other heads, and MTP layers whether or not the config counts them."""
    found = [name.removesuffix("eh_proj.weight") for name in weights.names("model.") if name.endswith("eh_proj.weight")]
    layers = (weights.names(prefix) for prefix in (*mtp_prefixes, *found))
    return set(weights.other_heads()).union(*layers)


def _warn_of_what_is_ignored(checkpoint: Checkpoint, weights: Weights) -> None:
    folder, config = checkpoint.folder, checkpoint.config
    if heads := sorted({name.partition(".")[0] for name in weights.other_heads()}):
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
        f"{owner}rope": _digest([attention.rope for attention in attentions]),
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


def _build_draft(load: WeightLoader, spec: DraftSpec, target: Transformer) -> Draft:
    match spec:
        case MtpSpec():
            return Mtp(load, spec, target)
        case ModelSpec():
            return DraftModel(load, spec, target)
        case Eagle3Spec():
            return Eagle3(load, spec, target)
        case DsparkSpec():
            return Dspark(load, spec, target)
    raise TypeError(f"no draft is built from {type(spec).__name__}")
