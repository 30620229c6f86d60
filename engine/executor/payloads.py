"""One rank's part in packing and unpacking KV. Every rank makes the same calls, since some are collectives.

A payload lies on the ranks in one of three ways. Under tensor parallelism each has its share of every page. Under
data-parallel attention one, the *holder*, has it all. To or from a tier, each page is whole, on its *keeper*.
"""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor

from twostroke.cluster.pages import PageKey
from twostroke.engine.distributed.collectives import Ranks
from twostroke.engine.kv_cache.manager import GroupPages
from twostroke.engine.kv_cache.page_map import Blocks, Part, blocks_of_pages, overlap, recut, size_of, width_of
from twostroke.engine.runner.runner import Runner


def keeper_of(key: PageKey, ranks: int) -> int:
    return int.from_bytes(key[1][:4]) % ranks


class Payloads:
    def __init__(self, runner: Runner, ranks: Ranks) -> None:
        self._runner, self._ranks, self._map = runner, ranks, runner.page_map
        self._shares = [self._map.share(rank, self._map.ranks) for rank in range(self._map.ranks)]
        self._held = [self._map.held(rank, self._map.ranks) for rank in range(self._map.ranks)]
        self.share = self._shares[self._map.rank]

    def empty(self) -> Tensor:
        return torch.empty(0, dtype=torch.uint8, device=self._runner.kernels.device)

    def pack(self, pages: Sequence[GroupPages], slot: int | None) -> Tensor:
        return recut(blocks_of_pages(pages, slot), [(self._runner.pack(pages, slot), self._map.own)], self.share)

    def unpack(self, pages: Sequence[GroupPages], slot: int | None, share: Tensor) -> None:
        """What several ranks hold alike has come to one of them, which passes it on."""
        blocks, own, share = blocks_of_pages(pages, slot), self._map.own, share.to(self._runner.kernels.device)
        sources = [(share, self.share)]
        if any(size_of(blocks, held) > size_of(blocks, each) for held, each in zip(self._held, self._shares)):
            sent = [recut(blocks, sources, overlap(self.share, held)) for held in self._held]
            parts = [overlap(each, own) for each in self._shares]
            sources = list(zip(self._ranks.swap(sent, [size_of(blocks, part) for part in parts]), parts, strict=True))
        self._runner.unpack(pages, slot, recut(blocks, sources, own))

    def to_keepers(self, keys: Sequence[PageKey], packed: Tensor, holder: int | None) -> Tensor:
        """Gives the whole pages that this rank keeps."""
        ranks, parts = self._ranks, self._by_rank(self._shares, holder)
        keepers, widths = [keeper_of(key, ranks.size) for key in keys], list(map(width_of, parts[ranks.rank]))
        sent = [[self.empty()] for _ in range(ranks.size)]
        for keeper, page in zip(keepers, packed.split([widths[group] for group, _ in keys]), strict=True):
            sent[keeper].append(page)
        blocks = _blocks([group for (group, _), keeper in zip(keys, keepers, strict=True) if keeper == ranks.rank])
        found = ranks.swap([torch.cat(pages) for pages in sent], [size_of(blocks, part) for part in parts])
        return recut(blocks, list(zip(found, parts, strict=True)), self._map.whole)

    def from_keepers(
        self, pages: Sequence[GroupPages], keepers: Sequence[int], kept: Tensor, holder: int | None
    ) -> None:
        """Unpack pages, of which this rank has `kept` some whole."""
        ranks, parts = self._ranks, self._by_rank(self._held, holder)
        by_keeper: list[list[GroupPages]] = [[] for _ in range(ranks.size)]
        each_keeper = iter(keepers)
        for group, own in pages:
            for page in own:
                if not (theirs := by_keeper[next(each_keeper)]) or theirs[-1][0] != group:
                    theirs.append((group, []))
                theirs[-1][1].append(page)
        blocks = [blocks_of_pages(theirs, None) for theirs in by_keeper]
        sources = [(kept.to(self._runner.kernels.device), self._map.whole)]
        sent = [recut(blocks[ranks.rank], sources, part) for part in parts]
        for theirs, found in zip(by_keeper, ranks.swap(sent, [size_of(each, parts[ranks.rank]) for each in blocks])):
            if len(found):
                self._runner.unpack(theirs, None, found)

    def _by_rank(self, parts: list[Part], holder: int | None) -> list[Part]:
        if holder is None:
            return parts
        whole = self._map.whole
        return [whole if rank == holder else ((),) * len(whole) for rank in range(self._ranks.size)]


def _blocks(groups: Sequence[int]) -> Blocks:
    return [(group, len(list(run))) for group, run in groupby(groups)]
