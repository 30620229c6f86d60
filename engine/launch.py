"""Turns the scheduler's state into one step on the device, and remembers what is needed to read it."""

from dataclasses import dataclass
from functools import partial

from twostroke.engine.drafts.policy import NO_DRAFT, DraftChoice, DraftPolicy
from twostroke.engine.request import Request
from twostroke.engine.runner.plan import PendingStep, Plan, PlanEntry
from twostroke.engine.runner.runner import Runner
from twostroke.engine.sampling.logits_processor import Shaped, after_sampling, before_sampling
from twostroke.engine.scheduler import Scheduler

# On a CPU every further row lengthens the step, so prompts get few of them while streams are waiting on it.
CPU_PROMPT_ROWS = 64


@dataclass(slots=True)
class Flight:
    """A step that was launched. Its entries are the decoding requests, then the prompt chunks."""

    result: PendingStep
    decoding: list[Request]
    choices: list[DraftChoice]
    chunks: list[tuple[Request, int, int]]  # with the chunk's rows, and the position where it ends
    shaped: dict[Request, Shaped]


def launch(scheduler: Scheduler, runner: Runner, policy: DraftPolicy | None, decoding: list[Request]) -> Flight | None:
    spare = runner.limits.rows - len(decoding)
    chunks = scheduler.chunks(_prompt_budget(runner, spare, len(decoding))) if scheduler.prefilling else []
    if not decoding and not chunks:
        return None

    if policy and decoding:
        prompt_rows = sum(rows for _, rows in chunks) if chunks else 0
        share = (spare - prompt_rows) // len(decoding)
        if share < policy.longest:
            for request in decoding:
                request.room = min(request.room, share)
        choices = policy.choose(decoding, prompt_rows)
    else:
        choices = [NO_DRAFT] * len(decoding)

    entries = []
    drafting, depth = [], 0
    shaping = False
    for request, choice in zip(decoding, choices, strict=True):
        if choice.copied:
            runner.write_tokens(request.slot, request.planned + 1, choice.copied[: choice.length])
        elif choice.in_step:
            drafting.append(request.slot)
            depth = max(depth, choice.length)
        entries.append(PlanEntry(request.slot, 1, choice.length, True, choice.forced))
        request.planned += 1 + choice.length
        request.in_flight += 1
        if request.shaper:
            shaping = True
    for request, rows in chunks:
        last = scheduler.advance_prefill(request, rows)
        scored = 0 if request.prompt_logprobs is None else rows - last
        entries.append(PlanEntry(request.slot, rows, 0, last, scored=scored))
        if request.shaper:
            shaping = True

    plan = Plan(entries, drafting, depth)
    shaped = _add_hooks(plan, decoding + [request for request, _ in chunks]) if shaping else {}
    ends = [(request, rows, request.planned) for request, rows in chunks]
    return Flight(runner.step(plan), decoding, choices, ends, shaped)


def _prompt_budget(runner: Runner, spare: int, decoding: int) -> int:
    if not decoding:
        return spare
    budget = (spare + 1) // 2  # the other half is for drafts
    return min(budget, max(CPU_PROMPT_ROWS, 2 * decoding)) if runner.synchronous else budget


def _add_hooks(plan: Plan, requests: list[Request]) -> dict[Request, Shaped]:
    shaped = {}
    row = 0
    for request, entry in zip(requests, plan.entries, strict=True):
        if request.shaper and entry.logit_rows:
            shaped[request] = Shaped(request.shaper, entry, row, request.planned)
        row += entry.logit_rows
    if parts := list(shaped.values()):
        plan.before_sampling = partial(before_sampling, parts)
        plan.after_sampling = partial(after_sampling, parts)
    return shaped
