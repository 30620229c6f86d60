"""Drives engines as a worker's loop would."""

import random
import time
from dataclasses import dataclass, field

from twostroke.cluster.settings import Settings
from twostroke.decode.build import build_decode_engine
from twostroke.engine.events import Failed, Handoff, Output, Preempted, Reserved
from twostroke.engine.loader.runner_loader import load_runner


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
        return build_decode_engine(settings, load_runner(settings))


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


def run(engine, requests, prefill=None):
    """Serve (prompt, params) pairs to their ends, through a hand-off if there is a `prefill` engine."""
    answers = [Answer() for _ in requests]

    def admit(index):
        enter = engine.reserve if prefill else engine.add
        enter(index, *requests[index], answers[index].tokens, arrival=index)

    def handle(event):
        answer = answers[event.key]
        match event:
            case Output():
                answer.take(event)
                if event.finish:
                    engine.cancel(event.key)
            case Reserved():
                prefill.add(event.key, *requests[event.key], answer.tokens, handoff_from=event.held_tokens)
            case Handoff():
                assert engine.receive(event.key, event.first_page, event.page_count, event.payload, event.first_token)
            case Preempted():
                if prefill:
                    prefill.cancel(event.key)
                admit(event.key)
            case Failed():
                answer.failure = event.reason

    for index in range(len(requests)):
        admit(index)
    workers = [engine, prefill] if prefill else [engine]
    while any(not worker.idle or worker.compiling for worker in workers):
        if all(worker.idle for worker in workers):
            time.sleep(0.001)
        for worker in workers:
            for event in worker.step():
                handle(event)
    assert all(answer.finish or answer.failure for answer in answers)
    assert all(worker.gauges().pages_used == 0 and not worker.keys() for worker in workers)
    return answers


def one(engine, tokens, params, prefill=None):
    return run(engine, [(tokens, params)], prefill)[0]
