"""The process of a rank other than the first: `python -m twostroke.engine.executor.rank_main RANK DESCRIPTOR`."""

import json
import logging
import os
import queue
import signal
import sys
import threading
import time
import traceback

from twostroke.cluster.errors import USER_ERROR_STATUS, UserError
from twostroke.cluster.settings import Settings
from twostroke.engine.executor.messages import Channel, RankMessage, Ready, Start, StartFailed, Stop

LAST_WORD_SECONDS = 0.5


def main(rank: int, descriptor: int) -> None:
    # These reach a whole process group, and a worker that drains still needs its ranks. They end when it does.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    channel = Channel(descriptor)
    inbox: queue.SimpleQueue[RankMessage] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(channel, inbox), name="first rank", daemon=True).start()
    start = inbox.get()
    assert isinstance(start, Start)
    values = json.loads(start.settings)
    values.update({name: tuple(value) for name, value in values.items() if isinstance(value, list)})
    settings = Settings(**values)
    logging.basicConfig(format=f"{settings.worker_id or 'worker'} rank {rank}: %(message)s")
    try:
        # torch is slow to import, so the listener starts first.
        from twostroke.engine.executor.rank_worker import RankWorker

        worker = RankWorker(settings, rank, os.fsdecode(start.store), channel)
        channel.send(Ready())
        while True:
            worker.handle(inbox.get())
    except UserError as error:
        channel.send(StartFailed(str(error)))
        os._exit(USER_ERROR_STATUS)
    except BaseException:
        time.sleep(LAST_WORD_SECONDS)  # a collective also fails when the first rank dies, and that needs no traceback
        traceback.print_exc()
        os._exit(1)


def _listen(channel: Channel, inbox: "queue.SimpleQueue[RankMessage]") -> None:
    """Ends the process when the first rank says so or dies, whatever the main thread is waiting for."""
    for message in channel:
        if isinstance(message, Stop):
            break
        inbox.put(message)
    os._exit(0)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
