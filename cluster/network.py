"""Makes the ZMQ sockets, which leave loopback only under the cluster secret."""

import errno
import hashlib
import ipaddress
import random
from socket import AF_INET, SOCK_STREAM, getaddrinfo

import zmq
from zmq.utils import z85

from twostroke.cluster.addresses import WILDCARDS, join_host_port, split_endpoint
from twostroke.cluster.errors import UserError
from twostroke.cluster.settings import Settings
from twostroke.cluster.wire import Receiver, Socket

MAX_FRAME_BYTES = 2**30
QUEUED_FRAMES = 50_000  # for each peer; further ones are dropped, and recovered like any lost message


class AddressTaken(UserError):
    """It is in use, or (`foreign`) not of this host."""

    def __init__(self, message: str, foreign: bool = False) -> None:
        super().__init__(message)
        self.foreign = foreign


class Network(Receiver):
    """Makes one process's sockets. With a secret, all of them use CurveZMQ."""

    def __init__(self, settings: Settings) -> None:
        self.host = settings.advertise or "127.0.0.1"  # where this process listens for other members
        self._ports = settings.ports
        self._context: zmq.Context[Socket] = zmq.Context.instance()
        self._context.set(zmq.MAX_SOCKETS, self._context.get(zmq.SOCKET_LIMIT))
        self._private_key = _derive_key(settings.secret) if settings.secret else None

    def socket(self, kind: int) -> Socket:
        socket = self._context.socket(kind)
        socket.linger = 0
        socket.sndhwm = socket.rcvhwm = QUEUED_FRAMES
        socket.maxmsgsize = MAX_FRAME_BYTES
        socket.tcp_keepalive = 1
        socket.tcp_keepalive_idle = 60
        return socket

    def bind(self, socket: Socket, address: str | None = None) -> str:
        """Bind, and return the address that was got. Port 0 takes a free one, from `--port-range` if there is one."""
        address = address or _tcp(self.host, 0)
        self._require_secret(address)
        if self._private_key:
            socket.curve_server = True
            socket.curve_secretkey = self._private_key
        candidates = [address]
        if not address.startswith("ipc://"):
            host, port = split_endpoint(address)
            host = host if host in WILDCARDS else _resolve(host)
            socket.ipv6 = ":" in host
            ports = random.sample(self._ports, len(self._ports)) if self._ports and not port else [port]
            candidates = [_tcp(host, port) for port in ports]
        for candidate in candidates:
            try:
                socket.bind(candidate)
            except zmq.ZMQError as error:
                if error.errno != zmq.EADDRINUSE or len(candidates) == 1:
                    message = f"cannot listen on {candidate}: {zmq.strerror(error.errno or 0)}"
                    if error.errno in (zmq.EADDRINUSE, zmq.EADDRNOTAVAIL, errno.ENODEV):
                        raise AddressTaken(message, foreign=error.errno != zmq.EADDRINUSE) from None
                    raise UserError(message) from None
            else:
                return socket.getsockopt_string(zmq.LAST_ENDPOINT)
        raise UserError(f"cannot listen on {host}: all {len(candidates)} ports of --port-range are in use")

    def connect(self, socket: Socket, address: str) -> Socket:
        self._require_secret(address)
        if self._private_key:
            # The handshake proves that a client knows the server's public key, which never travels. That key comes
            # from the secret, so it is the credential, and the client's own pair can be any.
            socket.curve_serverkey = zmq.curve_public(self._private_key)
            socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
        if not address.startswith("ipc://"):
            host, port = split_endpoint(address)
            socket.ipv6 = ":" in _resolve(host)
            address = _tcp(host, port)
        try:
            socket.connect(address)
        except zmq.ZMQError as error:
            raise UserError(f"cannot connect to {address}: {zmq.strerror(error.errno or 0)}") from None
        return socket

    def _require_secret(self, address: str) -> None:
        if not self._private_key and not _is_local(address):
            raise UserError(
                f"{address} is not a loopback address, so it needs a cluster secret: "
                "set $TWOSTROKE_SECRET or --secret-file, the same on every host"
            )


def _derive_key(secret: str) -> bytes:
    # scrypt, so that a recorded handshake is slow to test guesses against.
    password = secret.encode(errors="surrogateescape")
    return z85.encode(hashlib.scrypt(password, salt=b"twostroke cluster", n=2**14, r=8, p=1, dklen=32))


def _tcp(host: str, port: int) -> str:
    return f"tcp://{join_host_port(host, port)}"


def _resolve(host: str) -> str:
    """A host's numeric address, IPv4 if it has both kinds."""
    try:
        found = getaddrinfo(host, None, type=SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise UserError(f"cannot find the address of {host[:80]!r}: {error}") from None
    return str(min(found, key=lambda entry: entry[0] != AF_INET)[4][0])


def _is_local(address: str) -> bool:
    if address.startswith("ipc://"):
        return True
    host, _ = split_endpoint(address)
    return host not in WILDCARDS and ipaddress.ip_address(_resolve(host)).is_loopback
