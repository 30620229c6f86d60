"""What the runner needs of a target model."""

from collections.abc import Mapping
from typing import Protocol

from torch import Tensor

from twostroke.engine.models.workspace import Workspace
from twostroke.kernels.interface import Rows


class Model(Protocol):
    hidden_size: int
    vocab_size: int

    @property
    def screens(self) -> bool:
        """Whether `peaks_only` saves any work."""

    def make_caches(self, pages: int) -> list[Tensor]:
        """Zeroed KV for each layer, with pages as the first dimension."""

    def forward(
        self, rows: Rows, caches: list[Tensor], work: Workspace, hidden: Tensor, aux_layers: Mapping[int, Tensor]
    ) -> None:
        """Write the rows' KV, their state after the final norm to `hidden`, and the input of layer i to taps[i]."""

    def logits(self, hidden: Tensor, out: Tensor, peaks_only: bool = False) -> None:
        """With `peaks_only`, all but each row's largest may be rough."""
