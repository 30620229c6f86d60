"""MLA over some entries of one or two caches. A thread first copies a row's entries into pages of its own."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from twostroke.cluster.pages import PAGE_TOKENS, pages_for
from twostroke.kernels.cpu.compiler import inline
from twostroke.kernels.cpu.mla import MLAAttentionArgs, attend, attention_args, scratch_floats
from twostroke.kernels.cpu.native import copy_bytes, element_bytes, pointer_like, present
from twostroke.kernels.cpu.processor import TILE
from twostroke.kernels.cpu.tape import NO_INTS, Call
from twostroke.kernels.cpu.vector import WIDTH
from twostroke.kernels.interface import Entries, MLAHeads, Rows

# The first source may have a window, and the last may be selected or compressed.
_SOURCES = {
    "window": int, "last_cache": Any, "last_pages": Any, "tokens_per_entry": int, "page_entries": int,
    "selected": Any, "top": int, "table_floats": int, "copy_floats": int,
}  # fmt: skip
SparseArgs = NamedTuple("SparseArgs", [*MLAAttentionArgs.__annotations__.items(), *_SOURCES.items()])  # type: ignore[misc]


def sparse_attention_call(
    absorbed: Tensor, rotary: Tensor, rows: Rows, heads: MLAHeads, sources: Sequence[Entries], out: Tensor
) -> Call:
    first, last = sources[0], sources[-1]
    a = attention_args(absorbed, rotary, rows, heads, first.cache, first.pages, out)
    selected, top = (NO_INTS, 0) if last.selected is None else (last.selected, last.selected.shape[1])
    most = 0 if last.window else top or last.pages.shape[1] * PAGE_TOKENS // last.tokens_per_entry
    pages = pages_for(first.window + most + 1, PAGE_TOKENS)
    table, copy = (
        (pages // WIDTH + 2) * WIDTH,
        pages_for(pages * PAGE_TOKENS * a.entry * first.cache.itemsize, 64) * WIDTH,
    )
    rest = last.cache, NO_INTS if last.window else last.pages, last.tokens_per_entry, last.cache.shape[1], selected, top
    arguments = SparseArgs(*a, first.window, *rest, table, copy)  # type: ignore[call-arg]
    items = len(rows) * -(-heads.queries // TILE)
    return Call(sparse_attention, arguments, items, 4 * (table + copy + scratch_floats(a, pages)))


@inline
def copy_entry(a: Any, cache: Any, pages: Any, each: int, number: int, out: Any) -> None:
    copy_bytes(out, cache + (pages[number // each] * each + number % each) * a.entry, a.entry * element_bytes(cache))


@inline
def collect(a: Any, row: int, table: Any, copies: Any) -> int:
    """Gives their count. The last page is filled up with zeros, since unseen entries are still multiplied."""
    count, seen, own = 0, a.horizons[row] + 1, a.slots[row] * a.table_stride
    for number in range(max(a.first_key, seen - a.window) if a.window else seen, seen):
        copy_entry(a, a.cache, a.pages + own, PAGE_TOKENS, number, copies + count * a.entry)
        count += 1
    if present(a.last_pages):
        for index in range(a.top if a.top else seen // a.tokens_per_entry):
            number = a.selected[row * a.top + index] if a.top else index
            if number >= a.first_key:
                copy_entry(a, a.last_cache, a.last_pages + own, a.page_entries, number, copies + count * a.entry)
                count += 1
    pages = max(count - 1, 0) // PAGE_TOKENS + 1
    for at in range(count * a.entry, pages * PAGE_TOKENS * a.entry):
        copies[at] = 0
    for page in range(pages):
        table[page] = page
    return count


def sparse_attention(arguments: Any, item: int, previous: int, scratch: Any) -> None:
    a = arguments[0]
    tiles = (a.heads + TILE - 1) // TILE
    row, tile = divmod(item, tiles)
    count, copies = pointer_like(scratch, a.slots), pointer_like(scratch + a.table_floats, a.cache)
    if previous < 0 or previous // tiles != row:
        count[0] = collect(a, row, count + 1, copies)
    first, last = 0 if count[0] else 1, max(count[0] - 1, 0)
    attend(a, row, tile, copies, count + 1, first, last, scratch + (a.table_floats + a.copy_floats))
