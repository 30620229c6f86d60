"""A recording of kernel calls, as rows of machine words that the thread team runs without Python."""

import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from twostroke.kernels.cpu.compiler import kernel_address

# A call's row: the kernel's address, its number of items, then its arguments.
ADDRESS, ITEMS, ARGUMENTS, WORDS = 0, 1, 2, 32

NO_FLOATS, NO_INTS = torch.empty(0, dtype=torch.float32), torch.empty(0, dtype=torch.int32)


class Call(NamedTuple):
    kernel: Callable[..., None]
    arguments: tuple[Any, ...]  # a NamedTuple of tensors, ints, bools, floats and static values
    items: int  # independent pieces of work
    scratch: int = 0  # bytes that each thread needs


@dataclass
class Stretch:
    """Calls that run back to back."""

    words: bytearray = field(default_factory=bytearray)
    scratch: int = 0
    _array: np.ndarray | None = None

    @property
    def calls(self) -> int:
        return len(self.words) // (8 * WORDS)

    @property
    def address(self) -> int:
        if self._array is None:
            self._array = np.frombuffer(self.words, np.int64)
            self._address: int = self._array.ctypes.data
        return self._address


def _kind_and_word(value: Any) -> tuple[Any, int | float]:
    if isinstance(value, Tensor):
        return value.dtype, value.data_ptr()
    return (type(value), value) if type(value) in (int, bool, float) else (value, 0)


class Tape:
    def __init__(self) -> None:
        self.parts: list[Stretch | Callable[[], None]] = []
        self._owners: list[object] = []  # whatever the recorded addresses point into

    def record(self, call: Call) -> None:
        kinds, values = zip(*map(_kind_and_word, call.arguments), strict=True)
        layout = "".join("d" if kind is float else "q" for kind in kinds)
        row = struct.pack(f"qq{layout}", kernel_address(call.kernel, type(call.arguments), kinds), call.items, *values)
        if len(row) > 8 * WORDS:
            raise ValueError(f"{call.kernel.__name__} has more than {WORDS - ARGUMENTS} arguments")
        self._append(row.ljust(8 * WORDS, b"\0"), call.scratch)
        self._owners.append(call.arguments)

    def extend(self, other: "Tape") -> None:
        for part in other.parts:
            if isinstance(part, Stretch):
                self._append(part.words, part.scratch)
            else:
                self.parts.append(part)
        self._owners.append(other._owners)

    def _append(self, words: bytes | bytearray, scratch: int) -> None:
        last = self.parts[-1] if self.parts else None
        if not isinstance(last, Stretch):
            last = Stretch()
            self.parts.append(last)
        last.words += words
        last.scratch = max(last.scratch, scratch)
