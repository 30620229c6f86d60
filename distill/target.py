"""The little that training needs of the target model: its shapes, its embedding and its output layer."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from twostroke.checkpoint.config import Checkpoint
from twostroke.cluster.errors import UserError
from twostroke.engine.models.config import Config
from twostroke.engine.models.families import describe, llama
from twostroke.engine.models.spec import AttentionSpec, CompressedAttentionSpec, MLASpec
from twostroke.engine.models.transformer import table_names
from twostroke.engine.models.weights import Weights


@dataclass(frozen=True)
class Target:
    config: dict[str, Any]
    embedding: Tensor  # [vocabulary, hidden]
    output: Tensor  # [vocabulary, hidden]
    attention: AttentionSpec  # a head takes its sizes and rope, but no biases, norms or window
    layers: int
    norm_eps: float

    @classmethod
    def load(cls, checkpoint: Checkpoint, device: torch.device) -> "Target":
        config = Config(checkpoint.config, str(checkpoint.folder / "config.json"))
        model = describe(config)
        if any(isinstance(layer.attention, MLASpec | CompressedAttentionSpec) for layer in model.layers):
            raise UserError("a head cannot be trained for a model with latent attention (MLA)")
        weights = Weights(checkpoint.folder)
        names = table_names(weights, model.tied)
        tables = {name: weights.take(name, model.vocab, model.hidden).to(device) for name in set(names)}
        embedding, output = (tables[name] for name in names)
        return cls(checkpoint.config, embedding, output, llama.attention(config), len(model.layers), model.eps)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.embedding[tokens].float()

    @property
    def vocab_size(self) -> int:
        return len(self.output)

    @property
    def hidden_size(self) -> int:
        return self.output.shape[1]

    @property
    def aux_layers(self) -> tuple[int, ...]:
        """EAGLE-3's usual choice: the inputs of an early, a middle and a late layer."""
        if self.layers < 4:
            raise UserError(f"this kind of head reads three of the model's layers, and it has only {self.layers}")
        usual = 2, self.layers // 2, self.layers - 3
        return usual if usual[0] < usual[1] < usual[2] else (1, self.layers // 2, self.layers - 1)

    def layer_config(self, intermediate_size: int) -> dict[str, Any]:
        """The transformers config of a one-layer model with the target's attention shape and rope."""
        shared = ("max_position_embeddings", "rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor")
        others = ("original_max_position_embeddings", "bos_token_id", "eos_token_id")
        return {key: self.config[key] for key in (*shared, *others) if key in self.config} | {
            "num_hidden_layers": 1,
            "vocab_size": self.vocab_size,
            "hidden_size": self.hidden_size,
            "intermediate_size": intermediate_size,
            "num_attention_heads": self.attention.queries,
            "num_key_value_heads": self.attention.kv,
            "head_dim": self.attention.size,
            "rms_norm_eps": self.norm_eps,
            "hidden_act": "silu",
            "attention_bias": False,
            "tie_word_embeddings": False,
            "torch_dtype": "bfloat16",
        }

    @property
    def usual_intermediate_size(self) -> int:
        """The target's own, but at most four times its hidden size."""
        return min(int(self.config.get("intermediate_size") or 2**31), 4 * self.hidden_size)
