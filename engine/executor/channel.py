"""JSON messages between the first rank and another, over a socket pair that only those two hold."""

import json
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

Message = list[Any]  # a name, then arguments


class Channel:
    def __init__(self, descriptor: int) -> None:
        self._connection = Connection(descriptor)
        self._sending = threading.Lock()

    def send(self, *message: Any) -> None:
        """A message to a rank that has gone is dropped: the thread that reads from it deals with that."""
        data = json.dumps(message, separators=(",", ":")).encode()
        with self._sending:
            try:
                self._connection.send_bytes(data)
            except OSError:
                return

    def __iter__(self) -> Iterator[Message]:
        """Ends when the other process does."""
        while True:
            try:
                yield json.loads(self._connection.recv_bytes())
            except (EOFError, OSError):
                return
