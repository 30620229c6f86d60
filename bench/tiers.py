"""What a KV store gains on agents' traces and after a restart, and what it costs on prompts that never repeat.

Each figure is a ratio between two clusters of one run, with 2 prefill and 2 decode workers each. It exits with 1 if a
target is missed or any text differs.
"""

import dataclasses
import json
import statistics
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer
import uvloop
from typer import Option

from twostroke.bench.harness import run_script, temporary_cluster
from twostroke.bench.load.client import connect
from twostroke.bench.load.measure import Result, measure
from twostroke.bench.load.options import BenchOptions, parse_options
from twostroke.bench.load.replay import Replay
from twostroke.bench.load.report import print_table
from twostroke.cluster import files
from twostroke.cluster.errors import UserError
from twostroke.cluster.pages import PAGE_TOKENS
from twostroke.cluster.settings import Settings

PARTS = ("traces", "cost", "restart")
POOL_SHARE = 0.25  # of the working set, in each worker
RESTART_TOKENS = 4000
RESTARTS = 5  # one varies twofold, with what a virtual machine pays for fresh memory
REPORT_SECONDS = 2.0  # within which a worker's counts reach the router
WRITE_SECONDS = 60.0  # that a store gets to catch up

# No chat template, whose tokens are no part of a trace's ideal.
_RANDOM = BenchOptions("random", chat=False, warmup=0)
_FRESH = dataclasses.replace(_RANDOM, num_prompts=4, max_concurrency=4, input_len=512, output_len=32)


@dataclass(frozen=True)
class Finding:
    title: str
    without_store: float
    with_store: float
    ratio: float
    target: float
    more_is_better: bool
    same_text: bool

    @property
    def met(self) -> bool:
        return self.same_text and (self.ratio >= self.target if self.more_is_better else self.ratio <= self.target)


def main(
    traces: Annotated[Path, typer.Argument(help="A file or a folder of AgentX's traces.")],
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    scale: Annotated[str, Option(help="Multiplies the traces' lengths.")] = "1/64",
    time_scale: Annotated[float, Option(help="Multiplies their pauses.")] = 0.05,
    cache_share: Annotated[
        float, Option(min=0.01, max=POOL_SHARE, help="Of the working set, that each pool keeps for reuse.")
    ] = POOL_SHARE,
    rounds: Annotated[int, Option(min=1, help="Of prompts that never repeat.")] = 24,
    parts: Annotated[str, Option(help="Which to run.")] = ",".join(PARTS),
    out: Annotated[Path | None, Option(help="Write every run's result to this JSON file.")] = None,
) -> None:
    """Measure a cluster with and without --kv-store, which is a temporary folder."""
    chosen = parts.replace(",", " ").lower().split()
    if not chosen or not set(chosen) <= set(PARTS):
        raise UserError(f"--parts must be some of {', '.join(PARTS)}")
    flags = {"workload": str(traces), "scale": scale, "time_scale": time_scale, "chat": False, "warmup": 0}
    replay = Replay(parse_options(flags), whole=True)
    settings = Settings(model=model, prefill=2, decode=2)
    results: dict[str, Result] = {}
    findings: list[Finding] = []
    try:
        if {"traces", "cost"} & set(chosen):
            findings += _side_by_side(_with_small_pools(settings, replay, cache_share), replay, chosen, rounds, results)
        if "restart" in chosen:
            findings.append(_after_a_restart(settings, results))
    finally:
        if out:
            files.write_text(out, json.dumps(results, indent=1) + "\n")
    print(f"\n{model} on {next(iter(results.values()))['hardware']['client']}")
    print_table(("", "No store", "Store", "Ratio", "Target", "Text", ""), map(_row, findings))
    raise typer.Exit(not all(finding.met for finding in findings))


def _with_small_pools(settings: Settings, replay: Replay, cache_share: float) -> Settings:
    """A pool must hold the longest prompt, so a smaller one is had by limiting what it keeps."""
    working_set = replay.working_set()
    pool, kept = (int(working_set * share) // PAGE_TOKENS * PAGE_TOKENS for share in (POOL_SHARE, cache_share))
    print(f"{replay.requests} requests, {working_set:,} distinct tokens; each pool holds {pool:,}, and keeps {kept:,}")
    if pool <= replay.longest_prompt:
        raise UserError(f"such a pool is too small for a prompt of {replay.longest_prompt:,} tokens; give more traces")
    return dataclasses.replace(settings, kv_tokens=pool, prefix_cache_tokens=max(kept, PAGE_TOKENS))


def _side_by_side(
    small: Settings, replay: Replay, parts: list[str], rounds: int, results: dict[str, Result]
) -> Iterator[Finding]:
    with (
        tempfile.TemporaryDirectory() as store,
        temporary_cluster(small) as plain,
        temporary_cluster(dataclasses.replace(small, kv_store=store)) as stored,
    ):
        urls = {"no store": plain, "store": stored}
        for url in urls.values():
            _warm_up(url)
        if "traces" in parts:
            yield from _on_traces(urls, replay, results)
        if "cost" in parts:
            yield _on_fresh_prompts(urls, rounds, results)


def _on_traces(urls: dict[str, str], replay: Replay, results: dict[str, Result]) -> Iterator[Finding]:
    for name, url in urls.items():
        before = _computed_tokens(url)
        result = results[f"traces, {name}"] = _run(url, replay.options, replay)
        result["prompt_tokens_computed"] = _computed_tokens(url) - before
        result["metrics"] = _metrics(url)
        print(
            f"{name}: {result['prompt_tokens_computed']:,} of {result['total_input_tokens']:,} prompt tokens computed, "
            f"against an ideal of {result['ideal_computed_tokens']:,}; median time to first token "
            f"{result['median_ttft_ms']:,.0f} ms; {result['duration']:.0f} s",
            flush=True,
        )
    plain, stored = (results[f"traces, {name}"] for name in urls)
    same = plain["generated_texts"] == stored["generated_texts"]
    computed = plain["prompt_tokens_computed"], stored["prompt_tokens_computed"]
    ideal = stored["ideal_computed_tokens"]
    yield Finding(f"Prompt tokens computed, of an ideal {ideal:,}", *computed, computed[1] / ideal, 1.1, False, same)
    waits = plain["median_ttft_ms"], stored["median_ttft_ms"]
    yield Finding("Median time to first token, ms", *waits, waits[1] / waits[0], 0.2, False, same)


def _on_fresh_prompts(urls: dict[str, str], rounds: int, results: dict[str, Result]) -> Finding:
    """The clusters take turns on the same prompts. Writes that trail a turn end before the next begins."""
    rates: dict[str, list[float]] = {name: [] for name in urls}
    same = True
    for number in range(rounds):
        options, texts = dataclasses.replace(_FRESH, seed=number), []
        for name in list(urls)[:: -1 if number % 2 else 1]:
            result = results[f"fresh prompts {number + 1}, {name}"] = _run(urls[name], options)
            _wait_for_writes(urls[name], 0.5)
            rates[name].append(result["total_token_throughput"])
            texts.append(result["generated_texts"])
        same &= texts[0] == texts[1]
    ratios = [stored / plain for plain, stored in zip(*rates.values(), strict=True)]
    print("Throughput on fresh prompts, store over none:", " ".join(f"{ratio:.3f}" for ratio in ratios), flush=True)
    plain, stored = map(statistics.median, rates.values())
    return Finding("Tokens/s on prompts that never repeat", plain, stored, statistics.median(ratios), 0.95, True, same)


def _after_a_restart(settings: Settings, results: dict[str, Result]) -> Finding:
    """Each cluster has served other prompts first, so that neither time includes forming the links."""
    options = dataclasses.replace(_RANDOM, num_prompts=1, input_len=RESTART_TOKENS, output_len=16)
    names = ["cold", *(f"restart {number + 1}" for number in range(RESTARTS))]
    with tempfile.TemporaryDirectory() as store:
        for number, name in enumerate(names):
            with temporary_cluster(dataclasses.replace(settings, kv_store=store)) as url:
                _warm_up(url, seed=number)
                results[name] = _run(url, options)
                _wait_for_writes(url)
    cold, *restarted = (results[name] for name in names)
    warm = [result["median_ttft_ms"] for result in restarted]
    print("First token after each restart, ms:", " ".join(f"{wait:,.0f}" for wait in warm), flush=True)
    title = f"First token of {cold['total_input_tokens']:,}, cold and after a restart, ms"
    waits = cold["median_ttft_ms"], statistics.median(warm)
    same = all(result["generated_texts"] == cold["generated_texts"] for result in restarted)
    return Finding(title, *waits, waits[1] / waits[0], 0.1, False, same)


def _run(url: str, options: BenchOptions, replay: Replay | None = None) -> Result:
    result = measure(url, options, detailed=True, workload=replay)
    if result["failed"]:
        raise UserError(f"{result['failed']} requests failed: {next(iter(result['failures']))}")
    return result


def _warm_up(url: str, seed: int = 0) -> None:
    short = dataclasses.replace(_RANDOM, num_prompts=8, max_concurrency=4, input_len=48, output_len=8)
    _run(url, dataclasses.replace(short, seed=10**6 + seed))


def _computed_tokens(url: str) -> int:
    _wait_for_writes(url)
    return round(_metrics(url)["twostroke_prompt_tokens_computed_total"])


def _wait_for_writes(url: str, first: float = REPORT_SECONDS) -> None:
    time.sleep(first)
    deadline = time.monotonic() + WRITE_SECONDS
    while _metrics(url).get("twostroke_kv_tier_pending_pages"):
        if time.monotonic() > deadline:
            raise UserError(f"the store had pages left to write after {WRITE_SECONDS:.0f} s")
        time.sleep(0.1)


def _metrics(url: str) -> dict[str, float]:
    async def read() -> dict[str, float]:
        async with connect(url) as client:
            return await client.counters(r"twostroke_\w+")

    return uvloop.run(read())


def _row(finding: Finding) -> tuple[str, ...]:
    return (
        finding.title,
        f"{finding.without_store:,.0f}",
        f"{finding.with_store:,.0f}",
        f"{finding.ratio:.3f}",
        f"{'at least' if finding.more_is_better else 'at most'} {finding.target:g}",
        "same" if finding.same_text else "DIFFERS",
        "met" if finding.met else "MISSED",
    )


if __name__ == "__main__":
    run_script("tiers", main)
