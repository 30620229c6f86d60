import pytest

from tests.kernels.delta_cases import check_against_one_pass
from twostroke.kernels.cpu.backend import CpuKernels
from twostroke.kernels.reference import ReferenceKernels


@pytest.mark.parametrize("sizes", [{}, {"keys": 1, "values": 3, "key_size": 128, "value_size": 128}])
@pytest.mark.parametrize("kernels", [CpuKernels, ReferenceKernels])
def test_rejected_drafts_leave_no_trace_and_snapshots_resume(kernels, sizes):
    check_against_one_pass(kernels(), ReferenceKernels(), 1e-5, **sizes)
