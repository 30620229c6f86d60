"""Laying out rows, sampling and verification: integers, so equal to the reference's."""

import random
import struct

import pytest
import torch

from tests.gpu.pairs import ON_GPU, ints, ragged
from twostroke.kernels import interface as k
from twostroke.kernels.gpu import sampling
from twostroke.kernels.interface import Proposal
from twostroke.kernels.noise import seed_words

# temperature, top-k, top-p, min-p
FILTERS = [
    (0, 0, 1, 0), (0, 5, 0.5, 0.1), (1, 0, 1, 0), (3, 1, 1, 0), (3, 7, 1, 0), (2, 0, 0.6, 0), (4, 0, 1e-9, 0),
    (3, 0, 1, 0.5), (5, 20, 0.5, 0.05), (1e-4, 0, 0.9, 0), (9, 2**31 - 1, 0.999, 0),
]  # fmt: skip


@pytest.mark.parametrize("tokens_per_entry", [1, 4, 16, 128])
def test_lay_out(one_pair, tokens_per_entry):
    rows, _ = ragged([(0, 140), (1022, 3), (15, 2)], padding_rows=4)
    rows.state.fields[:, k.WRITE_FROM] = ints([16, 16, 16, 2**31 - 1])
    offsets = rows.positions - rows.state.fields[rows.slots, k.LENGTH]
    for filled in (rows.positions, rows.tokens, rows.slot_mapping):
        filled.fill_(-7)
    actual = one_pair.move(rows)
    one_pair.reference.lay_out(rows, offsets, tokens_per_entry)
    one_pair.gpu.lay_out(actual, one_pair.move(offsets), tokens_per_entry)
    for name in ("positions", "tokens", "slot_mapping"):
        assert getattr(actual, name).tolist() == getattr(rows, name).tolist()


def sampling_rows(filters):
    rows, _ = ragged([(3 + 411 * (index % 4), 1) for index in range(len(filters))], ahead=1)
    for slot, (temperature, top_k, top_p, min_p) in zip(rows.slots.tolist(), filters, strict=True):
        floats = struct.unpack("3i", struct.pack("3f", temperature, top_p, min_p))
        rows.state.fields[slot, k.SEED_LOW :] = ints([*seed_words(slot), top_k, *floats])
    return rows


def sample_case(pair, logits, filters, draft=None):
    rows, picks = sampling_rows(filters), torch.randperm(len(filters)).int()
    expected = torch.full((len(picks),), -1, dtype=torch.int32)
    actual_rows, actual, actual_draft = pair.move(rows), pair.move(expected), pair.move(draft)
    pair.reference.sample(logits, rows, picks, expected, draft)
    pair.gpu.sample(pair.framed(logits, torch.float32), actual_rows, pair.move(picks), actual, actual_draft)
    assert actual.tolist() == expected.tolist()
    assert torch.equal(actual_rows.state.tokens.cpu(), rows.state.tokens)
    if draft:
        torch.testing.assert_close(actual_draft.confidence.cpu(), draft.confidence, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("kind", ["plain", "ties", "masked"])
def test_sample(one_pair, kind):
    logits = torch.randn(len(FILTERS), 259) * 2
    if kind == "ties":
        logits = (logits - 4).round().clamp(max=0)  # with zeros of both signs on top
    if kind == "masked":
        logits[torch.rand(logits.shape) < 0.97] = -torch.inf
        logits[:, 100] = -1e30
    sample_case(one_pair, logits, FILTERS)


def test_sample_a_draft_over_several_blocks(one_pair, monkeypatch):
    monkeypatch.setattr(sampling, "MOST_COLUMNS", 512)
    token_ids = torch.randperm(150_000)[:1111].sort().values.int()
    sample_case(one_pair, torch.randn(len(FILTERS), 1111) * 2, FILTERS, Proposal(token_ids, torch.zeros(len(FILTERS))))


def test_sample_a_draft_with_recalled_tokens(one_pair):
    count, ids = len(FILTERS), torch.randperm(150_000).int()
    draft = Proposal(ids[:40].sort().values, torch.zeros(count), ids[40 : 40 + 32 * count].view(count, 32).clone())
    sample_case(one_pair, torch.randn(count, 32 + 40) * 2, FILTERS, draft)


def test_sample_from_a_real_vocabulary(one_pair):
    filters = FILTERS * 8 if ON_GPU else [(0, 0, 1, 0), (1, 0, 1, 0), (0.7, 20, 0.9, 0)]
    sample_case(one_pair, torch.randn(len(filters), 128_256) * 2, filters)


def test_logits_that_are_not_numbers_give_no_token(one_pair):
    logits = torch.randn(4, 37)
    logits[0], logits[1], logits[2, 9], logits[3, :30] = torch.nan, -torch.inf, torch.inf, torch.nan
    rows, chosen = one_pair.move(sampling_rows([(1, 5, 0.9, 0.1)] * 4)), one_pair.move(ints([5] * 4))
    one_pair.gpu.sample(one_pair.move(logits), rows, one_pair.move(ints([0, 1, 2, 3])), chosen)
    assert chosen.tolist() == [k.NO_TOKEN, 0, k.NO_TOKEN, k.NO_TOKEN]


@pytest.mark.parametrize(("most", "width"), [(0, 5), (3, 72), (16, 4100)])
def test_accept(one_pair, most, width):
    draw, requests = random.Random(most), 14
    state = ragged([(draw.choice([0, 15, 1030]), 1) for _ in range(requests)], ahead=30)[0].state
    runs, chosen, row = [], [], 0
    for slot in range(requests):
        known, sampled = draw.choice([1, 1, 6]), slot % 5 != 4
        drafts = draw.choice([most, draw.randint(0, most)]) if sampled else 0
        forced = draw.randint(0, most + 1) if slot % 4 == 3 else -1
        runs.append([slot, row + known - 1, known, drafts, len(chosen) if sampled else -1, forced])
        first = int(state.fields[slot, k.LENGTH]) + known
        own = state.tokens[slot, first : first + drafts + 1].tolist()
        wrong = draw.randint(0, drafts)
        own[wrong] = own[wrong] + 1 if slot % 3 else k.NO_TOKEN
        chosen += own if sampled else []
        row += known + drafts
    runs, chosen, features = ints([*runs, [0] * k.RUN_COLUMNS]), ints(chosen), one_pair.random(row, width)
    last, emitted = one_pair.random(requests + 1, width), torch.full((requests + 1, most + 2), -1, dtype=torch.int32)
    actual_state, actual_last, actual_emitted = one_pair.move(state), one_pair.framed(last), one_pair.move(emitted)

    one_pair.reference.accept(runs, chosen, state, features, last, emitted)
    moved = one_pair.move(runs), one_pair.move(chosen), actual_state, one_pair.framed(features)
    one_pair.gpu.accept(*moved, actual_last, actual_emitted)
    assert actual_emitted.tolist() == emitted.tolist()
    assert torch.equal(actual_state.fields.cpu(), state.fields)
    assert torch.equal(actual_state.tokens.cpu(), state.tokens)
    one_pair.check(actual_last, last)
