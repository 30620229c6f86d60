"""What the executors of several ranks have in common."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from torch import Tensor

from twostroke.cluster.messages import KVChunk
from twostroke.cluster.sampling import SamplingParams
from twostroke.cluster.settings import Settings
from twostroke.engine.distributed.collectives import Ranks
from twostroke.engine.executor import messages as m
from twostroke.engine.executor.payloads import Payloads
from twostroke.engine.executor.processes import RankProcesses, start_ranks
from twostroke.engine.executor.tickets import Tickets
from twostroke.engine.kv_cache.manager import GroupPages
from twostroke.engine.kv_cache.page_map import blocks_of_chunk, size_of
from twostroke.engine.runner.runner import Runner


class MultiRankExecutor:
    def __init__(self, runner: Runner, ranks: Ranks, processes: RankProcesses) -> None:
        self.runner, self.ranks, self.processes = runner, ranks, processes
        self.payloads, self.tickets = Payloads(runner, ranks), Tickets(processes)
        self.kernels, self.limits, self.layout = runner.kernels, runner.limits, runner.layout
        self.identity, self.vocab_size, self.draft_block = runner.identity, runner.vocab_size, runner.draft_block

    @classmethod
    def start(cls, settings: Settings) -> Self:
        return cls(*start_ranks(settings))

    def payload_bytes(self, chunk: KVChunk) -> int:
        return size_of(blocks_of_chunk(self.layout, chunk), self.payloads.share)

    def close(self) -> None:
        self.processes.close()

    def _unpack_from_tier(self, pages: Sequence[GroupPages], payload: Tensor, holder: int | None) -> None:
        location = self.tickets.of(payload)
        for rank in range(1, self.ranks.size):
            self.processes.send(rank, m.UnpackKept(list(pages), location.keepers, location.tickets.get(rank), holder))
        self.payloads.from_keepers(pages, location.keepers, payload, holder)


def for_the_device(sampling: SamplingParams) -> SamplingParams:
    """Without what only hooks read."""
    return replace(sampling, grammar=None, logit_bias=(), stop_token_ids=())
