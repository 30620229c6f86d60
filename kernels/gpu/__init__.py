"""The operations in Triton. To run them on a CPU, set TRITON_INTERPRET=1 before anything imports triton."""

import weakref
from collections.abc import Callable, Hashable

import numpy as np
import torch
import triton
from torch import Tensor

from twostroke.cluster.pages import PAGE_TOKENS
from twostroke.kernels.gpu import moe, quantized, rope, rowwise, sampling, slots
from twostroke.kernels.gpu.attention import Problem, attend
from twostroke.kernels.gpu.device import Device
from twostroke.kernels.gpu.gemm import gemm
from twostroke.kernels.gpu.graphs import Graphs
from twostroke.kernels.gpu.linear import GemmDispatch
from twostroke.kernels.gpu.pages import WORD_BYTES, move_pages, page_bytes
from twostroke.kernels.interface import Heads, Kernels, Matrix, MLAHeads, Norm, Proposal, Routing, Rows, Slots
from twostroke.kernels.quantized import QuantizedWeight, Weight


class GpuKernels(Kernels):
    name = "gpu"
    synchronous = False

    def __init__(self, gpu: Device, dtype: torch.dtype, reproducible: bool = False) -> None:
        self.gpu, self.device, self.dtype, self.reproducible = gpu, gpu.place, dtype, reproducible
        self.kv_layout = f"gpu/{str(dtype).removeprefix('torch.')}"
        mode = "reproducible" if reproducible else "fastest"
        self.arithmetic = f"{self.kv_layout}/{mode}/{gpu.chip.name}/triton {triton.__version__}"
        self.graphs = Graphs(gpu)
        self._gemm = GemmDispatch(gpu, reproducible)
        self._weights: list[tuple[weakref.ref[Tensor], bool]] = []

    def matrix(self, weight: Weight, bias: Tensor | None = None, gated: bool = False, int8: bool = False) -> Matrix:
        if int8:
            raise ValueError("the gpu kernels have no int8 weights")
        bias = None if bias is None else bias.to(self.device, self.dtype).contiguous()
        if isinstance(weight, QuantizedWeight):
            return quantized.pack(weight, bias, gated, self.device)
        outputs, inputs = weight.shape
        data = weight.to(self.device).to(self.dtype).contiguous()
        self._weights.append((weakref.ref(data), gated))
        return Matrix(data, outputs // 2 if gated else outputs, inputs, gated, bias)

    def tune(self) -> None:
        """Pick the fastest GEMMs for the matrices made so far. Call it before the first step."""
        if not self.reproducible and self.dtype != torch.float32:  # float32 is for tests, not for speed
            alive = [(data, gated) for held, gated in self._weights if (data := held()) is not None]
            self._gemm.tune([Matrix(data, len(data) // (1 + gated), data.shape[1], gated) for data, gated in alive])

    def cache(self, pages: int, kv_heads: int, head_size: int) -> Tensor:
        return self.zeros(pages, 2 * kv_heads, PAGE_TOKENS, head_size, dtype=self.dtype)

    def mla_cache(self, pages: int, rank: int, rotated: int) -> Tensor:
        return self.zeros(pages, PAGE_TOKENS, rank + rotated, dtype=self.dtype)

    def upload(self, values: np.ndarray, out: Tensor) -> None:
        self.gpu.upload(values, out)

    def poke(self, indices: list[int], values: list[int], out: Tensor) -> None:
        both = torch.empty(2, len(indices), dtype=torch.int64, device=self.device)
        self.gpu.upload(np.array([indices, values], np.int64), both)
        out.scatter_(0, both[0], both[1].to(out.dtype))

    def download(self, source: Tensor) -> Callable[[], np.ndarray]:
        return self.gpu.download(source)

    def pack_pages(self, caches: list[Tensor], pages: list[int]) -> Tensor:
        packed = torch.empty(len(pages), sum(map(page_bytes, caches)), dtype=torch.uint8, device=self.device)
        move_pages(self.gpu, caches, pages, packed, pack=True)
        return packed

    def unpack_pages(self, packed: Tensor, caches: list[Tensor], pages: list[int]) -> None:
        if packed.storage_offset() % WORD_BYTES or not packed.is_contiguous():
            packed = packed.clone(memory_format=torch.contiguous_format)
        move_pages(self.gpu, caches, pages, packed, pack=False)

    def bucket(self, count: int) -> int:
        """Powers of two while rows are all but free, then steps of about the height of a tile."""
        if count <= 32:
            return count and triton.next_power_of_2(count)
        step = 16 if count <= 64 else 32 if count <= 128 else 64 if count <= 1024 else 128
        return triton.cdiv(count, step) * step

    def shape_key(self, rows: Rows) -> Hashable:
        return len(rows), len(rows.starts), min(rows.longest, 128)  # no tile of attention has more lanes

    def replay(self, key: Hashable, calls: Callable[[], None]) -> None:
        self.graphs.replay(key, calls)

    def call(self, function: Callable[[], None]) -> None:
        self.gpu.run(function)

    def lay_out(self, rows: Rows, offsets: Tensor, tokens_per_entry: int = 1) -> None:
        slots.lay_out(self.gpu, rows, offsets, tokens_per_entry)

    def gather(self, table: Tensor, index: Tensor, out: Tensor) -> None:
        rowwise.copy_rows(self.gpu, table, index, out, scatter=False)

    def scatter(self, source: Tensor, index: Tensor, table: Tensor) -> None:
        rowwise.copy_rows(self.gpu, source, index, table, scatter=True)

    def norm(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        rowwise.normalise(self.gpu, x, norm, out)

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, norm: Norm | None = None, add: bool = False) -> None:
        if norm is not None:
            normalised = self.gpu.scratch("normalised", x.numel(), x.dtype).view(x.shape)
            self.norm(x, norm, normalised)
            x = normalised
        self._gemm(x, matrix, out, add)

    def rope_write(self, qkv: Tensor, rows: Rows, heads: Heads, cache: Tensor) -> None:
        rope.rope_write(self.gpu, qkv, rows, heads, cache)

    def attention(self, qkv: Tensor, rows: Rows, heads: Heads, cache: Tensor, out: Tensor) -> None:
        problem = Problem(heads.queries, heads.kv, heads.size, heads.scale, heads.first_key, heads.window)
        attend(self.gpu, problem, qkv, None, rows, cache, out, self.reproducible)

    def mla_write(self, kv: Tensor, rotary: Tensor, rows: Rows, heads: MLAHeads, cache: Tensor) -> None:
        rope.mla_write(self.gpu, kv, rotary, rows, heads, cache)

    def mla_attention(
        self, absorbed: Tensor, rotary: Tensor, rows: Rows, heads: MLAHeads, cache: Tensor, out: Tensor
    ) -> None:
        problem = Problem(heads.queries, 1, heads.rank, heads.scale, heads.first_key, rotated=heads.rotated)
        attend(self.gpu, problem, absorbed, rotary, rows, cache, out, self.reproducible)

    def route(self, logits: Tensor, routing: Routing, picks: Tensor, weights: Tensor) -> None:
        moe.route(self.gpu, logits, routing, picks, weights)

    def grouped_linear(self, x: Tensor, stack: Matrix, picks: Tensor | None, out: Tensor) -> None:
        if picks is None:
            gemm(self.gpu, x, stack, out, False, self._gemm.own_tile(stack, len(x)))
        else:
            rows_each = triton.cdiv(picks.numel(), len(stack.data))
            moe.grouped_gemm(self.gpu, x, stack, picks, out, self._gemm.own_tile(stack, rows_each))

    def mix(self, parts: Tensor, weights: Tensor, out: Tensor, add: bool = False) -> None:
        rowwise.mix(self.gpu, parts, weights, out, add)

    def sample(self, logits: Tensor, rows: Rows, picks: Tensor, chosen: Tensor, draft: Proposal | None = None) -> None:
        sampling.sample(self.gpu, logits, rows, picks, chosen, draft)

    def accept(
        self, runs: Tensor, chosen: Tensor, state: Slots, features: Tensor, last_features: Tensor, emitted: Tensor
    ) -> None:
        slots.accept(self.gpu, runs, chosen, state, features, last_features, emitted)
