"""`twostroke serve`: start a deployment, say how to reach it, and keep it running until a signal."""

import logging
import signal
import time

from twostroke.cli.banner import banner
from twostroke.cluster.settings import Settings
from twostroke.deploy.launch import make_cluster
from twostroke.deploy.role import configure_logging

log = logging.getLogger(__name__)


class _Stop(KeyboardInterrupt):
    pass


def serve(settings: Settings) -> None:
    """Serve MODEL: start routers, detokenizers, and prefill and decode workers, and keep them running."""
    configure_logging("launcher", settings.log_level)
    restarts_asked: list[int] = []
    _stop_on_signals()
    signal.signal(signal.SIGUSR2, lambda number, _: restarts_asked.append(number))
    try:
        with make_cluster(settings) as cluster:
            print(banner(cluster), flush=True)
            try:
                while True:
                    time.sleep(0.5)
                    cluster.tend()
                    if restarts_asked:
                        restarts_asked.clear()
                        cluster.restart_in_turn()
            except _Stop:
                log.info("stopping: open requests get %g s to finish; Ctrl-C ends them now", settings.drain_timeout)
    except _Stop:
        pass
    log.info("stopped")


def _stop_on_signals() -> None:
    """The first signal drains. Only a later Ctrl-C cuts that short: make and Slurm repeat their signals."""
    first_at: float | None = None

    def on_signal(number: int, _: object) -> None:
        nonlocal first_at
        if first_at is None:
            first_at = time.monotonic()
            raise _Stop
        if number == signal.SIGINT and time.monotonic() - first_at > 0.2:
            raise _Stop

    signal.signal(signal.SIGINT, on_signal)
    signal.signal(signal.SIGTERM, on_signal)
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # nohup
        signal.signal(signal.SIGHUP, on_signal)
