"""The host's handle on the slots. Writes are gathered, and reach the device together before the next step."""

import struct
from collections.abc import Sequence

import torch

from twostroke.cluster.pages import PAGE_TOKENS
from twostroke.cluster.sampling import SamplingParams
from twostroke.engine.runner.plan import Limits
from twostroke.kernels import interface as k
from twostroke.kernels.interface import FIELDS, Kernels, Slots
from twostroke.kernels.noise import seed_words

NEVER = 2**31 - 1
COLDEST = 1e-5  # a lower temperature is greedy; dividing by it could overflow


def slot_width(limits: Limits) -> int:
    """Positions in a slot: whole pages, with room for steps that were planned before the last token was read."""
    return -(-(limits.tokens + 3 * (limits.drafts + 1)) // PAGE_TOKENS) * PAGE_TOKENS


class SlotTable:
    def __init__(self, kernels: Kernels, limits: Limits) -> None:
        self._kernels = kernels
        self._width = slot_width(limits)
        self._page_width = self._width // PAGE_TOKENS
        self.padding_slot = limits.slots
        count = limits.slots + 1
        sizes = [count * FIELDS, count * self._width, count * self._page_width]
        self._arena = kernels.zeros(sum(sizes), dtype=torch.int32)
        self._tokens_at, self._pages_at = sizes[0], sizes[0] + sizes[1]
        self.device = Slots(*(part.view(count, -1) for part in self._arena.split(sizes)))
        self.greedy = [True] * count
        self._mapped = [0] * count
        self._writes = {self.padding_slot * FIELDS + k.WRITE_FROM: NEVER}

    def open(self, slot: int, tokens: Sequence[int], sampling: SamplingParams, length: int, write_from: int) -> None:
        self.map_pages(slot, 0, [0] * self._mapped[slot])
        self._mapped[slot] = 0
        self.write_tokens(slot, 0, tokens)
        temperature = sampling.temperature if sampling.temperature >= COLDEST else 0.0
        self.greedy[slot] = temperature == 0
        floats = struct.unpack("3i", struct.pack("3f", temperature, sampling.top_p, sampling.min_p))
        top_k = min(max(sampling.top_k, 0), NEVER)
        self._write(slot * FIELDS, [length, write_from, *seed_words(sampling.seed, sampling.choice), top_k, *floats])

    def write_tokens(self, slot: int, position: int, tokens: Sequence[int]) -> None:
        if position + len(tokens) > self._width:
            raise ValueError(f"{position + len(tokens)} tokens do not fit a slot of {self._width}")
        self._write(self._tokens_at + slot * self._width + position, tokens)

    def map_pages(self, slot: int, first: int, pages: Sequence[int]) -> None:
        if first + len(pages) > self._page_width:
            raise ValueError(f"{first + len(pages)} pages do not fit a slot of {self._page_width}")
        self._write(self._pages_at + slot * self._page_width + first, pages)
        self._mapped[slot] = max(self._mapped[slot], first + len(pages))

    def flush(self) -> None:
        if self._writes:
            self._kernels.poke(list(self._writes), list(self._writes.values()), self._arena)
            self._writes.clear()

    def _write(self, at: int, values: Sequence[int]) -> None:
        self._writes.update(enumerate(values, at))
