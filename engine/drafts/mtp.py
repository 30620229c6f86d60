"""A DeepSeek-style multi-token prediction layer, run once for each draft token."""

from collections.abc import Sequence

import torch
from torch import Tensor

from twostroke.engine.drafts.base import DraftRows
from twostroke.engine.drafts.spec import MtpSpec
from twostroke.engine.drafts.vocabulary import DraftVocabulary, RecallingVocabulary, embedding
from twostroke.engine.kv_cache.storage import CachedLayer, Caches
from twostroke.engine.models.indexer import selection
from twostroke.engine.models.layers import DecoderLayer
from twostroke.engine.models.mla import MLAAttention
from twostroke.engine.models.transformer import Transformer
from twostroke.engine.models.weight_loader import WeightLoader
from twostroke.engine.models.workspace import Workspace
from twostroke.kernels.interface import Rows


class Mtp:
    kind = "mtp"
    aux_layers: tuple[int, ...] = ()
    shifted = True
    lazy = False
    block = 1

    def __init__(self, load: WeightLoader, spec: MtpSpec, target: Transformer) -> None:
        self.kernels, prefix, names = load.kernels, spec.prefix, spec.names
        self.feature_width, self._shares_selection = spec.hidden, spec.shares_selection
        self.embedding = embedding(load, f"{prefix}embed_tokens.weight", target)
        self.embedding_norm = load.norm(prefix + names.embedding_norm)
        self.hidden_norm = load.norm(prefix + names.hidden_norm)
        self.projection = load.whole(prefix + names.projection, spec.hidden, 2 * spec.hidden)
        # Position 0 has no hidden state before it, so its entry is masked.
        self.layer = DecoderLayer(load, prefix + names.layer, spec.layers[0], first_key=1)
        self.norm = load.norm(prefix + names.norm)
        token_ids = torch.arange(spec.vocab) if prefix else load.weights.take("draft_token_ids", spec.vocab)
        kind = RecallingVocabulary if spec.recall else DraftVocabulary
        self.vocabulary = kind(load, f"{prefix}shared_head.head.weight", token_ids, target)

    @property
    def cached_layers(self) -> Sequence[CachedLayer]:
        return self.layer.attention.cached_layers

    def extend(self, rows: Rows, features: Tensor, caches: Caches, work: Workspace) -> None:
        self._write(self._combine(rows, features, work), rows, caches, work, select=False)

    def propose(self, rows: DraftRows, depth: int, caches: Caches, work: Workspace) -> None:
        batch = rows.lay_out(work, depth, caches)
        chain = work.take("draft chain", len(rows.last_features), self.feature_width)
        hidden = work.take("draft hidden", len(batch), self.feature_width)
        self.kernels.gather(chain if depth else rows.last_features, rows.slots, hidden)
        x = self._combine(batch, hidden, work)
        queries = self._write(x, batch, caches, work, select=not (depth and self._shares_selection))
        if self._shares_selection:
            self._share_selection(rows, depth, work)
        self.layer.finish(queries, x, batch, caches, work)
        self.kernels.norm(x, self.norm, hidden)
        self.kernels.scatter(hidden, rows.slots, chain)
        self.vocabulary.propose(hidden, batch, rows, work)

    def _write(self, x: Tensor, rows: Rows, caches: Caches, work: Workspace, select: bool) -> Tensor:
        if isinstance(attention := self.layer.attention, MLAAttention):
            return attention.write(x, self.layer.attention_norm, rows, caches, work, select)
        return self.layer.write(x, rows, caches, work)

    def _share_selection(self, rows: DraftRows, depth: int, work: Workspace) -> None:
        """The kernels move rows of floats, so the positions go as those bits."""
        assert isinstance(self.layer.attention, MLAAttention)
        selected = selection(work, len(rows.slots), self.layer.attention.top).view(torch.float32)
        first = work.take("first selection", len(rows.last_features), selected.shape[1], torch.float32)
        if depth:
            self.kernels.gather(first, rows.slots, selected)
        else:
            self.kernels.scatter(selected, rows.slots, first)

    def _combine(self, rows: Rows, hidden: Tensor, work: Workspace) -> Tensor:
        joined = work.take("draft input", len(rows), 2 * self.feature_width)
        left, right = joined.chunk(2, dim=1)
        self.kernels.gather(self.embedding, rows.tokens, left)
        self.kernels.norm(left, self.embedding_norm, left)
        self.kernels.norm(hidden, self.hidden_norm, right)
        x = work.take("residual", len(rows), self.feature_width)
        self.kernels.linear(joined, self.projection, x)
        return x
