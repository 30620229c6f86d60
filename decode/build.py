"""A decode worker's engine: the plain one, with the draft policy that the settings ask for."""

from twostroke.cluster.golden import Golden, resolve
from twostroke.cluster.settings import Settings
from twostroke.decode.costs import Costs, Curve
from twostroke.decode.fixed import FixedLengths
from twostroke.decode.planner import Planner
from twostroke.decode.stepwise import StepwisePlanner
from twostroke.engine.build import build_engine, warm_runner
from twostroke.engine.engine import Engine
from twostroke.engine.policy import DraftPolicy
from twostroke.engine.rehearsal import pads_rows, time_drafting, time_steps
from twostroke.engine.runner import Runner


def build_decode_engine(settings: Settings, runner: Runner | None = None) -> Engine:
    golden = resolve(settings)  # a missing cell stops the launch before the weights load
    runner = runner or warm_runner(settings)
    # Kernels that return only when done leave the host nothing to overlap with.
    overlap = not runner.synchronous if settings.overlap == "auto" else settings.overlap == "on"
    return build_engine(settings, runner, _policy(settings, runner, golden, overlap), overlap=overlap)


def measure_costs(runner: Runner) -> Costs:
    step = Curve(time_steps(runner), padded=pads_rows(runner))
    if runner.draft is None:
        return Costs(step, Curve({1: 0.0}), Curve({1: 0.0}))
    return Costs(step, Curve(time_drafting(runner, 0)), Curve(time_drafting(runner, min(runner.limits.drafts - 1, 1))))


def _policy(settings: Settings, runner: Runner, golden: Golden, overlap: bool) -> DraftPolicy | None:
    longest = runner.limits.drafts
    if settings.draft == "none" or not longest:
        return None
    if schedule := settings.draft_schedule:
        return FixedLengths(schedule, golden, has_head=runner.draft is not None)
    if runner.draft and overlap:
        return Planner(measure_costs(runner), golden, longest)
    return StepwisePlanner(measure_costs(runner), golden, longest, runner if runner.draft else None)
