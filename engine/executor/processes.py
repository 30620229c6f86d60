"""The first rank's hold on the processes of the others. If one of them ends, so does the worker."""

import atexit
import contextlib
import logging
import os
import queue
import socket
import subprocess
import tempfile
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from twostroke.checkpoint.config import Checkpoint
from twostroke.cluster import status
from twostroke.cluster.errors import USER_ERROR_STATUS, UserError
from twostroke.cluster.kv_transfer.rendezvous import MirroredStore
from twostroke.cluster.messages import PROTOCOL
from twostroke.cluster.network import Network
from twostroke.cluster.settings import Settings
from twostroke.engine.distributed.collectives import Ranks
from twostroke.engine.distributed.groups import init_group
from twostroke.engine.executor import remote
from twostroke.engine.executor.messages import (
    Channel,
    RankMessage,
    Ready,
    ShardEvent,
    ShardResult,
    Start,
    StartFailed,
    Stop,
)
from twostroke.engine.loader.model_config import read_model_config
from twostroke.engine.loader.runner_loader import load_runner, uses_gpu
from twostroke.engine.runner.runner import Runner

log = logging.getLogger(__name__)

PARTING_SECONDS = 5


class RankProcesses(ABC):
    def __init__(self, settings: Settings) -> None:
        self.refusal: str | None = None  # why a rank could not start, when that is the user's to put right
        self.on_event: Callable[[int, ShardEvent], None] | None = None  # called from a reader's thread
        self.on_result: Callable[[int, ShardResult], None] | None = None  # likewise
        self.handlers: dict[type, Callable[[int, Any], None]] = {}  # likewise, by the type of message
        self.pids: list[int] = [0] * (settings.tp - 1)  # of the other ranks, each on its own host
        self._settings = settings
        self._closing = False
        self._channels: dict[int, Channel | remote.Line] = {}
        self._replies: dict[int, queue.SimpleQueue[Ready]] = {n: queue.SimpleQueue() for n in range(1, settings.tp)}
        atexit.register(self.close)

    @abstractmethod
    def start(self) -> contextlib.AbstractContextManager[dist.Store]:
        """Start the ranks. Gives the store through which they and this one form their groups."""

    def broadcast(self, message: RankMessage) -> None:
        for channel in self._channels.values():
            channel.send(message)

    def send(self, rank: int, message: RankMessage) -> None:
        self._channels[rank].send(message)

    def wait_until_ready(self) -> list[Ready]:
        replies = [replies.get() for replies in self._replies.values()]
        if self.refusal:
            raise UserError(self.refusal)
        return replies

    def close(self) -> None:
        self._closing = True
        atexit.unregister(self.close)
        self.broadcast(Stop())

    def _take(self, rank: int, message: remote.LineMessage) -> None:
        if handler := self.handlers.get(type(message)):
            handler(rank, message)
        elif isinstance(message, ShardEvent) and self.on_event:
            self.on_event(rank, message)
        elif isinstance(message, ShardResult) and self.on_result:
            self.on_result(rank, message)
        elif isinstance(message, Ready):
            self._replies[rank].put(message)
        elif isinstance(message, StartFailed):
            self._refuse(message.reason)

    def _refuse(self, reason: str) -> None:
        self.refusal = self.refusal or reason
        for replies in self._replies.values():
            replies.put(Ready())

    def _end_worker(self, cause: str) -> None:
        if not self._closing and not self.refusal:
            # The main thread may be waiting for that rank inside a collective, where nothing can wake it.
            log.error("%s, so this worker ends", cause)
            os._exit(1)


class LocalRanks(RankProcesses):
    """Children of this process, each at the end of a socket pair."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._processes: list[subprocess.Popen[bytes]] = []
        self._readers: list[threading.Thread] = []

    @contextlib.contextmanager
    def start(self) -> Iterator[dist.Store]:
        for rank in self._replies:
            self._spawn(rank)
        with tempfile.TemporaryDirectory(prefix="twostroke-ranks-") as folder:
            path = os.path.join(folder, "store")
            self.broadcast(Start(remote.dump_settings(self._settings), os.fsencode(path)))
            yield dist.FileStore(path, -1)

    def close(self) -> None:
        super().close()
        for process in self._processes:
            try:
                process.wait(PARTING_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
        for reader in self._readers:
            reader.join()

    def _spawn(self, rank: int) -> None:
        own, theirs = socket.socketpair()
        with theirs:
            command = [*remote.RANK_MAIN, str(rank), str(theirs.fileno())]
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
        self._processes.append(process)
        self.pids[rank - 1] = process.pid
        channel = self._channels[rank] = Channel(own.detach())
        self._readers.append(threading.Thread(target=self._read, args=(rank, channel, process), daemon=True))
        self._readers[-1].start()

    def _read(self, rank: int, channel: Channel, process: "subprocess.Popen[bytes]") -> None:
        for message in channel:
            self._take(rank, message)
        if not self._closing and not self.refusal:
            self._end_worker(f"rank {rank} ended with status {process.wait()}")


class SpanningRanks(RankProcesses):
    """An equal run of ranks on this host and on each of `rank_hosts`."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._network = Network(settings)
        self._store = MirroredStore(self._publish, settings.start_timeout)
        self._lines: list[remote.Line] = []
        self._hellos: queue.SimpleQueue[tuple[int, remote.Hello] | None] = queue.SimpleQueue()
        self.handlers[remote.Hello] = lambda rank, hello: self._hellos.put((rank, hello))
        self.handlers[remote.StoreEntry] = self._on_entry
        self.handlers[remote.Ended] = self._on_ended

    @contextlib.contextmanager
    def start(self) -> Iterator[dist.Store]:
        settings, each = self._settings, self._settings.local_ranks
        inbox = remote.Inbox(self._network)
        threading.Thread(target=self._read, args=(inbox,), name="ranks", daemon=True).start()
        for rank in range(1, each):
            threading.Thread(target=remote.keep_rank, args=(settings, rank, inbox.address), daemon=True).start()
        for index, address in enumerate(settings.rank_hosts, start=1):
            line = self._line(f"the rank host at {address}", address, settings.start_timeout)
            line.send(remote.StartRanks(PROTOCOL, index * each, each, inbox.address, remote.dump_settings(settings)))
        with status.phase("waiting for its other hosts"):
            self._connect(remote.describe_host(settings, 0))
        self.broadcast(Start(remote.dump_settings(settings)))
        yield self._store

    def close(self) -> None:
        super().close()
        for line in self._lines:
            line.close()

    def _connect(self, host: str) -> None:
        while len(self._channels) < len(self._replies):
            if (greeting := self._hellos.get()) is None:
                raise UserError(str(self.refusal))
            rank, hello = greeting
            if differing := remote.compare_hosts(host, hello.host):
                raise UserError(f"{self._name(rank)} and the first rank differ in their {differing}")
            self.pids[rank - 1] = hello.pid
            self._channels[rank] = self._line(self._name(rank), hello.address, remote.CONNECT_SECONDS)

    def _line(self, peer: str, address: str, connect_seconds: float) -> remote.Line:
        def on_lost(how: str) -> None:
            self._end_worker(f"{peer} {how}")

        self._lines.append(
            remote.Line(self._network, address, self._settings.heartbeat_timeout, on_lost, 0, connect_seconds)
        )
        return self._lines[-1]

    def _name(self, rank: int) -> str:
        host = rank // self._settings.local_ranks
        return f"rank {rank} at {self._settings.rank_hosts[host - 1]}" if host else f"rank {rank}"

    def _read(self, inbox: remote.Inbox) -> None:
        for rank, message in inbox:
            if isinstance(message, StartFailed):
                message = StartFailed(f"{self._name(rank)}: {message.reason}")
            self._take(rank, message)

    def _refuse(self, reason: str) -> None:
        super()._refuse(reason)
        self._hellos.put(None)
        self._store.abandon()

    def _on_ended(self, rank: int, ended: remote.Ended) -> None:
        if ended.status != USER_ERROR_STATUS:  # that rank has said why, on a line of its own
            self._end_worker(f"{self._name(rank)} ended with status {ended.status}")

    def _on_entry(self, _: int, entry: remote.StoreEntry) -> None:
        self._store.learn(entry.key, entry.value)
        self._publish(entry.key, entry.value)

    def _publish(self, key: str, value: bytes) -> None:
        for line in self._channels.values():
            assert isinstance(line, remote.Line)
            line.send(remote.StoreEntry(key, value))


def start_ranks(settings: Settings) -> tuple[Runner, Ranks, RankProcesses]:
    """Start the other ranks, and load the model on all of them."""
    read_model_config(settings, Checkpoint.open(settings.model, weights=settings.load_format != "dummy"))
    processes = SpanningRanks(settings) if settings.rank_hosts else LocalRanks(settings)
    try:
        on_gpu = uses_gpu(settings)
        with processes.start() as store:
            ranks = init_group(settings, 0, store, on_gpu)
        runner = load_runner(settings, ranks)
        processes.wait_until_ready()
    except BaseException as error:
        processes.close()
        if processes.refusal and isinstance(error, RuntimeError):  # a collective found that rank gone
            raise UserError(processes.refusal) from None
        raise
    return runner, ranks, processes
