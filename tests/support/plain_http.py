"""Plain HTTP, for what the official clients hide or refuse to send."""

import http.client
import json
import socket
from typing import NamedTuple
from urllib.parse import urlsplit


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def events(self):
        return [line.removeprefix("data: ") for line in self.text.split("\n") if line.startswith("data: ")]


def connect(url, path, body=None, headers=None, method=None, small_window=False):
    """Send a request, and leave its response unread."""
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=170)
    if small_window:  # or the kernel would take in megabytes for a client that reads nothing
        connection.sock = socket.socket()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.sock.settimeout(connection.timeout)
        connection.sock.connect((connection.host, connection.port))
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    headers = {"Content-Type": "application/json"} | (headers or {})
    connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
    return connection


def finish(connection):
    try:
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read().decode())
    finally:
        connection.close()


def send(*arguments, **options):
    return finish(connect(*arguments, **options))
