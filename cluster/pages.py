"""The page, which is the unit in which KV is held, shared and moved, and the hash that names one in every process."""

import json
from array import array
from collections.abc import Sequence
from copy import copy
from hashlib import blake2b

from twostroke.cluster.messages import Fingerprint

PAGE_TOKENS = 16
HASH_BYTES = 16

PageKey = tuple[int, bytes]  # a cache group, and a page's hash


def pages_for(tokens: int, page_tokens: int = PAGE_TOKENS) -> int:
    return -(-tokens // page_tokens)


def hash_seed(fingerprint: Fingerprint) -> bytes:
    """Stands for all that decides a page's bits, apart from its tokens. The join check compares the same fields."""
    fields = json.dumps(fingerprint.required | fingerprint.advisory, sort_keys=True)
    return blake2b(fields.encode(), digest_size=HASH_BYTES).digest()


class PageHashes:
    """`values[i]` names the first i + 1 pages of one sequence, under one seed and salt."""

    __slots__ = ("_root", "values")

    def __init__(self, seed: bytes = b"", *salts: str) -> None:
        self._root = blake2b(json.dumps(salts).encode(), digest_size=HASH_BYTES, key=seed).digest()
        self.values: list[bytes] = []

    def prefix(self, end: int) -> "PageHashes":
        """Those of another sequence that has the same first `end` tokens."""
        other = copy(self)
        other.values = self.values[: end // PAGE_TOKENS]
        return other

    def extend(self, tokens: Sequence[int], end: int) -> list[bytes]:
        """Hash the whole pages within tokens[:end], and give all hashes so far."""
        values = self.values
        for start in range(len(values) * PAGE_TOKENS, end - PAGE_TOKENS + 1, PAGE_TOKENS):
            content = array("I", tokens[start : start + PAGE_TOKENS]).tobytes()
            values.append(blake2b((values[-1] if values else self._root) + content, digest_size=HASH_BYTES).digest())
        return values
