"""The roles of a deployment, and how to run one in this process."""

import dataclasses
import importlib
import logging
from typing import Literal

from twostroke.cluster import addresses
from twostroke.cluster.errors import UserError
from twostroke.cluster.settings import Settings
from twostroke.deploy.advertise import address_towards, resolve_advertise

Role = Literal["router", "detokenizer", "prefill", "decode"]

DEFAULT_ROUTER_PORT = 8001
ENTRY_POINTS = {
    "router": "twostroke.router.main",
    "detokenizer": "twostroke.detokenizer.worker",
    "prefill": "twostroke.prefill.worker",
    "decode": "twostroke.decode.worker",
}


def worker_names(prefill: int, decode: int) -> list[tuple[Role, str]]:
    counts: dict[Role, int] = {"decode": decode, "prefill": prefill}
    return [(role, f"{role}-{index}") for role, count in counts.items() for index in range(count)]


def configure_logging(name: str, level: str) -> None:
    """Our own loggers at `level`; libraries' only from warnings up."""
    pattern = f"%(asctime)s {name.replace('%', '%%')} %(levelname)s %(message)s"
    logging.basicConfig(format=pattern, datefmt="%Y-%m-%d %H:%M:%S", level=logging.WARNING, force=True)
    logging.getLogger("twostroke").setLevel(level.upper())


def with_addresses(role: Role, settings: Settings) -> Settings:
    """Turn --advertise into an IP address of this host and --router into a full endpoint."""
    advertise = resolve_advertise(settings.advertise) if settings.advertise else None
    router = settings.router or addresses.join_host_port(advertise or "127.0.0.1", DEFAULT_ROUTER_PORT)
    if not router.startswith("ipc://"):
        host, port = addresses.split_endpoint(router)
        if port == 0 and role != "router":
            raise UserError(f"--router {router} needs the port that the router has bound")
        if host not in addresses.WILDCARDS:
            advertise = advertise or address_towards(host)
        router = f"tcp://{addresses.join_host_port(host, port)}"
    return dataclasses.replace(settings, advertise=advertise, router=router)


def run_role(role: Role, settings: Settings) -> None:
    configure_logging(settings.worker_id or role, settings.log_level)
    settings = with_addresses(role, settings)
    importlib.import_module(ENTRY_POINTS[role]).run(settings)
