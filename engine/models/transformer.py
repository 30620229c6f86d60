"""The target model of every family."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from twostroke.cluster.errors import UserError
from twostroke.engine.kv_cache.storage import CachedLayer, LayerCache
from twostroke.engine.models.layers import DecoderLayer, OutputLayer
from twostroke.engine.models.spec import Architecture
from twostroke.engine.models.weight_loader import WeightLoader
from twostroke.engine.models.weights import Weights
from twostroke.engine.models.workspace import Workspace
from twostroke.kernels.interface import Rows
from twostroke.kernels.quantized import Weight

EMBEDDING, OUTPUT = "model.embed_tokens.weight", "lm_head.weight"


def table_names(weights: Weights, tied: bool) -> tuple[str, str]:
    """The names of the embedding and the output layer. A tied pair is under either, or both, which may differ."""
    if not tied and EMBEDDING in weights and OUTPUT not in weights:
        raise UserError(f"{weights.folder} lacks the tensor {OUTPUT}, and its config doesn't set tie_word_embeddings")
    output = EMBEDDING if tied and OUTPUT not in weights else OUTPUT
    return output if tied and EMBEDDING not in weights else EMBEDDING, output


class Transformer:
    def __init__(self, load: WeightLoader, spec: Architecture) -> None:
        self.kernels, self._weights = load.kernels, load.weights
        self.hidden_size, self.vocab_size = spec.hidden, spec.vocab
        embedding_name, self._output_name = table_names(load.weights, spec.tied)
        self.embedding = load.weights.take(embedding_name, spec.vocab, spec.hidden).to(load.kernels.device)
        self.layers = [DecoderLayer(load, f"model.layers.{index}.", layer) for index, layer in enumerate(spec.layers)]
        self.norm = load.norm("model.norm")
        self.output = OutputLayer(load, "lm_head", spec.vocab, self.output_matrix, screened=True)
        self.matrix_bytes = sum(matrix.nbytes for matrix in load.packed.values() if matrix.errors is None)
        self.screens = self.output.screen is not None

    def output_matrix(self) -> Weight:
        return self._weights.matrix(self._output_name, self.vocab_size, self.hidden_size)

    def output_weight(self) -> Tensor:
        return self._weights.take(self._output_name, self.vocab_size, self.hidden_size)

    def output_table(self) -> Tensor:
        """The output layer as plain rows on the device. On a GPU that is a second copy, unless the model is tied."""
        return self.embedding if self._output_name == EMBEDDING else self.output_weight().to(self.kernels.device)

    @property
    def cached_layers(self) -> Sequence[CachedLayer]:
        return [layer.attention for layer in self.layers]

    def forward(
        self,
        rows: Rows,
        caches: Sequence[LayerCache],
        work: Workspace,
        hidden: Tensor,
        aux_states: Mapping[int, Tensor],
    ) -> None:
        x = work.take("residual", len(rows), self.hidden_size)
        self.kernels.gather(self.embedding, rows.tokens, x)
        for index in range(len(self.layers) + 1):
            if index in aux_states:
                self.kernels.gather(x, work.counting[: len(rows)], aux_states[index])
            if index < len(self.layers):
                self.layers[index].forward(x, rows, caches[index], work)
        self.kernels.norm(x, self.norm, hidden)

    def logits(self, hidden: Tensor, out: Tensor, peaks_only: bool = False) -> None:
        self.output.forward(hidden, out, peaks_only)
