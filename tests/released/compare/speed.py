"""Measure output tokens/s at 1 and 16 streams on the default model. It needs a quiet machine.

The checkouts take turns, in an order that reverses every round, and each starts afresh for its turn. This checkout's
`twostroke bench` measures both, with the same prompts.
"""

import json
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from tests.support.clusters import as_flags, run_cli

PROMPTS = {1: 8, 16: 48}  # by streams
WARM_UP = {1: 2, 16: 16}


def throughput(cluster, streams, skip, output_len):
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "result.json")
        load = {"max_concurrency": streams, "num_prompts": PROMPTS[streams], "warmup": WARM_UP[streams], "skip": skip}
        flags = as_flags(load | {"output_len": output_len, "ignore_eos": True, "out": out})
        done = run_cli("bench", cluster.url, *flags, timeout=None)
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads(out.read_text())["output_throughput"]


def add_arguments(parser):
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--output-len", type=int, default=128)
    parser.add_argument("--at-least", type=float, default=0.97, help="fail below this ratio of the medians")


def run(checkouts, options):
    rates = defaultdict(list)
    for number in range(options.rounds):
        for checkout in checkouts[:: -1 if number % 2 else 1]:
            with checkout.serve() as cluster:
                skip = 0
                for streams, count in PROMPTS.items():
                    rate = throughput(cluster, streams, skip, options.output_len)
                    rates[checkout, streams].append(rate)
                    skip += count
                    print(f"round {number + 1}, {checkout.name}, {streams} at once: {rate:.1f} tokens/s", flush=True)
    ratios = []
    for streams in PROMPTS:
        this, other = (statistics.median(rates[checkout, streams]) for checkout in checkouts)
        ratios.append(this / other)
        print(f"{streams} at once: medians of {this:.1f} here and {other:.1f} there, a ratio of {ratios[-1]:.3f}")
    sys.exit(min(ratios) < options.at_least)
