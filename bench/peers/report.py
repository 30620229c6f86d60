"""The tables of the peers benchmark: medians over rounds, and ratios within one run."""

import statistics
from collections.abc import Sequence
from typing import Any

from twostroke.bench.load.report import figure, print_table
from twostroke.bench.peers.llama import LLAMA
from twostroke.bench.peers.rows import LOADS
from twostroke.bench.peers.servers import NAMES, OURS, VLLM

# Our arms, with the peers of their precision
PEERS = {
    "twostroke": (*(name for name, arm in LLAMA.items() if arm.precision in ("F16", "BF16")), *VLLM),
    "twostroke-int4": tuple(name for name, arm in LLAMA.items() if arm.precision.startswith("Q4")),
}
SAME_TEXT = {
    "16-bit": ("twostroke", "twostroke-no-draft", "twostroke-prefill0"),
    "4-bit": ("twostroke-int4", "twostroke-int4-no-draft"),
}

Run = dict[str, Any]


def median(run: Run, server: str, row: str, *path: str) -> float | None:
    found = []
    for result in run["results"]:
        if (result["server"], result["row"]) == (server, row) and "error" not in result:
            for key in path:
                result = result[key]
            if result is not None:
                found.append(result)
    return float(statistics.median(found)) if found else None


def faster_peer(run: Run, row: str, ours: str = "twostroke", key: str = "output_throughput") -> str | None:
    """By a speed, or by a time in milliseconds."""
    figures = {peer: found for peer in PEERS[ours] if (found := median(run, peer, row, key))}
    return (min if key.endswith("_ms") else max)(figures, key=figures.__getitem__, default=None)


def ratio_to_peer(run: Run, row: str, key: str, ours: str = "twostroke") -> float | None:
    peer = faster_peer(run, row, ours, key)
    return _ratio(median(run, ours, row, key), median(run, peer, row, key)) if peer else None


def print_run(run: Run) -> None:
    measured = {(result["server"], result["row"]) for result in run["results"]}
    rows = [row for row in LOADS if any(row == each for _, each in measured)]
    servers = [name for name in NAMES if any((name, row) in measured for row in rows)]
    rounds = max((result["round"] for result in run["results"]), default=0)
    print(f"\n{run['model']} on {run['cores']} cores of {run['processor']}; medians of {rounds} rounds")
    if limits := run.get("limits"):
        print(f"Measured limits: {limits['bytes_per_second'] / 1e9:.1f} GB/s, {limits['flops'] / 1e9:.0f} GFLOP/s")
    if rows:
        _print_metric(run, "Output tokens/s", "output_throughput", servers, rows)
        _print_metric(run, "Time to first token, ms", "median_ttft_ms", servers, rows)
    _print_gaps(run)
    print()
    for line in _findings(run, rows):
        print(line)


def _print_metric(run: Run, title: str, key: str, servers: Sequence[str], rows: Sequence[str]) -> None:
    table = [[server, *(figure(median(run, server, row, key)) for row in rows)] for server in servers]
    for ours in [name for name in PEERS if name in servers]:
        table.append([f"{ours} / faster peer", *(figure(ratio_to_peer(run, row, key, ours), 2) for row in rows)])
        if key == "output_throughput":
            lengths = (median(run, ours, row, "spec_decode_acceptance_length") for row in rows)
            table.append(["faster peer", *(faster_peer(run, row, ours) or "-" for row in rows)])
            table.append([f"{ours}'s AL", *(figure(length, 2) for length in lengths)])
    print()
    print_table([title, *(f"{LOADS[row].workload}, {LOADS[row].streams}" for row in rows)], table)


def _print_gaps(run: Run) -> None:
    table = []
    for server in NAMES:
        quiet, busy = (median(run, server, "gap", span, "p99") for span in ("quiet", "busy"))
        if quiet and busy:
            longest, rate = (
                median(run, server, "gap", "busy", "max"),
                median(run, server, "gap", "long_prompts_per_second"),
            )
            table.append([server, figure(quiet), figure(busy), figure(busy / quiet), figure(longest), figure(rate)])
    if table:
        print()
        print_table(["Event gap, ms", "p99 quiet", "p99 busy", "ratio", "longest", "long prompts/s"], table)


def _findings(run: Run, rows: Sequence[str]) -> list[str]:
    lines = []
    int8 = (median(run, server, "chat1", "output_throughput") for server in ("twostroke-int8", "llama-q8"))
    if ratio := _ratio(*int8):
        lines.append(f"int8 against Q8_0, one chat stream: {ratio:.2f} times")
    for row in rows:
        speeds = (median(run, server, row, "output_throughput") for server in SAME_TEXT["4-bit"])
        if ratio := _ratio(*speeds):
            lines.append(f"int4 with its draft against without, {row}: {ratio:.2f} times")
    if limits := run.get("limits"):
        if run.get("int4_bytes") and (tpot := median(run, "twostroke-int4-no-draft", "chat1", "median_tpot_ms")):
            size, share = run["int4_bytes"] / 1e9, run["int4_bytes"] / (tpot / 1000) / limits["bytes_per_second"]
            lines.append(f"Without drafts, one stream reads its {size:.2f} GB of int4 at {share:.0%} of the bandwidth")
        if tpot := median(run, "twostroke-no-draft", "chat1", "median_tpot_ms"):
            share = run["weight_bytes"] / (tpot / 1000) / limits["bytes_per_second"]
            lines.append(
                f"Without drafts, one stream keeps pace with all its 16-bit weights at {share:.0%} of the bandwidth"
            )
        ttft, tokens, count = (
            median(run, "twostroke", "long1", key) for key in ("mean_ttft_ms", "total_input_tokens", "completed")
        )
        if ttft and tokens and count:
            rate = tokens / count / (ttft / 1000)
            share = 2 * run["layer_parameters"] * rate / limits["flops"]
            lines.append(f"Long prompts: {rate:,.0f} tokens/s, whose matrix products are {share:.0%} of the FLOP/s")
    if memory := run.get("memory"):
        arm, pss = run.get("headline", "twostroke"), memory["pss_bytes"]
        lines.append(f"Memory (PSS) of the {memory['processes']} processes of {arm}: {pss / 1e9:.2f} GB")
        if kv := memory.get("kv_bytes"):
            lines[-1] += f", and {(pss - kv) / 1e9:.2f} GB without their KV pages"
        if worker := memory.get("worker_bytes"):
            lines.append(f"A worker adds at most {worker / 1e6:.0f} MB, KV pages apart")
    if "replacement_seconds" in run:
        lines.append(f"A killed decode worker's replacement joins after {run['replacement_seconds']:.1f} s")
    if "second_start_seconds" in run:
        lines.append(f"A second start answers its first request after {run['second_start_seconds']:.1f} s")
    if "idle_cores" in run:
        lines.append(f"The waiting servers together used {run['idle_cores']:.1%} of a core")

    for precision, arms in SAME_TEXT.items():
        texts: dict[tuple[str, int], list[str]] = {}
        for result in run["results"]:
            if result["server"] in arms and result["row"] in rows and "error" not in result:
                texts.setdefault((result["row"], result["round"]), []).append(result["text_sha256"])
        if compared := [digests for digests in texts.values() if len(digests) > 1]:
            same = sum(len(set(digests)) == 1 for digests in compared)
            lines.append(f"Our {precision} arms wrote the same text in {same} of {len(compared)} comparisons")
    if not any(result["server"] not in OURS for result in run["results"]):
        lines.append("No peer ran: see --llama-env and --vllm-env")
    return lines + [
        f"FAILED: {each['server']}, {each['row']}: {each['error']}" for each in run["results"] if "error" in each
    ]


def _ratio(ours: float | None, theirs: float | None) -> float | None:
    return ours / theirs if ours and theirs else None
