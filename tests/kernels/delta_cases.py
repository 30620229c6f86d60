"""Gated DeltaNet on any kernel set: a prompt, verification with rejections, and a start from a snapshot."""

import torch

from twostroke.kernels import interface as k
from twostroke.kernels.delta_rule import DeltaHeads, DeltaState

DEPTH = 3
# Each step's runs: (slot, first position, known rows, drafts, how many of those are right)
STEPS = [
    [(1, 0, 2, 0, 0), (0, 0, 14, 0, 0)],
    [(0, 14, 1, 3, 2), (1, 2, 1, 2, 0)],
    [(1, 3, 1, 3, 3), (0, 17, 1, 0, 0)],
    [(0, 18, 2, 0, 0), (1, 7, 1, 0, 0), (2, 16, 4, 0, 0)],
]


def outputs(kernels, steps, keys=2, values=4, key_size=20, value_size=40, padding=0):
    """By (slot, position). Every slot has the same inputs, and slot 2 starts from slot 0's snapshot."""
    generator, device = torch.Generator().manual_seed(0), kernels.device

    def random(*shape):
        return torch.randn(shape, generator=generator).half().float().to(device)

    def ints(numbers):
        return torch.tensor(numbers, dtype=torch.int32, device=device)

    taps = random(4, 2 * keys * key_size + values * value_size)
    heads = DeltaHeads(keys, values, key_size, value_size, taps, (2 * random(values) - 2).exp(), random(values))
    inputs = random(20, heads.inputs).to(kernels.dtype)
    live, snapshots = (kernels.zeros(count, kernels.delta_state_size(heads), dtype=torch.float32) for count in (4, 2))
    state, found = DeltaState(live, snapshots, kernels.zeros(4 * DEPTH, heads.inputs, dtype=kernels.dtype)), {}
    for runs in steps:
        live[2] = snapshots[1]
        rows = [
            (slot, first + at, at - known, right)
            for slot, first, known, drafts, right in runs
            for at in range(known + drafts)
        ]
        x = torch.stack(
            [-inputs[0] if depth >= right else inputs[at] for _, at, depth, right in rows] + [inputs[0]] * padding
        )
        starts = ints([0] + [known + drafts for _, _, known, drafts, _ in runs] + [0] * padding).cumsum(0).int()
        mapping = ints([1 if (slot, at) == (0, 15) else -1 for slot, at, _, _ in rows] + [-1] * padding)
        draft_rows = ints([slot * DEPTH + depth if depth >= 0 else -1 for slot, _, depth, _ in rows] + [-1] * padding)
        batch = k.Rows(
            None, ints([row[0] for row in rows] + [3] * padding), starts, 20, None, None, None, mapping, draft_rows
        )
        out = kernels.zeros(len(x), values * value_size + 3, dtype=kernels.dtype)[:, 3:]
        kernels.scatter(x, draft_rows, state.drafts)
        kernels.delta_rule(x, batch, heads, state, out)
        verified = ints([[slot] + [0] * (k.RUN_COLUMNS - 1) for slot, *_ in runs] + [[0] * k.RUN_COLUMNS] * padding)
        kernels.commit_delta_rule(verified, ints([[run[4] + 1, 0] for run in runs] + [[0, 0]] * padding), heads, state)
        found |= {(slot, at): row.float().cpu() for (slot, at, depth, right), row in zip(rows, out) if depth < right}
    return found


def check_against_one_pass(kernels, reference, tolerance, **options):
    whole = outputs(kernels, [[(0, 0, 20, 0, 0)]], **options)
    expected = outputs(reference, [[(0, 0, 20, 0, 0)]], **options | {"padding": 0})
    torch.testing.assert_close(whole, expected, atol=tolerance, rtol=tolerance)
    found = outputs(kernels, STEPS, **options)
    assert len(found) == 20 + 8 + 4
    assert [key for key, row in found.items() if not torch.equal(row, whole[0, key[1]])] == []
