import pytest

from tests.kernels.sparse_cases import CASES, check
from twostroke.kernels.cpu.backend import CpuKernels


@pytest.mark.parametrize("name", CASES)
def test_matches_the_reference(name):
    check(name, CpuKernels(threads=2), 2e-5)
