"""Measures what one heavy client does to the others, on a tiny model with real processes.

python -m tests.e2e.noisy_neighbours [CASE ...]
"""

import argparse
import itertools
import re
import signal
import sys
import time
from pathlib import Path
from typing import NamedTuple

from tests.e2e.noisy_neighbours.cases import CASES, CHAT, encoded
from tests.e2e.noisy_neighbours.clients import Client, PlainStreams
from tests.e2e.noisy_neighbours.cluster import running_cluster
from tests.support.clients import wait_until_idle
from tests.support.clusters import wait_for

LONGEST_GAP = 1.0  # seconds
STEEPEST_GROWTH = 15  # for ten times the input: linear, with room for the processor's caches and for noise
LEAST_CPU, LEAST_MEGABYTES = 0.05, 4  # smaller figures are too coarse to multiply
AFTERMATH_SECONDS, AFTERMATH_CPU = 0.5, 0.06  # clock ticks and heartbeats make up to this much

HEADING = f"""\
gap: the longest in a plain stream, or in the wait for a bystander's answer; under {LONGEST_GAP:g} s
cpu, MB: the router's, for the heavy client alone; at most {STEEPEST_GROWTH} times as much for 10 times the input
children: the part of cpu that the router's child processes took, to compile grammars and to tokenize huge texts
after: CPU seconds of all processes, from 1 s to {1 + AFTERMATH_SECONDS:g} s after a hang-up; at most {AFTERMATH_CPU:g}

{"":20}{"at a tenth of the limit":>26}{"at the limit":>26}
{"case":20}{"     s   gap    cpu     MB" * 2} children  after  dead"""


class Figures(NamedTuple):
    seconds: float
    gap: float
    cpu: float
    megabytes: float
    children: float

    def __str__(self):
        return f"{self.seconds:6.1f}{self.gap:6.2f}{self.cpu:7.2f}{self.megabytes:7.0f}"


def peak_megabytes(cluster):
    status = Path(f"/proc/{cluster.processes['router'].pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024


def measure(cluster, case, share, resting_megabytes, misses):
    """The router's costs come from a run without the plain stream, whose own vary too much to be subtracted."""
    seconds, gap = beside_a_stream(cluster, case, share, misses)
    wait_until_idle(cluster)
    behaviour, before = case.make(share), cluster.cpu_seconds("router")
    with Client(cluster.url, behaviour) as heavy:
        heavy.join()
    wait_until_idle(cluster)
    own, children = (now - then for now, then in zip(cluster.cpu_seconds("router"), before))
    megabytes = peak_megabytes(cluster) - resting_megabytes
    misses += [f"the heavy client, alone: {heavy.error}"] if heavy.error else []
    return Figures(seconds, gap, own + children, megabytes, children)


def beside_a_stream(cluster, case, share, misses):
    """The heavy client's seconds, and the longest gap."""
    behaviour, wait, began = case.make(share), 0.0, time.monotonic()
    with PlainStreams(cluster.url) as plain, Client(cluster.url, behaviour) as heavy:
        if case.bystander:
            time.sleep(0.3)
            asked = time.monotonic()
            with Client(cluster.url, lambda own: own.read(own.post(CHAT, encoded(case.bystander)))) as bystander:
                bystander.join()
            wait = time.monotonic() - asked
            misses += [f"the bystander: {bystander.error}"] if bystander.error else []
        heavy.join()
        seconds = time.monotonic() - began
        heard = plain.events  # clearing up after the heavy client may stall the plain stream too
        wait_for(lambda: plain.events > heard + 50 or plain.error, "the plain stream to go on", interval=0.02)
    misses += [f"the {name} client: {own.error}" for name, own in (("plain", plain), ("heavy", heavy)) if own.error]
    gaps = plain.gaps | {"before the bystander's answer": wait}
    misses += [f"a gap of {gap:.2f} s {where}" for where, gap in gaps.items() if gap >= LONGEST_GAP]
    return seconds, max(gaps.values())


def after_a_hang_up(cluster, case, seconds, misses):
    """The heavy client again, alone. It leaves after `seconds`."""
    with Client(cluster.url, case.make(1)) as heavy:
        heavy.join(seconds)
    time.sleep(1)
    before = {role: sum(cluster.cpu_seconds(role)) for role in cluster.processes}
    state = cluster.get("/cluster")
    time.sleep(AFTERMATH_SECONDS)
    spent = {role: sum(cluster.cpu_seconds(role)) - then for role, then in before.items()}
    if round(sum(spent.values()), 2) > AFTERMATH_CPU:
        misses.append(f"{max(spent, key=spent.get)} works on after a hang-up")
    if state["requests"] or any(worker["kv_pages_used"] for worker in state["workers"]):
        misses.append("requests or pages are held after a hang-up")
    return sum(spent.values())


def run(cluster, name, case):
    """Print the case's line, and return what it missed."""
    misses = []
    cluster.renew_router()
    with PlainStreams(cluster.url):  # warms the new router up
        time.sleep(0.1)
    resting = peak_megabytes(cluster)
    print(f"{name:20}", end="", flush=True)
    tenth = measure(cluster, case, 0.1, resting, misses) if case.scaled else None
    print(f"{tenth or ''!s:26}", end="", flush=True)
    full = measure(cluster, case, 1, resting, misses)
    print(f"{full}{full.children:9.2f}", end="", flush=True)
    wait_until_idle(cluster)
    after = after_a_hang_up(cluster, case, min(full.seconds / 3, 2), misses)
    dead = int(cluster.metric("twostroke_workers_lost_total")) + len(cluster.dead())
    misses += [f"{dead} taken for dead"] if dead else []
    if tenth and full.cpu > STEEPEST_GROWTH * max(tenth.cpu, LEAST_CPU):
        misses.append("CPU time grows faster than the input")
    if tenth and full.megabytes > STEEPEST_GROWTH * max(tenth.megabytes, LEAST_MEGABYTES):
        misses.append("memory grows faster than the input")
    print(f"{after:7.2f}{dead:6}", *(f"\n    MISS: {miss}" for miss in misses), flush=True)
    return misses


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: all of {', '.join(CASES)}")
    names = parser.parse_args().cases or list(CASES)
    if unknown := set(names) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the cluster is stopped
    print(HEADING, flush=True)
    began, missed = time.monotonic(), []
    for model, group in itertools.groupby(names, lambda name: (CASES[name].vocabulary, CASES[name].context)):
        with running_cluster(*model) as cluster:
            missed += [name for name in group if run(cluster, name, CASES[name])]
    print(f"\n{len(names)} cases in {time.monotonic() - began:.0f} s; missed: {', '.join(missed) or 'none'}")
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
