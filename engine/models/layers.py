"""The pieces that model families and drafts share."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from twostroke.cluster.errors import UserError
from twostroke.engine.weights import Weights
from twostroke.engine.workspace import Workspace
from twostroke.kernels.interface import Heads, Kernels, Norm, Rows


@dataclass(frozen=True)
class Loader:
    kernels: Kernels
    weights: Weights
    config: dict[str, Any]

    def norm(self, name: str) -> Norm:
        weight = self.weights.take(f"{name}.weight", self.config["hidden_size"])
        return Norm(weight.to(self.kernels.device, torch.float32, copy=True), self.config["rms_norm_eps"])


def llama_heads(kernels: Kernels, config: dict[str, Any], positions: int) -> Heads:
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if rope.get("rope_type", rope.get("type", "default")) != "default":
        raise UserError(f"rope scaling {rope} is not supported")
    queries = config["num_attention_heads"]
    size = config.get("head_dim") or config["hidden_size"] // queries
    frequencies = 1.0 / rope.get("rope_theta", config.get("rope_theta", 1e4)) ** (torch.arange(0, size, 2) / size)
    angles = torch.arange(positions)[:, None] * frequencies
    table = torch.cat([angles.cos(), angles.sin()], dim=1).to(kernels.device)
    return Heads(queries, config.get("num_key_value_heads") or queries, size, size**-0.5, table)


class DecoderLayer:
    def __init__(self, load: Loader, prefix: str, heads: Heads, intermediate: int) -> None:
        kernels, take, hidden = load.kernels, load.weights.take, load.config["hidden_size"]
        self.kernels, self.heads = kernels, heads
        counts = {"q": heads.queries, "k": heads.kv, "v": heads.kv}
        qkv = [take(f"{prefix}self_attn.{name}_proj.weight", n * heads.size, hidden) for name, n in counts.items()]
        gate_up = [take(f"{prefix}mlp.{name}_proj.weight", intermediate, hidden) for name in ("gate", "up")]
        self.attention_norm = load.norm(f"{prefix}input_layernorm")
        self.qkv = kernels.matrix(torch.cat(qkv))
        self.out = kernels.matrix(take(f"{prefix}self_attn.o_proj.weight", hidden, heads.queries * heads.size))
        self.mlp_norm = load.norm(f"{prefix}post_attention_layernorm")
        self.gate_up = kernels.matrix(torch.cat(gate_up), gated=True)
        self.down = kernels.matrix(take(f"{prefix}mlp.down_proj.weight", hidden, intermediate))

    def make_cache(self, pages: int) -> Tensor:
        return self.kernels.cache(pages, self.heads.kv, self.heads.size)

    def write_kv(self, x: Tensor, rows: Rows, cache: Tensor, work: Workspace) -> Tensor:
        qkv = work.take("qkv", len(rows), self.qkv.outputs)
        self.kernels.linear(x, self.qkv, qkv, self.attention_norm)
        self.kernels.rope_write(qkv, rows, self.heads, cache)
        return qkv

    def forward(self, x: Tensor, rows: Rows, cache: Tensor, work: Workspace) -> None:
        """Update the residual stream `x` in place."""
        qkv = self.write_kv(x, rows, cache, work)
        attended = work.take("attended", len(rows), self.out.inputs)
        self.kernels.attention(qkv, rows, self.heads, cache, attended)
        self.kernels.linear(attended, self.out, x, add=True)
        inner = work.take("inner", len(rows), self.gate_up.outputs)
        self.kernels.linear(x, self.gate_up, inner, self.mlp_norm)
        self.kernels.linear(inner, self.down, x, add=True)
