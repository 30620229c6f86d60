"""A mixture of experts: the router, the shared expert, and the routed experts wherever they are."""

from dataclasses import replace

import torch
from torch import Tensor

from twostroke.cluster.errors import UserError
from twostroke.engine.models.dispatch import DataParallelDispatch, Dispatch
from twostroke.engine.models.experts import Experts
from twostroke.engine.models.mlp import Mlp
from twostroke.engine.models.spec import MlpSpec, MoESpec
from twostroke.engine.models.weight_loader import WeightLoader
from twostroke.engine.models.workspace import Workspace
from twostroke.kernels.interface import Norm, Routing, Rows


class Router:
    def __init__(self, load: WeightLoader, prefix: str, spec: MoESpec) -> None:
        self.kernels, self.picked, self.norm = load.kernels, spec.picked, None
        bias = load.weights.take(f"{prefix}bias", spec.count).clone() if spec.gpt_oss else None
        self.matrix = load.exact(f"{prefix}weight", spec.count, load.hidden, bias)
        if (spec.sigmoid or spec.sqrt_softplus) and not spec.hashed_tokens:
            bias = load.vector(f"{prefix}e_score_correction_bias", spec.count)
        else:
            bias = self.kernels.zeros(spec.count, dtype=torch.float32)
        self.routing = Routing(
            spec.sigmoid, bias, spec.groups, spec.top_groups, spec.normalise, spec.scale, spec.sqrt_softplus
        )
        if spec.hashed_tokens:
            table = load.weights.take(f"{prefix}tid2eid", spec.hashed_tokens, spec.picked)
            if table.is_floating_point() or table.min() < 0 or table.max() >= spec.count:
                raise UserError(
                    f"{prefix}tid2eid in {load.weights.folder} must hold numbers of the {spec.count} experts"
                )
            picks, repeats = (each.to(self.kernels.device) for each in distinct(table))
            self.routing = replace(self.routing, table=picks, repeats=repeats)
        if spec.scaled_router:
            self.norm = Norm(load.vector(f"{prefix}scale", load.hidden) * load.hidden**-0.5, load.eps)
            self.routing = replace(self.routing, expert_scales=load.vector(f"{prefix}per_expert_scale", spec.count))

    def pick(self, x: Tensor, normed: Tensor, rows: Rows, work: Workspace) -> tuple[Tensor, Tensor]:
        logits = work.take("router logits", len(x), self.matrix.outputs, torch.float32)
        picks = work.take("expert picks", len(x), self.picked, torch.int32)
        weights = work.take("expert weights", len(x), self.picked, torch.float32)
        self.kernels.linear(x if self.norm else normed, self.matrix, logits, self.norm)
        self.kernels.route(logits, self.routing, picks, weights, rows.tokens)
        return picks, weights


def distinct(table: Tensor) -> tuple[Tensor, Tensor]:
    """The kernels need distinct picks. So a repeated one counts several times, and an unused expert, none."""
    table = table.to(torch.int32, copy=True, memory_format=torch.contiguous_format)
    same = table[:, :, None] == table[:, None, :]
    repeats = same.sum(2) * ~same.tril(-1).any(2)
    lowest = torch.arange(table.shape[1], dtype=torch.int32)  # at least one of these is unused, where any is needed
    for place in range(1, table.shape[1]):
        rows = (repeats[:, place] == 0).nonzero()[:, 0]
        table[rows, place] = (table[rows, :, None] == lowest).any(1).int().argmin(1).int()
    return table, repeats.float()


class MoE:
    def __init__(self, load: WeightLoader, prefix: str, spec: MoESpec) -> None:
        self.kernels, self.router = load.kernels, Router(load, f"{prefix}gate.", spec)
        self.experts = Experts(load, f"{prefix}experts.", spec)
        kind = DataParallelDispatch if load.all_ranks.layout.dp_attention else Dispatch
        self.dispatch = kind(load, self.experts, spec)
        shared = f"{prefix}shared_expert." if spec.shared_gated else f"{prefix}shared_experts."
        self.shared = (
            Mlp(load, shared, MlpSpec(spec.shared_inner, activation=spec.activation)) if spec.shared_inner else None
        )
        gate = f"{prefix}shared_expert_gate.weight"
        self.shared_gate = load.exact(gate, 1, load.hidden) if spec.shared_gated else None

    def add(self, x: Tensor, norm: Norm, rows: Rows, work: Workspace, out: Tensor) -> None:
        kernels, (count, hidden) = self.kernels, x.shape
        normed = work.take("expert input", count, hidden)
        kernels.norm(x, norm, normed)
        picks, weights = self.router.pick(x, normed, rows, work)
        parts, weights = self.dispatch.run(normed, picks, weights, rows, work)
        if self.shared:
            shared = self.shared.expand(normed, None, work)
            if self.shared_gate:
                gate = work.take("shared expert gate", count, 1, torch.float32)
                kernels.linear(normed, self.shared_gate, gate)
                kernels.gate(shared, gate)
            self.shared.down.start(shared, out, work)
        split = self.dispatch.split
        kernels.mix(parts, weights, out[:, split.rows], add=split.adds or self.shared is not None)
        split.finish(out)
