"""The output layer, which targets and drafts share."""

from collections.abc import Callable

import torch
from torch import Tensor

from twostroke.cluster.memory import return_freed_memory
from twostroke.engine.models.weight_loader import WeightLoader
from twostroke.kernels.quantized import Weight


class OutputLayer:
    """Hidden states to logits. Each rank computes an equal run of columns, and all end up with them all."""

    def __init__(
        self,
        load: WeightLoader,
        name: str,
        size: int,
        read: Callable[[], Weight],
        screened: bool = False,
        cap: float = 0.0,
    ) -> None:
        self.kernels, self.ranks, self.size, self.quantize = load.kernels, load.ranks, size, load.quantize
        self.cap = cap
        width = -(-size // self.ranks.size)
        own: slice | Tensor = slice(first := self.ranks.rank * width, first + width)
        if first + width > size:  # the columns past the end are never gathered
            own = torch.arange(first, first + width).clamp(max=size - 1)
        self.matrix = load.pack(name, lambda: read()[own])
        self.screen = load.screen(name, read) if screened and self.ranks.size == 1 else None
        return_freed_memory()

    def forward(self, hidden: Tensor, out: Tensor, peaks_only: bool = False) -> None:
        if peaks_only and self.screen:
            self.kernels.peak_linear(hidden, self.matrix, self.screen, out)
        elif self.ranks.size == 1:
            self.kernels.linear(hidden, self.matrix, out)
        else:
            # The front of `out` serves as scratch, so that no second buffer of logits is held.
            own = out[:, : self.matrix.outputs]
            self.kernels.linear(hidden, self.matrix, own)
            self.ranks.all_gather(self.kernels, own, out)
        if self.cap:
            self.kernels.soft_cap(out, self.cap)
