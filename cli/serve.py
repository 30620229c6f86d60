"""`twostroke serve`: start a deployment, say how to reach it, and keep it running until a signal."""

import ipaddress
import json
import logging
import os
import shlex
import signal
import time

from twostroke.cluster.settings import Settings
from twostroke.deploy.cluster import Cluster
from twostroke.deploy.config import ENVIRONMENT
from twostroke.deploy.launch import make_cluster
from twostroke.deploy.role import configure_logging

log = logging.getLogger(__name__)


class _Stop(KeyboardInterrupt):
    pass


def serve(settings: Settings) -> None:
    """Serve MODEL: start a router, a detokenizer, and prefill and decode workers, and keep them running."""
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


def banner(cluster: Cluster) -> str:
    settings = cluster.settings
    join = f"--router {shlex.quote(str(settings.router))}"
    if settings.secret_file:
        join += f" --secret-file {shlex.quote(settings.secret_file)}"
    lines = ["", f"Launcher pid {os.getpid()}. More workers join with {join}"]
    if settings.synthetic:
        lines.append(f"SYNTHETIC ACCEPTANCE: {cluster.acceptance}. For benchmarks only: the text is not the model's.")
    if settings.load_format == "dummy":
        lines.append("RANDOM WEIGHTS (--load-format dummy). For benchmarks only: the text means nothing.")
    if not settings.api_key and not _is_loopback(settings.host):
        lines.append(f"Anyone who reaches this host can use the API. Set {ENVIRONMENT['api_key']} to require a key.")
    lines += [f"Serving {settings.model_name} at {cluster.url}", "", curl_line(settings, cluster.url), ""]
    return "\n".join(lines)


def curl_line(settings: Settings, url: str) -> str:
    body = {"model": settings.model_name, "messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64}
    words = ["curl", f"{url}/v1/chat/completions", "-H", "Content-Type: application/json", "-d", json.dumps(body)]
    key = f' -H "Authorization: Bearer ${ENVIRONMENT["api_key"]}"' if settings.api_key else ""
    return shlex.join(words) + key


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"
