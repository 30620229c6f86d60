"""Stand-ins with which the real model builds itself without any weights, so that what it asks for can be added up."""

import math
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from twostroke.checkpoint.tensor_index import Stored
from twostroke.cluster.errors import UserError
from twostroke.cluster.pages import PAGE_TOKENS
from twostroke.engine.models.requantizing import format_for
from twostroke.engine.models.weight_loader import WeightLoader
from twostroke.engine.models.weights import Weights, made_up
from twostroke.kernels.interface import Matrix
from twostroke.kernels.quantized import BITS, Weight
from twostroke.kernels.reference import ReferenceKernels

META = torch.device("meta")
TYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "I64": torch.int64,
    "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8, "BOOL": torch.bool,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E8M0": torch.float8_e8m0fnu, "F4": torch.uint8,
}  # fmt: skip
FIRST_EXPERT = ".experts.0."


class HeaderWeights(Weights):
    """With headers, each tensor goes through the real reader as zeros, once for all that look alike.

    Without them, its size is estimated from the config.
    """

    def __init__(self, folder: Path, stored: dict[str, Stored]) -> None:
        super().__init__(folder, stored)
        self.has_headers = bool(stored)
        self.sizes: dict[str, float] = {}  # the stored bytes of what was asked for
        self.asked: list[tuple[str, tuple[int, ...]]] = []
        self.last_rate = 0.0  # the bytes for each value of the last
        self._checked: dict[object, set[str]] = {}  # the endings of the names that were read
        self._beside: dict[str, list[tuple[str, str, tuple[int, ...]]]] = defaultdict(list)
        for name, each in stored.items():
            stem, _, ending = name.rpartition(".")
            self._beside[stem].append((ending, each.dtype, each.shape))

    def take(self, name: str, *shape: int, expert: int | None = None) -> Tensor:
        tensor = self.matrix(name, *shape, expert=expert)
        if not self._stored:
            self.sizes[name] = math.prod(shape) * tensor.itemsize
        return tensor

    def matrix(self, name: str, *shape: int, expert: int | None = None) -> Tensor:
        self.asked.append((name, shape))
        estimate = self._declared.estimated_bytes(name) or self.widened.itemsize
        self.sizes[name] = self._check(name, shape, expert) if self._stored else math.prod(shape) * estimate
        self.last_rate, known = self.sizes[name] / math.prod(shape), made_up(name, shape)
        return torch.empty(shape[expert is not None :], dtype=self.widened, device=META) if known is None else known

    def repeat_for_experts(self, name: str, shape: tuple[int, ...], count: int) -> None:
        for other in (name.replace(FIRST_EXPERT, f".experts.{index}.") for index in range(1, count)):
            self.sizes[other] = self._check(other, shape, None) if self._stored else self.sizes[name]

    def _check(self, name: str, shape: tuple[int, ...], expert: int | None) -> int:
        stem, dot, ending = (self._stored_name(name) or name).rpartition(".")
        key = ending, shape, frozenset(self._beside[stem])
        if key not in self._checked:
            taken, self._taken, self._shape = self._taken, set(), shape
            super().matrix(name, *shape, expert=expert)
            self._checked[key], self._taken = {each.rpartition(".")[2] for each in self._taken}, taken
        names = [stem + dot + each for each in self._checked[key]]
        self._taken.update(names)
        return sum(self._stored[each].nbytes for each in names)

    def _read(self, name: str, expert: int | None = None, peek: bool = False) -> Tensor:
        stored = self._stored[name]
        if stored.dtype not in TYPES:
            raise UserError(f"{name} in {self.folder} is of type {stored.dtype}, which is not supported")
        if not peek:
            self._taken.add(name)
        if name.endswith("weight_shape"):
            return torch.tensor(self._shape[-2:])
        shape = (*stored.shape[:-1], stored.shape[-1] // 2) if stored.dtype == "F4" else stored.shape
        zero = torch.zeros(TYPES[stored.dtype].itemsize, dtype=torch.uint8).view(TYPES[stored.dtype])[0]
        return zero.expand(shape[expert is not None :])


class SizingKernels(ReferenceKernels):
    device = META
    most_bytes = math.inf  # for a weight: a GPU narrows them to its activations' type
    most_guessed_bytes = math.inf  # for one whose header is not at hand

    def __init__(self, kv_dtype: torch.dtype, on_gpu: bool = False) -> None:
        self.kv_dtype, self._on_gpu = kv_dtype, on_gpu

    def quantized_bytes(self, format: str, inputs: int) -> float:
        """For each weight that --quantize rounds, with its share of the scales."""
        if format == "e4m3":
            return 1 + 4 / inputs
        if self._on_gpu:
            return (4 if format == "int4" else 8) / 8 + 2 / 64
        return BITS[format] / 8 + (4 if format == "int8" else 2) / 64

    def matrix(self, weight: Weight, bias: Tensor | None = None, gated: bool = False, int8: bool = False) -> Matrix:
        return Matrix(self.zeros(0, dtype=torch.uint8), len(weight) // (1 + gated), weight.shape[1], gated)

    def cache(self, pages: int, kv_heads: int, head_size: int) -> Tensor:
        return self.zeros(pages, PAGE_TOKENS, 2 * kv_heads * head_size, dtype=self.kv_dtype)

    def mla_cache(self, pages: int, rank: int, rotated: int, entries: int = PAGE_TOKENS) -> Tensor:
        return self.zeros(pages, entries, rank + rotated, dtype=self.kv_dtype)


class SizingLoader(WeightLoader):
    """A matrix's data has as many bytes as its packed form. Of a stack it builds only the first."""

    kernels: SizingKernels
    weights: HeaderWeights

    def pack(self, name: str, read: Callable[[], Weight], bias: Tensor | None = None, gated: bool = False) -> Matrix:
        return self.stack(name, lambda _: read(), 1, gated)

    def stack(self, name: str, read: Callable[[int], Weight], count: int, gated: bool = False) -> Matrix:
        weights, before = self.weights, len(self.weights.asked)
        weight = read(0)
        each = min(weights.last_rate, self.kernels.most_bytes)
        if not weights.has_headers:
            each = min(each, self.kernels.most_guessed_bytes)
        if each >= 1 and (format := format_for(self.quantize, name, weight)):
            each = self.kernels.quantized_bytes(format, weight.shape[1])
        for source, shape in weights.asked[before:]:
            if FIRST_EXPERT in source:
                weights.repeat_for_experts(source, shape, count)
        del weights.asked[before:]
        data = self.kernels.zeros(int(count * math.prod(weight.shape) * each), dtype=torch.uint8)
        self.packed[name] = Matrix(data, len(weight) // (1 + gated), weight.shape[1], gated)
        return self.packed[name]

    def rank_bytes(self) -> int:
        """The packed matrices, and all that was asked for beside them, such as the embedding."""
        whole = sum(self.weights.sizes[name] for name in dict(self.weights.asked))
        return int(whole) + self.packed_bytes()

    def packed_bytes(self) -> int:
        return sum(matrix.nbytes for matrix in self.packed.values())
