"""Finds the address that a host advertises to the other hosts of a cluster."""

import contextlib
import ipaddress
import socket

import psutil

from twostroke.cluster.errors import UserError


def resolve_advertise(wanted: str) -> str:
    """This host's IP address, from an address, a subnet, an interface's name or a host name. IPv4 is preferred."""
    own = {
        ipaddress.ip_address(entry.address.partition("%")[0]): interface
        for interface, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6)
    }
    own = {address: name for address, name in own.items() if address.version == 4 or not address.is_link_local}
    matches = [address for address, interface in own.items() if interface == wanted]
    if not matches:
        try:
            networks = [ipaddress.ip_network(wanted.strip("[]"), strict=False)]
        except ValueError:
            networks = [ipaddress.ip_network(address) for address in _look_up(wanted)]
        matches = [address for address in own if any(address in network for network in networks)]
        # All of 127/8 is this host, though no interface lists it.
        matches = matches or [network[0] for network in networks if network.is_loopback and network.num_addresses == 1]
    if not matches:
        known = ", ".join(f"{address} ({interface})" for address, interface in own.items())
        raise UserError(f"--advertise {wanted} matches no address of this host, which has {known}")
    return str(min(matches, key=lambda address: address.version))


def fits_any_host(advertise: str | None) -> bool:
    """Whether --advertise is a subnet or an interface, which each host resolves to an address of its own."""
    return advertise is not None and ("/" in advertise or advertise in psutil.net_if_addrs())


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def address_towards(host: str) -> str | None:
    """The address from which this host reaches `host`; None if that is loopback. No packet is sent."""
    for peer in _look_up(host):
        if ipaddress.ip_address(peer).is_loopback:
            return None
        family = socket.AF_INET6 if ":" in peer else socket.AF_INET
        with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((peer, 9))
            return probe.getsockname()[0]
    raise UserError(f"this host has no route to {host}")


def _look_up(host: str) -> list[str]:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return [str(entry[4][0]) for entry in sorted(found, key=lambda entry: entry[0])]
