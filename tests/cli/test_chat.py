import asyncio
import functools
import signal
import socket
import subprocess

import pytest

from tests.bench.mock_server import chunk, ending, event, mock_server
from tests.support.clusters import TWOSTROKE, run_cli
from twostroke.cli.chat_session import ChatSession
from twostroke.cluster.errors import UserError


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

    with mock_server(script) as server:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        heed = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job inherits "ignore"
        with subprocess.Popen([*TWOSTROKE, "chat", server.url], bufsize=0, preexec_fn=heed, **pipes) as chat:
            chat.stdin.write(b"First\n")
            assert chat.stdout.read(4) == b"Half"
            chat.send_signal(signal.SIGINT)
            assert chat.communicate(b"Second\n", timeout=170)[0] == b"\nHalf\n" and chat.returncode == 0
    assert [message["content"] for message in server.bodies[1]["messages"]] == ["First", "Half", "Second"]
