"""Real processes that die, freeze, leave, join and get junk, while they serve."""

import os
import pickle
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import zmq

from tests.cluster.test_wire import mangled_frames
from tests.e2e.chaos import disturb
from tests.support.clients import Listener, computed, prompt_of, varied_requests, wait_until_idle
from tests.support.clusters import start_cluster, wait_for
from tests.support.tiny import write_model
from twostroke.cluster.network import Network
from twostroke.cluster.settings import Settings

LONG = varied_requests(4, max_tokens=800, lengths=(30, 70), seed=3)


def pids(cluster, role):
    return [worker["pid"] for worker in cluster.workers(role)]


def test_health_fails_while_the_detokenizer_is_frozen_and_it_rejoins_on_waking(wide):
    expected = wide.complete(**LONG[0])
    (pid,) = pids(wide, "detokenizer")
    stream = Listener(wide, LONG[0]).wait_for_text()
    os.kill(pid, signal.SIGSTOP)
    wait_for(lambda: wide.request("/health")[0] == 503, "/health to fail")
    os.kill(pid, signal.SIGCONT)
    assert stream.text() == expected
    assert wide.healthy()


def test_the_router_drains_on_sigterm_and_its_workers_join_the_next_one(wide):
    expected, members = wide.complete(**LONG[1]), set(pids(wide, None))
    stream = Listener(wide, LONG[1]).wait_for_text()
    os.kill(old := wide.pid_of("router"), signal.SIGTERM)
    assert stream.text() == expected
    wait_for(lambda: wide.pid_of("router") not in (old, None) and wide.healthy(), "the next router")
    wait_for(lambda: set(pids(wide, None)) == members, "the same workers to rejoin")
    assert wide.complete(**LONG[1]) == expected


def test_junk_on_the_routers_socket_is_dropped_and_counted(wide):
    expected, members = wide.complete(), set(pids(wide, None))
    before = wide.metric("twostroke_malformed_frames_total")
    network = Network(Settings())
    with network.connect(network.socket(zmq.DEALER), wide.router) as socket:
        socket.send(pickle.dumps(["harmless"]))
        socket.send_multipart([b"", b"two", b"parts"])
        for frame in mangled_frames(2000):
            socket.send(frame)
        wait_for(lambda: wide.metric("twostroke_malformed_frames_total") > before + 1000, "the frames to be counted")
        assert wide.complete() == expected
    wait_for(lambda: set(pids(wide, None)) == members, "the same members, and no others")


def test_every_listening_socket_is_on_loopback(wide):
    wide.complete(prompt_of(100, "links"))
    sockets = [socket for child in wide.children() for socket in child.net_connections("tcp")]
    assert {socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN} == {"127.0.0.1"}


def test_logs_name_a_request_in_every_process_and_never_its_text(wide):
    body = {"model": wide.model_name, "prompt": "a private matter", "stop": "a private stop", "ignore_eos": True}
    request = wide.post("/v1/completions", body)["id"]
    speakers = {line.split()[2].split("-")[0] for line in wide.log().splitlines() if request in line}
    assert speakers == {"router", "prefill", "decode", "detokenizer"}
    assert "private" not in wide.log()


def test_a_mismatched_worker_is_refused_with_the_field_and_both_values(wide, tmp_path):
    members, model = set(pids(wide, None)), wide.model
    no_draft = wide.start_role("prefill", draft="none")
    wide.model = str(write_model(tmp_path, num_hidden_layers=1))
    other_model = wide.start_role("detokenizer")
    wide.model = model
    assert no_draft.wait(170) == other_model.wait(170) == 2
    assert "its draft is none or lookup, but that of " in wide.log()
    assert "its model is llama of 1 layers, width 64 and 259 tokens, but that of the router is llama of 2" in wide.log()
    assert set(pids(wide, None)) == members


def test_short_chaos(wide):
    faults = [("decode", "pause"), ("detokenizer", "kill"), ("prefill", "freeze"), ("decode", "kill")]
    report = disturb(wide, faults, random.Random(1), max_tokens=60)
    assert not report.failures and report.readmissions > 0, str(report)


def test_workers_that_get_sigterm_hand_their_requests_on(wide):
    expected = [wide.complete(**request) for request in LONG]
    moved = wide.metric("twostroke_readmissions_total", reason="worker_left")
    joined = wide.start_role("detokenizer")
    wait_for(lambda: joined.pid in pids(wide, "detokenizer"), "a second detokenizer")
    streams = [Listener(wide, request) for request in LONG]
    streams[-1].wait_for_text()
    joined.terminate()
    os.kill(leaving := pids(wide, "decode")[0], signal.SIGTERM)
    assert [stream.text() for stream in streams] == expected
    assert joined.wait(60) == 0 and leaving not in pids(wide, "decode")
    assert wide.metric("twostroke_readmissions_total", reason="worker_left") > moved
    wait_until_idle(wide)


def test_prefill_dies_after_decode_has_reserved_and_some_clients_have_left(wide):
    requests = varied_requests(8, lengths=(100, 300), seed=4)
    frozen = pids(wide, "prefill")
    for pid in frozen:
        os.kill(pid, signal.SIGSTOP)
    streams = [Listener(wide, request) for request in requests]
    wait_for(lambda: any(worker["kv_pages_used"] for worker in wide.workers("decode")) or streams[0].pieces)
    for stream in streams[4:]:
        stream.hang_up()
    for pid in frozen:
        os.kill(pid, signal.SIGKILL)
    assert [stream.text() for stream in streams[:4]] == [wide.complete(**request) for request in requests[:4]]
    wait_until_idle(wide)


def converse(cluster, number, turns=5):
    """Returns how many prompt tokens were new: all that the user wrote."""
    rng, history, new = random.Random(number), "One system prompt, which all conversations share. " * 2, 0
    letters = {str(token): 100 for token in range(67, 93)}  # a to z, so that the text tokenizes back to the same ids
    for _ in range(turns):
        turn = "".join(rng.choices("ABCDEFGH ", k=rng.choice([40, 150, 400])))
        history += turn + cluster.complete(history + turn, max_tokens=120, logit_bias=letters)
        new += len(turn)
    return new


@pytest.mark.long
def test_conversations_compute_little_more_than_what_is_new(tiny_model):
    with start_cluster(tiny_model, prefill=2, decode=4, draft="none") as cluster, ThreadPoolExecutor(12) as pool:
        new = 100 + sum(pool.map(lambda number: converse(cluster, number), range(24)))
        wait_until_idle(cluster)
        total = computed(cluster, "prefill") + computed(cluster, "decode")
        print(f"{total} prompt tokens computed for {new} new ones: {total / new:.3f}")
        assert total <= 1.2 * new
        assert all(worker["kv_pages_cached"] for worker in cluster.workers("decode"))


@pytest.mark.long
def test_memory_is_flat_over_5000_requests_a_third_of_them_abandoned(tiny_model, tiny_head):
    def ask(index):
        request = {"prompt": prompt_of(40, index), "max_tokens": 8 if index % 3 else 4000}
        stream = Listener(cluster, request)
        return stream.text() if index % 3 else stream.wait_for_text().hang_up()

    def memory_after(indices):
        list(pool.map(ask, indices))
        wait_until_idle(cluster)
        return {child.cmdline()[-1]: child.memory_info().rss / 2**20 for child in cluster.children()}

    with start_cluster(tiny_model, draft=tiny_head, kv_tokens=8192) as cluster, ThreadPoolExecutor(8) as pool:
        warm, last = memory_after(range(1000)), memory_after(range(1000, 6000))
    growth = {name: round(last[name] - warm[name], 1) for name in warm}
    print(f"growth in MB: {growth}")
    assert max(growth.values()) < 4
