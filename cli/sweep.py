"""`twostroke sweep`."""

import importlib.util
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Option


def sweep(
    file: Annotated[Path, typer.Argument(help="A YAML file of arms.")],
    out: Annotated[Path | None, Option(help="Folder for results and the plot. Default: NAME-results.")] = None,
    check: Annotated[bool, Option("--check", help="Check the arms and list the runs; start nothing.")] = False,
    fresh: Annotated[bool, Option("--fresh", help="Measure again what the folder already holds.")] = False,
) -> None:
    """Measure several configurations at several concurrencies, and draw their Pareto front. It resumes."""
    from twostroke.bench.load import report
    from twostroke.bench.sweep import pareto
    from twostroke.bench.sweep.file import check_models, read_sweep
    from twostroke.bench.sweep.run import plan, public_values, run
    from twostroke.cluster import files

    described = read_sweep(file)
    check_models(described)
    measurements = plan(described)
    if check:
        for each in measurements:
            load = (
                f"{each.options.num_prompts} prompts of {each.options.workload}" if each.options else each.arm.accuracy
            )
            print(f"{each.label}: {load}; {dict(sorted(public_values(each.settings).items()))}")
        return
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
    if points and can_plot:
        models = dict.fromkeys(Path(arm.settings.model_name).name for arm in described.arms)
        pareto.draw(points, ", ".join(models), folder / "pareto.png")
        print(f"Plot: {folder / 'pareto.png'}")
    if missing := sum(result is None for _, result in done):
        _warn(f"{missing} of {len(done)} runs failed; the same command tries them again")
        raise typer.Exit(1)


def _warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)
