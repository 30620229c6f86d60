"""What the runner needs of a draft model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from twostroke.engine.kv_cache.storage import CachedLayer, Caches, first_table, lay_out
from twostroke.engine.models.workspace import Workspace
from twostroke.kernels.interface import LENGTH, Rows, Slots


@dataclass(frozen=True, slots=True)
class DraftRows:
    """The requests to propose for."""

    state: Slots
    slots: Tensor  # [n] int32
    last_features: Tensor  # [slots, feature_width], the target's at each slot's last computed token
    confidence: Tensor  # [n] float32, out

    def lay_out(self, work: Workspace, offset: int, caches: Caches) -> Rows:
        """One row for each request, `offset` past its length."""
        count = len(self.slots)
        positions, tokens = work.column("draft positions", count), work.column("draft tokens", count)
        mapping = first_table(caches).slot_mapping[:count]
        rows = Rows(self.state, self.slots, work.counting[: count + 1], 1, positions, positions, tokens, mapping)
        lay_out(work.kernels, rows, work.constant(offset, count), caches)
        return rows

    def lay_out_runs(self, work: Workspace, size: int, caches: Caches, offsets_for: Callable[[Tensor], Tensor]) -> Rows:
        """`size` rows for each request. `offsets_for` maps the requests' lengths [n, 1] to the rows' [n, size]."""
        count, names = len(self.slots), ("slots", "offsets", "positions", "tokens")
        slots, offsets, positions, tokens = (work.column(f"run {name}", count * size) for name in names)
        starts, mapping = work.column("run starts", count + 1), first_table(caches).slot_mapping[: count * size]

        def spread() -> None:
            torch.mul(work.counting[: count + 1], size, out=starts)
            slots.view(count, size).copy_(self.slots[:, None])
            offsets.view(count, size).copy_(offsets_for(self.state.fields[self.slots, LENGTH][:, None]))

        rows = Rows(self.state, slots, starts, size, positions, positions, tokens, mapping)
        work.kernels.call(spread)
        lay_out(work.kernels, rows, offsets, caches)
        return rows


class Draft(Protocol):
    kind: str
    # Features are the inputs of these target layers, side by side; if there are none, the final state.
    aux_layers: tuple[int, ...]
    feature_width: int
    shifted: bool  # the entry at a position is made from the features of the position before
    lazy: bool  # it reads no features, so `extend` can wait until it is next asked to propose
    block: int  # rows for each request in one `propose`

    @property
    def cached_layers(self) -> Sequence[CachedLayer]:
        """The layers that keep something between steps."""

    def extend(self, rows: Rows, features: Tensor, caches: Caches, work: Workspace) -> None:
        """Write the draft's KV for rows that the target has just computed, over whatever `propose` left there."""

    def propose(self, rows: DraftRows, depth: int, caches: Caches, work: Workspace) -> None:
        """Write draft number `depth` (from 0) into each slot's tokens, at its length + depth + 1.

        The slots are among those of the call for the depth before, in any order.
        """
