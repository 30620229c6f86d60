"""From settings to a runner: picks the kernels, loads the weights and sizes the buffers."""

import psutil
import torch

from twostroke.cluster.checkpoint import Checkpoint
from twostroke.cluster.errors import UserError
from twostroke.cluster.settings import Settings
from twostroke.engine.assembly import Assembly, assemble
from twostroke.engine.plan import Limits
from twostroke.engine.runner import Runner
from twostroke.engine.state import slot_width
from twostroke.kernels.interface import PAGE_TOKENS, Kernels

MOST_AUTO_DRAFTS = 12
CPU_STEP_TOKENS, GPU_STEP_TOKENS = 256, 4096
CPU_POOL_SHARE = 0.125  # of the host's memory; a page costs nothing until it is first used


def make_kernels(settings: Settings, checkpoint: Checkpoint, rank: int = 0) -> Kernels:
    on_gpu = settings.device == "cuda" or (
        settings.device == "auto" and settings.kernels in ("auto", "gpu") and torch.cuda.is_available()
    )
    if on_gpu and not torch.cuda.is_available():
        raise UserError("--device cuda was asked for, but torch finds no GPU")
    stored = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype") or "float32"
    torch.set_num_threads(1)  # the kernels bring their own threads, and torch's would spin against them
    if settings.kernels == "reference":
        if on_gpu or settings.quantize:
            raise UserError("--kernels reference runs on a CPU only, and without --quantize")
        from twostroke.kernels.reference import ReferenceKernels

        return ReferenceKernels()
    from twostroke.kernels.cpu import CpuKernels

    return CpuKernels.for_checkpoint(stored, settings.activations, settings.kv_dtype, settings.threads)


def count_pages(settings: Settings, kernels: Kernels, assembly: Assembly, tokens: int) -> int:
    if settings.kv_tokens is not None:
        return settings.kv_tokens // PAGE_TOKENS
    caches = assembly.model.make_caches(1) + (assembly.draft.make_caches(1) if assembly.draft else [])
    page_bytes = sum(cache.nbytes for cache in caches)
    affordable = int(CPU_POOL_SHARE * psutil.virtual_memory().total) // page_bytes
    return min(affordable, settings.max_running * (tokens // PAGE_TOKENS + 2))


def load_runner(settings: Settings, rank: int = 0) -> Runner:
    checkpoint = Checkpoint.open(settings.model, weights=settings.load_format != "dummy")
    kernels = make_kernels(settings, checkpoint, rank)
    tokens = checkpoint.max_model_len(settings.max_model_len)
    schedule = settings.draft_schedule
    drafts = 0 if settings.draft == "none" else max(schedule.lengths) if schedule else MOST_AUTO_DRAFTS
    step_tokens = settings.step_tokens or (CPU_STEP_TOKENS if kernels.device.type == "cpu" else GPU_STEP_TOKENS)
    rows = max(step_tokens, drafts + 1)
    positions = slot_width(Limits(settings.max_running, rows, tokens, drafts, pages=0))
    assembly = assemble(settings, checkpoint, kernels, positions)
    limits = Limits(settings.max_running, rows, tokens, drafts, count_pages(settings, kernels, assembly, tokens))
    return Runner(kernels, assembly.model, assembly.draft, limits, assembly.identity)
