"""The main program of every supervised process.

The supervisor sends the settings on standard input, where no process list shows their secrets, and keeps that pipe open
for as long as it lives. Further lines are the orders `stop` and `restart`. The child reports back on standard output.
"""

import json
import os
import queue
import signal
import sys
import threading
from collections.abc import Callable

from twostroke.cluster import status
from twostroke.cluster.errors import USER_ERROR_STATUS, UserError
from twostroke.cluster.settings import Settings
from twostroke.deploy.config import settings_from_mapping
from twostroke.deploy.role import Role, run_role

restarts_asked: queue.SimpleQueue[None] = queue.SimpleQueue()  # of a process that supervises others


def _follow_supervisor(lifeline: int) -> None:
    """However the supervisor ends, the pipe closes, and this process ends with all its ranks."""
    for line in open(lifeline, "rb", buffering=0):  # noqa: SIM115
        if line.strip() == b"restart":
            restarts_asked.put(None)
            continue
        already_sent = signal.SIGTERM in signal.sigpending()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        if not already_sent:
            signal.raise_signal(signal.SIGTERM)
    os.killpg(0, signal.SIGKILL)


def main(run: Callable[[Role, Settings], None]) -> None:
    status.attach(os.dup(1))
    os.dup2(2, 1)  # whatever a library prints belongs in the log
    with open(os.dup(0), "rb", buffering=0) as pipe:  # unbuffered, so that an early order to stop stays in the pipe
        line = pipe.readline()
    if not line:
        return
    order = json.loads(line)
    settings = settings_from_mapping(order["settings"])
    # Slurm signals all of a job's processes at once, but workers must serve on until the router has drained.
    signal.pthread_sigmask(signal.SIG_BLOCK if settings.slurm else signal.SIG_UNBLOCK, [signal.SIGTERM])
    threading.Thread(target=_follow_supervisor, args=(os.dup(0),), name="lifeline", daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    try:
        run(order["role"], settings)
    except UserError as error:
        status.report("failed", message=str(error))
        sys.exit(USER_ERROR_STATUS)


if __name__ == "__main__":
    main(run_role)
