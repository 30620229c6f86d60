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
from twostroke.kernels.gpu.fp8 import has_fp8

pytestmark = pytest.mark.skipif(
    ON_GPU, reason="this needs no GPU, and the other tests compile for the one that is here"
)
SOURCES = "".join(path.read_text() for path in Path(gpu.__file__).parent.glob("*.py"))
KERNELS = set(re.findall(r"^def (\w+_kernel)\(", SOURCES, re.MULTILINE))
# Where a step spends its time. Each multiplies in a loop over tiles from memory.
MAIN = {"attention_kernel", "sparse_attention_kernel", "score_kernel", "gemm_kernel", "grouped_gemm_kernel"}
CHUNKED = {"prepare_chunks_kernel", "delta_chunks_kernel"}
MOST_SPILLED_BYTES = 128  # for each thread, in the other kernels
TENSOR_COLUMNS = 512  # of Blackwell's tensor memory
LONG = pytest.mark.long


def compile_for(chip, extent):
    command = [sys.executable, "-m", "tests.gpu.compiling", chip, extent]
    root, env = Path(__file__).parents[2], os.environ | {"TRITON_INTERPRET": "0"}
    result = subprocess.run(command, cwd=root, env=env, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-5000:]
    return json.loads(result.stdout)


def shortcomings(kernel, chip):
    name, form, hopper = kernel["name"], kernel["form"], chip.arch == 90
    if kernel["shared"] > chip.shared_bytes or kernel["tensor_columns"] > TENSOR_COLUMNS:
        yield "needs too much memory on the chip"
    if kernel["waits_first"] != chip.launches_early:
        yield "touches memory before it waits"
    if hopper and kernel["spilled"] > (0 if name in MAIN | CHUNKED else MOST_SPILLED_BYTES):
        yield "spills registers"
    if name in MAIN | CHUNKED and not kernel["matrix_units"]:
        yield "has no matrix instruction"
    for_prompts = name in CHUNKED or (name in MAIN and form.get("LANES", form.get("ROWS")) >= 64)
    if hopper and for_prompts and not kernel["wgmma"]:
        yield "has no wgmma"
    if "x_scales" in form and form["COLUMNS"] >= 64 and not kernel["fp8_units"]:
        yield "has no FP8 instruction"
    loops = name in MAIN and form.get("STORED", 1) > form.get("DEPTH", 0)
    if loops and chip.backend == "cuda" and min(kernel["buffers"], default=0) < 2:
        yield "has under two buffers in flight"


def check(chip, report):
    assert report["late"] == [], "a request would wait for these to compile"
    assert {kernel["name"] for kernel in report["kernels"]} == KERNELS
    assert any(kernel["fp8_units"] for kernel in report["kernels"]) == has_fp8(CHIPS[chip])
    found = [f"{fault}: {kernel}" for kernel in report["kernels"] for fault in shortcomings(kernel, CHIPS[chip])]
    assert not found, "\n".join(found)


@pytest.mark.parametrize("chip", [each if each == "sm_90" else pytest.param(each, marks=LONG) for each in CHIPS])
def test_every_kernel_compiles(chip):
    check(chip, compile_for(chip, "some"))


@LONG
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("chip", CHIPS)
def test_every_variant_compiles(chip):
    check(chip, compile_for(chip, "all"))
