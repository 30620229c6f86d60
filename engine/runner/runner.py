"""The model runner: one step function for prompts, decoding and verification, on one rank's device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from twostroke.cluster.messages import KVChunk
from twostroke.cluster.sampling import SamplingParams
from twostroke.engine.drafts.base import Draft, DraftRows
from twostroke.engine.kv_cache.layout import KVLayout, plan_layout
from twostroke.engine.kv_cache.manager import GroupPages
from twostroke.engine.kv_cache.spec import CacheSpec, State
from twostroke.engine.kv_cache.storage import CachedLayer, KVStorage, lay_out, measure_pages
from twostroke.engine.models.base import Model
from twostroke.engine.models.workspace import Workspace
from twostroke.engine.runner.batch import Shape, SlotTable, StepInputs
from twostroke.engine.runner.catch_up import CatchUp
from twostroke.engine.runner.plan import NOT_READY, Identity, Limits, Logits, PendingStep, Plan
from twostroke.kernels.interface import RUN_COLUMNS, Kernels, Rows


@dataclass(frozen=True)
class LastHiddenState:
    """The target's features at each request's last computed token, which a shifted draft goes on from."""

    kernels: Kernels
    live: Tensor

    @property
    def cache_spec(self) -> State:
        return State((self.live.shape[1],), recurrent=False)

    def make_cache(self, pages: int) -> Tensor:
        width = -(-self.live.shape[1] // 4) * 4  # pages are moved in words of 8 bytes
        return self.kernels.zeros(pages, width, dtype=self.live.dtype)


def cached_layers(kernels: Kernels, model: Model, draft: Draft | None, live: Tensor | None = None) -> list[CachedLayer]:
    """The target's, the draft's, and the last hidden state. Without `live`, they serve only to be measured."""
    layers = [*model.cached_layers, *(draft.cached_layers if draft else ())]
    if draft and draft.shifted:
        live = kernels.zeros(1, draft.feature_width, dtype=kernels.dtype) if live is None else live
        layers.append(LastHiddenState(kernels, live))
    return layers


def layout_for(page_bytes: Mapping[CacheSpec, int], limits: Limits, draft: Draft | None) -> KVLayout:
    lookahead = max(limits.drafts + 1, draft.block if draft else 1)
    return plan_layout(page_bytes, limits.pages, limits.slots, limits.rows, lookahead)


class Runner:
    """An `Executor` of one rank."""

    def __init__(self, kernels: Kernels, model: Model, draft: Draft | None, limits: Limits, identity: Identity) -> None:
        self.kernels, self.model, self.draft, self.limits, self.identity = kernels, model, draft, limits, identity
        self.vocab_size, self.draft_block = model.vocab_size, draft.block if draft else 0
        rows, requests = kernels.bucket(limits.rows), kernels.bucket(limits.slots)
        self._work = Workspace(kernels, max(rows, (requests + 1) * max(self.draft_block, 1)))
        # What the draft reads of the target: first each slot's last row, then the step's rows, so one gather serves.
        width = draft.feature_width if draft else model.hidden_size
        self._all_features = kernels.zeros(limits.slots + 1 + rows, width, dtype=kernels.dtype)
        self._last_features, self._features = self._all_features.split([limits.slots + 1, rows])
        layers = cached_layers(kernels, model, draft, self._last_features)
        self.layout = layout_for(measure_pages(layers), limits, draft)
        self._slots = SlotTable(kernels, limits, len(self.layout.groups))
        self._inputs = StepInputs(kernels, limits)
        self._storage = KVStorage(kernels, layers, self.layout, self._slots.by_group, self._work.rows)
        caches, own = self._storage.caches, len(model.cached_layers)
        self._target_caches = caches[:own]
        self._draft_caches = caches[own : own + len(draft.cached_layers)] if draft else []
        self._catch_up = CatchUp(draft, self._draft_caches, limits, self._work) if draft and draft.lazy else None
        self._emitted = kernels.zeros(requests, limits.drafts + 2, dtype=torch.int32)
        self._confidence = kernels.zeros(max(limits.drafts, 1), requests, dtype=torch.float32)

    def open(
        self, slot: int, tokens: Sequence[int], sampling: SamplingParams, length: int = 0, write_from: int = 0
    ) -> None:
        self._slots.open(slot, tokens, sampling, length, write_from)
        if length == 0:
            self._storage.clear_state(slot)
        if self._catch_up:
            self._catch_up.open(slot, len(tokens), length)

    def map_pages(self, slot: int, group: int, first: int, pages: Sequence[int]) -> None:
        self._slots.map_pages(slot, group, first, pages)

    def restore_state(self, slot: int, group: int, page: int) -> None:
        self._storage.restore_state(slot, group, page)

    def write_tokens(self, slot: int, position: int, tokens: Sequence[int]) -> None:
        self._slots.write_tokens(slot, position, tokens)
        if self._catch_up:
            self._catch_up.replace_drafts(slot)

    def read_tokens(self, slot: int, position: int, count: int) -> list[int]:
        self._slots.flush()
        return self._slots.by_group[0].tokens[slot, position : position + count].tolist()

    def pack(self, pages: Sequence[GroupPages], slot: int | None) -> Tensor:
        return self._storage.pack(pages, slot)

    def unpack(self, pages: Sequence[GroupPages], slot: int | None, payload: Tensor) -> None:
        self._storage.unpack(pages, slot, payload)

    def payload_bytes(self, chunk: KVChunk) -> int:
        size = 0 if chunk.first_token is None else self._storage.state_bytes
        for segment in chunk.segments:
            group = self.layout.groups[segment.group]
            size += (segment.end - segment.start) // group.page_tokens * group.page_bytes
        return size

    def propose(self, slots: Sequence[int], depth: int) -> list[float]:
        self._slots.flush()
        if self._catch_up:
            self._catch_up.before_proposing(slots, range(depth, depth + 1))
        count = self._inputs.stage_drafting(list(slots))
        self.kernels.replay(("propose", count, depth), partial(self._propose, count, depth))
        confidences: list[float] = self._confidence[depth, : len(slots)].tolist()
        if catch_up := self._catch_up:
            return [NOT_READY if catch_up.is_behind(slot) else each for slot, each in zip(slots, confidences)]
        return confidences

    def step(self, plan: Plan) -> PendingStep:
        self._slots.flush()
        if self._catch_up and plan.depth:
            self._catch_up.before_proposing(plan.drafting, range(plan.depth))
        shape = self._inputs.stage(plan)
        if shape.logits and (plan.before_sampling or plan.after_sampling):
            self._step_with_hooks(plan, shape)
        elif self.model.screens and all(self._slots.greedy[entry.slot] for entry in plan.entries if entry.sample):
            self.kernels.replay(("greedy step", shape), partial(self._whole_step, shape, peaks_only=True))
        else:
            self.kernels.replay(("step", shape), partial(self._whole_step, shape))
        download = self.kernels.download(self._emitted[: len(plan.entries)])
        if self._catch_up:
            self._catch_up.after_step(plan)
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
        rows, picks = self._rows(shape), self._inputs.parts["picks"][:count]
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
        slots, confidence = self._inputs.parts["drafting"][:count], self._confidence[depth, :count]
        rows = DraftRows(self._slots.by_group[0], slots, self._last_features, confidence)
        self.draft.propose(rows, depth, self._draft_caches, self._work)

    def _compute_logits(self, shape: Shape, peaks_only: bool = False) -> None:
        kernels, parts, rows = self.kernels, self._inputs.parts, self._rows(shape)
        for depth in range(shape.depth):
            kernels.replay(("propose", shape.drafting, depth), partial(self._propose, shape.drafting, depth))
        lay_out(kernels, rows, parts["offsets"][: shape.rows], self._storage.caches)
        aux_layers = self.draft.aux_layers if self.draft else ()
        features = self._features[: shape.rows]
        hidden = self._work.take("hidden", shape.rows, self.model.hidden_size) if aux_layers else features
        aux_states = dict(zip(aux_layers, features.split(self.model.hidden_size, dim=1), strict=False))
        forward = partial(self.model.forward, rows, self._target_caches, self._work, hidden, aux_states)
        kernels.replay(("forward", kernels.shape_key(rows)), forward)
        if shape.logits:
            picked = self._work.take("picked", shape.logits, self.model.hidden_size)
            kernels.gather(hidden, parts["picks"][: shape.logits], picked)
            self.model.logits(picked, self._logits(shape.logits), peaks_only)

    def _sample(self, shape: Shape) -> None:
        if shape.logits:
            picks, chosen = self._inputs.parts["picks"][: shape.logits], self._work.column("chosen", shape.logits)
            self.kernels.sample(self._logits(shape.logits), self._rows(shape), picks, chosen)

    def _advance(self, shape: Shape) -> None:
        kernels, parts, rows = self.kernels, self._inputs.parts, self._rows(shape)
        if self.draft and not self.draft.lazy:
            kernels.replay(("extend", kernels.shape_key(rows)), partial(self._extend_draft, self.draft, rows))
        runs = parts["runs"].view(-1, RUN_COLUMNS)[: shape.requests]
        chosen = self._work.column("chosen", self._work.rows)
        kernels.accept(runs, chosen, rows.state, self._features, self._last_features, self._emitted[: shape.requests])

    def _extend_draft(self, draft: Draft, rows: Rows) -> None:
        features = self._features[: len(rows)]
        if draft.shifted:
            features = self._work.take("previous", len(rows), draft.feature_width)
            self.kernels.gather(self._all_features, self._inputs.parts["previous"][: len(rows)], features)
            snapshots = self._storage.caches[-1]
            ends = snapshots.table.slot_mapping[: len(rows)]
            self.kernels.scatter(self._features[: len(rows)], ends, snapshots.tensor[:, : draft.feature_width])
        draft.extend(rows, features, self._draft_caches, self._work)

    def _rows(self, shape: Shape) -> Rows:
        parts = self._inputs.parts
        positions, tokens = self._work.column("positions", shape.rows), self._work.column("tokens", shape.rows)
        slots, starts, table = (
            parts["slots"][: shape.rows],
            parts["starts"][: shape.requests + 1],
            self._storage.tables[0],
        )
        return Rows(
            table.slots, slots, starts, shape.longest, positions, positions, tokens, table.slot_mapping[: shape.rows]
        )

    def _logits(self, count: int) -> Tensor:
        return self._work.take("logits", count, self.model.vocab_size, torch.float32)
