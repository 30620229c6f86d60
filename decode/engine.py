"""A decode worker's engine: the plain one, with the draft policy that the settings ask for."""

from dataclasses import replace

from twostroke.cluster import status
from twostroke.cluster.settings import Settings
from twostroke.decode.speculation.costs import CostCurve, Costs
from twostroke.decode.speculation.fixed import FixedLengths
from twostroke.decode.speculation.planner import Planner, StepwisePlanner
from twostroke.engine.draft_policy import DraftPolicy
from twostroke.engine.engine import Engine
from twostroke.engine.executor.start import start_executor
from twostroke.engine.runner.plan import Executor
from twostroke.engine.runner.warmup import pads_rows, time_drafting, time_steps
from twostroke.engine.worker import make_engine
from twostroke.golden.lookup import Golden, resolve


def make_decode_engine(settings: Settings, executor: Executor | None = None) -> Engine:
    golden = resolve(settings)  # a missing cell stops the launch before the weights load
    executor = executor or start_executor(settings)
    if settings.draft == "auto" and not executor.draft_block and golden.of_sibling:  # which could not be had
        golden = resolve(replace(settings, draft="lookup"))
    # Kernels that return only when done leave the host nothing to overlap with.
    overlap = not executor.kernels.synchronous if settings.overlap == "auto" else settings.overlap == "on"
    return make_engine(settings, executor, _policy(settings, executor, golden, overlap), overlap=overlap)


@status.phase("timing its steps")
def measure_costs(executor: Executor) -> Costs:
    step = CostCurve(time_steps(executor), padded=pads_rows(executor))
    if not executor.draft_block:
        return Costs(step, CostCurve({1: 0.0}), CostCurve({1: 0.0}))
    return Costs(
        step,
        CostCurve(time_drafting(executor, 0)),
        CostCurve(time_drafting(executor, min(executor.limits.drafts - 1, 1))),
    )


def _policy(settings: Settings, executor: Executor, golden: Golden, overlap: bool) -> DraftPolicy | None:
    longest = executor.limits.drafts
    if settings.draft == "none" or not longest:
        return None
    if schedule := settings.draft_schedule:
        return FixedLengths(schedule, golden, has_head=executor.draft_block > 0)
    if executor.draft_block and overlap:
        return Planner(measure_costs(executor), golden, longest, deals=executor.draft_block > 1)
    return StepwisePlanner(measure_costs(executor), golden, longest, executor if executor.draft_block else None)
