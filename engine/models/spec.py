"""A model as plain data: what a family makes of a config.json, and what the shared layers are built from."""

from dataclasses import dataclass

from twostroke.kernels.activation import Activation


@dataclass(frozen=True)
class Rope:
    size: int  # dimensions that are rotated
    frequencies: tuple[float, ...]  # radians for each position, one for each pair
    magnitude: float = 1.0  # of the cosines and sines


@dataclass(frozen=True)
class BlocksSpec:
    """An index head for each KV head, which chooses the blocks of positions that it reads."""

    size: int  # of an index head
    block: int
    top: int  # blocks, with the local ones
    local: int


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
    gated: bool = False  # each head's rows of q_proj are its query, then a sigmoid gate on its output
    scale: float | None = None  # of the scores, if not size ** -0.5
    sinks: bool = False
    norm_across_heads: bool = False  # of the queries, and of the keys
    value_norm: bool = False  # over each head, without a weight
    values_from_keys: bool = False  # there is no v_proj
    kv_source: int | None = None  # the earlier layer whose KV it reads, having none
    blocks: BlocksSpec | None = None


@dataclass(frozen=True)
class IndexerSpec:
    """Scores every position, or every compressed entry, so that attention reads only the best."""

    heads: int
    size: int
    top: int
    interleaved: bool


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
    indexer: IndexerSpec | None = None
    reuses_selection: bool = False  # that of the last layer with an indexer


@dataclass(frozen=True)
class CompressedAttentionSpec:
    """DeepSeek-V4's: one vector is key and value for all heads, in a window and pooled over runs of tokens."""

    queries: int
    query_rank: int
    size: int
    rope: Rope  # of the last dimensions
    window: int
    out_groups: int
    out_rank: int  # of each group
    ratio: int = 0  # tokens in a compressed entry; 0 for the window alone
    indexer: IndexerSpec | None = None  # with one, entries overlap


@dataclass(frozen=True)
class DeltaNetSpec:
    """Gated DeltaNet, a linear attention with a recurrent state."""

    keys: int
    values: int
    key_size: int
    value_size: int
    taps: int  # of the convolution


@dataclass(frozen=True)
class MlpSpec:
    inner: int
    bias: bool = False
    activation: Activation | None = None  # plain SiLU without one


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
    shared_gated: bool = False  # by one sigmoid, as in Qwen
    activation: Activation | None = None
    sqrt_softplus: bool = False  # in place of the sigmoid
    hashed_tokens: int = 0  # if set, a table of this many tokens picks the experts
    gpt_oss: bool = False  # biases everywhere; gate and up alternate, and plain weights are transposed
    scaled_router: bool = False  # Gemma's has a norm of its own, and a scale for each expert


@dataclass(frozen=True)
class SandwichSpec:
    """Gemma's layer, with a norm after each block too."""

    experts: MoESpec | None = None  # beside the MLP
    scalar: bool = False  # a factor of the layer's output
    inputs: int = 0  # the width of the layer's own embedding


@dataclass(frozen=True)
class StreamsSpec:
    """Hyper-connections: several residual streams, which each block reads, writes and mixes through gates."""

    count: int
    eps: float
    rounds: int


@dataclass(frozen=True)
class LayerSpec:
    attention: AttentionSpec | MLASpec | CompressedAttentionSpec | DeltaNetSpec
    mlp: MlpSpec | MoESpec
    residual: SandwichSpec | StreamsSpec | None = None


@dataclass(frozen=True)
class MtpNames:
    """An MTP layer's parts, after its prefix. These are DeepSeek-V3's."""

    embedding_norm: str = "enorm"
    hidden_norm: str = "hnorm"
    projection: str = "eh_proj"
    layer: str = ""
    norm: str = "shared_head.norm"


@dataclass(frozen=True)
class MtpLayers:
    """A checkpoint's own. Only the first is run."""

    prefixes: tuple[str, ...]
    layer: LayerSpec
    names: MtpNames = MtpNames()
    shares_selection: bool = False  # later depths read the positions that the first one's indexer chose


@dataclass(frozen=True)
class DsparkLayers:
    """A checkpoint's own DSpark, under mtp.0 and on."""

    layers: tuple[LayerSpec, ...]
    aux_layers: tuple[int, ...]
    block: int
    mask_token: int
    markov_rank: int


@dataclass(frozen=True)
class Architecture:
    hidden: int
    vocab: int
    eps: float
    tied: bool
    layers: tuple[LayerSpec, ...]
    mtp: MtpLayers | None = None
    norm_offset: float = 0.0  # a norm scales by its weight plus this
    dspark: DsparkLayers | None = None
    embedding_scale: float = 1.0
    logit_cap: float = 0.0

    @property
    def draft_prefixes(self) -> tuple[str, ...]:
        """Of the tensors of its own drafts. The one that is run has the first prefix, and none of the others."""
        return self.mtp.prefixes if self.mtp else ("mtp.",) if self.dspark else ()
