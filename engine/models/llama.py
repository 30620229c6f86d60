"""The Llama family."""

from collections.abc import Mapping

from torch import Tensor

from twostroke.engine.models.layers import DecoderLayer, Loader, llama_heads
from twostroke.engine.workspace import Workspace
from twostroke.kernels.interface import Rows


class Llama:
    def __init__(self, load: Loader, positions: int) -> None:
        config, self.kernels = load.config, load.kernels
        self.hidden_size: int = config["hidden_size"]
        self.vocab_size: int = config["vocab_size"]
        self.heads = llama_heads(load.kernels, config, positions)
        embedding = load.weights.take("model.embed_tokens.weight", self.vocab_size, self.hidden_size)
        self.embedding = embedding.to(load.kernels.device)
        self.layers = [
            DecoderLayer(load, f"model.layers.{index}.", self.heads, config["intermediate_size"])
            for index in range(config["num_hidden_layers"])
        ]
        self.norm = load.norm("model.norm")
        self.output_name = "model.embed_tokens.weight" if config.get("tie_word_embeddings") else "lm_head.weight"
        self.output = load.kernels.matrix(load.weights.take(self.output_name, self.vocab_size, self.hidden_size))

    def make_caches(self, pages: int) -> list[Tensor]:
        return [layer.make_cache(pages) for layer in self.layers]

    def forward(
        self, rows: Rows, caches: list[Tensor], work: Workspace, hidden: Tensor, taps: Mapping[int, Tensor]
    ) -> None:
        x = work.take("residual", len(rows), self.hidden_size)
        self.kernels.gather(self.embedding, rows.tokens, x)
        for index, (layer, cache) in enumerate(zip(self.layers, caches, strict=True)):
            if index in taps:
                self.kernels.gather(x, work.counting[: len(rows)], taps[index])
            layer.forward(x, rows, cache, work)
        self.kernels.norm(x, self.norm, hidden)

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        self.kernels.linear(hidden, self.output, out)
