"""Clients on bare sockets. They parse next to nothing, since they share the cores with what is measured."""

import contextlib
import math
import socket
import threading
import time
from urllib.parse import urlsplit

from tests.e2e.noisy_neighbours.cases import CHAT, HI, encoded
from tests.e2e.noisy_neighbours.cluster import LETTER

PATIENCE = 60  # seconds


class Sockets:
    """One client's connections."""

    def __init__(self, url):
        self._address = urlsplit(url).hostname, urlsplit(url).port
        self._open = []
        self.left = threading.Event()

    def send(self, data):
        connection = socket.create_connection(self._address, PATIENCE)
        self._open.append(connection)
        if self.left.is_set():
            self.hang_up()
        connection.sendall(data)
        return connection

    def post(self, path, data, missing=0):
        head = f"POST {path} HTTP/1.1\r\nHost: a\r\nConnection: close\r\nContent-Length: {len(data) + missing}\r\n\r\n"
        return self.send(head.encode() + data)

    def read(self, connection, statuses=(200,), seconds=math.inf, on_data=None):
        deadline, data = time.monotonic() + seconds, connection.recv(2**20)
        if not self.left.is_set() and (not data or int(data.split()[1]) not in statuses):
            raise ConnectionError(f"got {data[:12]} {(data + connection.recv(1000))[-300:]}")
        while data and time.monotonic() < deadline:
            if b'data: {"error"' in data:
                raise ConnectionError(f"a stream failed: {data[-300:]}")
            if on_data:
                on_data(data)
            data = connection.recv(2**20)
        connection.close()

    def wait(self, seconds):
        self.left.wait(seconds)

    def hang_up(self):
        self.left.set()
        for connection in self._open:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            connection.close()


class Client(threading.Thread):
    """Does `behaviour` in the background, and hangs up at its end or at that of the `with` block."""

    def __init__(self, url, behaviour):
        super().__init__()
        self.sockets, self.error, self._behaviour = Sockets(url), None, behaviour

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.sockets.hang_up()
        self.join()

    def run(self):
        try:
            self._behaviour(self.sockets)
        except OSError as error:
            self.error = None if self.sockets.left.is_set() else error
        self.sockets.hang_up()


class PlainStreams(Client):
    """One chat after another. The wait for a first token counts as a gap."""

    BODY = {"messages": HI, "stream": True, "max_tokens": 500, "logit_bias": {LETTER: 100}}  # noqa: RUF012

    def __init__(self, url):
        super().__init__(url, self._stream)
        self.events, self._heard_at = 0, time.monotonic()
        self.gaps = {"before a first token": 0.0, "within a stream": 0.0}
        self._where = "before a first token"

    def __exit__(self, *_):
        self._hear(b"")
        super().__exit__()

    def _stream(self, sockets):
        while not sockets.left.is_set():
            self._where = "before a first token"
            sockets.read(sockets.post(CHAT, encoded(self.BODY)), on_data=self._hear)

    def _hear(self, data):
        now = time.monotonic()
        self.gaps[self._where] = max(self.gaps[self._where], now - self._heard_at)
        self._heard_at = now
        self._where = "within a stream" if b"data: {" in data else self._where
        self.events += data.count(b"data: {")
