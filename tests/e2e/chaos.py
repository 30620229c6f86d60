"""Kills and freezes the processes of a real cluster while it streams, and checks that no client can tell.

python -m tests.e2e.chaos [--faults 100] [--seed 0] [--model MODEL]
"""

import argparse
import contextlib
import os
import random
import signal
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from tests.e2e.traffic import mixed_requests, read_stream
from tests.support.clients import wait_until_idle
from tests.support.clusters import start_cluster, wait_for

STREAMS = 16
WORKERS = {"prefill": 2, "decode": 2, "detokenizer": 1}
DEADLINES = {"kill": 0.5, "freeze": 10.0}  # seconds until a request is admitted again, with a spare worker alive


@dataclass
class Report:
    faults: Counter = field(default_factory=Counter)
    readmitted_after: defaultdict = field(default_factory=lambda: defaultdict(list))
    readmissions: float = 0
    taken_for_dead: float = 0
    answers: int = 0
    while_recovering: int = 0
    failures: list = field(default_factory=list)
    longest_pause: float = 0.0

    def late(self):
        return [kind for kind, limit in DEADLINES.items() if max(self.readmitted_after[kind], default=0) > limit]

    def __str__(self):
        lines = [f"{count:4} x {kind} {role}" for (role, kind), count in sorted(self.faults.items())]
        lines.append(f"{self.answers} answers, {self.while_recovering} of them while waiting for a replacement")
        lines.append(f"{len(self.failures)} failed or changed; pages in use are back at 0")
        lines.append(
            f"{self.taken_for_dead:.0f} processes taken for dead, {self.readmissions:.0f} requests admitted again"
        )
        for kind, limit in DEADLINES.items():
            if times := self.readmitted_after[kind]:
                median, longest = statistics.median(times), max(times)
                lines.append(f"  after a {kind}: median {median:.3f} s, longest {longest:.3f} s (limit {limit} s)")
        lines.append(f"longest pause in a stream: {self.longest_pause:.2f} s")
        return "\n".join(lines + [f"FAILED: {failure}" for failure in self.failures[:10]])


def stream_until(stop, recovering, cluster, cases, rng, report, lock):
    while not stop.is_set():
        (path, body), expected = rng.choice(cases)
        answer = read_stream(cluster, path, body)
        with lock:
            report.answers += 1
            report.while_recovering += recovering.is_set()
            report.longest_pause = max(report.longest_pause, answer.longest_pause)
            if answer.error or answer.content != expected.content:
                report.failures.append(f"{path} with seed {body['seed']}: {answer.error or 'another answer'}")
        if recovering.is_set():  # fewer requests, so that the replacement gets some of the cores
            stop.wait(rng.uniform(0, 4))


def find_victim(cluster, role):
    """A worker of this role that holds requests, while all its peers are up."""
    ready = cluster.workers(role, "ready")
    return len(ready) >= WORKERS[role] and max(ready, key=lambda worker: worker["requests"])["requests"] and ready


def kill_several(cluster, rng, report):
    """As when a host dies. It may take all workers of a role."""
    pids = {worker["pid"] for worker in rng.sample(cluster.workers(), rng.randint(2, sum(WORKERS.values())))}
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    report.faults["several", "kill"] += 1
    wait_for(lambda: all(worker["pid"] not in pids for worker in cluster.workers()), "the router", interval=0.01)


def strike(cluster, role, kind, rng, report):
    if role == "several":
        return kill_several(cluster, rng, report)
    ready = wait_for(lambda: find_victim(cluster, role), f"a busy {role} worker", timeout=300, interval=0.02)
    pid = rng.choice([worker["pid"] for worker in ready if worker["requests"]])
    struck_at = time.monotonic()
    os.kill(pid, signal.SIGKILL if kind == "kill" else signal.SIGSTOP)
    report.faults[role, kind] += 1
    if kind == "pause":  # too short to be taken for death
        time.sleep(rng.uniform(0.05, 0.5))
    else:
        # The router drops a worker and admits its requests again in one step.
        wait_for(lambda: all(worker["pid"] != pid for worker in cluster.workers()), "the router", interval=0.01)
        if len(ready) > 1:
            report.readmitted_after[kind].append(time.monotonic() - struck_at)
    if kind == "pause" or (kind == "freeze" and rng.random() < 0.5):  # else the supervisor replaces it
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def random_faults(count, rng):
    """`count` kills and freezes, with short pauses thrown in."""
    for _ in range(count):
        role = rng.choices(list(WORKERS), weights=list(WORKERS.values()))[0]
        if rng.random() < 0.1:
            yield role, "pause"
        yield rng.choices([(role, "kill"), (role, "freeze"), ("several", "kill")], weights=[6, 3, 1])[0]


def all_ready(cluster, roles):
    return all(len(cluster.workers(role, "ready")) >= WORKERS[role] for role in roles)


def disturb(cluster, faults, rng, max_tokens=200):
    requests = mixed_requests(2 * STREAMS, max_tokens, seed=rng.random())
    with ThreadPoolExecutor(len(requests)) as pool:
        cases = list(zip(requests, pool.map(lambda request: read_stream(cluster, *request), requests), strict=True))
    for request, answer in cases:
        assert not answer.error, (answer.error, request)
    report, stop, recovering, lock = Report(), threading.Event(), threading.Event(), threading.Lock()
    before, lost = cluster.metric("twostroke_readmissions_total"), cluster.metric("twostroke_workers_lost_total")
    clients = [
        threading.Thread(
            target=stream_until, args=(stop, recovering, cluster, cases, random.Random(rng.random()), report, lock)
        )
        for _ in range(STREAMS)
    ]
    for client in clients:
        client.start()
    try:
        for role, kind in faults:
            roles = list(WORKERS) if role == "several" else [role]
            if not all_ready(cluster, roles):
                recovering.set()
                wait_for(partial(all_ready, cluster, roles), f"the replacements for {roles}", 400, 0.2)
                recovering.clear()
            wait_for(lambda: cluster.get("/cluster")["requests"] >= STREAMS - 2, "the streams to open")
            strike(cluster, role, kind, rng, report)
            # A request that sees three crashes with no token between them is meant to fail, so wait for progress.
            answers = report.answers
            wait_for(lambda: report.answers >= answers + STREAMS // 2, "the streams to go on")  # noqa: B023
    finally:
        stop.set()
        for client in clients:
            client.join()
    wait_until_idle(cluster)
    report.readmissions = cluster.metric("twostroke_readmissions_total") - before
    report.taken_for_dead = cluster.metric("twostroke_workers_lost_total") - lost
    return report


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", help="default: a tiny one with random weights, and a draft head for it")
    arguments = parser.parse_args()
    rng = random.Random(arguments.seed)
    with tempfile.TemporaryDirectory() as folder:
        model, draft = arguments.model, "auto"
        if model is None:
            from tests.support.tiny import write_head, write_model

            model = write_model(Path(folder) / "model")
            draft = write_head(Path(folder) / "head", model)
        # A small prefix cache keeps the prefill workers and the links busy.
        with start_cluster(model, draft=draft, prefill=2, decode=2, prefix_cache_tokens=2048) as cluster:
            report = disturb(cluster, random_faults(arguments.faults, rng), rng)
    print(report)
    sys.exit(bool(report.failures or report.late()))


if __name__ == "__main__":
    main()
