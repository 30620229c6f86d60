"""Builds the target model and the draft that the settings name."""

from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from twostroke.cluster.checkpoint import Checkpoint, read_json, resolve
from twostroke.cluster.errors import UserError
from twostroke.cluster.settings import Settings
from twostroke.engine.drafts.base import Draft
from twostroke.engine.drafts.mtp import Mtp
from twostroke.engine.models.base import Model
from twostroke.engine.models.layers import Loader
from twostroke.engine.models.llama import Llama
from twostroke.engine.plan import Identity
from twostroke.engine.weights import Weights, fingerprint
from twostroke.kernels.interface import Kernels


@dataclass(frozen=True)
class Assembly:
    model: Model
    draft: Draft | None
    identity: Identity


def shipped_head(target: str) -> Path | None:
    heads = Path(str(resources.files("twostroke.engine"))) / "heads"
    configs = sorted(heads.glob("*/config.json"))
    return next((path.parent for path in configs if read_json(path)["target"]["fingerprint"] == target), None)


def assemble(settings: Settings, checkpoint: Checkpoint, kernels: Kernels, positions: int) -> Assembly:
    if checkpoint.config.get("model_type") != "llama":
        raise UserError(f"the architecture {checkpoint.config.get('model_type')!r} is not supported")
    weights, target = Weights(checkpoint.folder), fingerprint(checkpoint.folder)
    folder = None
    if settings.draft in ("auto", "mtp"):
        folder = shipped_head(target)
        if folder is None and settings.draft == "mtp":
            raise UserError(f"{settings.model} has no MTP head: make one with `twostroke draft train`")
    elif settings.draft not in ("none", "lookup"):
        folder = resolve(settings.draft)
    model = Llama(Loader(kernels, weights, checkpoint.config), positions)
    precision = settings.quantize or str(model.embedding.dtype).removeprefix("torch.")
    common = target, precision, kernels.kv_layout, kernels.arithmetic
    if folder is None:
        return Assembly(model, None, Identity(*common, "none" if settings.draft == "none" else "lookup"))
    config = read_json(folder / "config.json")
    if config["target"]["fingerprint"] != target:
        raise UserError(f"the draft {folder} was made for {config['target']['name']}, not for {settings.model}")
    draft = Mtp(Loader(kernels, Weights(folder), checkpoint.config | config), model, weights)
    return Assembly(model, draft, Identity(*common, "mtp", fingerprint(folder), str(folder), "bfloat16", "bfloat16"))
