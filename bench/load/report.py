"""A run as people read it: a progress bar, then a table."""

import contextlib
import time
from collections.abc import Iterable, Iterator, Sequence

import rich.progress
from rich import box
from rich.console import Console
from rich.table import Table

from twostroke.bench.load.measure import Result
from twostroke.bench.load.stream import Outcome, Progress

SYNTHETIC_NOTE = "SYNTHETIC ACCEPTANCE: accepted counts were forced, and the text is not the model's."

_LATENCIES = {
    "ttft": "Time to first token",
    "tpot": "Time per output token",
    "itl": "Inter-token gap, per chunk",
    "e2el": "End to end",
    "client_wait": "Wait in the client (apart)",
}


@contextlib.contextmanager
def progress_bar(label: str, total: int) -> Iterator[Progress]:
    """Redrawn at most twice a second, with no thread of its own: the server may need this core."""
    console = Console(stderr=True)
    columns = (
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TextColumn("{task.fields[failed]} failed"),
        rich.progress.TimeRemainingColumn(),
    )
    with rich.progress.Progress(
        *columns, console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(label, total=total, failed=0)
        failed, drawn = 0, 0.0

        def advance(outcome: Outcome) -> None:
            nonlocal failed, drawn
            failed += outcome.error is not None
            bar.update(task, advance=1, failed=failed)
            if time.monotonic() - drawn > 0.5:
                bar.refresh()
                drawn = time.monotonic()

        yield advance


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> None:
    """Cells are shown as they are, never as markup, and never cut."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column, title in enumerate(header):
        table.add_column(title, justify="left" if column < text_columns else "right")
    for row in rows:
        table.add_row(*row)
    Console(markup=False, emoji=False, highlight=False, width=10_000).print(table)


def figure(value: float | None, digits: int = 1) -> str:
    return "-" if value is None else f"{value:,.{digits}f}"


def share(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"


def print_result(result: Result) -> None:
    totals = [
        ("Completed requests", f"{result['completed']:,}"),
        ("Failed requests", f"{result['failed']:,}"),
        ("Duration, s", figure(result["duration"], 2)),
        ("Input tokens", f"{result['total_input_tokens']:,}"),
        ("  of them cached", f"{result['total_cached_tokens']:,}"),
        ("Output tokens", f"{result['total_output_tokens']:,}"),
        ("Requests/s", figure(result["request_throughput"], 2)),
        ("Goodput, requests/s", figure(result["request_goodput"], 2)),
        ("Output tokens/s", figure(result["output_throughput"])),
        ("Input and output tokens/s", figure(result["total_token_throughput"])),
        ("Tokens/s per user, median", figure(result["median_intvty"])),
        ("Acceptance length", figure(result["spec_decode_acceptance_length"], 2)),
        ("Acceptance", str(result["acceptance"])),
    ]
    if "ideal_cache_hit_rate" in result:
        totals += [
            ("Longest prompt, scaled", f"{result['longest_prompt']:,}"),
            ("Cache hit rate", share(result["cache_hit_rate"])),
            ("  the trace's ideal", share(result["ideal_cache_hit_rate"])),
            ("Tokens/s per user, end to end, p90", figure(result["p90_e2e_norm_intvty"])),
        ]
    print_table((result["model_id"], ""), totals)
    print()
    statistics = ("mean", "median", "p90", "p99")
    print_table(
        ("Milliseconds", *statistics),
        (
            (title, *(figure(result[f"{statistic}_{metric}_ms"], 2) for statistic in statistics))
            for metric, title in _LATENCIES.items()
        ),
    )
    for reason, count in list(result["failures"].items())[:5]:
        print(f"{count} failed: {reason}")
    if result["acceptance"] == "synthetic":
        print(SYNTHETIC_NOTE)
