"""What a layer keeps between steps. Layers with equal specs form a group, with one pool and one page table a request.

A spec describes the whole layer, not one rank's shard of it, so that all ranks form the same groups.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Paged:
    """An entry for each token, or for each run of tokens. It is addressed by position, so rejection undoes nothing."""

    entry: tuple[int, ...]  # its shape
    tokens_per_entry: int = 1  # a power of two
    window: int = 0  # when set, a token reads only this many positions, its own included
    run: int = 0  # when set, only the last token of each such run reads the window, so resuming needs less of it


@dataclass(frozen=True)
class State:
    """A fixed block for each request. The pages of its group are snapshots of the block, at page boundaries."""

    shape: tuple[int, ...]
    recurrent: bool = True  # tokens update it, so none may be computed twice; otherwise each token replaces it


CacheSpec = Paged | State
