from dataclasses import replace

import pytest
import torch

from tests.support.quantized import KINDS, random_weight
from twostroke.kernels.cpu import CpuKernels
from twostroke.kernels.interface import Norm, UnlikeMatrices
from twostroke.kernels.quantized import BITS, QuantizedWeight, join, runs, widen

ARITHMETIC = [(kind, True) for kind in KINDS] + [("int4-zeros", False), ("nvfp4", False), ("int5", False)]


def kernels_with(int8_inputs, threads=None):
    kernels = CpuKernels(threads=threads)
    kernels.int8_inputs = int8_inputs
    return kernels


def error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def whole_inputs(rows, inputs):
    """Inputs that int8 holds exactly, however they are ordered: any run of them reaches 127."""
    x = torch.randint(-127, 128, (rows, inputs)).float()
    return torch.where(torch.rand(rows, inputs) < 0.7, 127 * x.sign(), x) / 127


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("kind", KINDS)
def test_widening_cutting_and_joining_keep_the_values(kind):
    weight, values = random_weight(kind, 300, 200)
    picked = torch.tensor([7, 3, 299])
    assert error(widen(weight), values) < 1e-7
    assert torch.equal(widen(weight[picked][:, 37:150]), widen(weight)[picked, 37:150])
    joined = join([weight[100:], weight[:100]])
    assert isinstance(joined, QuantizedWeight) and torch.equal(widen(joined), widen(weight).roll(-100, 0))


def test_unlike_parts_are_joined_as_their_values():
    parts = [random_weight(kind, 5, 128)[0] for kind in ("int4", "nvfp4")] + [torch.randn(3, 128).bfloat16()]
    assert torch.equal(join(parts), torch.cat([widen(part).float() for part in parts]))


@pytest.mark.parametrize(("kind", "int8_inputs"), ARITHMETIC)
def test_gemm_matches_float64(kind, int8_inputs):
    kernels = kernels_with(int8_inputs)
    for rows, outputs, inputs, first in [(1, 1, 16, 0), (5, 259, 112, 0), (13, 96, 600, 24), (150, 50, 4096, 0)]:
        weight, values = random_weight(kind, outputs, inputs)
        x, out = whole_inputs(rows, inputs - first), torch.empty(rows, outputs)
        kernels.linear(x, kernels.matrix(weight[:, first:]), out)
        assert error(out, x.double() @ values[:, first:].T) < 3e-6


@pytest.mark.parametrize(("kind", "int8_inputs"), ARITHMETIC)
def test_with_a_norm_a_bias_a_gate_and_a_residual(kind, int8_inputs):
    kernels, (weight, values) = kernels_with(int8_inputs), random_weight(kind, 2 * 70, 320)
    x, bias, norm, before = torch.randn(9, 320), torch.randn(140), Norm(torch.rand(320), 1e-5), torch.randn(9, 70)
    out = before.clone()
    kernels.linear(x, kernels.matrix(weight, bias, gated=True), out, norm, add=True)
    gate, up = (torch.nn.functional.rms_norm(x, [320], norm.weight, norm.eps).double() @ values.T + bias).chunk(2, 1)
    assert error(out - before, torch.nn.functional.silu(gate) * up) < (0.012 if int8_inputs else 3e-6)


@pytest.mark.parametrize("kind", ["int4", "int5", "int6", "e2m1", "int4-zeros"])
def test_the_largest_sums_do_not_overflow(kind):
    """Each column has one code throughout, and its zero point is as far from that as can be."""
    format, group = kind[:4], 16 if kind == "e2m1" else 64
    codes = torch.linspace(0, 2 ** BITS[format] - 1, 32).round().to(torch.uint8)[:, None].repeat(1, 128)
    zeros = 15 - codes[:, ::group] if kind.endswith("zeros") else None
    weight = QuantizedWeight(format, codes, torch.ones(32, 128 // group).bfloat16(), runs(128, group), zeros)
    kernels, x, out = kernels_with(True), torch.tensor([[1.0], [-1.0]]).repeat(1, 128), torch.empty(2, 32)
    kernels.linear(x, kernels.matrix(weight), out)
    assert error(out, x @ widen(weight).T) < 1e-6


@pytest.mark.parametrize(("kind", "int8_inputs"), ARITHMETIC)
def test_a_rows_bits_depend_on_neither_the_batch_nor_the_threads(kind, int8_inputs):
    weight, x, norm = random_weight(kind, 200, 1000)[0], torch.randn(300, 1000), Norm(torch.rand(1000), 1e-5)

    def gemm(threads, rows):
        kernels, out = kernels_with(int8_inputs, threads), torch.empty(len(rows), 100)
        kernels.linear(rows, kernels.matrix(weight, gated=True), out, norm)
        return out

    whole = gemm(1, x)
    for threads, first, count in [(3, 0, 300), *((2, 7 * count, count) for count in range(1, 15))]:
        assert torch.equal(gemm(threads, x[first : first + count]), whole[first : first + count])


@pytest.mark.parametrize("kind", ["int4-act-order", "nvfp4"])
def test_each_expert_has_its_own_scales_and_order(kind):
    kernels, (weights, values) = kernels_with(True), zip(*(random_weight(kind, 40, 256) for _ in range(5)))
    x, out, picks = whole_inputs(20, 256), torch.empty(20, 80), torch.rand(20, 5).argsort()[:, :2].int()
    kernels.grouped_linear(x, kernels.stack(weights, 5), picks, out)
    assert error(out, torch.einsum("rpoi,ri->rpo", torch.stack(values)[picks], x.double()).flatten(1)) < 3e-6


@pytest.mark.parametrize("plain", [0, 2])
def test_an_expert_that_is_in_order_is_stacked_with_reordered_ones(plain):
    weights = [random_weight("int4-act-order", 40, 256)[0] for _ in range(3)]
    weights[plain] = replace(weights[plain], groups=weights[plain].groups.sort().values)
    kernels, x, out, picks = kernels_with(True), whole_inputs(4, 256), torch.empty(4, 120), torch.arange(3).repeat(4, 1)
    kernels.grouped_linear(x, kernels.stack(weights, 3), picks.int(), out)
    assert error(out, x.double() @ torch.cat([widen(each) for each in weights]).double().T) < 3e-6


def test_experts_of_two_formats_are_not_stacked():
    with pytest.raises(UnlikeMatrices, match="number 1"):
        CpuKernels().stack([random_weight(kind, 32, 64)[0] for kind in ("int4", "int4-zeros")], 2)


@pytest.mark.parametrize("format", ["int4", "int5", "int6"])
def test_searched_scales_lose_little_more_than_the_best_of_800(format):
    """Taking the scale from the largest value alone loses more than that."""
    weight, half = torch.randn(16, 1024).bfloat16(), 2 ** (int(format[3]) - 1)
    blocks = weight.float().view(-1, 1, 64)
    peaks = blocks.gather(2, blocks.abs().argmax(2, keepdim=True))

    def least_loss(factors):
        scales = peaks / -half * factors[:, None]
        return ((blocks / scales).round().clamp(-half, half - 1) * scales - blocks).square().sum(2).amin(1).sum()

    best = least_loss(torch.cat([torch.linspace(0.6, 1.4, 400), torch.linspace(-1.4, -0.6, 400)]))
    loss = (widen(CpuKernels().quantize(weight, format)) - weight).square().sum()
    assert loss < 1.05 * best < least_loss(torch.ones(1))


def test_quantizing_keeps_zeros_odd_widths_and_what_is_not_a_number():
    weight = torch.randn(4, 100).bfloat16()
    weight[0], weight[1, 70], weight[2, 3] = 0, torch.nan, torch.inf
    rounded = widen(CpuKernels().quantize(weight, "int6"))
    assert not rounded[0].any() and rounded[1, 70].isnan() and not rounded[2, 3].isfinite()
    assert (rounded[3] - weight[3]).abs().max() < weight[3].abs().max() / 16
