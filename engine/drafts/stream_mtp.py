"""DeepSeek-V4's MTP layer, which goes on from the target's residual streams before they are merged."""

from collections.abc import Sequence

import torch
from torch import Tensor

from twostroke.engine.drafts.base import DraftRows
from twostroke.engine.drafts.spec import MtpSpec
from twostroke.engine.drafts.vocabulary import DraftVocabulary, embedding
from twostroke.engine.kv_cache.storage import CachedLayer, Caches
from twostroke.engine.models.spec import StreamsSpec
from twostroke.engine.models.streams import Connection, StreamLayer
from twostroke.engine.models.transformer import Transformer
from twostroke.engine.models.weight_loader import WeightLoader
from twostroke.engine.models.workspace import Workspace
from twostroke.kernels.interface import Rows


class StreamMtp:
    kind = "mtp"
    shifted = True
    lazy = False
    block = 1

    def __init__(self, load: WeightLoader, spec: MtpSpec, streams: StreamsSpec, target: Transformer) -> None:
        self.kernels, self.hidden, prefix = load.kernels, spec.hidden, spec.prefix
        self.aux_layers: tuple[int, ...] = (len(target.layers),)
        self.feature_width = streams.count * spec.hidden
        self.embedding = embedding(load, f"{prefix}embed_tokens.weight", target)
        self.embedding_norm, self.hidden_norm = load.norm(f"{prefix}enorm"), load.norm(f"{prefix}hnorm")
        self.of_embedding = load.whole(f"{prefix}e_proj", spec.hidden, spec.hidden)
        self.of_stream = load.whole(f"{prefix}h_proj", spec.hidden, spec.hidden)
        # Position 0 has no streams before it, so its entry is masked.
        self.layer = StreamLayer(load, prefix, spec.layers[0], first_key=1)
        self.merge, self.norm = Connection(load, f"{prefix}hc_head", streams, writes=False), load.norm(f"{prefix}norm")
        self.vocabulary = DraftVocabulary(load, f"{prefix}head.weight", torch.arange(spec.vocab), target)

    @property
    def cached_layers(self) -> Sequence[CachedLayer]:
        return self.layer.attention.cached_layers

    def extend(self, rows: Rows, features: Tensor, caches: Caches, work: Workspace) -> None:
        self.layer.write(self._combine(rows, features, work), rows, caches, work)

    def propose(self, rows: DraftRows, depth: int, caches: Caches, work: Workspace) -> None:
        batch = rows.lay_out(work, depth, caches)
        chain = work.take("draft chain", len(rows.last_features), self.feature_width)
        features = work.take("draft features", len(batch), self.feature_width)
        self.kernels.gather(chain if depth else rows.last_features, rows.slots, features)
        x, hidden = self._combine(batch, features, work), work.take("draft hidden", len(batch), self.hidden)
        self.layer.forward(x, batch, caches, work)
        self.kernels.scatter(x[:, : self.feature_width], rows.slots, chain)
        self.merge.read(x, work, hidden)
        self.kernels.norm(hidden, self.norm, hidden)
        self.vocabulary.propose(hidden, batch, rows, work)

    def _combine(self, rows: Rows, features: Tensor, work: Workspace) -> Tensor:
        """All streams go through their projection in one GEMM, so that it is read once."""
        count, kernels = len(rows), self.kernels
        embedded, shared = (work.take(name, count, self.hidden) for name in ("draft embedding", "draft input"))
        projected, x = (
            work.take("projected streams", count, self.feature_width),
            self.merge.buffer("streams", count, work),
        )
        kernels.gather(self.embedding, rows.tokens, embedded)
        kernels.linear(embedded, self.of_embedding, shared, self.embedding_norm)
        kernels.linear(
            features.view(-1, self.hidden), self.of_stream, projected.view(-1, self.hidden), self.hidden_norm
        )
        work.copy(projected, x[:, : self.feature_width])
        for stream in x[:, : self.feature_width].split(self.hidden, dim=1):
            work.add(shared, stream)
        return x
