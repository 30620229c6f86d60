"""The parts that all heads are built from, in plain differentiable torch."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from twostroke.distill.batches import Batch
from twostroke.distill.heads.fitting import regression, root_mean_square
from twostroke.distill.target import Target

_ROW_MULTIPLE = 96
_PEAK_LOGIT = 20.0
_STEADINESS = 4.0  # the head norms undo it, so it only makes the first updates count for less


class Norm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, rows: Tensor) -> Tensor:
        rows = rows.float()
        return rows * torch.rsqrt((rows * rows).mean(-1, keepdim=True) + self.eps) * self.weight

    def fit(self, rows: Tensor) -> None:
        """Scale the weight so that each column of these rows comes out at unit size."""
        self.weight.div_(root_mean_square(self(rows)))


def gemm(rows: Tensor, weight: Tensor) -> Tensor:
    """rows @ weight.T. On a CPU torch compiles a bfloat16 kernel for every new shape, so row counts are rounded up."""
    if not torch.is_autocast_enabled("cpu"):
        return functional.linear(rows.float(), weight.float())
    padded = functional.pad(rows.bfloat16(), (0, 0, 0, -len(rows) % _ROW_MULTIPLE))
    return functional.linear(padded, weight)[: len(rows)]


class _Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return gemm(input, self.weight)


def linear(inputs: int, outputs: int, gain: float = 1.0) -> nn.Linear:
    layer = _Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=gain * inputs**-0.5)
    return layer


class Mlp(nn.Module):
    def __init__(self, hidden: int, intermediate: int) -> None:
        super().__init__()
        self.gate_up_proj = linear(hidden, 2 * intermediate)
        self.down_proj = linear(intermediate, hidden, gain=0)

    def forward(self, rows: Tensor) -> Tensor:
        gate, up = self.gate_up_proj(rows).chunk(2, dim=-1)
        return self.down_proj(functional.silu(gate) * up)


@dataclass(frozen=True, slots=True)
class Keys:
    """Keys and values, each with the batch row that it belongs to: its own, or its draft's anchor."""

    rows: Tensor  # [n] rising
    keys: Tensor  # [n, kv heads, head size]
    values: Tensor


class Attention(nn.Module):
    """Attention of draft rows over the verified context, and over rows of the same draft."""

    def __init__(self, target: Target, inputs: int, head_norms: bool = False) -> None:
        super().__init__()
        shape = target.attention
        self.head_size, self.group = shape.size, shape.queries // shape.kv
        self.q_proj = linear(inputs, shape.queries * shape.size, gain=0.5)
        self.kv_proj = linear(inputs, 2 * shape.kv * shape.size)
        self.o_proj = linear(shape.queries * shape.size, target.hidden_size, gain=0)
        self.q_norm = Norm(shape.size, target.norm_eps) if head_norms else nn.Identity()
        self.k_norm = Norm(shape.size, target.norm_eps) if head_norms else nn.Identity()
        self._frequencies = torch.tensor(shape.rope.frequencies, device=target.output.device)
        self._rope_scale = shape.rope.magnitude

    def keys(self, inputs: Tensor, rows: Tensor, positions: Tensor) -> Keys:
        keys, values = self.kv_proj(inputs).unflatten(-1, (-1, self.head_size)).chunk(2, dim=1)
        return Keys(rows, self._rotate(self.k_norm(keys), positions), values.float())

    def queries(self, inputs: Tensor, positions: Tensor) -> Tensor:
        queries = self.q_proj(inputs).unflatten(-1, (-1, self.head_size))
        return self._rotate(self.q_norm(queries), positions)

    def forward(
        self, queries: Tensor, anchors: Tensor, batch: Batch, context: Keys, drafts: Sequence[Keys], sees_anchor: bool
    ) -> Tensor:
        """A query sees the rows of `context` up to its anchor, and those of `drafts` that have its anchor."""
        sources = [_by_context(batch, source.rows, source.keys, source.values) for source in (context, *drafts)]
        outputs = []
        for (own, asking), *parts in zip(_by_context(batch, anchors, queries), *sources, strict=True):
            if len(own):
                rows, keys, values = zip(*parts, strict=True)
                earlier = rows[0] < own[:, None] + int(sees_anchor)
                visible = torch.cat([earlier, *(other == own[:, None] for other in rows[1:])], dim=1)
                outputs.append(_attend(asking, torch.cat(keys), torch.cat(values), visible))
        return self.o_proj(torch.cat(outputs))

    def for_each_query(self, weight: Tensor, dim: int) -> Tensor:
        """Repeat each KV head's part of a dimension for all the query heads that share it."""
        return weight.unflatten(dim, (-1, self.head_size)).repeat_interleave(self.group, dim).flatten(dim, dim + 1)

    def slowest_dimensions(self, count: int) -> Tensor:
        """The dimensions of a head that rope turns least, and which can so match content over a distance."""
        unturned = self._frequencies.new_zeros(self.head_size - 2 * len(self._frequencies))
        return torch.cat([self._frequencies, self._frequencies, unturned]).argsort(stable=True)[:count]

    def look_one_back(self, query_inputs: Tensor, key_inputs: Tensor) -> None:
        """Set queries and keys to constants that rope lines up one position apart. It needs the head norms."""
        half, device = len(self._frequencies), self._frequencies.device
        key = (torch.arange(self.head_size, device=device) < max(1, half // 5)).float()  # the fastest dimensions
        query = self._rotate(key[None, None], torch.tensor([-1], device=device))[0, 0]
        weights = self.q_proj.weight, self.kv_proj.weight.chunk(2)[0]
        for weight, pattern, inputs in zip(weights, (query, key), (query_inputs, key_inputs), strict=True):
            constant = regression(inputs, inputs.new_ones(len(inputs), 1))
            weight.copy_(pattern.repeat(len(weight) // self.head_size)[:, None] * constant * _STEADINESS)
        self.q_norm.get_parameter("weight").fill_(_PEAK_LOGIT / self.head_size**0.5)

    def _rotate(self, heads: Tensor, positions: Tensor) -> Tensor:
        angles = positions[:, None, None] * self._frequencies
        cos, sin = angles.cos() * self._rope_scale, angles.sin() * self._rope_scale
        half = len(self._frequencies)
        first, second, rest = heads.split([half, half, self.head_size - 2 * half], dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)


def _by_context(batch: Batch, rows: Tensor, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
    sizes = batch.contexts[rows].bincount(minlength=int(batch.contexts[-1]) + 1).tolist()
    return list(zip(*(tensor.split(sizes) for tensor in (rows, *tensors)), strict=True))


def _attend(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor) -> Tensor:
    queries, keys, values = (tensor.transpose(0, 1)[None] for tensor in (queries, keys, values))
    with torch.autocast("cpu", enabled=False):  # these shapes never recur
        mixed = functional.scaled_dot_product_attention(queries, keys, values, visible, enable_gqa=True)
    return mixed[0].transpose(0, 1).flatten(1)


def unfused(module: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    """The module's weights under checkpoint names, with the projections that train as one matrix apart again."""
    halves = {"gate_up_proj": ("gate_proj", "up_proj"), "kv_proj": ("k_proj", "v_proj")}
    tensors = {}
    for name, weight in module.state_dict(prefix=prefix).items():
        fused = next((part for part in name.split(".") if part in halves), None)
        if fused is None:
            tensors[name] = weight
        else:
            for half, rows in zip(halves[fused], weight.chunk(2), strict=True):
                tensors[name.replace(fused, half)] = rows
    return tensors
