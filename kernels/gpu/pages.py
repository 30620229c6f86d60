# Triton gives annotations a meaning of its own, so kernels have none but constexpr.
# mypy: allow-untyped-defs
"""Copies pages between the caches and the link's buffer, every layer in one launch."""

import itertools

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from twostroke.kernels.gpu.device import Device
from twostroke.kernels.gpu.launching import await_inputs

WORD_BYTES = 8
BLOCK_WORDS = 2048


@triton.jit(do_not_specialize=["pages", "packed", "packed_words"])
def pages_kernel(layers, pages, packed, packed_words, PACK: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr):
    """A row of `layers` holds a cache's address, the words in its page, and where they start in a packed page."""
    if EARLY:
        await_inputs()
    index, layer = tl.program_id(0).to(tl.int64), layers + 3 * tl.program_id(1)
    words = tl.load(layer + 1)
    page = tl.load(layer).to(tl.pointer_type(tl.int64)) + tl.load(pages + index) * words
    part = packed + index * packed_words + tl.load(layer + 2)
    for start in range(0, words.to(tl.int32), BLOCK):
        word = start + tl.arange(0, BLOCK)
        values = tl.load((page if PACK else part) + word, word < words)
        tl.store((part if PACK else page) + word, values, word < words)


def page_bytes(cache: Tensor) -> int:
    return cache.stride(0) * cache.element_size()


def move_pages(device: Device, caches: list[Tensor], pages: list[int], packed: Tensor, pack: bool) -> None:
    """`packed` is contiguous uint8 [pages, bytes], and starts at a whole word."""
    if not pages:
        return
    words = [page_bytes(cache) // WORD_BYTES for cache in caches]
    layers = zip((cache.data_ptr() for cache in caches), words, itertools.accumulate(words, initial=0))
    values = np.array([*itertools.chain.from_iterable(layers), *pages], np.int64)
    table = torch.empty(len(values), dtype=torch.int64, device=device.place)
    device.upload(values, table)
    device.launch(
        pages_kernel, (len(pages), len(caches)), table, table[3 * len(caches) :], packed.view(-1).view(torch.int64),
        sum(words), PACK=pack, BLOCK=BLOCK_WORDS,
    )  # fmt: skip
