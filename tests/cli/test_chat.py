import socket
import subprocess

from tests.support.clusters import TWOSTROKE, run_cli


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
