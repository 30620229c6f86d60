"""A decode worker's engine: the plain one, with the draft policy that the settings ask for."""

from twostroke.cluster.settings import Settings
from twostroke.decode.speculation.costs import CostCurve, Costs
from twostroke.decode.speculation.fixed import FixedLengths
from twostroke.decode.speculation.planner import Planner, StepwisePlanner
from twostroke.engine.build import build_engine, warm_runner
from twostroke.engine.drafts.policy import DraftPolicy
from twostroke.engine.engine import Engine
from twostroke.engine.runner.runner import Runner
from twostroke.engine.runner.warmup import pads_rows, time_drafting, time_steps
from twostroke.golden.lookup import Golden, resolve


def build_decode_engine(settings: Settings, runner: Runner | None = None) -> Engine:
    golden = resolve(settings)  # a missing cell stops the launch before the weights load
    runner = runner or warm_runner(settings)
    # Kernels that return only when done leave the host nothing to overlap with.
    overlap = not runner.synchronous if settings.overlap == "auto" else settings.overlap == "on"
    return build_engine(settings, runner, _policy(settings, runner, golden, overlap), overlap=overlap)


def measure_costs(runner: Runner) -> Costs:
    step = CostCurve(time_steps(runner), padded=pads_rows(runner))
    if runner.draft is None:
        return Costs(step, CostCurve({1: 0.0}), CostCurve({1: 0.0}))
    return Costs(
        step, CostCurve(time_drafting(runner, 0)), CostCurve(time_drafting(runner, min(runner.limits.drafts - 1, 1)))
    )


def _policy(settings: Settings, runner: Runner, golden: Golden, overlap: bool) -> DraftPolicy | None:
    longest = runner.limits.drafts
    if settings.draft == "none" or not longest:
        return None
    if schedule := settings.draft_schedule:
        return FixedLengths(schedule, golden, has_head=runner.draft is not None)
    if runner.draft and overlap:
        return Planner(measure_costs(runner), golden, longest)
    return StepwisePlanner(measure_costs(runner), golden, longest, runner if runner.draft else None)
