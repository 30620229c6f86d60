"""Gated DeltaNet: linear attention, which keeps a state of fixed size in place of KV."""

from collections.abc import Sequence

import torch
from torch import Tensor

from twostroke.engine.distributed.shards import head_shard, kv_heads, query_heads, query_shards, scaled
from twostroke.engine.kv_cache.page_map import Strip
from twostroke.engine.kv_cache.spec import State
from twostroke.engine.kv_cache.storage import CachedLayer, Caches, LayerCache
from twostroke.engine.models.spec import DeltaNetSpec
from twostroke.engine.models.weight_loader import WeightLoader
from twostroke.engine.models.workspace import Workspace
from twostroke.kernels.delta_rule import DeltaHeads, DeltaState
from twostroke.kernels.interface import Norm, Rows


class GatedDeltaNet:
    """Ranks share out the key heads with their value heads, as attention's do KV heads with their queries."""

    def __init__(self, load: WeightLoader, prefix: str, spec: DeltaNetSpec) -> None:
        self.kernels, take = load.kernels, load.weights.take
        values, keys = head_shard(spec.values, spec.keys, load.ranks.rank, load.ranks.size)
        key_width, value_width = spec.keys * spec.key_size, spec.values * spec.value_size
        own_keys, own_values = scaled(keys, spec.key_size), scaled(values, spec.value_size)
        channels = 2 * key_width + value_width
        parts = torch.arange(channels).split([key_width, key_width, value_width])
        own = torch.cat([parts[0][own_keys], parts[1][own_keys], parts[2][own_values]])

        rows: dict[str, tuple[int, slice | Tensor]] = {
            f"{prefix}in_proj_z": (value_width, own_values),
            f"{prefix}in_proj_qkv": (channels, own),
        }
        self.projection = load.joined(rows, load.hidden, bias=False)
        # Never quantized: they are small, and an error in a decay lasts.
        gates = [take(f"{prefix}in_proj_{name}.weight", spec.values, load.hidden)[scaled(values, 1)] for name in "ba"]
        self.gates = self.kernels.matrix(torch.cat(gates))
        taps = take(f"{prefix}conv1d.weight", channels, 1, spec.taps)[own, 0].T
        self.heads = DeltaHeads(
            *(len(keys), len(values), spec.key_size, spec.value_size),
            taps=taps.to(self.kernels.device, torch.float32).contiguous(),
            rates=load.vector(f"{prefix}A_log", spec.values)[scaled(values, 1)].exp(),
            step_biases=load.vector(f"{prefix}dt_bias", spec.values)[scaled(values, 1)].clone(),
        )
        self.norm = Norm(load.vector(f"{prefix}norm.weight", spec.value_size), load.eps)  # it has no offset
        attended = query_shards(spec.values, spec.keys, load.ranks.size, spec.value_size)
        self.out = load.output_projection(f"{prefix}out_proj", attended, bias=False)
        self.cache_spec = State((value_width * spec.key_size + (spec.taps - 1) * channels,))
        self.draft_width = self.heads.inputs
        self._value_heads, self._key_heads = query_heads(spec.values, spec.keys), kv_heads(spec.values, spec.keys)

    @property
    def cached_layers(self) -> Sequence[CachedLayer]:
        return [self]

    def make_cache(self, pages: int) -> Tensor:
        return self.kernels.zeros(pages, self.kernels.delta_state_size(self.heads), dtype=torch.float32)

    def strips(self, page_bytes: int) -> Sequence[Strip]:
        heads, size = self.heads, torch.float32.itemsize
        keys, values = Strip(size * heads.key_size, self._key_heads), Strip(size * heads.value_size, self._value_heads)
        matrices = Strip(size * self.kernels.delta_matrix_size(heads), self._value_heads)
        return [matrices, *[keys, keys, values] * (len(heads.taps) - 1)]

    def write(self, x: Tensor, norm: Norm | None, rows: Rows, caches: Caches, work: Workspace) -> Tensor:
        """The rows' output gates, then their inputs to the rule."""
        projected = work.take("delta inputs", len(rows), self.projection.outputs + self.gates.outputs)
        self.kernels.linear(x, self.projection, projected[:, : self.projection.outputs], norm)
        self.kernels.linear(x, self.gates, projected[:, self.projection.outputs :], norm)
        return projected

    def attend(self, projected: Tensor, residual: Tensor, rows: Rows, caches: Caches, work: Workspace) -> None:
        assert rows.draft_rows is not None
        attended, state = work.take("attended", len(rows), self.out.inputs), _state(caches[self])
        gates, inputs = projected.split([attended.shape[1], self.heads.inputs], dim=1)
        self.kernels.scatter(inputs, rows.draft_rows, state.drafts)
        self.kernels.delta_rule(inputs, caches[self].table.rows(rows), self.heads, state, attended)
        self.kernels.gate(attended, gates, silu=True, norm=self.norm)
        self.out.add(attended, residual, work)

    def commit(self, runs: Tensor, emitted: Tensor, cache: LayerCache) -> None:
        self.kernels.commit_delta_rule(runs, emitted, self.heads, _state(cache))


def _state(cache: LayerCache) -> DeltaState:
    assert cache.live is not None and cache.drafts is not None
    return DeltaState(cache.live, cache.tensor, cache.drafts)
