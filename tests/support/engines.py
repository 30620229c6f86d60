"""Drives engines through the real workers' state machines, with the test in the place of the router and the link."""

import random
import time
from dataclasses import dataclass, field, replace

from twostroke.cluster import messages as m
from twostroke.cluster.kv_transfer.connector import Received, Sent
from twostroke.cluster.settings import Settings
from twostroke.decode.engine import make_decode_engine
from twostroke.decode.worker import DecodeWorker
from twostroke.engine.loader.runner_loader import load_runner
from twostroke.prefill.worker import PrefillWorker


class Engines:
    """Makes engines for one tiny model."""

    def __init__(self, model, heads):
        self.model, self.heads = model, heads

    def __call__(self, draft="none", length="auto", **flags):
        flags = {
            "kv_tokens": 4096,
            "max_running": 16,
            "max_model_len": 512,
            "device": "cpu",
            "threads": 1,
        } | flags
        draft = str(self.heads.get(draft, draft))
        settings = Settings(model=str(self.model), draft=draft, draft_length=str(length), **flags)
        return make_decode_engine(settings, load_runner(settings))


@dataclass
class Answer:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    outputs: list = field(default_factory=list)
    finish: str | None = None
    failure: str | None = None

    def take(self, event):
        assert self.finish is None and event.position == len(self.tokens)
        self.tokens += event.tokens
        self.logprobs += event.logprobs or []
        self.outputs.append(event)
        self.finish = event.finish


def prompt(length, seed=0):
    return random.Random(seed).choices(range(3, 259), k=length)


class Port:
    """A worker's outbox and KV connector."""

    def __init__(self, messages, capacity):
        self.messages, self.capacity = messages, capacity
        self.saved, self.events = [], []

    def to_router(self, message):
        self.messages.append(message)

    def to_detokenizer(self, address, output):
        self.messages.append(output)

    def flush(self):
        pass

    def save(self, peer, chunk, payload):
        self.saved.append((peer, chunk, payload))

    def poll(self):
        events, self.events = self.events, []
        return events

    def cancel(self, key):
        self.saved = [item for item in self.saved if (item[1].request, item[1].attempt) != key]


class Pair:
    """A decode worker, and perhaps a prefill worker. `answers` and `jobs` are by request."""

    def __init__(self, decode, prefill=None, capacity=2**27):
        self.messages, self.jobs, self.answers, self.chunks = [], {}, {}, []
        self.decode = DecodeWorker(decode, *[Port(self.messages, capacity)] * 2)
        self.prefill = prefill and PrefillWorker(prefill, *[Port(self.messages, capacity)] * 2)
        self.workers = [self.decode, self.prefill] if prefill else [self.decode]
        self.local = lambda job: not prefill

    def open(self, job):
        self.jobs[job.request] = job
        self.answers.setdefault(job.request, Answer(list(job.output)))
        self.decode.handle(m.Admit(job, self.local(job)))

    def cancel(self, request):
        job = self.jobs.pop(request)
        for worker in self.workers:
            worker.handle(m.Cancel(request, job.attempt))
        return job

    def restart(self, request):
        job = self.cancel(request)
        self.open(replace(job, attempt=job.attempt + 1, output=list(self.answers[request].tokens)))

    def on_reserved(self, job, held_tokens):
        self.prefill.handle(m.Prefill(job, held_tokens, ("decode",)))

    def on_dropped(self, job, reason):
        assert reason == "preempted"
        self.restart(job.request)

    def deliver(self):
        """Move the oldest chunk across the link."""
        _, chunk, payload = self.prefill.connector.saved.pop(0)
        assert len(payload) == self.decode.engine.executor.payload_bytes(chunk)
        self.chunks.append((chunk, payload))
        self.prefill.connector.events.append(Sent(chunk, len(payload)))
        self.decode.connector.events.append(Received(chunk, payload))

    def step(self):
        for worker in reversed(self.workers):
            worker.step()
            self.route()

    def route(self):
        while self.messages:
            message = self.messages.pop(0)
            job = self.jobs.get(message.request)
            if job is None or job.attempt != message.attempt:
                continue
            match message:
                case m.Output():
                    self.answers[job.request].take(message)
                    if message.finish:
                        self.cancel(job.request)
                case m.Reserved():
                    self.on_reserved(job, message.held_tokens)
                case m.Dropped():
                    self.on_dropped(job, message.reason)
                case m.Failed():
                    self.answers[job.request].failure = message.reason
                    self.cancel(job.request)

    @property
    def busy(self):
        ports = [worker.connector for worker in self.workers]
        moving = self.messages or any(port.saved or port.events for port in ports)
        return bool(moving) or any(worker.timeout() is not None for worker in self.workers)

    def finish(self):
        while self.busy:
            if all(worker.engine.idle for worker in self.workers):
                time.sleep(0.001 * any(worker.engine.awaits_masks for worker in self.workers))
            self.step()
            while self.prefill and self.prefill.connector.saved:
                self.deliver()
        assert not self.jobs
        for worker in self.workers:
            assert not worker.held() and not any(pool.used for pool in worker.engine.cache.pools)
        return list(self.answers.values())


def run(engine, requests, prefill=None):
    """Serve (prompt, params) pairs to their ends, through a hand-off if there is a `prefill` engine."""
    pair = Pair(engine, prefill)
    for index, request in enumerate(requests):
        pair.open(m.Job(str(index), *request, arrival=index))
    return pair.finish()


def one(engine, tokens, params, prefill=None):
    return run(engine, [(tokens, params)], prefill)[0]
