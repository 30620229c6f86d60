"""Every operation in plain torch, a row at a time: slow, batch-invariant, and the oracle for the other sets."""

import torch
from torch import Tensor

from twostroke.kernels import interface as k
from twostroke.kernels.interface import PAGE_TOKENS, Heads, Kernels, Matrix, Norm, Proposal, Rows, Slots
from twostroke.kernels.reference.sampling import choose


def normalised(x: Tensor, norm: Norm | None) -> Tensor:
    x = x.clone()  # a fresh buffer, since torch's order of summation can depend on alignment
    return x if norm is None else x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * norm.weight


def rotated(x: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles.chunk(2)
    first, second, rest = x.split([len(cos), len(cos), x.shape[-1] - len(angles)], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)


class ReferenceKernels(Kernels):
    name = "reference"
    device = torch.device("cpu")
    dtype = torch.float32
    kv_layout = "reference/float32"
    arithmetic = "reference/float32"

    def matrix(self, weight: Tensor, bias: Tensor | None = None, gated: bool = False, int8: bool = False) -> Matrix:
        if int8:
            raise ValueError("the reference kernels have no int8 weights")
        outputs, inputs = weight.shape
        bias = None if bias is None else bias.float()
        return Matrix(weight.to(torch.float32, copy=True), outputs // 2 if gated else outputs, inputs, gated, bias)

    def cache(self, pages: int, kv_heads: int, head_size: int) -> Tensor:
        return torch.zeros(pages, 2, PAGE_TOKENS, kv_heads, head_size)

    def lay_out(self, rows: Rows, offsets: Tensor) -> None:
        state = rows.state
        positions = state.fields[rows.slots, k.LENGTH] + offsets
        cells = state.pages[rows.slots, positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS
        rows.positions.copy_(positions)
        rows.tokens.copy_(state.tokens[rows.slots, positions])
        rows.cells.copy_(torch.where(positions >= state.fields[rows.slots, k.WRITE_FROM], cells, -1))

    def gather(self, table: Tensor, index: Tensor, out: Tensor) -> None:
        out.copy_(table[index])

    def scatter(self, source: Tensor, index: Tensor, table: Tensor) -> None:
        table[index] = source

    def norm(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        for row in range(len(x)):
            out[row] = normalised(x[row], norm)

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, norm: Norm | None = None, add: bool = False) -> None:
        for row in range(len(x)):
            y = matrix.data @ normalised(x[row], norm)
            if matrix.bias is not None:
                y += matrix.bias
            if matrix.gated:
                gate, up = y.chunk(2)
                y = torch.nn.functional.silu(gate) * up
            out[row] = out[row] + y if add else y

    def rope_write(self, qkv: Tensor, rows: Rows, heads: Heads, cache: Tensor) -> None:
        for row, (position, cell) in enumerate(zip(rows.positions.tolist(), rows.cells.tolist(), strict=True)):
            queries, keys, values = qkv[row].view(-1, heads.size).split([heads.queries, heads.kv, heads.kv])
            queries.copy_(rotated(normalised(queries, heads.query_norm), heads.rope[position]))
            if cell >= 0:
                page, offset = divmod(cell, PAGE_TOKENS)
                cache[page, 0, offset] = rotated(normalised(keys, heads.key_norm), heads.rope[position])
                cache[page, 1, offset] = values

    def attention(self, qkv: Tensor, rows: Rows, heads: Heads, cache: Tensor, out: Tensor) -> None:
        places = zip(rows.slots.tolist(), rows.positions.tolist(), rows.horizons.tolist(), strict=True)
        for row, (slot, position, horizon) in enumerate(places):
            first = max(heads.first_key, position + 1 - heads.window if heads.window else 0)
            seen = torch.arange(min(first, horizon + 1), horizon + 1)
            keys, values = cache[rows.state.pages[slot, seen // PAGE_TOKENS], :, seen % PAGE_TOKENS].unbind(1)
            queries = qkv[row, : heads.queries * heads.size].view(heads.kv, -1, heads.size).clone()
            weights = (torch.einsum("hgd,thd->hgt", queries, keys) * heads.scale).softmax(-1)
            out[row] = torch.einsum("hgt,thd->hgd", weights, values).flatten()

    def sample(self, logits: Tensor, rows: Rows, picks: Tensor, chosen: Tensor, draft: Proposal | None = None) -> None:
        shared = torch.arange(logits.shape[1]) if draft is None else draft.token_ids
        for i, row in enumerate(picks.tolist()):
            token_ids = shared if draft is None or draft.recalled is None else torch.cat([draft.recalled[i], shared])
            slot, position = int(rows.slots[row]), int(rows.positions[row]) + 1
            column, probability = choose(logits[i], rows.state.fields[slot], position, token_ids)
            chosen[i] = token_ids[column]
            if draft is not None:
                rows.state.tokens[slot, position] = chosen[i]
                draft.confidence[i] = probability

    def accept(
        self, runs: Tensor, chosen: Tensor, state: Slots, features: Tensor, last_features: Tensor, emitted: Tensor
    ) -> None:
        for i, (slot, row, known, drafts, sample, forced) in enumerate(runs.tolist()):
            emitted[i, 0] = 0
            if known == 0:
                continue
            new = int(state.fields[slot, k.LENGTH]) + known  # position of the first draft
            accepted = 0
            if sample >= 0:
                agrees = state.tokens[slot, new : new + drafts] == chosen[sample : sample + drafts]
                accepted = min(forced, drafts) if forced >= 0 else int(agrees.cumprod(0).sum())
                state.tokens[slot, new + accepted] = chosen[sample + accepted]
                emitted[i, 0] = accepted + 1
                emitted[i, 1 : accepted + 2] = state.tokens[slot, new : new + accepted + 1]
            state.fields[slot, k.LENGTH] = new + accepted
            last_features[slot] = features[row + accepted]
