"""A gated MLP. Ranks share out its inner width."""

import torch
from torch import Tensor

from twostroke.engine.distributed.shards import shards
from twostroke.engine.models.spec import MlpSpec
from twostroke.engine.models.weight_loader import WeightLoader
from twostroke.engine.models.workspace import Workspace
from twostroke.kernels.interface import Norm, Rows


class Mlp:
    def __init__(self, load: WeightLoader, prefix: str, spec: MlpSpec) -> None:
        self.kernels, self.activation = load.kernels, spec.activation
        inner = shards(spec.inner, load.ranks.size)
        kept = inner[load.ranks.rank]
        parts: dict[str, tuple[int, slice | Tensor]] = {
            f"{prefix}{name}_proj": (spec.inner, kept) for name in ("gate", "up")
        }
        if f"{prefix}gate_up_proj.weight" in load.weights:
            parts = {
                f"{prefix}gate_up_proj": (2 * spec.inner, torch.arange(2 * spec.inner).view(2, -1)[:, kept].flatten())
            }
        self.gate_up = load.joined(parts, load.hidden, spec.bias, gated=spec.activation is None)
        self.down = load.output_projection(f"{prefix}down_proj", inner, spec.bias)

    def expand(self, x: Tensor, norm: Norm | None, work: Workspace) -> Tensor:
        inner = work.take("inner", len(x), self.down.inputs)
        if self.activation is None:
            self.kernels.linear(x, self.gate_up, inner, norm)
        else:
            both = work.take("gate and up", len(x), self.gate_up.outputs)
            self.kernels.linear(x, self.gate_up, both, norm)
            self.kernels.activate(both[:, : inner.shape[1]], both[:, inner.shape[1] :], self.activation, inner)
        return inner

    def add(self, x: Tensor, norm: Norm, rows: Rows, work: Workspace, out: Tensor) -> None:
        self.down.add(self.expand(x, norm, work), out, work)
