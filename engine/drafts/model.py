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
from twostroke.engine.kv_cache.storage import CachedLayer, LayerCache, lay_out
from twostroke.engine.models.layers import DecoderLayer, OutputLayer
from twostroke.engine.models.transformer import Transformer, table_names
from twostroke.engine.models.weight_loader import WeightLoader
from twostroke.engine.models.workspace import Workspace
from twostroke.kernels.interface import LENGTH, Rows


class DraftModel:
    kind = "model"
    aux_layers: tuple[int, ...] = ()
    shifted = False
    lazy = True
    block = 2  # the first depth also runs the token before, which has no KV if it was the last of the drafts

    def __init__(self, load: WeightLoader, spec: ModelSpec, target: Transformer) -> None:
        self.kernels, self.feature_width, self.hidden_size = load.kernels, target.hidden_size, spec.hidden
        embedding, output = table_names(load.weights, spec.tied)
        table = load.weights.take(embedding, spec.table_rows, spec.hidden)
        lacking = target.vocab_size - spec.table_rows  # one family's models may pad their tables differently
        self.embedding = (pad(table, (0, 0, 0, lacking)) if lacking > 0 else table).to(load.kernels.device)
        self.layers = [DecoderLayer(load, f"model.layers.{index}.", layer) for index, layer in enumerate(spec.layers)]
        self.norm = load.norm("model.norm")
        layer = OutputLayer(
            load, "lm_head", spec.vocab, lambda: load.weights.matrix(output, spec.table_rows, spec.hidden)[: spec.vocab]
        )
        self.vocabulary = DraftVocabulary(load, layer, torch.arange(spec.vocab), target)

    @property
    def cached_layers(self) -> Sequence[CachedLayer]:
        return [layer.attention for layer in self.layers]

    def extend(self, rows: Rows, features: Tensor, caches: Sequence[LayerCache], work: Workspace) -> None:
        self.layers[-1].write(self._run(self.layers[:-1], rows, caches, work), rows, caches[-1], work)

    def propose(self, rows: DraftRows, depth: int, caches: Sequence[LayerCache], work: Workspace) -> None:
        kernels, count = self.kernels, len(rows.slots)
        hidden = work.take("draft hidden", count, self.hidden_size)
        if depth == 0:
            x = self._run(self.layers, self._lay_out_pairs(rows, caches, work), caches, work)
            kernels.norm(x[1::2], self.norm, hidden)
        batch = rows.lay_out(work, depth, caches)
        if depth > 0:
            kernels.norm(self._run(self.layers, batch, caches, work), self.norm, hidden)
        self.vocabulary.propose(hidden, batch, rows, work)

    def _run(self, layers: list[DecoderLayer], rows: Rows, caches: Sequence[LayerCache], work: Workspace) -> Tensor:
        x = work.take("residual", len(rows), self.hidden_size)
        self.kernels.gather(self.embedding, rows.tokens, x)
        for layer, cache in zip(layers, caches, strict=False):
            layer.forward(x, rows, cache, work)
        return x

    def _lay_out_pairs(self, rows: DraftRows, caches: Sequence[LayerCache], work: Workspace) -> Rows:
        count, names = len(rows.slots), ("slots", "offsets", "positions", "tokens")
        slots, offsets, positions, tokens = (work.column(f"pair {name}", 2 * count) for name in names)
        starts = work.column("pair starts", count + 1)

        def spread() -> None:
            torch.mul(work.counting[: count + 1], 2, out=starts)
            slots.view(count, 2).copy_(rows.slots[:, None])
            offsets[::2] = -rows.state.fields[rows.slots, LENGTH].clamp(max=1)  # a padding slot has no token before

        pairs = Rows(
            rows.state, slots, starts, 2, positions, positions, tokens, caches[0].table.slot_mapping[: 2 * count]
        )
        self.kernels.call(spread)
        lay_out(self.kernels, pairs, offsets, caches)
        return pairs
