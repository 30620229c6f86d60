"""Which heads and columns each rank holds. They need not divide evenly; the first ranks take the larger shares."""

from collections.abc import Callable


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


def shards(count: int, ranks: int, width: int = 1) -> list[slice]:
    """Each rank's columns, of `count` runs of that width."""
    return [scaled(shard(count, rank, ranks), width) for rank in range(ranks)]


def query_shards(queries: int, kv: int, ranks: int, width: int) -> list[slice]:
    """Each rank's columns of the query heads."""
    return [scaled(head_shard(queries, kv, rank, ranks)[0], width) for rank in range(ranks)]


def widths(columns: list[slice]) -> list[int]:
    return [each.stop - each.start for each in columns]


def query_heads(queries: int, kv: int) -> Callable[[int, int], range]:
    """Those of a rank, among so many."""
    return lambda rank, ranks: head_shard(queries, kv, rank, ranks)[0]


def kv_heads(queries: int, kv: int) -> Callable[[int, int], range]:
    return lambda rank, ranks: head_shard(queries, kv, rank, ranks)[1]
