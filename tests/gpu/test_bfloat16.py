"""The kernels' tests pass in the precision, and at the tolerances, that they have on a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu.pairs import ON_GPU

pytestmark = [pytest.mark.long, pytest.mark.skipif(ON_GPU, reason="the tests themselves run in bfloat16 here")]


@pytest.mark.parametrize("name", ["attention", "delta_rule", "fp8_kv", "quantized", "rows", "sparse", "tokens"])
def test_in_bfloat16(name):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"tests/gpu/test_{name}.py"]
    root, env = Path(__file__).parents[2], os.environ | {"TEST_BFLOAT16": "1"}
    result = subprocess.run(command, cwd=root, env=env, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout[-5000:]
