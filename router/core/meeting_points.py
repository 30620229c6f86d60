"""The addresses of --router, at which processes find the cluster. Any router of an address's host may hold it."""

import fcntl
import secrets
from typing import IO

from twostroke.cluster.addresses import WILDCARDS, join_host_port, split_endpoint
from twostroke.cluster.errors import UserError
from twostroke.cluster.network import AddressTaken, Network
from twostroke.cluster.wire import Socket


class MeetingPoints:
    def __init__(self, addresses: tuple[str, ...], network: Network) -> None:
        self.others = list(addresses)  # that this router does not hold
        self._addresses = addresses
        self._network = network
        self._foreign: set[str] = set()  # of other hosts
        self._locks: list[IO[bytes]] = []

    def bind_own(self, socket: Socket) -> tuple[str, bool]:
        """Bind the first that is free here, or else any address. Returns what was bound, and whether it is listed."""
        for address in self._addresses:
            if bound := self._bind(socket, address):
                return bound, True
        if self._addresses and all(address.startswith("ipc://") for address in self._addresses):
            return self._network.bind(socket, f"{self._addresses[0]}-{secrets.token_hex(3)}"), False
        return self._network.bind(socket), False

    def take_vacant(self, socket: Socket) -> None:
        for address in [address for address in self.others if address not in self._foreign]:
            try:
                self._bind(socket, address)
            except UserError:
                self._foreign.add(address)

    def close(self) -> None:
        for lock in self._locks:
            lock.close()

    def _bind(self, socket: Socket, address: str) -> str | None:
        if address.startswith("ipc://") and not self._lock(address.removeprefix("ipc://")):
            return None
        try:
            bound = self._network.bind(socket, address)
        except AddressTaken as taken:
            if not _has_port(address):  # so nobody could be found there
                if len(self._addresses) == 1:
                    raise
                self.others.remove(address)
            elif taken.foreign:
                self._foreign.add(address)
            return None
        self.others.remove(address)
        return bound

    def _lock(self, path: str) -> bool:
        """ZMQ would take a path from a socket that still listens on it."""
        if path.startswith("@"):  # an abstract name is no file, and can't be taken so
            return True
        try:
            lock = open(f"{path}.lock", "ab")  # noqa: SIM115
        except OSError as error:
            raise UserError(f"cannot listen on ipc://{path}: {error.strerror}") from None
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.close()
            return False
        self._locks.append(lock)
        return True


def reachable(address: str, host: str) -> str:
    """An address that was bound on every interface, as others reach it at `host`."""
    if address.startswith("ipc://") or (parts := split_endpoint(address))[0] not in WILDCARDS:
        return address
    return f"tcp://{join_host_port(host, parts[1])}"


def _has_port(address: str) -> bool:
    return address.startswith("ipc://") or split_endpoint(address)[1] != 0
