"""A runner that keeps the target's states as it generates, so that the target never runs over an answer twice."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

import torch
from torch import Tensor

from twostroke.cluster.sampling import SamplingParams
from twostroke.engine.kv_cache.storage import LayerCache
from twostroke.engine.models.base import Model
from twostroke.engine.models.workspace import Workspace
from twostroke.engine.runner.plan import PendingStep, Plan
from twostroke.engine.runner.runner import Runner
from twostroke.kernels.interface import Rows


class _Tapped:
    """A model that also leaves the inputs of some layers in `values`, side by side."""

    def __init__(self, model: Model, layers: Sequence[int], values: Tensor) -> None:
        self._model, self._layers, self.values = model, layers, values

    def __getattr__(self, name: str) -> object:
        return getattr(self._model, name)

    def forward(
        self, rows: Rows, caches: Sequence[LayerCache], work: Workspace, hidden: Tensor, taps: Mapping[int, Tensor]
    ) -> None:
        columns = self.values[: len(rows)].split(self._model.hidden_size, dim=1)
        self._model.forward(rows, caches, work, hidden, dict(zip(self._layers, columns, strict=False)))


@dataclass
class _Recording:
    tokens: list[int]
    states: list[Tensor] = field(default_factory=list)


class RecordingRunner(Runner):
    """Requests are told apart by their seeds. The engine must not overlap steps, nor cache pages that none uses."""

    def __init__(self, plain: Runner, pages: int, taps: Sequence[int]) -> None:
        """Takes over the model of `plain`, a runner without a draft."""
        kernels, model = plain.kernels, plain.model
        self._taps = kernels.zeros(
            kernels.bucket(plain.limits.rows), len(taps) * model.hidden_size, dtype=kernels.dtype
        )
        tapped = cast(Model, _Tapped(model, taps, self._taps))
        super().__init__(kernels, tapped, None, replace(plain.limits, pages=pages), plain.identity)
        self._by_slot: dict[int, _Recording] = {}
        self._by_seed: dict[int, _Recording] = {}

    def open(
        self, slot: int, tokens: Sequence[int], sampling: SamplingParams, length: int = 0, write_from: int = 0
    ) -> None:
        super().open(slot, tokens, sampling, length, write_from)
        recording = _Recording(list(tokens), [self._shared_states(tokens[:length])] if length else [])
        self._by_slot[slot] = self._by_seed[sampling.seed] = recording

    def step(self, plan: Plan) -> PendingStep:
        pending = super().step(plan)
        sizes = [entry.known for entry in plan.entries]
        rows = sum(sizes)
        states = torch.cat([self.features(rows), self._taps[:rows]], dim=1).to("cpu", torch.bfloat16)
        emitted = pending()
        for entry, part, tokens in zip(plan.entries, states.split(sizes), emitted, strict=True):
            self._by_slot[entry.slot].states.append(part)
            self._by_slot[entry.slot].tokens += tokens
        return lambda: emitted

    def take(self, seed: int) -> Tensor:
        """The states of a request that has ended: [tokens - 1, hidden + taps * hidden]."""
        return torch.cat(self._by_seed.pop(seed).states)

    def _shared_states(self, prefix: Sequence[int]) -> Tensor:
        """A prefix whose pages are shared is not computed again, so its states come from whoever computed it."""
        for other in self._by_slot.values():
            if other.tokens[: len(prefix)] == list(prefix) and sum(map(len, other.states)) >= len(prefix):
                return torch.cat(other.states)[: len(prefix)].clone()
        raise AssertionError("the engine reused pages that no running request holds")
