"""Plain HTTP, for what the official clients hide or refuse to send."""

import http.client
import json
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


def connect(url, path, body=None, headers=None, method=None):
    """Send a request, and leave its response unread."""
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=170)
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
