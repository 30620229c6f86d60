"""Experts and latent attention in plain torch, a row at a time."""

import torch
from torch import Tensor

from twostroke.kernels.grouped import GroupedKernels, LatentHeads, Routing
from twostroke.kernels.interface import PAGE_TOKENS, Matrix, Rows
from twostroke.kernels.reference import ReferenceKernels, normalised, rotated


def best(values: Tensor, count: int) -> Tensor:
    return values.sort(descending=True, stable=True).indices[:count]


class ReferenceGroupedKernels(ReferenceKernels, GroupedKernels):
    def latent_cache(self, pages: int, rank: int, rotated: int) -> Tensor:
        return torch.zeros(pages, PAGE_TOKENS, rank + rotated)

    def route(self, logits: Tensor, routing: Routing, picks: Tensor, weights: Tensor) -> None:
        for row in range(len(logits)):
            scores = logits[row].clone().sigmoid() if routing.sigmoid else logits[row].clone().softmax(0)
            ranks = (scores + routing.bias).view(routing.groups, -1)
            if routing.top_groups < routing.groups:
                group_order = best(ranks.topk(2).values.sum(1), routing.groups)
                ranks[group_order[routing.top_groups :]] = -torch.inf
            picks[row] = best(ranks.flatten(), picks.shape[1])
            picked = scores[picks[row]]
            weights[row] = (picked / (picked.sum() + 1e-20) if routing.normalise else picked) * routing.scale

    def grouped_linear(self, x: Tensor, stack: Matrix, picks: Tensor | None, out: Tensor) -> None:
        inputs, outputs = x.split(stack.inputs, dim=1), out.split(stack.outputs, dim=1)
        for row in range(len(x)):
            for part, result in enumerate(outputs):
                index = part if picks is None else int(picks[row, part])
                scales = None if stack.scales is None else stack.scales[index]
                matrix = Matrix(stack.data[index], stack.outputs, stack.inputs, stack.gated, scales=scales)
                self.linear(inputs[part % len(inputs)][row : row + 1], matrix, result[row : row + 1])

    def mix(self, parts: Tensor, weights: Tensor, out: Tensor, add: bool = False) -> None:
        total = torch.zeros_like(out)
        for part, weight in zip(parts.split(out.shape[1], dim=1), weights.split(1, dim=1), strict=True):
            total += part * weight
        out.copy_(out + total if add else total)

    def latent_write(self, kv: Tensor, rotary: Tensor, rows: Rows, heads: LatentHeads, cache: Tensor) -> None:
        for row, (position, cell) in enumerate(zip(rows.positions.tolist(), rows.cells.tolist(), strict=True)):
            queries = rotary[row].view(heads.queries, heads.rotated)
            queries.copy_(rotated(queries, heads.rope[position]))
            if cell >= 0:
                latent, key = kv[row].split([heads.rank, heads.rotated])
                entry = torch.cat([normalised(latent, heads.norm), rotated(key, heads.rope[position])])
                cache[divmod(cell, PAGE_TOKENS)] = entry

    def latent_attention(
        self, absorbed: Tensor, rotary: Tensor, rows: Rows, heads: LatentHeads, cache: Tensor, out: Tensor
    ) -> None:
        for row, (slot, horizon) in enumerate(zip(rows.slots.tolist(), rows.horizons.tolist(), strict=True)):
            seen = torch.arange(min(heads.first_key, horizon + 1), horizon + 1)
            entries = cache[rows.state.pages[slot, seen // PAGE_TOKENS], seen % PAGE_TOKENS]
            queries = torch.cat([absorbed[row].view(heads.queries, -1), rotary[row].view(heads.queries, -1)], dim=1)
            weights = (queries @ entries.T * heads.scale).softmax(-1)
            out[row] = (weights @ entries[:, : heads.rank]).flatten()
