"""Which bytes of a page each rank holds, so that KV can move between workers of any sizes.

A *whole* page is the one that a single rank would have. A rank *holds* its heads' bytes of it, and those that all ranks
hold alike. Its *share* is what it answers for when the page moves: the ranks' shares make up the whole page, once.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache

import torch
from torch import Tensor

from twostroke.cluster.messages import KVChunk
from twostroke.engine.kv_cache.layout import KVLayout
from twostroke.engine.kv_cache.manager import GroupPages

Spans = tuple[tuple[int, int], ...]  # ranges of a whole page's bytes, in the order in which a payload has them
Part = tuple[Spans, ...]  # for each cache group, and last for a request's states
Blocks = Sequence[tuple[int, int]]  # what a payload has, in order: a group, and how many of its pages
STATES = -1  # in place of a group
PADDING = 2**60  # spans from here on are no part of a whole page


def held_by_all(rank: int, ranks: int) -> range:
    return range(1)


@dataclass(frozen=True)
class Strip:
    """A run of a whole page with `width` bytes for each head. Any two ranks hold the same heads, or none in common."""

    width: int
    heads: Callable[[int, int], range] = held_by_all  # of a rank, among so many


class PageMap:
    def __init__(self, groups: Sequence[Sequence[tuple[int, Sequence[Strip]]]], rank: int, ranks: int) -> None:
        """By group and layer: the bytes that this rank stores for a page, and their strips. Padding ends a layer."""
        self.rank, self.ranks = rank, ranks
        self._strips = [[strips for _, strips in layers if strips] for layers in groups]
        self.held, self.share = cache(self._held), cache(self._share)
        self.whole, self.own = self.held(0, 1), self.held(rank, ranks)
        self.stored: Part = tuple(_merged(self._with_padding(layers)) for layers in groups)

    def _held(self, rank: int, ranks: int) -> Part:
        return self._part(lambda _, strip: strip.heads(rank, ranks))

    def _share(self, rank: int, ranks: int) -> Part:
        def heads(layer: int, strip: Strip) -> range:
            """Ranks that hold the same heads take turns by layer, so that all their links carry some."""
            own = strip.heads(rank, ranks)
            alike = [other for other in range(ranks) if strip.heads(other, ranks) == own]
            return own if alike[layer % len(alike)] == rank else range(0)

        return self._part(heads)

    def _part(self, heads_of: Callable[[int, Strip], range]) -> Part:
        def spans(layers: list[Sequence[Strip]]) -> Iterator[tuple[int, int]]:
            start = 0
            for layer, strips in enumerate(layers):
                for strip in strips:
                    heads = heads_of(layer, strip)
                    yield start + heads.start * strip.width, start + heads.stop * strip.width
                    start += len(strip.heads(0, 1)) * strip.width

        return tuple(_merged(spans(layers)) for layers in self._strips)

    def _with_padding(self, layers: Sequence[tuple[int, Sequence[Strip]]]) -> Iterator[tuple[int, int]]:
        start = spare = 0
        for stored, strips in layers:
            for strip in strips:
                heads = strip.heads(self.rank, self.ranks)
                yield start + heads.start * strip.width, start + heads.stop * strip.width
                start += len(strip.heads(0, 1)) * strip.width
                spare -= len(heads) * strip.width
            if (spare := spare + stored) > 0:  # below 0, a strip goes on in the next layer's tensor
                yield PADDING + start, PADDING + start + spare
                spare = 0


def blocks_of_pages(pages: Sequence[GroupPages], slot: int | None) -> Blocks:
    return [(group, len(own)) for group, own in pages] + [(STATES, 1)] * (slot is not None)


def blocks_of_chunk(layout: KVLayout, chunk: KVChunk) -> Blocks:
    pages = [(each.group, (each.end - each.start) // layout.groups[each.group].page_tokens) for each in chunk.segments]
    return pages + [(STATES, 1)] * (chunk.first_token is not None)


def width_of(spans: Spans) -> int:
    return sum(end - start for start, end in spans)


def size_of(blocks: Blocks, part: Part) -> int:
    return sum(count * width_of(part[group]) for group, count in blocks)


def split_blocks(blocks: Blocks, payload: Tensor, part: Part) -> list[Tensor]:
    """Each as [pages, bytes]."""
    shapes = [(count, width_of(part[group])) for group, count in blocks]
    pieces = payload.split([count * width for count, width in shapes]) if blocks else ()
    return [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]


@lru_cache(4096)
def overlap(first: Part, second: Part) -> Part:
    return tuple(
        _merged((start, end) for source, start, end, _ in _runs((one,), other) if source >= 0)
        for one, other in zip(first, second, strict=True)
    )


def recut(blocks: Blocks, sources: Sequence[tuple[Tensor, Part]], wanted: Part) -> Tensor:
    """The payload with the `wanted` part of some pages, from payloads with other parts. What none has is zeros."""
    for payload, part in sources:
        if part == wanted:
            return payload
    first = max((payload for payload, _ in sources), key=len)  # an empty one may be on another device
    out, parts = first.new_empty(size_of(blocks, wanted)), [part for _, part in sources]
    by_source = [split_blocks(blocks, payload, part) for payload, part in sources]
    for index, ((group, count), block) in enumerate(zip(blocks, split_blocks(blocks, out, wanted), strict=True)):
        columns = [
            by_source[source][index][:, at : at + end - start] if source >= 0 else out.new_zeros(count, end - start)
            for source, start, end, at in _runs(tuple(part[group] for part in parts), wanted[group])
        ]
        if columns:
            torch.cat(columns, dim=1, out=block)
    return out


@lru_cache(4096)
def _runs(sources: tuple[Spans, ...], wanted: Spans) -> list[tuple[int, int, int, int]]:
    """The wanted bytes in order, as runs: their source or -1, their span, and where that source has them."""
    offered = []
    for source, spans in enumerate(sources):
        at = 0
        for start, end in spans:
            offered.append((start, end, source, at))
            at += end - start
    offered.sort()
    ends, runs = [end for _, end, _, _ in offered], []
    for start, end in wanted:
        for first, last, source, at in offered[bisect_right(ends, start) :]:
            if first >= end:
                break
            if first > start:
                runs.append((-1, start, start := first, 0))
            runs.append((source, start, min(last, end), at + start - first))
            start = min(last, end)
        if start < end:
            runs.append((-1, start, end, 0))
    return runs


def _merged(spans: Iterable[tuple[int, int]]) -> Spans:
    merged: list[tuple[int, int]] = []
    for start, end in spans:
        if merged and merged[-1][1] == start:
            merged[-1] = merged[-1][0], end
        elif start < end:
            merged.append((start, end))
    return tuple(merged)
