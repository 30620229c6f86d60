"""MiniMax M3's attention: each KV head reads only the blocks of positions that its own index head ranks best.

To the kernels, each KV head is an MLA of its own: the value is the latent, which a query of zeros leaves unscored, and
the key is the rotated part.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from twostroke.engine.distributed.shards import head_shard, kv_heads, query_shards, scaled
from twostroke.engine.kv_cache.page_map import Strip
from twostroke.engine.kv_cache.spec import Paged
from twostroke.engine.kv_cache.storage import CachedLayer, Caches
from twostroke.engine.models.indexer import Vectors, selection
from twostroke.engine.models.spec import AttentionSpec, BlocksSpec
from twostroke.engine.models.weight_loader import WHOLE, WeightLoader
from twostroke.engine.models.workspace import Workspace
from twostroke.kernels.interface import MLAHeads, Norm, Rotary, Rows


@dataclass(frozen=True, eq=False)
class HeadVectors(Vectors):
    """One KV head's. A rank's first has `heads`, and stands for those that follow it too."""

    heads: Callable[[int, int], range] | None = None

    def strips(self, page_bytes: int) -> Sequence[Strip]:
        return [Strip(page_bytes, self.heads)] if self.heads else []


class BlockAttention:
    def __init__(self, load: WeightLoader, prefix: str, spec: AttentionSpec, blocks: BlocksSpec) -> None:
        self.kernels, self.blocks, size, rope = load.kernels, blocks, spec.size, load.rope_table(spec.rope)
        queries, kv = head_shard(spec.queries, spec.kv, load.ranks.rank, load.ranks.size)
        own_kv = spec.kv * size, scaled(kv, size)
        parts = {"q_proj": (spec.queries * size, scaled(queries, size)), "k_proj": own_kv, "v_proj": own_kv}
        self.qkv = load.joined({prefix + name: part for name, part in parts.items()}, load.hidden, bias=False)
        parts = {"q_proj": (spec.kv * blocks.size, scaled(kv, blocks.size)), "k_proj": (blocks.size, WHOLE)}
        self.index = load.joined({f"{prefix}indexer.{name}": part for name, part in parts.items()}, load.hidden, False)
        attended = query_shards(spec.queries, spec.kv, load.ranks.size, size)
        self.out = load.output_projection(f"{prefix}o_proj", attended, bias=False)
        self.rotaries = [
            Rotary(width, load.norm(f"{prefix}{name}_norm", width), rope=rope)
            for name, width in (("q", size), ("k", size), ("indexer.q", blocks.size), ("indexer.k", blocks.size))
        ]
        self.heads = MLAHeads(len(queries) // len(kv), size, size, size**-0.5, rope, load.weightless_norm(size))
        heads = kv_heads(spec.queries, spec.kv)
        self.kv = [HeadVectors(load.kernels, Paged((2 * size,)), size, heads if head == kv[0] else None) for head in kv]
        self.index_keys = Vectors(load.kernels, Paged((blocks.size,)))

    @property
    def cached_layers(self) -> Sequence[CachedLayer]:
        return [*self.kv, self.index_keys]

    def write(self, x: Tensor, norm: Norm | None, rows: Rows, caches: Caches, work: Workspace) -> Tensor:
        """Store the rows' KV, and give their queries, then their index queries."""
        size, count = self.heads.rank, len(self.kv)
        projected = work.take("qkv and index", len(rows), self.qkv.outputs + self.index.outputs)
        self.kernels.linear(x, self.qkv, projected[:, : self.qkv.outputs], norm)
        self.kernels.linear(x, self.index, projected[:, self.qkv.outputs :], norm)
        queries, keys, values, index_queries, index_keys = self._split(projected)
        for part, rotary in zip((queries, keys, index_queries, index_keys), self.rotaries, strict=True):
            self.kernels.rotate(part, rows.positions, rotary)
        self.index_keys.store(index_keys, caches)
        entry = work.take("value and key", len(rows), 2 * size)
        for cache, key, value in zip(self.kv, keys.chunk(count, 1), values.chunk(count, 1), strict=True):
            work.copy(value, entry[:, :size])
            work.copy(key, entry[:, size:])
            cache.store(entry, caches)
        return projected

    def attend(self, projected: Tensor, residual: Tensor, rows: Rows, caches: Caches, work: Workspace) -> None:
        blocks, (queries, _, _, index_queries, _) = self.blocks, self._split(projected)
        attended, selected = (
            work.take("attended", len(rows), queries.shape[1]),
            selection(work, len(rows), blocks.top * blocks.block),
        )
        by_head = (each.chunk(len(self.kv), dim=1) for each in (queries, index_queries, attended))
        for cache, query, index_query, out in zip(self.kv, *by_head, strict=True):
            self.kernels.select_blocks(
                index_query, rows, self.index_keys.entries(caches), blocks.block, blocks.local, selected
            )
            zeros = work.take("zeros", len(rows), query.shape[1])
            self.kernels.sparse_attention(zeros, query, rows, self.heads, [cache.entries(caches, selected)], out)
        self.out.add(attended, residual, work)

    def _split(self, projected: Tensor) -> Sequence[Tensor]:
        kv, index = len(self.kv) * self.heads.rank, self.blocks.size
        return projected.split([kv * self.heads.queries, kv, kv, len(self.kv) * index, index], dim=1)
