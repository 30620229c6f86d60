"""Dummy steps with hooks, so that no request waits for a GPU to compile or load the kernels that hooks use."""

from dataclasses import replace

import torch

from twostroke.cluster.sampling import SamplingParams
from twostroke.engine.runner.plan import Executor, Plan, PlanEntry
from twostroke.engine.sampling.logits_processor import LogitsProcessor
from twostroke.engine.sampling.sampler import SCORED_ROWS, add_sampling_hooks

EVERYTHING = SamplingParams(
    repetition_penalty=1.1, frequency_penalty=0.1, logit_bias=((0, 1.0),), min_tokens=1, stop_token_ids=(0,)
)
ALTERNATIVES = (0, 1, 5, 20)  # torch picks the kernels of `topk` by this, and by the number of rows


def warm_up_hooks(executor: Executor) -> None:
    kernels, limits = executor.kernels, executor.limits
    for rows in {1, min(SCORED_ROWS + 1, limits.rows, limits.tokens)}:
        for count in ALTERNATIVES:
            params = replace(EVERYTHING, logprobs=count, prompt_logprobs=count)
            plan = Plan([PlanEntry(0, rows, scored=rows - 1)])
            add_sampling_hooks(plan, {0: (LogitsProcessor(params, rows, kernels.device), rows)}, kernels)
            executor.open(0, [0] * rows, params)
            executor.step(plan)()
    kernels.zeros(1, 8, dtype=torch.float32).masked_fill_(kernels.zeros(1, 8, dtype=torch.bool), 0)  # as a grammar does
