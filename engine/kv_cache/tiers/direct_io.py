"""Whole files, read and written past the system's file cache.

Filling that cache takes the cores from the steps, and pushes the mapped weights out of it.
"""

import errno
import fcntl
import mmap
import os
from collections.abc import Callable
from io import FileIO

import numpy as np

BLOCK = mmap.PAGESIZE  # to which direct I/O aligns addresses and sizes


def read(file: FileIO, size: int) -> bytes:
    buffer = _aligned(size)
    return buffer[: _move(file, file.readinto, buffer, size)].tobytes()


def write(file: FileIO, content: bytes) -> None:
    buffer = _aligned(len(content))
    buffer[: len(content)], buffer[len(content) :] = content, bytes(len(buffer) - len(content))
    _move(file, file.write, buffer, len(content))
    file.truncate(len(content))


def _aligned(size: int) -> memoryview:
    padded = -(-size // BLOCK) * BLOCK
    memory = np.empty(padded + BLOCK, np.uint8)
    return memory[-memory.ctypes.data % BLOCK :][:padded].data


def _move(file: FileIO, call: Callable[[memoryview], int], buffer: memoryview, size: int) -> int:
    """Gives the bytes moved. A file system may refuse direct I/O when it is asked for, or only when it is tried."""
    moved = 0
    for flags in (os.O_DIRECT, 0):
        try:
            fcntl.fcntl(file, fcntl.F_SETFL, flags)
            while moved < size and (count := call(buffer[moved:])):
                moved += count
            break
        except OSError as error:
            if error.errno != errno.EINVAL or not flags:
                raise
    return moved
