"""Background responses on real routers that die and leave, read with the `openai` client."""

import json
import os
import random
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tests.e2e.resuming import KINDS, Resumed, outcome, read_resumed, response_requests
from tests.support.clients import Listener, varied_requests, wait_until_idle
from tests.support.clusters import Server, wait_for
from tests.support.tiers import redis_server

REQUESTS = response_requests(len(KINDS), 400, seed=0)


def undisturbed(cluster):
    with cluster.client() as client, ThreadPoolExecutor(len(REQUESTS)) as pool:
        return list(pool.map(lambda fields: client.responses.create(model=cluster.model_name, **fields), REQUESTS))


def read_all_through(fault, cluster, servers, expected):
    """`fault` comes once the last response, a long one, has some text. Each client starts on the first server."""
    answers, clients, logged = [Resumed() for _ in REQUESTS], [each.client() for each in servers], len(cluster.log())
    with ThreadPoolExecutor(len(REQUESTS)) as pool:
        reads = []
        for fields, answer in zip(REQUESTS, answers, strict=True):
            reads.append(pool.submit(read_resumed, clients, cluster.model_name, fields, random.Random(0), answer, 0))
            wait_for(partial(len, answer.events), "the response to be created", interval=0.002)
        wait_for(lambda: len(answers[-1].events) > 6, "the first text", interval=0.002)
        fault()
        assert [read.result().fault(whole) for read, whole in zip(reads, expected, strict=True)] == [None] * len(reads)
    for client in clients:
        client.close()
    assert any(answer.broken for answer in answers)
    assert re.search("is taken over at token [1-9]", cluster.log()[logged:])


def test_streams_outlive_the_only_router(wide):
    expected, router = undisturbed(wide), wide.get("/cluster")["routers"][0]["pid"]
    read_all_through(lambda: os.kill(router, signal.SIGKILL), wide, [wide], expected)
    assert wide.metric("twostroke_responses_taken_over_total") >= 1
    wait_until_idle(wide)


def test_routers_with_ports_of_their_own_take_over_through_a_redis_server(wide, tmp_path):
    expected, (ordinary,) = undisturbed(wide), varied_requests(1, max_tokens=600)
    text, files = wide.complete(**ordinary), [tmp_path / f"{index}.json" for index in range(3)]
    with redis_server(tmp_path) as store:
        routers = [wide.start_role("router", port=0, address_file=file, response_store=store.url) for file in files]
        try:
            wait_for(lambda: all(file.exists() for file in files), "three more routers")
            killed, leaving, last = (Server(json.loads(file.read_text())["url"], wide.model_name) for file in files)
            wait_for(lambda: killed.healthy() and leaving.healthy() and last.healthy(), "the workers to join them")

            with leaving.client() as first, last.client() as second:
                id = first.responses.create(model=wide.model_name, background=True, **REQUESTS[0]).id
                routers[1].terminate()
                assert outcome(list(second.responses.retrieve(id, stream=True))[-1].response) == outcome(expected[0])
            assert routers[1].wait(60) == 0 and f"{id} is left to another router" in wide.log()

            bystanders = []

            def kill():
                bystanders.append(Listener(last, ordinary))
                routers[0].kill()

            read_all_through(kill, wide, [killed, last], expected)
            assert bystanders[0].text() == text
            wait_until_idle(wide)
        finally:
            for router in routers:
                router.terminate()
            for router in routers:
                router.wait(60)
    assert store.password not in wide.log()
