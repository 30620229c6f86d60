"""Reads a checkpoint's tensors one at a time, so that loading never holds a second copy of the model."""

import re
import zlib
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from twostroke.checkpoint.folder import read_config
from twostroke.checkpoint.quantization import read_fp8_block
from twostroke.checkpoint.tensor_index import PRECISIONS, fingerprint, list_tensors, stored_precision
from twostroke.cluster.errors import UserError

__all__ = ["DummyWeights", "Weights", "fingerprint"]

SCALES = ("weight_scale_inv", "weight_scale", "scale", "qscale_weight")  # in place of an FP8 tensor's `weight`
# Buffers that are computed anew, and the scales of activations and of the KV, which are never 8-bit floats here.
NEVER_READ = re.compile(
    r"\.(rotary_emb\.(inv_freq|cos_cached|sin_cached)|(input|output|activation|[qkv]|kv|prob)_(scale(_ub)?|zero_point))$"
)
BASE_MODEL = ("embed_tokens.", "layers.", "norm.")  # saved alone, it has these names without "model."
WIDENED_ROWS = 256  # at a time


def declared_dtype(folder: Path, default: torch.dtype) -> torch.dtype:
    config = read_config(folder / "config.json")
    name = config.get("dtype") or config.get("torch_dtype")
    return getattr(torch, name) if name in ("float32", "float16", "bfloat16") else default


class Weights:
    """Tensors are views of the mapped file, which is unmapped when the last of them is dropped."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._stored = list_tensors(folder)
        self._taken: set[str] = set()
        self._widened = declared_dtype(folder, torch.bfloat16)
        self._block = read_fp8_block(folder)

    def __contains__(self, name: str) -> bool:
        return self._stored_name(name) in self._stored

    def take(self, name: str, *shape: int, expert: int | None = None) -> Tensor:
        """The tensor as it is stored, or one expert's part of it; but an FP8 one is scaled and widened."""
        if name not in self:
            raise UserError(f"{self.folder} lacks the tensor {name}")
        name = self._stored_name(name)
        stored = self._stored[name]
        if name.endswith((".weight", ".bias", "_proj")) and stored.dtype not in PRECISIONS:
            raise UserError(f"{name} in {self.folder} is of type {stored.dtype}, which is not supported")
        if stored.shape != shape:
            raise UserError(f"{name} in {self.folder} has shape {list(stored.shape)}, but should have {list(shape)}")
        tensor = self._read(name, expert)
        return self._dequantized(name, tensor, expert) if tensor.dtype == torch.float8_e4m3fn else tensor

    def precisions(self, names: Iterable[str] | None = None) -> tuple[str, str]:
        """The type that these tensors (or all) are stored in, and the one that `take` gives."""
        stored = stored_precision(self._stored[name] for name in (self._stored if names is None else names))
        return stored, str(self._widened).removeprefix("torch.") if stored.startswith("float8") else stored

    def names(self, prefix: str) -> list[str]:
        return [name for name in self._stored if name.startswith(prefix)]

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

    def _stored_name(self, name: str) -> str:
        return name if name in self._stored else name.removeprefix("model.")

    def _read(self, name: str, expert: int | None = None) -> Tensor:
        self._taken.add(name)
        with safe_open(self._stored[name].path, "pt") as file:
            key = self._stored[name].key
            return file.get_tensor(key) if expert is None else file.get_slice(key)[expert]

    def _dequantized(self, name: str, weight: Tensor, expert: int | None) -> Tensor:
        stem = name.removesuffix("weight") if name.endswith(".weight") else ""
        names = [stem + suffix for suffix in SCALES] if stem else [f"{name}_scale_inv", f"{name}_scale"]
        found = next((each for each in names if each in self._stored), None)
        if weight.dim() != 2 or found is None:
            raise UserError(f"{self.folder} lacks the tensor {names[0]} or {names[1]}, which its FP8 weight needs")
        if (zero := f"{stem}weight_zero_point") in self._stored and self._read(zero).float().any():
            raise UserError(f"{zero} in {self.folder} is not zero, and FP8 weights must be symmetric")
        scales = self._read(found, expert)
        scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()  # a bare exponent
        scales = scales.reshape(-1, 1) if scales.dim() < 2 else scales
        height, width = self._scaled_block(found, weight.shape, scales.shape)
        outputs, inputs = weight.shape
        widened = torch.empty(outputs, inputs, dtype=self._widened)
        rows = scales.repeat_interleave(height, dim=0)[:outputs]
        for band, source, row in zip(*(each.split(WIDENED_ROWS) for each in (widened, weight, rows)), strict=True):
            band.copy_(source.float() * row.repeat_interleave(width, dim=1)[:, :inputs])
        return widened

    def _scaled_block(self, name: str, weight: torch.Size, grid: torch.Size) -> tuple[int, ...]:
        """What one scale covers: the config's block, whose last may be cut short, or else an equal share."""
        if self._block and grid == tuple(-(-size // block) for size, block in zip(weight, self._block, strict=True)):
            return self._block
        if len(grid) != 2 or 0 in grid or weight[0] % grid[0] or weight[1] % grid[1]:
            raise UserError(f"{name} in {self.folder} has shape {list(grid)}, which can't scale {list(weight)} weights")
        return weight[0] // grid[0], weight[1] // grid[1]


class DummyWeights(Weights):
    """Random weights for benchmarks, made on the device. Every worker makes the same ones."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        self.folder, self._device = folder, device
        self._stored, self._taken = {}, set()
        self._widened = declared_dtype(folder, torch.float32)

    def take(self, name: str, *shape: int, expert: int | None = None) -> Tensor:
        if name == "draft_token_ids":
            return torch.arange(*shape)
        if name == "d2t":
            return torch.zeros(shape, dtype=torch.int64)
        tensor = torch.empty(shape, dtype=self._widened, device=self._device)
        if len(shape) == 1:
            return tensor.fill_(0 if name.endswith("bias") else 1)
        bound = (3 / shape[-1]) ** 0.5  # a product keeps its input's variance
        generator = torch.Generator(self._device if tensor.is_cuda else "cpu")
        return tensor.uniform_(-bound, bound, generator=generator.manual_seed(zlib.crc32(name.encode())))

    def precisions(self, names: Iterable[str] | None = None) -> tuple[str, str]:
        name = str(self._widened).removeprefix("torch.")
        return name, name
