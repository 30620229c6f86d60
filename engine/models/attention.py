"""Grouped-query attention over paged KV."""

from collections.abc import Sequence

import torch
from torch import Tensor

from twostroke.engine.distributed.shards import head_shard, kv_heads, query_shards, scaled
from twostroke.engine.kv_cache.page_map import Strip
from twostroke.engine.kv_cache.spec import Paged
from twostroke.engine.kv_cache.storage import CachedLayer, Caches
from twostroke.engine.models.spec import AttentionSpec
from twostroke.engine.models.weight_loader import WHOLE, WeightLoader
from twostroke.engine.models.workspace import Workspace
from twostroke.kernels.interface import Heads, Norm, Rotary, Rows


class Attention:
    def __init__(
        self,
        load: WeightLoader,
        prefix: str,
        spec: AttentionSpec,
        first_key: int = 0,
        inputs: int = 0,
        source: "Attention | None" = None,
    ) -> None:
        """With a `source`, it reads that layer's KV."""
        self.kernels, self._source, size = load.kernels, source or self, spec.size
        queries, kv = head_shard(spec.queries, spec.kv, load.ranks.rank, load.ranks.size)
        self.qkv = load.joined(_projections(prefix, spec, queries, kv), inputs or load.hidden, spec.qkv_bias)
        attended = query_shards(spec.queries, spec.kv, load.ranks.size, size)
        self.out = load.output_projection(f"{prefix}o_proj", attended, spec.out_bias)
        self.cache_spec = Paged((2, spec.kv, size), window=spec.window)
        self._kv_heads = kv_heads(spec.queries, spec.kv)
        self.heads = Heads(
            queries=len(queries),
            kv=len(kv),
            size=size,
            scale=spec.scale or size**-0.5,
            rope=load.rope_table(spec.rope),
            query_norm=load.norm(f"{prefix}q_norm", size) if spec.qk_norm else None,
            key_norm=load.norm(f"{prefix}k_norm", size) if spec.qk_norm and not source else None,
            window=spec.window,
            first_key=first_key,
            sinks=load.vector(f"{prefix}sinks", spec.queries)[scaled(queries, 1)].clone() if spec.sinks else None,
        )
        self._gate_width = spec.gated * len(queries) * size
        self._value_norm = Rotary(size, load.weightless_norm(size)) if spec.value_norm else None
        self._whole_norms = [
            (load.norm(f"{prefix}{name}_norm", count * size), scaled(own, size))
            for name, count, own in (("q", spec.queries, queries), ("k", spec.kv, kv))
            if spec.norm_across_heads
        ]
        for name in ("k_", "v_") if source else ():  # Gemma's checkpoints have them all the same
            load.weights.ignore(prefix + name)

    @property
    def cached_layers(self) -> Sequence[CachedLayer]:
        return [self] if self._source is self else []

    def make_cache(self, pages: int) -> Tensor:
        return self.kernels.cache(pages, self.heads.kv, self.heads.size)

    def strips(self, page_bytes: int) -> Sequence[Strip]:
        runs = self.kernels.head_runs
        return [Strip(page_bytes // (runs * self.heads.kv), self._kv_heads)] * runs

    def write(self, x: Tensor, norm: Norm | None, rows: Rows, caches: Caches, work: Workspace) -> Tensor:
        """Store the rows' KV, and give their gates and queries."""
        qkv, heads = work.take("qkv", len(rows), self.qkv.outputs), self.heads
        self.kernels.linear(x, self.qkv, qkv, norm)
        if self._source is not self:
            self.kernels.rotate(qkv, rows.positions, Rotary(heads.size, heads.query_norm, rope=heads.rope))
            return qkv
        if self._whole_norms:
            qkv = self._normalise_across_heads(qkv, work)
        if self._value_norm:
            self.kernels.rotate(qkv[:, -heads.kv * heads.size :], rows.positions, self._value_norm)
        self.kernels.rope_write(qkv[:, self._gate_width :], caches[self].table.rows(rows), heads, caches[self].tensor)
        return qkv

    def attend(self, queries: Tensor, residual: Tensor, rows: Rows, caches: Caches, work: Workspace) -> None:
        attended, cache = work.take("attended", len(rows), self.out.inputs), caches[self._source]
        gates, queries = queries[:, : self._gate_width], queries[:, self._gate_width :]
        self.kernels.attention(queries, cache.table.rows(rows), self.heads, cache.tensor, attended)
        if self._gate_width:
            self.kernels.gate(attended, gates)
        self.out.add(attended, residual, work)

    def _normalise_across_heads(self, qkv: Tensor, work: Workspace) -> Tensor:
        """Every rank has computed all queries and keys, which spares a collective. Gives its own."""
        widths = [count * self.heads.size for count in (self.heads.queries, self.heads.kv, self.heads.kv)]
        *wholes, values = qkv.split([*(len(norm.weight) for norm, _ in self._whole_norms), widths[2]], dim=1)
        for whole, (norm, _) in zip(wholes, self._whole_norms, strict=True):
            self.kernels.norm(whole, norm, whole)
        if sum(widths) == qkv.shape[1]:
            return qkv
        own = work.take("own qkv", len(qkv), sum(widths))
        sources = [whole[:, kept] for whole, (_, kept) in zip(wholes, self._whole_norms, strict=True)]
        for source, part in zip([*sources, values], own.split(widths, dim=1), strict=True):
            work.copy(source, part)
        return own


def _projections(prefix: str, spec: AttentionSpec, queries: range, kv: range) -> dict[str, tuple[int, slice | Tensor]]:
    """As `WeightLoader.joined` takes them, for a rank's gates, queries, keys and values."""
    size, width = spec.size, spec.kv * spec.size
    rows: dict[str, tuple[int, slice | Tensor]] = {"q": (spec.queries * size, scaled(queries, size))}
    if spec.gated:
        both = torch.arange(2 * spec.queries * size).view(spec.queries, 2, size)
        rows["q"] = both.numel(), both[scaled(queries, 1)].transpose(0, 1).flip(0).flatten()
    if spec.kv_source is None and spec.values_from_keys:
        rows["k"] = width, torch.arange(width)[scaled(kv, size)].repeat(2)
    elif spec.kv_source is None:
        rows["k"] = rows["v"] = width, scaled(kv, size)
    if spec.norm_across_heads:
        rows |= {"q": (spec.queries * size, WHOLE), "k": (width, WHOLE)}
    return {f"{prefix}{name}_proj": part for name, part in rows.items()}
