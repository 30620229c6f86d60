"""Measure output tokens/s at 1 and 16 streams on the default model. It needs a quiet machine.

A shared host's speed drifts within seconds. So both clusters stay up, and take short turns on the same prompts, in an
order that reverses every time. The result is the median ratio of neighbouring turns. Each round starts both afresh.
"""

import json
import statistics
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from itertools import product
from pathlib import Path

from tests.support.clusters import as_flags, run_cli

PROMPTS = {1: 2, 16: 16}  # in one turn, by streams


def throughput(cluster, streams, skip, output_len):
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "result.json")
        load = {"max_concurrency": streams, "num_prompts": PROMPTS[streams], "warmup": 0, "skip": skip}
        flags = as_flags(load | {"output_len": output_len, "ignore_eos": True, "out": out})
        done = run_cli("bench", cluster.url, *flags, timeout=None)
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads(out.read_text())["output_throughput"]


def add_arguments(parser):
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--turns", type=int, default=5, help="of each checkout in a round, after one to warm up")
    parser.add_argument("--streams", type=int, nargs="+", choices=PROMPTS, default=list(PROMPTS))
    parser.add_argument("--output-len", type=int, default=128)
    parser.add_argument("--at-least", type=float, default=0.97, help="fail below this median ratio")


def run(checkouts, options):
    pairs = defaultdict(list)
    for number in range(options.rounds):
        with ExitStack() as stack:
            clusters = {each: stack.enter_context(each.serve()) for each in checkouts[:: -1 if number % 2 else 1]}
            skip = 0
            for turn, streams in product(range(options.turns + 1), options.streams):
                order = checkouts[:: -1 if (number + turn) % 2 else 1]
                rates = {each: throughput(clusters[each], streams, skip, options.output_len) for each in order}
                skip += PROMPTS[streams]
                if turn:
                    pairs[streams].append(pair := [rates[each] for each in checkouts])
                    print(f"round {number + 1}, {streams} at once: {pair[0]:.1f} here, {pair[1]:.1f} there", flush=True)
    medians = []
    for streams, found in pairs.items():
        low, median, high = statistics.quantiles([this / other for this, other in found], n=4)
        this, other = map(statistics.median, zip(*found))
        medians.append(median)
        print(f"{streams} at once: {this:.1f} tokens/s here, {other:.1f} there; median ratio {median:.3f}", end="")
        print(f" (quartiles {low:.3f} and {high:.3f}, over {len(found)} pairs)")
    sys.exit(min(medians) < options.at_least)
