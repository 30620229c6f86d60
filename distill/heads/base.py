"""What the training loop needs of a head."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from twostroke.cluster.errors import UserError
from twostroke.distill.batches import Batch
from twostroke.distill.heads.layers import gemm
from twostroke.distill.target import Target


@dataclass(frozen=True, slots=True)
class DraftVocabulary:
    """Some tokens, with their rows of the target's output layer."""

    ids: Tensor  # [size]
    weight: Tensor  # [size, hidden]
    only_recalled: Tensor | None = None  # [size] whether a token can be proposed only where the context has it

    @classmethod
    def of(cls, target: Target, ids: Tensor) -> "DraftVocabulary":
        ids = ids.to(target.output.device)
        return cls(ids, target.output[ids])

    def logits(self, states: Tensor) -> Tensor:
        return gemm(states, self.weight).float()


@dataclass(frozen=True, slots=True)
class Guesses:
    """A head's output at one depth. A guess from anchor a at depth d stands in for the target's row a + d."""

    anchors: Tensor  # [n]
    states: Tensor  # [n, hidden], what the output layer reads
    logits: Tensor  # [n, vocabulary]
    right: Tensor  # [n] whether its best token is the answer's
    confidence: Tensor | None = None  # [n] logits of `right`, from a head that estimates it


class DraftHead(nn.Module, ABC):
    """A draft in training. The target's embedding and output layer are shared, and frozen."""

    reduces_vocabulary = True
    reads_aux_states = False
    newer_tensors: tuple[str, ...] = ()  # which a head from an older release lacks

    def __init__(self, target: Target, intermediate_size: int) -> None:
        super().__init__()
        self.target, self.intermediate_size = target, intermediate_size

    @classmethod
    def aux_layers(cls, target: Target) -> tuple[int, ...]:
        """The target's layers whose inputs are its auxiliary hidden states; with none, it reads the final state."""
        return target.aux_layers if cls.reads_aux_states else ()

    def examples(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """For each anchor: its token's embedding, the features of the row before, and the state to predict."""
        anchors = batch.anchors
        return self.target.embed(batch.tokens[anchors]), batch.features[anchors - 1], batch.hidden[anchors]

    @abstractmethod
    def prepare(self, batch: Batch) -> None:
        """Fit the first weights to the scale of the target's states."""

    def adopt(self, tensors: Mapping[str, Tensor]) -> None:
        """Take over the weights that `export` once gave."""
        _, own = self.export(torch.arange(1))
        storages = {weight.untyped_storage().data_ptr() for weight in self.parameters()}
        for name, view in own.items():
            if view.untyped_storage().data_ptr() in storages and (name in tensors or name not in self.newer_tensors):
                if name not in tensors or tensors[name].shape != view.shape:
                    raise UserError(f"the head to start from has no {name} of shape {list(view.shape)}")
                view.copy_(tensors[name])

    def served_vocabulary(self, token_ids: Tensor, batch: Batch) -> DraftVocabulary:
        """What it could propose for this batch, if it were exported with these ids."""
        return DraftVocabulary.of(self.target, token_ids)

    @abstractmethod
    def guess(self, batch: Batch, vocabulary: DraftVocabulary, depth: int) -> list[Guesses]:
        """Draft up to `depth` tokens from the batch's anchors, given the true tokens before each."""

    @abstractmethod
    def export(self, token_ids: Tensor) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Its config.json and its tensors, for a draft vocabulary of these ascending ids."""


def judge(
    batch: Batch,
    vocabulary: DraftVocabulary,
    anchors: Tensor,
    depth: int,
    states: Tensor,
    confidence: Tensor | None = None,
    logits: Tensor | None = None,
) -> Guesses:
    logits = vocabulary.logits(states) if logits is None else logits
    right = vocabulary.ids[logits.detach().max(-1).indices] == batch.following[anchors + depth]
    return Guesses(anchors, states, logits, right, confidence)
