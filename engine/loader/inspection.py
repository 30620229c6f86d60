"""What a launch would load and keep, from the config files and whatever safetensors headers are at hand."""

import contextlib
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from twostroke.checkpoint.config import Checkpoint
from twostroke.checkpoint.folder import file_names
from twostroke.checkpoint.hub import is_cached
from twostroke.checkpoint.tensor_index import Stored, fingerprint, list_tensors, stored_bytes
from twostroke.cluster.errors import UserError
from twostroke.cluster.messages import Fingerprint
from twostroke.cluster.pages import PAGE_TOKENS
from twostroke.cluster.settings import Settings
from twostroke.engine.distributed.collectives import ALONE, Ranks
from twostroke.engine.drafts.layouts import own_draft
from twostroke.engine.drafts.spec import DraftSpec
from twostroke.engine.kv_cache.spec import State
from twostroke.engine.kv_cache.storage import CachedLayer, measure_pages
from twostroke.engine.loader.dry_run import HeaderWeights, SizingKernels, SizingLoader
from twostroke.engine.loader.gpu_plan import gpu_precision
from twostroke.engine.loader.model_config import Known, ModelConfig, read_architecture, read_model_config
from twostroke.engine.loader.model_loader import LoadedModel, draft_loader, is_own, make_draft, spare_tensors
from twostroke.engine.loader.runner_loader import check_kernel_flags
from twostroke.engine.models.spec import Architecture
from twostroke.engine.models.transformer import Transformer
from twostroke.engine.models.weights import declared_dtype
from twostroke.engine.runner.plan import Identity
from twostroke.kernels.interface import Kernels

WEIGHT_FILES = (".safetensors", ".bin", ".gguf")


@dataclass(frozen=True)
class Sizes:
    weight_bytes: int
    kv_bytes_per_token: int
    state_bytes_per_request: int  # recurrent states, windows and pending rows


@dataclass(frozen=True)
class Inspection:
    model_type: str
    draft: str
    whole: Sizes  # the weights as they are stored; the KV and state of the model without a draft
    rank: Sizes  # the first, which has the largest share, with its draft
    checked_tensors: int  # 0 without headers


@dataclass(frozen=True)
class SizedRank:
    """A rank's model and draft. They hold no data, and serve only to be measured."""

    loaded: LoadedModel
    kernels: Kernels
    weight_bytes: int
    packed_bytes: tuple[int, int]  # of those, the target's and the draft's

    @property
    def sizes(self) -> Sizes:
        model, draft = self.loaded.model, self.loaded.draft
        return _sizes(self.weight_bytes, [*model.cached_layers, *(draft.cached_layers if draft else ())])


def inspect(settings: Settings) -> Inspection:
    """Raises UserError where a launch would."""
    checkpoint, config, stored = _read(settings)
    folder, weights = checkpoint.folder, HeaderWeights(checkpoint.folder, stored)
    own = None if stored else own_draft(folder, config.target)  # it counts even where it isn't run
    layers = _build(settings, config.target, own, weights, ALONE).loaded.model.cached_layers
    whole = _sizes(stored_bytes(folder) if stored else int(sum(weights.sizes.values())), layers)
    rank = _first_rank(settings, checkpoint, config, stored).sizes
    return Inspection(checkpoint.config["model_type"], config.draft_kind, whole, rank, len(stored))


def first_rank(settings: Settings) -> SizedRank:
    """It has the largest share. Raises UserError where a launch would."""
    return _first_rank(settings, *_read(settings))


def _first_rank(
    settings: Settings, checkpoint: Checkpoint, config: ModelConfig, stored: dict[str, Stored]
) -> SizedRank:
    if settings.device == "cuda":
        gpu_precision(settings, str(declared_dtype(checkpoint.folder, torch.float32)).removeprefix("torch."))
    first = Ranks(0, settings.layout(), exact=settings.reproducible or settings.device != "cuda")
    return _build(settings, config.target, config.draft, HeaderWeights(checkpoint.folder, stored), first)


def packed_bytes(settings: Settings, on_gpu: bool) -> tuple[int, int]:
    """The least memory that a worker's ranks take for the target and for the draft. An embedding may be mapped."""
    settings = replace(settings, device="cuda" if on_gpu else "cpu")
    checkpoint, config, stored = _read(settings)
    guess = math.inf if settings.load_format == "dummy" else 2  # some configs say float32 of weights in 16 bits
    weights = HeaderWeights(checkpoint.folder, stored)
    return _build(settings, config.target, config.draft, weights, ALONE, guess).packed_bytes


def _read(settings: Settings) -> tuple[Checkpoint, ModelConfig, dict[str, Stored]]:
    checkpoint = Checkpoint.open(settings.model, weights=False)
    read_architecture(checkpoint)
    check_kernel_flags(settings, on_gpu=settings.device == "cuda")
    checkpoint.max_model_len(settings.max_model_len)
    folder, identity = checkpoint.folder, ""
    stored = _headers(folder) if settings.load_format != "dummy" and is_cached(settings.model) else {}
    if stored:
        with contextlib.suppress(UserError):  # the files may be their headers alone
            identity = fingerprint(folder)
    return checkpoint, read_model_config(settings, checkpoint, Known(identity, stored or None, loads=False)), stored


def _headers(folder: Path) -> dict[str, Stored]:
    return list_tensors(folder, bare=True) if any(name.endswith(WEIGHT_FILES) for name in file_names(folder)) else {}


def _build(
    settings: Settings,
    target: Architecture,
    draft: DraftSpec | None,
    weights: HeaderWeights,
    ranks: Ranks,
    most_guessed_bytes: float = math.inf,
) -> SizedRank:
    """One rank's target, and its draft if there is one."""
    wide = settings.device != "cuda" and declared_dtype(weights.folder, torch.float32) == torch.float32
    usual = torch.float32 if wide else torch.float16
    kv_dtype = {"auto": usual, "fp8": torch.uint8}.get(settings.kv_dtype) or getattr(torch, settings.kv_dtype)
    kernels = SizingKernels(kv_dtype, on_gpu=settings.device == "cuda")
    kernels.most_guessed_bytes = most_guessed_bytes
    if settings.device == "cuda" and settings.activations != "float32":
        kernels.most_bytes, kernels.dtype = 2, torch.float16
    load = SizingLoader(kernels, weights, ranks, target.hidden, target.eps, 1, settings.quantize)
    model = Transformer(load, target)
    weights.refuse_leftovers(spare_tensors(weights, target.draft_prefixes))
    size, packed, identity = load.rank_bytes(), load.packed_bytes(), Identity(Fingerprint({}), {})
    if draft is None:
        return SizedRank(LoadedModel(model, None, identity), kernels, size, (packed, 0))
    weights.asked.clear()
    load.packed.clear()
    at_hand = os.path.isdir(settings.draft) and is_cached(settings.draft)
    head = weights if is_own(draft) else HeaderWeights(draft.folder, _headers(draft.folder) if at_hand else {})
    load_head, unused, _ = draft_loader(settings, target, draft, load, head)
    loaded = LoadedModel(model, make_draft(load_head, draft, model), identity, draft.most_drafts)
    head.refuse_leftovers(unused)
    assert isinstance(load_head, SizingLoader)
    return SizedRank(loaded, kernels, size + load_head.rank_bytes(), (packed, load_head.packed_bytes()))


def _sizes(weight_bytes: int, layers: Sequence[CachedLayer]) -> Sizes:
    token = request = 0.0
    for spec, page in measure_pages(layers).items():
        if isinstance(spec, State):
            request += page
        elif spec.window:
            request += page / PAGE_TOKENS * spec.window
        else:
            token += page / max(PAGE_TOKENS, spec.tokens_per_entry)
    return Sizes(weight_bytes, round(token), round(request))
