"""Chats for the tests of both launchers."""

import re

from tests.support.clusters import Server, wait_for

ANSWER_TOKENS = 3000
# Little memory and a quick verdict on silence: the hosts share one small machine.
FLAGS = ["--served-model-name", "tiny", "--draft", "lookup", "--kv-tokens", "8192", "--heartbeat-timeout", "4"]


def server_in(output):
    found = re.search(r"Serving tiny at (\S+)", output)
    return Server(found[1], "tiny") if found else None


def open_chat(server, topic, tokens=ANSWER_TOKENS):
    """A stream whose prompt is long enough to go to a prefill worker."""
    return server.client().chat.completions.create(
        model="tiny",
        messages=[{"role": "user", "content": f"{topic}: tell me all about it. " * 20}],
        max_tokens=tokens,
        seed=1,
        stream=True,
        extra_body={"ignore_eos": True},
    )


def read_chat(stream):
    choices = [chunk.choices[0] for chunk in stream]
    assert choices[-1].finish_reason == "length"
    return "".join(choice.delta.content or "" for choice in choices)


def catch_mid_stream(server, name, process):
    """Open two chats, and freeze worker `name` while it decodes one. Returns {topic: stream}."""
    streams = {topic: open_chat(server, topic) for topic in ("Rivers", "Engines")}

    def holds_a_request():
        return any(worker["id"] == name and worker["requests"] for worker in server.workers())

    def prompts_handed_over():
        return not any(worker["requests"] for worker in server.workers("prefill"))

    wait_for(holds_a_request, f"{name} to take a request", interval=0.01)
    wait_for(prompts_handed_over, interval=0.01)
    process.suspend()
    assert holds_a_request(), "the stream ended too soon to be cut"
    return streams


def assert_kv_crossed(server):
    assert server.metric("twostroke_kv_transfer_bytes_total") > 0
    assert all(worker["prompt_tokens_computed"] == 0 for worker in server.workers("decode"))
    assert all(worker["prompt_tokens_computed"] > 0 for worker in server.workers("prefill"))
