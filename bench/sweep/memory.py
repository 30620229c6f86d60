"""What each rank of a sweep's arms needs, from the model's config files alone, and whether a GPU holds it."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from functools import cache

from rich.filesize import decimal

from twostroke.bench.load.report import print_table
from twostroke.checkpoint.config import Checkpoint
from twostroke.cluster.errors import UserError
from twostroke.cluster.pages import PAGE_TOKENS, pages_for
from twostroke.cluster.settings import Settings
from twostroke.deploy.gpus import usable_gpus
from twostroke.deploy.revisions import with_folders
from twostroke.deploy.role import WORKER_ROLES
from twostroke.engine.kv_cache.spec import State
from twostroke.engine.kv_cache.storage import measure_pages
from twostroke.engine.loader.inspection import inspect
from twostroke.engine.loader.model_config import asked_pages, asked_slots, read_architecture
from twostroke.engine.loader.runner_loader import GPU_STEP_TOKENS, MOST_AUTO_DRAFTS
from twostroke.engine.models.spec import Architecture, MoESpec
from twostroke.engine.runner.plan import Limits
from twostroke.engine.runner.runner import layout_planner

# For the driver, the graphs, the link and a step's smaller buffers. A launch measures these, and this cannot.
SET_ASIDE = 3 * 10**9
LEAST_TOKENS = 1024  # that a launch insists on, where no setting asks for more
MOST_PAGES = 2**20  # as on a GPU

_inspect = cache(inspect)


@dataclass(frozen=True)
class RankNeeds:
    """Of the first rank of one role's worker, which has the largest share."""

    arm: str
    role: str
    layout: str
    weight_bytes: int
    kv_bytes_per_token: int
    least_bytes: int  # the weights, the running requests' states, the smallest pool that serves, and `SET_ASIDE`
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
    found = _inspect(replace(settings, max_running=1))
    checkpoint = Checkpoint.open(settings.model, weights=False)
    context, pools = checkpoint.max_model_len(settings.max_model_len), settings.layout().replicas
    slots, schedule = asked_slots(settings), settings.draft_schedule
    drafts = 0 if settings.draft == "none" else max(schedule.lengths) if schedule else MOST_AUTO_DRAFTS
    limits = Limits(slots, settings.step_tokens or GPU_STEP_TOKENS, context, drafts, pages=0)
    plan = layout_planner(found.rank_layers, None)

    states = sum(int(size) for spec, size in measure_pages(found.rank_layers).items() if isinstance(spec, State))
    fixed = found.rank.weight_bytes + slots * states
    if settings.device == "cuda":
        fixed += SET_ASIDE + _step_bytes(read_architecture(checkpoint), limits, found.draft, pools)

    def total(pages: int) -> int:
        return fixed + plan(replace(limits, pages=pages)).nbytes

    if settings.kv_tokens:
        least = asked_pages(settings)
    else:
        least = pages_for(context if settings.max_model_len else min(context, LEAST_TOKENS)) + 1
    sizes = found.rank.weight_bytes, found.rank.kv_bytes_per_token, total(least)
    needs = RankNeeds(arm, role, str(settings.layout()), *sizes)
    if not gpu_memory:
        return needs
    room = int(gpu_memory * settings.gpu_memory_fraction)
    pages = least if settings.kv_tokens else bisect_right(range(1, MOST_PAGES), room, key=total)
    return replace(needs, room_bytes=room, kv_tokens=pages * PAGE_TOKENS * pools)


def _step_bytes(model: Architecture, limits: Limits, draft: str, replicas: int) -> int:
    """The large buffers of a step on a GPU. `replicas` are the ranks that have requests of their own."""
    logits = 4 * limits.rows * model.vocab * (2 if draft == "dspark" else 1)
    if replicas == 1:
        return logits
    # The experts take the other ranks' rows too, and the first rank has every slot's tokens and logits for hooks.
    picks = max((layer.mlp.picked + 3 for layer in model.layers if isinstance(layer.mlp, MoESpec)), default=0)
    experts = 2 * (replicas - 1) * limits.rows * picks * model.hidden
    return logits + experts + 4 * replicas * limits.slots * (limits.tokens + 3 * (limits.drafts + 1) * model.vocab)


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
            row += [decimal(each.room_bytes), *(("yes", f"{each.kv_tokens:,}") if each.fits else ("NO", "-"))]
        rows.append(row)
    verdict = ("May use", "Fits", "Worker's KV tokens") if judged else ()
    print_table(("Arm", "Role", "Layout", "Weights", "KV a token", "A rank needs", *verdict), rows, text_columns=3)
