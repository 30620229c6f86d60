"""The kernels on processors other than this one, and the count of cores that they may use."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from twostroke.kernels.cpu import compiler, recall
from twostroke.kernels.cpu.processor import FEATURES, quota_cores

HERE = Path(__file__).parent

# Generates the code that an Arm host would, then has LLVM's AArch64 back end compile it.
ARM_BUILD = """
import platform, torch
from llvmlite import binding
from numba.core import ccallback
platform.machine = lambda: "aarch64"
modules, compile_here = [], ccallback.CFunc.compile

def compile_and_keep(self):
    compile_here(self)
    modules.append(str(self._library._get_module_for_linking()))  # unlike inspect_llvm, there for cached code too

ccallback.CFunc.compile = compile_and_keep
from tests.kernels import test_cpu_attention as attention, test_cpu_gemm as gemm, test_cpu_sampling as sampling
gemm.test_gemm_matches_float64(gemm.PRECISIONS["bfloat16"], 5, 259, 112, True)
gemm.test_gemm_matches_float64(gemm.PRECISIONS["int8"], 5, 259, 112, True)
attention.test_matches_the_reference("grouped", torch.float16, False)
sampling.test_matches_the_reference_with_ties_and_masks({}, True)
from tests.kernels import test_recall as recall
recall.test_bonuses_follow_the_longest_match(recall.CpuKernels, torch.bfloat16, (9,))
from tests.kernels import emulated_sdot, test_cpu_quantized as quantized
emulated_sdot.install()
quantized.test_gemm_matches_float64("nvfp4", True)
binding.initialize_all_targets()
binding.initialize_all_asmprinters()
machine = binding.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine(cpu="neoverse-n1")
for text in modules:
    assert "llvm.x86" not in text
    module = binding.parse_assembly(emulated_sdot.made_real(text))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    print(machine.emit_assembly(module))
"""

# The kernels take the host for one with AVX-512 and VNNI. Numba doesn't, so it splits their vectors.
EMULATED_VNNI = """
from llvmlite import binding, ir
from numba.core.registry import cpu_target
cpu_target.target_context
features = binding.get_host_cpu_features()
features.update(avx512bw=True, avx512vnni=True)
binding.get_host_cpu_features = lambda: features
from twostroke.kernels.cpu import coded_tiles

def vpdpbusd(b, unsigned, signed, sums):
    quads, wide = ir.VectorType(ir.IntType(8), 64), ir.VectorType(ir.IntType(32), 64)
    products = b.mul(b.zext(b.bitcast(unsigned, quads), wide), b.sext(b.bitcast(signed, quads), wide))
    for first in range(4):
        sums = b.add(sums, b.shuffle_vector(products, products, sums.type(list(range(first, 64, 4)))))
    return sums

coded_tiles.dot_int8 = vpdpbusd
from tests.kernels import test_cpu_quantized as quantized
for kind in ("int4", "int6", "int4-zeros"):
    quantized.test_gemm_matches_float64(kind, True)
print(coded_tiles.BYTE_DOT, coded_tiles.LANES)
"""


def run_python(arguments, **environment):
    command, environment = [sys.executable, *arguments], os.environ | environment
    done = subprocess.run(command, env=environment, cwd=HERE.parent.parent, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.mark.skipif("avx512f" not in FEATURES, reason="the other tests already use the narrow tiles")
@pytest.mark.timeout(600)
def test_with_avx2_alone():
    files = [str(HERE / f"test_cpu_{name}.py") for name in ("gemm", "attention", "screening")]
    chosen = "bfloat16 or (int8 and not torch) or torch.float16"
    assert " passed" in run_python(["-m", "pytest", "-q", *files, "-k", chosen], NUMBA_CPU_NAME="haswell")


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("name", "features", "beyond", "chosen"),
    [
        ("haswell", "+avx2", "avx512bw", "int5-True or (overflow and int5)"),
        pytest.param("haswell", "+avx2", "avx512bw", "True or overflow", marks=pytest.mark.long),
        ("skylake-avx512", "+avx2,+avx512bw", "avx512vnni", "int5-True or (overflow and int5)"),
    ],
)
def test_quantized_weights_without_vnni(name, features, beyond, chosen):
    if beyond not in FEATURES:
        pytest.skip("this processor offers no more than that one")
    arguments = ["-m", "pytest", "-q", str(HERE / "test_cpu_quantized.py"), "-k", chosen]
    assert " passed" in run_python(arguments, NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=features)


@pytest.mark.skipif("avx512vnni" in FEATURES or "avx2" not in FEATURES, reason="for an x86 host without VNNI")
@pytest.mark.long
@pytest.mark.timeout(600)
def test_quantized_weights_with_emulated_vnni():
    assert run_python(["-c", EMULATED_VNNI]).split() == ["vnni", "16"]


@pytest.mark.skipif(platform.machine() != "x86_64" or "avx2" not in FEATURES, reason="builds from an AVX2 host")
@pytest.mark.timeout(600)
def test_compiles_to_neon_for_arm():
    assembly = run_python(["-c", ARM_BUILD], NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+dotprod")
    assert assembly.count("\tsdot\t") > 50
    assert sum("fmla" in line and ".4s" in line for line in assembly.splitlines()) > 100


@pytest.mark.parametrize("edited", ["recall.py", "cpu/recall.py", "cpu/vector.py"])
def test_compiled_code_is_keyed_by_all_its_source_even_files_of_one_name(edited, monkeypatch, tmp_path):
    monkeypatch.setattr(compiler, "cache_root", lambda: tmp_path)
    folder_of, read = compiler.cache_folder.__wrapped__, Path.read_bytes
    before = folder_of(recall.__name__)
    monkeypatch.setattr(Path, "read_bytes", lambda path: read(path) + b"#" * path.match(f"kernels/{edited}"))
    assert folder_of(recall.__name__) != before


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/jobs/one", {"jobs/cpu.max": "300000 100000", "jobs/one/cpu.max": "800000 100000"}, 3),
        ("4:cpu,cpuacct:/job", {"cpu/job/cpu.cfs_quota_us": "400000\n", "cpu/job/cpu.cfs_period_us": "100000\n"}, 4),
        ("4:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
    ],
)
def test_cgroup_quota(tmp_path, membership, files, cores):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert quota_cores(tmp_path, tmp_path / "membership") == cores
