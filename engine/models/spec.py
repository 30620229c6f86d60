"""A model as plain data: what a family makes of a config.json, and what the shared layers are built from."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rope:
    size: int  # dimensions that are rotated
    frequencies: tuple[float, ...]  # radians for each position, one for each pair
    magnitude: float = 1.0  # of the cosines and sines


@dataclass(frozen=True)
class AttentionSpec:
    queries: int
    kv: int
    size: int
    rope: Rope
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False
    window: int = 0


@dataclass(frozen=True)
class MLASpec:
    """Multi-head latent attention."""

    queries: int
    query_rank: int | None
    rank: int
    plain_size: int  # of a query or key, apart from its rotated dimensions
    value_size: int
    rope: Rope
    interleaved: bool  # the checkpoint rotates pairs (2i, 2i + 1)
    scale: float
    bias: bool


@dataclass(frozen=True)
class MlpSpec:
    inner: int
    bias: bool = False


@dataclass(frozen=True)
class MoESpec:
    count: int
    picked: int
    inner: int
    normalise: bool
    sigmoid: bool = False  # with a bias for the choice; otherwise a softmax
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0
    shared_inner: int = 0


@dataclass(frozen=True)
class LayerSpec:
    attention: AttentionSpec | MLASpec
    mlp: MlpSpec | MoESpec


@dataclass(frozen=True)
class Architecture:
    hidden: int
    vocab: int
    eps: float
    tied: bool
    layers: tuple[LayerSpec, ...]
    mtp_layers: int = 0  # stored after the model's own layers, and shaped like the last of them
