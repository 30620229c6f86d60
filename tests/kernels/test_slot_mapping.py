"""Where `lay_out` sends each row's entry, and how `scatter` follows it."""

from dataclasses import replace

import pytest
import torch

from tests.kernels.batches import make_rows, make_slots
from twostroke.kernels import interface as k
from twostroke.kernels.cpu import CpuKernels
from twostroke.kernels.reference import ReferenceKernels

SETS = [ReferenceKernels, CpuKernels]

# By tokens per entry: position -> entry, for a slot whose pages are 7, 2, 5, 3. Other positions are not mapped.
ENTRIES = {
    1: {14: 126, 15: 127, 16: 32, 17: 33},
    4: {3: 28, 7: 29, 11: 30, 15: 31, 19: 8, 23: 9},
    16: {15: 7, 31: 2, 47: 5},
    128: {127: 7, 255: 2, 383: 5},
}


def mapped(kernels, tokens_per_entry, first, end, write_from=0):
    state = replace(make_slots(1, 400), pages=torch.tensor([[7, 2, 5, 3]], dtype=torch.int32))
    state.fields[0, k.WRITE_FROM] = write_from
    rows = make_rows(kernels, state, [(0, first, end - first)], tokens_per_entry)
    assert rows.positions.tolist() == list(range(first, end))
    return {position: entry for position, entry in enumerate(rows.slot_mapping.tolist(), first) if entry != -1}


@pytest.mark.parametrize("kernels", SETS)
@pytest.mark.parametrize(("tokens_per_entry", "first", "end"), [(1, 14, 18), (4, 2, 26), (16, 9, 62), (128, 100, 400)])
def test_the_last_row_of_each_run_gets_its_entry(kernels, tokens_per_entry, first, end):
    assert mapped(kernels(), tokens_per_entry, first, end) == ENTRIES[tokens_per_entry]


@pytest.mark.parametrize("kernels", SETS)
@pytest.mark.parametrize("tokens_per_entry", ENTRIES)
def test_no_run_that_ends_below_write_from_is_mapped(kernels, tokens_per_entry):
    expected = ENTRIES[tokens_per_entry]
    first, second, *_, last = expected
    for write_from in (first + 1, second):
        found = mapped(kernels(), tokens_per_entry, first, last + 1, write_from)
        assert found == {position: entry for position, entry in expected.items() if position != first}


@pytest.mark.parametrize("tokens_per_entry", ENTRIES)
def test_a_ragged_batch_matches_the_reference(tokens_per_entry):
    state = make_slots(4, 1200)
    state.tokens.random_(1000, generator=torch.Generator().manual_seed(0))
    state.fields[:, k.WRITE_FROM] = torch.tensor([16, 0, 130, 2**31 - 1])
    runs = [(2, 0, 300), (0, 1020, 7), (1, 127, 1), (3, 120, 20)]
    expected, found = (make_rows(kernels(), state, runs, tokens_per_entry) for kernels in SETS)
    for name in ("positions", "tokens", "slot_mapping"):
        assert getattr(found, name).tolist() == getattr(expected, name).tolist()


@pytest.mark.parametrize("kernels", SETS)
def test_scatter_skips_negative_indices(kernels):
    source, frame = torch.arange(1.0, 21)[:, None].repeat(1, 19), torch.zeros(8, 19)
    index = torch.tensor([-1, 3, -2, 0, *[-1] * 14, 2, -1], dtype=torch.int32)
    kernels().scatter(source, index, frame[2:7])  # a negative index would land before the table, or at its end
    assert frame.tolist() == [[value] * 19 for value in (0, 0, 4, 0, 19, 2, 0, 0)]
