"""The executor of several ranks: it sends each call to the others, and makes it on the first rank's runner."""

import dataclasses
import itertools
import json
import os
import tempfile
import weakref
from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from twostroke.checkpoint.config import Checkpoint
from twostroke.cluster.errors import UserError
from twostroke.cluster.messages import KVChunk
from twostroke.cluster.sampling import SamplingParams
from twostroke.cluster.settings import Settings
from twostroke.engine.distributed.collectives import Ranks, init_group
from twostroke.engine.executor import messages as m
from twostroke.engine.executor.processes import RankProcesses
from twostroke.engine.kv_cache.manager import GroupPages
from twostroke.engine.loader.model_config import read_model_config
from twostroke.engine.loader.runner_loader import load_runner, uses_gpu
from twostroke.engine.runner.plan import Logits, PendingStep, Plan
from twostroke.engine.runner.runner import Runner


class Tickets:
    """A payload on this rank stands for one on every rank. The others keep theirs, by ticket, while it lives."""

    def __init__(self, processes: RankProcesses) -> None:
        self._processes = processes
        self._by_payload: dict[int, list[int]] = {}
        self._dropped: deque[list[int]] = deque()

    def tie(self, payload: Tensor, tickets: list[int]) -> None:
        self._by_payload[id(payload)] = tickets
        weakref.finalize(payload, self._untie, id(payload))

    def of(self, payload: Tensor) -> list[tuple[int, int]]:
        """Each other rank, with its ticket."""
        return list(enumerate(self._by_payload[id(payload)], start=1))

    def release(self) -> None:
        while self._dropped:
            for rank, ticket in enumerate(self._dropped.popleft(), start=1):
                self._processes.send(rank, m.Release(ticket))

    def _untie(self, identity: int) -> None:
        self._dropped.append(self._by_payload.pop(identity))  # any thread may get here, holding any lock


class TensorParallelExecutor:
    def __init__(self, runner: Runner, ranks: Ranks, processes: RankProcesses) -> None:
        self.runner, self.processes, self.tickets = runner, processes, Tickets(processes)
        self.kernels, self.limits, self.layout = runner.kernels, runner.limits, runner.layout
        self.identity, self.vocab_size, self.draft_block = runner.identity, runner.vocab_size, runner.draft_block
        self._ranks = ranks
        self._packed = itertools.count()

    @classmethod
    def start(cls, settings: Settings) -> "TensorParallelExecutor":
        """Start the other ranks, and load the model on all of them."""
        read_model_config(settings, Checkpoint.open(settings.model, weights=settings.load_format != "dummy"))
        on_gpu = uses_gpu(settings)
        if on_gpu and (found := torch.cuda.device_count()) < settings.tp:
            raise UserError(f"--tp {settings.tp} needs as many GPUs for each worker, but this one has {found}")
        processes = RankProcesses(settings.tp)
        try:
            with tempfile.TemporaryDirectory(prefix="twostroke-ranks-") as folder:
                store = os.path.join(folder, "store")
                processes.broadcast(m.Start(json.dumps(dataclasses.asdict(settings)), os.fsencode(store)))
                ranks = init_group(settings, 0, store, on_gpu)
            runner = load_runner(settings, ranks)
            processes.wait_until_ready()
        except BaseException as error:
            processes.close()
            if processes.refusal and isinstance(error, RuntimeError):  # a collective found that rank gone
                raise UserError(processes.refusal) from None
            raise
        return cls(runner, ranks, processes)

    def open(
        self, slot: int, tokens: Sequence[int], sampling: SamplingParams, length: int = 0, write_from: int = 0
    ) -> None:
        self.runner.open(slot, tokens, sampling, length, write_from)
        lean = dataclasses.replace(sampling, grammar=None, logit_bias=(), stop_token_ids=())  # only hooks read these
        self.processes.broadcast(m.OpenSlot(slot, list(tokens), lean, length, write_from))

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
            self._ranks.broadcast(logits.chosen)

        return self.runner.step(dataclasses.replace(plan, after_sampling=broadcast_tokens) if hooked else plan)

    def pack(self, pages: Sequence[GroupPages], slot: int | None) -> Tensor:
        ticket = next(self._packed)
        self.processes.broadcast(m.Pack(list(pages), slot, ticket))
        payload = self.runner.pack(pages, slot)
        self.tickets.tie(payload, [ticket] * (self._ranks.size - 1))
        return payload

    def unpack(self, pages: Sequence[GroupPages], slot: int | None, payload: Tensor) -> None:
        for rank, ticket in self.tickets.of(payload):
            self.processes.send(rank, m.Unpack(list(pages), slot, ticket))
        self.runner.unpack(pages, slot, payload)

    def payload_bytes(self, chunk: KVChunk) -> int:
        return self.runner.payload_bytes(chunk)

    def close(self) -> None:
        self.processes.close()
