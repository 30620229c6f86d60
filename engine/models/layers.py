"""A decoder layer: attention of any kind, then an MLP or MoE, each added to the residual stream."""

from torch import Tensor

from twostroke.cluster.memory import return_freed_memory
from twostroke.engine.kv_cache.storage import Caches
from twostroke.engine.models.attention import Attention
from twostroke.engine.models.block_attention import BlockAttention
from twostroke.engine.models.compressed_attention import CompressedAttention
from twostroke.engine.models.delta_net import GatedDeltaNet
from twostroke.engine.models.mla import MLAAttention
from twostroke.engine.models.mlp import Mlp
from twostroke.engine.models.moe import MoE
from twostroke.engine.models.spec import (
    AttentionSpec,
    BlocksSpec,
    CompressedAttentionSpec,
    DeltaNetSpec,
    LayerSpec,
    MLASpec,
    MlpSpec,
)
from twostroke.engine.models.weight_loader import WeightLoader
from twostroke.engine.models.workspace import Workspace
from twostroke.kernels.interface import Rows


class DecoderLayer:
    mlp_norm_name = "post_attention_layernorm"

    def __init__(
        self,
        load: WeightLoader,
        prefix: str,
        spec: LayerSpec,
        first_key: int = 0,
        inputs: int = 0,
        kv_source: Attention | None = None,
    ) -> None:
        """`inputs` is the width that attention reads, where that is not the residual stream's."""
        self.kernels = load.kernels
        self.attention_norm = load.norm(f"{prefix}input_layernorm")
        self.attention: Attention | BlockAttention | MLAAttention | CompressedAttention | GatedDeltaNet
        match spec.attention:
            case AttentionSpec(blocks=BlocksSpec() as blocks):
                self.attention = BlockAttention(load, f"{prefix}self_attn.", spec.attention, blocks)
            case AttentionSpec():
                self.attention = Attention(load, f"{prefix}self_attn.", spec.attention, first_key, inputs, kv_source)
            case MLASpec():
                self.attention = MLAAttention(load, f"{prefix}self_attn.", spec.attention, first_key)
            case CompressedAttentionSpec():
                self.attention = CompressedAttention(load, f"{prefix}attn.", spec.attention, first_key)
            case DeltaNetSpec():
                self.attention = GatedDeltaNet(load, f"{prefix}linear_attn.", spec.attention)
        self.mlp_norm = load.norm(prefix + self.mlp_norm_name)
        self.mlp: Mlp | MoE
        if isinstance(spec.mlp, MlpSpec):
            self.mlp = Mlp(load, f"{prefix}mlp.", spec.mlp)
        else:
            self.mlp = MoE(load, f"{prefix}mlp.", spec.mlp)
        return_freed_memory()

    def write(self, x: Tensor, rows: Rows, caches: Caches, work: Workspace) -> Tensor:
        """Store the rows' KV, and give what `finish` goes on from."""
        return self.attention.write(x, self.attention_norm, rows, caches, work)

    def finish(self, queries: Tensor, x: Tensor, rows: Rows, caches: Caches, work: Workspace) -> None:
        self.attention.attend(queries, x, rows, caches, work)
        self.mlp.add(x, self.mlp_norm, rows, work, x)

    def forward(self, x: Tensor, rows: Rows, caches: Caches, work: Workspace) -> None:
        """Update the residual stream `x` in place."""
        self.finish(self.write(x, rows, caches, work), x, rows, caches, work)
