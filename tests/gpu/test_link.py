"""Pages from one process's pool to another's, by each kind of link that the machine allows."""

import json
import logging
import os
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
import torch

from tests.cluster.links import collect
from tests.gpu.pairs import ON_GPU, make_kernels
from tests.support.clusters import wait_for
from twostroke.cluster.kv_transfer import process_group
from twostroke.cluster.kv_transfer.connector import Broken, Sent
from twostroke.cluster.kv_transfer.link import LinkConnector
from twostroke.cluster.messages import KVChunk
from twostroke.cluster.network import Network
from twostroke.cluster.settings import Settings

HEADS, SIZE = (64, 128) if ON_GPU else (2, 16)
PAGES = 200 if ON_GPU else 3  # on a GPU, more than the window of CUDA IPC holds
PAGE_BYTES = 2 * HEADS * 16 * SIZE * 2


def open_end(device, timeout=30):
    settings = Settings(transfer_timeout=timeout)
    process_group.confine_nccl("127.0.0.1")
    return LinkConnector(settings, Network(settings), device, lambda _: PAGES * PAGE_BYTES, 2**30, lambda: None)


def checksum(payload):
    return zlib.crc32(payload.cpu().numpy())


def receive(device, host):
    """The other process: it prints its address, then the checksum of each payload."""
    if host:
        process_group.socket.gethostname = lambda: host
    end = open_end(torch.device(device))
    print(json.dumps(end.addresses), flush=True)
    while True:
        for event in collect(end):
            print(checksum(event.payload), flush=True)


@pytest.mark.parametrize(
    ("device", "host", "kind"),
    [("cuda:0", "", "CUDA IPC"), ("cuda:0", "far", "Gloo"), ("cuda:1", "", "CUDA IPC|NCCL"), ("cuda:1", "far", "NCCL")]
    if ON_GPU
    else [("cpu", "", "")],
)
def test_pages_cross_beside_captures_until_the_receiver_is_killed(caplog, device, host, kind):
    if device == "cuda:1" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    caplog.set_level(logging.INFO)
    kernels = make_kernels(torch.float16)
    cache, steps = kernels.cache(PAGES, HEADS, SIZE), kernels.zeros(1, dtype=torch.int32)
    sender, chunk = open_end(kernels.device, timeout=10), KVChunk("r", 0, 0, 0, ())
    script = f"from tests.gpu.test_link import receive; receive({device!r}, {host!r})"
    options = {"cwd": Path(__file__).parents[2], "env": os.environ, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], **options) as receiver:
        try:
            peer = tuple(json.loads(receiver.stdout.readline()))
            held = torch.cuda.memory_allocated() if ON_GPU else 0
            kernels.graphs.eager = True
            for turn in range(2):
                if ON_GPU:
                    torch.cuda._sleep(10**8)  # the link must wait for the packing, which is still queued
                cache.normal_()
                payload = kernels.pack_pages([cache], list(reversed(range(PAGES)))).flatten()
                sender.save(peer, chunk, payload)
                for key in range(100):
                    kernels.replay((turn, key), lambda: kernels.call(lambda: steps.add_(1)))
                assert collect(sender) == [Sent(chunk, len(payload))]
                assert int(receiver.stdout.readline()) == checksum(payload)
        finally:
            receiver.kill()
    sender.save(peer, chunk, payload)
    del payload
    assert collect(sender) == [Broken(("r", 0))] and int(steps) == 200
    if ON_GPU:
        assert any(f"uses {name}" in caplog.text for name in kind.split("|")), caplog.text
        wait_for(lambda: torch.cuda.memory_allocated() < held + 2**20, "the link's memory to be freed", timeout=10)
