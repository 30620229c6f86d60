"""When calls become graphs, and that their effects happen once each time all the same."""

import torch

from tests.gpu.pairs import make_kernels
from twostroke.kernels.gpu.graphs import RUNS_BEFORE_CAPTURE, Graphs


class Tally:
    """Counts on the device how often work is done, and on the host how often it is issued."""

    def __init__(self, most=100):
        self.kernels = make_kernels(torch.float32)
        self.graphs = Graphs(self.kernels.gpu, most)
        self.done, self.issued = self.kernels.zeros(1, dtype=torch.int32), 0

    def part(self):
        self.issued += 1
        self.kernels.call(lambda: self.done.add_(1))

    def whole(self):
        self.graphs.replay("first", self.part)
        self.graphs.replay("second", self.part)


def test_effects_happen_once_before_at_and_after_a_capture():
    tally, graphs_after = Tally(), []
    for run in range(1, RUNS_BEFORE_CAPTURE + 4):
        tally.graphs.replay("whole", tally.whole)
        assert int(tally.done) == 2 * run
        graphs_after.append(len(tally.graphs))
    assert graphs_after == [0] * (RUNS_BEFORE_CAPTURE - 1) + [2] * 4
    assert tally.issued == 2 * (RUNS_BEFORE_CAPTURE + 1)


def test_capturing_stops_at_the_cap_and_no_graph_is_dropped():
    tally = Tally(most=3)
    tally.graphs.eager = True
    for key in range(5):
        tally.graphs.replay(key, tally.part)
    tally.graphs.eager = False
    for key in range(5, 20):
        for _ in range(RUNS_BEFORE_CAPTURE):
            tally.graphs.replay(key, tally.part)
    assert (len(tally.graphs), int(tally.done)) == (5 + 3, 5 + 15 * RUNS_BEFORE_CAPTURE)
    issued = tally.issued
    for key in range(8):
        tally.graphs.replay(key, tally.part)
    assert tally.issued == issued


def test_padding_wastes_little_and_leaves_few_sizes():
    bucket = make_kernels(torch.float32).bucket
    assert bucket(0) == 0
    assert all(count <= bucket(count) == bucket(bucket(count)) <= count * 1.5 + 8 for count in range(1, 10_000))
    assert len({bucket(count) for count in range(1, 513)}) <= 16
