"""Three tiny models with their drafts, and workers of any layouts with real links between them."""

import contextlib
import itertools
import os
import runpy
import time
from dataclasses import replace

import numpy

from tests.support.engines import Pair, prompt
from tests.support.published import write_published
from tests.support.tiny import write_head, write_model
from tests.support.tiny_families import DSPARK, write_family
from twostroke.cluster import messages as m
from twostroke.cluster.network import Network
from twostroke.cluster.sampling import SamplingParams
from twostroke.cluster.settings import Settings
from twostroke.decode.engine import make_decode_engine
from twostroke.decode.worker import DecodeWorker
from twostroke.engine.executor.base import MultiRankExecutor
from twostroke.engine.executor.start import load_executor, open_connector, open_tiers
from twostroke.engine.kv_cache.tiers.tiered_cache import TieredCache
from twostroke.engine.worker import make_engine
from twostroke.prefill.worker import PrefillWorker

MODES = {
    "TP": {},
    "DP": {"dp_attention": True},
    "EP": {"expert_parallel": True},
    "DP+EP": {"dp_attention": True, "expert_parallel": True},
}
USUAL = {
    "kv_tokens": 8192,
    "max_running": 8,
    "max_model_len": 512,
    "step_tokens": 96,
    "draft_length": "3",
    "device": "cpu",
    "threads": 1,
}
SEEDED = SamplingParams(20, temperature=0.8, seed=5, logprobs=2)
PLAIN = [(prompt(length, length), SamplingParams(12, temperature=length % 2, seed=1)) for length in (1, 32, 75, 140)]
HOOKED = [
    (prompt(270, 1), SEEDED),
    (prompt(17, 2), replace(SEEDED, temperature=0, frequency_penalty=1.5, repetition_penalty=1.3)),
    (prompt(48, 3), SamplingParams(9)),
    (prompt(40, 4), replace(SEEDED, prompt_logprobs=1, logit_bias=((7, 4.0),))),
    (prompt(130, 5), replace(SEEDED, top_k=20)),
]


_numbers = itertools.count()


def write_tiny(folder, name, **changes):
    """The model and its draft, as settings. Each has heads and experts enough for 4 ranks."""
    if name == "dense":
        model = write_model(folder / "model", **changes)
        return {"model": str(model), "draft": str(write_head(folder / "head", model))}
    if name == "qwen3.5":
        return {"model": str(write_family(folder, "qwen3_5_moe_text", num_experts=8, **changes))}
    if name == "v4":
        sizes = DSPARK | {"o_groups": 4, "n_routed_experts": 8, "compress_rate_hca": 128}
        return {"model": str(write_published(folder, "DeepSeek-V4", **sizes | changes)[0])}
    return {"model": str(write_family(folder, name, **changes))}


def run_in_other_ranks(code, folder, monkeypatch):
    """At the start of each process from now on."""
    with open(folder / "sitecustomize.py", "a") as file:
        print(code, file=file)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


def round_rows_alike(folder, monkeypatch):
    """numpy's BLAS, unlike a GPU, rounds a row by its place in the tile. So no rank's interpreter may use it."""
    plain = 'lambda a, b, dtype: numpy.einsum("ik,kj->ij", a.astype(dtype), b.astype(dtype))'
    run_in_other_ranks(f"import numpy; numpy.matmul = {plain}", folder, monkeypatch)
    monkeypatch.setattr(numpy, "matmul", numpy.matmul)
    runpy.run_path(str(folder / "sitecustomize.py"))


class Node:
    """An executor with its connectors, on which any number of workers can be made in turn."""

    def __init__(self, **flags):
        self.settings = Settings(**USUAL | flags).for_role("decode")
        self.executor = load_executor(self.settings)
        self.connector = open_connector(self.settings, self.executor, Network(self.settings), lambda: None)
        self.tiers = open_tiers(self.settings, self.executor, lambda: None)

    def worker(self, kind, outbox):
        """With empty pools."""
        engine = (make_decode_engine if kind is DecodeWorker else make_engine)(self.settings, self.executor)
        tiers = TieredCache(engine.cache, self.executor, self.tiers, 2**24) if self.tiers else None
        return kind(engine, self.connector, outbox, tiers)

    def close(self):
        if isinstance(self.executor, MultiRankExecutor):
            self.executor.close()


def open_node(**flags):
    return contextlib.closing(Node(**flags))


class LinkedPair(Pair):
    def __init__(self, decode, prefill=None):
        self.messages, self.jobs, self.answers, self.ranks = [], {}, {}, {}
        self.decode, self.prefill = decode.worker(DecodeWorker, self), prefill and prefill.worker(PrefillWorker, self)
        self.workers = [self.decode, self.prefill] if prefill else [self.decode]
        self.local = lambda job: not prefill

    def to_router(self, message):
        if isinstance(message, m.Reserved):
            self.ranks[message.request] = message.rank
        self.messages.append(message)

    def to_detokenizer(self, address, output):
        self.messages.append(output)

    def flush(self):
        pass

    def on_reserved(self, job, held_tokens):
        ends, rank = self.decode.connector.addresses, self.ranks[job.request]
        self.prefill.handle(m.Prefill(job, held_tokens, ends if rank is None else (ends[rank],)))

    def serve(self, requests):
        """Each one's tokens, logprobs and prompt logprobs."""
        self.submit(requests)
        return self.wait(len(requests))

    def submit(self, requests):
        for request, number in zip(requests, _numbers):
            self.open(m.Job(str(number), *request, arrival=number))

    def wait(self, count):
        deadline = time.monotonic() + 150
        while self.jobs or any(worker.held() or _is_saving(worker) for worker in self.workers):
            assert time.monotonic() < deadline
            self.step()
            time.sleep(0.001 * all(worker.engine.idle for worker in self.workers))
        answers = list(self.answers.values())[-count:]
        assert all(answer.finish for answer in answers)
        return [(answer.tokens, answer.logprobs, answer.outputs[0].prompt_logprobs) for answer in answers]

    def both_rounds(self):
        return self.serve(PLAIN), self.serve(HOOKED)


def _is_saving(worker):
    return worker.tiers and any(stats.pending_pages for stats in worker.tiers.stats.values())
