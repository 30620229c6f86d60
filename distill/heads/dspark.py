"""A one-layer DSpark head, in DeepSpec's layout: a block drafted in one pass, with Markov and confidence heads."""

from typing import Any

import torch
from torch import Tensor, nn

from twostroke.distill.batches import Batch
from twostroke.distill.heads.base import DraftHead, DraftVocabulary, Guesses, judge
from twostroke.distill.heads.fitting import bottleneck, regression, size_of
from twostroke.distill.heads.layers import Attention, Mlp, Norm, linear, unfused
from twostroke.distill.target import Target

BLOCK_SIZE = 4
MARKOV_RANK = 256


class _Layer(nn.Module):
    def __init__(self, target: Target, intermediate_size: int) -> None:
        super().__init__()
        self.input_layernorm = Norm(target.hidden_size, target.norm_eps)
        self.self_attn = Attention(target, target.hidden_size, head_norms=True)
        self.post_attention_layernorm = Norm(target.hidden_size, target.norm_eps)
        self.mlp = Mlp(target.hidden_size, intermediate_size)


class DsparkHead(DraftHead):
    reduces_vocabulary = False
    reads_aux_states = True

    def __init__(self, target: Target, intermediate_size: int) -> None:
        super().__init__(target, intermediate_size)
        hidden, eps = target.hidden_size, target.norm_eps
        self.rank = min(MARKOV_RANK, hidden)
        self.mask_token = target.vocab_size - 1  # tokenizers put their reserved or rarest tokens last
        self.fc = linear(len(self.aux_layers(target)) * hidden, hidden)
        self.hidden_norm, self.norm = Norm(hidden, eps), Norm(hidden, eps)
        self.layer = _Layer(target, intermediate_size)
        # The layout has a row for each token in both Markov tables, which a short training would mostly never visit.
        # So they are learned as projections of the target's embedding and output layer, and multiplied out at the end.
        self.markov_in, self.markov_out = linear(hidden, self.rank), linear(self.rank, hidden, gain=0)
        self.confidence_weight = nn.Parameter(torch.zeros(1, hidden + self.rank))
        self.confidence_bias = nn.Parameter(torch.zeros(1))

    @torch.no_grad()
    def prepare(self, batch: Batch) -> None:
        embeddings, aux, hidden = self.examples(batch)
        self.layer.input_layernorm.fit(embeddings)
        self.markov_in.weight.copy_(bottleneck(embeddings, hidden, self.rank))
        self.markov_out.weight.copy_(regression(self.markov_in(embeddings), hidden))
        unexplained = hidden - self.markov_out(self.markov_in(embeddings))
        self.fc.weight.copy_(bottleneck(aux, unexplained, self.target.hidden_size))
        # The target's state gets in through attention alone. So the anchor starts by attending to the row before it,
        # whose values are the leading columns of `fc`: those that say most about what the Markov head misses.
        attention, context = self.layer.self_attn, self.hidden_norm(self.fc(aux))
        attention.look_one_back(self.layer.input_layernorm(embeddings), context)
        values = attention.kv_proj.weight.chunk(2)[1]
        values.copy_(torch.eye(*values.shape))
        inputs = torch.cat([context @ values.T, self.markov_in(embeddings)], dim=-1)
        weight = regression(inputs, hidden)[:, : len(values)]
        size = size_of(inputs[:, : len(values)] @ weight.T)
        attention.o_proj.weight.copy_(attention.for_each_query(weight, 1) / (attention.group * size))
        self.norm.weight.fill_(size)
        states = self._block(batch, batch.anchors[::3])[:, 0]
        self.markov_out.weight.copy_(regression(self.markov_in(embeddings[::3]), hidden[::3] - states))

    def guess(self, batch: Batch, vocabulary: DraftVocabulary, depth: int) -> list[Guesses]:
        # A block costs BLOCK_SIZE rows whatever is accepted, so training takes every other anchor.
        anchors = batch.anchors[::2] if self.training else batch.anchors
        block_states = self._block(batch, anchors)
        guesses = []
        inside = torch.arange(len(anchors), device=anchors.device)
        for step in range(BLOCK_SIZE if self.training else min(depth, BLOCK_SIZE)):
            states = block_states[:, step].index_select(0, inside)
            previous = self.markov_in(self.target.embed(batch.tokens[anchors[inside] + step]))
            evidence = torch.cat([states, previous.float()], dim=-1).detach()
            confidence = (evidence * self._confidence_projection()).sum(-1) + self.confidence_bias
            biased = states + self.markov_out(previous)
            guesses.append(judge(batch, vocabulary, anchors[inside], step, biased, confidence))
            inside = inside[guesses[-1].right & (batch.remaining[anchors[inside]] > step)]
            if not len(inside):
                break
        return guesses

    def _confidence_projection(self) -> Tensor:
        return self.confidence_weight * self.confidence_weight.numel() ** -0.5

    def _block(self, batch: Batch, anchors: Tensor) -> Tensor:
        """The states of each anchor's block: [anchors, BLOCK_SIZE, hidden]."""
        layer, device = self.layer, anchors.device
        rows = torch.arange(len(batch.tokens), device=device)
        context = layer.self_attn.keys(self.hidden_norm(self.fc(batch.features)), rows, batch.positions)
        tokens = torch.full((len(anchors), BLOCK_SIZE), self.mask_token, device=device)
        tokens[:, 0] = batch.tokens[anchors]
        owners = anchors.repeat_interleave(BLOCK_SIZE)
        positions = (batch.positions[anchors, None] + torch.arange(BLOCK_SIZE, device=device)).flatten()
        residual = self.target.embed(tokens.flatten())
        inputs = layer.input_layernorm(residual)
        block = layer.self_attn.keys(inputs, owners, positions)
        queries = layer.self_attn.queries(inputs, positions)
        residual = residual + layer.self_attn(queries, owners, batch, context, [block], sees_anchor=False)
        residual = residual + layer.mlp(layer.post_attention_layernorm(residual))
        return self.norm(residual).unflatten(0, (-1, BLOCK_SIZE))

    def export(self, token_ids: Tensor) -> tuple[dict[str, Any], dict[str, Tensor]]:
        target = self.target
        config = target.layer_config(self.intermediate_size) | {
            "architectures": ["Qwen3DSparkModel"],
            "model_type": "qwen3",
            "layer_types": ["full_attention"],
            "num_target_layers": target.layers,
            "target_layer_ids": [layer - 1 for layer in self.aux_layers(target)],  # the layers that output them
            "block_size": BLOCK_SIZE,
            "mask_token_id": self.mask_token,
            "num_anchors": 512,  # DeepSpec's trainer reads it, and its model refuses a config without
            "markov_rank": self.rank,
            "markov_head_type": "vanilla",
            "enable_confidence_head": True,
            "confidence_head_with_markov": True,
        }
        return config, unfused(self.layer, "layers.0.") | {
            "embed_tokens.weight": target.embedding,
            "lm_head.weight": target.output,
            "fc.weight": self.fc.weight,
            "hidden_norm.weight": self.hidden_norm.weight,
            "norm.weight": self.norm.weight,
            "markov_head.markov_w1.weight": target.embedding.float() @ self.markov_in.weight.T,
            "markov_head.markov_w2.weight": target.output.float() @ self.markov_out.weight,
            "confidence_head.proj.weight": self._confidence_projection(),
            "confidence_head.proj.bias": self.confidence_bias,
        }
