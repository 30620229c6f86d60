"""Dummy steps, before any real request: they warm up the kernels, capture a GPU's graphs, and profile the device."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial

import numpy as np

from twostroke.cluster.pages import PAGE_TOKENS, pages_for
from twostroke.cluster.sampling import SamplingParams
from twostroke.engine.runner.plan import Executor, Plan, PlanEntry

CONTEXT = 128  # tokens that a timed request has behind it
SHORT_PROMPT = 512  # beyond this a step takes the GPU longer than it takes the host to launch its kernels one by one
ROUNDS = 3
# On a CPU a round lasts about as long as this many of its first count, within these seconds. The rest is inferred.
ROUND_STEPS, ROUND_SECONDS = 20, (0.25, 1.0)
ENOUGH_SECONDS = 1.0  # two rounds that took a CPU this long need no third: slow steps vary the least
# The wide steps come first: a few rows cost next to nothing, which says nothing of what many do.
CPU_ROWS = (1, 2, 4, 8, 16, 32, 3, 5, 6, 7, 10, 12, 20, 24, 40, 48, 64, 96, 128)


def warm_up(executor: Executor) -> None:
    """Run every kind of kernel once."""
    limits = executor.limits
    longest = min(limits.tokens, limits.pages * PAGE_TOKENS)
    drafts = min(limits.drafts, 2, max(longest - 2, 0))
    prompt = max(min(limits.rows, 40, longest - drafts - 1), 1)
    sampled = SamplingParams(temperature=0.8, top_k=40, top_p=0.9, min_p=0.01)
    for params, rows in ((SamplingParams(), prompt), (sampled, 1)):
        _open(executor, 0, 0, rows + drafts + 1, params)
        executor.step(Plan([PlanEntry(0, rows)]))()
        drafting = [0] if executor.draft_block and drafts else []
        executor.step(Plan([PlanEntry(0, 1, drafts)], drafting, drafts if drafting else 0))()
    executor.unpack([(0, [1])], None, executor.pack([(0, [1])], None))


def time_steps(executor: Executor) -> dict[int, float]:
    """Rows of a decoding step -> seconds."""
    limits = executor.limits
    run_rows = min(limits.drafts + 1, _capacity(executor))

    def prepare(rows: int) -> Callable[[], object]:
        requests = min(max(-(-rows // run_rows), rows // 3), limits.slots)
        sizes = [rows // requests + (slot < rows % requests) for slot in range(requests)]
        for slot, size in enumerate(sizes):
            _open(executor, slot, _context(executor), size)
        plan = Plan([PlanEntry(slot, 1, size - 1) for slot, size in enumerate(sizes)])
        return lambda: executor.step(plan)()

    return _fastest(executor, _ladder(executor, min(limits.rows, limits.slots * run_rows)), prepare)


def time_drafting(executor: Executor, depth: int) -> dict[int, float]:
    """Requests -> seconds for the head to propose one token each at `depth`."""

    def prepare(requests: int) -> Callable[[], object]:
        slots = list(range(requests))
        for slot in slots:
            _open(executor, slot, _context(executor), 1)
        for earlier in range(depth):
            executor.propose(slots, earlier)
        return partial(executor.propose, slots, depth)

    most = min(
        executor.limits.slots, executor.limits.rows, 64 if executor.kernels.synchronous else executor.limits.slots
    )
    counts = {min(4**power, most) for power in range(6)}
    return _fastest(executor, sorted(counts), prepare)


def pads_rows(executor: Executor) -> bool:
    return any(executor.kernels.bucket(count) != count for count in range(1, 32))


def _ladder(executor: Executor, most: int) -> list[int]:
    if pads_rows(executor):
        return sorted({min(executor.kernels.bucket(count), most) for count in range(1, min(most, 1024) + 1)})
    return [count for count in CPU_ROWS if count <= most]


def _fastest(
    executor: Executor, counts: Sequence[int], prepare: Callable[[int], Callable[[], object]]
) -> dict[int, float]:
    """The least of a few interleaved timings: other processes, and a first run's compiling, only ever add time."""
    best: dict[int, float] = {}
    repeated, on_cpu = set(), executor.kernels.device.type == "cpu"
    spent = 0.0
    for done in range(ROUNDS):
        if on_cpu and done >= 2 and spent > ENOUGH_SECONDS:
            break
        total = 0.0
        for index, count in enumerate(counts):
            budget = np.clip(ROUND_STEPS * best.get(counts[0], 0), *ROUND_SECONDS)
            if index >= 3 and on_cpu and total + _most_seconds(best, count) > budget:
                break
            action = prepare(count)
            started = time.perf_counter()
            action()
            seconds = time.perf_counter() - started
            if count in best:
                repeated.add(count)
            best[count] = min(seconds, best.get(count, seconds))
            total += best[count]
            spent += seconds
    return {count: best[count] for count in repeated}


def _most_seconds(best: dict[int, float], count: int) -> float:
    """A count costs no more than a larger one, nor more for each row than a smaller one."""
    return min(seconds * max(count / other, 1) for other, seconds in best.items())


def map_first_pages(executor: Executor, slot: int, tokens: int) -> None:
    """Give a slot the first pages of every pool, for steps that no scheduler plans."""
    for number, group in enumerate(executor.layout.groups):
        executor.map_pages(slot, number, 0, range(1, min(pages_for(tokens, group.page_tokens), group.pages) + 1))


def _capacity(executor: Executor) -> int:
    return min(executor.limits.tokens, executor.limits.pages * PAGE_TOKENS)


def _context(executor: Executor) -> int:
    return max(min(CONTEXT, _capacity(executor) - executor.limits.drafts - 1), 0)


def _open(executor: Executor, slot: int, length: int, rows: int, params: SamplingParams | None = None) -> None:
    """All made-up requests share the first pages; a real request never reads what it has not written."""
    tokens = [position % executor.vocab_size for position in range(length + rows)]
    executor.open(slot, tokens, params or SamplingParams(), length)
    map_first_pages(executor, slot, len(tokens))


def common_steps(executor: Executor) -> Iterator[Plan]:
    """Every padded shape that decoding can have, and short prompts: the steps that get graphs from the start."""
    limits = executor.limits
    for requests, drafts, rows in _decoding_shapes(executor):
        rest = rows - requests - drafts  # the first request has the longest draft, and the others share these
        lengths = [drafts, *((rest + other) // (requests - 1) for other in range(requests - 1))]
        drafting = range(requests if executor.draft_block and drafts else 0)
        most = drafts if executor.draft_block > 1 else 0  # a block draft's rows may be dealt
        entries = [PlanEntry(slot, 1, length, most=most) for slot, length in enumerate(lengths)]
        yield Plan(entries, drafting, drafts if drafting else 0)
    for rows in _sizes(executor, min(limits.rows, limits.tokens, SHORT_PROMPT)):
        yield Plan([PlanEntry(0, rows)])


def _decoding_shapes(executor: Executor) -> Iterator[tuple[int, int, int]]:
    """Requests, their longest draft, and rows. Largest first, so that the first graphs' memory serves all."""
    limits, bucket = executor.limits, cache(executor.kernels.bucket)
    row_sizes, verified, proposed = _sizes(executor, limits.rows), set[tuple[int, ...]](), set[tuple[int, int]]()
    for requests in range(min(limits.slots, limits.rows), 0, -1):
        # The scheduler shares the rows equally, so no draft is longer than all could have.
        for drafts in reversed(range(min(limits.drafts + 1, limits.tokens, limits.rows // requests))):
            most = requests * (drafts + 1)
            for rows in (most, *(size for size in row_sizes if requests + drafts <= size < most)):
                shape = bucket(requests), bucket(drafts + 1), bucket(rows)
                if shape not in verified or (shape[0], drafts) not in proposed:
                    verified.add(shape)
                    proposed.update((shape[0], depth) for depth in range(drafts + 1))
                    yield requests, drafts, rows


def other_steps(executor: Executor) -> Iterator[Plan]:
    """Prompts, few and many, with logits for every row: they reach the remaining kernels and the largest buffers."""
    limits = executor.limits
    longest = min(limits.rows, limits.tokens)
    for rows in sorted({min(2**power, longest) for power in range(longest.bit_length() + 1)}):
        for requests in {1, min(limits.slots, limits.rows // rows)}:
            yield Plan([PlanEntry(slot, rows, scored=rows - 1) for slot in range(requests)])


def run_dummy_steps(executor: Executor, plans: Iterable[Plan]) -> None:
    """Their slots have no pages, so all their KV goes to page 0, which nobody reads."""
    for plan in plans:
        for entry in plan.entries:
            executor.open(entry.slot, [0] * entry.known, SamplingParams())
        executor.step(plan)()


def _sizes(executor: Executor, most: int) -> list[int]:
    """Largest first."""
    return sorted({min(executor.kernels.bucket(count), most) for count in range(1, most + 1)}, reverse=True)
