"""Reads a checkpoint's tensors one at a time, so that loading never holds a second copy of the model."""

import hashlib
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from twostroke.cluster.errors import UserError

FINGERPRINT_VALUES = 1024  # from the start of each tensor


class Weights:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files: dict[str, Path] = {}
        for path in sorted(folder.glob("*.safetensors")):
            try:
                with safe_open(path, "pt") as file:
                    self._files.update(dict.fromkeys(file.keys(), path))
            except (OSError, SafetensorError) as error:
                raise UserError(f"cannot read {path}: {error}") from None
        if not self._files:
            raise UserError(f"{folder} has no weights in safetensors format")

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def take(self, name: str, *shape: int) -> Tensor:
        if name not in self:
            raise UserError(f"{self.folder} lacks the tensor {name}")
        with safe_open(self._files[name], "pt") as file:
            tensor = file.get_tensor(name)
        if tensor.shape != shape:
            raise UserError(f"{name} in {self.folder} has shape {list(tensor.shape)}, but should have {list(shape)}")
        return tensor


def fingerprint(folder: Path) -> str:
    """Identifies a model's weights, whatever its name or sharding, from a sample of every tensor."""
    samples = {}
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                part = file.get_slice(name)
                sample = (part[:1] if len(part.get_shape()) > 1 else file.get_tensor(name)).flatten()
                values = sample[:FINGERPRINT_VALUES].to(torch.float32).numpy().tobytes()
                samples[name] = f"{name}{part.get_shape()}".encode() + values
    return hashlib.sha256(b"".join(samples[name] for name in sorted(samples))).hexdigest()[:16]
