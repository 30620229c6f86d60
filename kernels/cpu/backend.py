"""The CPU kernel set: each operation becomes a call on a tape, and a step's tape is recorded once and replayed."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from twostroke.cluster.pages import PAGE_TOKENS
from twostroke.kernels.activation import Activation
from twostroke.kernels.cpu import delta_rule, processor
from twostroke.kernels.cpu.activations import activate_call, gate_call, soft_cap_call
from twostroke.kernels.cpu.attention import attention_call
from twostroke.kernels.cpu.compressor import compress_call
from twostroke.kernels.cpu.gemm import Rounding, linear_call
from twostroke.kernels.cpu.indexer import select_blocks_call, select_call
from twostroke.kernels.cpu.kv import head_elements, rope_write_call
from twostroke.kernels.cpu.memory import HUGE_PAGE, WeightStore, lazy_zeros
from twostroke.kernels.cpu.mla import entry_elements, mla_attention_call, mla_write_call, store_entries_call
from twostroke.kernels.cpu.moe import grouped_linear_call, mix_call, route_call
from twostroke.kernels.cpu.packing import pack
from twostroke.kernels.cpu.quantizer import quantize_call
from twostroke.kernels.cpu.recall import recall_call
from twostroke.kernels.cpu.rotary import rotate_call
from twostroke.kernels.cpu.rowwise import accept_call, lay_out_call, move_call
from twostroke.kernels.cpu.sampling import sample_call
from twostroke.kernels.cpu.screening import MOST_WEIGHTS, refine_call, strip_errors
from twostroke.kernels.cpu.sparse_attention import sparse_attention_call
from twostroke.kernels.cpu.streams import gate_streams_call
from twostroke.kernels.cpu.tape import Call, Stretch, Tape
from twostroke.kernels.cpu.team import shared_team
from twostroke.kernels.cpu.tiles import BLOCK
from twostroke.kernels.delta_rule import DeltaHeads, DeltaState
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
    stacked,
)
from twostroke.kernels.quantized import QuantizedWeight, Weight, runs
from twostroke.kernels.recall import Recall

KEPT_TAPES = 1024


class _PassingStore(WeightStore):
    """For a matrix on its way into a stack: the real store would keep its memory."""

    def keep(self, tensor: Tensor) -> Tensor:
        return tensor.clone(memory_format=torch.contiguous_format)


class CpuKernels(Kernels):
    """Serves one runner: recordings are looked up by the runner's keys."""

    name = "cpu"
    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self, bf16_dot: bool = False, kv_dtype: torch.dtype = torch.float32, threads: int | None = None):
        if bf16_dot and not processor.HAS_BF16_DOT:
            raise ValueError("this processor has no bfloat16 dot product")
        self.bf16_dot, self.kv_dtype = bf16_dot, kv_dtype
        self.kv_layout = f"cpu/{str(kv_dtype).removeprefix('torch.')}"
        integers = "/vnni" if processor.HAS_INT8_DOT else "/int16" if processor.HAS_INT16_DOT else ""
        self.arithmetic = f"cpu/{'bfloat16' if bf16_dot else 'float32'}{integers}"
        self.packing = f"{self.arithmetic}/{processor.PANEL}"
        self._team = shared_team(threads or processor.usable_cores())
        self._store = WeightStore()
        self._tapes: OrderedDict[Hashable, Tape] = OrderedDict()
        self._recording: Tape | None = None

    @classmethod
    def for_checkpoint(cls, stored: str, activations: str, kv_dtype: str, threads: int | None) -> "CpuKernels":
        """Resolve `auto` precisions for a checkpoint whose weights are stored as the named type."""
        bf16_dot = activations == "bfloat16" or (
            activations == "auto" and stored == "bfloat16" and processor.FAST_BF16_DOT
        )
        if kv_dtype == "auto":
            kv_dtype = "float32" if stored == "float32" else "float16"
        kernels = cls(bf16_dot, getattr(torch, kv_dtype), threads)
        kernels.int8_guesses = "float32" not in (stored, activations)
        kernels.int8_inputs = activations != "float32" and bool(processor.BYTE_DOT)
        return kernels

    def matrix(self, weight: Weight, bias: Tensor | None = None, gated: bool = False, int8: bool = False) -> Matrix:
        return pack(self._store, weight, bias, gated, int8)

    def quantize(self, weight: Tensor, format: str) -> QuantizedWeight:
        call, codes, scales = quantize_call(weight, format)
        self.submit(call)
        inputs = weight.shape[1]
        return QuantizedWeight(format, codes.view(torch.uint8)[:, :inputs], scales.bfloat16(), runs(inputs, BLOCK))

    def stack(self, weights: Iterable[Weight], count: int, gated: bool = False, int8: bool = False) -> Matrix:
        return stacked((pack(_PassingStore(), weight, None, gated, int8) for weight in weights), count)

    def screens(self, matrix: Matrix) -> bool:
        # VNNI's int8 inputs, and bfloat16 ones, loosen the bound until a third of the strips pass it.
        return processor.HAS_INT16_DOT and not self.bf16_dot and matrix.outputs * matrix.inputs <= MOST_WEIGHTS

    def screen(self, weight: Tensor) -> Matrix:
        return replace(self.matrix(weight, int8=True), errors=strip_errors(weight))

    def cache(self, pages: int, kv_heads: int, head_size: int) -> Tensor:
        elements = head_elements(head_size, self.kv_dtype)
        return lazy_zeros((pages, kv_heads, elements), self.kv_dtype, huge=pages * kv_heads * elements > HUGE_PAGE)

    def mla_cache(self, pages: int, rank: int, rotated: int, entries: int = PAGE_TOKENS) -> Tensor:
        return lazy_zeros((pages, entries, entry_elements(rank, rotated, self.kv_dtype)), self.kv_dtype)

    # NumPy copies a page as one block, where torch's indexing goes element by element.

    def pack_pages(self, caches: list[Tensor], pages: list[int]) -> Tensor:
        sizes = [cache[0].nbytes for cache in caches]
        packed = torch.empty(len(pages), sum(sizes), dtype=torch.uint8)
        for cache, part in zip(caches, packed.split(sizes, dim=1), strict=True):
            part.numpy()[:] = _page_bytes(cache)[pages]
        return packed

    def unpack_pages(self, packed: Tensor, caches: list[Tensor], pages: list[int]) -> None:
        for cache, part in zip(caches, packed.split([cache[0].nbytes for cache in caches], dim=1), strict=True):
            _page_bytes(cache)[pages] = part.numpy()

    def zeros(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return lazy_zeros(shape, dtype)

    def shape_key(self, rows: Rows) -> Hashable:
        return len(rows)

    def replay(self, key: Hashable, calls: Callable[[], None]) -> None:
        tape = self._tapes.get(key)
        if tape is None:
            outer, self._recording = self._recording, Tape()
            try:
                calls()
                tape = self._tapes[key] = self._recording
            finally:
                self._recording = outer
            if len(self._tapes) > KEPT_TAPES:
                self._tapes.popitem(last=False)
        self._tapes.move_to_end(key)
        self._play(tape)

    def forget_recordings(self) -> None:
        self._tapes.clear()

    def call(self, function: Callable[[], None]) -> None:
        if self._recording is None:
            function()
        else:
            self._recording.parts.append(function)

    def submit(self, call: Call) -> None:
        """Run one kernel call, or add it to the recording under way."""
        if self._recording is not None:
            self._recording.record(call)
        else:
            tape = Tape()
            tape.record(call)
            self._play(tape)

    def _play(self, tape: Tape) -> None:
        if self._recording is not None:
            self._recording.extend(tape)
            return
        for part in tape.parts:
            if isinstance(part, Stretch):
                self._team.run(part)
            else:
                part()

    def lay_out(self, rows: Rows, offsets: Tensor, tokens_per_entry: int = 1) -> None:
        self.submit(lay_out_call(rows, offsets, tokens_per_entry))

    def gather(self, table: Tensor, index: Tensor, out: Tensor) -> None:
        self.submit(move_call(table, out, source_index=index))

    def scatter(self, source: Tensor, index: Tensor, table: Tensor) -> None:
        self.submit(move_call(source, table, out_index=index))

    def norm(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        self.submit(move_call(x, out, norm=norm))

    def gate(self, x: Tensor, gates: Tensor, silu: bool = False, norm: Norm | None = None) -> None:
        self.submit(gate_call(x, gates, silu, norm))

    def activate(self, gates: Tensor, ups: Tensor, activation: Activation, out: Tensor) -> None:
        self.submit(activate_call(gates, ups, activation, out))

    def soft_cap(self, x: Tensor, cap: float) -> None:
        self.submit(soft_cap_call(x, cap))

    def rotate(self, x: Tensor, positions: Tensor, rotary: Rotary) -> None:
        self.submit(rotate_call(x, positions, rotary))

    def gate_streams(self, mixes: Tensor, gates: StreamGates, out: Tensor) -> None:
        self.submit(gate_streams_call(mixes, gates, out))

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, norm: Norm | None = None, add: bool = False) -> None:
        self.submit(linear_call(x, matrix, out, norm, add, Rounding(self.bf16_dot, self.int8_inputs)))

    def peak_linear(self, x: Tensor, matrix: Matrix, screen: Matrix, out: Tensor) -> None:
        self.linear(x, screen, out)
        self.submit(refine_call(x, matrix, screen, out))

    def rope_write(self, qkv: Tensor, rows: Rows, heads: Heads, cache: Tensor) -> None:
        self.submit(rope_write_call(qkv, rows, heads, cache))

    def attention(self, qkv: Tensor, rows: Rows, heads: Heads, cache: Tensor, out: Tensor) -> None:
        self.submit(attention_call(qkv, rows, heads, cache, out))

    def mla_write(self, kv: Tensor, rotary: Tensor, rows: Rows, heads: MLAHeads, cache: Tensor) -> None:
        self.submit(mla_write_call(kv, rotary, rows, heads, cache))

    def mla_attention(
        self, absorbed: Tensor, rotary: Tensor, rows: Rows, heads: MLAHeads, cache: Tensor, out: Tensor
    ) -> None:
        self.submit(mla_attention_call(absorbed, rotary, rows, heads, cache, out))

    def store_entries(self, x: Tensor, slot_mapping: Tensor, cache: Tensor, rotated: int = 0) -> None:
        self.submit(store_entries_call(x, slot_mapping, cache, rotated))

    def compress(self, rows: Rows, pending: Tensor, compressor: Compressor, ends: Tensor, out: Tensor) -> None:
        self.submit(compress_call(rows, pending, compressor, ends, out))

    def select(self, queries: Tensor, weights: Tensor, rows: Rows, keys: Entries, first_key: int, out: Tensor) -> None:
        self.submit(select_call(queries, weights, rows, keys, first_key, out))

    def select_blocks(self, query: Tensor, rows: Rows, keys: Entries, block: int, local: int, out: Tensor) -> None:
        self.submit(select_blocks_call(query, rows, keys, block, local, out))

    def sparse_attention(
        self, absorbed: Tensor, rotary: Tensor, rows: Rows, heads: MLAHeads, sources: Sequence[Entries], out: Tensor
    ) -> None:
        self.submit(sparse_attention_call(absorbed, rotary, rows, heads, sources, out))

    def delta_state_size(self, heads: DeltaHeads) -> int:
        return delta_rule.state_size(heads)

    def delta_matrix_size(self, heads: DeltaHeads) -> int:
        return delta_rule.matrix_size(heads)

    def delta_rule(self, x: Tensor, rows: Rows, heads: DeltaHeads, state: DeltaState, out: Tensor) -> None:
        self.submit(delta_rule.delta_rule_call(x, rows, heads, state, out))

    def commit_delta_rule(self, runs: Tensor, emitted: Tensor, heads: DeltaHeads, state: DeltaState) -> None:
        self.submit(delta_rule.commit_call(runs, emitted, heads, state))

    def route(
        self, logits: Tensor, routing: Routing, picks: Tensor, weights: Tensor, tokens: Tensor | None = None
    ) -> None:
        self.submit(route_call(logits, routing, picks, weights, tokens))

    def grouped_linear(self, x: Tensor, stack: Matrix, picks: Tensor | None, out: Tensor, among: int = 0) -> None:
        self.submit(grouped_linear_call(x, stack, picks, out, Rounding(self.bf16_dot, self.int8_inputs)))

    def mix(self, parts: Tensor, weights: Tensor, out: Tensor, add: bool = False) -> None:
        self.submit(mix_call(parts, weights, out, add))

    def recall(
        self, hidden: Tensor, bonuses: Tensor, rows: Rows, recall: Recall, logits: Tensor, recalled: Tensor
    ) -> None:
        self.submit(recall_call(hidden, bonuses, rows, recall, logits, recalled))

    def sample(self, logits: Tensor, rows: Rows, picks: Tensor, chosen: Tensor, draft: Proposal | None = None) -> None:
        self.submit(sample_call(logits, rows, picks, chosen, draft))

    def accept(
        self, runs: Tensor, chosen: Tensor, state: Slots, features: Tensor, last_features: Tensor, emitted: Tensor
    ) -> None:
        self.submit(accept_call(runs, chosen, state, features, last_features, emitted))


def _page_bytes(cache: Tensor) -> np.ndarray:
    return cache.flatten(1).view(torch.uint8).numpy()
