"""The part of loading that is a GPU's own: its kernels, a KV pool that fills its memory, and its graphs."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
import triton

from twostroke.cluster import status
from twostroke.cluster.errors import UserError
from twostroke.cluster.pages import PAGE_TOKENS
from twostroke.cluster.settings import Settings
from twostroke.engine.distributed.collectives import Ranks
from twostroke.engine.loader.gpu_plan import (
    GIB,
    GRAPH_BYTES,
    SPARE_BYTES,
    affordable_pages,
    affordable_slots,
    exchange_bytes,
    gpu_precision,
    least_pages,
    least_tokens,
    share_bytes,
)
from twostroke.engine.loader.model_loader import LoadedModel
from twostroke.engine.runner.plan import Limits
from twostroke.engine.runner.runner import Runner
from twostroke.engine.runner.warmup import common_steps, other_steps, run_dummy_steps
from twostroke.kernels.gpu import GpuKernels
from twostroke.kernels.gpu.device import Cuda, Device, Interpreter, Memory
from twostroke.kernels.interface import Kernels

log = logging.getLogger(__name__)


def make_gpu_kernels(settings: Settings, stored: str, index: int | None) -> GpuKernels:
    """On the GPU with this index, or without one on the interpreter."""
    precision = gpu_precision(settings, stored, interpreted=index is None)
    return GpuKernels(_open_device(index), getattr(torch, precision), settings.reproducible, settings.kv_dtype == "fp8")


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
    allowed = _allowed_bytes(settings, memory)
    affordable = affordable_pages(allowed - memory.held - working - SPARE_BYTES, pool_bytes)
    needed = least_pages(settings, tokens)
    if affordable < needed:
        raise UserError(
            f"too little GPU memory: the weights take {memory.held / GIB:.1f} GiB, steps "
            f"{(working + SPARE_BYTES) / GIB:.1f} and the KV of {least_tokens(settings, tokens)} tokens "
            f"{pool_bytes(needed) / GIB:.1f}, but this worker may use {max(allowed, 0) / GIB:.1f} of the GPU's "
            f"{memory.total / GIB:.1f} (--gpu-memory-fraction {settings.gpu_memory_fraction:g}; "
            f"{memory.free / GIB:.1f} GiB are free). {_advice(settings)}"
        )
    return needed if settings.kv_tokens else affordable


def _advice(settings: Settings) -> str:
    lower = "--kv-tokens" if settings.kv_tokens else "--max-model-len"
    return f"Lower {lower} or --step-tokens, raise --gpu-memory-fraction or --tp, or on one GPU use --prefill 0"


def _allowed_bytes(settings: Settings, memory: Memory) -> int:
    return min(share_bytes(settings, memory.total), memory.held + memory.free)


def start_on_gpu(settings: Settings, kernels: Kernels, loaded: LoadedModel, limits: Limits, ranks: Ranks) -> Runner:
    """Give the runner as many pages as fit, and warm it. Every rank makes the same steps, in the same order."""
    assert isinstance(kernels, GpuKernels)
    if slot_bytes := loaded.slot_bytes(kernels, limits.drafts):
        memory = kernels.gpu.memory()
        slots = affordable_slots(settings, _allowed_bytes(settings, memory) - memory.held, slot_bytes)
        limits = replace(limits, slots=ranks.least(slots))
        log.info("up to %d running requests, each with %.0f MiB of state", limits.slots, slot_bytes / 2**20)

    def make_runner(pages: int) -> Runner:
        return Runner(kernels, loaded.model, loaded.draft, replace(limits, pages=pages), loaded.identity, ranks)

    log.info("compiling kernels for %s; a first start takes a minute or two", kernels.gpu.chip.name)
    with status.phase("compiling"):
        if ranks.size == 1:  # ranks repeat some of the work and must agree on its bits, which timing would not ensure
            kernels.tune()
        working = _working_bytes(kernels, partial(make_runner, 1))
    working += exchange_bytes(kernels, loaded, limits, ranks.layout.replicas)
    pool_bytes = loaded.pool_bytes(kernels, limits)
    pages = ranks.least(count_pool_pages(settings, kernels.gpu.memory(), working, pool_bytes, limits.tokens))

    with status.phase("capturing graphs"):
        runner = make_runner(pages)
        run_dummy_steps(runner, other_steps(runner))  # again, since on AMD a cache above 2 GiB takes other code
        kernels.graphs.eager = True
        run_dummy_steps(runner, common_steps(runner))
        kernels.graphs.eager = False
    tokens = pages * PAGE_TOKENS
    log.info("KV pool of %d tokens (%.1f GiB); %d graphs", tokens, pool_bytes(pages) / GIB, len(kernels.graphs))
    if runner.layout.max_length < limits.tokens:
        log.warning("the KV pool holds %d tokens, so no request can reach the model's %d", tokens, limits.tokens)
    return runner


def _working_bytes(kernels: GpuKernels, make_trial: Callable[[], Runner]) -> int:
    """What steps need is measured on a runner with one page. It leaves no graph, since its buffers go with it."""
    trial = make_trial()
    common = list(common_steps(trial))
    # Of the steps with a given batch and draft length, the first has the most rows.
    largest = {(kernels.bucket(len(plan.entries)), plan.entries[0].drafts): plan for plan in reversed(common)}
    kernels.graphs.enabled = False
    run_dummy_steps(trial, [*other_steps(trial), *largest.values()])
    kernels.graphs.enabled = True
    graphs, held = GRAPH_BYTES * len(common) * len(trial.model.cached_layers), kernels.gpu.memory().held
    del trial
    return held - kernels.gpu.memory().held + graphs
