"""Made-up steps of every size that matters on a GPU, so that no request waits for a kernel to compile.

Their slots have no pages, so all their KV goes to page 0, which nobody reads.
"""

from collections.abc import Iterable, Iterator

from twostroke.cluster.sampling import SamplingParams
from twostroke.engine.plan import Entry, Plan
from twostroke.engine.runner import Runner

SHORT_PROMPT = 512  # beyond this a step takes the GPU longer than it takes the host to launch its kernels one by one


def common_steps(runner: Runner, draft_lengths: Iterable[int]) -> Iterator[Plan]:
    """Decoding at each size of batch, and short prompts: the steps that are worth a graph from the start."""
    limits = runner.limits
    for length in sorted({0, *draft_lengths}, reverse=True):
        if length < limits.tokens:
            for requests in _sizes(runner, min(limits.slots, limits.rows // (length + 1))):
                drafting = range(requests if runner.draft and length else 0)
                yield Plan([Entry(slot, 1, length) for slot in range(requests)], drafting, length if drafting else 0)
    for rows in _sizes(runner, min(limits.rows, limits.tokens, SHORT_PROMPT)):
        yield Plan([Entry(0, rows)])


def other_steps(runner: Runner) -> Iterator[Plan]:
    """Prompts, few and many, with logits for every row: they reach the remaining kernels and the largest buffers."""
    limits = runner.limits
    longest = min(limits.rows, limits.tokens)
    for rows in sorted({min(2**power, longest) for power in range(longest.bit_length() + 1)}):
        for requests in {1, min(limits.slots, limits.rows // rows)}:
            yield Plan([Entry(slot, rows, scored=rows - 1) for slot in range(requests)])


def rehearse(runner: Runner, plans: Iterable[Plan]) -> None:
    for plan in plans:
        for entry in plan.entries:
            runner.open(entry.slot, [0] * entry.known, SamplingParams())
        runner.step(plan)()


def _sizes(runner: Runner, most: int) -> list[int]:
    """Largest first, so that the temporaries of later graphs fit in those of earlier ones."""
    return sorted({min(runner.kernels.bucket(count), most) for count in range(1, most + 1)}, reverse=True)
