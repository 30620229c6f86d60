"""GEMMs with quantized weights, against their values in float64."""

import pytest
import torch

from tests.support.quantized import KINDS, random_weight

PUBLISHED = [kind for kind in KINDS if kind not in ("int5", "int6")]


@pytest.mark.parametrize("kind", PUBLISHED)
@pytest.mark.parametrize(("rows", "gated", "first"), [(3, True, 0), (21, False, 24)])
def test_linear(pair, kind, rows, gated, first):
    weight, values = random_weight(kind, 45 * (1 + gated), 328)
    x, bias, actual = pair.random(rows, 328 - first), pair.random(len(weight)), pair.poisoned(rows, 45)
    pair.gpu.linear(pair.framed(x), pair.gpu.matrix(weight[:, first:], bias, gated), actual)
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
