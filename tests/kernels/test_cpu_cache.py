"""A damaged entry of the kernel cache is made again."""

import numpy as np
import pytest
from numba import types

from twostroke.kernels.cpu import compiler


def triple(values):
    values[0] *= 3


def one_changed_bit(data):
    """Inside the machine code, where the file still parses."""
    at = max(data.find(b"\x7fELF"), 0) + 64
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


DAMAGE = {
    "empty": lambda data: b"",
    "cut short": lambda data: data[: len(data) // 2],
    "garbage": lambda data: bytes(byte ^ 0xA5 for byte in data),
    "one bit": one_changed_bit,
}


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Does what a new process would, checks the function, and tells whether it came from the cache."""
    monkeypatch.setattr(compiler, "cache_folder", lambda module: tmp_path)

    def start():
        compiled = compiler.compile_function.__wrapped__(triple, types.CPointer(types.int64))
        values = np.array([14], np.int64)
        compiled.ctypes(values.ctypes.data_as(compiled.ctypes.argtypes[0]))
        assert values[0] == 42
        return bool(compiled.cache_hits)

    return start


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_a_damaged_file_is_made_again(start, tmp_path, pattern, damage):
    assert [start(), start()] == [False, True]
    [path] = tmp_path.rglob(pattern)
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    assert [start(), start()] == [False, True]


def test_every_file_may_be_empty_as_after_a_power_cut(start, tmp_path):
    start()
    for path in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        path.write_bytes(b"")
    assert [start(), start()] == [False, True]
