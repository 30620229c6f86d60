import asyncio
import functools
import os
import pty
import signal
import socket
import socketserver
import subprocess
import threading

import pytest

from tests.bench.mock_server import chunk, ending, event, mock_server
from tests.support.clusters import TWOSTROKE, run_cli, wait_for
from twostroke.cli.chat_session import ChatSession
from twostroke.cluster.errors import UserError


def start_chat(server, *flags, **options):
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    heed = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job inherits "ignore"
    return subprocess.Popen([*TWOSTROKE, "chat", server.url, *flags], bufsize=0, preexec_fn=heed, **options)


def history(server):
    return [message["content"] for message in server.bodies[-1]["messages"]]


def test_one_message_to_a_real_cluster(cluster):
    result = run_cli("chat", cluster.url, "-m", "Hi", "--temperature", 0, "--max-tokens", 20, "--drafts")
    body = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "max_tokens": 20}
    expected = cluster.post("/v1/chat/completions", body)["choices"][0]["message"]["content"]
    assert result.returncode == 0
    assert [*filter(str.isalnum, result.stdout)] == [*filter(str.isalnum, expected)] != []


def test_a_conversation_keeps_its_history_and_the_terminal_safe(scripted):
    scripted.script = ["<think>Hm.</think>", "Hello\x1b[2J"]
    command = [*TWOSTROKE, "chat", f"{scripted.url}/v1/", "--system", "Be brief."]
    lines = "Forgotten\n/new\nFirst\r\n\nSecond\n/exit\nUnsent\n"
    result = subprocess.run(command, input=lines, capture_output=True, text=True, timeout=170, check=True)
    assert (result.stdout, result.stderr) == ("Hello\ufffd[2J\n" * 3, "Hm.\n" * 3)
    turns = [turn.split("\n")[1].removesuffix("<|im_end|>") for turn in scripted.prompt.split("<|im_start|>")[1:-1]]
    assert turns == ["Be brief.", "First", "Hello\x1b[2J", "Second"]


def test_errors_are_one_line(scripted):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        absent = run_cli("chat", f"127.0.0.1:{unused.getsockname()[1]}", "-m", "Hi")
    refused = run_cli("chat", scripted.url, "-m", "Hi", "--temperature=-1")
    for result, reason in ((absent, "Connection refused"), (refused, "400: temperature")):
        assert result.returncode != 0 and reason in result.stderr and result.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("tail", "reason"),
    [
        (event({"error": {"message": "worker\x1b died"}}), "worker died"),
        (b"data: <html>\n\n", "not an OpenAI-compatible server"),
        (b"", "closed before the answer was complete"),
        (None, "closed before the answer was complete"),
    ],
)
def test_an_answer_that_breaks_off_is_an_error(tail, reason):
    async def script(server, body, send):
        await send(chunk(content="Half"))
        await send(tail)

    with mock_server(script) as server, pytest.raises(UserError, match=reason):
        ChatSession(server.url, None, None, {}, None).ask("Hi")


def test_ctrl_c_ends_an_answer_but_not_the_conversation():
    async def script(server, body, send):
        await send(chunk(content="Half"))
        if len(server.bodies) == 1:
            await asyncio.Event().wait()
        await send(ending(1))

    with mock_server(script) as server, start_chat(server) as chat:
        chat.stdin.write(b"First\n")
        assert chat.stdout.read(4) == b"Half"
        chat.send_signal(signal.SIGINT)
        assert chat.communicate(b"Second\n", timeout=170)[0] == b"\nHalf\n" and chat.returncode == 0
    assert history(server) == ["First", "Half", "Second"]


def test_a_question_without_an_answer_leaves_the_history_and_says_so():
    """Stopped before its first token, broken off, and out of tokens while reasoning; at a terminal."""

    async def script(server, body, send):
        match body["messages"][-1]["content"]:
            case "Stopped":
                await asyncio.Event().wait()
            case "Broken":
                await send(chunk(content="Half"))
                await send(None)
            case "Long":
                await send(chunk(reasoning="Hm") + ending(1))
            case _:
                await send(chunk(content="Yes") + ending(1, "stop"))

    keyboard, terminal = pty.openpty()
    with mock_server(script) as server, start_chat(server, stdin=terminal) as chat:
        os.write(keyboard, b"First\nStopped\n")
        wait_for(lambda: len(server.bodies) == 2)
        chat.send_signal(signal.SIGINT)
        os.write(keyboard, b"Broken\nLong\nLast\n/exit\n")
        notes = chat.communicate(timeout=170)[1].decode()
    os.close(keyboard), os.close(terminal)
    assert history(server) == ["First", "Yes", "Last"]
    assert notes.count("left out of the conversation") == 3 and notes.count("token limit") == 1


def test_one_message_that_is_interrupted_is_no_success():
    async def script(server, body, send):
        await send(chunk(content="Half"))
        await asyncio.Event().wait()

    with mock_server(script) as server, start_chat(server, "-m", "Hi") as chat:
        assert chat.stdout.read(4) == b"Half"
        chat.send_signal(signal.SIGINT)
        assert chat.communicate(timeout=170) == (b"\n", b"") and chat.returncode == 130


def test_input_that_is_not_text_is_one_line():
    with mock_server(None) as server, start_chat(server, env=os.environ | {"PYTHONIOENCODING": "utf-8:strict"}) as chat:
        assert chat.communicate(b"caf\xe9\n", timeout=170)[1] == b"twostroke: standard input is not utf-8 text\n"


@pytest.mark.parametrize("model", [None, "named"])
@pytest.mark.parametrize(
    ("scheme", "greeting", "reason"),
    [
        ("http", b"\xff\0\0\0\0\0\0\0\1\x7f", "it does not speak HTTP"),  # as the router's port for workers
        ("http", b"", "it closed the connection"),
        ("https", b"HTTP/1.1 400 Bad Request\r\n\r\n", "the TLS handshake failed; try http://"),
    ],
)
def test_the_wrong_kind_of_port_is_explained(scheme, greeting, reason, model):
    class Greeter(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.recv(2**16)
            self.request.sendall(greeting)

    with socketserver.TCPServer(("127.0.0.1", 0), Greeter) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            with pytest.raises(UserError, match=f": {reason}$"):
                ChatSession(f"{scheme}://127.0.0.1:{server.server_address[1]}", model, None, {}, None).ask("Hi")
        finally:
            server.shutdown()
