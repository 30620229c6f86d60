"""Hyper-connections: DeepSeek-V4's several residual streams.

A row holds the streams side by side, and then room for a block's output, so each new stream is one `mix` of it all.
"""

import torch
from torch import Tensor

from twostroke.engine.kv_cache.storage import Caches
from twostroke.engine.models.layers import DecoderLayer
from twostroke.engine.models.spec import LayerSpec, StreamsSpec
from twostroke.engine.models.weight_loader import WeightLoader
from twostroke.engine.models.workspace import Workspace
from twostroke.kernels.interface import Rows, StreamGates


class Connection:
    """How one block reads the streams and writes them; or, unless it `writes`, how they are merged at the end."""

    def __init__(self, load: WeightLoader, name: str, spec: StreamsSpec, writes: bool = True) -> None:
        self.kernels, self.hidden, self.count, self.width = (
            load.kernels,
            load.hidden,
            spec.count,
            spec.count * load.hidden,
        )
        parts = [spec.count, spec.count, spec.count**2] if writes else [spec.count]
        self.projection, self.norm = load.exact(f"{name}_fn", sum(parts), self.width), load.weightless_norm(self.width)
        scales = load.vector(f"{name}_scale", len(parts))
        scales = torch.cat([scale.expand(size) for scale, size in zip(scales, parts, strict=True)])
        self.gates = StreamGates(spec.count, scales, load.vector(f"{name}_base", sum(parts)), spec.eps, spec.rounds)

    def buffer(self, name: str, rows: int, work: Workspace) -> Tensor:
        return work.take(name, rows, self.width + self.hidden)

    def spread(self, table: Tensor, tokens: Tensor, work: Workspace) -> Tensor:
        """Every stream starts as the embedding."""
        x = self.buffer("streams", len(tokens), work)
        for stream in x.split(self.hidden, dim=1)[: self.count]:
            self.kernels.gather(table, tokens, stream)
        return x

    def read(self, x: Tensor, work: Workspace, out: Tensor) -> None:
        mixes = work.take("stream mixes", len(x), self.projection.outputs, torch.float32)
        gates = self._gates(len(x), work)
        self.kernels.linear(x[:, : self.width], self.projection, mixes, self.norm)
        self.kernels.gate_streams(mixes, self.gates, gates)
        self.kernels.mix(x[:, : self.width], gates[:, : self.count], out)

    def write(self, block: Tensor, x: Tensor, work: Workspace, out: Tensor) -> None:
        """After `read` of the same rows."""
        work.copy(block, x[:, self.width :])
        gates = self._gates(len(x), work)[:, self.count :].split(self.count + 1, dim=1)
        for weights, stream in zip(gates, out.split(self.hidden, dim=1), strict=False):
            self.kernels.mix(x, weights, stream)

    def _gates(self, rows: int, work: Workspace) -> Tensor:
        return work.take("stream gates", rows, self.projection.outputs, torch.float32)


class StreamLayer(DecoderLayer):
    def __init__(self, load: WeightLoader, prefix: str, spec: LayerSpec, first_key: int = 0) -> None:
        assert isinstance(spec.residual, StreamsSpec)
        super().__init__(load, prefix, spec, first_key)
        self.around_attention = Connection(load, f"{prefix}hc_attn", spec.residual)
        self.around_mlp = Connection(load, f"{prefix}hc_ffn", spec.residual)

    def write(self, x: Tensor, rows: Rows, caches: Caches, work: Workspace) -> Tensor:
        merged = work.take("merged", len(x), self.around_attention.hidden)
        self.around_attention.read(x, work, merged)
        return super().write(merged, rows, caches, work)

    def finish(self, queries: Tensor, x: Tensor, rows: Rows, caches: Caches, work: Workspace) -> None:
        count, hidden = len(x), self.around_mlp.hidden
        between, merged = self.around_mlp.buffer("streams between", count, work), work.take("merged", count, hidden)
        block = work.cleared("block", count, hidden)
        self.attention.attend(queries, block, rows, caches, work)
        self.around_attention.write(block, x, work, between)
        self.around_mlp.read(between, work, merged)
        self.mlp.add(merged, self.mlp_norm, rows, work, work.cleared("block", count, hidden))
        self.around_mlp.write(block, between, work, x)
