"""Multi-head latent attention (MLA), on the compressed KV itself.

Keys and values are never expanded: each head's key projection is applied to its query, and its value projection to
what it attended to. Prompts take the same path as decoding, so that both give the same bits.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from twostroke.engine.distributed.shards import scaled, shard, shards
from twostroke.engine.kv_cache.spec import Paged
from twostroke.engine.kv_cache.storage import CachedLayer, Caches
from twostroke.engine.models.indexer import Indexer, IndexKeys, selection
from twostroke.engine.models.spec import MLASpec
from twostroke.engine.models.weight_loader import WeightLoader
from twostroke.engine.models.workspace import Workspace
from twostroke.kernels.interface import Entries, Matrix, MLAHeads, Norm, Rotary, Rows
from twostroke.kernels.quantized import Weight, widen

LATENT_EPS = 1e-6  # the published code fixes it, whatever rms_norm_eps says


class MLAAttention:
    """Ranks share out the heads. Each holds the whole latent KV, since every head reads all of it."""

    def __init__(self, load: WeightLoader, prefix: str, spec: MLASpec, first_key: int = 0) -> None:
        self.kernels = load.kernels
        matrix, rotated = load.weights.matrix, spec.rope.size
        own = shard(spec.queries, load.ranks.rank, load.ranks.size)
        # The kernels rotate pairs (i, i + size / 2). Queries and keys are reordered alike, which keeps their products.
        order = torch.arange(rotated).view(-1, 2).T.flatten() if spec.interleaved else torch.arange(rotated)

        kv_order = torch.cat([torch.arange(spec.rank), spec.rank + order])
        down = f"{prefix}kv_a_proj_with_mqa"
        bias = load.weights.take(f"{down}.bias", len(kv_order))[kv_order] if spec.bias else None
        self.kv_down = load.pack(down, lambda: matrix(f"{down}.weight", len(kv_order), load.hidden)[kv_order], bias)

        self.query_down: Matrix | None = None
        self.query_norm: Norm | None = None
        if spec.query_rank:
            self.query_down = load.whole(f"{prefix}q_a_proj", spec.query_rank, load.hidden, spec.bias)
            self.query_norm = load.norm(f"{prefix}q_a_layernorm", spec.query_rank, LATENT_EPS)
        name, inputs = ("q_b_proj", spec.query_rank) if spec.query_rank else ("q_proj", load.hidden)
        query_rows = torch.arange(spec.queries * (spec.plain_size + rotated))
        plain, rotary = query_rows.view(spec.queries, -1)[scaled(own, 1)].split([spec.plain_size, rotated], dim=1)
        rows = torch.cat([plain.flatten(), rotary[:, order].flatten()])
        self.query = load.pack(prefix + name, lambda: matrix(f"{prefix}{name}.weight", len(query_rows), inputs)[rows])

        size = spec.plain_size + spec.value_size
        up = functools.cache(lambda: matrix(f"{prefix}kv_b_proj.weight", spec.queries * size, spec.rank))

        def keys(index: int) -> Tensor:
            """Transposed, so a quantized weight's groups would run the wrong way."""
            return widen(up()[own[index] * size :][: spec.plain_size]).T

        def values(index: int) -> Weight:
            return up()[own[index] * size :][spec.plain_size : size]

        self.key_up = load.stack(f"{prefix}kv_b_proj keys", keys, len(own))
        self.value_up = load.stack(f"{prefix}kv_b_proj values", values, len(own))

        attended = shards(spec.queries, load.ranks.size, spec.value_size)
        self.out = load.output_projection(f"{prefix}o_proj", attended, spec.bias)
        norm = load.norm(f"{prefix}kv_a_layernorm", spec.rank, LATENT_EPS)
        self.heads = MLAHeads(len(own), spec.rank, rotated, spec.scale, load.rope_table(spec.rope), norm, first_key)
        self.cache_spec = Paged((spec.rank + rotated,))
        self._query_parts = [len(own) * spec.plain_size, len(own) * rotated]

        self.top = spec.indexer.top if spec.indexer else 0
        self.index: tuple[IndexKeys, Indexer] | None = None
        if spec.indexer and spec.query_rank and not spec.reuses_selection:
            turn, name = (
                Rotary(spec.indexer.size, rope=self.heads.rope, interleaved=spec.indexer.interleaved),
                f"{prefix}indexer.",
            )
            self.index = IndexKeys(load, name, turn), Indexer(load, name, spec.indexer, spec.query_rank, turn)

    @property
    def cached_layers(self) -> Sequence[CachedLayer]:
        return [self, self.index[0].vectors] if self.index else [self]

    def make_cache(self, pages: int) -> Tensor:
        return self.kernels.mla_cache(pages, self.heads.rank, self.heads.rotated)

    def write(
        self, x: Tensor, norm: Norm | None, rows: Rows, caches: Caches, work: Workspace, select: bool = True
    ) -> Tensor:
        """Store the rows' KV, and give their queries: every head's plain part, then every head's rotated part."""
        kernels, cache = self.kernels, caches[self]
        kv = work.take("latent", len(rows), self.kv_down.outputs)
        kernels.linear(x, self.kv_down, kv, norm)
        low, low_norm = x, norm
        if self.query_down is not None:
            low, low_norm = work.take("latent query", len(rows), self.query_down.outputs), self.query_norm
            kernels.linear(x, self.query_down, low, norm)
        queries = work.take("queries", len(rows), self.query.outputs)
        kernels.linear(low, self.query, queries, low_norm)
        kernels.mla_write(
            kv, queries.split(self._query_parts, dim=1)[1], cache.table.rows(rows), self.heads, cache.tensor
        )
        if self.index and self.query_norm:
            keys, indexer = self.index
            keys.write(x, norm, rows, caches, work)
            if select:
                kernels.norm(low, self.query_norm, low)
                indexer.select(x, norm, low, rows, keys.vectors.entries(caches), self.heads.first_key, work)
        return queries

    def attend(self, queries: Tensor, residual: Tensor, rows: Rows, caches: Caches, work: Workspace) -> None:
        (plain, rotary), cache = queries.split(self._query_parts, dim=1), caches[self]
        absorbed = work.take("absorbed", len(rows), self.heads.queries * self.heads.rank)
        latents = work.take("attended latents", len(rows), self.heads.queries * self.heads.rank)
        attended = work.take("attended", len(rows), self.out.inputs)
        self.kernels.grouped_linear(plain, self.key_up, None, absorbed)
        if self.top:
            chosen = Entries(cache.tensor, cache.table.slots.pages, selected=selection(work, len(rows), self.top))
            self.kernels.sparse_attention(absorbed, rotary, rows, self.heads, [chosen], latents)
        else:
            self.kernels.mla_attention(absorbed, rotary, cache.table.rows(rows), self.heads, cache.tensor, latents)
        self.kernels.grouped_linear(latents, self.value_up, None, attended)
        self.out.add(attended, residual, work)
