"""`twostroke sweep`."""

import importlib.util
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from twostroke.cluster import values
from twostroke.cluster.errors import UserError

if TYPE_CHECKING:
    from twostroke.bench.sweep.file import Sweep

LEAST_GPU_MEMORY = 10**6  # bytes; a smaller number has lost its unit


def sweep(
    file: Annotated[Path, typer.Argument(help="A YAML file of arms.")],
    out: Annotated[Path | None, Option(help="Folder for results and the plot. Default: NAME-results.")] = None,
    check: Annotated[
        bool, Option("--check", help="Check the arms, say what each rank needs and list the runs; start nothing.")
    ] = False,
    fresh: Annotated[bool, Option("--fresh", help="Measure again what the folder already holds.")] = False,
    gpu_memory: Annotated[
        str | None,
        Option(metavar="BYTES", help="With --check, say whether each rank fits a GPU of this size, such as 80GB."),
    ] = None,
) -> None:
    """Measure several configurations at several concurrencies, and draw their Pareto front. It resumes."""
    from twostroke.bench.load import report
    from twostroke.bench.sweep import pareto
    from twostroke.bench.sweep.file import check_models, read_sweep
    from twostroke.bench.sweep.run import origins, plan, run
    from twostroke.cluster import files

    if gpu_memory is not None and not check:
        raise UserError("--gpu-memory goes with --check; a run fills the GPUs that it finds")
    if check:
        return _check(file, gpu_memory)
    described = read_sweep(file)
    check_models(described)
    measurements = plan(described)
    can_plot = importlib.util.find_spec("matplotlib") is not None
    if not can_plot:
        _warn("no plot without matplotlib: pip install matplotlib, and the same command draws the saved results")

    folder = out or Path(f"{file.stem}-results")
    # Also shows that the folder can be written, before anything is measured.
    files.write_text(folder / "index.txt", "".join(f"{each.file_name}\n" for each in measurements))
    done = run(measurements, folder, fresh=fresh)
    points = pareto.gather(result for each, result in done if result and each.options)
    if points:
        pareto.print_points(points)
    for each, result in done:
        if result and not each.options:
            print(f"{each.label}: {result['accuracy']:.1%} of {result['completed']} questions, with real acceptance")
    if any(point.synthetic for point in points):
        print(report.SYNTHETIC_NOTE)
    for warning in pareto.warnings(points):
        _warn(warning)
    if len(found := origins(result for _, result in done if result)) > 1:
        _warn(f"these results come from twostroke {' and '.join(found)}; --fresh measures them all again")
    if points and can_plot:
        models = dict.fromkeys(Path(arm.settings.model_name).name for arm in described.arms)
        pareto.draw(points, ", ".join(models), folder / "pareto.png")
        print(f"Plot: {folder / 'pareto.png'}")
    if missing := sum(result is None for _, result in done):
        _warn(f"{missing} of {len(done)} runs failed; the same command tries them again")
        raise typer.Exit(1)


def _check(file: Path, gpu_memory: str | None) -> None:
    """The models are checked even while the prompts are not at hand, and all that is wrong is told together."""
    from twostroke.bench.sweep.file import check_models, read_sweep
    from twostroke.bench.sweep.run import plan, public_values

    gpu_bytes = None if gpu_memory is None else _gpu_bytes(gpu_memory)
    problems = []
    try:
        described = read_sweep(file)
    except UserError as error:
        problems.append(str(error))
        try:
            described = read_sweep(file, prompts=False)
        except UserError:
            raise error from None
    try:
        check_models(described)
        too_large = _print_needs(described, gpu_bytes)
    except UserError as error:
        raise UserError("\n".join([*problems, str(error)])) from None
    for each in () if problems else plan(described):
        load = f"{each.options.num_prompts} prompts of {each.options.workload}" if each.options else each.arm.accuracy
        print(f"{each.label}: {load}; {dict(sorted(public_values(each.settings).items()))}")
    if too_large:
        problems.append(f"these arms don't fit GPUs of {gpu_memory}: {'; '.join(too_large)}")
    if problems:
        raise UserError("\n".join(problems))


def _gpu_bytes(text: str) -> int:
    size: int = values.parse(int, values.without_unit(text.strip(), "--gpu-memory", of_bytes=True), "--gpu-memory")
    if size < LEAST_GPU_MEMORY:
        raise UserError(f"--gpu-memory {text} is {size:,} bytes; give a unit, as in 80GB or 80GiB")
    return size


def _print_needs(described: "Sweep", gpu_bytes: int | None) -> list[str]:
    """Returns the arms that don't fit."""
    from twostroke.bench.sweep import memory  # imports torch, which takes seconds

    needs = [each for arm in described.arms for each in memory.rank_needs(arm.name, arm.settings, gpu_bytes)]
    memory.print_needs(needs)
    print(flush=True)
    return list(dict.fromkeys(each.arm for each in needs if not each.fits))


def _warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)
