"""The executor of tensor parallelism: it sends each call to the other ranks, and makes it on its own runner."""

import dataclasses
from collections.abc import Sequence

from torch import Tensor

from twostroke.cluster.sampling import SamplingParams
from twostroke.engine.executor import messages as m
from twostroke.engine.executor.base import MultiRankExecutor, for_the_device
from twostroke.engine.executor.tickets import Location
from twostroke.engine.kv_cache.manager import GroupPages
from twostroke.engine.runner.plan import Logits, PendingStep, Plan


class TensorParallelExecutor(MultiRankExecutor):
    def open(
        self, slot: int, tokens: Sequence[int], sampling: SamplingParams, length: int = 0, write_from: int = 0
    ) -> None:
        self.runner.open(slot, tokens, sampling, length, write_from)
        self.processes.broadcast(m.OpenSlot(slot, list(tokens), for_the_device(sampling), length, write_from))

    def map_pages(self, slot: int, group: int, first: int, pages: Sequence[int]) -> None:
        self.runner.map_pages(slot, group, first, pages)
        self.processes.broadcast(m.MapPages(slot, group, first, list(pages)))

    def restore_state(self, slot: int, group: int, page: int) -> None:
        self.runner.restore_state(slot, group, page)
        self.processes.broadcast(m.RestoreState(slot, group, page))

    def write_tokens(self, slot: int, position: int, tokens: Sequence[int]) -> None:
        self.runner.write_tokens(slot, position, tokens)
        self.processes.broadcast(m.WriteTokens(slot, position, list(tokens)))

    def read_tokens(self, slot: int, position: int, count: int) -> list[int]:
        return self.runner.read_tokens(slot, position, count)

    def propose(self, slots: Sequence[int], depth: int) -> list[float]:
        self.processes.broadcast(m.Propose(list(slots), depth))
        return self.runner.propose(slots, depth)

    def step(self, plan: Plan) -> PendingStep:
        """Every rank samples from the same logits. But when a hook changes them, this rank's choice is broadcast."""
        self.tickets.release()
        hooked = bool(plan.before_sampling or plan.after_sampling)
        self.processes.broadcast(m.Step(list(plan.entries), list(plan.drafting), plan.depth, hooked))

        def broadcast_tokens(logits: Logits) -> None:
            if plan.after_sampling:
                plan.after_sampling(logits)
            self.ranks.broadcast(logits.chosen)

        return self.runner.step(dataclasses.replace(plan, after_sampling=broadcast_tokens) if hooked else plan)

    def catch_up(self, slot: int) -> None:
        self.processes.broadcast(m.CatchUp(slot))
        self.runner.catch_up(slot)

    def pack(self, pages: Sequence[GroupPages], slot: int | None) -> Tensor:
        ticket = self.tickets.fresh()
        self.processes.broadcast(m.Pack(list(pages), slot, ticket))
        location = Location(dict.fromkeys(range(1, self.ranks.size), ticket))
        return self.tickets.tie(self.payloads.pack(pages, slot), location)

    def unpack(self, pages: Sequence[GroupPages], slot: int | None, payload: Tensor) -> None:
        location = self.tickets.of(payload)
        if location.keepers:
            self._unpack_from_tier(pages, payload, None)
            return
        for rank, ticket in location.tickets.items():
            self.processes.send(rank, m.Unpack(list(pages), slot, ticket))
        self.payloads.unpack(pages, slot, payload)
