"""Every operation in plain torch, a row at a time: slow, batch-invariant, and the oracle for the other sets."""

from collections.abc import Sequence

import torch
from torch import Tensor

from twostroke.cluster.pages import PAGE_TOKENS
from twostroke.kernels import interface as k
from twostroke.kernels.activation import Activation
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
)
from twostroke.kernels.quantized import Weight, widen
from twostroke.kernels.reference import delta_rule, sparse
from twostroke.kernels.reference.sampling import choose


def normalised(x: Tensor, norm: Norm | None) -> Tensor:
    x = x.clone()  # a fresh buffer, since torch's order of summation can depend on alignment
    return x if norm is None else x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * norm.weight


def rotated(x: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles.chunk(2)
    first, second, rest = x.split([len(cos), len(cos), x.shape[-1] - len(angles)], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)


def softmax(scores: Tensor, sinks: Tensor | None) -> Tensor:
    if sinks is None:
        return scores.softmax(-1)
    return torch.cat([scores, sinks.view(*scores.shape[:-1], 1)], dim=-1).softmax(-1)[..., :-1]


def best(values: Tensor, count: int) -> Tensor:
    return values.sort(descending=True, stable=True).indices[:count]


class ReferenceKernels(Kernels):
    name = "reference"
    head_runs = 2 * PAGE_TOKENS
    device = torch.device("cpu")
    dtype = torch.float32
    kv_layout = "reference/float32"
    arithmetic = "reference/float32"

    def __init__(self, fp8_kv: bool = False) -> None:
        self._fp8_kv = fp8_kv
        self.kv_layout += "/fp8" * fp8_kv

    def _stored(self, values: Tensor) -> Tensor:
        """What a cache gives back. FP8 values are held in float32, since this set is not about memory."""
        largest = torch.finfo(torch.float8_e4m3fn).max
        return values.clamp(-largest, largest).to(torch.float8_e4m3fn).float() if self._fp8_kv else values

    def matrix(self, weight: Weight, bias: Tensor | None = None, gated: bool = False, int8: bool = False) -> Matrix:
        if int8:
            raise ValueError("the reference kernels have no int8 weights")
        outputs, inputs = weight.shape
        bias = None if bias is None else bias.float()
        data = widen(weight).to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        return Matrix(data, outputs // 2 if gated else outputs, inputs, gated, bias)

    def cache(self, pages: int, kv_heads: int, head_size: int) -> Tensor:
        return torch.zeros(pages, 2, PAGE_TOKENS, kv_heads, head_size)

    def mla_cache(self, pages: int, rank: int, rotated: int, entries: int = PAGE_TOKENS) -> Tensor:
        return torch.zeros(pages, entries, rank + rotated)

    def lay_out(self, rows: Rows, offsets: Tensor, tokens_per_entry: int = 1) -> None:
        state = rows.state
        positions = state.fields[rows.slots, k.LENGTH] + offsets
        span = max(PAGE_TOKENS, tokens_per_entry)
        entries = (state.pages[rows.slots, positions // span] * span + positions % span) // tokens_per_entry
        written = (positions >= state.fields[rows.slots, k.WRITE_FROM]) & ((positions + 1) % tokens_per_entry == 0)
        rows.positions.copy_(positions)
        rows.tokens.copy_(state.tokens[rows.slots, positions])
        rows.slot_mapping.copy_(torch.where(written, entries, -1))

    def gather(self, table: Tensor, index: Tensor, out: Tensor) -> None:
        out.copy_(table[index])

    def scatter(self, source: Tensor, index: Tensor, table: Tensor) -> None:
        table[index[index >= 0]] = source[index >= 0]

    def norm(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        for row in range(len(x)):
            out[row] = normalised(x[row], norm)

    def gate(self, x: Tensor, gates: Tensor, silu: bool = False, norm: Norm | None = None) -> None:
        for row in range(len(x)):
            values, own = normalised(x[row].view(-1, len(norm.weight) if norm else 1), norm), gates[row].clone()
            x[row] = values.flatten() * (own.sigmoid() * own if silu else own.sigmoid())

    def activate(self, gates: Tensor, ups: Tensor, activation: Activation, out: Tensor) -> None:
        limit = activation.limit
        for row in range(len(out)):
            gate, up = gates[row].clamp(max=limit), ups[row].clamp(-limit, limit) + activation.up_offset
            out[row] = up * gate * torch.sigmoid(activation.slope * gate + activation.cubic * gate**3)

    def soft_cap(self, x: Tensor, cap: float) -> None:
        for row in range(len(x)):
            x[row] = torch.tanh(x[row] / cap) * cap

    def rotate(self, x: Tensor, positions: Tensor, rotary: Rotary) -> None:
        for row, position in enumerate(positions.tolist()):
            heads = x[row].view(-1, rotary.size).clone()
            if rotary.bias is None:
                heads = normalised(heads, rotary.norm)
            else:
                heads = normalised(heads - heads.mean(1, keepdim=True), rotary.norm) + rotary.bias
            if rotary.rope is not None:
                cos, sin = rotary.rope[max(position - rotary.back, 0)].chunk(2)
                order = rotary.first + torch.arange(2 * len(cos))
                order = order.view(-1, 2).T.flatten() if rotary.interleaved else order
                heads[:, order] = rotated(heads[:, order], torch.cat([cos, -sin if rotary.inverse else sin]))
            x[row] = heads.flatten()

    def gate_streams(self, mixes: Tensor, gates: StreamGates, out: Tensor) -> None:
        count, eps = gates.streams, gates.eps
        for row in range(len(mixes)):
            values = mixes[row] * gates.scales + gates.biases
            out[row, :count] = values[:count].sigmoid() + eps
            if len(values) > count:
                matrix = values[2 * count :].view(count, count).softmax(1) + eps
                for dimension in ([0, 1] * gates.rounds)[:-1]:
                    matrix = matrix / (matrix.sum(dimension, keepdim=True) + eps)
                out[row, count:] = torch.cat([matrix.T, 2 * values[count : 2 * count, None].sigmoid()], dim=1).flatten()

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
        for row, (position, entry) in enumerate(zip(rows.positions.tolist(), rows.slot_mapping.tolist(), strict=True)):
            queries, keys, values = qkv[row].view(-1, heads.size).split([heads.queries, heads.kv, heads.kv])
            queries.copy_(rotated(normalised(queries, heads.query_norm), heads.rope[position]))
            if entry >= 0:
                page, offset = divmod(entry, PAGE_TOKENS)
                cache[page, 0, offset] = self._stored(rotated(normalised(keys, heads.key_norm), heads.rope[position]))
                cache[page, 1, offset] = self._stored(values)

    def attention(self, qkv: Tensor, rows: Rows, heads: Heads, cache: Tensor, out: Tensor) -> None:
        places = zip(rows.slots.tolist(), rows.positions.tolist(), rows.horizons.tolist(), strict=True)
        for row, (slot, position, horizon) in enumerate(places):
            first = max(heads.first_key, position + 1 - heads.window if heads.window else 0)
            seen = torch.arange(min(first, horizon + 1), horizon + 1)
            keys, values = cache[rows.state.pages[slot, seen // PAGE_TOKENS], :, seen % PAGE_TOKENS].unbind(1)
            queries = qkv[row, : heads.queries * heads.size].view(heads.kv, -1, heads.size).clone()
            weights = softmax(torch.einsum("hgd,thd->hgt", queries, keys) * heads.scale, heads.sinks)
            out[row] = torch.einsum("hgt,thd->hgd", weights, values).flatten()

    def mla_write(self, kv: Tensor, rotary: Tensor, rows: Rows, heads: MLAHeads, cache: Tensor) -> None:
        for row, (position, entry) in enumerate(zip(rows.positions.tolist(), rows.slot_mapping.tolist(), strict=True)):
            queries = rotary[row].view(heads.queries, heads.rotated)
            queries.copy_(rotated(queries, heads.rope[position]))
            if entry >= 0:
                latent, key = kv[row].split([heads.rank, heads.rotated])
                values = torch.cat([normalised(latent, heads.norm), rotated(key, heads.rope[position])])
                cache[divmod(entry, PAGE_TOKENS)] = self._stored(values)

    def mla_attention(
        self, absorbed: Tensor, rotary: Tensor, rows: Rows, heads: MLAHeads, cache: Tensor, out: Tensor
    ) -> None:
        self.sparse_attention(absorbed, rotary, rows, heads, [Entries(cache, rows.state.pages)], out)

    def store_entries(self, x: Tensor, slot_mapping: Tensor, cache: Tensor, rotated: int = 0) -> None:
        super().store_entries(self._stored(x), slot_mapping, cache)

    def compress(self, rows: Rows, pending: Tensor, compressor: Compressor, ends: Tensor, out: Tensor) -> None:
        for row, (slot, position) in enumerate(zip(rows.slots.tolist(), rows.positions.tolist(), strict=True)):
            if ends[row] >= 0:
                out[row] = sparse.pooled(pending, rows.state.pages[slot], position, compressor)

    def select(self, queries: Tensor, weights: Tensor, rows: Rows, keys: Entries, first_key: int, out: Tensor) -> None:
        out.fill_(-1)
        for row, (slot, horizon) in enumerate(zip(rows.slots.tolist(), rows.horizons.tolist(), strict=True)):
            seen = sparse.visible(keys, row, horizon, first_key)
            scores = sparse.index_scores(queries[row].clone(), weights[row], sparse.read(keys, slot, seen))
            chosen = seen[best(scores, out.shape[1])].sort().values
            out[row, : len(chosen)] = chosen

    def select_blocks(self, query: Tensor, rows: Rows, keys: Entries, block: int, local: int, out: Tensor) -> None:
        out.fill_(-1)
        for row, (slot, horizon) in enumerate(zip(rows.slots.tolist(), rows.horizons.tolist(), strict=True)):
            seen = torch.arange(horizon + 1)
            scores = torch.stack(
                [each.max() for each in (sparse.read(keys, slot, seen) @ query[row].clone()).split(block)]
            )
            scores[-local:] = torch.inf
            chosen = seen[torch.isin(seen // block, best(scores, out.shape[1] // block))]
            out[row, : len(chosen)] = chosen

    def sparse_attention(
        self, absorbed: Tensor, rotary: Tensor, rows: Rows, heads: MLAHeads, sources: Sequence[Entries], out: Tensor
    ) -> None:
        for row, (slot, horizon) in enumerate(zip(rows.slots.tolist(), rows.horizons.tolist(), strict=True)):
            seen = [sparse.read(each, slot, sparse.visible(each, row, horizon, heads.first_key)) for each in sources]
            parts = absorbed[row].view(heads.queries, heads.rank), rotary[row].view(heads.queries, heads.rotated)
            entries = torch.cat(seen)
            weights = softmax(torch.cat(parts, dim=1) @ entries.T * heads.scale, heads.sinks)
            out[row] = (weights @ entries[:, : heads.rank]).flatten()

    def delta_state_size(self, heads: DeltaHeads) -> int:
        return delta_rule.state_size(heads)

    def delta_rule(self, x: Tensor, rows: Rows, heads: DeltaHeads, state: DeltaState, out: Tensor) -> None:
        assert rows.draft_rows is not None
        latest: dict[int, Tensor] = {}
        for row, slot in enumerate(rows.slots.tolist()):
            latest[slot], out[row] = delta_rule.advance(latest.get(slot, state.live[slot]), x[row], heads)
            if rows.draft_rows[row] < 0:
                state.live[slot] = latest[slot]
            if rows.slot_mapping[row] > 0:
                state.snapshots[rows.slot_mapping[row]] = latest[slot]

    def commit_delta_rule(self, runs: Tensor, emitted: Tensor, heads: DeltaHeads, state: DeltaState) -> None:
        for slot, new in zip(runs[:, k.RUN_SLOT].tolist(), emitted[:, 0].tolist(), strict=True):
            for row in state.drafts[slot * state.depth :][: max(new - 1, 0)]:
                state.live[slot] = delta_rule.advance(state.live[slot], row, heads)[0]

    def route(
        self, logits: Tensor, routing: Routing, picks: Tensor, weights: Tensor, tokens: Tensor | None = None
    ) -> None:
        for row in range(len(logits)):
            scores = logits[row].clone().sigmoid() if routing.sigmoid else logits[row].clone().softmax(0)
            if routing.sqrt_softplus:
                scores = torch.nn.functional.softplus(logits[row].clone()).sqrt()
            ranks = (scores + routing.bias).view(routing.groups, -1)
            if routing.top_groups < routing.groups:
                group_order = best(ranks.topk(2).values.sum(1), routing.groups)
                ranks[group_order[routing.top_groups :]] = -torch.inf
            picks[row] = best(ranks.flatten(), picks.shape[1])
            picked = scores[picks[row]]
            if routing.table is not None and routing.repeats is not None and tokens is not None:
                picks[row] = routing.table[tokens[row]]
                picked = scores[picks[row]] * routing.repeats[tokens[row]]
            weights[row] = (picked / (picked.sum() + 1e-20) if routing.normalise else picked) * routing.scale
            if routing.expert_scales is not None:
                weights[row] *= routing.expert_scales[picks[row]]

    def grouped_linear(self, x: Tensor, stack: Matrix, picks: Tensor | None, out: Tensor, among: int = 0) -> None:
        inputs, outputs = x.split(stack.inputs, dim=1), out.split(stack.outputs, dim=1)
        for row in range(len(x)):
            for part, result in enumerate(outputs):
                index = part if picks is None else int(picks[row, part])
                if index < 0:
                    continue
                scales = None if stack.scales is None else stack.scales[index]
                matrix = Matrix(stack.data[index], stack.outputs, stack.inputs, stack.gated, scales=scales)
                self.linear(inputs[part % len(inputs)][row : row + 1], matrix, result[row : row + 1])

    def mix(self, parts: Tensor, weights: Tensor, out: Tensor, add: bool = False) -> None:
        total = torch.zeros_like(out)
        for part, weight in zip(parts.split(out.shape[1], dim=1), weights.split(1, dim=1), strict=True):
            total += part * weight
        out.copy_(out + total if add else total)

    def sample(self, logits: Tensor, rows: Rows, picks: Tensor, chosen: Tensor, draft: Proposal | None = None) -> None:
        shared = torch.arange(logits.shape[1]) if draft is None else draft.token_ids
        for i, row in enumerate(picks.tolist()):
            token_ids = shared if draft is None or draft.recalled is None else torch.cat([draft.recalled[i], shared])
            slot, position = int(rows.slots[row]), int(rows.positions[row]) + 1
            if draft is None and not logits[i].max() < torch.inf:
                chosen[i] = k.NO_TOKEN
                continue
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
                state.tokens[slot, new + accepted].clamp_(min=0)
            state.fields[slot, k.LENGTH] = new + accepted
            last_features[slot] = features[row + accepted]
