"""A draft's two ends: the embedding that it reads, and the output layer over the tokens that it can propose."""

from dataclasses import replace

import torch
from torch import Tensor

from twostroke.cluster.errors import UserError
from twostroke.engine.drafts.base import DraftRows
from twostroke.engine.models.output_layer import OutputLayer
from twostroke.engine.models.transformer import Transformer
from twostroke.engine.models.weight_loader import WeightLoader
from twostroke.engine.models.workspace import Workspace
from twostroke.kernels.interface import Proposal, Rows
from twostroke.kernels.recall import LONGEST_MATCH, RECALLED, Recall


def embedding(load: WeightLoader, name: str, target: Transformer) -> Tensor:
    """The draft's own table, unless it has none or a copy of the target's."""
    if name not in load.weights and load.hidden == target.hidden_size:
        return target.embedding
    table = load.weights.take(name, target.vocab_size, load.hidden).to(load.kernels.device)
    return target.embedding if _same(table, target.embedding) else table


def offset_token_ids(load: WeightLoader, size: int, target: Transformer) -> Tensor:
    """Published drafts store in d2t how far each column is from its token's id."""
    if "d2t" not in load.weights and size == target.vocab_size:
        return torch.arange(size)
    return torch.arange(size) + load.weights.take("d2t", size).cpu()


class DraftVocabulary:
    def __init__(self, load: WeightLoader, output: str | OutputLayer, token_ids: Tensor, target: Transformer) -> None:
        """`output` may name a tensor. Without that tensor, it is the target's rows for these tokens."""
        self.kernels, self.size = load.kernels, len(token_ids)
        token_ids, self.order = token_ids.cpu().long().sort()  # the kernels want ascending ids
        if token_ids[0] < 0 or token_ids[-1] >= target.vocab_size or (token_ids.diff() == 0).any():
            raise UserError(f"{load.weights.folder}: the draft's tokens must be distinct ids below {target.vocab_size}")
        self.token_ids = token_ids.to(load.kernels.device, torch.int32)
        self.output = self._load_output(load, output, token_ids, target) if isinstance(output, str) else output

    def _load_output(self, load: WeightLoader, name: str, token_ids: Tensor, target: Transformer) -> OutputLayer:
        whole, own = self.size == target.vocab_size, None
        if name in load.weights or load.hidden != target.hidden_size:
            own = self.in_order(load.weights.take(name, self.size, load.hidden))
        if whole and (own is None or (load.quantize == target.output.quantize and _same(own, target.output_weight()))):
            return target.output
        if own is None:
            # These rows are the target's and only make guesses, so they may be coarse. Nothing of the draft's own is.
            coarse = replace(load, quantize=load.quantize or ("int8" if load.kernels.int8_guesses else None))
            return OutputLayer(coarse, "lm_head", self.size, lambda: target.output_matrix()[token_ids])
        return OutputLayer(load, "lm_head", self.size, lambda: own)

    def in_order(self, weight: Tensor) -> Tensor:
        """A stored weight's rows, in the order of the columns here."""
        return weight if (self.order.diff() > 0).all() else weight[self.order]

    def logits(self, count: int, work: Workspace) -> Tensor:
        return work.take("logits", count, self.size, torch.float32)

    def choose(
        self, logits: Tensor, batch: Rows, rows: DraftRows, work: Workspace, recalled: Tensor | None = None
    ) -> None:
        """Propose the token that follows each row of `batch`."""
        chosen = work.column("draft chosen", len(batch))
        proposal = Proposal(self.token_ids, rows.confidence, recalled)
        self.kernels.sample(logits, batch, work.counting[: len(batch)], chosen, proposal)

    def propose(self, hidden: Tensor, batch: Rows, rows: DraftRows, work: Workspace) -> None:
        logits = self.logits(len(batch), work)
        self.output.forward(hidden, logits)
        self.choose(logits, batch, rows, work)


class RecallingVocabulary(DraftVocabulary):
    """Favours the tokens of the request's context, and can propose them even if it lacks them."""

    def __init__(self, load: WeightLoader, name: str, token_ids: Tensor, target: Transformer) -> None:
        super().__init__(load, name, token_ids, target)
        gate = load.weights.take("recall.gate.weight", LONGEST_MATCH + 1, load.hidden)
        self.gate = load.kernels.matrix(gate, load.weights.take("recall.bias", LONGEST_MATCH + 1).clone())
        columns = torch.full((target.vocab_size,), -1, dtype=torch.int32, device=load.kernels.device)
        columns[self.token_ids] = torch.arange(self.size, dtype=torch.int32, device=load.kernels.device)
        self.recall = Recall(columns, target.output_table())

    def logits(self, count: int, work: Workspace) -> Tensor:
        return work.take("logits", count, RECALLED + self.size, torch.float32)

    def recalled(self, count: int, work: Workspace) -> Tensor:
        return work.take("recalled", count, RECALLED, torch.int32)

    def propose(self, hidden: Tensor, batch: Rows, rows: DraftRows, work: Workspace) -> None:
        logits, recalled = self.logits(len(batch), work), self.recalled(len(batch), work)
        bonuses = work.take("recall bonuses", len(batch), LONGEST_MATCH + 1, torch.float32)
        self.output.forward(hidden, logits[:, RECALLED:])
        self.kernels.linear(hidden, self.gate, bonuses)
        self.kernels.recall(hidden, bonuses, batch, self.recall, logits, recalled)
        self.choose(logits, batch, rows, work, recalled)


def _same(first: Tensor, second: Tensor) -> bool:
    return first.dtype == second.dtype and (first.is_meta or torch.equal(first, second))
