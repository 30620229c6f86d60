"""A DeepSeek-style multi-token prediction layer, run once for each draft token."""

from dataclasses import replace

import torch
from torch import Tensor

from twostroke.engine.drafts.base import DraftRows
from twostroke.engine.models.layers import DecoderLayer, Loader
from twostroke.engine.models.llama import Llama
from twostroke.engine.weights import Weights
from twostroke.engine.workspace import Workspace
from twostroke.kernels.interface import Proposal, Rows


class Mtp:
    kind = "mtp"
    taps: tuple[int, ...] = ()
    shifted = True
    block = 1

    def __init__(self, load: Loader, target: Llama, target_weights: Weights) -> None:
        self.kernels, self.embedding = load.kernels, target.embedding
        self.feature_width = hidden = target.hidden_size
        self.embedding_norm, self.hidden_norm = load.norm("enorm"), load.norm("hnorm")
        self.projection = load.kernels.matrix(load.weights.take("eh_proj.weight", hidden, 2 * hidden))
        # Position 0 has no hidden state before it, so its entry is masked.
        self.layer = DecoderLayer(load, "", replace(target.heads, first_key=1), load.config["intermediate_size"])
        self.norm = load.norm("shared_head.norm")
        token_ids = load.weights.take("draft_token_ids", load.config["draft_vocab_size"])
        if "shared_head.head.weight" in load.weights:
            output = load.weights.take("shared_head.head.weight", len(token_ids), hidden)
        else:
            output = target_weights.take(target.output_name, target.vocab_size, hidden)[token_ids]
        self.output = load.kernels.matrix(output)
        self.token_ids = token_ids.to(load.kernels.device, torch.int32, copy=True)

    def make_caches(self, pages: int) -> list[Tensor]:
        return [self.layer.make_cache(pages)]

    def absorb(self, rows: Rows, features: Tensor, caches: list[Tensor], work: Workspace) -> None:
        self.layer.write_kv(self._combine(rows, features, work), rows, caches[0], work)

    def propose(self, rows: DraftRows, depth: int, caches: list[Tensor], work: Workspace) -> None:
        kernels, count = self.kernels, len(rows.slots)
        batch = rows.lay_out(work, depth)
        chain = work.take("draft chain", len(rows.last_features), self.feature_width)
        hidden = work.take("draft hidden", count, self.feature_width)
        kernels.gather(chain if depth else rows.last_features, rows.slots, hidden)
        x = self._combine(batch, hidden, work)
        self.layer.forward(x, batch, caches[0], work)
        kernels.norm(x, self.norm, hidden)
        kernels.scatter(hidden, rows.slots, chain)
        logits = work.take("draft logits", count, self.output.outputs, torch.float32)
        kernels.linear(hidden, self.output, logits)
        chosen = work.column("draft chosen", count)
        kernels.sample(logits, batch, work.counting[:count], chosen, Proposal(self.token_ids, rows.confidence))

    def _combine(self, rows: Rows, hidden: Tensor, work: Workspace) -> Tensor:
        joined = work.take("draft input", len(rows), 2 * self.feature_width)
        left, right = joined.chunk(2, dim=1)
        self.kernels.gather(self.embedding, rows.tokens, left)
        self.kernels.norm(left, self.embedding_norm, left)
        self.kernels.norm(hidden, self.hidden_norm, right)
        x = work.take("residual", len(rows), self.feature_width)
        self.kernels.linear(joined, self.projection, x)
        return x
