"""A smaller language model with the target's vocabulary, run once for each draft token.

It reads nothing of the target's but the tokens, so its KV can be written late: see `engine/runner/catch_up.py`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from twostroke.engine.drafts.base import DraftRows
from twostroke.engine.drafts.spec import ModelSpec
from twostroke.engine.drafts.vocabulary import DraftVocabulary
from twostroke.engine.kv_cache.storage import CachedLayer, Caches
from twostroke.engine.models.decoder import Decoder
from twostroke.engine.models.output_layer import OutputLayer
from twostroke.engine.models.transformer import Transformer, table_names
from twostroke.engine.models.weight_loader import WeightLoader
from twostroke.engine.models.workspace import Workspace
from twostroke.kernels.interface import Rows


class DraftModel:
    kind = "model"
    aux_layers: tuple[int, ...] = ()
    shifted = False
    lazy = True
    block = 2  # the first depth also runs the token before, which has no KV if it was the last of the drafts

    def __init__(self, load: WeightLoader, spec: ModelSpec, target: Transformer) -> None:
        self.kernels, self.feature_width, own = load.kernels, target.hidden_size, spec.architecture
        embedding, output = table_names(load.weights, own.tied)
        table = load.weights.take(embedding, own.vocab, spec.hidden)
        lacking = target.vocab_size - own.vocab  # one family's models may pad their tables differently
        self.decoder = Decoder(
            load, own, (pad(table, (0, 0, 0, lacking)) if lacking > 0 else table).to(load.kernels.device)
        )
        layer = OutputLayer(
            load,
            "lm_head",
            spec.vocab,
            lambda: load.weights.matrix(output, own.vocab, spec.hidden)[: spec.vocab],
            cap=own.logit_cap,
        )
        self.vocabulary = DraftVocabulary(load, layer, torch.arange(spec.vocab), target)

    @property
    def cached_layers(self) -> Sequence[CachedLayer]:
        return self.decoder.cached_layers

    def extend(self, rows: Rows, features: Tensor, caches: Caches, work: Workspace) -> None:
        self.decoder.write_kv(rows, caches, work)

    def propose(self, rows: DraftRows, depth: int, caches: Caches, work: Workspace) -> None:
        hidden = work.take("draft hidden", len(rows.slots) * (1 if depth else 2), self.decoder.hidden_size)
        if depth == 0:
            self.decoder.forward(rows.lay_out_runs(work, 2, caches, _pair_offsets), caches, work, hidden, {})
        batch = rows.lay_out(work, depth, caches)
        if depth > 0:
            self.decoder.forward(batch, caches, work, hidden, {})
        self.vocabulary.propose(hidden if depth else hidden[1::2], batch, rows, work)


def _pair_offsets(lengths: Tensor) -> Tensor:
    return pad(-lengths.clamp(max=1), (0, 1))  # a padding slot has no token before
