"""The roles of a deployment, and how to run one in this process."""

import dataclasses
import importlib
import logging
from typing import Literal

from twostroke.cluster import addresses
from twostroke.cluster.errors import UserError
from twostroke.cluster.settings import Settings
from twostroke.deploy.advertise import address_towards, resolve_advertise
from twostroke.deploy.fit import check_fit
from twostroke.deploy.revisions import with_folders

Role = Literal["router", "detokenizer", "prefill", "decode", "ranks"]

WORKER_ROLES: tuple[Role, ...] = ("prefill", "decode")
DEFAULT_ROUTER_PORT = 8001
ADVERTISED = "advertised"  # as --host, from a launcher that can't know the address of a router's host
ENTRY_POINTS = {
    "router": "twostroke.router.main",
    "detokenizer": "twostroke.detokenizer.worker",
    "prefill": "twostroke.prefill.worker",
    "decode": "twostroke.decode.worker",
    "ranks": "twostroke.deploy.rank_host",
}


def worker_names(prefill: int, decode: int) -> list[tuple[Role, str]]:
    counts: dict[Role, int] = {"decode": decode, "prefill": prefill}
    return [(role, f"{role}-{index}") for role, count in counts.items() for index in range(count)]


def hosts_of_worker(settings: Settings, role: Role, gpus: int) -> int:
    """The fewest hosts that share a worker's ranks evenly. `gpus` are those of one host, or 0 if it has none."""
    tp = settings.layout(role).tp
    most = min(settings.ranks_per_host or tp, gpus or tp)
    return next(hosts for hosts in range(1, tp + 1) if tp % hosts == 0 and tp // hosts <= most)


def workers_on_node(settings: Settings, role: Role, gpus: int) -> int:
    """How many a Slurm node with that many GPUs runs."""
    room = min(gpus, settings.ranks_per_host or gpus) // settings.layout(role).tp
    return max(min(room, settings.workers_per_node or room), 1)


def numbered(role: Role, index: int) -> str:
    """The name of a router or a detokenizer."""
    return f"{role}-{index}" if index else role


def configure_logging(name: str, level: str) -> None:
    """Our own loggers at `level`; libraries' only from warnings up."""
    pattern = f"%(asctime)s {name.replace('%', '%%')} %(levelname)s %(message)s"
    logging.basicConfig(format=pattern, datefmt="%Y-%m-%d %H:%M:%S", level=logging.WARNING, force=True)
    logging.getLogger("twostroke").setLevel(level.upper())


def with_addresses(role: Role, settings: Settings) -> Settings:
    """Turn --advertise into an IP address of this host and --router into full endpoints."""
    advertise = resolve_advertise(settings.advertise) if settings.advertise else None
    routers = []
    for router in settings.router_addresses or [
        addresses.join_host_port(advertise or "127.0.0.1", DEFAULT_ROUTER_PORT)
    ]:
        if not router.startswith("ipc://"):
            host, port = addresses.split_endpoint(router)
            if port == 0 and role != "router":
                raise UserError(f"--router {router} needs the port that the router has bound")
            if host not in addresses.WILDCARDS:
                advertise = advertise or address_towards(host)
            router = f"tcp://{addresses.join_host_port(host, port)}"
        routers.append(router)
    host = (advertise or "127.0.0.1") if settings.host == ADVERTISED else settings.host
    return dataclasses.replace(settings, host=host, advertise=advertise, router=",".join(routers))


def run_role(role: Role, settings: Settings) -> None:
    configure_logging(settings.worker_id or role, settings.log_level)
    settings = with_addresses(role, settings)
    if role in WORKER_ROLES:
        settings = with_rank_hosts(settings.for_role(role))
        check_fit(with_folders(settings, weights=False), workers=1, gpus=settings.local_ranks)
    loads = role in (*WORKER_ROLES, "ranks")
    importlib.import_module(ENTRY_POINTS[role]).run(with_folders(settings, weights=loads, draft=loads))


def with_rank_hosts(settings: Settings) -> Settings:
    if settings.tp % (hosts := 1 + len(settings.rank_hosts)):
        raise UserError(
            f"--rank-hosts makes {hosts} hosts with this one, which cannot share {settings.tp} ranks evenly"
        )
    endpoints, advertise = [], settings.advertise
    for given in settings.rank_hosts:
        try:
            host, port = addresses.split_endpoint(given)
        except UserError:
            raise UserError(f"--rank-hosts takes HOST:PORT or [IPv6]:PORT, not {given[:120]!r}") from None
        endpoints.append(f"tcp://{addresses.join_host_port(host, port)}")
        advertise = advertise or address_towards(host)
    if len(set(endpoints)) < len(endpoints):
        raise UserError("--rank-hosts names a host twice, whose ranks would take the same GPUs")
    return dataclasses.replace(settings, rank_hosts=tuple(endpoints), advertise=advertise)
