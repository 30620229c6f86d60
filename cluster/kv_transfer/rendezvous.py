"""How the two ends of a KV link talk and wait. Every wait ends: at the timeout, or when the link is abandoned."""

import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch.distributed as dist

SENDER, RECEIVER = 0, 1  # ranks
POLL_SECONDS = 0.0002


class MirroredStore(dist.Store):
    """A rendezvous store for two, which tells the other end whatever is set.

    It travels over the cluster's own sockets, so unlike a TCPStore it opens no port that anyone could write to.
    """

    def __init__(self, publish: Callable[[str, bytes], None], timeout: float) -> None:
        super().__init__()
        self.abandoned = False
        self.seconds = timeout
        self._publish = publish
        self._values: dict[str, bytes] = {}
        self._changed = threading.Condition()

    def learn(self, key: str, value: bytes) -> None:
        with self._changed:
            self._values[key] = value
            self._changed.notify_all()

    def abandon(self) -> None:
        with self._changed:
            self.abandoned = True
            self._changed.notify_all()

    def tell(self, key: str, value: bytes = b"") -> None:
        """For the other end to `take`, after which the key may be told again."""
        self._publish(key, value)

    def take(self, key: str) -> bytes:
        self.wait([key])
        return self._values.pop(key)

    def poll(self, done: Callable[[], bool]) -> None:
        """Wait for what wakes nobody, such as work on a GPU."""
        deadline = time.monotonic() + self.seconds
        while not done():
            if self.abandoned or time.monotonic() > deadline:
                raise RuntimeError("the transfer did not finish")
            time.sleep(POLL_SECONDS)

    # What torch asks of a store

    def set(self, key: str, value: str | bytes) -> None:
        data = value.encode() if isinstance(value, str) else bytes(value)
        self.learn(key, data)
        self._publish(key, data)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._values[key]

    def clone(self) -> "MirroredStore":
        return self

    def check(self, keys: Sequence[str]) -> bool:
        return all(key in self._values for key in keys)

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.abandoned or self.check(keys), self.seconds)
        if not self.check(keys):
            raise RuntimeError("the other end of the link did not answer")
