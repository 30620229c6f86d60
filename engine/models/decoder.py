"""A language model from its tokens to its last layer, whether it is the target or a draft."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from twostroke.engine.kv_cache.storage import CachedLayer, Caches
from twostroke.engine.models.attention import Attention
from twostroke.engine.models.layers import DecoderLayer
from twostroke.engine.models.sandwich import LayerEmbeddings, SandwichLayer
from twostroke.engine.models.spec import Architecture, AttentionSpec, LayerSpec, SandwichSpec, StreamsSpec
from twostroke.engine.models.streams import Connection, StreamLayer
from twostroke.engine.models.weight_loader import WeightLoader
from twostroke.engine.models.workspace import Workspace
from twostroke.kernels.interface import Rows


class Decoder:
    def __init__(self, load: WeightLoader, spec: Architecture, embedding: Tensor) -> None:
        self.kernels, self.hidden_size, self.embedding = load.kernels, spec.hidden, embedding
        self._embedding_scale, residual = spec.embedding_scale, spec.layers[0].residual
        self._layer_embeddings = self._merge = None
        if isinstance(residual, SandwichSpec) and residual.inputs:
            self._layer_embeddings = LayerEmbeddings(load, spec.vocab, len(spec.layers), residual.inputs)
        if isinstance(residual, StreamsSpec):
            self._merge = Connection(load, "model.hc_head", residual, writes=False)
        self.layers: list[DecoderLayer] = []
        for index, layer in enumerate(spec.layers):
            self.layers.append(self._load_layer(load, index, layer))
        self.norm = load.norm("model.norm")

    def _load_layer(self, load: WeightLoader, index: int, spec: LayerSpec) -> DecoderLayer:
        if not isinstance(spec.residual, SandwichSpec):
            return (StreamLayer if spec.residual else DecoderLayer)(load, f"model.layers.{index}.", spec)
        earlier = spec.attention.kv_source if isinstance(spec.attention, AttentionSpec) else None
        source = None if earlier is None else self.layers[earlier].attention
        assert source is None or isinstance(source, Attention)
        return SandwichLayer(load, index, spec, source, self._layer_embeddings)

    @property
    def cached_layers(self) -> Sequence[CachedLayer]:
        return [each for layer in self.layers for each in layer.attention.cached_layers]

    def forward(
        self, rows: Rows, caches: Caches, work: Workspace, hidden: Tensor, aux_states: Mapping[int, Tensor]
    ) -> None:
        x = self._embed(rows, work)
        for index in range(len(self.layers) + 1):
            if index in aux_states:
                self._copy_state(x, aux_states[index], work)
            if index < len(self.layers):
                self.layers[index].forward(x, rows, caches, work)
        if self._merge:
            self._merge.read(x, work, hidden)
        self.kernels.norm(hidden if self._merge else x, self.norm, hidden)

    def write_kv(self, rows: Rows, caches: Caches, work: Workspace) -> None:
        x = self._embed(rows, work)
        for layer in self.layers[:-1]:
            layer.forward(x, rows, caches, work)
        self.layers[-1].write(x, rows, caches, work)

    def _embed(self, rows: Rows, work: Workspace) -> Tensor:
        if self._merge:
            return self._merge.spread(self.embedding, rows.tokens, work)
        x = work.take("residual", len(rows), self.hidden_size)
        self.kernels.gather(self.embedding, rows.tokens, x)
        work.scale(x, self._embedding_scale)
        if self._layer_embeddings:
            self._layer_embeddings.compute(x, rows, work)
        return x

    def _copy_state(self, x: Tensor, out: Tensor, work: Workspace) -> None:
        """Of several streams, a draft takes either all or their mean."""
        if self._merge and out.shape[1] < self._merge.width:
            count = self._merge.count
            self.kernels.mix(x[:, : self._merge.width], work.factors(1 / count, len(x), count), out)
        else:
            work.copy(x[:, : out.shape[1]], out)
