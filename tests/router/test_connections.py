"""What a client can do to its connection, below the API."""

import contextlib
import gc
import json
import re
import shutil
import socket
import subprocess
from http.client import IncompleteRead
from urllib.parse import urlsplit

import anthropic
import pytest

from tests.support.clusters import wait_for
from tests.support.plain_http import connect, finish, send
from tests.support.scripted import KEEP_ALIVE, scripted_router
from twostroke.router.api import limits
from twostroke.router.api.connection import HttpConnection

TEXT = "/v1/completions"
HI = {"model": "scripted", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9}
GET = b"GET /v1/models HTTP/1.1\r\nHost: a\r\n"
LAST = GET + b"Connection: close\r\n\r\n"
UPGRADE = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"


@pytest.fixture(autouse=True)
def usual_script(scripted):
    scripted.script = ["Hello"]


def post(body, headers=b""):
    data = json.dumps(body).encode()
    return b"POST /v1/completions HTTP/1.1\r\nHost: a\r\n%sContent-Length: %d\r\n\r\n%s" % (headers, len(data), data)


def opened(server):
    connection = socket.create_connection(("127.0.0.1", urlsplit(server.url).port), timeout=60)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def exchange(server, *pieces):
    """All that comes back until the server closes the connection."""
    received = b""
    with opened(server) as connection:
        try:
            for piece in pieces:
                connection.sendall(piece)
            while data := connection.recv(2**16):
                received += data
        except ConnectionError:
            received += b"<reset>"
    return received


def statuses(received):
    return [int(status) for status in re.findall(rb"HTTP/1\.1 (\d+)", received)]


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
@pytest.mark.parametrize("options", [[], ["-H", "Transfer-Encoding: chunked"], ["-H", "Expect: 100-continue"]])
@pytest.mark.parametrize("padding", [0, 2**21])
def test_curl_offers_http2_and_is_answered_over_http1(scripted, options, padding):
    command = ["curl", "-sv", "--noproxy", "*", "--http2", *options, "--data-binary", "@-", *[scripted.url + TEXT] * 2]
    body = json.dumps({"prompt": "a", "user": "a" * padding})
    result = subprocess.run(command, input=body, capture_output=True, text=True, check=True, timeout=60)
    assert "> Upgrade: h2c" in result.stderr
    assert result.stderr.count("< HTTP/1.1 200") == result.stdout.count('"text":"Hello"') == 2


@pytest.mark.parametrize("size", [1, 7, 10_000])
def test_offers_to_upgrade_are_declined_however_they_are_cut(scripted, size):
    data = post({"prompt": "a"}, UPGRADE) + GET + UPGRADE + b"\r\n" + post({"prompt": "b"}, UPGRADE) + LAST
    received = exchange(scripted, *(data[start : start + size] for start in range(0, len(data), size)))
    assert statuses(received) == [200] * 4 and received.count(b'"text":"Hello"') == 2


@pytest.mark.parametrize(
    "data", [b"CONNECT a:1 HTTP/1.1\r\n\r\n", b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", b"\x16\x03\x01"]
)
def test_other_protocols_are_refused(scripted, data):
    assert statuses(exchange(scripted, data)) == [400]


def test_a_head_is_limited_whether_or_not_it_ends(scripted):
    def with_header(size):
        return exchange(scripted, GET + b"Cookie: " + b"a" * size + b"\r\nConnection: close\r\n\r\n")

    assert statuses(with_header(limits.HEAD_BYTES - 100)) == [200]
    assert b"larger than the limit of 262,144 bytes" in with_header(limits.HEAD_BYTES)
    trailers = b"POST /tokenize HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\n{\r\n0\r\n"
    for start, endless in ((b"GET /", b"a"), (GET, b"a: b\r\n"), (GET + b"a: ", b"b"), (trailers, b"a: b\r\n")):
        assert exchange(scripted, start, *[endless * 2**20] * 64).endswith(b"<reset>")


def test_a_pipeline_is_limited(scripted):
    most = limits.PIPELINED_REQUESTS
    assert statuses(exchange(scripted, (GET + b"\r\n") * (most - 1) + LAST)) == [200] * most
    assert b"may be pipelined" in exchange(scripted, (GET + b"\r\n") * 2 * most)


def test_a_body_is_limited_in_chunks(scripted, monkeypatch):
    monkeypatch.setattr(limits, "BODY_CHUNKS", 100)
    for spaces, status in ((50, 200), (100, 400)):
        head = b"POST /tokenize HTTP/1.1\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n\r\n"
        body = b"1\r\n \r\n" * spaces + b'e\r\n{"prompt":"a"}\r\n0\r\n\r\n'
        assert statuses(exchange(scripted, head + body)) == [status]


def test_a_hang_up_is_noticed_behind_a_pipelined_request(scripted, caplog):
    caplog.set_level("INFO")
    scripted.script, scripted.requests = [KEEP_ALIVE] * 3000, []
    with opened(scripted) as connection:
        connection.sendall(post({"prompt": "a"}))
        wait_for(lambda: scripted.requests)
        connection.sendall(GET + b"\r\n")
    wait_for(lambda: f"{scripted.requests[0].id} was abandoned" in caplog.text, timeout=30)


@pytest.mark.parametrize("end", [lambda own: own.shutdown(socket.SHUT_WR), lambda own: own.sendall(b"\0 no HTTP")])
def test_a_connection_that_ends_with_its_response_unread_ends_its_work(scripted, caplog, end):
    caplog.set_level("INFO")
    body = {"prompt": [[0] * 4000] * 4, "n": 128, "echo": True, "max_tokens": 1, "stream": True}
    with contextlib.closing(connect(scripted.url, TEXT, body, small_window=True)) as connection:
        wait_for(lambda: any(own.flow.write_paused for own in gc.get_objects() if type(own) is HttpConnection))
        end(connection.sock)
        wait_for(lambda: "was abandoned" in caplog.text, timeout=30)


@pytest.mark.parametrize("data", [b"", GET, GET + b"\r\n" + GET])
def test_a_connection_that_brings_no_request_is_closed(scripted, monkeypatch, data):
    monkeypatch.setattr(limits, "HEAD_SECONDS", 0.5)
    assert set(statuses(exchange(scripted, data))) <= {200}


def test_a_body_that_stalls_gets_a_408(scripted, monkeypatch):
    monkeypatch.setattr(limits, "BODY_SECONDS", 0.1)
    assert statuses(exchange(scripted, post({"prompt": "a"}, b"Connection: close\r\n")[:-1])) == [408]


def test_a_response_that_nobody_takes_is_dropped(scripted, monkeypatch, caplog):
    caplog.set_level("INFO")
    monkeypatch.setattr(limits, "UNREAD_SECONDS", 0.1)
    body = {"prompt": [[0] * 4000] * 4, "n": 128, "echo": True, "max_tokens": 1}
    connection = connect(scripted.url, TEXT, body, small_window=True)
    wait_for(lambda: "was abandoned" in caplog.text)
    with pytest.raises((ConnectionError, IncompleteRead)):
        finish(connection)


@pytest.mark.parametrize(
    ("path", "body"),
    [(TEXT, {"prompt": "a"}), (TEXT, {"prompt": "a", "stream": True}), (TEXT, {}), ("/v1/models", None), ("/a", None)],
)
def test_a_clients_id_is_echoed(scripted, path, body):
    assert send(scripted.url, path, body, {"X-Request-Id": "job 7/a"}).headers.get_all("x-request-id") == ["job 7/a"]


@pytest.mark.parametrize("given", [b"", b"a" * 257, "天".encode(), b"a\tb", b"\xff"])
def test_an_id_that_is_not_short_and_printable_is_replaced(scripted, given):
    reply = send(scripted.url, TEXT, {"prompt": "a"}, {"X-Request-Id": given})
    assert reply.headers["x-request-id"] == reply.json["id"]


def test_a_clients_id_names_nothing_in_the_cluster(scripted, caplog):
    caplog.set_level("INFO")
    own = send(scripted.url, TEXT, {"prompt": "a"}, {"X-Request-Id": "mine"}).json["id"]
    assert scripted.requests[0].id == own and own.startswith("cmpl-")
    assert f"{own} is its client's 'mine'" in caplog.text


def test_anthropics_client_finds_the_request_id(scripted, byte_level):
    message = scripted.anthropic.messages.create(**HI)
    assert message._request_id == message.id
    with scripted.anthropic.messages.stream(**HI) as stream:
        assert stream.request_id == stream.get_final_message().id
    with scripted_router(byte_level, api_key="sesame") as guarded:
        for client in (guarded.anthropic, guarded.anthropic.with_options(api_key="wrong")):
            with pytest.raises(anthropic.APIStatusError) as refusal:
                client.messages.create(**HI | {"model": "other"})
            assert refusal.value.request_id
