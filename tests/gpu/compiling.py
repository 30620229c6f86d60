"""Compiles, with no GPU present, the kernels that real models launch: `python -m tests.gpu.compiling CHIP some|all`.

It is a process of its own because Triton cannot both interpret and compile. It prints one JSON object. A third
argument keeps only the kernels whose names match it.
"""

import itertools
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
from tests.gpu.workloads import (
    DEEPSEEK_V3,
    DEEPSEEK_V4,
    GEMMA_4,
    GLM_5,
    GPT_OSS,
    MINIMAX_M3,
    QWEN3_5,
    QWEN3_MOE,
    random_plans,
)
from tests.support.quantized import random_weight
from twostroke.bench.gpu.models import LLAMA_3_8B
from twostroke.cluster.settings import Settings
from twostroke.engine.loader.runner_loader import load_runner
from twostroke.engine.runner.warmup import run_dummy_steps
from twostroke.kernels.gpu import GpuKernels
from twostroke.kernels.reference.penalties import Penalty

LLAMA = LLAMA_3_8B | {"num_hidden_layers": 1}
# `some` compiles the first launch of each kernel, and of these for every value of some of their constants.
FORMS = {
    "attention_kernel": ("LANES", "SIZE", "cache"),
    "sparse_attention_kernel": ("LANES",),
    "gemm_kernel": ("ROWS", "FORMAT"),
    "grouped_gemm_kernel": ("ROWS", "FORMAT"),
}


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


def tile_buffers(compiled):
    """How many buffers each tile that a loop copies asynchronously has. Indices and scales are no tiles."""
    found = re.findall(r"local_alloc : \(\) -> !ttg.memdesc<(\d+)x(\d+)x(\d+)x(?:b?f16|i8|f8)", compiled.asm["ttgir"])
    return [int(count) for count, rows, columns in found if min(int(rows), int(columns)) >= 16]


def form_of(kernel, arguments, constants):
    """The constants, and the type of each tensor."""
    named = zip(kernel.arg_names, arguments, strict=False)
    return {name: str(value.dtype) for name, value in named if isinstance(value, torch.Tensor)} | constants


def describe(kernel, arguments, constants):
    compiled = kernel.warmup(*arguments, grid=(1,), **constants)
    ptx = compiled.asm.get("ptx", "")
    first_access = re.search(r"\b(ld|st|atom|red)\.global|cp\.async\.c|griddepcontrol\.wait", ptx)
    return {
        "name": kernel.__name__,
        "form": form_of(kernel, arguments, constants),
        "shared": compiled.metadata.shared,
        "tensor_columns": getattr(compiled.metadata, "tmem_size", 0) or 0,
        "spilled": spilled_bytes(compiled),
        "waits_first": bool(first_access) and first_access[0] == "griddepcontrol.wait",
        "matrix_units": bool(re.search(r"mma\.sync|wgmma|tcgen05\.mma|v_mfma", ptx or compiled.asm["amdgcn"])),
        "wgmma": "wgmma.mma_async" in ptx,
        "fp8_units": bool(re.search(r"mma\S*\.e4m3|kind::f8f6f4|v_mfma\w*(fp8|f8f6f4)", ptx or compiled.asm["amdgcn"])),
        "buffers": tile_buffers(compiled),
    }


def load(gpu, config, dtype=torch.bfloat16, reproducible=False, fp8_kv=False, **sizes):
    with tempfile.TemporaryDirectory() as folder:
        model = write_config(Path(folder), config)
        settings = Settings(model=model, load_format="dummy", draft="mtp", draft_length="3", **sizes)
        runner = load_runner(settings, kernels=GpuKernels(gpu, dtype, reproducible, fp8_kv))
    runner.unpack([(0, [2])], None, runner.pack([(0, [1])], None))
    logits, state = runner._logits(1), runner._slots.by_group[0]
    runner.kernels.penalise(logits, state.tokens[0], state.tokens, [Penalty(slice(0, 1), 0, 1, 0, 1.1, 0, 0)])
    return runner


def multiply(gpu, kinds, rows, experts=True):
    """A kind of None is a plain weight."""
    kernels = GpuKernels(gpu, torch.bfloat16)
    for kind, count in itertools.product(kinds, rows):
        weight = random_weight(kind, 256, 2048)[0] if kind else torch.zeros(256, 2048)
        x, out = (kernels.zeros(count, width, dtype=torch.bfloat16) for width in (2048, 128))
        kernels.linear(x, kernels.matrix(weight, gated=True), out)
        if experts:
            picks = kernels.zeros(count, 1, dtype=torch.int32)
            kernels.grouped_linear(x, kernels.stack([weight] * 2, 2, gated=True), picks, out)


def launch_main_forms(gpu):
    for config in (DEEPSEEK_V3 | {"n_routed_experts": 32}, DEEPSEEK_V4):
        load(gpu, config, max_running=1, step_tokens=32)
    load(gpu, QWEN3_5 | {"head_dim": 128}, max_running=1, step_tokens=64)
    load(gpu, LLAMA, fp8_kv=True, max_running=1, step_tokens=4)
    kernels = GpuKernels(gpu, torch.bfloat16)
    kernels.soft_cap(kernels.zeros(4, 262144, dtype=torch.float32), 30.0)
    multiply(gpu, [None, "fp8"], [300])
    multiply(gpu, ["int4-zeros", "nvfp4", "fp8"], [4], experts=False)


def launch_all_forms(gpu):
    for config in (DEEPSEEK_V3, QWEN3_5, DEEPSEEK_V4, GEMMA_4, GLM_5, GPT_OSS, MINIMAX_M3, QWEN3_MOE):
        load(gpu, config, max_running=32)
    multiply(gpu, ["int4", "int4-zeros", "int4-act-order", "int8-zeros", "nvfp4", "fp8"], [4, 40, 300])
    few_heads = DEEPSEEK_V3 | {"num_attention_heads": 16, "num_key_value_heads": 16}  # as one of eight ranks has
    for config in (LLAMA, DEEPSEEK_V3, few_heads, DEEPSEEK_V4, GLM_5):
        load(gpu, config, fp8_kv=True, max_running=32)
    for quantize in ("fp8", "int4"):
        load(gpu, LLAMA, quantize=quantize, max_running=32)
    load(gpu, LLAMA, reproducible=True, max_running=32)
    load(gpu, LLAMA | {"head_dim": 256}, torch.float16, max_running=32)


def main(chip, extent, names=""):
    gpu = Compiler(chip)
    runner = load(gpu, LLAMA, **({} if extent == "all" else {"max_running": 32}))
    warmed = set(gpu.variants)
    run_dummy_steps(runner, random_plans(random.Random(0), runner.limits, 300 if extent == "all" else 40))
    late = [f"{name}: {key}" for name, key in set(gpu.variants) - warmed]
    (launch_all_forms if extent == "all" else launch_main_forms)(gpu)

    chosen = {}
    for (name, key), variant in gpu.variants.items():
        if re.search(names, name):
            form = key if extent == "all" else tuple(map(form_of(*variant).get, FORMS.get(name, ())))
            chosen.setdefault((name, form), variant)
    print(json.dumps({"late": late, "kernels": [describe(*variant) for variant in chosen.values()]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
