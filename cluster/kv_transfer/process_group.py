"""The process group under one KV link: NCCL between two GPUs, and Gloo everywhere else."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

SENDER, RECEIVER = 0, 1  # ranks
POLL_SECONDS = 0.0002


class MirroredStore(dist.Store):
    """A rendezvous store for two, which tells the other end whatever is set.

    It travels over the cluster's own sockets, so unlike a TCPStore it opens no port that anyone could write to.
    """

    def __init__(self, publish: Callable[[str, bytes], None], timeout: float) -> None:
        super().__init__()
        self.abandoned = False
        self._publish = publish
        self._seconds = timeout
        self._values: dict[str, bytes] = {}
        self._changed = threading.Condition()

    def learn(self, key: str, value: bytes) -> None:
        with self._changed:
            self._values[key] = value
            self._changed.notify_all()

    def abandon(self) -> None:
        with self._changed:
            self.abandoned = True
            self._changed.notify_all()

    def set(self, key: str, value: str | bytes) -> None:
        data = value.encode() if isinstance(value, str) else bytes(value)
        self.learn(key, data)
        self._publish(key, data)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._values[key]

    def clone(self) -> "MirroredStore":
        return self

    def check(self, keys: Sequence[str]) -> bool:
        return all(key in self._values for key in keys)

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.abandoned or self.check(keys), self._seconds)
        if not self.check(keys):
            raise RuntimeError("the other end of the link did not answer")


class GlooGroup:
    """Moves payloads through host memory. Tensors on a GPU are staged, on a stream of the link's own."""

    def __init__(self, store: MirroredStore, rank: int, gloo_device: Any, device: torch.device, timeout: float) -> None:
        self._timeout = timedelta(seconds=timeout)
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._device = device
        options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        options._devices = [gloo_device]
        options._timeout = self._timeout
        options._threads = 1
        self._group: Any = dist.ProcessGroupGloo(store, rank, 2, options)  # type: ignore[call-overload]

    def send(self, payload: Tensor, ready: "torch.cuda.Event | None") -> None:
        if self._stream is not None and ready is not None:
            staged = torch.empty(payload.shape, dtype=payload.dtype, pin_memory=True)
            self._stream.wait_event(ready)
            with torch.cuda.stream(self._stream):
                payload = staged.copy_(payload)
        self._group.send([payload], RECEIVER, 0).wait(self._timeout)

    def receive(self, size: int) -> Tensor:
        staged = torch.empty(size, dtype=torch.uint8, pin_memory=self._stream is not None)
        self._group.recv([staged], SENDER, 0).wait(self._timeout)
        if self._stream is None:
            return staged
        with torch.cuda.stream(self._stream):
            return staged.to(self._device)

    def close(self) -> None:
        self._group = None  # closes the connection, which fails a send that waits at the other end


class NcclGroup:
    """Moves payloads from GPU to GPU, beside the compute stream. Only the link's thread waits for them."""

    def __init__(self, store: MirroredStore, rank: int, device: torch.device, timeout: float) -> None:
        # By default a watchdog thread ends the process on an NCCL error. This way there is none, and `wait` raises.
        os.environ["TORCH_NCCL_BLOCKING_WAIT"] = "1"
        os.environ.setdefault("TORCH_NCCL_DUMP_ON_TIMEOUT", "0")  # or a thread would poll the store, under the GIL
        torch.cuda.set_device(device)
        self._store = store
        self._device = device
        self._timeout = timeout
        self._stream = torch.cuda.Stream(device)
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = timedelta(seconds=timeout)
        self._group: Any = dist.ProcessGroupNCCL(store, rank, 2, options)

    def send(self, payload: Tensor, ready: "torch.cuda.Event | None") -> None:
        if ready is not None:
            self._stream.wait_event(ready)
        with torch.cuda.stream(self._stream):
            self._finish(self._group.send([payload], RECEIVER, 0))

    def receive(self, size: int) -> Tensor:
        with torch.cuda.stream(self._stream):
            staged = torch.empty(size, dtype=torch.uint8, device=self._device)
            self._finish(self._group.recv([staged], SENDER, 0))
        return staged

    def close(self) -> None:
        self._group.abort()

    def _finish(self, work: Any) -> None:
        deadline = time.monotonic() + self._timeout
        while not work.is_completed():
            if self._store.abandoned or time.monotonic() > deadline:
                raise RuntimeError("the transfer did not finish")
            time.sleep(POLL_SECONDS)
        work.wait()  # a failed transfer counts as completed too; this raises its error


LinkGroup = GlooGroup | NcclGroup


def form_group(store: MirroredStore, rank: int, gloo_device: Any, device: torch.device, timeout: float) -> LinkGroup:
    """Agree on a backend with the other end. NCCL refuses two ranks on one GPU."""
    own = gpu_identity(device)
    store.set(f"gpu/{rank}", own)
    other = store.get(f"gpu/{1 - rank}").decode()
    if own and other and own != other:
        return NcclGroup(store, rank, device, timeout)
    return GlooGroup(store, rank, gloo_device, device, timeout)


def gpu_identity(device: torch.device) -> str:
    """Names the physical GPU, whatever CUDA_VISIBLE_DEVICES calls it. Empty where NCCL can't be used."""
    if device.type != "cuda" or not dist.is_nccl_available():
        return ""
    return str(torch.cuda.get_device_properties(device).uuid)


def confine_nccl(host: str) -> None:
    """Left to itself, NCCL listens on the first interface that is not loopback. It reads this at its first use."""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == host for entry in entries):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")
            os.environ.setdefault("NCCL_SOCKET_FAMILY", "AF_INET6" if ":" in host else "AF_INET")
