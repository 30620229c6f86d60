"""EAGLE-3: one layer that reads several of the target's residual streams, run once for each draft token."""

from collections.abc import Sequence

from torch import Tensor

from twostroke.engine.drafts.base import DraftRows
from twostroke.engine.drafts.spec import Eagle3Spec
from twostroke.engine.drafts.vocabulary import DraftVocabulary, embedding, offset_token_ids
from twostroke.engine.kv_cache.storage import CachedLayer, Caches
from twostroke.engine.models.layers import DecoderLayer
from twostroke.engine.models.transformer import Transformer
from twostroke.engine.models.weight_loader import WeightLoader
from twostroke.engine.models.workspace import Workspace
from twostroke.kernels.interface import Rows


class Eagle3:
    kind = "eagle3"
    shifted = True
    lazy = False
    block = 1

    def __init__(self, load: WeightLoader, spec: Eagle3Spec, target: Transformer) -> None:
        self.kernels, self.spec, self.aux_layers = load.kernels, spec, spec.aux_layers
        self.feature_width = len(spec.aux_layers) * target.hidden_size
        self.embedding = embedding(load, "embed_tokens.weight", target)
        self.feature_norm = load.norm("input_norm", self.feature_width) if spec.norm_before_fc else None
        self.aux_norms = [
            load.norm(f"fc_norm.{i}", target.hidden_size) for i in range(len(spec.aux_layers)) if spec.fc_norm
        ]
        self.projection = load.whole("fc", spec.hidden, self.feature_width)
        prefix = "midlayer." if load.weights.names("midlayer.") else "layers.0."
        self.hidden_norm = load.norm(f"{prefix}hidden_norm")
        # Position 0 has no features before it, so its entry is masked.
        self.layer = DecoderLayer(load, prefix, spec.layers[0], first_key=1, inputs=2 * spec.hidden)
        self.norm = load.norm("norm")
        self.vocabulary = DraftVocabulary(load, "lm_head.weight", offset_token_ids(load, spec.vocab, target), target)

    @property
    def cached_layers(self) -> Sequence[CachedLayer]:
        return self.layer.attention.cached_layers

    def extend(self, rows: Rows, features: Tensor, caches: Caches, work: Workspace) -> None:
        x = work.take("residual", len(rows), self.spec.hidden)
        self._project(features, x, work)
        self._write(x, rows, caches, work)

    def propose(self, rows: DraftRows, depth: int, caches: Caches, work: Workspace) -> None:
        kernels, batch = self.kernels, rows.lay_out(work, depth, caches)
        chain = work.take("draft chain", len(rows.last_features), self.spec.hidden)
        x = work.take("residual", len(batch), self.spec.hidden)
        if depth:
            kernels.gather(chain, rows.slots, x)
        else:
            features = work.take("draft features", len(batch), self.feature_width)
            kernels.gather(rows.last_features, rows.slots, features)
            self._project(features, x, work)
        queries = self._write(x, batch, caches, work)
        if self.spec.norm_before_residual:
            kernels.norm(x, self.hidden_norm, x)
        self.layer.finish(queries, x, batch, caches, work)
        hidden = work.take("draft hidden", len(batch), self.spec.hidden)
        kernels.norm(x, self.norm, hidden)
        kernels.scatter(hidden if self.spec.feeds_normed else x, rows.slots, chain)
        self.vocabulary.propose(hidden if self.spec.scores_normed else x, batch, rows, work)

    def _project(self, features: Tensor, out: Tensor, work: Workspace) -> None:
        if self.aux_norms:
            normed, count = work.take("normed features", len(features), self.feature_width), len(self.aux_layers)
            for aux, norm, result in zip(features.chunk(count, 1), self.aux_norms, normed.chunk(count, 1), strict=True):
                self.kernels.norm(aux, norm, result)
            features = normed
        self.kernels.linear(features, self.projection, out, self.feature_norm)

    def _write(self, x: Tensor, rows: Rows, caches: Caches, work: Workspace) -> Tensor:
        joined = work.take("draft input", len(rows), 2 * self.spec.hidden)
        left, right = joined.chunk(2, dim=1)
        self.kernels.gather(self.embedding, rows.tokens, left)
        self.kernels.norm(left, self.layer.attention_norm, left)
        self.kernels.norm(x, self.hidden_norm, right)
        return self.layer.attention.write(joined, None, rows, caches, work)
