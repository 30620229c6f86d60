"""Server-sent events, from bytes that may be split anywhere.

The libraries' parsers come with their own HTTP clients. httpx's takes over twice our CPU time for an event, which a
load generator would take from the server on the same cores.
"""

import codecs

MAX_EVENT_BYTES = 64 * 2**20


class EventParser:
    """Works on bytes, so a split character is whole again before anything decodes it."""

    def __init__(self) -> None:
        self._unfinished: list[bytes] = []
        self._after_cr = False
        self._first_line = True
        self._name = b""
        self._data: list[bytes] = []
        self._size = 0

    def feed(self, chunk: bytes) -> list[tuple[bytes, bytes]]:
        """Return (name, data) of each event that `chunk` completes. An unnamed event's name is empty."""
        if not chunk:
            return []
        if self._after_cr and chunk.startswith(b"\n"):
            chunk = chunk[1:]
        self._after_cr = chunk.endswith(b"\r")
        self._size += len(chunk)
        if self._size > MAX_EVENT_BYTES:
            raise ValueError(f"an event is larger than {MAX_EVENT_BYTES:,} bytes")
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")

        *lines, rest = chunk.split(b"\n")
        if lines and self._unfinished:
            lines[0] = b"".join([*self._unfinished, lines[0]])
            self._unfinished.clear()
        if rest:
            self._unfinished.append(rest)
        if lines and self._first_line:
            lines[0], self._first_line = lines[0].removeprefix(codecs.BOM_UTF8), False

        events = []
        for line in lines:
            if not line:
                if self._data:
                    events.append((self._name, b"\n".join(self._data)))
                self._name, self._data, self._size = b"", [], len(rest)
                continue
            field, _, value = line.partition(b":")
            if field == b"data":
                self._data.append(value.removeprefix(b" "))
            elif field == b"event":
                self._name = value.strip()
            elif field == b"error":  # llama.cpp's own field
                self._name, self._data = b"error", [value.strip()]
        return events
