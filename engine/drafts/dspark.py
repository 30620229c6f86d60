"""DSpark: one pass over a block of masks gives every position's logits, and a Markov head then chooses left to right.

The context's KV comes straight from the target's features. The block's own KV is scratch, written to the positions
from the slot's length on, where `extend` later overwrites it.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from twostroke.engine.drafts.base import DraftRows
from twostroke.engine.drafts.markov import MarkovHead
from twostroke.engine.drafts.spec import DsparkSpec
from twostroke.engine.drafts.vocabulary import DraftVocabulary, embedding, offset_token_ids
from twostroke.engine.kv_cache.storage import CachedLayer, Caches
from twostroke.engine.models.compressed_attention import CompressedAttention
from twostroke.engine.models.layers import DecoderLayer
from twostroke.engine.models.spec import StreamsSpec
from twostroke.engine.models.streams import Connection, StreamLayer
from twostroke.engine.models.transformer import Transformer
from twostroke.engine.models.weight_loader import WeightLoader
from twostroke.engine.models.workspace import Workspace
from twostroke.kernels.interface import Rows


class Dspark:
    kind = "dspark"
    shifted = False
    lazy = False

    def __init__(self, load: WeightLoader, spec: DsparkSpec, target: Transformer) -> None:
        self.kernels, self.spec, self.aux_layers, self.block = load.kernels, spec, spec.aux_layers, spec.block
        self.feature_width = len(spec.aux_layers) * target.hidden_size
        self.embedding = embedding(load, f"{spec.prefix}embed_tokens.weight", target)
        self.layers = self._load_layers(load)
        last = spec.prefix and f"{spec.prefix}{len(spec.layers) - 1}."  # a checkpoint's own keeps its heads there
        self.norm = load.norm(f"{last}norm")
        self.vocabulary = DraftVocabulary(
            load, f"{last}lm_head.weight", offset_token_ids(load, spec.vocab, target), target
        )
        self.markov = MarkovHead(load, last, spec, self.vocabulary, target.vocab_size) if spec.markov_rank else None
        inputs, name = spec.hidden + spec.markov_rank * spec.confidence_with_markov, f"{last}confidence_head.proj"
        self.confidence = load.whole(name, 1, inputs, bias=not spec.prefix) if spec.confidence else None

    def _load_layers(self, load: WeightLoader) -> Sequence[DecoderLayer]:
        self.projection = load.whole("fc", self.spec.hidden, self.feature_width)
        self.context_norm = load.norm("hidden_norm")
        return [DecoderLayer(load, f"layers.{index}.", layer) for index, layer in enumerate(self.spec.layers)]

    @property
    def cached_layers(self) -> Sequence[CachedLayer]:
        return [each for layer in self.layers for each in layer.attention.cached_layers]

    def extend(self, rows: Rows, features: Tensor, caches: Caches, work: Workspace) -> None:
        context = work.take("residual", len(rows), self.spec.hidden)
        self.kernels.linear(features, self.projection, context)
        for layer in self.layers:
            write = layer.attention.keep if isinstance(layer.attention, CompressedAttention) else layer.attention.write
            write(context, self.context_norm, rows, caches, work)

    def propose(self, rows: DraftRows, depth: int, caches: Caches, work: Workspace) -> None:
        kernels, spec, count = self.kernels, self.spec, len(rows.slots)
        if depth >= spec.most_drafts:
            raise ValueError(f"a block of {spec.block} gives no more than {spec.most_drafts} drafts")
        block_hidden = work.take("block hidden", work.rows, spec.hidden)
        block_logits = work.take("block logits", work.rows, self.vocabulary.size, torch.float32)
        block_starts = work.column("block starts", len(rows.last_features))  # by slot
        if depth == 0:
            used = count * spec.block
            block = self._lay_out_block(rows, block_starts, caches, work)
            self.vocabulary.output.forward(
                self._run_block(block, caches, work, block_hidden[:used]), block_logits[:used]
            )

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

    def _run_block(self, block: Rows, caches: Caches, work: Workspace, hidden: Tensor) -> Tensor:
        """Write the states that the small heads read to `hidden`, and give those for the output layer."""
        x = work.take("residual", len(block), self.spec.hidden)
        self.kernels.gather(self.embedding, block.tokens, x)
        for layer in self.layers:
            layer.forward(x, block, caches, work)
        self.kernels.norm(x, self.norm, hidden)
        return hidden

    def _lay_out_block(self, rows: DraftRows, block_starts: Tensor, caches: Caches, work: Workspace) -> Rows:
        count, size = len(rows.slots), self.block
        last, horizons = rows.state.tokens.shape[1] - 1, work.column("block horizons", count * size)
        # A slot may end before the block does. Such rows are past the context's end, and nobody verifies them.
        block = rows.lay_out_runs(work, size, caches, lambda lengths: work.counting[:size].minimum(last - lengths))

        def mask() -> None:
            block_starts[rows.slots] = block.starts[:count]
            block.tokens.view(count, size)[:, 1:].fill_(self.spec.mask_token)
            horizons.view(count, size).copy_(block.positions.view(count, size)[:, -1:])

        self.kernels.call(mask)
        return replace(block, horizons=horizons)


class StreamDspark(Dspark):
    """DeepSeek-V4's own, which is made of that model's layers."""

    def _load_layers(self, load: WeightLoader) -> Sequence[DecoderLayer]:
        layers, prefix = self.spec.layers, self.spec.prefix
        assert isinstance(layers[0].residual, StreamsSpec)
        self.projection = load.whole(f"{prefix}0.main_proj", self.spec.hidden, self.feature_width)
        self.context_norm = load.norm(f"{prefix}0.main_norm")
        self.merge = Connection(load, f"{prefix}{len(layers) - 1}.hc_head", layers[0].residual, writes=False)
        return [StreamLayer(load, f"{prefix}{index}.", layer) for index, layer in enumerate(layers)]

    def _run_block(self, block: Rows, caches: Caches, work: Workspace, hidden: Tensor) -> Tensor:
        x, normed = (
            self.merge.spread(self.embedding, block.tokens, work),
            work.take("residual", len(block), self.spec.hidden),
        )
        for layer in self.layers:
            layer.forward(x, block, caches, work)
        self.merge.read(x, work, hidden)
        self.kernels.norm(hidden, self.norm, normed)
        return normed


def _locate(block_starts: Tensor, slots: Tensor, offset: int, index: Tensor) -> None:
    torch.add(block_starts[slots], offset, out=index)


def _squash(score: Tensor, probability: Tensor) -> None:
    torch.sigmoid(score, out=probability)
