"""How lookups, saving and the router's memory grow with the entries held, and with the length of a prompt.

No model runs. Pages have a few bytes, so that what is timed is finding them.
"""

import random
import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

from typer import Option

from twostroke.bench.harness import run_script
from twostroke.bench.load.report import print_table
from twostroke.cluster import messages as m
from twostroke.cluster.hardware import describe_host
from twostroke.cluster.pages import PAGE_TOKENS, PageHashes, hash_seed
from twostroke.cluster.sampling import SamplingParams
from twostroke.engine.kv_cache.tiers.base import Entry, Tier, Writing
from twostroke.engine.kv_cache.tiers.folder import FolderTier
from twostroke.engine.kv_cache.tiers.host import HostTier
from twostroke.router.core.journal import JournalEntry
from twostroke.router.core.membership import Member
from twostroke.router.core.placement import Placement
from twostroke.router.core.sequence import SequenceRequest

FACTOR = 10
PAGES = 250  # of a prompt
PAGE = bytes(16)
LOOKUPS = 30
FINGERPRINT = m.Fingerprint({})


def main(entries: Annotated[int, Option(min=FACTOR * PAGES, help="The fewer of the two numbers.")] = 10_000) -> None:
    """Measure at that many entries, at ten times as many, and with ten times the prompt."""
    few, many, long = (
        dict(_figures(count, pages))
        for count, pages in ((entries, PAGES), (FACTOR * entries, PAGES), (FACTOR * entries, FACTOR * PAGES))
    )
    print(f"Prompts of {PAGES * PAGE_TOKENS:,} tokens, on {describe_host()}")
    rows = []
    for name in few:
        ratios = many[name] / few[name], long[name] / many[name]
        rows.append((name, f"{few[name]:.3g}", f"{many[name]:.3g}", *(f"{ratio:.2f}" for ratio in ratios)))
    print_table(("", f"{entries:,} entries", f"{FACTOR * entries:,}", "Ratio", f"With {FACTOR} times the prompt"), rows)


def _figures(entries: int, pages: int) -> Iterator[tuple[str, float]]:
    prompts = [[number] * (pages * PAGE_TOKENS) for number in range(entries // pages)]
    hashes = [PageHashes(hash_seed(FINGERPRINT), "").extend(prompt, len(prompt)) for prompt in prompts]
    names = [[page.hex() for page in own] for own in hashes]
    with tempfile.TemporaryDirectory() as folder:
        for tier in (HostTier(entries * len(PAGE)), FolderTier(Path(folder), entries * len(PAGE))):
            yield from _of_tier(tier, names)
    yield from _of_router(prompts, hashes)


def _of_tier(tier: Tier, names: list[list[str]]) -> Iterator[tuple[str, float]]:
    def save(own: list[str]) -> None:
        tier.write([Entry(name, time.time_ns(), PAGE) for name in own], Writing())

    for own in names:
        save(own)
    stamps = [time.time_ns()] * len(names[0])
    yield f"{tier.name}: a lookup, ms", _median_ms(lambda number: all(tier.touch(names[number], stamps)), len(names))
    others, started = names[: len(names) // 2], time.perf_counter()
    for own in others:
        save([f"other-{name}" for name in own])
    yield f"{tier.name}: saving a prompt when full, ms", 1000 * (time.perf_counter() - started) / len(others)


def _of_router(prompts: list[list[int]], hashes: list[list[bytes]]) -> Iterator[tuple[str, float]]:
    join = m.Join(m.PROTOCOL, "decode", "decode", 1, "", FINGERPRINT, ("",), cache_pages=1, has_store=True)
    members, placement = [Member(str(number), join, 0, 0) for number in range(2)], Placement(0)
    for member in members:
        placement.add(member)
    tracemalloc.start()
    for number, own in enumerate(hashes):
        placement.take_report(members[number % 2], m.CacheReport(number // 2 + 1, b"".join(own)))
    yield "router: memory, MB", tracemalloc.get_traced_memory()[0] / 10**6
    tracemalloc.stop()

    def place(number: int) -> bool:
        entry = JournalEntry(SequenceRequest("", prompts[number], SamplingParams(1)), 0.0)
        entry.decode = placement.choose_decode(entry, members)
        placement.decode_ended(entry)
        return entry.decode is members[number % 2]

    yield "router: placing a prompt, ms", _median_ms(place, len(prompts))


def _median_ms(finds: Callable[[int], bool], prompts: int) -> float:
    times = []
    for number in random.Random(0).choices(range(prompts), k=LOOKUPS):
        started = time.perf_counter()
        if not finds(number):
            raise RuntimeError(f"prompt {number} was not found")
        times.append(1000 * (time.perf_counter() - started))
    return statistics.median(times)


if __name__ == "__main__":
    run_script("tier_growth", main)
