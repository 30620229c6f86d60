"""A layer's routed experts, as one rank holds them: some of them whole, or a slice of each."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from twostroke.engine.distributed.collectives import ALONE
from twostroke.engine.distributed.shards import shard, shards
from twostroke.engine.models.projection import Split
from twostroke.engine.models.spec import MoESpec
from twostroke.engine.models.weight_loader import WeightLoader
from twostroke.engine.models.workspace import Workspace
from twostroke.kernels.quantized import Weight, join


class Experts:
    def __init__(self, load: WeightLoader, prefix: str, spec: MoESpec) -> None:
        self.kernels, self.activation, hidden, ranks = load.kernels, spec.activation, load.hidden, load.all_ranks
        self.whole, self.count = ranks.layout.expert_parallel, spec.count
        self.own = own = shard(spec.count, ranks.rank, ranks.size) if self.whole else range(spec.count)
        slicing = ALONE if self.whole else ranks
        inner = shards(spec.inner, slicing.size)
        self.split = split = Split(load.kernels, slicing, inner, hidden)
        fused = f"{prefix}gate_up_proj" in load.weights  # as transformers 5 holds them, and trainers save them
        transposed = spec.gpt_oss and f"{prefix}gate_up_proj_blocks" not in load.weights
        kept, both = inner[slicing.rank], torch.arange(2 * spec.inner)
        kept_of_both = (both.view(-1, 2).T if spec.gpt_oss else both.view(2, -1))[:, kept].flatten()

        def of_fused(name: str, expert: int, outputs: int, inputs: int) -> Weight:
            if transposed:
                return load.weights.take(prefix + name, spec.count, inputs, outputs, expert=expert).T
            return load.weights.matrix(prefix + name, spec.count, outputs, inputs, expert=expert)

        def gate_up(index: int) -> Weight:
            if fused:
                return of_fused("gate_up_proj", own[index], 2 * spec.inner, hidden)[kept_of_both]
            names = (f"{prefix}{own[index]}.{half}_proj.weight" for half in ("gate", "up"))
            return join([load.weights.matrix(name, spec.inner, hidden)[kept] for name in names])

        def down(index: int) -> Weight:
            if fused:
                return of_fused("down_proj", own[index], hidden, spec.inner)[split.rows, split.columns]
            name = f"{prefix}{own[index]}.down_proj.weight"
            return load.weights.matrix(name, hidden, spec.inner)[split.rows, split.columns]

        self.gate_up = load.stack(f"{prefix}gate_proj", gate_up, len(own), gated=spec.activation is None)
        self.down = load.stack(f"{prefix}down_proj", down, len(own))
        if len(own) < spec.count:  # the other ranks answer for theirs
            load.weights.ignore(tuple(f"{prefix}{other}." for other in range(spec.count) if other not in own))
        self.biases: list[Tensor] = []  # each table starts with a row of zeros, for the place -1
        if spec.gpt_oss:
            first = load.weights.take(f"{prefix}gate_up_proj_bias", spec.count, 2 * spec.inner)[:, kept_of_both]
            last = load.weights.take(f"{prefix}down_proj_bias", spec.count, hidden)[:, split.rows]
            tables = (pad(each[own.start : own.stop], (0, 0, 1, 0)) for each in (first, last))
            self.biases = [each.to(self.kernels.device, torch.float32) for each in tables]

    def among_own(self, picks: Tensor, work: Workspace) -> Tensor:
        """Each pick's place in this rank's stack, or -1."""
        places = work.take_many("own picks", len(picks), picks.shape[1], torch.int32)
        self.kernels.call(partial(_find, picks, self.own, places))
        return places

    def run(self, x: Tensor, places: Tensor, work: Workspace) -> Tensor:
        """Each pick's outputs side by side, as `split` leaves them to this rank. A place of -1 gets none."""
        inner = self.split.gather_inputs(self._expand(x, places, work), work)
        parts = work.take_many("expert outputs", len(x), places.shape[1] * self.down.outputs)
        self.kernels.grouped_linear(inner, self.down, places, parts, self.count)
        if self.biases and self.split.adds:
            self._add_biases(self.biases[1], places, parts, work)
        return parts

    def _expand(self, x: Tensor, places: Tensor, work: Workspace) -> Tensor:
        width, picked = self.split.inputs, places.shape[1]
        inner = work.take_many("expert inner", len(x), picked * width)
        if self.activation is None:
            self.kernels.grouped_linear(x, self.gate_up, places, inner, self.count)
            return inner
        both = work.take_many("expert gates and ups", len(x), picked * 2 * width)
        self.kernels.grouped_linear(x, self.gate_up, places, both, self.count)
        if self.biases:
            self._add_biases(self.biases[0], places, both, work)
        gates, ups = both.view(-1, 2 * width).chunk(2, dim=1)
        self.kernels.activate(gates, ups, self.activation, inner.view(-1, width))
        return inner

    def _add_biases(self, table: Tensor, places: Tensor, out: Tensor, work: Workspace) -> None:
        biases = work.take_many("expert biases", *out.shape)
        self.kernels.gather(table[1:], places.flatten(), biases.view(-1, table.shape[1]))
        work.add(biases, out)


def _find(picks: Tensor, own: range, places: Tensor) -> None:
    places.copy_(torch.where((picks >= own.start) & (picks < own.stop), picks - own.start, -1))
