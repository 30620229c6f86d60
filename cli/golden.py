"""`twostroke golden show | collect | check`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from twostroke.cluster.errors import UserError

app = typer.Typer(no_args_is_help=True, help="Golden acceptance lengths: show, measure and check them.")

_Table = Annotated[
    str | None, Option("--golden-table", help="A table, or a folder of them. Default: the shipped table.")
]


@app.command()
def show(
    model: Annotated[str | None, Argument(help="Only models whose name contains this.")] = None,
    table: _Table = None,
    as_yaml: Annotated[bool, Option("--yaml", help="Print the rows as a table file, with their sources.")] = False,
) -> None:
    """Print the acceptance length of each model, draft and thinking mode at each draft length K."""
    from twostroke.bench.load.report import figure, print_table
    from twostroke.golden.table import base_key, dump, list_cells, load_rows, model_key, on_off

    everything = load_rows(table)
    rows = [row for row in everything if base_key(model or "") in model_key(row.model)]
    if not rows:
        raise UserError(f"the golden table has no row for {model or 'any model'}. It has: {list_cells(everything)}")
    if as_yaml:
        print(dump(rows), end="")
        return
    lengths = sorted({length for row in rows for length in row.lengths})
    print_table(
        ("Model", "Draft", "Thinking", "T", *(f"K={length}" for length in lengths)),
        (
            (
                row.model,
                row.draft,
                on_off(row.thinking),
                figure(row.temperature),
                *(figure(row.lengths.get(length), 2) for length in lengths),
            )
            for row in rows
        ),
        text_columns=3,
    )
    if any("InferenceX" in (row.source or "") for row in rows):
        print("Includes figures of SemiAnalysisAI/InferenceX (Apache-2.0); --yaml gives each row's source.")


@app.command()
def collect(
    model: Annotated[str | None, Argument(help="A Hugging Face name or a folder.")] = None,
    out: Annotated[Path, Option(help="The table to add the row to. Its other rows stay.")] = Path("golden.yaml"),
    config: Annotated[Path | None, Option(help="Settings of the cluster, as for serve.")] = None,
    draft: Annotated[str | None, Option(help="As for serve.")] = None,
    thinking: Annotated[str | None, Option(help="on or off (the default), passed to the chat template.")] = None,
    golden_model: Annotated[str | None, Option(help="The row's model name. Default: MODEL's.")] = None,
    golden_draft: Annotated[str | None, Option(help="The row's draft name. Default: its kind, or folder.")] = None,
    max_length: Annotated[int, Option(min=1, help="Measure K = 1 up to this.")] = 8,
    workload: Annotated[str, Option(help="As for bench.")] = "mixed",
    num_prompts: Annotated[int, Option(help="Prompts at each length.")] = 64,
    output_len: Annotated[int, Option(help="Most tokens in an answer.")] = 128,
    max_concurrency: Annotated[int, Option(help="Changes the time taken, not the result.")] = 16,
    temperature: Annotated[float, Option(help="Use the one that you serve with.")] = 0.0,
    top_p: Annotated[float | None, Option(help="Default: the model's.")] = None,
    top_k: Annotated[int | None, Option(help="Default: the model's.")] = None,
    extra_body: Annotated[str | None, Option(help="More request fields, as a JSON object.")] = None,
) -> None:
    """Start a cluster and measure its acceptance length at each draft length, with real acceptance."""
    from twostroke.bench.collect import measure_row
    from twostroke.bench.load.options import parse_options
    from twostroke.deploy.config import load_settings
    from twostroke.golden.table import existing_rows, save_row

    row_flags = {"thinking": thinking, "golden_model": golden_model, "golden_draft": golden_draft}
    settings = load_settings(config, {"model": model, "draft": draft, **row_flags})
    load = {"workload": workload, "num_prompts": num_prompts, "max_concurrency": max_concurrency}
    sampling = {"output_len": output_len, "temperature": temperature, "top_p": top_p, "top_k": top_k}
    options = parse_options({**load, **sampling, "extra_body": extra_body})
    existing_rows(out)  # refuse a file that can't take the row before measuring, not after
    row = measure_row(settings, options, max_length)
    save_row(out, row)
    print(f"Wrote {row.name} to {out}")


@app.command()
def check(
    paths: Annotated[list[Path] | None, Argument(metavar="[FILE]...", help="Tables, or configs of serve.")] = None,
    table: _Table = None,
) -> None:
    """Validate golden tables, or check that a config's cells exist. No model is loaded."""
    from twostroke.cluster import files
    from twostroke.golden.table import SHIPPED_TABLE, load_rows, looks_like_table

    for path in paths or [Path(table or SHIPPED_TABLE)]:
        if path.is_dir() or looks_like_table(files.read_yaml(path)):
            rows = load_rows(path)
            print(f"{path}: valid, with {len(rows)} rows and {sum(len(row.lengths) for row in rows)} cells")
        else:
            print(f"{path}: {_check_config(path, {'golden_table': table})}")


def _check_config(path: Path, flags: dict[str, Any]) -> str:
    from twostroke.deploy.config import load_settings
    from twostroke.golden import lookup

    settings = load_settings(path, flags)
    if not settings.model and not settings.golden_model and not settings.synthetic:
        raise UserError(f"{path} is neither a golden table nor a config that names a model")
    found = lookup.resolve(settings)
    if found.synthetic and settings.draft_schedule:
        cells = (f"AL {found.synthetic_length(k):g} at K = {k}" for k in settings.draft_schedule.lengths)
        return f"acceptance is {found.label}: {', '.join(cells)}"
    row = found.row()
    return f"acceptance is real, with {f'the prior of {row.name}' if row else 'no golden row as a prior'}"
