"""What the runner needs of a draft model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from twostroke.engine.kv_cache.storage import CachedLayer, LayerCache, lay_out
from twostroke.engine.models.workspace import Workspace
from twostroke.kernels.interface import Rows, Slots


@dataclass(frozen=True, slots=True)
class DraftRows:
    """The requests to propose for."""

    state: Slots
    slots: Tensor  # [n] int32
    last_features: Tensor  # [slots, feature_width], the target's at each slot's last computed token
    confidence: Tensor  # [n] float32, out

    def lay_out(self, work: Workspace, offset: int, caches: Sequence[LayerCache]) -> Rows:
        """One row for each request, `offset` past its length."""
        count = len(self.slots)
        positions, tokens = work.column("draft positions", count), work.column("draft tokens", count)
        mapping = caches[0].table.slot_mapping[:count]
        rows = Rows(self.state, self.slots, work.counting[: count + 1], 1, positions, positions, tokens, mapping)
        lay_out(work.kernels, rows, work.constant(offset, count), caches)
        return rows


class Draft(Protocol):
    kind: str
    aux_layers: tuple[
        int, ...
    ]  # features are the inputs of these target layers, side by side; if none, the final state
    feature_width: int
    shifted: bool  # the entry at a position is made from the features of the position before
    lazy: bool  # it reads no features, so `extend` can wait until it is next asked to propose
    block: int  # rows for each request in one `propose`

    @property
    def cached_layers(self) -> Sequence[CachedLayer]:
        """The layers that keep something between steps, in the order of `caches`."""

    def extend(self, rows: Rows, features: Tensor, caches: Sequence[LayerCache], work: Workspace) -> None:
        """Write the draft's KV for rows that the target has just computed, over whatever `propose` left there."""

    def propose(self, rows: DraftRows, depth: int, caches: Sequence[LayerCache], work: Workspace) -> None:
        """Write draft number `depth` (from 0) into each slot's tokens, at its length + depth + 1.

        The slots are among those of the call for the depth before, in any order.
        """
