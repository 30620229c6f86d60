"""What the scheduler asks of the device, and what comes back. Only hooks and KV payloads are tensors.

A request lives in a slot. The device keeps the slot's tokens, a page table for each cache group, its states, its
sampling parameters, and its *length*: how many of its tokens have KV. The token at index `length` is the next input.
A step advances the length on the device, so the next step can be planned before this one is read.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from twostroke.cluster.messages import Fingerprint, KVChunk
from twostroke.cluster.sampling import SamplingParams
from twostroke.engine.kv_cache.layout import KVLayout
from twostroke.engine.kv_cache.manager import GroupPages

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

    from twostroke.kernels.interface import Kernels

SCORED_ROWS = 64  # of one prompt in one step, since each is a whole row of logits
NOT_READY = -1.0  # in place of a confidence: the draft is still catching up, and its guess says nothing of it


@dataclass(frozen=True, slots=True)
class Limits:
    """The sizes that a runner's buffers were made for."""

    slots: int  # requests at once, numbered from 0
    rows: int  # token rows in one step, drafts included
    tokens: int  # prompt and output of one request
    drafts: int  # draft tokens of one request in one step
    pages: int  # in the pool of a cache group with a page for every 16 tokens; `KVLayout` has each group's


@dataclass(frozen=True, slots=True)
class Identity:
    """What a runner loaded."""

    fingerprint: Fingerprint  # all that decides a page's bits, apart from its tokens
    details: dict[str, str]  # precisions and the draft, for /cluster


@dataclass(slots=True)
class PlanEntry:
    """One request's rows in a step: `known` tokens from its length on, then `drafts` proposed ones.

    A prompt chunk is (n, 0, False), the last chunk (n, 0, True), and decoding (1, k, True).
    Pages must be mapped for every row.
    """

    slot: int
    known: int = 1
    drafts: int = 0
    sample: bool = True  # verify the drafts and emit the token after those accepted
    forced: int = -1  # synthetic acceptance: accept this many drafts, whatever they are
    scored: int = 0  # logits wanted for this many more rows, just before the sampled ones (prompt logprobs)
    # Decoding entries that have a `most` pool their `drafts`, and the device deals them out by the head's confidence.
    # No `most` is above the longest of those `drafts`. Once the step has been read, the entries show the deal.
    most: int = 0
    confidences: list[float] | None = None

    @property
    def logit_rows(self) -> int:
        return self.scored + (self.drafts + 1 if self.sample else 0)


@dataclass(frozen=True, slots=True)
class Logits:
    """What a hook sees, on the device. Each entry has `logit_rows` consecutive rows, in the plan's order."""

    values: Tensor  # [n, vocabulary] float32; `before_sampling` may change it in place
    slots: Tensor  # [n] int32
    positions: Tensor  # [n] int32, of the row's input token; the row predicts the next position
    tokens: Tensor  # [slots, width] int32: each slot's prompt, output and drafts, by position
    chosen: Tensor  # [n] int32, set once sampled
    row_tokens: Callable[[], np.ndarray] | None = None  # of all the step's rows. It waits for the drafts, and no longer


@dataclass(slots=True)
class Plan:
    """One step. Drafts are verified from the slot's tokens, however they got there."""

    entries: Sequence[PlanEntry]
    drafting: Sequence[int] = ()  # slots for which the head first proposes `depth` tokens, in this same step
    depth: int = 0
    before_sampling: Callable[[Logits], None] | None = None
    after_sampling: Callable[[Logits], None] | None = None
    reads_rows: bool = False  # a hook wants `Logits.row_tokens`


# Waits for a step and gives each entry's new tokens: its accepted drafts, then the target's own; none unless sampled.
PendingStep = Callable[[], list[list[int]]]


class Executor(Protocol):
    """A worker's ranks, as one device. With a single rank it is the `Runner` itself.

    Call it from one thread. Writes and steps take effect in the order of the calls.
    """

    kernels: Kernels  # of the first rank
    limits: Limits
    layout: KVLayout
    identity: Identity
    vocab_size: int
    draft_block: int  # rows that the draft head runs for each request; 0 without a head

    def open(
        self, slot: int, tokens: Sequence[int], sampling: SamplingParams, length: int = 0, write_from: int = 0
    ) -> None:
        """Give a slot to a request whose first `length` tokens have KV. Map its pages afterwards.

        No KV is written below `write_from`. At length 0 its states are zeros; otherwise restore or unpack them.
        """

    def map_pages(self, slot: int, group: int, first: int, pages: Sequence[int]) -> None:
        """Set the slot's page table of one group, from index `first` on."""

    def restore_state(self, slot: int, group: int, page: int) -> None:
        """Set the slot's state of one group from a snapshot."""

    def write_tokens(self, slot: int, position: int, tokens: Sequence[int]) -> None:
        """Put drafts from the host into the slot; the first belongs at its length + 1."""

    def read_tokens(self, slot: int, position: int, count: int) -> list[int]:
        """Read a slot's tokens, such as its drafts. This waits for the device."""

    def propose(self, slots: Sequence[int], depth: int) -> list[float]:
        """Have the head add draft number `depth` (from 0) to slots that have those before it; give its confidence.

        This waits for the device. Where that costs, use `Plan.drafting`.
        """

    def step(self, plan: Plan) -> PendingStep: ...

    def catch_up(self, slot: int) -> None:
        """Write what a decoding slot lacks of a lazy draft's KV. Not between `propose` and its step."""

    def pack(self, pages: Sequence[GroupPages], slot: int | None) -> Tensor:
        """A copy of the pages, then of the states of `slot` if there is one: flat uint8, on the device."""

    def unpack(self, pages: Sequence[GroupPages], slot: int | None, payload: Tensor) -> None:
        """The reverse of `pack`."""

    def payload_bytes(self, chunk: KVChunk) -> int:
        """The size of a chunk's payload on this rank. Any thread may call it."""
