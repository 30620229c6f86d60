"""DSpark's Markov head: a low-rank bias on each position's logits, from the token chosen just before it."""

from functools import partial

import torch
from torch import Tensor

from twostroke.engine.drafts.base import DraftRows
from twostroke.engine.drafts.spec import DsparkSpec
from twostroke.engine.drafts.vocabulary import DraftVocabulary
from twostroke.engine.models.weight_loader import WeightLoader
from twostroke.engine.models.workspace import Workspace


class MarkovHead:
    def __init__(
        self, load: WeightLoader, prefix: str, spec: DsparkSpec, vocabulary: DraftVocabulary, target_vocab: int
    ) -> None:
        self.kernels, self.type, self.rank = load.kernels, spec.markov_type, spec.markov_rank
        take, rank = load.weights.take, spec.markov_rank
        self.table = take(f"{prefix}markov_head.markov_w1.weight", target_vocab, rank).to(load.kernels.device)
        name = f"{prefix}markov_head.markov_w2"
        self.output = load.pack(name, lambda: vocabulary.in_order(take(f"{name}.weight", spec.vocab, rank)))
        if self.type == "gated":
            self.mixer = load.whole("markov_head.gate_proj", rank, spec.hidden + rank, bias=True)
        elif self.type == "rnn":
            self.mixer = load.whole("markov_head.joint_proj", 3 * rank, 2 * rank + spec.hidden, bias=True)

    def add_bias(self, joined: Tensor, logits: Tensor, rows: DraftRows, depth: int, work: Workspace) -> None:
        """joined: [n, hidden + rank], the block's state at this depth, then the previous token's row of `table`."""
        code = joined[:, -self.rank :]
        if self.type != "vanilla":
            previous, code = code, work.take("markov code", len(joined), self.rank)
            mixed = work.take("markov mixed", len(joined), self.mixer.outputs)
            if self.type == "gated":
                self.kernels.linear(joined, self.mixer, mixed)
                self.kernels.call(partial(_gate, mixed, previous, code))
            else:
                self._recur(joined, mixed, code, rows, depth, work)
        self.kernels.linear(code, self.output, logits, add=True)

    def _recur(self, joined: Tensor, mixed: Tensor, code: Tensor, rows: DraftRows, depth: int, work: Workspace) -> None:
        kernels, rank, each = self.kernels, self.rank, work.counting[: len(joined)]
        states = work.take("markov states", len(rows.last_features), rank)
        inputs = work.take("markov inputs", len(joined), self.mixer.inputs)
        state = inputs[:, :rank]
        if depth:
            kernels.gather(states, rows.slots, state)
        else:
            kernels.call(partial(_clear, state))
        kernels.gather(joined[:, -rank:], each, inputs[:, rank : 2 * rank])
        kernels.gather(joined[:, :-rank], each, inputs[:, 2 * rank :])
        kernels.linear(inputs, self.mixer, mixed)
        kernels.call(partial(_advance, mixed, state, code))
        kernels.scatter(state, rows.slots, states)


def _gate(gate: Tensor, previous: Tensor, code: Tensor) -> None:
    torch.mul(gate.sigmoid(), previous, out=code)


def _clear(state: Tensor) -> None:
    state.zero_()


def _advance(mixed: Tensor, state: Tensor, code: Tensor) -> None:
    keep, candidate, output = mixed.chunk(3, dim=1)
    state.copy_(torch.lerp(candidate.tanh(), state, keep.sigmoid()))
    code.copy_(output.tanh())
