"""Times a prompt's hand-off: packed, sent over a real link to another process on the same GPU, and unpacked."""

import subprocess
import sys
import threading
import time

import torch

from twostroke.cluster.errors import UserError
from twostroke.cluster.kv_transfer.connector import Sent
from twostroke.cluster.kv_transfer.link import LinkConnector
from twostroke.cluster.messages import KVChunk
from twostroke.cluster.network import Network
from twostroke.cluster.pages import pages_for
from twostroke.cluster.settings import Settings
from twostroke.engine.runner.plan import Executor
from twostroke.kernels.gpu.device import Device


def open_end(device: torch.device, size: int, woken: threading.Event) -> LinkConnector:
    settings = Settings()
    return LinkConnector(settings, Network(settings), device, lambda _: size, size, woken.set)


def time_handoff(executor: Executor, gpu: Device, tokens: int, runs: int) -> tuple[int, float]:
    """Its bytes, and its seconds with nothing overlapped. The unpacking is done here, where the pool is."""
    pages = [(0, list(range(1, pages_for(tokens) + 1)))]
    size, woken, times = len(executor.pack(pages, None)), threading.Event(), []
    sender = open_end(gpu.place, size, woken)
    command = [sys.executable, "-P", "-m", __name__, str(gpu.place), str(size)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as receiver:
        assert receiver.stdout
        peer = receiver.stdout.readline().strip()
        try:
            for _ in range(1 + runs):  # the first also forms the link
                gpu.wait()
                woken.clear()
                start, payload = time.perf_counter(), executor.pack(pages, None)
                sender.save((peer,), KVChunk("bench", 0, 0, tokens, ()), payload)
                woken.wait()
                if not isinstance(sender.poll()[0], Sent):
                    raise UserError("the KV link broke")
                executor.unpack(pages, None, payload)
                gpu.wait()
                times.append(time.perf_counter() - start)
        finally:
            sender.disconnect([peer])
            receiver.terminate()
    return size, min(times[1:])


def receive(device: torch.device, size: int) -> None:
    end = open_end(device, size, woken := threading.Event())
    print(*end.addresses, flush=True)
    while woken.wait():
        woken.clear()
        end.poll()


if __name__ == "__main__":
    receive(torch.device(sys.argv[1]), int(sys.argv[2]))
