"""Sends a workload at a rate and under a concurrency limit."""

import asyncio
import contextlib
import random
import resource
import time
from collections.abc import Callable, Sequence

from twostroke.bench.load.client import Client
from twostroke.bench.load.options import Options
from twostroke.bench.load.stream import Outcome
from twostroke.bench.load.workloads import Conversation

Progress = Callable[[Outcome], None]


async def send_all(
    client: Client, conversations: Sequence[Conversation], options: Options, progress: Progress | None = None
) -> list[Outcome]:
    """Every request's outcome, in the workload's order. A conversation keeps its slot through all its turns."""
    _allow_many_sockets()
    slots = asyncio.Semaphore(options.max_concurrency or len(conversations))
    arrivals = random.Random(options.seed)
    due = time.perf_counter()
    tasks = []
    async with asyncio.TaskGroup() as group:
        for number, conversation in enumerate(conversations):
            if (early := due - time.perf_counter()) > 0:
                await asyncio.sleep(early)
            await slots.acquire()
            seed = (options.seed * 1_000_003 + options.skip + number) % 2**31
            tasks.append(group.create_task(_converse(client, conversation, due, seed, options, progress)))
            tasks[-1].add_done_callback(lambda _: slots.release())
            if options.request_rate:
                due += arrivals.expovariate(options.request_rate)
    return [outcome for task in tasks for outcome in task.result()]


async def _converse(
    client: Client, conversation: Conversation, due: float, seed: int, options: Options, progress: Progress | None
) -> list[Outcome]:
    messages = list(conversation.messages)
    outcomes: list[Outcome] = []
    for turn in range(conversation.requests):
        if outcomes and outcomes[-1].error:
            now = time.perf_counter()
            outcome = Outcome(sent=now, ended=now, error="not sent, since an earlier turn failed")
        else:
            if outcomes:
                messages.append({"role": "assistant", "content": outcomes[-1].text})
                messages.append({"role": "user", "content": conversation.follow_ups[turn - 1]})
            outcome = await client.complete(messages, conversation.max_tokens, seed, options)
        outcomes.append(outcome)
        if progress:
            progress(outcome)
    outcomes[0].waited = max(0.0, outcomes[0].sent - due)
    return outcomes


def _allow_many_sockets() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
