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
from typing import Any

from twostroke.cluster.errors import UserError
from twostroke.engine.executor.channel import Channel, Message

log = logging.getLogger(__name__)

FOLLOWER = "twostroke.engine.executor.rank_main"
PARTING_SECONDS = 5


class Crew:
    def __init__(self, size: int) -> None:
        self.refusal: str | None = None  # why a rank could not start, when that is the user's to put right
        self.on_event: Callable[[int, Message], None] | None = None  # called from a reader's thread
        self._closing = False
        self._processes: list[subprocess.Popen[bytes]] = []
        self._channels: list[Channel] = []
        self._replies: list[queue.SimpleQueue[Any]] = []
        self._readers: list[threading.Thread] = []
        atexit.register(self.close)
        for rank in range(1, size):
            self._spawn(rank)

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self._processes]

    def tell(self, *message: Any) -> None:
        for channel in self._channels:
            channel.send(*message)

    def tell_one(self, rank: int, *message: Any) -> None:
        self._channels[rank - 1].send(*message)

    def replies(self) -> list[Any]:
        """Wait for one from each of the other ranks."""
        replies = [replies.get() for replies in self._replies]
        if self.refusal:
            raise UserError(self.refusal)
        return replies

    def close(self) -> None:
        self._closing = True
        atexit.unregister(self.close)
        self.tell("stop")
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
            command = [sys.executable, "-P", "-m", FOLLOWER, str(rank), str(theirs.fileno())]
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
        self._processes.append(process)
        self._channels.append(Channel(own.detach()))
        self._replies.append(queue.SimpleQueue())
        self._readers.append(threading.Thread(target=self._read, args=(rank,), name=f"rank {rank}", daemon=True))
        self._readers[-1].start()

    def _read(self, rank: int) -> None:
        for name, *arguments in self._channels[rank - 1]:
            if name == "event" and self.on_event:
                self.on_event(rank, arguments)
            elif name == "reply":
                self._replies[rank - 1].put(arguments[0])
            elif name == "refusal":
                self.refusal = arguments[0]
                self._replies[rank - 1].put(None)
        if not self._closing and not self.refusal:
            # The main thread may be waiting for that rank inside a collective, where nothing can wake it.
            log.error("rank %d ended with status %s, so this worker ends", rank, self._processes[rank - 1].wait())
            os._exit(1)
