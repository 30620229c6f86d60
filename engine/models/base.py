"""What the runner needs of a target model."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from torch import Tensor

from twostroke.engine.kv_cache.storage import CachedLayer, Caches
from twostroke.engine.models.workspace import Workspace
from twostroke.kernels.interface import Rows


class Model(Protocol):
    hidden_size: int
    vocab_size: int
    matrix_bytes: int  # of this rank's layers and output layer
    screens: bool  # whether `peaks_only` saves any work

    @property
    def cached_layers(self) -> Sequence[CachedLayer]:
        """The layers that keep something between steps."""

    def forward(
        self,
        rows: Rows,
        caches: Caches,
        work: Workspace,
        hidden: Tensor,
        aux_states: Mapping[int, Tensor],
    ) -> None:
        """Write the rows' KV, their state after the final norm to `hidden`, and layer i's input to aux_states[i]."""

    def logits(self, hidden: Tensor, out: Tensor, peaks_only: bool = False) -> None:
        """With `peaks_only`, all but each row's largest may be rough."""
