"""Streaming clients for tests that disturb a cluster while it answers."""

import http.client
import json
import random
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

from tests.support.clusters import wait_for

USUAL = {"max_tokens": 16, "temperature": 0, "ignore_eos": True}


def prompt_of(length, seed):
    """Token ids that any tokenizer has, none of them special."""
    return random.Random(seed).choices(range(20, 250), k=length)


def varied_requests(count, max_tokens=48, lengths=(1, 15, 16, 17, 40, 130, 300), seed=0):
    """Greedy and sampled by turns, some with penalties."""
    return [
        {
            "prompt": prompt_of(lengths[index % len(lengths)], f"{seed}/{index}"),
            "max_tokens": max_tokens,
            "seed": index,
            "temperature": 0.8 * (index % 2),
            "top_p": 0.9 if index % 4 == 1 else 1,
            "frequency_penalty": 0.5 * (index % 5 == 4),
        }
        for index in range(count)
    ]


def complete_all(cluster, requests):
    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(lambda request: cluster.complete(**request), requests))


def post(cluster, request, stream=True):
    """Send a completion, and return the connection without waiting for the answer."""
    url = urlsplit(cluster.url)
    connection = http.client.HTTPConnection(url.hostname, url.port, timeout=170)
    body = USUAL | {"model": cluster.model_name, "stream": stream} | request
    connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
    return connection


class Listener(threading.Thread):
    """Reads one streamed completion in the background."""

    def __init__(self, cluster, request):
        super().__init__(daemon=True)
        self.pieces, self.finish, self.error, self.longest_pause = [], None, None, 0.0
        self.connection = post(cluster, request)
        self.start()

    def run(self):
        try:
            response, last = self.connection.getresponse(), None
            if response.status != 200:
                self.error = (response.status, response.read())
            for line in response:
                if line.startswith(b"data: {"):
                    now = time.monotonic()
                    self.longest_pause, last = max(self.longest_pause, now - (last or now)), now
                    event = json.loads(line[6:])
                    self.error = self.error or event.get("error")
                    for choice in event.get("choices", []):
                        self.pieces.append(choice["text"])
                        self.finish = choice["finish_reason"]
        except (OSError, http.client.HTTPException) as error:
            self.error = error
        finally:
            self.connection.close()

    def wait_for_text(self):
        wait_for(lambda: self.pieces or not self.is_alive(), "a stream to start", interval=0.002)
        return self

    def hang_up(self):
        self.connection.sock.shutdown(socket.SHUT_RDWR)
        self.join()

    def text(self):
        self.join(170)
        assert not self.is_alive() and self.error is None and self.finish is not None, self.error
        return "".join(self.pieces)


def wait_until_idle(cluster):
    """No request is open, and no page is in use, anywhere."""

    def idle():
        state = cluster.get("/cluster")
        busy = [worker for worker in state["workers"] if worker["requests"] or worker["kv_pages_used"]]
        return not busy and not state["requests"]

    wait_for(idle, lambda: f"the cluster to be idle: {cluster.get('/cluster')}")


def computed(cluster, role):
    return sum(worker["prompt_tokens_computed"] for worker in cluster.workers(role))
