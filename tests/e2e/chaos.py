"""Kills and freezes the processes of a real cluster while it streams, and checks that no client can tell.

Only a dead router's own connections break. Its clients that asked for a background response resume on another router.

python -m tests.e2e.chaos [--faults 300] [--seed 0] [--model MODEL] [--redis]

SIGTERM ends it after the present fault, with the report so far.
"""

import argparse
import contextlib
import math
import os
import random
import re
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
from itertools import takewhile
from pathlib import Path

import psutil

from tests.e2e.resuming import KINDS, read_resumed, response_requests
from tests.e2e.traffic import mixed_requests, read_stream
from tests.support.clients import wait_until_idle
from tests.support.clusters import start_cluster, wait_for
from twostroke.cluster.settings import Settings

STREAMS = 16
RESUMING = 6  # further streams, of background responses
ROLES = ("router", "prefill", "decode", "detokenizer")
DEADLINES = {"kill": 0.5, "freeze": 10.0}  # seconds until a request is admitted again, with a spare worker alive
# Half of what a stream would wait if anything waited for the router to be taken for dead
BYSTANDER_PAUSE = Settings.heartbeat_timeout / 2
FLOWING = 0.5  # a stream that was silent for longer than this before a fault was held up by an earlier one


@dataclass
class StruckRouter:
    when: float
    ports: set  # of its clients
    alone: bool
    has_died: bool = True
    next_fault_at: float = math.inf


@dataclass
class Report:
    faults: Counter = field(default_factory=Counter)
    readmitted_after: defaultdict = field(default_factory=lambda: defaultdict(list))
    readmissions: int = 0
    taken_for_dead: int = 0
    answers: int = 0
    while_recovering: int = 0
    failures: list = field(default_factory=list)
    longest_pause: float = 0.0
    # Of routers' faults
    struck: list = field(default_factory=list)
    cut_off: int = 0  # ordinary streams that ended with their router
    bystanders: list = field(default_factory=list)  # other routers' streams: the longest pause until the next fault
    newcomers: list = field(default_factory=list)  # of those that began after the fault, the wait for a first event
    background: int = 0
    broken: int = 0
    refused: int = 0
    taken_over_at: list = field(default_factory=list)  # tokens
    longest_background_pause: float = 0.0

    def late(self):
        late = any(max(self.readmitted_after[kind], default=0) > limit for kind, limit in DEADLINES.items())
        return late or max(self.bystanders, default=0) > BYSTANDER_PAUSE

    def __str__(self):
        lines = [f"{count:4} x {kind} {role}" for (role, kind), count in sorted(self.faults.items())]
        lines.append(f"{self.answers} answers, {self.while_recovering} of them while waiting for a replacement")
        lines.append(f"{len(self.failures)} failed or changed")
        lines.append(f"{self.taken_for_dead} workers taken for dead, {self.readmissions} requests admitted again")
        for kind, limit in DEADLINES.items():
            if times := self.readmitted_after[kind]:
                median, longest = statistics.median(times), max(times)
                lines.append(f"  after a {kind}: median {median:.3f} s, longest {longest:.3f} s (limit {limit} s)")
        lines.append(f"longest pause in a stream: {self.longest_pause:.2f} s")
        lines.append(f"{self.background} of the answers in the background, which resumed {self.broken} broken streams")
        midway = sum(map(bool, self.taken_over_at))
        lines.append(f"  {len(self.taken_over_at)} taken over by another router, {midway} of them behind a token")
        lines.append(f"  longest pause: {self.longest_background_pause:.2f} s; {self.refused} x 503 of the store")
        lines.append(f"{self.cut_off} ordinary streams ended with their own router")
        if pauses := self.bystanders:
            median, longest = statistics.median(pauses), max(pauses)
            lines.append(f"{len(pauses)} ran on another meanwhile")
            lines.append(f"  longest pause: median {median:.2f} s, longest {longest:.2f} s (limit {BYSTANDER_PAUSE} s)")
        if waits := self.newcomers:
            median, longest = statistics.median(waits), max(waits)
            lines.append(f"  {len(waits)} began meanwhile, and waited: median {median:.2f} s, longest {longest:.2f} s")
        return "\n".join(lines + [f"FAILED: {failure}" for failure in self.failures[:10]])


class Clients:
    def __init__(self, cluster, report, rng, max_tokens):
        self.cluster, self.report, self.openai = cluster, report, cluster.client()
        self.stop, self.recovering, self.lock = threading.Event(), threading.Event(), threading.Lock()
        requests = mixed_requests(2 * STREAMS, max_tokens, seed=rng.random())
        responses = response_requests(2 * len(KINDS), max_tokens, seed=rng.random())
        create = partial(self.openai.responses.create, model=cluster.model_name)
        with ThreadPoolExecutor(len(requests)) as pool:
            self.cases = list(zip(requests, pool.map(lambda each: read_stream(cluster, *each), requests), strict=True))
            self.responses = list(zip(responses, pool.map(lambda fields: create(**fields), responses), strict=True))
        for request, answer in self.cases:
            assert not answer.error, (answer.error, request)
        self.threads = [
            threading.Thread(target=self.repeat, args=(ask, random.Random(rng.random())))
            for ask in [self.stream] * STREAMS + [self.resume] * RESUMING
        ]

    def __enter__(self):
        for thread in self.threads:
            thread.start()
        return self

    def __exit__(self, *error):
        self.stop.set()
        for thread in self.threads:
            thread.join()
        self.openai.close()

    def repeat(self, ask, rng):
        while not self.stop.is_set():
            try:
                failure = ask(rng)
            except Exception as error:
                failure = repr(error)
            with self.lock:
                self.report.answers += 1
                self.report.while_recovering += self.recovering.is_set()
                self.report.failures += filter(None, [failure])
            if self.recovering.is_set():  # fewer requests, so that the replacement gets some of the cores
                self.stop.wait(rng.uniform(0, 4))

    def stream(self, rng):
        ((path, body), expected), report, began = rng.choice(self.cases), self.report, time.monotonic()
        answer = read_stream(self.cluster, path, body)
        with self.lock:
            meanwhile = [router for router in report.struck if router.when > began]
            if own := [router for router in meanwhile if answer.port in router.ports]:
                is_cut = answer.error and not isinstance(answer.error, tuple | dict)  # and not refused or failed
                if is_cut and any(router.has_died for router in own):
                    report.cut_off += 1
                    return None
            else:
                report.longest_pause = max(report.longest_pause, answer.longest_pause())
                for router in report.struck:
                    if router.alone and began < router.next_fault_at and answer.heard_at:
                        report.bystanders.append(answer.longest_pause(router.when - FLOWING, router.next_fault_at))
                        if began > router.when:
                            report.newcomers.append(min(answer.heard_at[0], router.next_fault_at) - began)
        if answer.error or answer.content != expected.content:
            return f"{path} with seed {body['seed']}: {answer.error or 'another answer'}"
        return None

    def resume(self, rng):
        (fields, expected), report = rng.choice(self.responses), self.report
        answer = read_resumed([self.openai], self.cluster.model_name, fields, rng)
        with self.lock:
            report.background += 1
            report.broken += answer.broken
            report.refused += answer.refused
            report.longest_background_pause = max(report.longest_background_pause, answer.longest_pause)
        return answer.fault(expected)


def processes(cluster, role=None, state=None):
    """Entries of /cluster, routers included."""
    overview = cluster.get("/cluster")
    listed = [*(router | {"role": "router"} for router in overview["routers"]), *overview["workers"]]
    return [entry for entry in listed if role in (None, entry["role"]) and state in (None, entry["state"])]


def wait_until_dropped(cluster, pids):
    wait_for(lambda: all(entry["pid"] not in pids for entry in processes(cluster)), "the router", interval=0.01)


def stop_router(pid, report, alone):
    """Note which clients it holds. It is stopped first, so that it takes no more."""
    router = psutil.Process(pid)
    router.suspend()
    wait_for(lambda: router.status() == psutil.STATUS_STOPPED, "the router to stop", interval=0.001)
    ports = {connection.raddr.port for connection in router.net_connections("tcp") if connection.raddr}
    report.struck.append(StruckRouter(time.monotonic(), ports, alone))


def kill_several(cluster, rng, report):
    """As when a host dies. It may take all workers of a role, and all routers but one."""
    routers = [router["pid"] for router in processes(cluster, "router")]
    spared = rng.choice(routers)
    others = [entry["pid"] for entry in processes(cluster) if entry["pid"] != spared]
    pids = rng.sample(others, rng.randint(2, len(others)))
    for pid in set(pids).intersection(routers):
        stop_router(pid, report, alone=False)
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    report.faults["several", "kill"] += 1
    wait_until_dropped(cluster, pids)


def strike(cluster, role, kind, rng, report):
    if role == "several":
        return kill_several(cluster, rng, report)

    def busy():
        ready = processes(cluster, role, "ready")
        return any(entry["requests"] for entry in ready) and ready

    ready = wait_for(busy, f"a busy {role}", timeout=300, interval=0.02)
    pid = rng.choice([entry["pid"] for entry in ready if entry["requests"]])
    if role == "router" and kind != "pause":
        stop_router(pid, report, alone=True)
    struck_at = time.monotonic()
    os.kill(pid, signal.SIGKILL if kind == "kill" else signal.SIGSTOP)
    report.faults[role, kind] += 1
    if kind == "pause":  # too short to be taken for death
        time.sleep(rng.uniform(0.05, 0.5))
    else:
        wait_until_dropped(cluster, [pid])  # a router drops a worker and admits its requests again in one step
        if len(ready) > 1 and role != "router":
            report.readmitted_after[kind].append(time.monotonic() - struck_at)
    if kind == "pause" or (kind == "freeze" and rng.random() < 0.5):  # else the supervisor replaces it
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)
            if role == "router" and kind == "freeze":
                report.struck[-1].has_died = False


def random_faults(count, rng):
    """`count` kills and freezes, with short pauses thrown in."""
    for _ in range(count):
        role = rng.choices(ROLES, weights=[3, 2, 2, 1])[0]
        if rng.random() < 0.1:
            yield role, "pause"
        yield rng.choices([(role, "kill"), (role, "freeze"), ("several", "kill")], weights=[6, 3, 1])[0]


def count_ready(cluster):
    return Counter(entry["role"] for entry in processes(cluster, state="ready"))


def read_log(log, report):
    """A dead router takes its counters with it, so these come from the log."""
    report.readmissions = len(re.findall(r": attempt \d+ from token", log))
    report.taken_for_dead = len(set(re.findall(r"\(pid (\d+)\) (?:is gone|has fallen silent)", log)))
    report.taken_over_at = [int(tokens) for tokens in re.findall(r"is taken over at token (\d+)", log)]


def disturb(cluster, faults, rng, max_tokens=200, on_fault=lambda report: None):
    report, whole, logged = Report(), count_ready(cluster), len(cluster.log())

    def all_ready(roles):
        ready = count_ready(cluster)
        return all(ready[role] >= whole[role] for role in roles)

    with Clients(cluster, report, rng, max_tokens) as clients:
        for role, kind in faults:
            if not all_ready(roles := ROLES if role == "several" else [role]):
                clients.recovering.set()
                wait_for(partial(all_ready, roles), f"the replacements for {roles}", 400, 0.2)
                clients.recovering.clear()
            wait_for(lambda: cluster.get("/cluster")["requests"] >= STREAMS - 2, "the streams to open")
            for router in report.struck:
                router.next_fault_at = min(router.next_fault_at, time.monotonic())
            strike(cluster, role, kind, rng, report)
            # A request that sees three crashes with no token between them is meant to fail, so wait for progress.
            answers = report.answers - report.cut_off
            wait_for(lambda: report.answers - report.cut_off >= answers + STREAMS // 2, "the streams to go on")  # noqa: B023
            on_fault(report)
    if report.struck:  # a response whose client never learnt its id may be yet to be taken over
        time.sleep(cluster.settings.get("heartbeat_timeout", Settings.heartbeat_timeout) + 1)
    wait_until_idle(cluster)
    read_log(cluster.log()[logged:], report)
    if len(report.struck) >= 10 and not (any(report.taken_over_at) and report.broken and report.bystanders):
        report.failures.append("routers were struck, but the run shows no takeover, resumed stream or bystander")
    return report


def show_progress(report):
    faults = sum(count for (_, kind), count in report.faults.items() if kind != "pause")
    print(
        f"{faults} faults, {report.answers} answers, {len(report.failures)} failed", *report.failures[-1:], flush=True
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", help="default: a tiny one with random weights, and a draft head for it")
    parser.add_argument("--redis", action="store_true", help="keep the responses in a redis-server, not in SQLite")
    arguments = parser.parse_args()
    rng, signals = random.Random(arguments.seed), []
    signal.signal(signal.SIGTERM, lambda number, frame: signals.append(number))
    faults = takewhile(lambda _: not signals, random_faults(arguments.faults, rng))
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        model, draft, store = arguments.model, "auto", Path(folder) / "responses.sqlite"
        if model is None:
            from tests.support.tiny import write_head, write_model

            model = write_model(Path(folder) / "model")
            draft = write_head(Path(folder) / "head", model)
        if arguments.redis:
            from tests.support.tiers import redis_server

            store = stack.enter_context(redis_server(folder)).url
        # A small prefix cache keeps the prefill workers and the links busy.
        layout = {"routers": 2, "prefill": 2, "decode": 2, "prefix_cache_tokens": 2048}
        with start_cluster(model, draft=draft, reasoning_parser="think", response_store=store, **layout) as cluster:
            report = disturb(cluster, faults, rng, on_fault=show_progress)
    print(report, "pages in use are back at 0", sep="\n")
    sys.exit(bool(report.failures or report.late() or signals))


if __name__ == "__main__":
    main()
