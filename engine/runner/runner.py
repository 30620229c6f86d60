"""The model runner: one step function for prompts, decoding and verification, on one rank's device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from twostroke.cluster.messages import KVChunk
from twostroke.cluster.sampling import SamplingParams
from twostroke.engine.distributed.collectives import ALONE, Ranks
from twostroke.engine.drafts.base import Draft, DraftRows
from twostroke.engine.kv_cache.layout import KVLayout, nominal_sizes, plan_layout
from twostroke.engine.kv_cache.manager import GroupPages
from twostroke.engine.kv_cache.page_map import blocks_of_chunk, size_of
from twostroke.engine.kv_cache.spec import State
from twostroke.engine.kv_cache.storage import CachedLayer, KVStorage, lay_out, measure_pages
from twostroke.engine.models.base import Model
from twostroke.engine.models.workspace import Workspace
from twostroke.engine.runner.batch import Shape, SlotTable, StepInputs
from twostroke.engine.runner.catch_up import CatchUp
from twostroke.engine.runner.dealing import Dealer
from twostroke.engine.runner.plan import NOT_READY, Identity, Limits, Logits, PendingStep, Plan
from twostroke.kernels.interface import RUN_COLUMNS, Kernels, Rows


@dataclass(frozen=True, eq=False)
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


def layout_planner(layers: Sequence[CachedLayer], draft: Draft | None) -> Callable[[Limits], KVLayout]:
    page_bytes, sizes = measure_pages(layers), nominal_sizes(layer.cache_spec for layer in layers)

    def plan(limits: Limits) -> KVLayout:
        lookahead = max(limits.drafts + 1, draft.block if draft else 1)
        return plan_layout(page_bytes, limits.pages, limits.slots, limits.rows, lookahead, sizes)

    return plan


class Runner:
    """An `Executor` of one rank."""

    def __init__(
        self,
        kernels: Kernels,
        model: Model,
        draft: Draft | None,
        limits: Limits,
        identity: Identity,
        ranks: Ranks = ALONE,
    ) -> None:
        self.kernels, self.model, self.draft, self.limits, self.identity = kernels, model, draft, limits, identity
        self.vocab_size, self.draft_block = model.vocab_size, draft.block if draft else 0
        rows, requests = kernels.bucket(limits.rows), kernels.bucket(limits.slots)
        self._work = Workspace(kernels, max(rows, (requests + 1) * max(self.draft_block, 1)), ranks.layout.replicas)
        # What the draft reads of the target: first each slot's last row, then the step's rows, so one gather serves.
        width = draft.feature_width if draft else model.hidden_size
        self._all_features = kernels.zeros(limits.slots + 1 + rows, width, dtype=kernels.dtype)
        self._last_features, self._features = self._all_features.split([limits.slots + 1, rows])
        layers = cached_layers(kernels, model, draft, self._last_features)
        self.layout = layout_planner(layers, draft)(limits)
        self._slots = SlotTable(kernels, limits, len(self.layout.groups))
        self._inputs = StepInputs(kernels, limits, self.layout.recurrent)
        tables, shard = self._slots.by_group, (ranks.of_request.rank, ranks.of_request.size)
        self._storage = KVStorage(kernels, layers, self.layout, tables, self._work.rows, limits.drafts, *shard)
        self.page_map = self._storage.page_map
        self._draft_caches = {layer: self._storage.caches[layer] for layer in draft.cached_layers} if draft else {}
        self._last_cache = self._storage.caches[layers[-1]]
        self._catch_up = CatchUp(draft, self._draft_caches, limits, self._work) if draft and draft.lazy else None
        self.emitted = kernels.zeros(requests, limits.drafts + 2, dtype=torch.int32)
        self._confidence = kernels.zeros(max(limits.drafts, 1), requests, dtype=torch.float32)
        self.dealer = Dealer(kernels, limits, self._inputs, self._confidence)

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

    def catch_up(self, slot: int) -> None:
        if self._catch_up:
            self._slots.flush()
            self._catch_up.complete(slot)

    def pack(self, pages: Sequence[GroupPages], slot: int | None) -> Tensor:
        return self._storage.pack(pages, slot)

    def unpack(self, pages: Sequence[GroupPages], slot: int | None, payload: Tensor) -> None:
        self._storage.unpack(pages, slot, payload)

    def payload_bytes(self, chunk: KVChunk) -> int:
        return size_of(blocks_of_chunk(self.layout, chunk), self.page_map.own)

    def propose(self, slots: Sequence[int], depth: int, least: int = 0) -> list[float]:
        """The slots are padded to `least`."""
        self._slots.flush()
        if self._catch_up:
            self._catch_up.before_proposing(slots, range(depth, depth + 1))
        count = self._inputs.stage_drafting(list(slots), least)
        self.kernels.replay(("propose", count, depth), partial(self._propose, count, depth))
        confidences: list[float] = self._confidence[depth, : len(slots)].tolist()
        if catch_up := self._catch_up:
            return [NOT_READY if catch_up.is_behind(slot) else each for slot, each in zip(slots, confidences)]
        return confidences

    def step(self, plan: Plan) -> PendingStep:
        dealt = self.launch(plan)
        download = self.kernels.download(self.emitted[: len(plan.entries)])
        report_deal = self.dealer.report(plan) if dealt else None
        self.follow_up(plan)

        def result() -> list[list[int]]:
            if report_deal:
                report_deal()
            return [row[1 : 1 + row[0]] for row in download().tolist()]

        return result

    def launch(self, plan: Plan, padded: Shape | None = None) -> bool:
        """The step up to its results, which are in `emitted`; and if this gives True, in the dealer's `dealt`."""
        self._slots.flush()
        if self._catch_up and plan.depth:
            self._catch_up.before_proposing(plan.drafting, range(plan.depth))
        shape = self._inputs.stage(plan, padded=padded)
        hooked = shape.logits and (plan.before_sampling or plan.after_sampling)
        if dealt := any(entry.most for entry in plan.entries) and not hooked:  # hooks must know whose rows are whose
            self.dealer.stage(plan, shape)
        if hooked:
            self._step_with_hooks(plan, shape)
        else:
            greedy = self.model.screens and all(self._slots.greedy[each.slot] for each in plan.entries if each.sample)
            self.kernels.replay(("step", shape, greedy, dealt), partial(self._whole_step, shape, greedy, dealt))
        return dealt

    def follow_up(self, plan: Plan) -> None:
        """The rest of the step, which its results need not wait for."""
        if self._catch_up:
            self._catch_up.after_step(plan)

    def features(self, rows: int) -> Tensor:
        """The last step's rows as the draft reads them, in the plan's order, until the next step.

        With no draft or an MTP head they are the hidden states after the final norm.
        """
        return self._features[:rows]

    # Every kernel call of a step lies in one of the innermost recordings, since only those become a GPU's graphs.

    def _whole_step(self, shape: Shape, peaks_only: bool, dealt: bool) -> None:
        self._draft(shape)
        if dealt:
            self.dealer.deal(shape)
        self._compute_logits(shape, peaks_only)
        self._sample(shape)
        self._advance(shape)

    def _step_with_hooks(self, plan: Plan, shape: Shape) -> None:
        if shape.depth:
            self.kernels.replay(("drafts", shape.drafting, shape.depth), partial(self._draft, shape))
        rows, row_tokens = self._rows(shape), None
        if plan.reads_rows:
            self._lay_out(rows)
            row_tokens = self.kernels.download(rows.tokens)
        self.kernels.replay(("until logits", shape), partial(self._compute_logits, shape))
        count = sum(entry.logit_rows for entry in plan.entries)
        picks, chosen = self._inputs.parts["picks"][:count], self._work.column("chosen", count)
        slots, positions = rows.slots[picks], rows.positions[picks]
        view = Logits(self._logits(count), slots, positions, rows.state.tokens, chosen, row_tokens)
        if plan.before_sampling:
            plan.before_sampling(view)
        self._sample(shape)
        if plan.after_sampling:
            plan.after_sampling(view)
        self.kernels.replay(("advance", shape), partial(self._advance, shape))

    def _draft(self, shape: Shape) -> None:
        for depth in range(shape.depth):
            self.kernels.replay(("propose", shape.drafting, depth), partial(self._propose, shape.drafting, depth))

    def _propose(self, count: int, depth: int) -> None:
        assert self.draft is not None
        slots, confidence = self._inputs.parts["drafting"][:count], self._confidence[depth, :count]
        rows = DraftRows(self._slots.by_group[0], slots, self._last_features, confidence)
        self.draft.propose(rows, depth, self._draft_caches, self._work)

    def _compute_logits(self, shape: Shape, peaks_only: bool = False) -> None:
        kernels, rows = self.kernels, self._rows(shape)
        kernels.replay(("forward", kernels.shape_key(rows)), partial(self._forward, rows))
        if shape.logits:
            kernels.replay(("logits", shape.rows, shape.logits, peaks_only), partial(self._project, shape, peaks_only))

    def _forward(self, rows: Rows) -> None:
        self._lay_out(rows)
        aux_layers = self.draft.aux_layers if self.draft else ()
        aux_states = dict(zip(aux_layers, self.features(len(rows)).chunk(len(aux_layers) or 1, dim=1), strict=False))
        self.model.forward(rows, self._storage.caches, self._work, self._hidden(len(rows)), aux_states)

    def _project(self, shape: Shape, peaks_only: bool) -> None:
        picked = self._work.take("picked", shape.logits, self.model.hidden_size)
        self.kernels.gather(self._hidden(shape.rows), self._inputs.parts["picks"][: shape.logits], picked)
        self.model.logits(picked, self._logits(shape.logits), peaks_only)

    def _sample(self, shape: Shape) -> None:
        def sample() -> None:
            picks, chosen = self._inputs.parts["picks"][: shape.logits], self._work.column("chosen", shape.logits)
            self.kernels.sample(self._logits(shape.logits), self._rows(shape), picks, chosen)

        if shape.logits:
            self.kernels.replay(("sample", shape.rows, shape.logits), sample)

    def _advance(self, shape: Shape) -> None:
        kernels = self.kernels
        if self.draft and not self.draft.lazy:
            rows = self._rows(shape)
            kernels.replay(("extend", kernels.shape_key(rows)), partial(self._extend_draft, self.draft, rows))
        verified = self.limits.drafts > 0 and shape.longest > 1 and shape.logits > 1
        kernels.replay(("accept", shape.requests, verified), partial(self._accept, shape.requests, verified))

    def _accept(self, requests: int, verified: bool) -> None:
        runs, emitted = self._inputs.parts["runs"].view(-1, RUN_COLUMNS)[:requests], self.emitted[:requests]
        chosen = self._work.column("chosen", self._work.rows)
        self.kernels.accept(runs, chosen, self._storage.tables[0].slots, self._features, self._last_features, emitted)
        if verified:
            self._storage.commit(runs, emitted)

    def _extend_draft(self, draft: Draft, rows: Rows) -> None:
        features = self._features[: len(rows)]
        if draft.shifted:
            features = self._work.take("previous", len(rows), draft.feature_width)
            self.kernels.gather(self._all_features, self._inputs.parts["previous"][: len(rows)], features)
            snapshots = self._last_cache
            ends = snapshots.table.slot_mapping[: len(rows)]
            self.kernels.scatter(self._features[: len(rows)], ends, snapshots.tensor[:, : draft.feature_width])
        draft.extend(rows, features, self._draft_caches, self._work)

    def _rows(self, shape: Shape) -> Rows:
        return self._inputs.rows(shape, self._storage.tables[0], self._work)

    def _lay_out(self, rows: Rows) -> None:
        lay_out(self.kernels, rows, self._inputs.parts["offsets"][: len(rows)], self._storage.caches)

    def _hidden(self, rows: int) -> Tensor:
        """After the final norm."""
        apart = self.draft and self.draft.aux_layers
        return self._work.take("hidden", rows, self.model.hidden_size) if apart else self.features(rows)

    def _logits(self, count: int) -> Tensor:
        return self._work.take("logits", count, self.model.vocab_size, torch.float32)
