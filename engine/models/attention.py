"""Grouped-query attention over paged KV."""

from torch import Tensor

from twostroke.engine.distributed.shards import head_shard, scaled
from twostroke.engine.kv_cache.spec import Paged
from twostroke.engine.kv_cache.storage import LayerCache
from twostroke.engine.models.spec import AttentionSpec
from twostroke.engine.models.weight_loader import WeightLoader
from twostroke.engine.models.workspace import Workspace
from twostroke.kernels.interface import Heads, Norm, Rows


class Attention:
    def __init__(
        self, load: WeightLoader, prefix: str, spec: AttentionSpec, first_key: int = 0, inputs: int = 0
    ) -> None:
        self.kernels = load.kernels
        size = spec.size
        queries, kv = head_shard(spec.queries, spec.kv, load.ranks.rank, load.ranks.size)
        parts = {
            f"{prefix}q_proj": (spec.queries * size, scaled(queries, size)),
            f"{prefix}k_proj": (spec.kv * size, scaled(kv, size)),
            f"{prefix}v_proj": (spec.kv * size, scaled(kv, size)),
        }
        self.qkv = load.joined(parts, inputs or load.hidden, spec.qkv_bias)
        self.out = load.row_parallel(f"{prefix}o_proj", spec.queries * size, scaled(queries, size), spec.out_bias)
        self.cache_spec = Paged((2, spec.kv, size), window=spec.window)
        self.heads = Heads(
            queries=len(queries),
            kv=len(kv),
            size=size,
            scale=size**-0.5,
            rope=load.rope_table(spec.rope),
            query_norm=load.norm(f"{prefix}q_norm", size) if spec.qk_norm else None,
            key_norm=load.norm(f"{prefix}k_norm", size) if spec.qk_norm else None,
            window=spec.window,
            first_key=first_key,
        )

    def make_cache(self, pages: int) -> Tensor:
        return self.kernels.cache(pages, self.heads.kv, self.heads.size)

    def write(self, x: Tensor, norm: Norm | None, rows: Rows, cache: LayerCache, work: Workspace) -> Tensor:
        """Store the rows' KV, and give their queries."""
        qkv = work.take("qkv", len(rows), self.qkv.outputs)
        self.kernels.linear(x, self.qkv, qkv, norm)
        self.kernels.rope_write(qkv, cache.table.rows(rows), self.heads, cache.tensor)
        return qkv

    def attend(self, queries: Tensor, residual: Tensor, rows: Rows, cache: LayerCache, work: Workspace) -> None:
        attended = work.take("attended", len(rows), self.out.matrix.inputs)
        self.kernels.attention(queries, cache.table.rows(rows), self.heads, cache.tensor, attended)
        self.out.add(attended, residual)
