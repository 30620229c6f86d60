"""Reads a checkpoint's tensors one at a time, so that loading never holds a second copy of the model."""

import zlib
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from twostroke.checkpoint.hub import read_json
from twostroke.checkpoint.tensor_index import PRECISIONS, fingerprint, list_tensors, stored_precision
from twostroke.cluster.errors import UserError

__all__ = ["DummyWeights", "Weights", "fingerprint"]

SCALES = "_scale_inv"  # after the name of an FP8 weight
NEVER_READ = ("rotary_emb.inv_freq", ".input_scale", ".activation_scale")


def declared_dtype(folder: Path, default: torch.dtype) -> torch.dtype:
    config = read_json(folder / "config.json")
    name = config.get("dtype") or config.get("torch_dtype")
    return getattr(torch, name) if name in ("float32", "float16", "bfloat16") else default


class Weights:
    """Tensors are views of the mapped file, which is unmapped when the last of them is dropped."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._stored = list_tensors(folder)
        self._taken: set[str] = set()
        self._widened = declared_dtype(folder, torch.bfloat16)
        quantization = read_json(folder / "config.json").get("quantization_config") or {}
        self._block = quantization.get("weight_block_size")

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def take(self, name: str, *shape: int) -> Tensor:
        """The tensor as it is stored; but an FP8 one is scaled and widened."""
        if name not in self:
            raise UserError(f"{self.folder} lacks the tensor {name}")
        stored = self._stored[name]
        if stored.shape != shape:
            raise UserError(f"{name} in {self.folder} has shape {list(stored.shape)}, but should have {list(shape)}")
        if name.endswith((".weight", ".bias")) and stored.dtype not in PRECISIONS:
            raise UserError(f"{name} in {self.folder} is of type {stored.dtype}, which is not supported")
        tensor = self._read(name)
        return self._dequantized(name, tensor) if tensor.dtype == torch.float8_e4m3fn else tensor

    def precisions(self, names: Iterable[str] | None = None) -> tuple[str, str]:
        """The type that these tensors (or all) are stored in, and the one that `take` gives."""
        stored = stored_precision(self._stored[name] for name in (self._stored if names is None else names))
        return stored, str(self._widened).removeprefix("torch.") if stored.startswith("float8") else stored

    def names(self, prefix: str) -> list[str]:
        return [name for name in self._stored if name.startswith(prefix)]

    def refuse_leftovers(self, unused: Iterable[str] = ()) -> None:
        """A tensor that nothing read means that the model is not what its config says, unless it is `unused`."""
        left = sorted(name for name in self._stored.keys() - self._taken - set(unused) if not name.endswith(NEVER_READ))
        if left:
            more = f" and {len(left) - 3} more" if len(left) > 3 else ""
            raise UserError(f"{self.folder} has tensors that its config has no place for: {', '.join(left[:3])}{more}")

    def _read(self, name: str) -> Tensor:
        self._taken.add(name)
        with safe_open(self._stored[name].path, "pt") as file:
            return file.get_tensor(name)

    def _dequantized(self, name: str, weight: Tensor) -> Tensor:
        if weight.dim() != 2 or name + SCALES not in self:
            raise UserError(f"{self.folder} lacks the tensor {name + SCALES}, which its FP8 weight needs")
        height, width = self._block or weight.shape
        outputs, inputs = weight.shape
        grid = -(-outputs // height), -(-inputs // width)
        whole = self._stored[name + SCALES].shape in ((), (1,)) and grid == (1, 1)
        scales = (self._read(name + SCALES) if whole else self.take(name + SCALES, *grid)).float().view(grid)
        widened = torch.empty(outputs, inputs, dtype=self._widened)
        for band, source, row in zip(widened.split(height), weight.split(height), scales, strict=True):
            band.copy_(source.float() * row.repeat_interleave(width)[:inputs])
        return widened


class DummyWeights(Weights):
    """Random weights for benchmarks, made on the device. Every worker makes the same ones."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        self.folder, self._device = folder, device
        self._stored, self._taken = {}, set()
        self._widened = declared_dtype(folder, torch.float32)

    def take(self, name: str, *shape: int) -> Tensor:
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
