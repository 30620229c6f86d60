"""What each rank of a sweep's arms needs, from the model's config files alone, and whether a GPU holds it."""

from dataclasses import dataclass, replace
from functools import cache

from rich.filesize import decimal

from twostroke.bench.load.report import print_table
from twostroke.checkpoint.config import Checkpoint
from twostroke.cluster.errors import UserError
from twostroke.cluster.pages import PAGE_TOKENS
from twostroke.cluster.settings import Settings
from twostroke.deploy.gpus import usable_gpus
from twostroke.deploy.revisions import with_folders
from twostroke.deploy.role import WORKER_ROLES
from twostroke.engine.loader import gpu_plan
from twostroke.engine.loader.inspection import first_rank
from twostroke.engine.loader.model_config import read_architecture
from twostroke.engine.loader.runner_loader import asked_limits

_first_rank = cache(first_rank)


@dataclass(frozen=True)
class RankNeeds:
    """Of the first rank of one role's worker, which has the largest share."""

    arm: str
    role: str
    layout: str
    weight_bytes: int
    kv_bytes_per_token: int
    least_bytes: int  # the weights, the running requests' states, the smallest pool that serves, and a step's buffers
    running: int  # requests of the whole worker, which a GPU lowers to the states that it has room for
    room_bytes: int | None = None  # within --gpu-memory-fraction
    kv_tokens: int | None = None  # that the whole worker then holds

    @property
    def fits(self) -> bool:
        return self.room_bytes is None or self.least_bytes <= self.room_bytes


def rank_needs(arm: str, settings: Settings, gpu_memory: int | None) -> list[RankNeeds]:
    """Each rank is taken to have a GPU of its own, of `gpu_memory` bytes."""
    needs_gpu = settings.kernels != "reference" and "fp8" in (settings.kv_dtype, settings.quantize)
    if gpu_memory or (settings.device == "auto" and (needs_gpu or usable_gpus(settings))):
        settings = replace(settings, device="cuda", kernels="auto")
    try:
        local = with_folders(settings, weights=False)
        return [_needs(arm, role, local.for_role(role), gpu_memory) for role in WORKER_ROLES if getattr(settings, role)]
    except UserError as error:
        raise UserError(f"arm {arm}: {error}") from None


def _needs(arm: str, role: str, settings: Settings, gpu_memory: int | None) -> RankNeeds:
    found = _first_rank(replace(settings, max_running=1, gpu_memory_fraction=1))  # one build for arms that are alike
    loaded, kernels, weights = found.loaded, found.kernels, found.weight_bytes
    checkpoint = Checkpoint.open(settings.model, weights=False)
    limits = asked_limits(settings, checkpoint, on_cpu=settings.device != "cuda")
    limits = replace(limits, drafts=min(limits.drafts, loaded.most_drafts))
    slot_bytes, replicas = loaded.slot_bytes(kernels, limits.drafts), settings.layout().replicas
    if gpu_memory and slot_bytes:
        left = gpu_plan.share_bytes(settings, gpu_memory) - weights
        limits = replace(limits, slots=gpu_plan.affordable_slots(settings, left, slot_bytes))

    fixed = weights + limits.slots * slot_bytes
    if settings.device == "cuda":
        fixed += gpu_plan.CONTEXT_BYTES + gpu_plan.SPARE_BYTES
        fixed += gpu_plan.exchange_bytes(kernels, loaded, limits, replicas)
        fixed += gpu_plan.estimate_working_bytes(read_architecture(checkpoint), loaded, limits, settings.layout())
    pool_bytes, least = loaded.pool_bytes(kernels, limits), gpu_plan.least_pages(settings, limits.tokens)
    sizes = weights, found.sizes.kv_bytes_per_token, fixed + pool_bytes(least)
    needs = RankNeeds(arm, role, str(settings.layout()), *sizes, running=limits.slots * replicas)
    if not gpu_memory:
        return needs
    room = int(gpu_memory * settings.gpu_memory_fraction)
    pages = least if settings.kv_tokens else gpu_plan.affordable_pages(room - fixed, pool_bytes)
    return replace(needs, room_bytes=room, kv_tokens=pages * PAGE_TOKENS * replicas)


def print_needs(needs: list[RankNeeds]) -> None:
    judged = needs[0].room_bytes is not None
    rows = []
    for each in needs:
        row = [
            each.arm,
            each.role,
            each.layout,
            *map(decimal, (each.weight_bytes, each.kv_bytes_per_token, each.least_bytes)),
        ]
        if each.room_bytes is not None:
            fitting = ("yes", f"{each.kv_tokens:,}", f"{each.running:,}")
            row += [decimal(each.room_bytes), *(fitting if each.fits else ("NO", "-", "-"))]
        rows.append(row)
    verdict = ("May use", "Fits", "Worker's KV tokens", "Running") if judged else ()
    print_table(("Arm", "Role", "Layout", "Weights", "KV a token", "A rank needs", *verdict), rows, text_columns=3)
