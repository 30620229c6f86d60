import pytest
import torch

from twostroke.kernels.cpu import CpuKernels
from twostroke.kernels.cpu.processor import HAS_BF16_DOT, HAS_INT8_DOT
from twostroke.kernels.interface import Norm

# weights' type, bfloat16 dot products, int8, tolerance on outputs of about 1
PRECISIONS = {
    "float32": (torch.float32, False, False, 2e-5),
    "float16": (torch.float16, False, False, 2e-5),
    "bfloat16": (torch.bfloat16, False, False, 2e-5),
    "bfloat16-dot": (torch.bfloat16, True, False, 3e-2),
    "int8": (torch.bfloat16, False, True, 0.12),
}


@pytest.fixture(params=PRECISIONS)
def precision(request):
    if PRECISIONS[request.param][1] and not HAS_BF16_DOT:
        pytest.skip("this processor has no bfloat16 dot product")
    torch.manual_seed(0)
    return PRECISIONS[request.param]


@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 1, 1), (5, 259, 112), (13, 96, 577), (150, 50, 4100)])
@pytest.mark.parametrize("fused", [False, True])
def test_gemm_matches_float64(precision, rows, outputs, inputs, fused):
    dtype, bf16_dot, int8, tolerance = precision
    kernels = CpuKernels(bf16_dot)
    weight = (torch.randn(outputs * (1 + fused), inputs) / inputs**0.5).to(dtype)
    x, bias, norm = torch.randn(rows, inputs + 3)[:, :inputs], torch.randn(len(weight)), Norm(torch.rand(inputs), 1e-5)
    before = torch.randn(rows, outputs + 5)
    out = before.clone()

    if fused:
        kernels.linear(x, kernels.matrix(weight, bias, gated=True, int8=int8), out[:, :outputs], norm, add=True)
        normed = torch.nn.functional.rms_norm(x.double(), [inputs], norm.weight.double(), norm.eps)
        gate, up = (normed @ weight.double().T + bias).chunk(2, dim=1)
        expected = before[:, :outputs] + torch.nn.functional.silu(gate) * up
    else:
        kernels.linear(x, kernels.matrix(weight, int8=int8), out[:, :outputs])
        expected = x.double() @ weight.double().T

    torch.testing.assert_close(out[:, :outputs].double(), expected, atol=tolerance, rtol=tolerance)
    assert torch.equal(out[:, outputs:], before[:, outputs:])
    if inputs > 1:  # one lost input of 4100 hides within the tolerance of single outputs, but not of their mean square
        rounding = 0.012 if int8 else 0.004 if bf16_dot else 2e-6
        assert (out[:, :outputs] - expected).norm() / expected.norm() < rounding


@pytest.mark.parametrize("extreme", [False, True])
def test_int8_weights_lose_little_more_than_their_own_rounding(extreme):
    """Whole weights that reach 127 are stored exactly. The extreme case has the largest sums that a block can have."""
    torch.manual_seed(0)
    weight, x = torch.randint(-127, 128, (40, 192)).float(), torch.randn(7, 192)
    weight[:, ::64] = 127
    if extreme:
        weight, x = 127 * weight[:, 1:2].sign().expand(-1, 192), x[:, :1].expand(-1, 192).contiguous()
    kernels, out = CpuKernels(), torch.empty(7, 40)
    kernels.linear(x, kernels.matrix(weight, int8=True), out)
    expected = x.double() @ weight.double().T
    assert (out - expected).norm() / expected.norm() < (1e-2 if HAS_INT8_DOT else 1e-4)


def test_a_rows_bits_depend_on_neither_the_batch_nor_the_threads(precision):
    dtype, bf16_dot, int8, _ = precision
    weight, x, norm = torch.randn(200, 1000).to(dtype), torch.randn(300, 1000), Norm(torch.rand(1000), 1e-5)

    def gemm(threads, rows):
        kernels, out = CpuKernels(bf16_dot, threads=threads), torch.empty(len(rows), 100)
        kernels.linear(rows, kernels.matrix(weight, gated=True, int8=int8), out, norm)
        return out

    whole = gemm(1, x)
    for threads, first, count in [(3, 0, 300), *((2, 7 * count, count) for count in range(1, 27))]:
        assert torch.equal(gemm(threads, x[first : first + count]), whole[first : first + count])


def test_a_replay_reads_its_buffers_anew_and_keeps_the_order_of_calls():
    kernels, x, out, seen = CpuKernels(), torch.ones(2, 8), torch.zeros(2, 8), []
    double = kernels.matrix(2 * torch.eye(8))

    def step():
        kernels.replay("inner", lambda: kernels.linear(x, double, out))
        kernels.call(lambda: seen.append(float(out[0, 0])))
        kernels.linear(out, double, x)

    kernels.replay("step", step)
    kernels.replay("step", pytest.fail)
    assert seen == [2, 8]
    assert torch.equal(x, torch.full((2, 8), 16.0))
