"""Triton's cache of compiled kernels, with checksums. Triton alone raises on a damaged file, or loads it as it is."""

import hashlib
from pathlib import Path
from typing import Any

from triton.runtime.cache import FileCacheManager


class CheckedCache(FileCacheManager):
    """A file that doesn't match its checksum is missing, so Triton makes it again."""

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        path = str(super().put(data, filename, binary))
        super().put(_checksum(path), f"{filename}.sha256")
        return path

    def has_file(self, filename: str) -> bool:
        path = Path(self.cache_dir, filename)
        try:
            return Path(f"{path}.sha256").read_bytes() == _checksum(path)
        except OSError:
            return False

    def get_group(self, filename: str) -> dict[str, str] | None:
        group = super().get_group(filename)
        return group if group and all(map(self.has_file, group)) else None


def _checksum(path: str | Path) -> bytes:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest().encode()
