"""Takes rows to the ranks that hold their experts, and brings the results back.

Exact ranks bring back each pick's own result, so that they are added in the order of the picks. Others add what they
have computed first, and send less. Where kernels are synchronous, only the rows that a rank needs are sent to it. A
GPU's graphs need fixed sizes, so there every row has a place in each message.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from twostroke.engine.distributed.shards import shard, shards
from twostroke.engine.models.experts import Experts
from twostroke.engine.models.projection import Split
from twostroke.engine.models.spec import MoESpec
from twostroke.engine.models.weight_loader import WeightLoader
from twostroke.engine.models.workspace import Workspace
from twostroke.kernels.interface import Rows


class Dispatch:
    """For ranks that all have the same rows, so that only results move."""

    def __init__(self, load: WeightLoader, experts: Experts, spec: MoESpec) -> None:
        self.kernels, self.ranks, self.experts, self.hidden = load.kernels, load.all_ranks, experts, load.hidden
        self.split = Split(load.kernels, load.ranks, shards(spec.inner, load.ranks.size), load.hidden)
        self._held = [shard(spec.count, rank, self.ranks.size) for rank in range(self.ranks.size)]

    def run(self, x: Tensor, picks: Tensor, weights: Tensor, rows: Rows, work: Workspace) -> tuple[Tensor, Tensor]:
        """What `Kernels.mix` makes this rank's part of the sum from, as `split` has it."""
        if not self.experts.whole:
            return self.experts.run(x, picks, work), weights
        places = self.experts.among_own(picks, work)
        parts = self.experts.run(x, places, work)
        if not self.ranks.exact:
            self.kernels.call(partial(_clear_others, parts, places))
            return parts, weights
        combined = work.take("combined experts", len(x), picks.shape[1] * self.split.outputs[self.ranks.rank])
        sent = parts.view(picks.numel(), -1).split(self.split.outputs, dim=1)
        self.kernels.call(partial(self._combine, sent, [places] * self.ranks.size, picks, combined))
        return combined, weights

    def _combine(self, sent: Sequence[Tensor], places: Sequence[Tensor], picks: Tensor, out: Tensor) -> None:
        """Send each rank the results that it waits for, and fill `out` from the holders of `picks`."""
        computed, wanted = [each.flatten() >= 0 for each in places], [each.flatten() for each in self._by_holder(picks)]
        self._move_rows(sent, computed, [out.view(picks.numel(), -1)] * self.ranks.size, wanted)

    def _by_holder(self, picks: Tensor) -> list[Tensor]:
        return [(picks >= held.start) & (picks < held.stop) for held in self._held]

    def _move_rows(
        self, sent: Sequence[Tensor], leaving: Sequence[Tensor], into: Sequence[Tensor], arriving: Sequence[Tensor]
    ) -> None:
        """An all-to-all of the rows that the masks pick. Each list is by rank."""
        if self.kernels.synchronous:
            sizes = [int(mask.sum()) * out.shape[1] for out, mask in zip(into, arriving, strict=True)]
            found = self.ranks.swap([rows[mask] for rows, mask in zip(sent, leaving, strict=True)], sizes)
            for out, mask, rows in zip(into, arriving, found, strict=True):
                out[mask] = rows.view(-1, out.shape[1])
        else:
            found = self.ranks.swap(sent, [out.numel() for out in into])
            for out, mask, rows in zip(into, arriving, found, strict=True):
                torch.where(mask[:, None], rows.view(out.shape), out, out=out)


class DataParallelDispatch(Dispatch):
    """For ranks with rows of their own. All have been padded to the same number, and padding goes to no expert."""

    def run(self, x: Tensor, picks: Tensor, weights: Tensor, rows: Rows, work: Workspace) -> tuple[Tensor, Tensor]:
        kernels, ranks, experts, count = self.kernels, self.ranks, self.experts, self.ranks.size * len(x)
        all_picks = work.take_many("all picks", count, picks.shape[1], torch.int32)
        inputs = work.take_many("dispatched rows", count, self.hidden)
        kernels.call(partial(self._share_picks, picks, rows, all_picks))
        places = experts.among_own(all_picks, work)
        kernels.call(partial(self._dispatch, x, picks, places, inputs))
        parts = experts.run(inputs, places, work)
        if not ranks.exact:
            return self._sums(parts, places, weights, work), work.factors(1.0, len(x))
        combined = work.take("combined experts", len(x), picks.shape[1] * self.hidden)
        sent = parts.view(ranks.size, picks.numel(), -1).unbind()
        if experts.whole:
            kernels.call(partial(self._combine, sent, places.chunk(ranks.size), picks, combined))
        else:
            columns = combined.view(-1, self.hidden).split(experts.split.outputs, dim=1)
            kernels.call(partial(ranks.exchange, sent, columns))
        return combined, weights

    def _share_picks(self, picks: Tensor, rows: Rows, out: Tensor) -> None:
        picks.masked_fill_((rows.slots == len(rows.state.fields) - 1)[:, None], -1)
        self.ranks.gather_rows(picks, out)

    def _dispatch(self, x: Tensor, picks: Tensor, places: Tensor, out: Tensor) -> None:
        size = self.ranks.size
        if self.experts.whole and self.kernels.synchronous:
            leaving = [mask.any(1) for mask in self._by_holder(picks)]
            self._move_rows([x] * size, leaving, out.chunk(size), (places >= 0).any(1).chunk(size))
        else:
            self.ranks.gather_rows(x, out)

    def _sums(self, parts: Tensor, places: Tensor, weights: Tensor, work: Workspace) -> Tensor:
        """The weighted sum for each of this rank's rows."""
        all_weights = work.take_many("all weights", len(places), places.shape[1], torch.float32)
        sums, returned = (work.take_many(name, len(parts), self.hidden) for name in ("expert sums", "returned sums"))
        total = work.take("combined experts", len(weights), self.hidden)

        def prepare() -> None:
            self.ranks.gather_rows(weights, all_weights)
            _clear_others(parts, places)

        def combine() -> None:
            self.ranks.all_to_all(sums, returned)
            torch.sum(returned.view(self.ranks.size, *total.shape), dim=0, out=total)

        self.kernels.call(prepare)
        self.kernels.mix(parts, all_weights, sums)
        self.kernels.call(combine)
        return total


def _clear_others(parts: Tensor, places: Tensor) -> None:
    """A weight of 0 would not do, since what is left in a buffer may be NaN."""
    parts.view(*places.shape, -1).masked_fill_((places < 0)[:, :, None], 0)
