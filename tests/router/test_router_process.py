"""The router under pressure and at its end, in a small cluster of its own."""

import json
import os
import signal

import pytest

from tests.support.clusters import start_cluster, wait_for
from tests.support.plain_http import connect, finish, send

TEXT = "/v1/completions"
BODY = {"prompt": "a" * 100, "max_tokens": 100, "ignore_eos": True}


@pytest.fixture(scope="module")
def small(tiny_model, tiny_head):
    drafts = {"draft": tiny_head, "draft_length": 3}
    sizes = {"kv_tokens": 2048, "max_model_len": 2560, "max_queue": 4, "max_running": 2}
    with start_cluster(tiny_model, worker_wait=300, heartbeat_timeout=60, log_text=True, **drafts, **sizes) as running:
        yield running


@pytest.fixture
def frozen(small):
    """Stops the decode worker, so that requests stay open, until the test calls what this yields."""
    pid = small.pid_of("decode-0")
    os.kill(pid, signal.SIGSTOP)
    yield lambda: os.kill(pid, signal.SIGCONT)
    if small.pid_of("decode-0") == pid:
        os.kill(pid, signal.SIGCONT)


def test_a_router_alone_says_that_acceptance_is_synthetic(small, tmp_path):
    published = tmp_path / "address.json"
    changes = {"acceptance": 2.5, "worker_wait": 0, "router": "tcp://127.0.0.1:0", "port": 0}
    router = small.start_role("router", address_file=published, **changes)
    wait_for(published.exists)
    url = json.loads(published.read_text())["url"]
    for path, body, status in ((TEXT, BODY | {"stream": True}, 503), (TEXT, {}, 400), ("/v1/models", None, 200)):
        reply = send(url, path, body)
        assert (reply.status, reply.headers["x-twostroke-acceptance"]) == (status, "synthetic")
    router.terminate()
    assert router.wait(120) == 0


def test_text_is_logged_on_request_and_stays_on_its_line(small):
    send(small.url, TEXT, {"prompt": "one\ntwo\x1b[0m", "max_tokens": 1})
    wait_for(lambda: r"prompt 'one\ntwo\x1b[0m'" in small.log())


def test_a_prompt_that_can_never_fit_gets_a_400_at_once(small, frozen):
    reply = send(small.url, TEXT, {"prompt": "a" * 2100, "stream": True})
    assert (reply.status, reply.json["error"]["code"]) == (400, "context_length_exceeded")


def test_an_answer_that_outgrows_the_pool_ends_with_length(small):
    reply = send(small.url, TEXT, BODY | {"prompt": "a" * 1950, "max_tokens": 32_000}).json
    assert reply["choices"][0]["finish_reason"] == "length" and 2000 < reply["usage"]["total_tokens"] <= 2049


def test_a_full_queue_gets_429_and_the_rest_is_served(small, frozen):
    waiting = [connect(small.url, TEXT, BODY | {"n": 2}) for _ in range(2)]
    wait_for(lambda: small.get("/cluster")["waiting"] == 4)
    refused = send(small.url, TEXT, BODY | {"stream": True})
    assert (refused.status, refused.json["error"]["type"]) == (429, "rate_limit_error")
    assert int(refused.headers["retry-after"]) >= 1
    frozen()
    assert [finish(connection).json["usage"]["completion_tokens"] for connection in waiting] == [200, 200]


def test_a_client_that_stops_reading_holds_no_pages_and_loses_nothing(small):
    body = BODY | {"max_tokens": 1900, "stream": True, "logprobs": 20, "draft_length": 0, "n": 4}
    connection = connect(small.url, TEXT, body | {"stream_options": {"include_usage": True}}, small_window=True)
    wait_for(lambda: small.get("/cluster")["requests"])
    wait_for(lambda: all(worker["requests"] == worker["kv_pages_used"] == 0 for worker in small.workers("decode")))
    assert small.get("/cluster")["requests"] > 0
    assert small.complete()
    assert json.loads(finish(connection).events[-2])["usage"]["completion_tokens"] == 4 * 1900


def assembled(chunks):
    """Each choice's tool call arguments and logprobs."""
    choices = {}
    for choice in (chunk.choices[0] for chunk in chunks):
        arguments, logprobs = choices.setdefault(choice.index, ([], []))
        arguments += "".join(call.function.arguments for call in choice.delta.tool_calls or ())
        logprobs += choice.logprobs.content if choice.logprobs else ()
    return choices


@pytest.mark.parametrize("victim", ["decode-0", "detokenizer"])
def test_grammar_penalties_and_logprobs_survive_a_failover(small, victim):
    numbers = {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 999}, "minItems": 500}
    tool = {"name": "sum", "parameters": {"properties": {"numbers": numbers}, "required": ["numbers"]}}
    fields = {"tools": [{"type": "function", "function": tool}], "tool_choice": "required", "n": 2, "seed": 1}
    fields |= {"frequency_penalty": 0.3, "logprobs": True, "stop": ", 1234", "max_tokens": 400, "stream": True}
    fields |= {"model": small.model_name, "messages": [{"role": "user", "content": "Hi"}]}
    pid, before = small.pid_of(victim), small.metric("twostroke_readmissions_total")
    with small.client(timeout=400) as client:
        expected = assembled(client.chat.completions.create(**fields))
        stream = iter(client.chat.completions.create(**fields))
        chunks = [next(stream) for _ in range(10)]
        os.kill(pid, signal.SIGKILL)
        assert assembled([*chunks, *stream]) == expected
    assert small.metric("twostroke_readmissions_total") > before
    assert "".join(expected[0][0]).startswith('{"numbers": [')


def test_sigterm_drains(small, frozen):
    """Last, since it ends the router."""
    router = small.pid_of("router")
    connection = connect(small.url, TEXT, BODY | {"stream": True, "stream_options": {"include_usage": True}})
    wait_for(lambda: small.get("/cluster")["requests"] == 1)
    os.kill(router, signal.SIGTERM)
    wait_for(lambda: send(small.url, "/health").status == 503)
    assert send(small.url, TEXT, BODY).json["error"]["code"] == "shutting_down"
    frozen()
    *_, usage, done = finish(connection).events
    assert (json.loads(usage)["usage"]["completion_tokens"], done) == (100, "[DONE]")
    wait_for(lambda: small.pid_of("router") != router)
