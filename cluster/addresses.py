"""Which of this host's addresses the other processes should use."""

import ipaddress
import socket

import psutil

from twostroke.cluster.errors import UserError
from twostroke.cluster.settings import Settings

DEFAULT_ROUTER = "tcp://127.0.0.1:0"
WILDCARDS = ("*", "0.0.0.0", "::")


def tcp_address(host: str, port: int) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def split_address(address: str) -> tuple[str, int]:
    """The host and port of `tcp://HOST:PORT`. The scheme may be left out; an IPv6 host stands in brackets."""
    host, _, port = address.strip().removeprefix("tcp://").rpartition(":")
    if not host or "/" in host or not port.isdecimal() or len(port) > 5 or int(port) > 65535:
        raise UserError(f"--router must look like tcp://HOST:PORT or ipc://PATH, not {address[:80]!r}")
    return host.strip("[]"), int(port)


def resolve_host(host: str) -> str:
    """A host name's numeric address, IPv4 if it has both kinds."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise UserError(f"cannot find the address of {host[:80]!r}: {error}") from None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def is_local(address: str) -> bool:
    """Whether a socket's address keeps its traffic on this host."""
    if address.startswith("ipc://"):
        return True
    host, _ = split_address(address)
    return host not in WILDCARDS and ipaddress.ip_address(resolve_host(host)).is_loopback


def own_host(settings: Settings) -> str:
    """The address that a member binds: `--advertise`, or else the one from which it reaches the router."""
    if settings.advertise:
        return advertised_host(settings.advertise)
    router = settings.router or DEFAULT_ROUTER
    if router.startswith("ipc://"):
        return "127.0.0.1"
    host = resolve_host(split_address(router)[0])
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((host, 9))  # asks the routing table; no packet leaves
            return str(probe.getsockname()[0])
    except OSError as error:
        raise UserError(f"no route to the router at {router}: {error.strerror}") from None


def advertised_host(choice: str) -> str:
    """Turn `--advertise`, which is an interface, a subnet, an address or a host name, into an address."""
    choice = choice.strip()
    interfaces = _interfaces()
    own = [address for addresses in interfaces.values() for address in addresses]
    if choice in interfaces:
        matches = interfaces[choice]
    elif "/" in choice:
        try:
            subnet = ipaddress.ip_network(choice, strict=False)
        except ValueError:
            raise UserError(f"--advertise {choice[:80]} is not a subnet such as 10.0.0.0/16") from None
        matches = [address for address in own if ipaddress.ip_address(address) in subnet]
    else:
        address = resolve_host(choice.strip("[]"))
        matches = [address] if address in own or ipaddress.ip_address(address).is_loopback else []
    if not matches:
        raise UserError(f"--advertise {choice[:80]} matches no address of this host, which has {', '.join(own)}")
    return matches[0]


def _interfaces() -> dict[str, list[str]]:
    """Each interface's addresses, IPv4 first. Link-local ones are left out: they mean nothing on another host."""
    return {
        name: [
            entry.address
            for family in (socket.AF_INET, socket.AF_INET6)
            for entry in entries
            if entry.family == family and "%" not in entry.address
        ]
        for name, entries in psutil.net_if_addrs().items()
    }
