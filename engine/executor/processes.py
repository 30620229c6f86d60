"""The first rank's hold on the processes of the others. If one of them ends, so does the worker."""

import atexit
import logging
import os
import queue
import socket
import subprocess
import sys
import threading
from collections.abc import Callable

from twostroke.cluster.errors import UserError
from twostroke.engine.executor.messages import Channel, RankMessage, Ready, ShardEvent, StartFailed, Stop

log = logging.getLogger(__name__)

RANK_MAIN = "twostroke.engine.executor.rank_main"
PARTING_SECONDS = 5


class RankProcesses:
    def __init__(self, size: int) -> None:
        self.refusal: str | None = None  # why a rank could not start, when that is the user's to put right
        self.on_event: Callable[[int, ShardEvent], None] | None = None  # called from a reader's thread
        self._closing = False
        self._processes: list[subprocess.Popen[bytes]] = []
        self._channels: list[Channel] = []
        self._replies: list[queue.SimpleQueue[Ready]] = []
        self._readers: list[threading.Thread] = []
        atexit.register(self.close)
        for rank in range(1, size):
            self._spawn(rank)

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self._processes]

    def broadcast(self, message: RankMessage) -> None:
        for channel in self._channels:
            channel.send(message)

    def send(self, rank: int, message: RankMessage) -> None:
        self._channels[rank - 1].send(message)

    def wait_until_ready(self) -> list[Ready]:
        replies = [replies.get() for replies in self._replies]
        if self.refusal:
            raise UserError(self.refusal)
        return replies

    def close(self) -> None:
        self._closing = True
        atexit.unregister(self.close)
        self.broadcast(Stop())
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
            command = [sys.executable, "-P", "-m", RANK_MAIN, str(rank), str(theirs.fileno())]
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
        self._processes.append(process)
        self._channels.append(Channel(own.detach()))
        self._replies.append(queue.SimpleQueue())
        self._readers.append(threading.Thread(target=self._read, args=(rank,), name=f"rank {rank}", daemon=True))
        self._readers[-1].start()

    def _read(self, rank: int) -> None:
        for message in self._channels[rank - 1]:
            if isinstance(message, ShardEvent) and self.on_event:
                self.on_event(rank, message)
            elif isinstance(message, Ready):
                self._replies[rank - 1].put(message)
            elif isinstance(message, StartFailed):
                self.refusal = message.reason
                self._replies[rank - 1].put(Ready())
        if not self._closing and not self.refusal:
            # The main thread may be waiting for that rank inside a collective, where nothing can wake it.
            log.error("rank %d ended with status %s, so this worker ends", rank, self._processes[rank - 1].wait())
            os._exit(1)
