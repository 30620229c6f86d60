"""How addresses are written, and how the router tells others where it listens."""

import contextlib
import json
from urllib.parse import urlsplit

from twostroke.cluster import files, status
from twostroke.cluster.errors import UserError

ADDRESS_FILE_VERSION = 1
WILDCARDS = ("0.0.0.0", "::", "*")


def join_host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_endpoint(endpoint: str) -> tuple[str, int]:
    """The host and port of `tcp://HOST:PORT`, or of `HOST:PORT`."""
    with contextlib.suppress(ValueError):
        parts = urlsplit(endpoint if "://" in endpoint else f"tcp://{endpoint}")
        if parts.scheme == "tcp" and parts.hostname and parts.port is not None:
            return parts.hostname, parts.port
    raise UserError(f"--router must be tcp://HOST:PORT, tcp://[IPv6]:PORT or ipc://PATH, not {endpoint[:120]!r}")


def http_url(host: str, port: int, advertise: str | None = None, tls: bool = False) -> str:
    """The URL at which a client reaches a server bound to `host`."""
    if host in WILDCARDS:
        reachable = advertise and (host == "::" or ":" not in advertise)
        host = advertise if advertise and reachable else "::1" if host == "::" else "127.0.0.1"
    return f"{'https' if tls else 'http'}://{join_host_port(host.strip('[]'), port)}"


def publish(
    address_file: str | None, host: str, port: int, router: str, advertise: str | None = None, tls: bool = False
) -> None:
    """Tell the launcher, and `address_file` if there is one, the HTTP port and ZMQ address that were really bound."""
    url = http_url(host, port, advertise, tls)
    if advertise and not router.startswith("ipc://"):
        router_host, router_port = split_endpoint(router)
        if router_host in WILDCARDS:
            router = f"tcp://{join_host_port(advertise, router_port)}"
    if address_file:
        files.write_text(address_file, json.dumps({"version": ADDRESS_FILE_VERSION, "url": url, "router": router}))
    status.report("bound", url=url, router=router)
