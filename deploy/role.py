"""Runs one role in this process: by hand (`twostroke decode`), or as the child of a supervisor.

A supervisor sends the settings on standard input, where no process list shows their secrets, and keeps that pipe open
for as long as it lives. The child reports back on standard output.
"""

import dataclasses
import importlib
import json
import logging
import os
import signal
import sys
import threading
from typing import Literal

from twostroke.cluster import addresses, status
from twostroke.cluster.config import settings_from_mapping
from twostroke.cluster.errors import USER_ERROR_STATUS, UserError
from twostroke.cluster.settings import Settings

Role = Literal["router", "detokenizer", "prefill", "decode"]

DEFAULT_ROUTER_PORT = 8001
ENTRY_POINTS = {
    "router": "twostroke.router.main",
    "detokenizer": "twostroke.router.detokenizer_main",
    "prefill": "twostroke.prefill.worker",
    "decode": "twostroke.decode.worker",
}


def configure_logging(name: str, level: str) -> None:
    """Our own loggers at `level`; libraries' only from warnings up."""
    pattern = f"%(asctime)s {name.replace('%', '%%')} %(levelname)s %(message)s"
    logging.basicConfig(format=pattern, datefmt="%Y-%m-%d %H:%M:%S", level=logging.WARNING, force=True)
    logging.getLogger("twostroke").setLevel(level.upper())


def with_addresses(role: Role, settings: Settings) -> Settings:
    """Turn --advertise into an IP address of this host and --router into a full endpoint."""
    advertise = addresses.resolve_advertise(settings.advertise) if settings.advertise else None
    router = settings.router or addresses.join_host_port(advertise or "127.0.0.1", DEFAULT_ROUTER_PORT)
    if not router.startswith("ipc://"):
        host, port = addresses.split_endpoint(router)
        if port == 0 and role != "router":
            raise UserError(f"--router {router} needs the port that the router has bound")
        if host not in addresses.WILDCARDS:
            advertise = advertise or addresses.address_towards(host)
        router = f"tcp://{addresses.join_host_port(host, port)}"
    return dataclasses.replace(settings, advertise=advertise, router=router)


def run_role(role: Role, settings: Settings) -> None:
    configure_logging(settings.worker_id or role, settings.log_level)
    settings = with_addresses(role, settings)
    importlib.import_module(ENTRY_POINTS[role]).run(settings)


def _end_with_supervisor(lifeline: int) -> None:
    """However the supervisor ends, its pipe closes. The group includes a worker's tensor-parallel ranks."""
    while os.read(lifeline, 4096):
        pass
    os.killpg(0, signal.SIGKILL)


def _run_as_child() -> None:
    status.attach(os.dup(1))
    os.dup2(2, 1)  # whatever a library prints belongs in the log
    line = sys.stdin.readline()
    if not line:
        return
    threading.Thread(target=_end_with_supervisor, args=(os.dup(0),), name="lifeline", daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    order = json.loads(line)
    try:
        run_role(order["role"], settings_from_mapping(order["settings"]))
    except UserError as error:
        status.report("failed", message=str(error))
        sys.exit(USER_ERROR_STATUS)


if __name__ == "__main__":
    _run_as_child()
