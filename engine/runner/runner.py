"""The device side of the engine: one step function for prompts, decoding and verification. See `plan.py`."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from twostroke.cluster.sampling import SamplingParams
from twostroke.engine.drafts.base import Draft, DraftRows
from twostroke.engine.models.base import Model
from twostroke.engine.models.workspace import Workspace
from twostroke.engine.runner.batch import Shape, Staging
from twostroke.engine.runner.plan import Identity, Limits, Logits, PendingStep, Plan
from twostroke.engine.runner.slots import SlotTable
from twostroke.kernels.interface import RUN_COLUMNS, Kernels, Rows


class Runner:
    """Call it from one thread. Writes and steps take effect in the order of the calls."""

    def __init__(self, kernels: Kernels, model: Model, draft: Draft | None, limits: Limits, identity: Identity) -> None:
        self.kernels, self.model, self.draft, self.limits, self.identity = kernels, model, draft, limits, identity
        self.synchronous = kernels.synchronous
        self._target_caches = model.make_caches(limits.pages + 1)
        self._draft_caches = draft.make_caches(limits.pages + 1) if draft else []
        self.caches = self._target_caches + self._draft_caches
        self.page_bytes = sum(cache[0].nbytes for cache in self.caches)
        self._slots = SlotTable(kernels, limits)
        self._staging = Staging(kernels, limits)
        rows, requests = kernels.bucket(limits.rows), kernels.bucket(limits.slots)
        self._work = Workspace(kernels, max(rows, (requests + 1) * (draft.block if draft else 1)))
        # What the draft reads of the target: first each slot's last row, then the step's rows, so one gather serves.
        width = draft.feature_width if draft else model.hidden_size
        self._all_features = kernels.zeros(limits.slots + 1 + rows, width, dtype=kernels.dtype)
        self._last_features, self._features = self._all_features.split([limits.slots + 1, rows])
        self.hidden_bytes = self._last_features[0].nbytes
        self._emitted = kernels.zeros(requests, limits.drafts + 2, dtype=torch.int32)
        self._confidence = kernels.zeros(max(limits.drafts, 1), requests, dtype=torch.float32)

    # A slot's life

    def open(
        self, slot: int, tokens: Sequence[int], sampling: SamplingParams, length: int = 0, write_from: int = 0
    ) -> None:
        """Give a slot to a request whose first `length` tokens have KV. Map its pages afterwards.

        No KV is written below `write_from`. So after a prefix hit of n tokens, open it with (n - 1, n): the last cached
        token is computed again, for its hidden state alone. After a hand-off, `import_hidden` supplies that state.
        """
        self._slots.open(slot, tokens, sampling, length, write_from)
        self._last_features[slot].zero_()

    def map_pages(self, slot: int, first: int, pages: Sequence[int]) -> None:
        """Set the slot's page table from index `first` on."""
        self._slots.map_pages(slot, first, pages)

    def write_tokens(self, slot: int, position: int, tokens: Sequence[int]) -> None:
        """Put drafts from the host into the slot; the first belongs at its length + 1."""
        self._slots.write_tokens(slot, position, tokens)

    def read_tokens(self, slot: int, position: int, count: int) -> list[int]:
        """Read a slot's tokens, such as the drafts that a grammar must walk. This waits for the device."""
        self._slots.flush()
        return self._slots.device.tokens[slot, position : position + count].tolist()

    # The hand-off. Tensors are uint8, on the device.

    def export_pages(self, pages: Sequence[int]) -> Tensor:
        """A copy of every layer of these pages: [pages, page_bytes]."""
        return self.kernels.pack_pages(self.caches, list(pages))

    def export_parcel(self, pages: Sequence[int], slot: int | None) -> Tensor:
        """One flat payload for the link: the pages, then the hidden state of `slot` if there is one."""
        parts = [self.export_pages(pages).flatten()] if pages else []
        if slot is not None:
            parts.append(self.export_hidden(slot))
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def import_pages(self, pages: Sequence[int], payload: Tensor) -> None:
        """Fill the pages from the front of a payload."""
        packed = payload.view(-1)[: len(pages) * self.page_bytes].to(self.kernels.device)
        packed = packed.view(len(pages), self.page_bytes)
        self.kernels.unpack_pages(packed, self.caches, list(pages))

    def export_hidden(self, slot: int) -> Tensor:
        """A copy of the state of the slot's last computed token: [hidden_bytes]."""
        return self._last_features[slot].view(torch.uint8).clone()

    def import_hidden(self, slot: int, payload: Tensor) -> None:
        """Set the slot's hidden state from the end of a payload."""
        self._last_features[slot].view(torch.uint8).copy_(payload.view(-1)[-self.hidden_bytes :])

    # Steps

    def propose(self, slots: Sequence[int], depth: int) -> list[float]:
        """Have the head add draft number `depth` (from 0) to slots that have those before it; give its confidence.

        This waits for the device. Where that costs, use `Plan.drafting`.
        """
        self._slots.flush()
        count = self._staging.stage_drafting(list(slots))
        self.kernels.replay(("propose", count, depth), partial(self._propose, count, depth))
        return self._confidence[depth, : len(slots)].tolist()

    def step(self, plan: Plan) -> PendingStep:
        self._slots.flush()
        shape = self._staging.stage(plan)
        if shape.logits and (plan.before_sampling or plan.after_sampling):
            self._step_with_hooks(plan, shape)
        elif self.model.screens and all(self._slots.greedy[entry.slot] for entry in plan.entries if entry.sample):
            self.kernels.replay(("greedy step", shape), partial(self._whole_step, shape, peaks_only=True))
        else:
            self.kernels.replay(("step", shape), partial(self._whole_step, shape))
        download = self.kernels.download(self._emitted[: len(plan.entries)])
        return lambda: [row[1 : 1 + row[0]] for row in download().tolist()]

    def features(self, rows: int) -> Tensor:
        """The last step's rows as the draft reads them, in the plan's order, until the next step.

        With no draft or an MTP head they are the hidden states after the final norm.
        """
        return self._features[:rows]

    def _whole_step(self, shape: Shape, peaks_only: bool = False) -> None:
        self._compute_logits(shape, peaks_only)
        self._sample(shape)
        self._advance(shape)

    def _step_with_hooks(self, plan: Plan, shape: Shape) -> None:
        self.kernels.replay(("logits", shape), partial(self._compute_logits, shape))
        count = sum(entry.logit_rows for entry in plan.entries)
        rows, picks = self._rows(shape), self._staging.parts["picks"][:count]
        chosen = self._work.column("chosen", count)
        view = Logits(self._logits(count), rows.slots[picks], rows.positions[picks], rows.state.tokens, chosen)
        if plan.before_sampling:
            plan.before_sampling(view)
        self.kernels.replay(("sample", shape), partial(self._sample, shape))
        if plan.after_sampling:
            plan.after_sampling(view)
        self.kernels.replay(("advance", shape), partial(self._advance, shape))

    def _propose(self, count: int, depth: int) -> None:
        assert self.draft is not None
        slots, confidence = self._staging.parts["drafting"][:count], self._confidence[depth, :count]
        rows = DraftRows(self._slots.device, slots, self._last_features, confidence)
        self.draft.propose(rows, depth, self._draft_caches, self._work)

    def _compute_logits(self, shape: Shape, peaks_only: bool = False) -> None:
        kernels, parts, rows = self.kernels, self._staging.parts, self._rows(shape)
        for depth in range(shape.depth):
            kernels.replay(("propose", shape.drafting, depth), partial(self._propose, shape.drafting, depth))
        kernels.lay_out(rows, parts["offsets"][: shape.rows])
        aux_layers = self.draft.aux_layers if self.draft else ()
        features = self._features[: shape.rows]
        hidden = self._work.take("hidden", shape.rows, self.model.hidden_size) if aux_layers else features
        tapped = dict(zip(aux_layers, features.split(self.model.hidden_size, dim=1), strict=False))
        forward = partial(self.model.forward, rows, self._target_caches, self._work, hidden, tapped)
        kernels.replay(("forward", kernels.shape_key(rows)), forward)
        if shape.logits:
            picked = self._work.take("picked", shape.logits, self.model.hidden_size)
            kernels.gather(hidden, parts["picks"][: shape.logits], picked)
            self.model.logits(picked, self._logits(shape.logits), peaks_only)

    def _sample(self, shape: Shape) -> None:
        if shape.logits:
            picks, chosen = self._staging.parts["picks"][: shape.logits], self._work.column("chosen", shape.logits)
            self.kernels.sample(self._logits(shape.logits), self._rows(shape), picks, chosen)

    def _advance(self, shape: Shape) -> None:
        kernels, parts, rows = self.kernels, self._staging.parts, self._rows(shape)
        if self.draft:
            kernels.replay(("absorb", kernels.shape_key(rows)), partial(self._extend_draft, self.draft, rows))
        runs = parts["runs"].view(-1, RUN_COLUMNS)[: shape.requests]
        chosen = self._work.column("chosen", self._work.rows)
        kernels.accept(runs, chosen, rows.state, self._features, self._last_features, self._emitted[: shape.requests])

    def _extend_draft(self, draft: Draft, rows: Rows) -> None:
        features = self._features[: len(rows)]
        if draft.shifted:
            features = self._work.take("previous", len(rows), draft.feature_width)
            self.kernels.gather(self._all_features, self._staging.parts["previous"][: len(rows)], features)
        draft.extend(rows, features, self._draft_caches, self._work)

    def _rows(self, shape: Shape) -> Rows:
        parts = self._staging.parts
        positions, tokens, slot_mapping = (
            self._work.column(name, shape.rows) for name in ("positions", "tokens", "slot_mapping")
        )
        slots, starts = parts["slots"][: shape.rows], parts["starts"][: shape.requests + 1]
        return Rows(self._slots.device, slots, starts, shape.longest, positions, positions, tokens, slot_mapping)

    def _logits(self, count: int) -> Tensor:
        return self._work.take("logits", count, self.model.vocab_size, torch.float32)
