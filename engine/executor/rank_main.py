"""The process of a rank other than the first: `python -m twostroke.engine.executor.rank_main RANK FIRST`.

FIRST is a descriptor of the socket pair to the first rank. In a worker that spans hosts it is that rank's address, and
this host's settings come on standard input.
"""

import logging
import os
import queue
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterable
from typing import TYPE_CHECKING

from twostroke.cluster.errors import USER_ERROR_STATUS, UserError
from twostroke.cluster.network import Network
from twostroke.cluster.settings import Settings
from twostroke.engine.executor import remote
from twostroke.engine.executor.messages import Channel, RankMessage, Ready, Start, StartFailed, Stop

if TYPE_CHECKING:
    import torch.distributed as dist

LAST_WORD_SECONDS = 0.5


class Rank:
    def __init__(self, rank: int, first: str) -> None:
        self._rank = rank
        self._calls: queue.SimpleQueue[RankMessage] = queue.SimpleQueue()
        self._entries: queue.SimpleQueue[remote.StoreEntry] = queue.SimpleQueue()
        self._own: Settings | None = None
        self._channel: Channel | remote.Line
        if first.isdecimal():
            self._channel = Channel(int(first))
            self._listen(self._channel)
        else:
            self._own = remote.parse_settings(sys.stdin.readline())
            self._channel = remote.Line(Network(self._own), first, self._own.heartbeat_timeout, _exit, rank)

    def run(self) -> None:
        try:
            self._serve()
        except UserError as error:
            self._channel.send(StartFailed(str(error)))
            if self._own:
                time.sleep(LAST_WORD_SECONDS)  # ZMQ's thread sends it
            os._exit(USER_ERROR_STATUS)
        except BaseException:
            time.sleep(LAST_WORD_SECONDS)  # a collective also fails when the first rank dies, which needs no traceback
            traceback.print_exc()
            os._exit(1)

    def _serve(self) -> None:
        if self._own and isinstance(self._channel, remote.Line):
            inbox = remote.Inbox(Network(self._own))
            self._listen(message for _, message in inbox)
            self._channel.send(remote.Hello(inbox.address, os.getpid(), remote.describe_host(self._own, self._rank)))
        start = self._calls.get()
        assert isinstance(start, Start)
        settings = self._own or remote.parse_settings(start.settings)
        logging.basicConfig(format=f"{settings.worker_id or 'worker'} rank {self._rank}: %(message)s")
        # torch is slow to import, so the listener starts first.
        from twostroke.engine.distributed.groups import init_group
        from twostroke.engine.executor.rank_worker import RankWorker
        from twostroke.engine.loader.runner_loader import uses_gpu

        store = self._open_store(settings, start)  # a store written in Python lives only while it is held
        worker = RankWorker(settings, init_group(settings, self._rank, store, uses_gpu(settings)), self._channel)
        self._channel.send(Ready())
        while True:
            worker.handle(self._calls.get())

    def _open_store(self, settings: Settings, start: Start) -> "dist.Store":
        import torch.distributed as dist

        from twostroke.cluster.kv_transfer.rendezvous import MirroredStore

        if isinstance(line := self._channel, Channel):
            return dist.FileStore(os.fsdecode(start.store), -1)
        store = MirroredStore(lambda key, value: line.send(remote.StoreEntry(key, value)), settings.start_timeout)

        def mirror() -> None:
            while entry := self._entries.get():
                store.learn(entry.key, entry.value)

        threading.Thread(target=mirror, name="store", daemon=True).start()
        return store

    def _listen(self, messages: Iterable[remote.LineMessage]) -> None:
        """Ends the process when the first rank says so or dies, whatever the main thread is waiting for."""

        def listen() -> None:
            for message in messages:
                if isinstance(message, Stop):
                    break
                if isinstance(message, remote.StoreEntry):
                    self._entries.put(message)
                elif isinstance(message, RankMessage):
                    self._calls.put(message)
            _exit()

        threading.Thread(target=listen, name="first rank", daemon=True).start()


def _exit(_: str = "") -> None:
    os._exit(0)


if __name__ == "__main__":
    # These reach a whole process group, and a worker that drains still needs its ranks. They end when it does.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    Rank(int(sys.argv[1]), sys.argv[2]).run()
