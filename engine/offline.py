"""Generation in this process, with no cluster around it."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from twostroke.cluster.errors import UserError
from twostroke.cluster.messages import Dropped, Failed, Job, Output
from twostroke.cluster.sampling import SamplingParams
from twostroke.engine.engine import Engine


def generate(
    engine: Engine, prompts: Sequence[Sequence[int]], params: Sequence[SamplingParams], concurrency: int | None = None
) -> Iterator[tuple[int, list[int]]]:
    """Yield (index of the prompt, its output) as each one ends. The engine must have no other requests."""
    outputs: dict[int, list[int]] = {}
    started = 0
    try:
        while outputs or started < len(prompts):
            while started < len(prompts) and len(outputs) < (concurrency or engine.executor.limits.slots):
                outputs[started] = []
                engine.add(Job(str(started), list(prompts[started]), params[started], arrival=started))
                started += 1
            if engine.idle:
                time.sleep(0.001)  # a grammar is compiling
            for job, event in engine.step():
                index = int(job.request)
                match event:
                    case Output():
                        outputs[index] += event.tokens
                        if event.finish:
                            yield index, outputs.pop(index)
                    case Dropped():
                        engine.add(replace(job, output=list(outputs[index])))
                    case Failed():
                        raise UserError(f"prompt {index + 1}: {event.reason}")
    finally:
        for index in outputs:
            engine.cancel(str(index))
