"""Clusters that exist only to be measured."""

import contextlib
import dataclasses
import signal
import sys
import threading
from collections.abc import Iterator

from twostroke.cluster.settings import Settings
from twostroke.deploy.config import FIELDS, changed_values
from twostroke.deploy.launch import make_cluster


@contextlib.contextmanager
def serving(settings: Settings) -> Iterator[str]:
    """Yield the URL of a new cluster, on a free port. SIGTERM stops it as Ctrl-C does."""
    quiet = "warning" if settings.log_level == "info" else settings.log_level
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            stack.callback(signal.signal, signal.SIGTERM, previous)
        cluster = make_cluster(dataclasses.replace(settings, port=0, log_level=quiet, drain_timeout=1.0))
        yield stack.enter_context(cluster).url


def public_values(settings: Settings) -> dict[str, object]:
    """What differs from the defaults, without keys and secrets, for a result file."""
    return {name: value for name, value in changed_values(settings).items() if FIELDS[name].repr}
