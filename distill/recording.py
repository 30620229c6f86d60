"""A runner that keeps the target's states as it generates, so that the target never runs over an answer twice."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from twostroke.cluster.sampling import SamplingParams
from twostroke.engine.kv_cache.storage import Caches
from twostroke.engine.models.base import Model
from twostroke.engine.models.workspace import Workspace
from twostroke.engine.runner.plan import PendingStep, Plan
from twostroke.engine.runner.runner import Runner
from twostroke.kernels.interface import Rows


class _AuxRecorder:
    """A model that also leaves the inputs of some layers in `values`, side by side."""

    def __init__(self, model: Model, layers: Sequence[int], values: Tensor) -> None:
        self._model, self._layers, self.values = model, layers, values

    def __getattr__(self, name: str) -> object:
        return getattr(self._model, name)

    def forward(
        self,
        rows: Rows,
        caches: Caches,
        work: Workspace,
        hidden: Tensor,
        aux_states: Mapping[int, Tensor],
    ) -> None:
        columns = self.values[: len(rows)].split(self._model.hidden_size, dim=1)
        self._model.forward(rows, caches, work, hidden, dict(zip(self._layers, columns, strict=False)))


class RecordingRunner(Runner):
    """Requests are told apart by their seeds. The engine must have no prefix cache, so that it computes all."""

    def __init__(self, plain: Runner, pages: int, aux_layers: Sequence[int]) -> None:
        """Takes over the model of `plain`, a runner without a draft."""
        kernels, model = plain.kernels, plain.model
        kernels.forget_recordings()  # a GPU's warm-up recorded steps on the other runner's buffers
        self._aux_states = kernels.zeros(
            kernels.bucket(plain.limits.rows), len(aux_layers) * model.hidden_size, dtype=kernels.dtype
        )
        recorder = cast(Model, _AuxRecorder(model, aux_layers, self._aux_states))
        super().__init__(kernels, recorder, None, replace(plain.limits, pages=pages), plain.identity)
        self._by_slot: dict[int, list[Tensor]] = {}
        self._by_seed: dict[int, list[Tensor]] = {}

    def open(
        self, slot: int, tokens: Sequence[int], sampling: SamplingParams, length: int = 0, write_from: int = 0
    ) -> None:
        super().open(slot, tokens, sampling, length, write_from)
        self._by_slot[slot] = self._by_seed[sampling.seed] = []

    def step(self, plan: Plan) -> PendingStep:
        pending = super().step(plan)
        sizes = [entry.known for entry in plan.entries]
        rows = sum(sizes)
        states = torch.cat([self.features(rows), self._aux_states[:rows]], dim=1).to("cpu", torch.bfloat16)
        for entry, part in zip(plan.entries, states.split(sizes), strict=True):
            self._by_slot[entry.slot].append(part)
        return pending

    def take(self, seed: int) -> Tensor:
        """The states of a request that has ended: [tokens - 1, hidden + aux layers * hidden]."""
        return torch.cat(self._by_seed.pop(seed))
