"""Further routers, started by hand beside a running cluster: real processes, ports and signals."""

import contextlib
import http.client
import json
import random
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from tests.e2e.test_operation import converse
from tests.support.clients import Listener, computed, varied_requests, wait_until_idle
from tests.support.clusters import Server, start_cluster, wait_for
from tests.support.plain_http import send
from twostroke.cluster.errors import UserError
from twostroke.router import listener

LONG = varied_requests(4, max_tokens=400, lengths=(30, 70), seed=5)


def routers(server):
    return {router["pid"]: router for router in server.get("/cluster")["routers"]}


@contextlib.contextmanager
def further_router(cluster, port=0, **changes):
    """Gives its `Server`, with the `process`."""
    process = cluster.start_role("router", port=port, **changes)

    def ready():
        assert process.poll() is None, cluster.log()[-3000:]
        return routers(cluster).get(process.pid, {}).get("state") == "ready"

    try:
        wait_for(ready, "a further router")
        server = Server(routers(cluster)[process.pid]["url"], cluster.model_name)
        server.process = process
        yield server
    finally:
        process.terminate()
        process.send_signal(signal.SIGCONT)
        process.wait(120)
        wait_for(lambda: process.pid not in routers(cluster), "the router to be forgotten")


def counters(server):
    lines = server.request("/metrics")[1].splitlines()
    samples = dict(line.rsplit(" ", 1) for line in lines if line.startswith(("vllm:", "twostroke_")))
    return {name: float(value) for name, value in samples.items()}


def test_a_second_router_serves_shows_the_whole_cluster_and_dies_alone(wide):
    expected = [wide.complete(**request) for request in LONG]
    with further_router(wide) as second:
        before = counters(wide)
        tokens = wide.metric("vllm:generation_tokens_total")
        assert second.complete(**LONG[0]) == expected[0]
        assert wide.metric("vllm:generation_tokens_total") == tokens + 400
        wait_until_idle(wide)
        wait_for(lambda: counters(second) == pytest.approx(counters(wide)), "both to show the same metrics")
        assert all(counters(second)[name] >= before[name] for name in before if "_total" in name and "vllm" in name)
        assert second.get("/cluster")["routers"] == wide.get("/cluster")["routers"]
        assert second.request("/metrics")[1].count("\nprocess_cpu_seconds_total{router=") == 2

        readmissions, lost = wide.metric("twostroke_readmissions_total"), wide.metric("twostroke_routers_lost_total")
        doomed = [Listener(second, request | {"max_tokens": 30_000}).wait_for_text() for request in LONG]
        state = wide.get("/cluster")
        assert state["requests"] == sum(each["requests"] for each in state["workers"] if each["role"] == "decode") == 4
        streams = [Listener(wide, request) for request in LONG]
        streams[-1].wait_for_text()
        second.process.kill()
        assert [stream.text() for stream in streams] == expected
        wait_until_idle(wide)
        assert not any(stream.finish for stream in doomed)
        assert wide.metric("twostroke_readmissions_total") == readmissions
        assert wide.metric("twostroke_routers_lost_total") == lost + 1
        assert wide.metric("vllm:generation_tokens_total") > tokens + 5 * 400


@pytest.mark.long
def test_a_frozen_router_loses_its_pages_and_on_waking_none_of_its_text(wide):
    request = LONG[1] | {"max_tokens": 7000}
    with further_router(wide) as second:
        stream = Listener(second, request).wait_for_text()
        second.process.send_signal(signal.SIGSTOP)
        wait_for(lambda: second.process.pid not in routers(wide), "the router to be taken for dead")
        wait_until_idle(wide)
        second.process.send_signal(signal.SIGCONT)
        assert stream.text() == wide.complete(**request)
        assert second.process.pid in routers(wide)
        assert wide.metric("twostroke_readmissions_total", reason="router_silent") == 1


def poll(url, path, body, keep_alive, stop):
    """Every status that a client gets which never tries twice."""
    statuses, connection = [], http.client.HTTPConnection(urlsplit(url).netloc, timeout=170)
    while not stop.wait(0.01):
        connection.request("POST" if body else "GET", path, body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        statuses.append((response.status, response.read())[0])
        if not keep_alive:
            connection.close()
    connection.close()
    return statuses


@pytest.mark.parametrize("number", [signal.SIGTERM, pytest.param(signal.SIGUSR1, marks=pytest.mark.long)])
def test_routers_share_a_port_and_one_leaves_without_failing_a_request_or_a_health_check(wide, number):
    expected, stop = [wide.complete(**request) for request in LONG], threading.Event()
    short = json.dumps({"model": wide.model_name, "prompt": "Hi", "max_tokens": 2})
    clients = [(*ask, keep) for ask in (("/health", None), ("/v1/completions", short)) for keep in (True, True, False)]
    drain_timeout = 120 if number == signal.SIGTERM else 0  # a hand-over has no limit
    with (
        further_router(wide, urlsplit(wide.url).port, drain_timeout=drain_timeout) as second,
        ThreadPoolExecutor(len(clients)) as pool,
    ):
        polls = [pool.submit(poll, wide.url, *client, stop) for client in clients]
        try:
            streams = []
            while not routers(wide)[second.process.pid]["requests"] >= 3:
                streams += [Listener(wide, request) for request in LONG]
                streams[-1].wait_for_text()
            second.process.send_signal(number)
            assert [stream.text() for stream in streams] == expected * (len(streams) // 4)
            assert second.process.wait(120) == 0
        finally:
            stop.set()
    assert {status for each in polls for status in each.result()} == {200}


def test_connections_spread_over_the_routers_of_a_port(wide):
    address = urlsplit(wide.url)
    with further_router(wide, address.port) as second, contextlib.ExitStack() as stack:
        connections = [http.client.HTTPConnection(address.netloc, timeout=170) for _ in range(60)]
        for connection in connections:
            stack.callback(connection.close)
            connection.request("GET", "/health")
            assert connection.getresponse().read()
        second.process.kill()
        second.process.wait()
        assert 10 <= sum(is_closed(connection.sock) for connection in connections) <= 50
        assert all(wide.healthy() for _ in range(10))


def is_closed(connection):
    connection.setblocking(False)
    with contextlib.suppress(BlockingIOError):
        return not connection.recv(1, socket.MSG_PEEK)
    return False


@pytest.mark.long
def test_a_router_at_another_address_fails_its_health_check_first_and_still_serves(wide):
    with further_router(wide) as second:
        second.process.terminate()
        wait_for(lambda: send(second.url, "/health").status == 503, interval=0.005)
        assert second.complete() == wide.complete()


@pytest.mark.long
def test_a_router_that_differs_or_is_of_another_cluster_is_refused(wide):
    synthetic = wide.start_role("router", port=0, acceptance=2, draft_length=3)
    stranger = wide.start_role("router", port=urlsplit(wide.url).port, router="tcp://127.0.0.1:0")
    while stranger.poll() is None:
        assert wide.healthy()
    assert synthetic.wait(170) == stranger.returncode == 2
    assert "its acceptance is 2, but that of the router is real" in wide.log()
    assert "a router of another cluster has it" in wide.log()
    assert len(routers(wide)) == 1


@pytest.mark.parametrize(
    ("theirs", "own", "words"),
    [
        ((True, False), (False, False), "with an API key, and"),
        ((False, True), (False, False), "with TLS, and"),
        ((False, False), (True, True), "without an API key and without TLS"),
    ],
)
def test_a_port_is_shared_only_by_routers_that_guard_it_alike(theirs, own, words):
    with contextlib.closing(listener.Listener("127.0.0.1", 0, *theirs)) as first:
        with pytest.raises(UserError, match=words):
            listener.Listener("127.0.0.1", first.port, *own)
        with contextlib.closing(listener.Listener("127.0.0.1", first.port, *theirs)) as second:
            assert second.identity == first.identity and second.lenders() == [False]


@pytest.mark.parametrize("scheme", ["tcp", pytest.param("ipc", marks=pytest.mark.long)])
def test_no_router_is_needed_for_others_to_join_at_its_address(wide, tmp_path_factory, scheme):
    """A cluster of routers and a detokenizer alone, which borrows only the other's way of starting roles."""
    folder, started = tmp_path_factory.mktemp("r"), []

    def start(name, address):
        started.append(wide.start_role("router", port=0, router=address, address_file=folder / name))
        wait_for((folder / name).exists)
        published = json.loads((folder / name).read_text())
        return Server(published["url"], wide.model_name), published["router"]

    try:
        first, address = start("first", "tcp://127.0.0.1:0" if scheme == "tcp" else f"ipc://{folder}/router")
        second, published = start("second", address)
        wait_for(lambda: len(routers(first)) == 2 and published == address)
        started[0].kill()
        alias = address.replace("127.0.0.1", "localhost")
        started.append(wide.start_role("detokenizer", router=alias))
        third, _ = start("third", address)
        wait_for(lambda: len(routers(third)) == 2 and len(second.workers()) == len(third.workers()) == 1)
    finally:
        for process in started:
            process.terminate()
        for process in started:
            process.wait(120)


@pytest.mark.long
def test_conversations_that_land_on_either_router_compute_little_more_than_what_is_new(tiny_model):
    with (
        start_cluster(tiny_model, prefill=2, decode=4, draft="none") as cluster,
        further_router(cluster) as second,
        ThreadPoolExecutor(12) as pool,
    ):

        def talk(number):
            rng = random.Random(-number)
            either = SimpleNamespace(complete=lambda *ask, **how: rng.choice([cluster, second]).complete(*ask, **how))
            return converse(either, number)

        new = 100 + sum(pool.map(talk, range(24)))
        wait_until_idle(cluster)
        total = computed(cluster, "prefill") + computed(cluster, "decode")
        print(f"{total} prompt tokens computed for {new} new ones: {total / new:.3f}")
        assert total <= 1.2 * new
        assert all(worker["kv_pages_cached"] for worker in second.workers("decode"))
