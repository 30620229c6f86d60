"""What training minimises, and the acceptance length that it is judged by."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from twostroke.distill.batches import Batch
from twostroke.distill.heads.base import DraftVocabulary, Guesses

_TEMPERATURE = 0.7  # of both distributions: the likeliest tokens matter most, and the head's scale stays the target's
_STATE_WEIGHT = 4.0
_CONFIDENCE_WEIGHT = 0.2


def loss(batch: Batch, vocabulary: DraftVocabulary, guesses: Sequence[Guesses]) -> Tensor:
    """Cross-entropy against the target's distribution, plus the distance to its state, for each anchor."""
    with torch.no_grad():
        teacher = vocabulary.logits(batch.hidden / _TEMPERATURE).softmax(-1)
        spread = batch.hidden[batch.anchors].std(0, correction=0) + 1e-3
    total = batch.hidden.new_zeros(())
    for depth, guess in enumerate(guesses):
        rows = guess.anchors + depth
        total = total + functional.cross_entropy(guess.logits / _TEMPERATURE, teacher[rows], reduction="sum")
        total = total + _STATE_WEIGHT * ((guess.states - batch.hidden[rows]) / spread).square().mean(-1).sum()
        if guess.confidence is not None:
            right = guess.right.float()
            surprise = functional.binary_cross_entropy_with_logits(guess.confidence, right, reduction="sum")
            total = total + _CONFIDENCE_WEIGHT * surprise
    return total / len(batch.anchors)


def count_verifications(batch: Batch, guesses: Sequence[Guesses], length: int) -> tuple[int, int]:
    """Replay greedy decoding with drafts of `length` tokens: (verifications, accepted drafts).

    As in the engine, the next draft starts after the accepted ones, so hard places count more often than easy ones.
    """
    runs = torch.zeros_like(batch.tokens)
    for depth, guess in enumerate(guesses[:length]):
        runs[guess.anchors] += guess.right & (runs[guess.anchors] == depth)
    run_from = runs.tolist()
    verifications = accepted = next_anchor = 0
    for anchor in batch.anchors.tolist():
        if anchor >= next_anchor:
            verifications += 1
            accepted += run_from[anchor]
            next_anchor = anchor + run_from[anchor] + 1
    return verifications, accepted
