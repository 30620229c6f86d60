"""The group of two under one KV link: CUDA IPC between GPUs of one host, NCCL between others, and Gloo for the rest."""

import os
import socket
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from twostroke.cluster.kv_transfer.ipc import IpcGroup, form_ipc_group
from twostroke.cluster.kv_transfer.nccl import NcclGroup
from twostroke.cluster.kv_transfer.rendezvous import RECEIVER, SENDER, MirroredStore

_idle_streams: defaultdict[torch.device, list["torch.cuda.Stream"]] = defaultdict(list)


class GlooGroup:
    """Moves payloads through host memory. Tensors on a GPU are staged."""

    name = "Gloo"

    def __init__(self, store: MirroredStore, rank: int, gloo_device: Any, device: torch.device) -> None:
        self._timeout = timedelta(seconds=store.seconds)
        self._device, self._staged = device, device.type == "cuda"
        options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        options._devices = [gloo_device]
        options._timeout = self._timeout
        options._threads = 1
        self._group: Any = dist.ProcessGroupGloo(store, rank, 2, options)  # type: ignore[call-overload]

    def send(self, payload: Tensor) -> None:
        if self._staged:
            payload = torch.empty(payload.shape, dtype=payload.dtype, pin_memory=True).copy_(payload)
        self._group.send([payload], RECEIVER, 0).wait(self._timeout)

    def receive(self, size: int) -> Tensor:
        payload = torch.empty(size, dtype=torch.uint8, pin_memory=self._staged)
        self._group.recv([payload], SENDER, 0).wait(self._timeout)
        return payload.to(self._device)

    def close(self) -> None:
        self._group = None  # closes the connection, which fails a send that waits at the other end


LinkGroup = GlooGroup | IpcGroup | NcclGroup


def form_group(store: MirroredStore, rank: int, gloo_device: Any, device: torch.device) -> LinkGroup:
    """Agree on a backend with the other end. NCCL refuses two ranks on one GPU."""
    host, gpu = location(device)
    store.tell("location", f"{host}/{gpu}".encode())
    other_host, _, other_gpu = store.take("location").decode().rpartition("/")
    if gpu and other_gpu:
        if host == other_host and (group := form_ipc_group(store, rank, device)):
            return group
        if gpu != other_gpu:
            return NcclGroup(store, rank, device)
    return GlooGroup(store, rank, gloo_device, device)


def location(device: torch.device) -> tuple[str, str]:
    """The host, and the physical GPU if there is one, whatever CUDA_VISIBLE_DEVICES calls it."""
    return socket.gethostname(), str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""


@contextmanager
def own_stream(device: torch.device) -> Iterator[None]:
    """Put this thread's work beside the steps. torch deals 32 streams in turn, so a link's goes to the next link."""
    if device.type != "cuda":
        yield
        return
    torch.cuda.set_device(device)
    try:
        stream = _idle_streams[device].pop()
    except IndexError:
        stream = torch.cuda.Stream(device)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        _idle_streams[device].append(stream)


def confine_nccl(host: str) -> None:
    """Left to itself, NCCL listens on the first interface that is not loopback. It reads this at its first use."""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == host for entry in entries):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")
            os.environ.setdefault("NCCL_SOCKET_FAMILY", "AF_INET6" if ":" in host else "AF_INET")
