"""The indexer of DeepSeek's sparse attention, which chooses what a row attends to. Every rank runs all of it."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from twostroke.cluster.pages import PAGE_TOKENS
from twostroke.engine.kv_cache.spec import Paged
from twostroke.engine.kv_cache.storage import Caches
from twostroke.engine.models.spec import IndexerSpec
from twostroke.engine.models.weight_loader import WeightLoader
from twostroke.engine.models.workspace import Workspace
from twostroke.kernels.interface import Entries, Kernels, Norm, Rotary, Rows

KEY_EPS = 1e-6


@dataclass(frozen=True, eq=False)
class Vectors:
    """A cache of one vector for each token, or for each run of tokens."""

    kernels: Kernels
    cache_spec: Paged
    keys: int = 0  # the last values of a vector, which attention scores but doesn't sum

    def make_cache(self, pages: int) -> Tensor:
        entries = max(PAGE_TOKENS // self.cache_spec.tokens_per_entry, 1)
        return self.kernels.mla_cache(pages, self.cache_spec.entry[0] - self.keys, self.keys, entries)

    def store(self, x: Tensor, caches: Caches) -> None:
        self.kernels.store_entries(x, caches[self].table.slot_mapping[: len(x)], caches[self].tensor, self.keys)

    def entries(self, caches: Caches, selected: Tensor | None = None) -> Entries:
        cache, spec = caches[self], self.cache_spec
        return Entries(cache.tensor, cache.table.slots.pages, spec.tokens_per_entry, spec.window, selected)


def selection(work: Workspace, rows: int, top: int) -> Tensor:
    """The last indexer's, which layers without one reuse."""
    return work.take("selected", rows, top, torch.int32)


class Indexer:
    """The queries' side. The published scales of the scores are left out, since they change no order."""

    def __init__(self, load: WeightLoader, prefix: str, spec: IndexerSpec, query_rank: int, rotary: Rotary) -> None:
        self.kernels, self.top, self.rotary = load.kernels, spec.top, rotary
        self.query = load.whole(f"{prefix}wq_b", spec.heads * spec.size, query_rank)
        self.weights = load.exact(f"{prefix}weights_proj.weight", spec.heads, load.hidden)

    def select(
        self, x: Tensor, norm: Norm | None, latent: Tensor, rows: Rows, keys: Entries, first_key: int, work: Workspace
    ) -> None:
        """`latent` is the normalised latent of attention's queries."""
        queries = work.take("index queries", len(rows), self.query.outputs)
        weights = work.take("index weights", len(rows), self.weights.outputs, torch.float32)
        self.kernels.linear(latent, self.query, queries)
        self.kernels.rotate(queries, rows.positions, self.rotary)
        self.kernels.linear(x, self.weights, weights, norm)
        self.kernels.select(queries, weights, rows, keys, first_key, selection(work, len(rows), self.top))


class IndexKeys:
    """A key for each token."""

    def __init__(self, load: WeightLoader, prefix: str, rotary: Rotary) -> None:
        self.kernels, size = load.kernels, rotary.size
        self.projection = load.whole(f"{prefix}wk", size, load.hidden)
        norm, bias = load.norm(f"{prefix}k_norm", size, KEY_EPS), load.vector(f"{prefix}k_norm.bias", size)
        self.rotary, self.vectors = replace(rotary, norm=norm, bias=bias), Vectors(load.kernels, Paged((size,)))

    def write(self, x: Tensor, norm: Norm | None, rows: Rows, caches: Caches, work: Workspace) -> None:
        keys = work.take("index keys", len(rows), self.rotary.size)
        self.kernels.linear(x, self.projection, keys, norm)
        self.kernels.rotate(keys, rows.positions, self.rotary)
        self.vectors.store(keys, caches)
