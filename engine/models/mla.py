"""Multi-head latent attention (MLA), on the compressed KV itself.

Keys and values are never expanded: each head's key projection is applied to its query, and its value projection to
what it attended to. Prompts take the same path as decoding, so that both give the same bits.
"""

import torch
from torch import Tensor

from twostroke.engine.distributed.shards import scaled, shard
from twostroke.engine.kv_cache.spec import Paged
from twostroke.engine.kv_cache.storage import LayerCache
from twostroke.engine.models.spec import MLASpec
from twostroke.engine.models.weight_loader import WeightLoader
from twostroke.engine.models.workspace import Workspace
from twostroke.kernels.interface import Matrix, MLAHeads, Norm, Rows

LATENT_EPS = 1e-6  # the published code fixes it, whatever rms_norm_eps says


class MLAAttention:
    """Ranks share out the heads. Each holds the whole latent KV, since every head reads all of it."""

    def __init__(self, load: WeightLoader, prefix: str, spec: MLASpec, first_key: int = 0) -> None:
        self.kernels = load.kernels
        take, rotated = load.weights.take, spec.rope.size
        own = shard(spec.queries, load.ranks.rank, load.ranks.size)
        # The kernels rotate pairs (i, i + size / 2). Queries and keys are reordered alike, which keeps their products.
        order = torch.arange(rotated).view(-1, 2).T.flatten() if spec.interleaved else torch.arange(rotated)

        kv_order = torch.cat([torch.arange(spec.rank), spec.rank + order])
        down = take(f"{prefix}kv_a_proj_with_mqa.weight", len(kv_order), load.hidden)[kv_order]
        bias = take(f"{prefix}kv_a_proj_with_mqa.bias", len(kv_order))[kv_order] if spec.bias else None
        self.kv_down = load.pack(down, bias)

        self.query_down: Matrix | None = None
        self.query_norm: Norm | None = None
        if spec.query_rank:
            self.query_down = load.whole(f"{prefix}q_a_proj", spec.query_rank, load.hidden, spec.bias)
            self.query_norm = load.norm(f"{prefix}q_a_layernorm", spec.query_rank, LATENT_EPS)
        name, inputs = ("q_b_proj", spec.query_rank) if spec.query_rank else ("q_proj", load.hidden)
        query = take(f"{prefix}{name}.weight", spec.queries * (spec.plain_size + rotated), inputs)
        plain, rotary = query.view(spec.queries, -1, inputs)[scaled(own, 1)].split([spec.plain_size, rotated], dim=1)
        self.query = load.pack(torch.cat([plain.flatten(0, 1), rotary[:, order].flatten(0, 1)]))

        up = take(f"{prefix}kv_b_proj.weight", spec.queries * (spec.plain_size + spec.value_size), spec.rank)
        keys, values = up.view(spec.queries, -1, spec.rank).split([spec.plain_size, spec.value_size], dim=1)
        self.key_up = self.kernels.stack((keys[head].T.contiguous() for head in own), len(own), int8=load.int8)
        self.value_up = self.kernels.stack((values[head] for head in own), len(own), int8=load.int8)

        kept = scaled(own, spec.value_size)
        self.out = load.row_parallel(f"{prefix}o_proj", spec.queries * spec.value_size, kept, spec.bias)
        norm = load.norm(f"{prefix}kv_a_layernorm", spec.rank, LATENT_EPS)
        self.heads = MLAHeads(len(own), spec.rank, rotated, spec.scale, load.rope_table(spec.rope), norm, first_key)
        self.cache_spec = Paged((spec.rank + rotated,))
        self._query_parts = [len(own) * spec.plain_size, len(own) * rotated]

    def make_cache(self, pages: int) -> Tensor:
        return self.kernels.mla_cache(pages, self.heads.rank, self.heads.rotated)

    def write(self, x: Tensor, norm: Norm | None, rows: Rows, cache: LayerCache, work: Workspace) -> Tensor:
        """Store the rows' KV, and give their queries: every head's plain part, then every head's rotated part."""
        kv = work.take("latent", len(rows), self.kv_down.outputs)
        self.kernels.linear(x, self.kv_down, kv, norm)
        if self.query_down is not None:
            low = work.take("latent query", len(rows), self.query_down.outputs)
            self.kernels.linear(x, self.query_down, low, norm)
            x, norm = low, self.query_norm
        queries = work.take("queries", len(rows), self.query.outputs)
        self.kernels.linear(x, self.query, queries, norm)
        self.kernels.mla_write(
            kv, queries.split(self._query_parts, dim=1)[1], cache.table.rows(rows), self.heads, cache.tensor
        )
        return queries

    def attend(self, queries: Tensor, residual: Tensor, rows: Rows, cache: LayerCache, work: Workspace) -> None:
        plain, rotary = queries.split(self._query_parts, dim=1)
        absorbed = work.take("absorbed", len(rows), self.heads.queries * self.heads.rank)
        latents = work.take("attended latents", len(rows), self.heads.queries * self.heads.rank)
        attended = work.take("attended", len(rows), self.out.matrix.inputs)
        self.kernels.grouped_linear(plain, self.key_up, None, absorbed)
        self.kernels.mla_attention(absorbed, rotary, cache.table.rows(rows), self.heads, cache.tensor, latents)
        self.kernels.grouped_linear(latents, self.value_up, None, attended)
        self.out.add(attended, residual)
