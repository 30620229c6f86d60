"""A runner with no model, checkable by hand, that catches any misuse of pages.

A token's "KV" is a checksum of the text up to it. Every step reads all of a slot's KV through its page table and
asserts that it is right, so a page that was freed early, shared wrongly or cached with a rejected draft shows at once.
"""

import zlib
from itertools import accumulate
from types import SimpleNamespace

import torch

from twostroke.engine.runner.plan import Limits

VOCABULARY = 12
PAGE = 16


def chain(state, token):
    return zlib.crc32(bytes([token]), state) or 1


def next_token(state, seed):
    return zlib.crc32(seed.to_bytes(8, "little"), state) // 7 % VOCABULARY


def expected_output(prompt, params, max_length=2**31):
    state, output = list(accumulate(prompt, chain, initial=0))[-1], []
    while len(output) < params.max_tokens and len(prompt) + len(output) < max_length:
        output.append(next_token(state, params.seed))
        state = chain(state, output[-1])
        if output[-1] in params.stop_token_ids:
            break
    return output


class FakeRunner:
    """Its head is right two times in three."""

    synchronous = True
    page_bytes, hidden_bytes = 8 * PAGE, 8
    kernels = SimpleNamespace(device=torch.device("cpu"), bucket=lambda count: count)
    model = SimpleNamespace(vocab_size=VOCABULARY)
    draft = SimpleNamespace(block=1)

    def __init__(self, slots=8, rows=48, tokens=200, drafts=4, pages=24):
        self.limits = Limits(slots, rows, tokens, drafts, pages)
        self.kv = [[0] * PAGE for _ in range(pages + 1)]
        self.slots = {}
        self.plans = []

    def open(self, slot, tokens, sampling, length=0, write_from=0):
        assert 0 <= slot < self.limits.slots
        self.slots[slot] = SimpleNamespace(
            tokens=list(tokens), seed=sampling.seed, length=length, write_from=write_from, pages=[], hidden=0
        )

    def map_pages(self, slot, first, pages):
        assert first == len(self.slots[slot].pages) and all(1 <= page <= self.limits.pages for page in pages)
        self.slots[slot].pages += pages

    def write_tokens(self, slot, position, tokens):
        assert position == self.slots[slot].length + 1
        self.slots[slot].tokens[position:] = tokens

    def read_tokens(self, slot, position, count):
        return self.slots[slot].tokens[position : position + count]

    def export_parcel(self, pages, slot):
        hidden = [] if slot is None else [self.slots[slot].hidden]
        return torch.tensor([cell for page in pages for cell in self.kv[page]] + hidden).view(torch.uint8)

    def import_pages(self, pages, payload):
        cells = payload.view(torch.int64).tolist()
        for index, page in enumerate(pages):
            self.kv[page] = cells[index * PAGE : (index + 1) * PAGE]

    def import_hidden(self, slot, payload):
        self.slots[slot].hidden = payload.view(torch.int64)[-1].item()

    def propose(self, slots, depth):
        for slot in map(self.slots.get, slots):
            assert slot.hidden == self._cell(slot, slot.length - 1)
            end = slot.length + depth + 1
            state = list(accumulate(slot.tokens[slot.length : end], chain, initial=slot.hidden))[-1]
            slot.tokens[end:] = [(next_token(state, slot.seed) + (state % 3 == 0)) % VOCABULARY]
        return [0.7] * len(slots)

    def step(self, plan):
        assert sum(entry.known + entry.drafts for entry in plan.entries) <= self.limits.rows
        assert len({entry.slot for entry in plan.entries}) == len(plan.entries)
        self.plans.append(plan)
        for depth in range(plan.depth):
            self.propose(plan.drafting, depth)
        runs = [self._run(entry) for entry in plan.entries]
        return lambda: runs

    def _cell(self, slot, position):
        return self.kv[slot.pages[position // PAGE]][position % PAGE]

    def _run(self, entry):
        slot = self.slots[entry.slot]
        known, end = slot.length + entry.known, slot.length + entry.known + entry.drafts
        assert entry.known > 0 and entry.drafts <= self.limits.drafts and end <= self.limits.tokens
        assert end <= len(slot.tokens)
        states = list(accumulate(slot.tokens[:end], chain, initial=0))[1:]
        for position in range(max(slot.length, slot.write_from), end):
            self.kv[slot.pages[position // PAGE]][position % PAGE] = states[position]
        assert [self._cell(slot, position) for position in range(end)] == states
        run = []
        if entry.sample:
            for position in range(known - 1, end):
                run.append(next_token(states[position], slot.seed))
                if position + 1 == end or slot.tokens[position + 1] != run[-1]:
                    break
            slot.tokens[known:] = run
        slot.length = known + max(len(run) - 1, 0)
        slot.hidden = states[slot.length - 1]
        return run
