"""The ranks of a worker that spans hosts: how they are started, and how they reach the first rank.

The first rank sends `StartRanks` to a rank host (`twostroke ranks`) on each of its other hosts. Every rank then has a
line to the first and one from it. A line is never mended: when one is lost, the processes at both of its ends exit.
"""

import contextlib
import dataclasses
import json
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import zmq
from zmq.utils.monitor import recv_monitor_message

from twostroke.checkpoint.config import Checkpoint
from twostroke.checkpoint.tensor_index import fingerprint
from twostroke.cluster.network import Network
from twostroke.cluster.settings import Settings
from twostroke.cluster.wire import Codec, MalformedFrame, Socket
from twostroke.engine.executor.messages import RankMessage
from twostroke.engine.loader.model_config import read_model_config

RANK_MAIN = [sys.executable, "-P", "-m", "twostroke.engine.executor.rank_main"]
CONNECT_SECONDS = 30.0  # for a peer that is known to be listening
POLL_SECONDS = 0.1


@dataclass(frozen=True, slots=True)
class StartRanks:
    protocol: int
    first: int
    count: int
    worker: str  # the address of the first rank's inbox
    settings: str  # see `dump_settings`


@dataclass(frozen=True, slots=True)
class Hello:
    """A rank's first message."""

    address: str  # of its inbox
    pid: int
    host: str  # see `describe_host`


@dataclass(frozen=True, slots=True)
class StoreEntry:
    """What one rank has set in the store through which all form their groups."""

    key: str
    value: bytes


@dataclass(frozen=True, slots=True)
class Ended:
    """From a rank's parent."""

    status: int


LineMessage = RankMessage | StartRanks | Hello | StoreEntry | Ended
_CODEC: Codec[LineMessage] = Codec(LineMessage)


class Line:
    """Sends to one `Inbox`, from any thread. `on_lost` is called once, with the reason, unless it was closed first."""

    def __init__(
        self,
        network: Network,
        address: str,
        timeout: float,
        on_lost: Callable[[str], None],
        sender: int = 0,
        connect_seconds: float = CONNECT_SECONDS,
    ) -> None:
        self._sender, self._sending = str(sender).encode(), threading.Lock()
        self._socket = network.socket(zmq.PUSH)
        self._socket.sndhwm = 0  # the ranks step together, so little can pile up
        # ZMQ's own thread answers these, so a rank that computes is alive, and one that is stopped or cut off is not.
        self._socket.heartbeat_ivl, self._socket.heartbeat_timeout = int(200 * timeout), int(1000 * timeout)
        events = self._socket.get_monitor_socket()
        network.connect(self._socket, address)
        watch = (events, on_lost, time.monotonic() + connect_seconds)
        threading.Thread(target=self._watch, args=watch, name=f"line to {address}", daemon=True).start()

    def send(self, message: LineMessage) -> None:
        frame = _CODEC.encode([message])
        with self._sending, contextlib.suppress(zmq.ZMQError):
            self._socket.send_multipart([self._sender, frame], zmq.NOBLOCK)

    def close(self) -> None:
        with self._sending:
            if not self._socket.closed:
                # An event for a monitor whose reader has gone would block ZMQ's thread, and all sockets, for good.
                self._socket.disable_monitor()
                self._socket.close(linger=1000)

    def _watch(self, events: Socket, on_lost: Callable[[str], None], deadline: float) -> None:
        reason, connected = None, False
        with events:
            while reason is None and not self._socket.closed:
                event = recv_monitor_message(events)["event"] if events.poll(1000) else None
                if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                    connected = True
                elif event == zmq.EVENT_DISCONNECTED:
                    reason = "is gone" if connected else "hung up; has it the same cluster secret?"
                elif not connected and time.monotonic() > deadline:
                    reason = "does not answer"
            was_closed = self._socket.closed
            self.close()  # or it would connect to whatever binds that port next
        if reason and not was_closed:
            on_lost(reason)


class Inbox:
    def __init__(self, network: Network, address: str | None = None) -> None:
        self._socket = network.socket(zmq.PULL)
        self._socket.rcvhwm = 0
        self.address = network.bind(self._socket, address)

    def receive(self, seconds: float | None = None) -> tuple[int, LineMessage] | None:
        """A message and the rank that it is from, or about. None if none came in time, or what came was none."""
        if seconds is None or self._socket.poll(int(1000 * seconds)):
            with contextlib.suppress(MalformedFrame, ValueError):
                sender, frame = self._socket.recv_multipart()
                (message,) = _CODEC.decode(frame)
                return int(sender), message
        return None

    def __iter__(self) -> Iterator[tuple[int, LineMessage]]:
        while True:
            if received := self.receive():
                yield received


def keep_rank(settings: Settings, rank: int, worker: str) -> int | None:
    """Run a rank on this host until it ends or its worker does, and tell the worker. None if the worker went first."""
    orphaned = threading.Event()
    line = Line(Network(settings), worker, settings.heartbeat_timeout, lambda _: orphaned.set(), rank)
    with subprocess.Popen([*RANK_MAIN, str(rank), worker], stdin=subprocess.PIPE, bufsize=0) as process:
        assert process.stdin
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(dump_settings(settings).encode() + b"\n")  # they hold the secret
        while process.poll() is None and not orphaned.wait(POLL_SECONDS):
            pass
        if (status := process.poll()) is None:
            process.kill()  # it may be stopped, and never notice
        else:
            line.send(Ended(status))
    line.close()
    return status


def describe_host(settings: Settings, rank: int) -> str:
    """The same on two hosts if they compute alike. Every rank repeats the routing and the sampling."""
    real = settings.load_format != "dummy"
    checkpoint = Checkpoint.open(settings.model, weights=real)
    config = read_model_config(settings, checkpoint)
    apart = real and config.draft is not None and config.draft.folder != checkpoint.folder
    parts = {
        "config": checkpoint.config,
        "weights": config.fingerprint,
        "draft": fingerprint(config.draft.folder) if apart and config.draft else config.draft_kind,
        "versions": " with ".join(f"{name} {version(name)}" for name in ("twostroke", "torch")),
        "arithmetic": _arithmetic(settings, checkpoint, rank),
    }
    return json.dumps(parts)


def _arithmetic(settings: Settings, checkpoint: Checkpoint, rank: int) -> str:
    """As in the join check, but before any weight is loaded. So int8 inputs count even if no GEMM will take them."""
    from twostroke.engine.loader.runner_loader import make_kernels  # a rank listens before it imports torch

    kernels = make_kernels(settings, checkpoint, rank)
    return kernels.arithmetic + "/int8 inputs" * kernels.int8_inputs


def compare_hosts(own: str, theirs: str) -> str:
    """The parts of their descriptions that differ, if any."""
    first, second = json.loads(own), json.loads(theirs)
    return " and ".join(
        f"{part} ({second.get(part)}, against {value})" if part in ("versions", "arithmetic") else part
        for part, value in first.items()
        if value != second.get(part)
    )


def dump_settings(settings: Settings) -> str:
    """JSON, which also carries paths and secrets that are not valid Unicode."""
    return json.dumps(dataclasses.asdict(settings))


def parse_settings(text: str | bytes) -> Settings:
    values: dict[str, Any] = json.loads(text)
    values.update({name: tuple(value) for name, value in values.items() if isinstance(value, list)})
    return Settings(**values)
