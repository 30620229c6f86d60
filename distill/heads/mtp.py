"""A DeepSeek-style multi-token prediction layer, in twostroke's own head format."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from twostroke.distill.batches import Batch
from twostroke.distill.heads.base import DraftVocabulary
from twostroke.distill.heads.chain import ChainHead
from twostroke.distill.heads.fitting import regression, size_of
from twostroke.distill.heads.induction import wire_copy, wire_lookup
from twostroke.distill.heads.layers import Norm, linear, unfused
from twostroke.distill.heads.recall import RecallBonus, matches
from twostroke.distill.target import Target
from twostroke.engine.drafts.layouts import HEAD_FORMAT, HEAD_VERSION


class MtpHead(ChainHead):
    newer_tensors = ("recall.gate.weight", "recall.bias")

    def __init__(self, target: Target, intermediate_size: int) -> None:
        hidden, eps = target.hidden_size, target.norm_eps
        super().__init__(target, intermediate_size, hidden)
        self.enorm, self.hnorm, self.input_layernorm = Norm(hidden, eps), Norm(hidden, eps), Norm(hidden, eps)
        self.eh_proj = linear(2 * hidden, hidden)
        self.shared_head = nn.ModuleDict({"norm": Norm(hidden, eps)})
        self.recall = RecallBonus(hidden)

    @torch.no_grad()
    def prepare(self, batch: Batch) -> None:
        embeddings, previous, hidden = self.examples(batch)
        self.hnorm.fit(previous)
        self.enorm.fit(embeddings)
        inputs = torch.cat([self.enorm(embeddings), self.hnorm(previous)], dim=-1)
        weight = regression(inputs, hidden)
        size = size_of(inputs @ weight.T)
        self.eh_proj.weight.copy_(weight / size)
        self.shared_head["norm"].get_parameter("weight").fill_(size)
        before = self.enorm(self.target.embed(batch.tokens[batch.anchors - 1]))
        wire_lookup(self.target, self.self_attn, self.eh_proj.weight, batch, before, self.hnorm(previous))
        wire_copy(self.target, self.self_attn, batch, self.input_layernorm(self.eh_proj(inputs)), size)

    def enter(self, embeddings: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
        residual = self.eh_proj(torch.cat([self.enorm(embeddings), self.hnorm(previous)], dim=-1))
        return residual, self.input_layernorm(residual)

    def leave(self, residual: Tensor) -> tuple[Tensor, Tensor]:
        states = self.shared_head["norm"](residual)
        return states, states

    def scorer(self, batch: Batch, vocabulary: DraftVocabulary) -> Callable[[Tensor, Tensor], Tensor]:
        found = matches(batch, vocabulary.ids, self.target.vocab_size)
        return lambda rows, states: self.recall(states, vocabulary, found[rows])

    def served_vocabulary(self, token_ids: Tensor, batch: Batch) -> DraftVocabulary:
        token_ids = token_ids.to(batch.tokens.device)
        vocabulary = DraftVocabulary.of(self.target, torch.cat([token_ids, batch.tokens]).unique())
        return replace(vocabulary, only_recalled=~torch.isin(vocabulary.ids, token_ids))

    def export(self, token_ids: Tensor) -> tuple[dict[str, Any], dict[str, Tensor]]:
        config = {
            "format": HEAD_FORMAT,
            "version": HEAD_VERSION,
            "kind": "mtp",
            "intermediate_size": self.intermediate_size,
            "draft_vocab_size": len(token_ids),
            "recall": True,
        }
        return config, unfused(self) | {"draft_token_ids": token_ids.int()}
