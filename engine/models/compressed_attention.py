"""DeepSeek-V4's attention: a window of single tokens and entries pooled from runs of them, under one softmax.

All that it keeps is addressed by position. An entry that a rejected draft finished is beyond every horizon until the
right token has pooled it again.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from twostroke.cluster.pages import PAGE_TOKENS
from twostroke.engine.distributed.shards import scaled, shard, shards
from twostroke.engine.kv_cache.spec import Paged
from twostroke.engine.kv_cache.storage import CachedLayer, Caches
from twostroke.engine.models.indexer import Indexer, Vectors, selection
from twostroke.engine.models.spec import CompressedAttentionSpec
from twostroke.engine.models.weight_loader import WHOLE, WeightLoader
from twostroke.engine.models.workspace import Workspace
from twostroke.kernels.interface import Compressor, MLAHeads, Norm, Rotary, Rows


class CompressedKV:
    """Its own cache has the pending rows, in float32; `vectors` has the entries that they are pooled into."""

    def __init__(self, load: WeightLoader, prefix: str, rotary: Rotary, ratio: int, overlap: bool) -> None:
        self.kernels, size, width = load.kernels, rotary.size, rotary.size * (1 + overlap)
        self.projection = load.joined({prefix + name: (width, WHOLE) for name in ("wkv", "wgate")}, load.hidden, False)
        bias = load.weights.take(f"{prefix}ape", ratio, width).to(load.kernels.device, torch.float32, copy=True)
        self.compressor = Compressor(ratio, overlap, bias)
        self.rotary = replace(rotary, norm=load.norm(f"{prefix}norm", size), back=ratio - 1)
        self.cache_spec = Paged((2, width), window=ratio * (1 + overlap), run=ratio)
        self.vectors = Vectors(load.kernels, Paged((size,), tokens_per_entry=ratio))

    def make_cache(self, pages: int) -> Tensor:
        return self.kernels.zeros(pages, PAGE_TOKENS, self.projection.outputs, dtype=torch.float32)

    def write(self, x: Tensor, norm: Norm | None, rows: Rows, caches: Caches, work: Workspace) -> None:
        kernels, pending, rows = self.kernels, caches[self].tensor, caches[self].table.rows(rows)
        projected = work.take("pending rows", len(rows), self.projection.outputs, torch.float32)
        pooled = work.take("pooled", len(rows), self.rotary.size)
        kernels.linear(x, self.projection, projected, norm)
        kernels.scatter(projected, rows.slot_mapping, pending.flatten(0, 1))
        kernels.compress(rows, pending, self.compressor, caches[self.vectors].table.slot_mapping[: len(rows)], pooled)
        kernels.rotate(pooled, rows.positions, self.rotary)
        self.vectors.store(pooled, caches)


class CompressedAttention:
    """Ranks share out the groups of heads. Each holds all the KV, since every head reads all of it."""

    def __init__(self, load: WeightLoader, prefix: str, spec: CompressedAttentionSpec, first_key: int = 0) -> None:
        self.kernels, size, rope = load.kernels, spec.size, load.rope_table(spec.rope)
        groups, members = shard(spec.out_groups, load.ranks.rank, load.ranks.size), spec.queries // spec.out_groups

        def rotary(size: int) -> Rotary:
            return Rotary(size, rope=rope, first=size - spec.rope.size, interleaved=True)

        self.down = load.joined(
            {f"{prefix}wq_a": (spec.query_rank, WHOLE), f"{prefix}wkv": (size, WHOLE)}, load.hidden, False
        )
        self.query_norm, kv_norm = load.norm(f"{prefix}q_norm", spec.query_rank), load.norm(f"{prefix}kv_norm", size)
        own_queries = spec.queries * size, scaled(groups, members * size)
        self.query = load.joined({f"{prefix}wq_b": own_queries}, spec.query_rank, False)
        self.query_rotary = replace(rotary(size), norm=load.weightless_norm(size))
        self.kv_rotary, self.out_rotary = replace(rotary(size), norm=kv_norm), replace(rotary(size), inverse=True)
        sinks = load.vector(f"{prefix}attn_sink", spec.queries)[scaled(groups, members)].clone()
        self.heads = MLAHeads(len(sinks), size, 0, size**-0.5, rope, kv_norm, first_key, sinks)

        rank, name = spec.out_rank, f"{prefix}wo_a"
        blocks = functools.cache(lambda: load.weights.matrix(f"{name}.weight", spec.out_groups * rank, members * size))
        self.out_down = load.stack(name, lambda index: blocks()[groups[index] * rank :][:rank], len(groups))
        self.out = load.output_projection(f"{prefix}wo_b", shards(spec.out_groups, load.ranks.size, rank), bias=False)

        self.window = Vectors(load.kernels, Paged((size,), window=spec.window))
        self.compressed: list[CompressedKV] = []  # for attention, then for the indexer
        self.indexer: Indexer | None = None
        if spec.ratio:
            self.compressed.append(
                CompressedKV(load, f"{prefix}compressor.", rotary(size), spec.ratio, bool(spec.indexer))
            )
        if spec.indexer:
            keys = rotary(spec.indexer.size)
            self.compressed.append(CompressedKV(load, f"{prefix}indexer.compressor.", keys, spec.ratio, overlap=True))
            self.indexer = Indexer(load, f"{prefix}indexer.", spec.indexer, spec.query_rank, keys)

    @property
    def cached_layers(self) -> Sequence[CachedLayer]:
        return [self.window, *self.compressed, *(each.vectors for each in self.compressed)]

    def keep(self, x: Tensor, norm: Norm | None, rows: Rows, caches: Caches, work: Workspace) -> Tensor:
        """Store the rows' KV, and give the latents of their queries."""
        projected = work.take("latents", len(rows), self.down.outputs)
        latent, kv = projected.split([self.query.inputs, self.heads.rank], dim=1)
        self.kernels.linear(x, self.down, projected, norm)
        self.kernels.rotate(kv, rows.positions, self.kv_rotary)
        self.window.store(kv, caches)
        for each in self.compressed:
            each.write(x, norm, rows, caches, work)
        return latent

    def write(self, x: Tensor, norm: Norm | None, rows: Rows, caches: Caches, work: Workspace) -> Tensor:
        latent, queries = self.keep(x, norm, rows, caches, work), work.take("queries", len(rows), self.query.outputs)
        self.kernels.norm(latent, self.query_norm, latent)
        self.kernels.linear(latent, self.query, queries)
        self.kernels.rotate(queries, rows.positions, self.query_rotary)
        if self.indexer:
            self.indexer.select(x, norm, latent, rows, self.compressed[1].vectors.entries(caches), 0, work)
        return queries

    def attend(self, queries: Tensor, residual: Tensor, rows: Rows, caches: Caches, work: Workspace) -> None:
        selected = selection(work, len(rows), self.indexer.top) if self.indexer else None
        sources = [
            self.window.entries(caches),
            *(each.vectors.entries(caches, selected) for each in self.compressed[:1]),
        ]
        attended = work.take("attended", len(rows), self.query.outputs)
        grouped = work.take("grouped outputs", len(rows), self.out.inputs)
        self.kernels.sparse_attention(queries, queries[:, :0], rows, self.heads, sources, attended)
        self.kernels.rotate(attended, rows.positions, self.out_rotary)
        self.kernels.grouped_linear(attended, self.out_down, None, grouped)
        self.out.add(grouped, residual, work)
