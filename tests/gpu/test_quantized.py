"""GEMMs with quantized weights, against their values in float64."""

from dataclasses import replace

import pytest
import torch

from tests.gpu.pairs import HALF, Pair, make_kernels, with_fp8_units
from tests.gpu.test_engine import both, prompt
from tests.support.quantized import KINDS, random_weight
from twostroke.cluster.sampling import SamplingParams
from twostroke.engine.loader.runner_loader import load_runner
from twostroke.engine.runner.plan import Plan, PlanEntry
from twostroke.kernels.gpu import quantizer
from twostroke.kernels.gpu.quantized import multiplies_fp8
from twostroke.kernels.quantized import widen

PUBLISHED = [kind for kind in KINDS if kind not in ("int5", "int6")]


@pytest.mark.parametrize("kind", PUBLISHED)
@pytest.mark.parametrize(("rows", "gated", "first"), [(3, True, 0), (21, False, 24)])
def test_linear(pair, kind, rows, gated, first):
    weight, values = random_weight(kind, 45 * (1 + gated), 328)
    x, bias, actual = pair.random(rows, 328 - first), pair.random(len(weight)), pair.poisoned(rows, 45)
    matrix = pair.gpu.matrix(weight[:, first:], bias, gated)
    pair.gpu.linear(pair.framed(x), matrix, actual)
    x = as_fp8(x) if multiplies_fp8(pair.gpu.gpu.chip, matrix, actual) else x
    expected = x @ values[:, first:].float().T + bias
    pair.check(actual, torch.nn.functional.silu(expected[:, :45]) * expected[:, 45:] if gated else expected)


@pytest.mark.parametrize("kind", ["int4-act-order", "int4-zeros", "nvfp4"])
@pytest.mark.parametrize("picked", [True, False])
def test_each_matrix_of_a_stack_has_its_own_scales_and_order(one_pair, kind, picked):
    weights, values = zip(*(random_weight(kind, 21, 256) for _ in range(3)))
    picks = torch.rand(7, 3).argsort()[:, :2].int() if picked else torch.arange(3).expand(7, 3)
    x, actual = one_pair.random(7, 256), one_pair.poisoned(7, 21 * picks.shape[1])
    stack = one_pair.gpu.stack(weights, 3)
    one_pair.gpu.grouped_linear(one_pair.framed(x), stack, one_pair.move(picks) if picked else None, actual)
    one_pair.check(actual, torch.einsum("rpoi,ri->rpo", torch.stack(values).float()[picks], x).flatten(1))


def as_fp8(x):
    """Rounded with a scale for each 128 of a row, by torch."""
    blocks = [(block, block.abs().amax(1, keepdim=True) / 448) for block in x.split(128, dim=1)]
    return torch.cat([(block / scale).to(torch.float8_e4m3fn).float() * scale for block, scale in blocks], dim=1)


@pytest.fixture
def fp8_pair():
    return Pair(with_fp8_units(make_kernels(HALF)))


@pytest.mark.parametrize(("scales", "rows", "gated"), [("block", 3, True), ("block", 70, False), ("row", 21, True)])
def test_linear_on_fp8_units(fp8_pair, scales, rows, gated):
    weight, _ = random_weight("fp8", 45 * (1 + gated), 328)
    if scales == "row":
        weight = replace(weight, scales=weight.scales[:, :1], groups=weight.groups * 0)
    x, actual = fp8_pair.random(rows, 328) * 4.0 ** -(torch.arange(328) // 128), fp8_pair.poisoned(rows, 45)
    matrix = fp8_pair.gpu.matrix(weight, gated=gated)
    assert matrix.nbytes <= len(weight) * (384 + 4 * (1 if scales == "row" else 4))
    fp8_pair.gpu.linear(fp8_pair.framed(x), matrix, actual)
    expected = as_fp8(x) @ widen(weight).T
    fp8_pair.check(actual, torch.nn.functional.silu(expected[:, :45]) * expected[:, 45:] if gated else expected)


@pytest.mark.parametrize("parts", [1, 2])
def test_experts_on_fp8_units(fp8_pair, parts):
    weights, values = zip(*(random_weight("fp8", 37, 200) for _ in range(3)))
    picks, x = torch.rand(7, 3).argsort()[:, :2].int(), fp8_pair.random(7, 200 * parts)
    actual = fp8_pair.poisoned(7, 2 * 37)
    fp8_pair.gpu.grouped_linear(fp8_pair.framed(x), fp8_pair.gpu.stack(weights, 3), fp8_pair.move(picks), actual)
    rounded = as_fp8(x.view(-1, 200)).view(7, parts, 200).expand(7, 2, 200)
    fp8_pair.check(actual, torch.einsum("rpoi,rpi->rpo", torch.stack(values).float()[picks], rounded).flatten(1))


def test_on_fp8_units_a_rows_bits_depend_on_no_other_row_and_nan_stays_nan(fp8_pair, even_gemms):
    pair = Pair(with_fp8_units(make_kernels(fp8_pair.dtype, reproducible=True)))
    matrix, x = pair.gpu.matrix(random_weight("fp8", 20, 256)[0]), pair.framed(pair.random(5, 256))
    x[0], x[1, 130], x[2] = 1000 * x[0], torch.nan, 0
    together, alone = pair.poisoned(5, 20), pair.poisoned(1, 20)
    pair.gpu.linear(x, matrix, together)
    pair.gpu.linear(x[3:4], matrix, alone)
    assert torch.equal(alone[0], together[3]) and together[1].isnan().all() and not together[2].any()


# What plain rounding to the nearest step loses of normal values, with some room; int4's search must beat its 0.097.
@pytest.mark.parametrize(("format", "most_lost"), [("int4", 0.093), ("int6", 0.007), ("int8", 0.007), ("e4m3", 0.028)])
def test_quantize(one_pair, format, most_lost, monkeypatch):
    monkeypatch.setattr(quantizer, "ROUNDED_VALUES", 10_000)
    weight = torch.randn(90, 328) * torch.rand(90, 1)
    weight[5], weight[6, 70] = 0, torch.nan
    rounded = one_pair.gpu.quantize(weight, format)
    values = widen(replace(rounded, codes=rounded.codes.cpu(), scales=rounded.scales.cpu()))
    assert not values[5].any() and values[6, 70].isnan()
    assert (values - weight)[7:].norm() < most_lost * weight[7:].norm()


@pytest.mark.parametrize(("flag", "most_lost"), [("int8", 0.03), ("fp8", 0.15), ("int4", 0.25)])
def test_a_model_is_quantized_as_it_loads(checkpoints, flag, most_lost):
    def logits(runner):
        runner.open(0, prompt(8, 0), SamplingParams())
        runner.map_pages(0, 0, 0, [1])
        found = []
        runner.step(Plan([PlanEntry(0, 8, scored=7)], before_sampling=lambda view: found.append(view.values.cpu())))()
        return found[0]

    ours, reference = both(checkpoints[0], "none")
    runner = load_runner(replace(ours, quantize=flag))
    found, expected = logits(runner), logits(load_runner(reference))
    assert runner.identity.details["precision"] == flag
    assert 1e-3 < (found - expected).norm() / expected.norm() < most_lost
