import pytest
import torch

from tests.support.runners import generate, open_runner, some_tokens
from twostroke.kernels.cpu import CpuKernels
from twostroke.kernels.cpu.processor import HAS_INT16_DOT

pytestmark = pytest.mark.skipif(not HAS_INT16_DOT, reason="only int16 GEMMs are exact enough to screen with")


def both_logits(weight, x):
    kernels = CpuKernels()
    matrix, (exact, screened) = kernels.matrix(weight), torch.zeros(2, len(x), len(weight))
    kernels.linear(x, matrix, exact)
    kernels.peak_linear(x, matrix, kernels.screen(weight), screened)
    return exact, screened


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("kind", ["plain", "near ties", "equal rows", "outliers", "tiny", "zero"])
def test_the_largest_logit_keeps_its_place_and_its_bits(kind, dtype):
    torch.manual_seed(0)
    weight, x = torch.randn(5003, 100), torch.randn(40, 100)
    if kind == "near ties":  # closer than int8 can tell
        weight = weight[:7].repeat(715, 1)[:5003] * (1 + 0.004 * torch.randn(5003, 100))
    if kind == "equal rows":
        weight = weight[:50].repeat(101, 1)[:5003]
    if kind == "outliers":
        weight[:, 3], x[:, 70] = 80 + torch.randn(5003), 300
    exact, screened = both_logits(weight.to(dtype), x * {"tiny": 1e-25, "zero": 0}.get(kind, 1))
    assert torch.equal(screened.argmax(1), exact.argmax(1))
    assert torch.equal(screened.amax(1), exact.amax(1))
    if kind == "plain":
        assert (screened == exact).float().mean() < 0.03, "few strips should need the exact GEMM"


def test_an_input_that_lines_up_with_the_rounding_errors_does_not_fool_the_bound():
    weight = torch.zeros(64, 64)
    weight[:, 0] = 127  # makes the step 1
    weight[0, 1:], weight[32, 1:] = 0.49, 0.51
    weight[32, 1:5] = 0
    x = torch.ones(1, 64).index_fill(1, torch.tensor(0), 0)
    exact, screened = both_logits(weight, x)  # rounded, row 32 gives 59 and row 0 nothing
    assert screened.argmax() == exact.argmax() == 0


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_broken_inputs_give_what_the_exact_gemm_gives(value):
    x = torch.randn(2, 64)
    x[:, 5] = value
    torch.testing.assert_close(*both_logits(torch.randn(99, 64), x), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.9, "top_p": 0.9, "seed": 3}], ids=str)
def test_the_text_is_that_of_the_whole_gemm(tiny_model, tiny_head, sampling):
    screening, plain = open_runner(tiny_model, tiny_head), open_runner(tiny_model, tiny_head)
    assert screening.model.screens
    plain.model.output.screen = None
    for seed in range(4):
        first, second = (generate(runner, some_tokens(9, seed), 90, 3, **sampling) for runner in (screening, plain))
        assert first == second
