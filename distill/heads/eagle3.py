"""An EAGLE-3 head, in the layout of the original release and of SpecForge."""

from typing import Any

import torch
from torch import Tensor

from twostroke.distill.batches import Batch
from twostroke.distill.heads.chain import ChainHead
from twostroke.distill.heads.fitting import bottleneck, regression, size_of
from twostroke.distill.heads.layers import Norm, linear, unfused
from twostroke.distill.target import Target

_OUTSIDE_THE_LAYER = ("fc.weight", "norm.weight")


class Eagle3Head(ChainHead):
    reads_aux_states = True

    def __init__(self, target: Target, intermediate_size: int) -> None:
        hidden, eps = target.hidden_size, target.norm_eps
        super().__init__(target, intermediate_size, 2 * hidden)
        self.fc = linear(len(self.aux_layers(target)) * hidden, hidden)
        self.input_layernorm, self.hidden_norm, self.norm = Norm(hidden, eps), Norm(hidden, eps), Norm(hidden, eps)

    @torch.no_grad()
    def prepare(self, batch: Batch) -> None:
        embeddings, aux, hidden = self.examples(batch)
        self.input_layernorm.fit(embeddings)
        embeddings = self.input_layernorm(embeddings)
        # The newest token gets in through attention alone. So queries start equal to keys, which makes a row attend to
        # itself, and values start as a summary of its token.
        attention = self.self_attn
        keys, values = attention.kv_proj.weight.chunk(2)
        attention.q_proj.weight.copy_(attention.for_each_query(keys, 0))
        summary = bottleneck(embeddings, hidden, len(values))
        values.copy_(torch.cat([summary, torch.zeros_like(summary)], dim=1))
        inputs = torch.cat([aux, embeddings @ summary.T], dim=-1)
        weight = regression(inputs, hidden)
        size = size_of(inputs @ weight.T)
        from_aux, from_values = (weight / size).split([aux.shape[1], len(values)], dim=1)
        self.fc.weight.copy_(from_aux)
        attention.o_proj.weight.copy_(attention.for_each_query(from_values, 1) / attention.group)
        self.norm.weight.fill_(size)

    def read(self, features: Tensor) -> Tensor:
        return self.fc(features)

    def enter(self, embeddings: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
        return previous, torch.cat([self.input_layernorm(embeddings), self.hidden_norm(previous)], dim=-1)

    def leave(self, residual: Tensor) -> tuple[Tensor, Tensor]:
        return self.norm(residual), residual

    def export(self, token_ids: Tensor) -> tuple[dict[str, Any], dict[str, Tensor]]:
        config = self.target.layer_config(self.intermediate_size) | {
            "architectures": ["LlamaForCausalLMEagle3"],
            "model_type": "llama",
            "draft_vocab_size": len(token_ids),
            # This layout names each state by the layer that outputs it.
            "eagle_config": {"eagle_aux_hidden_state_layer_ids": [layer - 1 for layer in self.aux_layers(self.target)]},
        }
        tensors = {
            name if name in _OUTSIDE_THE_LAYER else f"midlayer.{name}": weight for name, weight in unfused(self).items()
        }
        return config, tensors | {
            "lm_head.weight": self.target.output.cpu()[token_ids],
            "d2t": token_ids - torch.arange(len(token_ids)),
            "t2d": torch.isin(torch.arange(self.target.vocab_size), token_ids),
        }
