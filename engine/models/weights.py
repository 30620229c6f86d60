"""Reads a checkpoint's tensors one at a time, so that loading never holds a second copy of the model."""

import re
import zlib
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from twostroke.checkpoint.folder import read_config
from twostroke.checkpoint.quantization import read_quantization
from twostroke.checkpoint.tensor_index import CODES, PLAIN, Stored, fingerprint, list_tensors, stored_precision
from twostroke.checkpoint.wrappers import text_config
from twostroke.cluster.errors import UserError
from twostroke.engine.models.quantized_layouts import StoredMatrix, code_names, read_quantized
from twostroke.kernels.quantized import Weight, widen

__all__ = ["DummyWeights", "Weights", "fingerprint"]

# Buffers that are computed anew, and the scales of activations and of the KV, which are never small floats here.
NEVER_READ = re.compile(
    r"\.(rotary_emb\.(inv_freq|cos_cached|sin_cached)"
    r"|(input|output|activation|[qkv]|kv|prob)_((global_)?scale(_ub)?|zero_point))$"
)
BASE_MODEL = ("embed_tokens.", "layers.", "norm.")  # saved alone, it has these names without "model."


def declared_dtype(folder: Path, default: torch.dtype) -> torch.dtype:
    config = text_config(read_config(folder / "config.json"))
    name = config.get("dtype") or config.get("torch_dtype")
    return getattr(torch, name) if name in ("float32", "float16", "bfloat16") else default


class Weights:
    """Tensors are views of the mapped file, which is unmapped when the last of them is dropped."""

    def __init__(self, folder: Path, stored: dict[str, Stored] | None = None) -> None:
        self.folder = folder
        self._stored = list_tensors(folder) if stored is None else stored
        self._taken: set[str] = set()
        self.widened = declared_dtype(folder, torch.bfloat16)
        self._declared = read_quantization(folder)

    def __contains__(self, name: str) -> bool:
        return self._stored_name(name) is not None

    def take(self, name: str, *shape: int, expert: int | None = None) -> Tensor:
        """The tensor as it is stored, or one expert's part of it; but a quantized one is widened."""
        return widen(self.matrix(name, *shape, expert=expert), self.widened)

    def matrix(self, name: str, *shape: int, expert: int | None = None) -> Weight:
        """As `take`, but a quantized one stays so."""
        found = self._stored_name(name)
        if found is None:
            raise UserError(f"{self.folder} lacks the tensor {name}")
        stored = self._stored[found]
        if stored.dtype in PLAIN or not name.endswith((".weight", ".bias", "_proj")):
            if stored.shape != shape:
                raise UserError(
                    f"{found} in {self.folder} has shape {list(stored.shape)}, but should have {list(shape)}"
                )
            return self._read(found, expert)
        explained = self._declared.precision or stored.dtype == "F8_E4M3" or found.endswith("qweight")
        if len(shape) != (2 if expert is None else 3) or not explained:
            raise UserError(f"{found} in {self.folder} is of type {stored.dtype}, which is not supported")
        if expert is not None and stored.shape[:1] != shape[:1]:
            raise UserError(
                f"{found} in {self.folder} has shape {list(stored.shape)}, but should hold {shape[0]} experts"
            )
        stem = found[: found.rindex(".") + 1] if expert is None else found.removesuffix("_blocks")
        if f"{stem}bias" in self._stored and not self._read(f"{stem}bias", peek=True).any():
            self._taken.add(f"{stem}bias")  # AutoGPTQ gives every layer one

        def find(name: str) -> Tensor | None:
            return self._read(name, expert) if name in self._stored else None

        parts = StoredMatrix(self.folder, stem, shape[-2], shape[-1], self._declared, find)
        return read_quantized(parts, found.removeprefix(stem), self._read(found, expert))

    def precision(self, names: Iterable[str] | None = None) -> str:
        """What most of these tensors (or of all) are stored as."""
        stored = stored_precision(self._stored[name] for name in (self._stored if names is None else names))
        return self._declared.precision if stored == CODES else stored

    def files(self) -> list[Path]:
        """All that decide what `matrix` gives."""
        configs = [self.folder / name for name in ("config.json", "hf_quant_config.json")]
        return sorted({each.path for each in self._stored.values()}) + [path for path in configs if path.is_file()]

    def names(self, prefix: str | tuple[str, ...]) -> list[str]:
        return [name for name in self._stored if name.startswith(prefix)]

    def ignore(self, prefix: str | tuple[str, ...]) -> None:
        self._taken.update(self.names(prefix))

    def other_heads(self) -> list[str]:
        """A target's tensors that are no part of its language model, such as the value head of a PPO run."""
        return [name for name in self._stored if not name.startswith(("model.", "lm_head.", *BASE_MODEL))]

    def refuse_leftovers(self, unused: Iterable[str] = ()) -> None:
        """A tensor that nothing read means that the model is not what its config says, unless it is `unused`."""
        left = sorted(name for name in self._stored.keys() - self._taken - set(unused) if not NEVER_READ.search(name))
        if any(".lora_" in name for name in left):
            raise UserError(f"{self.folder} holds a LoRA adapter that was never merged: save it after merge_and_unload")
        if left:
            more = f" and {len(left) - 3} more" if len(left) > 3 else ""
            raise UserError(f"{self.folder} has tensors that its config has no place for: {', '.join(left[:3])}{more}")

    def _stored_name(self, name: str) -> str | None:
        names = code_names(name) + code_names(name.removeprefix("model."))
        return next((each for each in names if each in self._stored), None)

    def _read(self, name: str, expert: int | None = None, peek: bool = False) -> Tensor:
        if not peek:
            self._taken.add(name)
        with safe_open(self._stored[name].path, "pt") as file:
            key = self._stored[name].key
            return file.get_tensor(key) if expert is None else file.get_slice(key)[expert]


def made_up(name: str, shape: tuple[int, ...]) -> Tensor | None:
    """Harmless values for the tensors that the loader itself looks into."""
    if name == "draft_token_ids" or name.endswith("tid2eid"):
        return torch.arange(shape[-1]).expand(shape)
    if name == "d2t":
        return torch.zeros(shape, dtype=torch.int64)
    return torch.ones(shape) if name.endswith("layer_scalar") else None


class DummyWeights(Weights):
    """Random weights for benchmarks, made on the device. Every worker makes the same ones."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        self.folder, self._device = folder, device
        self._stored, self._taken = {}, set()
        self.widened = declared_dtype(folder, torch.float32)

    def matrix(self, name: str, *shape: int, expert: int | None = None) -> Tensor:
        if (known := made_up(name, shape)) is not None:
            return known
        tensor = torch.empty(shape, dtype=self.widened, device=self._device)
        if len(shape) == 1:
            return tensor.fill_(0 if name.endswith("bias") else 1)
        bound = (3 / shape[-1]) ** 0.5  # a product keeps its input's variance
        generator = torch.Generator(self._device if tensor.is_cuda else "cpu")
        return tensor.uniform_(-bound, bound, generator=generator.manual_seed(zlib.crc32(name.encode())))

    def precision(self, names: Iterable[str] | None = None) -> str:
        return str(self.widened).removeprefix("torch.")
