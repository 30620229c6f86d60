"""The operations that models are written against. `reference`, `cpu` and `gpu` each implement them all.

Every operation writes into tensors that the caller owns and returns nothing, so a sequence of calls can be recorded
and replayed. Two-dimensional tensors may have any row stride; indices are int32.
A row's result depends on that row alone, bit for bit (on a GPU, only when asked to be reproducible).
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from twostroke.cluster.pages import PAGE_TOKENS
from twostroke.kernels.activation import Activation
from twostroke.kernels.delta_rule import DeltaHeads, DeltaState
from twostroke.kernels.quantized import Coding, QuantizedWeight, Weight
from twostroke.kernels.recall import Recall, add_recall, latest_tokens

# Columns of `Slots.fields`. The last three hold the bits of a float32.
LENGTH, WRITE_FROM, SEED_LOW, SEED_HIGH, TOP_K, TEMPERATURE, TOP_P, MIN_P = range(8)
FIELDS = 8

# Columns of the `runs` that `accept` takes: the slot; the row of its last known token; its known and drafted rows;
# where the sample of that row is in `chosen`, or -1; and the drafts to accept regardless, or -1.
RUN_SLOT, RUN_ROW, RUN_KNOWN, RUN_DRAFTS, RUN_SAMPLE, RUN_FORCED = range(6)
RUN_COLUMNS = 6

NO_TOKEN = -1  # sampled from logits that are not numbers


@dataclass(frozen=True, slots=True)
class Slots:
    """Each request's state on the device, all int32. The last slot is nobody's: padding rows point at it."""

    fields: Tensor  # [slots, FIELDS]
    tokens: Tensor  # [slots, width], by position
    pages: Tensor  # [slots, width / PAGE_TOKENS]


@dataclass(frozen=True, slots=True)
class Rows:
    """A ragged batch of token rows, all int32. One request's rows are adjacent, at rising positions."""

    state: Slots
    slots: Tensor  # [rows]
    starts: Tensor  # [requests + 1], each request's first row; padding requests are empty, padding rows follow all
    longest: int  # no request has more rows than this
    positions: Tensor  # [rows]
    horizons: Tensor  # [rows], the last position that the row sees; `positions` itself when attention is causal
    tokens: Tensor  # [rows]
    slot_mapping: Tensor  # [rows], page * entries in a page + offset where the row's KV goes, or -1 for nowhere
    draft_rows: Tensor | None = None  # [rows], a draft's row in `DeltaState.drafts`, or -1 for a known token

    def __len__(self) -> int:
        return self.slots.shape[0]


@dataclass(frozen=True, slots=True)
class Matrix:
    """A weight of shape [outputs, inputs] in a kernel set's own layout."""

    data: Tensor
    outputs: int  # of a gated matrix, half its rows
    inputs: int
    gated: bool = False
    bias: Tensor | None = None
    scales: Tensor | None = None  # of int8 weights; of a `QuantizedWeight`, one for each row
    coding: Coding | None = None  # set if it was a `QuantizedWeight`
    group_scales: Tensor | None = None  # these two, unless the layout has them in `data`
    zeros: Tensor | None = None
    order: Tensor | None = None  # as `QuantizedWeight.in_groups` gives it
    errors: Tensor | None = None  # of a screen, the coarse copy of a matrix: bounds on how far it is from that

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for name in _STACKED if (part := getattr(self, name)) is not None)


@dataclass(frozen=True, slots=True)
class Norm:
    """RMS normalisation: x / sqrt(mean(x ** 2) + eps) * weight."""

    weight: Tensor  # float32
    eps: float


@dataclass(frozen=True, slots=True)
class Heads:
    """One layer's attention."""

    queries: int
    kv: int
    size: int
    scale: float
    rope: Tensor  # [positions, rotated] float32, cosines then sines; pairs are (i, i + rotated / 2), the rest is kept
    query_norm: Norm | None = None  # over each head, before the rotation
    key_norm: Norm | None = None
    window: int = 0  # when set, a row sees only this many positions, its own included
    first_key: int = 0  # positions before this are masked; a row that sees no key gives zeros
    sinks: Tensor | None = None  # [queries] float32, a score that joins each head's softmax and has no value


@dataclass(frozen=True, slots=True)
class Rotary:
    """What `rotate` does to each head: a norm, then a rotation of some of its dimensions. Either may be left out."""

    size: int
    norm: Norm | None = None
    bias: Tensor | None = None  # makes it a LayerNorm: the mean is taken off first, and this is added last
    rope: Tensor | None = None  # as in `Heads`
    first: int = 0  # of the rotated dimensions
    interleaved: bool = False  # pairs are neighbours
    inverse: bool = False
    back: int = 0  # it rotates to this many positions earlier, or to 0


@dataclass(frozen=True, slots=True)
class Proposal:
    """Makes `sample` a draft's: over a smaller vocabulary, and writing each choice into its slot's tokens."""

    token_ids: Tensor  # [columns] int32 ascending, the target's id for each column of the logits
    confidence: Tensor  # [n] float32, out: the choice's softmax probability (at temperature 1 when greedy)
    recalled: Tensor | None = None  # [n, RECALLED] int32 contiguous, the ids of columns before those, from `recall`


@dataclass(frozen=True, slots=True)
class Routing:
    """How a row picks its experts.

    Scores are the softmax of the router's logits, or their sigmoid. Experts are ranked by score + bias, the lowest
    index first among equals. They form `groups` equal runs, each ranked by the sum of its best two, and only those in
    the best `top_groups` can be picked. A pick's weight is its score (without the bias), over the sum of the picked
    scores if `normalise`, times `scale`.
    """

    sigmoid: bool
    bias: Tensor  # [experts] float32
    groups: int = 1
    top_groups: int = 1
    normalise: bool = False
    scale: float = 1.0
    sqrt_softplus: bool = False  # the scores, in place of either
    expert_scales: Tensor | None = None  # [experts] float32, a last factor of each pick's weight
    table: Tensor | None = None  # [vocabulary, k] int32 contiguous: each token's picks, in place of the ranking
    repeats: Tensor | None = None  # the same in float32: a factor of each of those picks' scores


@dataclass(frozen=True, slots=True)
class MLAHeads:
    """One layer's MLA. A token's KV is `rank` values and one rotated key, shared by every head."""

    queries: int
    rank: int
    rotated: int
    scale: float
    rope: Tensor  # [positions, rotated] float32, as in `Heads`
    norm: Norm  # of the `rank` values
    first_key: int = 0  # these two as in `Heads`
    sinks: Tensor | None = None


@dataclass(frozen=True, slots=True)
class Entries:
    """The entries of a cache from `mla_cache` that a row reads, of those that are whole at its horizon."""

    cache: Tensor
    pages: Tensor  # each slot's page table
    tokens_per_entry: int = 1
    window: int = 0  # when set, only this many of the last
    selected: Tensor | None = None  # [rows, k] int32 contiguous: only these, ascending and then -1


@dataclass(frozen=True, slots=True)
class Compressor:
    """Pools each run of `ratio` rows into one entry, by a softmax over the rows for each channel.

    A row is values, then as many gates. With `overlap` both are twice as wide as an entry, which pools the first halves
    of the run before with the second halves of its own.
    """

    ratio: int
    overlap: bool
    bias: Tensor  # [ratio, a row's gates] float32 contiguous, by the row's place in its run


@dataclass(frozen=True, slots=True)
class StreamGates:
    """Hyper-connections: how a block reads from n residual streams, writes to them, and mixes them.

    From mixes * scales + biases come n read gates, sigmoid + eps; n write gates, 2 * sigmoid; and an n by n matrix.
    That is a softmax of each row, plus eps, whose columns and rows are then divided in turn by their sums plus eps:
    the columns `rounds` times.
    """

    streams: int
    scales: Tensor  # float32, one for each mix
    biases: Tensor
    eps: float
    rounds: int


class LocalKey(tuple[Hashable, ...]):
    """Names a recording that a rank may replay while the others don't. It holds no collective."""


class UnlikeMatrices(ValueError):
    """A stack's matrices must have one layout."""


_STACKED = ("data", "scales", "group_scales", "zeros", "order")


def stacked(matrices: Iterator[Matrix], count: int) -> Matrix:
    """Copies them in one at a time, so that they are never all held twice."""
    first = next(matrices)
    held = {name: part for name in _STACKED if name != "order" and (part := getattr(first, name)) is not None}
    stacks, orders = {name: part.new_empty(count, *part.shape) for name, part in held.items()}, []
    for index in range(count):
        matrix = next(matrices) if index else first
        if _form(matrix) != _form(first):
            raise UnlikeMatrices(f"number {index} is quantized otherwise than the first")
        for name, stack in stacks.items():
            stack[index] = getattr(matrix, name)
        orders.append(matrix.order)
    if (like := next((order for order in orders if order is not None), None)) is not None:
        # GPTQ leaves an expert in order if no calibration token reached it.
        in_order = torch.arange(len(like)).to(like)
        in_order[first.inputs :] = -1
        stacks["order"] = torch.stack([in_order if order is None else order for order in orders])
    return replace(first, **stacks)


def _form(matrix: Matrix) -> object:
    return matrix.coding, [getattr(getattr(matrix, name), "shape", None) for name in _STACKED if name != "order"]


class Kernels(ABC):
    name: str
    device: torch.device
    dtype: torch.dtype  # of activations
    kv_layout: str  # workers can exchange pages only if this is equal
    arithmetic: str  # workers give the same bits only if this is equal
    synchronous: bool = True  # results are there when a call returns, so reading one costs nothing
    int8_inputs: bool = False  # a GEMM with a `QuantizedWeight` may round its inputs to int8
    packing: str = ""  # if set, any process with the same value packs the same bytes, and they are on the host
    int8_guesses: bool = False  # a matrix that only ranks a draft's guesses is better kept as int8
    head_runs: int = 1  # a page of `cache` is this many runs, each with an equal part for every head in turn

    # Memory

    @abstractmethod
    def matrix(self, weight: Weight, bias: Tensor | None = None, gated: bool = False, int8: bool = False) -> Matrix:
        """Pack a host weight. A gated one is the gate's rows, then the up projection's. `int8` rounds a plain one."""

    def quantize(self, weight: Tensor, format: str) -> QuantizedWeight:
        """Round a host weight to int4, int5 or int6."""
        raise ValueError(f"the {self.name} kernels can't quantize")

    def stack(self, weights: Iterable[Weight], count: int, gated: bool = False, int8: bool = False) -> Matrix:
        """Pack `count` weights of one shape for `grouped_linear`. Every tensor gains a dimension, in front."""
        return stacked((self.matrix(weight, gated=gated, int8=int8) for weight in weights), count)

    def screens(self, matrix: Matrix) -> bool:
        """Whether `peak_linear` is faster than `linear` for this unquantized matrix."""
        return False

    def screen(self, weight: Tensor) -> Matrix:
        """What `peak_linear` then needs beside it."""
        raise ValueError(f"the {self.name} kernels don't screen")

    @abstractmethod
    def cache(self, pages: int, kv_heads: int, head_size: int) -> Tensor:
        """One layer's zeroed KV: [pages, ...], contiguous, laid out within a page as this set likes."""

    @abstractmethod
    def mla_cache(self, pages: int, rank: int, rotated: int, entries: int = PAGE_TOKENS) -> Tensor:
        """Like `cache`, as [pages, entries, ...], with rank + rotated values in each entry."""

    def zeros(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def upload(self, values: np.ndarray, out: Tensor) -> None:
        """Copy host values to the device, in order with other calls. The caller may reuse `values` at once."""
        out.numpy()[...] = values

    def poke(self, indices: list[int], values: list[int], out: Tensor) -> None:
        """out[indices] = values, for distinct indices into flat int32, in order with other calls."""
        out.numpy()[indices] = values

    def download(self, source: Tensor) -> Callable[[], np.ndarray]:
        """Start copying to the host; the returned function waits for the copy."""
        values = source.numpy().copy()
        return lambda: values

    def pack_pages(self, caches: list[Tensor], pages: list[int]) -> Tensor:
        """Copy pages out of every layer, for the link: uint8 [pages, bytes], on the device."""
        return torch.cat([cache[pages].flatten(1).view(torch.uint8) for cache in caches], dim=1)

    def unpack_pages(self, packed: Tensor, caches: list[Tensor], pages: list[int]) -> None:
        """The reverse of `pack_pages`."""
        for cache, part in zip(caches, packed.split([cache[0].nbytes for cache in caches], dim=1), strict=True):
            cache.flatten(1).view(torch.uint8)[pages] = part

    # Recording

    def bucket(self, count: int) -> int:
        """The size to pad a batch to, so that few recordings cover all batches."""
        return count

    def shape_key(self, rows: Rows) -> Hashable:
        """As much of a batch's shape as this set's recordings depend on."""
        return len(rows), len(rows.starts), rows.longest

    def replay(self, key: Hashable, calls: Callable[[], None]) -> None:
        """Have the effect of `calls()`, perhaps from a recording made when `key` was first seen. May nest.

        So `calls` makes only kernel calls, the same ones on the same buffers for the same key.
        """
        calls()

    def forget_recordings(self) -> None:  # noqa: B027
        """Before another runner uses the same keys."""

    def call(self, function: Callable[[], None]) -> None:
        """Run plain torch code at this point of a recording, on every replay: a collective, say."""
        function()

    # Rows

    @abstractmethod
    def lay_out(self, rows: Rows, offsets: Tensor, tokens_per_entry: int = 1) -> None:
        """Fill in the positions (the slot's length + offsets), tokens and slot mapping (-1 below its WRITE_FROM).

        Where an entry stands for a run of tokens, only the run's last row is mapped. A page then holds
        PAGE_TOKENS / tokens_per_entry entries, or one if the run is longer. `tokens_per_entry` is a power of two.
        """

    @abstractmethod
    def gather(self, table: Tensor, index: Tensor, out: Tensor) -> None:
        """out[i] = table[index[i]], converted from the table's floating type."""

    @abstractmethod
    def scatter(self, source: Tensor, index: Tensor, table: Tensor) -> None:
        """table[index[i]] = source[i], unless that index is negative."""

    @abstractmethod
    def norm(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        """out = norm(x); `out` may be `x`."""

    @abstractmethod
    def gate(self, x: Tensor, gates: Tensor, silu: bool = False, norm: Norm | None = None) -> None:
        """x *= sigmoid(gates), or silu(gates), after `norm` over each run of its width. `gates` may be one column."""

    @abstractmethod
    def activate(self, gates: Tensor, ups: Tensor, activation: Activation, out: Tensor) -> None:
        """All three have one shape."""

    @abstractmethod
    def soft_cap(self, x: Tensor, cap: float) -> None:
        """x = cap * tanh(x / cap)."""

    @abstractmethod
    def rotate(self, x: Tensor, positions: Tensor, rotary: Rotary) -> None:
        """In place, for each head of each row."""

    @abstractmethod
    def gate_streams(self, mixes: Tensor, gates: StreamGates, out: Tensor) -> None:
        """out: the read gates; then for each stream its column of the matrix, and its write gate. Both are float32.

        If `mixes` has only n columns, there are only the read gates.
        """

    # GEMM

    @abstractmethod
    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, norm: Norm | None = None, add: bool = False) -> None:
        """out = norm(x) @ matrix.T + bias, or out += that. A gated matrix gives silu(gate) * up.

        `out` has the activations' type, or float32 for logits.
        """

    def peak_linear(self, x: Tensor, matrix: Matrix, screen: Matrix, out: Tensor) -> None:
        """Like `linear`, but only each row's largest values are sure to be exact. The others stay below them."""
        self.linear(x, matrix, out)

    # Attention and MLA

    @abstractmethod
    def rope_write(self, qkv: Tensor, rows: Rows, heads: Heads, cache: Tensor) -> None:
        """Normalise and rotate the queries in place, likewise the keys, and store keys and values by the slot mapping.

        qkv: [rows, (queries + 2 * kv) * size]; its keys are undefined afterwards
        """

    @abstractmethod
    def attention(self, qkv: Tensor, rows: Rows, heads: Heads, cache: Tensor, out: Tensor) -> None:
        """Attend from the queries at the front of `qkv` to the cache alone. out: [rows, queries * size]."""

    @abstractmethod
    def mla_write(self, kv: Tensor, rotary: Tensor, rows: Rows, heads: MLAHeads, cache: Tensor) -> None:
        """Rotate `rotary` in place; normalise the front of `kv`, rotate its rest, and store both by the slot mapping.

        kv:     [rows, rank + rotated], undefined afterwards
        rotary: [rows, queries * rotated], the part of the queries that carries position
        """

    @abstractmethod
    def mla_attention(
        self, absorbed: Tensor, rotary: Tensor, rows: Rows, heads: MLAHeads, cache: Tensor, out: Tensor
    ) -> None:
        """Attend with scores (absorbed . latent + rotary . key) * scale; the values are the latents.

        absorbed, out: [rows, queries * rank]
        """

    # Sparse and compressed attention

    def store_entries(self, x: Tensor, slot_mapping: Tensor, cache: Tensor, rotated: int = 0) -> None:
        """Write rows as they are to a cache from `mla_cache`."""
        self.scatter(x, slot_mapping, cache.flatten(0, 1))

    @abstractmethod
    def compress(self, rows: Rows, pending: Tensor, compressor: Compressor, ends: Tensor, out: Tensor) -> None:
        """Pool the run of each row where `ends` is not negative, in the order of position.

        pending: [pages, PAGE_TOKENS, row] float32, addressed by the rows' page table
        """

    @abstractmethod
    def select(self, queries: Tensor, weights: Tensor, rows: Rows, keys: Entries, first_key: int, out: Tensor) -> None:
        """The indexer: each row's k best entries from `first_key` on, as `Entries.selected` takes them.

        A score is the sum over the heads of weight * relu(query . key). Of equal scores the earlier entry is better.

        queries: [rows, heads * size]
        weights: [rows, heads] float32
        """

    @abstractmethod
    def select_blocks(self, query: Tensor, rows: Rows, keys: Entries, block: int, local: int, out: Tensor) -> None:
        """As `select`, but of whole blocks of positions, each scored by its best query . key.

        `block` is a power of two. The last `local` blocks, at least one, are always kept.
        """

    @abstractmethod
    def sparse_attention(
        self, absorbed: Tensor, rotary: Tensor, rows: Rows, heads: MLAHeads, sources: Sequence[Entries], out: Tensor
    ) -> None:
        """`mla_attention` with one softmax over a window, or a source without one, or both in that order."""

    # Gated DeltaNet

    @abstractmethod
    def delta_state_size(self, heads: DeltaHeads) -> int:
        """The float32 values of one request's state, which start as zeros.

        They are each value head's matrix, then the channels of the convolution's last inputs, then any padding.
        """

    def delta_matrix_size(self, heads: DeltaHeads) -> int:
        """Those of one matrix, laid out as this set likes."""
        return heads.key_size * heads.value_size

    @abstractmethod
    def delta_rule(self, x: Tensor, rows: Rows, heads: DeltaHeads, state: DeltaState, out: Tensor) -> None:
        """Run the rows through the convolution and the rule, in turn. Only known rows change the live state.

        Where a row's slot mapping is above 0, that snapshot gets the state after the row.

        x:   [rows, heads.inputs]
        out: [rows, values * value_size]
        """

    @abstractmethod
    def commit_delta_rule(self, runs: Tensor, emitted: Tensor, heads: DeltaHeads, state: DeltaState) -> None:
        """After `accept`, apply each run's accepted rows of `state.drafts` to its live state."""

    # MoE

    @abstractmethod
    def route(
        self, logits: Tensor, routing: Routing, picks: Tensor, weights: Tensor, tokens: Tensor | None = None
    ) -> None:
        """Pick each row's experts, best first; or by its token, if the routing has a table.

        logits:  [rows, experts] float32
        picks:   [rows, k] int32, out
        weights: [rows, k] float32, out
        """

    @abstractmethod
    def grouped_linear(self, x: Tensor, stack: Matrix, picks: Tensor | None, out: Tensor, among: int = 0) -> None:
        """Part j of out[r] is part j of x[r] times matrix picks[r, j]; without picks, times matrix j.

        x:     [rows, k * inputs], or [rows, inputs] when every part has the same input
        picks: [rows, k] int32, distinct within a row; where one is -1, that part of `out` is left as it is
        out:   [rows, k * outputs]
        among: how many matrices the picks were made among, if the stack has only some. It changes only the speed
        """

    @abstractmethod
    def mix(self, parts: Tensor, weights: Tensor, out: Tensor, add: bool = False) -> None:
        """out[r] = the sum over j, in order, of weights[r, j] * part j of parts[r]; or out += that."""

    # Sampling and verification

    def recall(
        self, hidden: Tensor, bonuses: Tensor, rows: Rows, recall: Recall, logits: Tensor, recalled: Tensor
    ) -> None:
        """Add bonuses[row, length] to the logit of each token among the slot's last WINDOW, up to the row's own.

        `length` is the most tokens before any of its places that equal the latest ones, up to LONGEST_MATCH.
        Tokens outside the draft's vocabulary get the first columns, scored by `hidden`: longer matches first, then
        later ones. Columns left over get -inf and the id 0.

        logits:   [rows, room + the draft's vocabulary] float32
        recalled: [rows, room] int32, out: the ids of the first columns
        """

        def add() -> None:
            latest = latest_tokens(rows.state.tokens, rows.slots, rows.positions)
            add_recall(hidden, bonuses, latest, recall, logits, recalled)

        self.call(add)

    @abstractmethod
    def sample(self, logits: Tensor, rows: Rows, picks: Tensor, chosen: Tensor, draft: Proposal | None = None) -> None:
        """Choose the token that follows row `picks[i]` from `logits[i]` (float32), by its slot's parameters.

        The choice is argmax(logits / temperature + noise) over the tokens that top-k, top-p and min-p leave,
        in that order; at temperature 0 it is the plain argmax. Tokens with equal logits are kept or dropped together,
        and of equal scores the first column wins. `kernels.noise` defines the noise.
        The choice is `NO_TOKEN` if a logit is NaN or +inf, except for a draft, whose tokens are verified anyway.
        """

    @abstractmethod
    def accept(
        self, runs: Tensor, chosen: Tensor, state: Slots, features: Tensor, last_features: Tensor, emitted: Tensor
    ) -> None:
        """Count each run's drafts up to the first that differs from `chosen`, and advance its slot.

        The token after the accepted drafts goes into the slot's tokens, and the features of the last surviving row
        into last_features[slot]. A run with no known rows is padding, and changes nothing. `NO_TOKEN` is emitted as
        it is, but the slot gets token 0, since the next step may be launched already.

        runs:    [requests, RUN_COLUMNS]
        emitted: [requests, 2 + most drafts]  out: how many new tokens there are, then those tokens
        """
