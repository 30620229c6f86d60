"""What benchmarks run in: a cluster that exists only to be measured, and a command line."""

import contextlib
import dataclasses
import signal
import sys
import threading
from collections.abc import Callable, Iterator

import typer

from twostroke.cluster.errors import USER_ERROR_STATUS, UserError
from twostroke.cluster.settings import Settings
from twostroke.deploy.launch import make_cluster


@contextlib.contextmanager
def temporary_cluster(settings: Settings) -> Iterator[str]:
    """Yield the URL of a new cluster, on a free port. SIGTERM stops it as Ctrl-C does."""
    quiet = "warning" if settings.log_level == "info" else settings.log_level
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            stack.callback(signal.signal, signal.SIGTERM, previous)
        plain = dataclasses.replace(settings, ssl_certfile=None, ssl_keyfile=None)  # it need not name 127.0.0.1
        cluster = make_cluster(dataclasses.replace(plain, port=0, log_level=quiet, drain_timeout=1.0))
        yield stack.enter_context(cluster).url


def run_script(name: str, main: Callable[..., None]) -> None:
    try:
        typer.run(main)
    except UserError as error:
        print(f"{name}: {error}", file=sys.stderr)
        sys.exit(USER_ERROR_STATUS)
