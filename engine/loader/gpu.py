"""The part of loading that is a GPU's own: its precision, a KV pool that fills its memory, and its graphs."""

import logging
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace

import torch
import triton

from twostroke.cluster.errors import UserError
from twostroke.cluster.pages import PAGE_TOKENS
from twostroke.cluster.settings import Settings, flag_name
from twostroke.engine.distributed.collectives import Ranks
from twostroke.engine.loader.model_loader import LoadedModel
from twostroke.engine.runner.plan import Limits
from twostroke.engine.runner.runner import Runner
from twostroke.engine.runner.warmup import common_steps, other_steps, run_dummy_steps
from twostroke.kernels.gpu import GpuKernels
from twostroke.kernels.gpu.device import Cuda, Device, Interpreter, Memory
from twostroke.kernels.interface import Kernels

log = logging.getLogger(__name__)

GIB = 2**30
CONTEXT_BYTES = 3 * GIB // 4  # the driver's and the libraries' own, which torch does not count
SPARE_BYTES = GIB  # for graphs, the link's buffers and logprobs
MOST_PAGES = 2**20  # a tiny model would otherwise get more than the host can keep track of
LEAST_TOKENS = 1024
COMMON_DRAFTS = 4  # the planner's longer drafts get their graphs when they come


def make_gpu_kernels(settings: Settings, stored: str, index: int | None) -> GpuKernels:
    """On the GPU with this index, or without one on the interpreter."""
    for name in ("quantize", "draft_quantize"):
        if getattr(settings, name):
            raise UserError(f"{flag_name(name)} {getattr(settings, name)} is not supported by the gpu kernels")
    if index is None and settings.activations == "bfloat16":
        raise UserError("--activations bfloat16 is not supported by Triton's interpreter")
    precision = "float32" if index is None else "float16" if stored == "float16" else "bfloat16"
    precision = precision if settings.activations == "auto" else settings.activations
    if settings.kv_dtype not in ("auto", precision):
        raise UserError(f"--kv-dtype {settings.kv_dtype} is not supported by the gpu kernels, which run in {precision}")
    return GpuKernels(_open_device(index), getattr(torch, precision), settings.reproducible)


def _open_device(index: int | None) -> Device:
    if triton.knobs.runtime.interpret != (index is None):
        raise UserError("TRITON_INTERPRET must be 1 for --kernels gpu on a CPU, and unset or 0 on a GPU")
    if index is None:
        log.warning("--kernels gpu on a CPU runs Triton's interpreter, which is very slow and meant for tests")
        return Interpreter()
    if index >= torch.cuda.device_count():
        raise UserError(f"rank {index} needs a GPU of its own, but this worker sees {torch.cuda.device_count()}")
    gpu = Cuda(index)
    if gpu.chip.backend == "cuda" and int(gpu.chip.arch) < 80:
        raise UserError(f"{gpu.chip.name} is too old: the gpu kernels need compute capability 8.0 or later")
    return gpu


def count_pool_pages(
    settings: Settings, memory: Memory, working: int, pool_bytes: Callable[[int], int], tokens: int
) -> int:
    """`memory` is with the weights loaded, and `working` the bytes that steps need beside them."""
    allowed = min(int(settings.gpu_memory_fraction * memory.total) - CONTEXT_BYTES, memory.held + memory.free)
    affordable = bisect_right(range(1, MOST_PAGES + 1), allowed - memory.held - working - SPARE_BYTES, key=pool_bytes)
    least_tokens = tokens if settings.max_model_len else min(tokens, LEAST_TOKENS)
    needed = settings.kv_tokens // PAGE_TOKENS if settings.kv_tokens else -(-least_tokens // PAGE_TOKENS) + 1
    if affordable < needed:
        raise UserError(
            f"too little GPU memory: the weights take {memory.held / GIB:.1f} GiB, steps "
            f"{(working + SPARE_BYTES) / GIB:.1f} and the KV of {settings.kv_tokens or least_tokens} tokens "
            f"{pool_bytes(needed) / GIB:.1f}, but this worker may use {max(allowed, 0) / GIB:.1f} of the GPU's "
            f"{memory.total / GIB:.1f} (--gpu-memory-fraction {settings.gpu_memory_fraction:g}; "
            f"{memory.free / GIB:.1f} GiB are free). {_advice(settings)}"
        )
    return needed if settings.kv_tokens else affordable


def _advice(settings: Settings) -> str:
    lower = "--kv-tokens" if settings.kv_tokens else "--max-model-len"
    return f"Lower {lower} or --step-tokens, raise --gpu-memory-fraction or --tp, or on one GPU use --prefill 0"


def start_on_gpu(settings: Settings, kernels: Kernels, loaded: LoadedModel, limits: Limits, ranks: Ranks) -> Runner:
    """Give the runner as many pages as fit, and warm it. Every rank makes the same steps, in the same order."""
    assert isinstance(kernels, GpuKernels)

    def make_runner(pages: int) -> Runner:
        return Runner(kernels, loaded.model, loaded.draft, replace(limits, pages=pages), loaded.identity)

    schedule = settings.draft_schedule
    lengths = schedule.lengths if schedule else [*range(COMMON_DRAFTS + 1), limits.drafts]
    lengths = [min(length, limits.drafts) for length in lengths]
    log.info("compiling kernels for %s; a first start takes a minute or two", kernels.gpu.chip.name)
    if ranks.size == 1:  # ranks repeat some of the work and must agree on its bits, which timing would not ensure
        kernels.tune()

    # What steps need is measured, on a runner with one page. It leaves no graph, since its buffers go with it.
    trial = make_runner(1)
    kernels.graphs.enabled = False
    run_dummy_steps(trial, [*other_steps(trial), *common_steps(trial, lengths)])
    kernels.graphs.enabled = True
    pool_bytes, held_with_trial = loaded.pool_bytes(kernels, limits), kernels.gpu.memory().held
    del trial
    memory = kernels.gpu.memory()
    pages = ranks.least(count_pool_pages(settings, memory, held_with_trial - memory.held, pool_bytes, limits.tokens))

    runner = make_runner(pages)
    run_dummy_steps(runner, other_steps(runner))  # again, since on AMD a cache above 2 GiB takes other code
    kernels.graphs.eager = True
    run_dummy_steps(runner, common_steps(runner, lengths))
    kernels.graphs.eager = False
    tokens = pages * PAGE_TOKENS
    log.info("KV pool of %d tokens (%.1f GiB); %d graphs", tokens, pool_bytes(pages) / GIB, len(kernels.graphs))
    if runner.layout.max_length < limits.tokens:
        log.warning("the KV pool holds %d tokens, so no request can reach the model's %d", tokens, limits.tokens)
    return runner
