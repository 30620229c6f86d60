"""Pages as the entries of one tier.

An entry is named `NAMESPACE-GROUP-HASH`. It holds a header, then one whole page. The header has the
format's version and a CRC-32 of the name and the page, so an entry under another's name is damaged too.
"""

import struct
import zlib
from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from twostroke.cluster.kv_transfer.tier_orders import TierOrder, TierResult
from twostroke.cluster.pages import PageKey
from twostroke.engine.kv_cache.tiers.base import Entry, Tier, Writing

VERSION = 1
MAGIC = b"2sKV"
HEADER = struct.Struct("<4sII")  # MAGIC, VERSION, and the checksum

Download = Callable[[], np.ndarray]  # waits until a payload is in the host's memory


class Entries:
    def __init__(self, tier: Tier, namespace: str, page_bytes: Sequence[int], *, pinned: bool) -> None:
        """`page_bytes` are by cache group."""
        self.tier, self._namespace, self._page_bytes, self._pinned = tier, namespace, page_bytes, pinned

    def carry_out(self, order: TierOrder, download: Download | None) -> tuple[TierResult, Tensor | None]:
        """It may take long, but raises nothing."""
        result, done, payload = TierResult(order.writes, [False] * len(order.keys)), Writing(), None
        names = [f"{self._namespace}-{group}-{page_hash.hex()}" for group, page_hash in order.keys]
        try:
            if order.kind == "look up":
                result.found = self.tier.touch(names, order.stamps)
            elif order.kind == "load":
                payload = self._load(names, order.keys, result)
            elif order.kind == "save":
                assert download is not None
                pages = zip(names, order.stamps, self._split(order.keys, download()), strict=True)
                entries = [Entry(name, stamp, _header(name, page) + page.data) for name, stamp, page in pages]
                self.tier.write(entries, done)
            elif order.kind == "measure":
                self.tier.write([], done)
            else:
                self.tier.clear(f"{self._namespace}-", done)
        except Exception as error:  # disks, sockets and the allocator each have their own
            # Not its text, which may quote a part of the store's URL.
            result.error = (error.strerror if isinstance(error, OSError) else None) or type(error).__name__
        result.size += done.size
        result.evictions, result.held_bytes = done.evictions, done.held_bytes
        result.evicted = [(int(name.split("-")[1]), bytes.fromhex(name.rpartition("-")[2])) for name in done.evicted]
        return result, payload

    def _load(self, names: list[str], keys: Sequence[PageKey], result: TierResult) -> Tensor:
        size, damaged = sum(self._page_bytes[group] for group, _ in keys), []
        payload = torch.empty(size, dtype=torch.uint8, pin_memory=self._pinned)
        contents = zip(names, self._split(keys, payload.numpy()), self.tier.read(names), strict=True)
        for index, (name, page, content) in enumerate(contents):
            stored = np.frombuffer(content or b"", np.uint8)[HEADER.size :]
            if content and len(stored) == len(page) and content[: HEADER.size] == _header(name, stored):
                page[:], result.found[index] = stored, True
                result.size += len(content)
            else:
                page[:] = 0
                damaged += [] if content is None else [name]
        if damaged:
            result.damaged = len(damaged)
            self.tier.remove(damaged)  # so that they are written again
        return payload

    def _split(self, keys: Sequence[PageKey], payload: np.ndarray) -> list[np.ndarray]:
        return np.split(payload, list(accumulate(self._page_bytes[group] for group, _ in keys[:-1])))


def _header(name: str, page: np.ndarray) -> bytes:
    return HEADER.pack(MAGIC, VERSION, zlib.crc32(page.data, zlib.crc32(name.encode())))
