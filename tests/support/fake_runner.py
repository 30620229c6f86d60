"""An executor with no model, checkable by hand, that catches any misuse of pages.

A token's "KV", and the state after it, is a checksum of the text up to it. Every row reads all that its layers would,
through the page tables, and asserts that it is right. So a page that was freed early, shared wrongly or cached with a
rejected draft shows at once, and so does a token that is applied twice to a recurrent state.
"""

import zlib
from dataclasses import replace
from itertools import accumulate
from types import SimpleNamespace

import torch

from twostroke.engine.kv_cache.layout import plan_layout
from twostroke.engine.kv_cache.spec import Paged, State
from twostroke.engine.runner.plan import Limits

VOCABULARY = 12
FULL, WINDOW, HIDDEN, RECURRENT = Paged((1,)), Paged((1,), window=20), State((1,), recurrent=False), State((2,))
MODELS = {
    "dense": (FULL, HIDDEN),
    "windowed": (WINDOW, HIDDEN),
    "alternating": (WINDOW, FULL, HIDDEN),
    "recurrent": (RECURRENT, FULL, HIDDEN),
    "compressed": (WINDOW, Paged((1,), tokens_per_entry=4), Paged((1,), tokens_per_entry=32), RECURRENT, HIDDEN),
}


def chain(state, token):
    return zlib.crc32(token.to_bytes(4, "little"), state) or 1


def next_token(state, seed, alphabet):
    return alphabet[zlib.crc32(seed.to_bytes(8, "little"), state) // 7 % len(alphabet)]


def expected_output(prompt, params, max_length=2**31, alphabet=range(VOCABULARY)):
    state, output = list(accumulate(prompt, chain, initial=0))[-1], []
    while len(output) < params.max_tokens and len(prompt) + len(output) < max_length:
        output.append(next_token(state, params.seed, alphabet))
        state = chain(state, output[-1])
        if output[-1] in params.stop_token_ids:
            break
    return output


def run_length(spec):
    return spec.tokens_per_entry if isinstance(spec, Paged) else 16


def entries_a_page(spec):
    return max(16 // run_length(spec), 1)


class FakeRunner:
    """Its head is right two times in three."""

    kernels = SimpleNamespace(device=torch.device("cpu"), synchronous=True, bucket=lambda count: count)
    draft_block = 1

    def __init__(
        self, slots=8, rows=48, tokens=200, drafts=4, pages=24, model="dense", alphabet=range(VOCABULARY), replicas=1
    ):
        self.limits = Limits(slots, rows, tokens, drafts, pages)
        self.layout = plan_layout({s: 8 * entries_a_page(s) for s in MODELS[model]}, pages, slots, rows, drafts + 1)
        self.layout, self.groups = replace(self.layout, replicas=replicas), self.layout.groups
        self.alphabet, self.vocab_size = alphabet, alphabet.stop
        self.kv = [
            [[0] * entries_a_page(group.spec) for _ in range(replicas * group.pages + 1)] for group in self.groups
        ]
        self.states = [{g: -1 for g, group in enumerate(self.groups) if group.is_state} for _ in range(slots)]
        self.slots = {}
        self.plans = []

    def open(self, slot, tokens, sampling, length=0, write_from=0):
        assert 0 <= slot < self.limits.slots
        if length == 0:
            self.states[slot] = dict.fromkeys(self.states[slot], 0)
        tables = [[] for _ in self.groups]
        self.slots[slot] = SimpleNamespace(
            tokens=list(tokens), seed=sampling.seed, length=length, write_from=write_from, tables=tables
        )

    def map_pages(self, slot, group, first, pages):
        table = self.slots[slot].tables[group]
        holders = {(page - 1) // self.groups[group].pages for page in pages if page}
        assert first == len(table) and holders <= {slot % self.layout.replicas}
        table += pages

    def restore_state(self, slot, group, page):
        assert page
        (self.states[slot][group],) = self.kv[group][page]

    def write_tokens(self, slot, position, tokens):
        assert position == self.slots[slot].length + 1
        self.slots[slot].tokens[position:] = tokens

    def read_tokens(self, slot, position, count):
        return self.slots[slot].tokens[position : position + count]

    def catch_up(self, slot):
        assert slot in self.slots

    def pack(self, pages, slot):
        values = [value for group, own in pages for page in own for value in self.kv[group][page]]
        states = [] if slot is None else list(self.states[slot].values())
        return torch.tensor(values + states, dtype=torch.int64).view(torch.uint8)

    def unpack(self, pages, slot, payload):
        values = iter(payload.view(torch.int64).tolist())
        for group, own in pages:
            for page in own:
                self.kv[group][page] = [next(values) for _ in self.kv[group][page]]
        if slot is not None:
            self.states[slot] = {group: next(values) for group in self.states[slot]}
        assert next(values, None) is None

    def payload_bytes(self, chunk):
        entries = sum((part.end - part.start) // run_length(self.groups[part.group].spec) for part in chunk.segments)
        return 8 * (entries + (chunk.first_token is not None) * len(self.states[0]))

    def propose(self, slots, depth):
        for number in slots:
            slot, (hidden,) = self.slots[number], set(self.states[number].values())
            assert hidden == list(accumulate(slot.tokens[: slot.length], chain, initial=0))[-1]
            end = slot.length + depth + 1
            state = list(accumulate(slot.tokens[slot.length : end], chain, initial=hidden))[-1]
            slot.tokens[end:] = [next_token(state, slot.seed + (state % 3 == 0), self.alphabet)]
        return [0.7] * len(slots)

    def step(self, plan):
        for replica in range(self.layout.replicas):
            own = (entry for entry in plan.entries if entry.slot % self.layout.replicas == replica)
            assert sum(entry.known + entry.drafts for entry in own) <= self.limits.rows
        assert len({entry.slot for entry in plan.entries}) == len(plan.entries)
        self.plans.append(plan)
        for depth in range(plan.depth):
            self.propose(plan.drafting, depth)
        runs = [self._run(entry) for entry in plan.entries]
        return lambda: runs

    def _run(self, entry):
        slot = self.slots[entry.slot]
        known, end = slot.length + entry.known, slot.length + entry.known + entry.drafts
        assert entry.known > 0 and entry.drafts <= self.limits.drafts and end <= self.limits.tokens
        assert end <= len(slot.tokens)
        after = list(accumulate(slot.tokens[:end], chain, initial=0))  # by the number of tokens
        for group in range(len(self.groups)):
            self._attend(entry.slot, group, after)
        run = []
        if entry.sample:
            for count in range(known, end + 1):
                run.append(next_token(after[count], slot.seed, self.alphabet))
                if count == end or slot.tokens[count] != run[-1]:
                    break
            slot.tokens[known:] = run
        slot.length = known + max(len(run) - 1, 0)
        self.states[entry.slot] = dict.fromkeys(self.states[entry.slot], after[slot.length])
        return run

    def _attend(self, number, group, after):
        slot, spec, kv = self.slots[number], self.groups[group].spec, self.kv[group]
        table, size, each = slot.tables[group], run_length(spec), entries_a_page(spec)
        entries = (len(after) - 1) // size
        for index in range(max(slot.length, slot.write_from) // size, entries):
            kv[table[index // each]][index % each] = after[(index + 1) * size]
        if isinstance(spec, Paged):
            first = max(slot.length + 1 - spec.window, 0) // size if spec.window else 0
            found = [kv[table[index // each]][index % each] for index in range(first, entries)]
            assert found == after[(first + 1) * size :: size] and all(table[first // each : -(-entries // each)])
        elif spec.recurrent or slot.length >= slot.write_from:
            assert self.states[number][group] == after[slot.length]
