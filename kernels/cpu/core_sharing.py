"""Lets workers on the same cores see each other, so that each uses them all alone and a share in company.

The board is a small shared file with a seat for each process, holding the time until which it is busy. A claim
expires by itself, so a worker that dies or freezes holds no core. Only speed depends on what the board says.
"""

import contextlib
import fcntl
import mmap
import os
import tempfile
import zlib
from pathlib import Path

import numpy as np

from twostroke.kernels.cpu.processor import allowed_cores

SEATS = 32
SIZE = 8 * SEATS


class CoreSharing:
    def __init__(self) -> None:
        self.seat, self._board = 0, mmap.mmap(-1, SIZE)  # a board of its own, if it finds no seat
        with contextlib.suppress(OSError):
            self._take_seat()
        self.address = np.frombuffer(self._board, np.int64).ctypes.data

    def _take_seat(self) -> None:
        cores = zlib.crc32(repr((os.uname().nodename, allowed_cores())).encode())
        path = Path(tempfile.gettempdir()) / f"twostroke-cores-{os.getuid()}-{cores:08x}"
        file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)  # stays open: it holds the seat's lock
        if os.fstat(file).st_uid != os.getuid():
            return
        os.ftruncate(file, SIZE)
        for seat in range(SEATS):
            with contextlib.suppress(BlockingIOError, PermissionError):
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 8, 8 * seat)
                self.seat, self._board = seat, mmap.mmap(file, SIZE)
                return
