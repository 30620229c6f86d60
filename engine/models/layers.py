"""The decoder layer and the output layer, which targets and drafts share."""

from collections.abc import Callable

import torch
from torch import Tensor

from twostroke.engine.kv_cache.storage import LayerCache
from twostroke.engine.models.attention import Attention
from twostroke.engine.models.mla import MLAAttention
from twostroke.engine.models.mlp import Mlp, MoE
from twostroke.engine.models.spec import AttentionSpec, LayerSpec, MlpSpec
from twostroke.engine.models.weight_loader import WeightLoader, return_freed_memory
from twostroke.engine.models.workspace import Workspace
from twostroke.kernels.interface import Rows
from twostroke.kernels.quantized import Weight


class DecoderLayer:
    def __init__(self, load: WeightLoader, prefix: str, spec: LayerSpec, first_key: int = 0, inputs: int = 0) -> None:
        """`inputs` is the width that attention reads, where that is not the residual stream's."""
        self.attention_norm = load.norm(f"{prefix}input_layernorm")
        self.attention: Attention | MLAAttention
        if isinstance(spec.attention, AttentionSpec):
            self.attention = Attention(load, f"{prefix}self_attn.", spec.attention, first_key, inputs)
        else:
            self.attention = MLAAttention(load, f"{prefix}self_attn.", spec.attention, first_key)
        self.mlp_norm = load.norm(f"{prefix}post_attention_layernorm")
        self.mlp: Mlp | MoE
        if isinstance(spec.mlp, MlpSpec):
            self.mlp = Mlp(load, f"{prefix}mlp.", spec.mlp)
        else:
            self.mlp = MoE(load, f"{prefix}mlp.", spec.mlp)
        return_freed_memory()

    def write(self, x: Tensor, rows: Rows, cache: LayerCache, work: Workspace) -> Tensor:
        return self.attention.write(x, self.attention_norm, rows, cache, work)

    def finish(self, queries: Tensor, x: Tensor, rows: Rows, cache: LayerCache, work: Workspace) -> None:
        self.attention.attend(queries, x, rows, cache, work)
        self.mlp.forward(x, self.mlp_norm, work)

    def forward(self, x: Tensor, rows: Rows, cache: LayerCache, work: Workspace) -> None:
        """Update the residual stream `x` in place."""
        self.finish(self.write(x, rows, cache, work), x, rows, cache, work)


class OutputLayer:
    """Hidden states to logits. Each rank computes an equal run of columns, and all end up with them all."""

    def __init__(
        self, load: WeightLoader, name: str, size: int, read: Callable[[], Weight], screened: bool = False
    ) -> None:
        self.kernels, self.ranks, self.size, self.quantize = load.kernels, load.ranks, size, load.quantize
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
