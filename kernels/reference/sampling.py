"""Seeded sampling by sorting, as the textbook has it."""

import torch
from torch import Tensor

from twostroke.kernels import interface as k
from twostroke.kernels.noise import gumbel


def kept_tokens(scaled: Tensor, top_k: int, top_p: float, min_p: float) -> Tensor:
    """Which tokens the filters leave. `scaled` is logits over temperature, less its maximum."""
    ranked = scaled.sort(descending=True).values
    if 0 < top_k < len(ranked):
        ranked = ranked[ranked >= ranked[top_k - 1]]
    if top_p < 1:
        probabilities = ranked.softmax(0)
        mass_before = probabilities.cumsum(0) - probabilities
        ranked = ranked[: max(1, int((mass_before < top_p).sum()))]
    return (scaled >= ranked[-1]) & (scaled.exp() >= min_p)


def choose(logits: Tensor, fields: Tensor, position: int, token_ids: Tensor) -> tuple[int, float]:
    """The chosen column, and its probability before any filter."""
    temperature, top_p, min_p = fields[k.TEMPERATURE :].view(torch.float32).tolist()
    if not logits.max().isfinite():
        return 0, 0.0
    scaled = (logits.double() - logits.max()) / (temperature or 1.0)
    scores = scaled
    if temperature > 0:
        noise = gumbel(int(fields[k.SEED_LOW]), int(fields[k.SEED_HIGH]), position, token_ids.numpy())
        kept = kept_tokens(scaled, int(fields[k.TOP_K]), top_p, min_p)
        scores = torch.where(kept, scaled + torch.from_numpy(noise), -torch.inf)
    column = int(scores.argmax())
    return column, float(scaled.softmax(0)[column])
