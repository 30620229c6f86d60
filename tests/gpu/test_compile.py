"""Every kernel compiles in bfloat16, at the sizes of real models, for GPUs that are not here."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu.dry import CHIPS
from tests.gpu.pairs import ON_GPU
from twostroke.kernels import gpu

pytestmark = pytest.mark.skipif(
    ON_GPU, reason="this needs no GPU, and the other tests compile for the one that is here"
)
SOURCES = "".join(path.read_text() for path in Path(gpu.__file__).parent.glob("*.py"))
KERNELS = set(re.findall(r"^def (\w+_kernel)\(", SOURCES, re.MULTILINE))
GEMMS = {"gemm_kernel", "grouped_gemm_kernel", "attention_kernel"}
MOST_SPILLED_BYTES = 128  # for each thread


def check(chip, extent):
    command = [sys.executable, "-m", "tests.gpu.compiling", chip, extent]
    root, env = Path(__file__).parents[2], os.environ | {"TRITON_INTERPRET": "0"}
    result = subprocess.run(command, cwd=root, env=env, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-5000:]
    report = json.loads(result.stdout)
    assert report["late"] == [], "a request would wait for these to compile"
    assert {kernel["name"] for kernel in report["kernels"]} == KERNELS
    for kernel in report["kernels"]:
        assert kernel["shared"] <= CHIPS[chip].shared_bytes, kernel
        assert kernel["spilled"] <= MOST_SPILLED_BYTES or chip != "sm_90", kernel
        assert kernel["waits_first"] == CHIPS[chip].launches_early, kernel
        if kernel["name"] in GEMMS:
            assert kernel["matrix_units"], kernel
            loops = kernel["constants"].get("INPUTS", 1) > kernel["constants"].get("DEPTH", 0)
            assert kernel["async_copies"] or not loops or chip == "gfx942", kernel


@pytest.mark.parametrize("chip", ["sm_80", "sm_90", "gfx942"])
def test_every_kernel_compiles(chip):
    check(chip, "some")


@pytest.mark.long
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("chip", CHIPS)
def test_every_variant_compiles(chip):
    check(chip, "all")
