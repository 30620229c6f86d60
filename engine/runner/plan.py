"""What the scheduler asks of the device, and what comes back. No tensors cross this line, but for the hooks.

A request lives in a slot. The device keeps the slot's tokens, its page table, its sampling parameters, the hidden
state of its last computed token, and its *length*: how many of its tokens have KV. The token at index `length` is the
next input. A step advances the length on the device, so the next step can be planned before this one is read.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, slots=True)
class Limits:
    """The sizes that a runner's buffers were made for."""

    slots: int  # requests at once, numbered from 0
    rows: int  # token rows in one step, drafts included
    tokens: int  # prompt and output of one request
    drafts: int  # draft tokens of one request in one step
    pages: int  # numbered from 1; page 0 takes the writes to positions that have no page


@dataclass(frozen=True, slots=True)
class Identity:
    """What a runner loaded, for fingerprints and reports."""

    model: str  # fingerprint of the weights
    precision: str  # that the target's weights run at
    kv_layout: str  # must be equal across a hand-off
    arithmetic: str  # must be equal for the same text
    draft_kind: str = "none"  # none, lookup, mtp, ...
    draft: str = ""  # fingerprint of the draft's weights
    draft_source: str = ""  # where they came from
    draft_stored_precision: str = ""
    draft_precision: str = ""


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


@dataclass(slots=True)
class Plan:
    """One step. Drafts are verified from the slot's tokens, however they got there."""

    entries: Sequence[PlanEntry]
    drafting: Sequence[int] = ()  # slots for which the head first proposes `depth` tokens, in this same step
    depth: int = 0
    before_sampling: Callable[[Logits], None] | None = None
    after_sampling: Callable[[Logits], None] | None = None


# Waits for a step and gives each entry's new tokens: its accepted drafts, then the target's own; none unless sampled.
PendingStep = Callable[[], list[list[int]]]
