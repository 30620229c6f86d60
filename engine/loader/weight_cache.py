"""Keeps packed weights in files that every worker on a host maps, so that they share one copy and start fast.

A file is its tensors, then an index in JSON, then a `FOOTER`. Its name is a hash of all that decides its bytes.
"""

import contextlib
import fcntl
import functools
import hashlib
import json
import logging
import math
import mmap
import os
import shutil
import struct
import warnings
import zlib
from collections.abc import Callable, Iterable
from dataclasses import fields
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

import torch
from filelock import FileLock, Timeout
from torch import Tensor

from twostroke.cluster import status
from twostroke.cluster.files import cache_dir
from twostroke.cluster.memory import return_freed_memory
from twostroke.engine.models.weight_loader import Packed
from twostroke.kernels.interface import Matrix
from twostroke.kernels.quantized import Coding

log = logging.getLogger(__name__)

VERSION = 1
FOOTER = struct.Struct("<QII")  # where the index starts, VERSION, and the CRC-32 of all before the footer
ALIGNMENT = 64
SMALLEST_CHECKPOINT = 2**24  # bytes; a copy of less is not worth a file
SPARED_DISK = 2**30
LONGEST_WAIT = 900  # seconds, for a worker that is packing the same weights and may be frozen
# The code that turns a checkpoint's bytes into packed ones
SOURCES = ("checkpoint", "engine.models", "engine.drafts", "engine.loader", "engine.distributed", "kernels")

Built = TypeVar("Built")


class NoRoom(OSError):
    pass


def identify(files: Iterable[Path]) -> list[tuple[str, int, int, int]]:
    """Changes whenever one of the files does. Hashing their content would take as long as packing."""
    stats = [(str(path.resolve()), path.stat()) for path in files]
    return [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]


class WeightCache:
    def __init__(self, most_bytes: int) -> None:
        self._most_bytes, self._folder = most_bytes, cache_dir() / "weights"

    def build(self, key: object, build: Callable[[Packed], Built]) -> Built:
        """`build` takes its matrices from the mapping, and adds those that it had to pack. It may be called twice."""
        path = (
            self._folder / f"{hashlib.sha256(repr((VERSION, source_digest(), key)).encode()).hexdigest()[:32]}.weights"
        )
        if (packed := _mapped(path, quiet=True)) is not None:
            return build(packed)
        with contextlib.ExitStack() as held:
            try:
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                with status.phase("waiting for another worker to pack"):
                    held.enter_context(FileLock(path.with_suffix(".lock"), timeout=LONGEST_WAIT))
            except OSError as error:
                self._warn("another worker is still writing them" if isinstance(error, Timeout) else error)
                return build({})
            if (packed := _mapped(path)) is None:
                held.enter_context(status.phase("packing"))
                fresh: Packed = {}
                built = build(fresh)
                try:
                    self._write(path, fresh)
                except OSError as error:
                    self._warn(error)
                    return built
                if (packed := _mapped(path)) is None:  # evicted already
                    return built
                del built, fresh
                return_freed_memory()
        return build(packed)

    def largest_file(self) -> int:
        return max((size for _, size, _ in _sized(self._folder.glob("*.weights"))), default=0)

    def _warn(self, cause: object) -> None:
        log.warning("packed weights can't be kept in %s, so this worker holds its own copy: %s", self._folder, cause)

    def _write(self, path: Path, packed: Packed) -> None:
        placed: list[tuple[int, Tensor]] = []
        end = 0

        def place(tensor: Tensor | Matrix | Coding) -> object:
            nonlocal end
            if not isinstance(tensor, Tensor):
                return {field.name: getattr(tensor, field.name) for field in fields(tensor)}
            placed.append((end, tensor))
            end += -(-tensor.nbytes // ALIGNMENT) * ALIGNMENT
            return placed[-1][0], str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)

        index = json.dumps(packed, default=place).encode()
        size, partial = end + len(index) + FOOTER.size, path.with_suffix(".partial")
        path.unlink(missing_ok=True)
        partial.unlink(missing_ok=True)
        self._make_room(size)
        try:
            with partial.open("w+b") as file:
                os.posix_fallocate(file.fileno(), 0, size)  # or a full disk would be a SIGBUS
                # Written through a mapping, it is in huge pages where the file system allows.
                with mmap.mmap(file.fileno(), size) as region:
                    _ask_for_huge_pages(region)
                    for start, tensor in placed:
                        region[start : start + tensor.nbytes] = tensor.reshape(-1).view(torch.uint8).numpy().data
                    region[end : -FOOTER.size] = index
                    region[-FOOTER.size :] = FOOTER.pack(end, VERSION, _checksum(region))
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        log.info("packed %.2f GB of weights into %s", size / 1e9, path)

    def _make_room(self, size: int) -> None:
        """Drop the files that were mapped longest ago, and that no worker maps now."""
        if size > self._most_bytes:
            raise NoRoom(f"they take {size / 1e9:.2f} GB, which is more than --weight-cache-gb")
        for partial in self._folder.glob("*.partial"):
            with contextlib.suppress(Timeout), FileLock(partial.with_suffix(".lock"), timeout=0):
                partial.unlink(missing_ok=True)  # its writer was killed
        files = sorted(_sized(self._folder.glob("*.weights")))
        held = sum(length for _, length, _ in (*files, *_sized(self._folder.glob("*.partial"))))
        over, lacking = held + size - self._most_bytes, size + SPARED_DISK - shutil.disk_usage(self._folder).free
        dropped, freed = [], 0
        for _, length, file in files:
            if freed < max(over, lacking) and not _in_use(file):
                dropped.append(file)
                freed += length
        if freed < max(over, lacking):
            cause = "the disk is too full" if freed < lacking else "files in use leave too little of --weight-cache-gb"
            raise NoRoom(f"they take {size / 1e9:.2f} GB, and {cause}")
        for file in dropped:
            file.unlink(missing_ok=True)
            file.with_suffix(".lock").unlink(missing_ok=True)


def _in_use(path: Path) -> bool:
    try:
        with path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return False


def _sized(paths: Iterable[Path]) -> list[tuple[int, int, Path]]:
    found = []
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            stat = path.stat()
            found.append((stat.st_mtime_ns, stat.st_size, path))
    return found


def _mapped(path: Path, quiet: bool = False) -> Packed | None:
    """None if the file is missing or damaged."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH)  # it lasts as long as the mapping, and keeps the file from eviction
            region = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        _ask_for_huge_pages(region)
        start, version, checksum = FOOTER.unpack(region[-FOOTER.size :])
        if (version, checksum) != (VERSION, _checksum(region)):
            raise ValueError("its checksum is wrong")
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, struct.error) as error:
        if not quiet:
            log.warning("%s can't be used, and is made again: %s", path, error)
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    with warnings.catch_warnings(action="ignore"):  # torch has no read-only tensors
        whole = torch.frombuffer(region, dtype=torch.uint8)

    def member(value: Any) -> Any:
        if isinstance(value, list):
            first, dtype, shape = value[0], getattr(torch, value[1]), value[2]
            return whole[first : first + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)
        return Coding(**value) if isinstance(value, dict) else value

    index = json.loads(region[start : -FOOTER.size])
    return {name: Matrix(**{key: member(value) for key, value in entry.items()}) for name, entry in index.items()}


def _checksum(region: mmap.mmap) -> int:
    with memoryview(region) as view:
        return zlib.crc32(view[: -FOOTER.size])


def _ask_for_huge_pages(region: mmap.mmap) -> None:
    with contextlib.suppress(OSError):
        region.madvise(mmap.MADV_HUGEPAGE)


@functools.cache
def source_digest(packages: tuple[str, ...] = SOURCES) -> str:
    folders = [Path(import_module(f"twostroke.{name}").__path__[0]) for name in packages]
    # Unlike `rglob`, this follows links, of which a tree that runs without being installed is made.
    walked = (sorted(os.walk(folder, followlinks=True)) for folder in folders)
    files = [Path(at, name) for own in walked for at, _, names in own for name in sorted(names) if name.endswith(".py")]
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()
