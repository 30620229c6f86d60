"""Pages cut by any numbers of ranks, against bytes that are labelled with their layer and head."""

import itertools
import random

import pytest
import torch

from twostroke.engine.distributed.shards import kv_heads, query_heads
from twostroke.engine.kv_cache.page_map import PageMap, Strip, overlap, recut

PAGES = [(0, 2)]


def model(rng):
    """Each layer's strips, and its bytes of padding."""
    kinds = [Strip(3), Strip(2, kv_heads(8, 2)), Strip(1, query_heads(8, 2)), Strip(1, kv_heads(9, 3))]
    return [(rng.choices(kinds, k=rng.randint(1, 2)), rng.choice([0, 0, 2])) for _ in range(rng.randint(1, 3))]


def stored(layers, rank, ranks):
    """The rank's map, and two pages as it would store them."""
    page, sizes, labels = [], [], itertools.count(1)
    for strips, padding in layers:
        before = len(page)
        for strip in strips:
            heads = [[next(labels) for _ in range(strip.width)] for _ in strip.heads(0, 1)]
            page += [label for head in strip.heads(rank, ranks) for label in heads[head]]
        page += [0] * padding
        sizes.append((len(page) - before, strips))
    pages = torch.tensor([page, [label and label + 100 for label in page]], dtype=torch.uint8)
    return PageMap([sizes], rank, ranks), pages.flatten()


@pytest.mark.parametrize("seed", range(25))
def test_every_byte_crosses_once_and_reaches_each_rank_that_holds_it(seed):
    rng = random.Random(seed)
    layers, senders, receivers = model(rng), rng.randint(1, 8), rng.randint(1, 8)
    pieces = [[] for _ in range(receivers)]
    for sender in range(senders):
        own, pages = stored(layers, sender, senders)
        for receiver, arriving in enumerate(pieces):
            part = overlap(own.share(sender, senders), own.share(receiver, receivers))
            arriving.append((recut(PAGES, [(pages, own.stored)], part), part))
    crossed = torch.cat([piece for arriving in pieces for piece, _ in arriving]).tolist()
    assert sorted(crossed) == sorted(filter(None, stored(layers, 0, 1)[1].tolist()))

    shares = [own.share(receiver, receivers) for receiver in range(receivers)]
    joined = [(recut(PAGES, arriving, share), share) for arriving, share in zip(pieces, shares, strict=True)]
    for receiver in range(receivers):
        own, expected = stored(layers, receiver, receivers)
        assert torch.equal(recut(PAGES, joined, own.stored), expected)
