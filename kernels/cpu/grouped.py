"""The CPU kernel set, with the operations of experts and of latent attention."""

from collections.abc import Iterable

import torch
from torch import Tensor

from twostroke.kernels.cpu.backend import CpuKernels
from twostroke.kernels.cpu.experts import grouped_linear_call, mix_call, route_call
from twostroke.kernels.cpu.latent import entry_elements, latent_attention_call, latent_write_call
from twostroke.kernels.cpu.memory import WeightStore, lazy_zeros
from twostroke.kernels.cpu.packing import pack
from twostroke.kernels.grouped import GroupedKernels, LatentHeads, Routing, stacked
from twostroke.kernels.interface import PAGE_TOKENS, Matrix, Rows


class _PassingStore(WeightStore):
    """For a matrix on its way into a stack: the real store would keep its memory."""

    def keep(self, tensor: Tensor) -> Tensor:
        return tensor.clone(memory_format=torch.contiguous_format)


class CpuGroupedKernels(CpuKernels, GroupedKernels):
    def stack(self, weights: Iterable[Tensor], count: int, gated: bool = False, int8: bool = False) -> Matrix:
        return stacked((pack(_PassingStore(), weight, None, gated, int8) for weight in weights), count)

    def latent_cache(self, pages: int, rank: int, rotated: int) -> Tensor:
        return lazy_zeros((pages, PAGE_TOKENS, entry_elements(rank, rotated, self.kv_dtype)), self.kv_dtype)

    def route(self, logits: Tensor, routing: Routing, picks: Tensor, weights: Tensor) -> None:
        self.submit(route_call(logits, routing, picks, weights))

    def grouped_linear(self, x: Tensor, stack: Matrix, picks: Tensor | None, out: Tensor) -> None:
        self.submit(grouped_linear_call(x, stack, picks, out, self.bf16_dot))

    def mix(self, parts: Tensor, weights: Tensor, out: Tensor, add: bool = False) -> None:
        self.submit(mix_call(parts, weights, out, add))

    def latent_write(self, kv: Tensor, rotary: Tensor, rows: Rows, heads: LatentHeads, cache: Tensor) -> None:
        self.submit(latent_write_call(kv, rotary, rows, heads, cache))

    def latent_attention(
        self, absorbed: Tensor, rotary: Tensor, rows: Rows, heads: LatentHeads, cache: Tensor, out: Tensor
    ) -> None:
        self.submit(latent_attention_call(absorbed, rotary, rows, heads, cache, out))
