"""Masks a step's logits with its grammars.

The host needs the step's drafts for that, and nothing else from the device. It gets them before the forward pass, so
on a GPU the masks are made while that runs.
"""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch

from twostroke.engine.runner.plan import Logits, Plan
from twostroke.engine.sampling.grammar import Grammar, GrammarPool
from twostroke.engine.sampling.sampler import Sampled
from twostroke.kernels.interface import Kernels


def apply_masks(
    kernels: Kernels, pool: GrammarPool, plan: Plan, parts: Sequence[tuple[Grammar, Sampled]], logits: Logits
) -> None:
    """Each grammar has every token before this step. A part's `rows` become those whose mask came in time."""
    pool.wait_for([grammar for grammar, _ in parts])
    ready = [(grammar, part) for grammar, part in parts if grammar.mask is not None]
    row_tokens = logits.row_tokens().tolist() if logits.row_tokens else []
    ends = dict(zip((e.slot for e in plan.entries), accumulate(e.known + e.drafts for e in plan.entries), strict=True))
    for grammar, part in ready:
        end = ends[part.entry.slot]
        grammar.look_ahead(row_tokens[end - part.entry.drafts : end])
    pool.wait_for([grammar for grammar, _ in ready])

    masks = [grammar.allowed() for grammar, _ in ready]
    for _, part in parts:
        part.rows = 0
    if not masks:
        return
    forbidden = torch.empty(sum(map(len, masks)), pool.vocab_size, dtype=torch.bool, device=kernels.device)
    kernels.upload(~np.stack([mask for own in masks for mask in own]), forbidden)
    for (_, part), own in zip(ready, forbidden.split([len(own) for own in masks]), strict=True):
        first, part.rows = part.first_row + part.entry.scored, len(own)
        logits.values[first : first + len(own)].masked_fill_(own, -torch.inf)
