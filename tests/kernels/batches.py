"""Slots and ragged batches for calling kernels directly."""

import struct

import torch

from twostroke.cluster.pages import PAGE_TOKENS
from twostroke.kernels import interface as k
from twostroke.kernels.noise import seed_words


def make_slots(count, width):
    """Every slot has its own pages, in shuffled order."""
    per_slot = width // PAGE_TOKENS
    pages = 1 + torch.randperm(count * per_slot, generator=torch.Generator().manual_seed(0)).view(count, per_slot)
    fields, tokens = torch.zeros(count, k.FIELDS, dtype=torch.int32), torch.zeros(count, width, dtype=torch.int32)
    return k.Slots(fields, tokens, pages.int())


def set_sampling(state, slot, seed=0, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    floats = struct.unpack("3i", struct.pack("3f", temperature, top_p, min_p))
    state.fields[slot, k.SEED_LOW :] = torch.tensor([*seed_words(seed), top_k, *floats])


def make_rows(kernels, state, runs, tokens_per_entry=1):
    """`runs` are (slot, first position, rows)."""
    slots = torch.tensor([slot for slot, _, count in runs for _ in range(count)], dtype=torch.int32)
    offsets = torch.cat([torch.arange(count) for _, _, count in runs]).int()
    starts = torch.tensor([0] + [count for _, _, count in runs]).cumsum(0).int()
    for slot, first, _ in runs:
        state.fields[slot, k.LENGTH] = first
    positions, tokens, slot_mapping = torch.zeros(3, len(slots), dtype=torch.int32)
    rows = k.Rows(state, slots, starts, max(count for _, _, count in runs), positions, positions, tokens, slot_mapping)
    kernels.lay_out(rows, offsets, tokens_per_entry)
    return rows
