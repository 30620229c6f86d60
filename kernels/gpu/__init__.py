"""The operations in Triton. To run them on a CPU, set TRITON_INTERPRET=1 before anything imports triton."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import triton
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from twostroke.cluster.pages import PAGE_TOKENS
from twostroke.kernels.activation import Activation
from twostroke.kernels.delta_rule import DeltaHeads, DeltaState
from twostroke.kernels.gpu import (
    activations,
    delta_rule,
    indexer,
    moe,
    quantized,
    quantizer,
    rope,
    rowwise,
    sampling,
    slots,
    sparse_attention,
    streams,
)
from twostroke.kernels.gpu import compressor as compressing
from twostroke.kernels.gpu.attention import Problem, attend
from twostroke.kernels.gpu.device import Device
from twostroke.kernels.gpu.gemm import gemm
from twostroke.kernels.gpu.graphs import Graphs
from twostroke.kernels.gpu.linear import GemmDispatch
from twostroke.kernels.gpu.pages import WORD_BYTES, move_pages, page_bytes
from twostroke.kernels.gpu.penalties import penalise
from twostroke.kernels.gpu.work_list import WorkLists
from twostroke.kernels.interface import (
    Compressor,
    Entries,
    Heads,
    Kernels,
    Matrix,
    MLAHeads,
    Norm,
    Proposal,
    Rotary,
    Routing,
    Rows,
    Slots,
    StreamGates,
)
from twostroke.kernels.quantized import QuantizedWeight, Weight, widen
from twostroke.kernels.reference.penalties import Penalty


class GpuKernels(Kernels):
    name = "gpu"
    synchronous = False
    head_runs = 2  # keys, then values

    def __init__(self, gpu: Device, dtype: torch.dtype, reproducible: bool = False, fp8_kv: bool = False) -> None:
        self.gpu, self.device, self.dtype, self.reproducible = gpu, gpu.place, dtype, reproducible
        self._kv_dtype, precision = torch.uint8 if fp8_kv else dtype, str(dtype).removeprefix("torch.")
        self.kv_layout = f"gpu/{precision}" + "/fp8" * fp8_kv
        mode = "reproducible" if reproducible else "fastest"
        self.arithmetic = f"{self.kv_layout}/{mode}/{gpu.chip.name}/triton {triton.__version__}"
        self.graphs, self.work_lists = Graphs(gpu), WorkLists(gpu)
        self._gemm = GemmDispatch(gpu, reproducible)
        self._made = WeakTensorKeyDictionary()  # each matrix by its data, and without it, for as long as that lives

    def matrix(self, weight: Weight, bias: Tensor | None = None, gated: bool = False, int8: bool = False) -> Matrix:
        if int8:
            weight = self.quantize(widen(weight), "int8")
        bias = None if bias is None else bias.to(self.device, self.dtype).contiguous()
        if isinstance(weight, QuantizedWeight):
            matrix = quantized.pack(weight, bias, gated, self.device)
        else:
            data = weight.to(self.device).to(self.dtype).contiguous()
            matrix = Matrix(data, len(data) // (1 + gated), data.shape[1], gated, bias)
        self._made[matrix.data] = replace(matrix, data=torch.empty(0), bias=None)
        return matrix

    def quantize(self, weight: Tensor, format: str) -> QuantizedWeight:
        return quantizer.quantize(weight, format, self.device)

    def tune(self) -> None:
        """Pick the fastest GEMMs for the matrices made so far. Call it before the first step."""
        if not self.reproducible and self.dtype != torch.float32:  # float32 is for tests, not for speed
            self._gemm.tune([replace(matrix, data=data) for data, matrix in self._made.items()], self.dtype)

    def cache(self, pages: int, kv_heads: int, head_size: int) -> Tensor:
        return self.zeros(pages, 2 * kv_heads, PAGE_TOKENS, head_size, dtype=self._kv_dtype)

    def mla_cache(self, pages: int, rank: int, rotated: int, entries: int = PAGE_TOKENS) -> Tensor:
        return self.zeros(pages, entries, rank + rotated, dtype=self._kv_dtype)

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
        self.graphs.replay(key, partial(self.work_lists.share, calls))
        self.work_lists.forget()  # a graph has written over them

    def forget_recordings(self) -> None:
        self.graphs = Graphs(self.gpu)

    def call(self, function: Callable[[], None]) -> None:
        self.gpu.run(function)

    def lay_out(self, rows: Rows, offsets: Tensor, tokens_per_entry: int = 1) -> None:
        self.work_lists.forget()
        slots.lay_out(self.gpu, rows, offsets, tokens_per_entry)

    def gather(self, table: Tensor, index: Tensor, out: Tensor) -> None:
        rowwise.copy_rows(self.gpu, table, index, out, scatter=False)

    def scatter(self, source: Tensor, index: Tensor, table: Tensor) -> None:
        rowwise.copy_rows(self.gpu, source, index, table, scatter=True)

    def norm(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        rowwise.normalise(self.gpu, x, norm, out)

    def gate(self, x: Tensor, gates: Tensor, silu: bool = False, norm: Norm | None = None) -> None:
        activations.gate(self.gpu, x, gates, silu, norm)

    def activate(self, gates: Tensor, ups: Tensor, activation: Activation, out: Tensor) -> None:
        activations.activate(self.gpu, gates, ups, activation, out)

    def soft_cap(self, x: Tensor, cap: float) -> None:
        activations.soft_cap(self.gpu, x, cap)

    def rotate(self, x: Tensor, positions: Tensor, rotary: Rotary) -> None:
        rope.rotate(self.gpu, x, positions, rotary)

    def gate_streams(self, mixes: Tensor, gates: StreamGates, out: Tensor) -> None:
        streams.gate_streams(self.gpu, mixes, gates, out)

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
        attend(self.gpu, self.work_lists, problem, qkv, None, rows, cache, out, self.reproducible, heads.sinks)

    def mla_write(self, kv: Tensor, rotary: Tensor, rows: Rows, heads: MLAHeads, cache: Tensor) -> None:
        rope.mla_write(self.gpu, kv, rotary, rows, heads, cache)

    def mla_attention(
        self, absorbed: Tensor, rotary: Tensor, rows: Rows, heads: MLAHeads, cache: Tensor, out: Tensor
    ) -> None:
        problem = Problem(heads.queries, 1, heads.rank, heads.scale, heads.first_key, rotated=heads.rotated)
        attend(self.gpu, self.work_lists, problem, absorbed, rotary, rows, cache, out, self.reproducible)

    def compress(self, rows: Rows, pending: Tensor, compressor: Compressor, ends: Tensor, out: Tensor) -> None:
        compressing.compress(self.gpu, rows, pending, compressor, ends, out)

    def select(self, queries: Tensor, weights: Tensor, rows: Rows, keys: Entries, first_key: int, out: Tensor) -> None:
        indexer.select(self.gpu, queries, weights, rows, keys, first_key, out)

    def select_blocks(self, query: Tensor, rows: Rows, keys: Entries, block: int, local: int, out: Tensor) -> None:
        indexer.select(self.gpu, query, None, rows, keys, 0, out, block, local)

    def sparse_attention(
        self, absorbed: Tensor, rotary: Tensor, rows: Rows, heads: MLAHeads, sources: Sequence[Entries], out: Tensor
    ) -> None:
        sparse_attention.sparse_attention(self.gpu, absorbed, rotary, rows, heads, sources, out, self.reproducible)

    def delta_state_size(self, heads: DeltaHeads) -> int:
        return delta_rule.state_size(heads)

    def delta_rule(self, x: Tensor, rows: Rows, heads: DeltaHeads, state: DeltaState, out: Tensor) -> None:
        delta_rule.step(self.gpu, x, rows, heads, state, out, self.reproducible)

    def commit_delta_rule(self, runs: Tensor, emitted: Tensor, heads: DeltaHeads, state: DeltaState) -> None:
        delta_rule.commit(self.gpu, runs, emitted, heads, state)

    def route(
        self, logits: Tensor, routing: Routing, picks: Tensor, weights: Tensor, tokens: Tensor | None = None
    ) -> None:
        moe.route(self.gpu, logits, routing, picks, weights, tokens)

    def grouped_linear(self, x: Tensor, stack: Matrix, picks: Tensor | None, out: Tensor, among: int = 0) -> None:
        if picks is None:
            gemm(self.gpu, x, stack, out, False, self._gemm.own_tile(stack, len(x)))
        else:
            rows_each = triton.cdiv(picks.numel(), among or len(stack.data))
            moe.grouped_gemm(self.gpu, x, stack, picks, out, self._gemm.own_tile(stack, rows_each))

    def mix(self, parts: Tensor, weights: Tensor, out: Tensor, add: bool = False) -> None:
        rowwise.mix(self.gpu, parts, weights, out, add)

    def penalise(self, logits: Tensor, positions: Tensor, tokens: Tensor, penalties: Sequence[Penalty]) -> None:
        penalise(self.gpu, logits, positions, tokens, penalties)

    def sample(self, logits: Tensor, rows: Rows, picks: Tensor, chosen: Tensor, draft: Proposal | None = None) -> None:
        sampling.sample(self.gpu, logits, rows, picks, chosen, draft)

    def accept(
        self, runs: Tensor, chosen: Tensor, state: Slots, features: Tensor, last_features: Tensor, emitted: Tensor
    ) -> None:
        slots.accept(self.gpu, runs, chosen, state, features, last_features, emitted)
