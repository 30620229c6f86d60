"""A KV link between GPUs of two hosts: a non-blocking NCCL communicator, which can be aborted at any point.

It follows "Fault Tolerance" in NCCL's guide, and calls the library that torch has loaded. torch's own process group
waits for such a communicator inside C++, under the lock that an abort needs, and takes a new stream for each.
"""

import ctypes
from collections.abc import Callable
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from functools import cache

import torch
from torch import Tensor

from twostroke.cluster.kv_transfer.rendezvous import RECEIVER, SENDER, MirroredStore

# So that the transfers of many links fit on the GPU at once, beside a step, in whatever order they were launched.
MOST_BLOCKS = 4
SUCCESS, IN_PROGRESS, UINT8, UNSET = 0, 7, 1, -(2**31)  # from nccl.h


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


class Config(ctypes.Structure):
    """`ncclConfig_t` as version 2.17 has it. Later versions go by `size`, and default the rest."""

    _fields_ = (
        ("size", c_size_t),
        ("magic", c_uint),
        ("version", c_uint),
        ("blocking", c_int),
        ("cgaClusterSize", c_int),
        ("minCTAs", c_int),
        ("maxCTAs", c_int),
        ("netName", c_char_p),
    )


@cache
def library() -> ctypes.CDLL:
    nccl = ctypes.CDLL("librccl.so.1" if torch.version.hip else "libnccl.so.2")
    nccl.ncclGetErrorString.restype = c_char_p
    nccl.ncclGetUniqueId.argtypes = (POINTER(UniqueId),)
    nccl.ncclCommInitRankConfig.argtypes = POINTER(c_void_p), c_int, UniqueId, c_int, POINTER(Config)
    nccl.ncclCommGetAsyncError.argtypes = c_void_p, POINTER(c_int)
    nccl.ncclSend.argtypes = nccl.ncclRecv.argtypes = c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p
    nccl.ncclCommAbort.argtypes = (c_void_p,)
    return nccl


class NcclGroup:
    """One thread makes every call, on its current device and stream. After an error, only `close` may follow."""

    name = "NCCL"

    def __init__(self, store: MirroredStore, rank: int, device: torch.device) -> None:
        self._store, self._rank, self._device, self._nccl = store, rank, device, library()
        self._stream = torch.cuda.current_stream(device)
        self._communicator = c_void_p()
        self._in_use: Tensor | None = None  # by a kernel, which after an error only the abort stops

    def send(self, payload: Tensor) -> None:
        self._connect()
        self._store.take("room")  # or the kernel would spin for as long as the receiver is busy
        self._move(self._nccl.ncclSend, payload, RECEIVER)

    def receive(self, size: int) -> Tensor:
        self._connect()
        payload = torch.empty(size, dtype=torch.uint8, device=self._device)
        self._store.tell("room")
        self._move(self._nccl.ncclRecv, payload, SENDER)
        return payload

    def close(self) -> None:
        """It can be slow: freeing waits for the GPU, and within a host for the peer's abort (NVIDIA/nccl#863)."""
        if self._communicator:
            self._nccl.ncclCommAbort(self._communicator)
        self._communicator, self._in_use = c_void_p(), None

    def _connect(self) -> None:
        if self._communicator:
            return
        if self._rank == SENDER:
            self._check(self._nccl.ncclGetUniqueId(byref(unique := UniqueId())))
            self._store.tell("nccl", bytes(unique))
        else:
            unique = UniqueId.from_buffer_copy(self._store.take("nccl"))
        config = Config(ctypes.sizeof(Config), 0xCAFEBEEF, 21700, 0, UNSET, UNSET, MOST_BLOCKS, None)
        self._check(self._nccl.ncclCommInitRankConfig(byref(self._communicator), 2, unique, self._rank, byref(config)))
        self._store.poll(self._finished)

    def _move(self, function: Callable[..., int], payload: Tensor, peer: int) -> None:
        self._in_use, stream = payload, self._stream.cuda_stream
        self._check(function(payload.data_ptr(), payload.numel(), UINT8, peer, self._communicator, stream))
        self._store.poll(self._finished)
        self._in_use = None

    def _finished(self) -> bool:
        """A call's kernel is on the stream only once the call is no longer in progress."""
        self._check(self._nccl.ncclCommGetAsyncError(self._communicator, byref(state := c_int())))
        self._check(state.value)
        return state.value == SUCCESS and self._stream.query()

    def _check(self, result: int) -> None:
        if result not in (SUCCESS, IN_PROGRESS):
            raise RuntimeError(f"NCCL: {self._nccl.ncclGetErrorString(result).decode()}")
