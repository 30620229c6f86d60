"""A KV link between two GPU workers of one host: the receiver copies from a window of the sender's memory, by CUDA IPC.

No kernel waits for the other process, and only the sender writes. So a peer that dies or freezes costs one timeout.
"""

import logging
import secrets

import msgpack
import torch
from torch import Tensor

from twostroke.cluster.kv_transfer.rendezvous import SENDER, MirroredStore

log = logging.getLogger(__name__)

WINDOW_BYTES = 64 * 2**20  # a larger payload crosses in pieces
NO_COUNTER = b"/twostroke-no-counter"  # torch takes a counter that it can't find for that of a sender which has ended


class IpcGroup:
    name = "CUDA IPC"

    def __init__(self, store: MirroredStore, window: Tensor) -> None:
        self._store, self._window = store, window
        self._stream = torch.cuda.current_stream(window.device)

    def send(self, payload: Tensor) -> None:
        for piece in payload.split(len(self._window)):
            self._window[: len(piece)].copy_(piece)
            self._store.poll(self._stream.query)
            self._store.tell("filled")
            self._store.take("copied")
        self._store.tell("intact")

    def receive(self, size: int) -> Tensor:
        payload = torch.empty(size, dtype=torch.uint8, device=self._window.device)
        for piece in payload.split(len(self._window)):
            self._store.take("filled")
            piece.copy_(self._window[: len(piece)])
            self._store.poll(self._stream.query)
            self._store.tell("copied")
        self._store.take("intact")  # a sender that gave up meanwhile may have put the window to another use
        return payload

    def close(self) -> None:
        del self._window
        torch.cuda.ipc_collect()  # removes torch's file of counters from /dev/shm


def form_ipc_group(store: MirroredStore, rank: int, device: torch.device) -> IpcGroup | None:
    """None, at both ends, if the receiver can't read the window: its GPU may have no path to the sender's."""
    window = _offer(store, device) if rank == SENDER else _accept(store, device)
    return None if window is None else IpcGroup(store, window)


def _offer(store: MirroredStore, device: torch.device) -> Tensor | None:
    window, mark = torch.empty(WINDOW_BYTES, dtype=torch.uint8, device=device), list(secrets.token_bytes(16))
    window[: len(mark)].copy_(torch.tensor(mark, dtype=torch.uint8))
    try:
        shared = share(window)
    except RuntimeError as error:
        log.info("this GPU's memory can't be shared: %.200s", str(error))
        shared = None
    store.tell("window", msgpack.packb([mark, shared]))
    return window if store.take("readable") else None


def _accept(store: MirroredStore, device: torch.device) -> Tensor | None:
    mark, shared = msgpack.unpackb(store.take("window"))
    try:
        window = attach(device, *shared) if shared else None
    except RuntimeError as error:
        log.info("the other worker's GPU memory can't be read: %.200s", str(error))
        window = None
    readable = window is not None and window[: len(mark)].tolist() == mark
    store.tell("readable", b"yes" * readable)
    return window if readable else None


def share(window: Tensor) -> tuple[bytes, int, int]:
    """The handle of the allocation that holds `window`, and its size and offset there."""
    storage = window.untyped_storage()
    _, handle, size, offset, counter, index, _, _ = storage._share_cuda_()
    # torch would keep the memory until the receiver counts itself out, which one that is killed never does.
    torch.UntypedStorage._release_ipc_counter_cuda(counter, index)
    return handle, size, offset


def attach(device: torch.device, handle: bytes, size: int, offset: int) -> Tensor:
    """It is opened on our own GPU, since the sender's may be hidden from this process."""
    storage = torch.UntypedStorage._new_shared_cuda(device.index, handle, size, offset, NO_COUNTER, 0, b"", False)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)
