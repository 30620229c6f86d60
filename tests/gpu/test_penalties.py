"""The penalties of a whole step, in one launch, against their definition in plain torch."""

import torch

from tests.gpu.pairs import ints
from twostroke.kernels.reference.penalties import Penalty, penalise

PENALTIES = [
    Penalty(slice(0, 3), 2, 1300, 1100, 1.3, 0.25, 0.5),
    Penalty(slice(4, 5), 0, 1300, 7, 1.0, -0.5, 0.0),
    Penalty(slice(5, 7), 1, 1300, 20, 1e38, 0.0, 0.0),
    Penalty(slice(7, 8), 2, 1300, 9, 0.5, 0.0, 2.0),
]


def test_penalties(one_pair):
    tokens, positions = torch.randint(500, (3, 1300), dtype=torch.int32), ints([1099, 1100, 1250, 5, 40, 19, 20, 8])
    for _ in range(2):  # the second time finds the tallies as the first left them
        logits = 5 * torch.randn(8, 501)
        logits[:, ::7], logits[2, 1::7] = -torch.inf, torch.nan
        actual = one_pair.framed(logits, torch.float32)
        one_pair.gpu.penalise(actual, one_pair.move(positions), one_pair.move(tokens), PENALTIES)
        penalise(logits, positions, tokens, PENALTIES)
        torch.testing.assert_close(actual.cpu(), logits, equal_nan=True)
