"""Compiles, with no GPU present, the kernels that real models launch: `python -m tests.gpu.compiling CHIP some|all`.

It is a process of its own because Triton cannot both interpret and compile. It prints one JSON object.
"""

import json
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.gpu.dry import Dry, write_config
from tests.gpu.workloads import DEEPSEEK_V3, QWEN3_MOE, random_plans
from tests.support.quantized import random_weight
from twostroke.bench.gpu.models import LLAMA_3_8B
from twostroke.cluster.settings import Settings
from twostroke.engine.loader.runner_loader import load_runner
from twostroke.engine.runner.warmup import run_dummy_steps
from twostroke.kernels.gpu import GpuKernels

# `some` compiles the first launch of each kernel for every value of these.
FORMS = ("LANES", "ROTATED", "GATED", "FORMAT")


class Compiler(Dry):
    def __init__(self, chip):
        super().__init__(chip)
        target = GPUTarget(self.chip.backend, self.chip.arch, 64 if self.chip.backend == "hip" else 32)
        driver = SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0)
        driver.get_current_stream = lambda _: 0
        triton.runtime.driver.set_active(driver)
        self.variants = {}  # by Triton's own key, so one for each compilation that a GPU would do

    def capture(self, calls):
        return lambda: None

    def launch(self, kernel, grid, *arguments, **constants):
        super().launch(kernel, grid, *arguments, **constants)
        constants |= self.options()

        def note(key, **_):
            self.variants.setdefault((kernel.__name__, key), (kernel, arguments, constants))
            return True  # compile nothing yet

        with triton.knobs.runtime.scope():
            triton.knobs.runtime.jit_cache_hook = note
            kernel.warmup(*arguments, grid=grid, **constants)


def spilled_bytes(compiled):
    if "cubin" not in compiled.asm:
        return int(re.search(r"\.private_segment_fixed_size:\s*(\d+)", compiled.asm["amdgcn"])[1])
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def describe(kernel, arguments, constants):
    compiled = kernel.warmup(*arguments, grid=(1,), **constants)
    ptx = compiled.asm.get("ptx", "")
    first_access = re.search(r"\b(ld|st|atom|red)\.global|cp\.async\.c|griddepcontrol\.wait", ptx)
    return {
        "name": kernel.__name__,
        "constants": constants,
        "shared": compiled.metadata.shared,
        "spilled": spilled_bytes(compiled),
        "waits_first": bool(first_access) and first_access[0] == "griddepcontrol.wait",
        "matrix_units": bool(re.search(r"mma\.sync|wgmma|v_mfma", ptx or compiled.asm["amdgcn"])),
        "async_copies": "cp.async.cg" in ptx,
    }


def load(gpu, config, dtype=torch.bfloat16, reproducible=False, **sizes):
    with tempfile.TemporaryDirectory() as folder:
        model = write_config(Path(folder), config)
        settings = Settings(model=model, load_format="dummy", draft="mtp", draft_length="3", **sizes)
        runner = load_runner(settings, kernels=GpuKernels(gpu, dtype, reproducible))
    runner.unpack([(0, [2])], None, runner.pack([(0, [1])], None))
    return runner


def multiply_quantized(gpu, kinds, rows):
    kernels = GpuKernels(gpu, torch.bfloat16)
    for kind in kinds:
        weight = random_weight(kind, 256, 2048)[0]
        for count in rows:
            x, out = (kernels.zeros(count, width, dtype=torch.bfloat16) for width in (2048, 128))
            kernels.linear(x, kernels.matrix(weight, gated=True), out)
            picks = kernels.zeros(count, 1, dtype=torch.int32)
            kernels.grouped_linear(x, kernels.stack([weight] * 2, 2, gated=True), picks, out)


def main(chip, extent):
    gpu, llama = Compiler(chip), LLAMA_3_8B | {"num_hidden_layers": 1}
    runner = load(gpu, llama)
    warmed = set(gpu.variants)
    run_dummy_steps(runner, random_plans(random.Random(0), runner.limits, 300 if extent == "all" else 40))
    late = [f"{name}: {key}" for name, key in set(gpu.variants) - warmed]
    load(gpu, DEEPSEEK_V3, **({} if extent == "all" else {"max_running": 1, "step_tokens": 4}))
    multiply_quantized(gpu, ["int4-zeros", "nvfp4", "fp8"], [4])
    if extent == "all":
        multiply_quantized(gpu, ["int4", "int4-zeros", "int4-act-order", "int8-zeros", "nvfp4", "fp8"], [4, 40, 300])
        load(gpu, QWEN3_MOE)
        load(gpu, llama, reproducible=True)
        load(gpu, llama | {"head_dim": 256}, torch.float16)

    chosen = {}
    for key, (kernel, arguments, constants) in gpu.variants.items():
        forms = FORMS if kernel.__name__ in ("attention_kernel", "gemm_kernel") else ()
        form = key if extent == "all" else (kernel.__name__, *map(constants.get, forms))
        chosen.setdefault(form, (kernel, arguments, constants))
    print(json.dumps({"late": late, "kernels": [describe(*variant) for variant in chosen.values()]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
