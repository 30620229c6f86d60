"""Which heads and columns each rank holds. They need not divide evenly; the first ranks take the larger shares."""


def shard(count: int, rank: int, ranks: int) -> range:
    each, extra = divmod(count, ranks)
    start = rank * each + min(rank, extra)
    return range(start, start + each + (rank < extra))


def scaled(items: range, width: int) -> slice:
    return slice(items.start * width, items.stop * width)


def head_shard(queries: int, kv: int, rank: int, ranks: int) -> tuple[range, range]:
    """A rank's query heads and KV heads. With more ranks than KV heads, several hold one and share out its queries."""
    group = queries // kv
    if ranks <= kv:
        own = shard(kv, rank, ranks)
        return range(own.start * group, own.stop * group), own
    head, holders = next((head, held) for head in range(kv) if rank in (held := shard(ranks, head, kv)))
    own = shard(group, holders.index(rank), len(holders))
    return range(head * group + own.start, head * group + own.stop), range(head, head + 1)
