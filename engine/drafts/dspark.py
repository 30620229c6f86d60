"""DSpark: one pass over a block of masks gives every position's logits, and a Markov head then chooses left to right.

The context's KV comes straight from the target's features. The block's own KV is scratch, written to the positions
from the slot's length on, where `extend` later overwrites it.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from twostroke.engine.drafts.base import DraftRows
from twostroke.engine.drafts.markov import MarkovHead
from twostroke.engine.drafts.spec import DsparkSpec
from twostroke.engine.drafts.vocabulary import DraftVocabulary, embedding, offset_token_ids
from twostroke.engine.kv_cache.storage import CachedLayer, LayerCache, lay_out
from twostroke.engine.models.layers import DecoderLayer
from twostroke.engine.models.transformer import Transformer
from twostroke.engine.models.weight_loader import WeightLoader
from twostroke.engine.models.workspace import Workspace
from twostroke.kernels.interface import LENGTH, Rows


class Dspark:
    kind = "dspark"
    shifted = False
    lazy = False

    def __init__(self, load: WeightLoader, spec: DsparkSpec, target: Transformer) -> None:
        self.kernels, self.spec, self.aux_layers, self.block = load.kernels, spec, spec.aux_layers, spec.block
        self.feature_width = len(spec.aux_layers) * target.hidden_size
        self.embedding = embedding(load, "embed_tokens.weight", target)
        self.projection = load.whole("fc", spec.hidden, self.feature_width)
        self.context_norm = load.norm("hidden_norm")
        self.layers = [DecoderLayer(load, f"layers.{index}.", layer) for index, layer in enumerate(spec.layers)]
        self.norm = load.norm("norm")
        self.vocabulary = DraftVocabulary(load, "lm_head.weight", offset_token_ids(load, spec.vocab, target), target)
        self.markov = MarkovHead(load, spec, self.vocabulary, target.vocab_size) if spec.markov_rank else None
        inputs = spec.hidden + spec.markov_rank * spec.confidence_with_markov
        self.confidence = load.whole("confidence_head.proj", 1, inputs, bias=True) if spec.confidence else None

    @property
    def cached_layers(self) -> Sequence[CachedLayer]:
        return [layer.attention for layer in self.layers]

    def extend(self, rows: Rows, features: Tensor, caches: Sequence[LayerCache], work: Workspace) -> None:
        context = work.take("residual", len(rows), self.spec.hidden)
        self.kernels.linear(features, self.projection, context)
        for layer, cache in zip(self.layers, caches, strict=True):
            layer.attention.write(context, self.context_norm, rows, cache, work)

    def propose(self, rows: DraftRows, depth: int, caches: Sequence[LayerCache], work: Workspace) -> None:
        kernels, spec, count = self.kernels, self.spec, len(rows.slots)
        if depth >= spec.most_drafts:
            raise ValueError(f"a block of {spec.block} gives no more than {spec.most_drafts} drafts")
        block_hidden = work.take("block hidden", work.rows, spec.hidden)
        block_logits = work.take("block logits", work.rows, self.vocabulary.size, torch.float32)
        block_starts = work.column("block starts", len(rows.last_features))  # by slot
        if depth == 0:
            used = count * spec.block
            self._run_block(self._lay_out_block(rows, block_starts, caches, work), caches, work, block_hidden[:used])
            self.vocabulary.output.forward(block_hidden[:used], block_logits[:used])

        batch, index = rows.lay_out(work, depth, caches), work.column("block index", count)
        kernels.call(partial(_locate, block_starts, rows.slots, depth + (not spec.from_anchor), index))
        logits = self.vocabulary.logits(count, work)
        joined = work.take("draft input", count, spec.hidden + spec.markov_rank)
        kernels.gather(block_logits, index, logits)
        kernels.gather(block_hidden, index, joined[:, : spec.hidden])
        if self.markov:
            kernels.gather(self.markov.table, batch.tokens, joined[:, spec.hidden :])
            self.markov.add_bias(joined, logits, rows, depth, work)
        self.vocabulary.choose(logits, batch, rows, work)
        if self.confidence:
            score = work.take("confidence", count, 1, torch.float32)
            kernels.linear(joined[:, : self.confidence.inputs], self.confidence, score)
            kernels.call(partial(_squash, score[:, 0], rows.confidence))

    def _run_block(self, block: Rows, caches: Sequence[LayerCache], work: Workspace, hidden: Tensor) -> None:
        x = work.take("residual", len(block), self.spec.hidden)
        self.kernels.gather(self.embedding, block.tokens, x)
        for layer, cache in zip(self.layers, caches, strict=True):
            layer.forward(x, block, cache, work)
        self.kernels.norm(x, self.norm, hidden)

    def _lay_out_block(
        self, rows: DraftRows, block_starts: Tensor, caches: Sequence[LayerCache], work: Workspace
    ) -> Rows:
        count, size = len(rows.slots), self.block
        names = "slots", "offsets", "positions", "horizons", "tokens"
        slots, offsets, positions, horizons, tokens = (work.column(f"block {name}", count * size) for name in names)
        slot_mapping = caches[0].table.slot_mapping[: count * size]
        starts = work.column("block requests", count + 1)

        def spread() -> None:
            torch.mul(work.counting[: count + 1], size, out=starts)
            block_starts[rows.slots] = starts[:count]
            slots.view(count, size).copy_(rows.slots[:, None])
            # A slot may end before the block does. Such rows are past the context's end, and nobody verifies them.
            room = rows.state.tokens.shape[1] - 1 - rows.state.fields[rows.slots, LENGTH]
            torch.minimum(work.counting[:size], room[:, None], out=offsets.view(count, size))

        def mask() -> None:
            tokens.view(count, size)[:, 1:].fill_(self.spec.mask_token)
            horizons.view(count, size).copy_(positions.view(count, size)[:, -1:])

        block = Rows(rows.state, slots, starts, size, positions, horizons, tokens, slot_mapping)
        self.kernels.call(spread)
        lay_out(self.kernels, block, offsets, caches)
        self.kernels.call(mask)
        return block


def _locate(block_starts: Tensor, slots: Tensor, offset: int, index: Tensor) -> None:
    torch.add(block_starts[slots], offset, out=index)


def _squash(score: Tensor, probability: Tensor) -> None:
    torch.sigmoid(score, out=probability)
