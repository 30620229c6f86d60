"""Gemma's layer, whose blocks are normalised again before they are added, and its embeddings by layer."""

from torch import Tensor

from twostroke.engine.kv_cache.storage import Caches
from twostroke.engine.models.attention import Attention
from twostroke.engine.models.layers import DecoderLayer
from twostroke.engine.models.moe import MoE
from twostroke.engine.models.spec import LayerSpec, SandwichSpec
from twostroke.engine.models.weight_loader import WeightLoader
from twostroke.engine.models.workspace import Workspace
from twostroke.kernels.activation import TANH_GELU
from twostroke.kernels.interface import Rotary, Rows


class LayerEmbeddings:
    """A small input for each layer, from the token and from its embedding."""

    def __init__(self, load: WeightLoader, vocab: int, layers: int, size: int) -> None:
        self.kernels, self.size, self.width = load.kernels, size, layers * size
        self.table = load.weights.take("model.embed_tokens_per_layer.weight", vocab, self.width).to(load.kernels.device)
        self.projection = load.whole("model.per_layer_model_projection", self.width, load.hidden)
        self.norm = Rotary(size, load.norm("model.per_layer_projection_norm", size))

    def compute(self, x: Tensor, rows: Rows, work: Workspace) -> None:
        inputs, own = (work.take(name, len(x), self.width) for name in ("layer inputs", "layer embeddings"))
        self.kernels.linear(x, self.projection, inputs)
        work.scale(inputs, x.shape[1] ** -0.5)
        self.kernels.rotate(inputs, rows.positions, self.norm)
        self.kernels.gather(self.table, rows.tokens, own)
        self.kernels.mix(own, work.factors(self.size**0.5, len(x)), inputs, add=True)
        work.scale(inputs, 0.5**0.5)

    def of_layer(self, index: int, rows: int, work: Workspace) -> Tensor:
        return work.take("layer inputs", rows, self.width)[:, index * self.size :][:, : self.size]


class SandwichLayer(DecoderLayer):
    mlp_norm_name = "pre_feedforward_layernorm"

    def __init__(
        self,
        load: WeightLoader,
        index: int,
        spec: LayerSpec,
        source: Attention | None,
        embeddings: LayerEmbeddings | None,
    ) -> None:
        prefix, own = f"model.layers.{index}.", spec.residual
        assert isinstance(own, SandwichSpec)
        super().__init__(load, prefix, spec, kv_source=source)
        self.index, self.embeddings = index, embeddings
        self.after_attention = load.norm(f"{prefix}post_attention_layernorm")
        self.after_mlp = load.norm(f"{prefix}post_feedforward_layernorm")
        self.scalar = float(load.weights.take(f"{prefix}layer_scalar", 1)) if own.scalar else 1.0
        self.experts = MoE(load, f"{prefix}mlp.", own.experts) if own.experts else None
        if self.experts:
            self.after_dense = load.norm(f"{prefix}post_feedforward_layernorm_1")
            self.before_experts = load.norm(f"{prefix}pre_feedforward_layernorm_2")
            self.after_experts = load.norm(f"{prefix}post_feedforward_layernorm_2")
        if embeddings:
            self.input_gate = load.whole(f"{prefix}per_layer_input_gate", embeddings.size, load.hidden)
            self.input_projection = load.whole(f"{prefix}per_layer_projection", load.hidden, embeddings.size)
            self.after_input = load.norm(f"{prefix}post_per_layer_input_norm")

    def finish(self, queries: Tensor, x: Tensor, rows: Rows, caches: Caches, work: Workspace) -> None:
        kernels, (count, hidden) = self.kernels, x.shape
        block = work.cleared("block", count, hidden)
        self.attention.attend(queries, block, rows, caches, work)
        kernels.norm(block, self.after_attention, block)
        work.add(block, x)

        self.mlp.add(x, self.mlp_norm, rows, work, work.cleared("block", count, hidden))
        if self.experts:
            routed = work.cleared("routed", count, hidden)
            self.experts.add(x, self.before_experts, rows, work, routed)
            kernels.norm(block, self.after_dense, block)
            kernels.norm(routed, self.after_experts, routed)
            work.add(routed, block)
        kernels.norm(block, self.after_mlp, block)
        work.add(block, x)

        if self.embeddings:
            gates, inner = (work.take(name, count, self.embeddings.size) for name in ("input gates", "gated input"))
            kernels.linear(x, self.input_gate, gates)
            kernels.activate(gates, self.embeddings.of_layer(self.index, count, work), TANH_GELU, inner)
            kernels.linear(inner, self.input_projection, block)
            kernels.norm(block, self.after_input, block)
            work.add(block, x)
        work.scale(x, self.scalar)
