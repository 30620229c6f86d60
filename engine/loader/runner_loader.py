"""From settings to a runner: picks the kernels, loads the weights and sizes the buffers."""

import os
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec

import psutil
import torch

from twostroke.checkpoint.config import Checkpoint
from twostroke.cluster.errors import UserError
from twostroke.cluster.pages import PAGE_TOKENS
from twostroke.cluster.settings import Settings, flag_name
from twostroke.engine.distributed.collectives import ALONE, Ranks
from twostroke.engine.loader.model_config import asked_pages, asked_slots
from twostroke.engine.loader.model_loader import load_model
from twostroke.engine.runner.batch import slot_width
from twostroke.engine.runner.plan import Limits
from twostroke.engine.runner.runner import Runner
from twostroke.kernels.interface import Kernels

MOST_AUTO_DRAFTS = 12
CPU_STEP_TOKENS, GPU_STEP_TOKENS = 256, 4096
CPU_POOL_SHARE = 0.125  # of the host's memory; a page costs nothing until it is first used


def uses_gpu(settings: Settings) -> bool:
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise UserError("--device cuda was asked for, but torch finds no GPU")
    return settings.device == "cuda" or (
        settings.device == "auto" and settings.kernels in ("auto", "gpu") and torch.cuda.is_available()
    )


def check_kernel_flags(settings: Settings, on_gpu: bool) -> None:
    """What the chosen kernels refuse on any machine."""
    if settings.kernels == "reference" and (on_gpu or settings.quantize or settings.draft_quantize):
        raise UserError("--kernels reference runs on a CPU only, and without --quantize or --draft-quantize")
    if on_gpu or settings.kernels == "gpu":
        if settings.kv_dtype == "int8":
            raise UserError("--kv-dtype int8 is not supported by the gpu kernels: use fp8")
    elif settings.kernels != "reference":
        for name in ("kv_dtype", "quantize", "draft_quantize"):
            if getattr(settings, name) == "fp8":
                raise UserError(f"{flag_name(name)} fp8 is not supported by the cpu kernels: use int8, or a GPU")


def make_kernels(settings: Settings, checkpoint: Checkpoint, rank: int = 0) -> Kernels:
    on_gpu = uses_gpu(settings)
    stored = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype") or "float32"
    torch.set_num_threads(1)  # the kernels bring their own threads, and torch's would spin against them
    check_kernel_flags(settings, on_gpu)
    if settings.kernels == "reference":
        from twostroke.kernels.reference import ReferenceKernels

        return ReferenceKernels(fp8_kv=settings.kv_dtype == "fp8")
    if on_gpu or settings.kernels == "gpu":
        if find_spec("triton") is None:
            raise UserError("the gpu kernels need Triton: pip install triton")
        if not on_gpu:
            os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as it is imported
        from twostroke.engine.loader.gpu import make_gpu_kernels

        return make_gpu_kernels(settings, stored, rank % settings.local_ranks if on_gpu else None)
    from twostroke.kernels.cpu.backend import CpuKernels
    from twostroke.kernels.cpu.processor import HAS_BF16_DOT

    if settings.activations == "bfloat16" and not HAS_BF16_DOT:
        raise UserError("--activations bfloat16 needs a processor with AVX-512 BF16, which this one lacks")
    return CpuKernels.for_checkpoint(stored, settings.activations, settings.kv_dtype, settings.threads)


def count_pages(settings: Settings, pool_bytes: Callable[[int], int], tokens: int) -> int:
    """The size of a pool in the host's memory."""
    if settings.kv_tokens is not None:
        return asked_pages(settings)
    budget = int(CPU_POOL_SHARE * psutil.virtual_memory().total) // settings.local_ranks
    return bisect_right(range(1, asked_slots(settings) * (tokens // PAGE_TOKENS + 2) + 1), budget, key=pool_bytes)


def load_runner(settings: Settings, ranks: Ranks = ALONE, kernels: Kernels | None = None) -> Runner:
    """One rank's shard of a worker, on `kernels` or else on those that the settings name."""
    checkpoint = Checkpoint.open(settings.model, weights=settings.load_format != "dummy")
    kernels = kernels or make_kernels(settings, checkpoint, ranks.rank)
    try:
        return _load(settings, checkpoint, kernels, ranks)
    except torch.OutOfMemoryError as error:
        if kernels.device.type == "cpu":
            raise
        cause = ". ".join(str(error).split(". ")[1:3])  # what was asked for, and what the GPU has
        raise UserError(
            f"too little GPU memory to load {settings.model} ({cause}). "
            "Raise --tp, lower --step-tokens, free the GPU, or on one GPU use --prefill 0"
        ) from None


def asked_limits(settings: Settings, checkpoint: Checkpoint, on_cpu: bool) -> Limits:
    """What the settings ask for. The draft may lower the drafts, and the memory decides slots and pages."""
    tokens = checkpoint.max_model_len(settings.max_model_len)
    schedule = settings.draft_schedule
    drafts = 0 if settings.draft == "none" else max(schedule.lengths) if schedule else MOST_AUTO_DRAFTS
    step_tokens = settings.step_tokens or (CPU_STEP_TOKENS if on_cpu else GPU_STEP_TOKENS)
    return Limits(asked_slots(settings), max(step_tokens, drafts + 1), tokens, drafts, pages=0)


def _load(settings: Settings, checkpoint: Checkpoint, kernels: Kernels, ranks: Ranks) -> Runner:
    on_cpu = kernels.device.type == "cpu"
    limits = asked_limits(settings, checkpoint, on_cpu)
    loaded = load_model(settings, checkpoint, kernels, slot_width(limits), ranks)
    limits = replace(limits, drafts=min(limits.drafts, loaded.most_drafts))
    if on_cpu:
        pages = count_pages(settings, loaded.pool_bytes(kernels, limits), limits.tokens)
        limits = replace(limits, pages=ranks.least(pages))
        return Runner(kernels, loaded.model, loaded.draft, limits, loaded.identity, ranks)
    from twostroke.engine.loader.gpu import start_on_gpu

    return start_on_gpu(settings, kernels, loaded, limits, ranks)
