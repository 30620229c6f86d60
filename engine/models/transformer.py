"""The target model of every family."""

from torch import Tensor

from twostroke.cluster.errors import UserError
from twostroke.engine.models.decoder import Decoder
from twostroke.engine.models.output_layer import OutputLayer
from twostroke.engine.models.spec import Architecture
from twostroke.engine.models.weight_loader import WeightLoader
from twostroke.engine.models.weights import Weights
from twostroke.kernels.quantized import Weight

EMBEDDING, OUTPUT = "model.embed_tokens.weight", "lm_head.weight"


def table_names(weights: Weights, tied: bool) -> tuple[str, str]:
    """The names of the embedding and the output layer. A tied pair is under either, or both, which may differ."""
    if not tied and EMBEDDING in weights and OUTPUT not in weights:
        raise UserError(f"{weights.folder} lacks the tensor {OUTPUT}, and its config doesn't set tie_word_embeddings")
    output = EMBEDDING if tied and OUTPUT not in weights else OUTPUT
    return output if tied and EMBEDDING not in weights else EMBEDDING, output


class Transformer(Decoder):
    def __init__(self, load: WeightLoader, spec: Architecture) -> None:
        self._weights, self.vocab_size = load.weights, spec.vocab
        embedding_name, self._output_name = table_names(load.weights, spec.tied)
        super().__init__(load, spec, load.weights.take(embedding_name, spec.vocab, spec.hidden).to(load.kernels.device))
        self.output = OutputLayer(load, "lm_head", spec.vocab, self.output_matrix, screened=True, cap=spec.logit_cap)
        self.matrix_bytes = sum(matrix.nbytes for matrix in load.packed.values() if matrix.errors is None)
        self.screens = self.output.screen is not None

    def output_matrix(self) -> Weight:
        return self._weights.matrix(self._output_name, self.vocab_size, self.hidden_size)

    def output_weight(self) -> Tensor:
        return self._weights.take(self._output_name, self.vocab_size, self.hidden_size)

    def output_table(self) -> Tensor:
        """The output layer as plain rows on the device. On a GPU that is a second copy, unless the model is tied."""
        return self.embedding if self._output_name == EMBEDDING else self.output_weight().to(self.kernels.device)

    def logits(self, hidden: Tensor, out: Tensor, peaks_only: bool = False) -> None:
        self.output.forward(hidden, out, peaks_only)
