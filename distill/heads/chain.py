"""Heads that draft one token at a time, each from their own output for the one before."""

from abc import abstractmethod
from collections.abc import Callable

from torch import Tensor

from twostroke.distill.batches import Batch
from twostroke.distill.heads.base import DraftHead, DraftVocabulary, Guesses, judge
from twostroke.distill.heads.layers import Attention, Keys, Mlp, Norm
from twostroke.distill.target import Target


class ChainHead(DraftHead):
    """One decoder layer. Its entry at position p joins the target's state at p - 1 with token p."""

    def __init__(self, target: Target, intermediate_size: int, attention_inputs: int) -> None:
        super().__init__(target, intermediate_size)
        self.self_attn = Attention(target, attention_inputs)
        self.post_attention_layernorm = Norm(target.hidden_size, target.norm_eps)
        self.mlp = Mlp(target.hidden_size, intermediate_size)

    def read(self, features: Tensor) -> Tensor:
        """The target's features in the form of the head's own feedback."""
        return features

    @abstractmethod
    def enter(self, embeddings: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
        """The residual stream, and the attention's input."""

    @abstractmethod
    def leave(self, residual: Tensor) -> tuple[Tensor, Tensor]:
        """The output layer's input, and the feedback for the next depth."""

    def scorer(self, batch: Batch, vocabulary: DraftVocabulary) -> Callable[[Tensor, Tensor], Tensor]:
        """Gives the logits for some rows of the batch, from their states."""
        return lambda rows, states: vocabulary.logits(states)

    def _begin(self, batch: Batch) -> tuple[Tensor, Tensor, Keys]:
        """What `enter` gives at the anchors, and the keys of every row."""
        rows = (batch.positions > 0).nonzero()[:, 0]
        residual, inputs = self.enter(self.target.embed(batch.tokens[rows]), self.read(batch.features[rows - 1]))
        context = self.self_attn.keys(inputs, rows, batch.positions[rows])
        entries = batch.anchors - batch.contexts[batch.anchors] - 1  # each context's first row has no entry
        return residual.index_select(0, entries), inputs.index_select(0, entries), context

    def guess(self, batch: Batch, vocabulary: DraftVocabulary, depth: int) -> list[Guesses]:
        residual, inputs, context = self._begin(batch)
        anchors, score = batch.anchors, self.scorer(batch, vocabulary)
        drafts: list[Keys] = []
        guesses = []
        for step in range(depth):
            positions = batch.positions[anchors] + step
            queries = self.self_attn.queries(inputs, positions)
            residual = residual.float() + self.self_attn(queries, anchors, batch, context, drafts, sees_anchor=True)
            states, feedback = self.leave(residual + self.mlp(self.post_attention_layernorm(residual)))
            guesses.append(judge(batch, vocabulary, anchors, step, states, logits=score(anchors + step, states)))
            # Only a draft that is right so far is ever verified further, so the others are dropped here too.
            alive = (guesses[-1].right & (batch.remaining[anchors] > step)).nonzero()[:, 0]
            if step + 1 == depth or not len(alive):
                break
            anchors = anchors[alive]
            embeddings = self.target.embed(batch.tokens[anchors + step + 1])
            residual, inputs = self.enter(embeddings, feedback.index_select(0, alive))
            drafts.append(self.self_attn.keys(inputs, anchors, positions[alive] + 1))
        return guesses
