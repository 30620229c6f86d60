"""The executor of data-parallel attention: it sends each call to the rank whose request it is about.

Slots are dealt to the ranks in turn. Pages are numbered through one rank's pool after another.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Self

import numpy as np
import torch
from torch import Tensor

from twostroke.cluster.sampling import SamplingParams
from twostroke.cluster.settings import Settings
from twostroke.engine.distributed.collectives import Ranks
from twostroke.engine.executor import messages as m
from twostroke.engine.executor.base import MultiRankExecutor, for_the_device
from twostroke.engine.executor.processes import RankProcesses
from twostroke.engine.executor.replica import Replica
from twostroke.engine.executor.slots import apply_to_slot
from twostroke.engine.executor.tickets import Location
from twostroke.engine.kv_cache.manager import GroupPages
from twostroke.engine.runner.batch import common_shape, slot_width
from twostroke.engine.runner.dealing import write_deal
from twostroke.engine.runner.plan import Logits, PendingStep, Plan, PlanEntry
from twostroke.engine.runner.runner import Runner


class DataParallelExecutor(MultiRankExecutor):
    """Of its `limits`, only the slots are those of all ranks."""

    def __init__(self, runner: Runner, ranks: Ranks, processes: RankProcesses) -> None:
        super().__init__(runner, ranks, processes)
        self._size, self._replica = ranks.size, Replica(runner, ranks)
        self.limits = replace(runner.limits, slots=ranks.size * runner.limits.slots)
        self.layout = replace(runner.layout, replicas=ranks.size)
        self._tokens = self.kernels.zeros(self.limits.slots, slot_width(self.limits), dtype=torch.int32)  # for hooks

    @classmethod
    def start(cls, settings: Settings) -> Self:
        executor = super().start(settings)
        executor.limits = replace(executor.limits, slots=min(executor.limits.slots, settings.max_running))
        return executor

    def open(
        self, slot: int, tokens: Sequence[int], sampling: SamplingParams, length: int = 0, write_from: int = 0
    ) -> None:
        self._call(slot, m.OpenSlot(slot // self._size, list(tokens), for_the_device(sampling), length, write_from))
        self.kernels.upload(np.array(tokens, np.int32), self._tokens[slot, : len(tokens)])

    def map_pages(self, slot: int, group: int, first: int, pages: Sequence[int]) -> None:
        self._call(slot, m.MapPages(slot // self._size, group, first, self._on_rank(group, pages)))

    def restore_state(self, slot: int, group: int, page: int) -> None:
        self._call(slot, m.RestoreState(slot // self._size, group, *self._on_rank(group, [page])))

    def write_tokens(self, slot: int, position: int, tokens: Sequence[int]) -> None:
        self._call(slot, m.WriteTokens(slot // self._size, position, list(tokens)))

    def catch_up(self, slot: int) -> None:
        self._call(slot, m.CatchUp(slot // self._size))

    def read_tokens(self, slot: int, position: int, count: int) -> list[int]:
        own = [slot // self._size if rank == slot % self._size else None for rank in range(self._size)]
        for rank in range(1, self._size):
            self.processes.send(rank, m.ReplicaRead(own[rank], position, count))
        return self._replica.read_tokens(own[0], position, count)[slot % self._size].tolist()

    def propose(self, slots: Sequence[int], depth: int) -> list[float]:
        own = self._by_rank(slots)
        most = max(map(len, own))
        for rank in range(1, self._size):
            self.processes.send(rank, m.ReplicaPropose(own[rank], depth, most))
        confidences = [iter(each) for each in self._replica.propose(own[0], depth, most).tolist()]
        return [next(confidences[slot % self._size]) for slot in slots]

    def step(self, plan: Plan) -> PendingStep:
        self.tickets.release()
        entries: list[list[PlanEntry]] = [[] for _ in range(self._size)]
        for entry in plan.entries:
            entries[entry.slot % self._size].append(replace(entry, slot=entry.slot // self._size))
        plans = [Plan(*each, plan.depth) for each in zip(entries, self._by_rank(plan.drafting), strict=True)]
        shape = common_shape(self.kernels, plans)
        hooked = bool(shape.logits and (plan.before_sampling or plan.after_sampling))
        dealt = not hooked and any(entry.most for entry in plan.entries)
        for rank in range(1, self._size):
            step = m.Step(entries[rank], list(plans[rank].drafting), plan.depth, hooked)
            self.processes.send(rank, m.ReplicaStep(step, list(shape), dealt))
        if hooked:
            hooks = _Hooks(plan, self._replica, self._tokens, self._size)
            plans[0].before_sampling, plans[0].after_sampling = hooks.before_sampling, hooks.after_sampling
        emitted, deal = self._replica.step(plans[0], shape, dealt)
        tokens, drafts = self.kernels.download(emitted), None if deal is None else self.kernels.download(deal)

        def in_order(by_rank: np.ndarray) -> list[list]:  # type: ignore[type-arg]
            rows = [iter(each) for each in by_rank.tolist()]
            return [next(rows[entry.slot % self._size]) for entry in plan.entries]

        def result() -> list[list[int]]:
            if drafts:
                write_deal(plan.entries, in_order(drafts()))
            return [row[1 : 1 + row[0]] for row in in_order(tokens())]

        return result

    def pack(self, pages: Sequence[GroupPages], slot: int | None) -> Tensor:
        holder, pages, slot = self._locate(pages, slot)
        if not holder:
            return self.tickets.tie(self.payloads.pack(pages, slot), Location({}, holder))
        ticket = self.tickets.fresh()
        self.processes.send(holder, m.Pack(pages, slot, ticket))
        return self.tickets.tie(self.payloads.empty(), Location({holder: ticket}, holder))

    def unpack(self, pages: Sequence[GroupPages], slot: int | None, payload: Tensor) -> None:
        (holder, pages, slot), location = self._locate(pages, slot), self.tickets.of(payload)
        if location.keepers:
            self._unpack_from_tier(pages, payload, holder)
        elif location.holder != holder:
            raise ValueError(f"KV for rank {holder} has come to rank {location.holder}")
        elif holder:
            self.processes.send(holder, m.Unpack(pages, slot, location.tickets[holder]))
        else:
            self.payloads.unpack(pages, slot, payload)

    def _call(self, slot: int, call: m.SlotCall) -> None:
        if rank := slot % self._size:
            self.processes.send(rank, call)
        else:
            apply_to_slot(self.runner, call)

    def _by_rank(self, slots: Sequence[int]) -> list[list[int]]:
        return [[slot // self._size for slot in slots if slot % self._size == rank] for rank in range(self._size)]

    def _on_rank(self, group: int, pages: Sequence[int]) -> list[int]:
        each = self.layout.groups[group].pages
        return [page and (page - 1) % each + 1 for page in pages]

    def _locate(self, pages: Sequence[GroupPages], slot: int | None) -> tuple[int, list[GroupPages], int | None]:
        """The rank that has them, and its own numbers for them."""
        own = [(group, self._on_rank(group, each)) for group, each in pages]
        if slot is not None:
            return slot % self._size, own, slot // self._size
        holders = ((page - 1) // self.layout.groups[group].pages for group, each in pages for page in each if page)
        return next(holders), own, None


class _Hooks:
    """Shows a plan's hooks the logits of all ranks, in the plan's order, and takes their changes back."""

    def __init__(self, plan: Plan, replica: Replica, tokens: Tensor, ranks: int) -> None:
        self._plan, self._replica, self._tokens = plan, replica, tokens
        slots = [entry.slot for entry in plan.entries for _ in range(entry.logit_rows)]
        places = [[row for row, slot in enumerate(slots) if slot % ranks == rank] for rank in range(ranks)]
        self._counts = list(map(len, places))
        indices = torch.tensor([*slots, *(row for own in places for row in own)]).to(tokens.device, non_blocking=True)
        self._slots, *self._places = indices.split([len(slots), *self._counts])

    def before_sampling(self, own: Logits) -> None:
        values, inputs = map(self._in_order, self._replica.lend_logits(own, self._counts))
        positions, tokens = inputs.T.contiguous()
        # A slot's tokens were there when it was opened, or have been the input of a row with logits since.
        self._tokens[self._slots, positions] = tokens
        reader = (lambda: self._row_tokens(tokens)) if self._plan.reads_rows else None
        self._view = Logits(values, self._slots.int(), positions, self._tokens, torch.empty_like(tokens), reader)
        if self._plan.before_sampling:
            self._plan.before_sampling(self._view)
        self._replica.take_back_logits(own, [values[places] for places in self._places])

    def after_sampling(self, own: Logits) -> None:
        self._view.chosen.copy_(self._in_order(self._replica.report_chosen(own, self._counts))[:, 0])
        if self._plan.after_sampling:
            self._plan.after_sampling(self._view)

    def _in_order(self, by_rank: Sequence[Tensor]) -> Tensor:
        out = by_rank[0].new_empty(len(self._slots), by_rank[0].shape[1])
        for places, rows in zip(self._places, by_rank, strict=True):
            out[places] = rows
        return out

    def _row_tokens(self, tokens: Tensor) -> np.ndarray:
        """Only those of rows with logits, which all drafts are."""
        entries = self._plan.entries
        ends = list(accumulate(entry.known + entry.drafts for entry in entries))
        out = np.zeros(ends[-1], np.int32)
        out[[row for entry, end in zip(entries, ends) for row in range(end - entry.logit_rows, end)]] = tokens.tolist()
        return out
