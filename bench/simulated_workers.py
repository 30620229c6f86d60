"""Many decode workers in one process, with no model. They speak the real protocol, each over its own sockets."""

import os
import random
import time
from dataclasses import dataclass

import zmq

from twostroke.cluster import messages as m
from twostroke.cluster.member import RouterSockets, beat_seconds
from twostroke.cluster.network import Network
from twostroke.cluster.settings import Settings
from twostroke.cluster.switchboard import Switchboard
from twostroke.cluster.wire import Socket, send


@dataclass(slots=True)
class _Running:
    job: m.Job
    position: int


class SimulatedWorker:
    def __init__(self, network: Network, router: str, name: str, vocab_size: int) -> None:
        self._network, self._poller = network, zmq.Poller()
        self._routers = RouterSockets(network, name, self._poller)
        self._routers.connect(router)
        self._tokens = random.Random(name).choices(range(vocab_size), k=4093)
        self._running: dict[str, _Running] = {}
        self._detokenizers: dict[str, Socket] = {}
        join = m.Join(m.PROTOCOL, "decode", name, os.getpid(), "simulated", m.Fingerprint({}), (name,), 2**31, 4096)
        self._switchboard = Switchboard(self, join, [router], beat_seconds(Settings()), self._routers)

    def receive(self) -> None:
        now = time.monotonic()
        for source, _ in self._poller.poll(0):
            address = self._routers.addresses[source]
            for message in list(self._network.receive(source)):
                self._switchboard.handle(address, message, now)
        self._switchboard.keep_in_touch(now)
        self._switchboard.report_load()
        self._routers.flush()

    def handle(self, message: m.Message) -> None:
        match message:
            case m.Admit(job):
                self._running[job.request] = _Running(job, len(job.output))
            case m.Cancel(request, attempt):
                if request in self._running and self._running[request].job.attempt == attempt:
                    del self._running[request]

    def held(self) -> list[m.Held]:
        return [m.Held(name, run.job.attempt, run.position) for name, run in self._running.items()]

    def held_count(self) -> int:
        return len(self._running)

    def step(self) -> None:
        """One token for each request."""
        batches: dict[str, list[m.Message]] = {}
        for index, run in enumerate(list(self._running.values())):
            job, token = run.job, self._tokens[(run.position + 97 * index) % len(self._tokens)]
            last = run.position + 1 >= job.params.max_tokens
            tokens = m.Output(job.request, job.attempt, run.position, [token], "length" if last else None)
            batches.setdefault(job.detokenizer, []).append(tokens)
            run.position += 1
            if last:
                del self._running[job.request]
        for address, batch in batches.items():
            if address not in self._detokenizers:
                self._detokenizers[address] = self._network.connect(self._network.socket(zmq.PUSH), address)
            send(self._detokenizers[address], batch)


def run_workers(router: str, count: int, step_seconds: float, vocab_size: int) -> None:
    """Serve for ever. Each worker steps every `step_seconds`, and they are spread evenly over that time."""
    network = Network(Settings())
    workers = [SimulatedWorker(network, router, f"simulated-{index}", vocab_size) for index in range(count)]
    due = time.monotonic()
    while True:
        for worker in workers:
            worker.receive()
            worker.step()
            due = max(due + step_seconds / count, time.monotonic() - step_seconds)
            if (early := due - time.monotonic()) > 0.001:
                time.sleep(early)
