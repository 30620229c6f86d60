"""Shows how far a long phase is: a bar on a terminal, and a line now and then in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_LOG_SECONDS = 30

Report = Callable[[int, str], None]  # (how many are done, a remark)


def say(text: str) -> None:
    print(text, flush=True)


@contextmanager
def progress(title: str, done_before: int, total: int) -> Iterator[Report]:
    console = Console()
    if not console.is_terminal:
        yield _line_reporter(title, done_before, total)
        return
    remark_column = TextColumn("{task.fields[remark]}", markup=False)
    columns = TextColumn(title), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), remark_column
    with Progress(*columns, console=console, refresh_per_second=2, speed_estimate_period=300) as bar:
        task = bar.add_task(title, total=total, completed=done_before, remark="")
        yield lambda done, remark: bar.update(task, completed=done, remark=remark)


def _line_reporter(title: str, done_before: int, total: int) -> Report:
    start = shown = time.monotonic()
    say(f"{title}: {done_before}/{total}")

    def report(done: int, remark: str) -> None:
        nonlocal shown
        now = time.monotonic()
        if done > done_before and (now - shown >= _LOG_SECONDS or done == total):
            shown = now
            left = timedelta(seconds=round((now - start) * (total - done) / (done - done_before)))
            say(f"{title}: {done}/{total}, {left} left, {remark}")

    return report
