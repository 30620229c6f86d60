"""Copies, norms, GEMMs and MoE against the reference."""

import pytest
import torch

from tests.gpu.pairs import ON_GPU, Pair, ints, make_kernels
from twostroke.kernels.gpu.gemm import FEW_ROW_TILES, LARGE, MEDIUM, gemm
from twostroke.kernels.interface import Norm, Routing


@pytest.mark.parametrize(("rows", "width"), [(1, 1), (37, 72), (3, 2049)])
def test_gather_and_scatter(pair, rows, width):
    table, index = pair.random(50, width), torch.randperm(50)[:rows].int()
    out = pair.poisoned(rows, width)
    pair.gpu.gather(pair.move(table), pair.move(index), out)  # from float32, as an embedding may be
    pair.check(out, table[index])

    source, target = pair.random(rows, width), pair.framed(table)
    pair.gpu.scatter(pair.framed(source), pair.move(index), target)
    table[index] = source
    pair.check(target, table)


@pytest.mark.parametrize("width", [1, 72, 2049])
def test_scatter_skips_negative_indices(pair, width):
    table, source, index = pair.random(6, width), pair.random(5, width), ints([-1, 3, -1, 0, -1])
    actual = pair.framed(table)
    pair.gpu.scatter(pair.framed(source), pair.move(index), actual)
    pair.reference.scatter(source, index, table)
    pair.check(actual, table)


@pytest.mark.parametrize(("rows", "width"), [(1, 3), (67, 72), (2, 5000)])
def test_norm_in_place(pair, rows, width):
    x, norm, expected = pair.random(rows, width, scale=300), Norm(torch.randn(width), 1e-5), torch.empty(rows, width)
    x[0] = 0
    pair.reference.norm(x, norm, expected)
    actual = pair.framed(x)
    pair.gpu.norm(actual, pair.move(norm), actual)
    pair.check(actual, expected)


def linear_case(pair, rows, outputs, inputs, gated=False, bias=False, norm=False, add=False, logits=False, run=None):
    weight = pair.random(outputs * (1 + gated), inputs, scale=inputs**-0.5)
    bias = pair.random(len(weight)) if bias else None
    norm = Norm(1 + 0.1 * torch.randn(inputs), 1e-5) if norm else None
    x, expected = pair.random(rows, inputs), pair.random(rows, outputs)
    actual = pair.framed(expected) if add else pair.poisoned(rows, outputs, torch.float32 if logits else None)
    pair.reference.linear(x, pair.reference.matrix(weight, bias, gated), expected, norm, add)
    (run or pair.gpu.linear)(pair.framed(x), pair.gpu.matrix(weight, bias, gated), actual, pair.move(norm), add)
    pair.check(actual, expected)


@pytest.mark.parametrize("rows", [3, 21], ids=["triton", "cublas"])
@pytest.mark.parametrize("options", ["", "norm bias", "add", "add bias", "gated norm", "gated bias", "logits"])
def test_linear(pair, rows, options):
    linear_case(pair, rows, 45, 72, **dict.fromkeys(options.split(), True))


@pytest.mark.parametrize("tile", [*FEW_ROW_TILES, MEDIUM, LARGE], ids=str)
def test_every_tile_on_odd_shapes(one_pair, tile):
    def run(x, matrix, out, _, add):
        gemm(one_pair.gpu.gpu, x, matrix, out, add, tile)

    linear_case(one_pair, tile.rows + 1, 131, tile.inputs + 7, add=True, run=run)
    linear_case(one_pair, 1, 67, 2 * tile.inputs, gated=True, run=run)


@pytest.mark.gpu
@pytest.mark.skipif(not ON_GPU, reason="too large for the interpreter")
@pytest.mark.parametrize("rows", [1, 16, 130])
def test_linear_at_a_real_size(one_pair, rows):
    linear_case(one_pair, rows, 14336, 4096, gated=True, norm=True)
    linear_case(one_pair, rows, 4096, 14336, add=True)
    linear_case(one_pair, rows, 32001, 4096, logits=True)


def test_reproducible_gemm_gives_a_row_the_same_bits_in_any_batch(pair, even_gemms):
    pair = Pair(make_kernels(pair.dtype, reproducible=True))
    inputs = 4096 if ON_GPU else 200
    matrix, norm = pair.gpu.matrix(pair.random(80, inputs), gated=True), pair.move(Norm(torch.randn(inputs), 1e-5))
    x, together = pair.framed(pair.random(150, inputs)), pair.poisoned(150, 40)
    pair.gpu.linear(x, matrix, together, norm)
    for first, count in [(0, 1), (70, 1), (5, 16), (85, 65)]:
        apart = pair.poisoned(count, 40)
        pair.gpu.linear(x[first : first + count], matrix, apart, norm)
        assert torch.equal(apart, together[first : first + count])


ROUTINGS = {
    "softmax": (7, 3, {"sigmoid": False}),
    "normalised": (128, 8, {"sigmoid": False, "normalise": True}),
    "grouped": (24, 5, {"sigmoid": True, "groups": 4, "top_groups": 2, "normalise": True, "scale": 2.5}),
}


@pytest.mark.parametrize("name", ROUTINGS)
def test_route(one_pair, name):
    experts, count, options = ROUTINGS[name]
    logits, rows = torch.randn(9, experts), 9
    logits[1], logits[-1] = 0, torch.nan  # ties, and what a padding row may hold
    for bias in (torch.zeros(experts), torch.randn(experts) - 2):
        routing = Routing(bias=bias, **options)
        picks, weights = torch.empty(rows, count, dtype=torch.int32), torch.empty(rows, count)
        actual_picks, actual_weights = one_pair.move(picks), one_pair.move(weights)
        one_pair.reference.route(logits, routing, picks, weights)
        one_pair.gpu.route(one_pair.move(logits), one_pair.move(routing), actual_picks, actual_weights)
        assert actual_picks[:-1].tolist() == picks[:-1].tolist()
        torch.testing.assert_close(actual_weights[:-1].cpu(), weights[:-1])
        assert len(set(actual_picks[-1].tolist()) & set(range(experts))) == count


@pytest.mark.parametrize(
    ("rows", "experts", "count", "gated", "shared_input"),
    [(1, 5, 2, True, True), (23, 5, 3, False, False), (350, 4, 3, True, True), (19, 3, None, False, False)],
)
def test_grouped_linear(pair, rows, experts, count, gated, shared_input):
    weights = [pair.random(21 * (1 + gated), 40, scale=0.15) for _ in range(experts)]
    picks = None if count is None else torch.rand(rows, experts).argsort(1)[:, :count].int()
    parts = count or experts
    x, expected = pair.random(rows, 40 * (1 if shared_input else parts)), torch.empty(rows, 21 * parts)
    actual = pair.poisoned(*expected.shape)
    pair.reference.grouped_linear(x, pair.reference.stack(weights, experts, gated), picks, expected)
    pair.gpu.grouped_linear(pair.framed(x), pair.gpu.stack(weights, experts, gated), pair.move(picks), actual)
    pair.check(actual, expected)


def test_every_row_may_pick_one_expert(one_pair):
    weights, x = [one_pair.random(9, 17, scale=0.2) for _ in range(6)], one_pair.random(35, 17)
    actual = one_pair.poisoned(35, 9)
    one_pair.gpu.grouped_linear(
        one_pair.framed(x), one_pair.gpu.stack(weights, 6), one_pair.move(ints([[5]] * 35)), actual
    )
    one_pair.check(actual, x @ weights[5].T)


@pytest.mark.parametrize("add", [False, True])
def test_mix(pair, add):
    parts, weights, expected = pair.random(35, 3 * 72), torch.rand(35, 3), pair.random(35, 72)
    actual = pair.framed(expected) if add else pair.poisoned(35, 72)
    pair.reference.mix(parts, weights, expected, add)
    pair.gpu.mix(pair.framed(parts), pair.move(weights), actual, add)
    pair.check(actual, expected)
