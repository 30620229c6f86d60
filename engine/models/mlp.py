"""The feed-forward half of a layer: one gated MLP, or a mixture of them. Ranks share out each MLP's inner width."""

import torch
from torch import Tensor

from twostroke.engine.distributed.shards import scaled, shard
from twostroke.engine.models.spec import MlpSpec, MoESpec
from twostroke.engine.models.weight_loader import WeightLoader
from twostroke.engine.models.workspace import Workspace
from twostroke.kernels.interface import Norm, Routing
from twostroke.kernels.quantized import Weight, join


class Mlp:
    def __init__(self, load: WeightLoader, prefix: str, spec: MlpSpec) -> None:
        self.kernels = load.kernels
        kept = scaled(shard(spec.inner, load.ranks.rank, load.ranks.size), 1)
        parts = {f"{prefix}{name}_proj": (spec.inner, kept) for name in ("gate", "up")}
        self.gate_up = load.joined(parts, load.hidden, spec.bias, gated=True)
        self.down = load.row_parallel(f"{prefix}down_proj", spec.inner, kept, spec.bias)

    def expand(self, x: Tensor, norm: Norm | None, work: Workspace) -> Tensor:
        inner = work.take("inner", len(x), self.gate_up.outputs)
        self.kernels.linear(x, self.gate_up, inner, norm)
        return inner

    def forward(self, residual: Tensor, norm: Norm, work: Workspace) -> None:
        self.down.add(self.expand(residual, norm, work), residual)


class MoE:
    def __init__(self, load: WeightLoader, prefix: str, spec: MoESpec) -> None:
        self.kernels, self.ranks, self.picked = load.kernels, load.ranks, spec.picked
        matrix, hidden = load.weights.matrix, load.hidden
        # Never quantized: a small error here picks another expert.
        self.router = self.kernels.matrix(load.weights.take(f"{prefix}gate.weight", spec.count, hidden))
        if spec.sigmoid:
            bias = load.vector(f"{prefix}gate.e_score_correction_bias", spec.count)
        else:
            bias = self.kernels.zeros(spec.count, dtype=torch.float32)
        self.routing = Routing(spec.sigmoid, bias, spec.groups, spec.top_groups, spec.normalise, spec.scale)

        kept = scaled(shard(spec.inner, load.ranks.rank, load.ranks.size), 1)
        experts = f"{prefix}experts."
        fused = f"{experts}gate_up_proj" in load.weights  # as transformers 5 holds them, and trainers save them

        def gate_up(index: int) -> Weight:
            if fused:
                both = matrix(f"{experts}gate_up_proj", spec.count, 2 * spec.inner, hidden, expert=index)
                pair = [both[: spec.inner], both[spec.inner :]]
            else:
                pair = [matrix(f"{experts}{index}.{x}_proj.weight", spec.inner, hidden) for x in ("gate", "up")]
            return join([half[kept] for half in pair])

        def down(index: int) -> Weight:
            if fused:
                return matrix(f"{experts}down_proj", spec.count, hidden, spec.inner, expert=index)[:, kept]
            return matrix(f"{experts}{index}.down_proj.weight", hidden, spec.inner)[:, kept]

        self.gate_up = load.stack(f"{experts}gate_proj", gate_up, spec.count, gated=True)
        self.down = load.stack(f"{experts}down_proj", down, spec.count)
        self.shared = Mlp(load, f"{prefix}shared_experts.", MlpSpec(spec.shared_inner)) if spec.shared_inner else None

    def forward(self, residual: Tensor, norm: Norm, work: Workspace) -> None:
        kernels, (count, hidden) = self.kernels, residual.shape
        x = work.take("expert input", count, hidden)
        logits = work.take("router logits", count, self.router.outputs, torch.float32)
        picks = work.take("expert picks", count, self.picked, torch.int32)
        weights = work.take("expert weights", count, self.picked, torch.float32)
        inner = work.take("expert inner", count, self.picked * self.gate_up.outputs)
        parts = work.take("expert outputs", count, self.picked * hidden)
        kernels.norm(residual, norm, x)
        kernels.linear(x, self.router, logits)
        kernels.route(logits, self.routing, picks, weights)
        kernels.grouped_linear(x, self.gate_up, picks, inner)
        kernels.grouped_linear(inner, self.down, picks, parts)
        if self.shared:
            self.shared.down.start(self.shared.expand(x, None, work), residual)
        kernels.mix(parts, weights, residual, add=self.ranks.first or self.shared is not None)
        self.ranks.all_reduce(kernels, residual)
