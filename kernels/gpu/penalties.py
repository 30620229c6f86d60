# Triton gives annotations a meaning of its own, so kernels have none but constexpr.
# mypy: allow-untyped-defs
"""Every request's penalties in one launch. A program tallies a row's tokens, then takes each tally back out."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from twostroke.kernels.gpu.device import Device
from twostroke.kernels.gpu.launching import await_inputs
from twostroke.kernels.reference import penalties
from twostroke.kernels.reference.penalties import Penalty

LARGEST = tl.constexpr(penalties.LARGEST)
IN_PROMPT = tl.constexpr(2**30)  # a tally's flag, above its count of generated tokens
TALLIED = 1024  # tokens at a time


@triton.jit(do_not_specialize=["logits", "positions", "jobs", "count"])
def penalty_kernel(
    logits, logits_stride, positions, tokens, tokens_stride, jobs, count, all_tallies, vocabulary,
    TALLIED: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """A job is a row, its slot, its prompt's length and the bits of three penalties. Tallies start and end as zeros."""
    if EARLY:
        await_inputs()
    tallies = all_tallies + tl.program_id(0).to(tl.int64) * vocabulary
    for index in range(tl.program_id(0), count, tl.num_programs(0)):
        job = jobs + index * 6
        row, prompt = tl.load(job).to(tl.int64), tl.load(job + 2)
        own = tokens + tl.load(job + 1).to(tl.int64) * tokens_stride
        repetition = tl.load(job + 3).to(tl.float32, bitcast=True)
        frequency = tl.load(job + 4).to(tl.float32, bitcast=True)
        presence = tl.load(job + 5).to(tl.float32, bitcast=True)
        first, end = tl.where(repetition != 1, 0, prompt), tl.load(positions + row) + 1
        for start in range(first, end, TALLIED):
            place = start + tl.arange(0, TALLIED)
            token = tl.load(own + place, place < end, other=0)
            tl.atomic_or(tallies + token, IN_PROMPT, place < tl.minimum(end, prompt), sem="relaxed")
            tl.atomic_add(tallies + token, 1, (place < end) & (place >= prompt), sem="relaxed")
        tl.debug_barrier()
        for start in range(first, end, TALLIED):
            place = start + tl.arange(0, TALLIED)
            token = tl.load(own + place, place < end, other=0)
            # Of all the places that hold a token, one gets its tally. Which one makes no difference.
            tally = tl.atomic_xchg(tallies + token, 0, place < end, sem="relaxed")
            mine, generated = (place < end) & (tally != 0), (tally & (IN_PROMPT - 1)).to(tl.float32)
            value = tl.load(logits + row * logits_stride + token, mine, other=0.0)
            scaled = tl.where(value > 0, tl.div_rn(value, repetition), value * repetition)
            scaled = tl.where(scaled > LARGEST, LARGEST, tl.where(scaled < -LARGEST, -LARGEST, scaled))
            value = tl.where(repetition != 1, scaled, value)
            value = value - generated * frequency - tl.where(generated > 0, presence, 0.0)
            tl.store(logits + row * logits_stride + token, value, mine)
        tl.debug_barrier()


def penalise(device: Device, logits: Tensor, positions: Tensor, tokens: Tensor, wanted: Sequence[Penalty]) -> None:
    rows = [(row, each) for each in wanted for row in range(each.rows.start, each.rows.stop)]
    places = np.array([(row, each.slot, each.prompt_length) for row, each in rows], np.int32)
    with np.errstate(over="ignore"):  # the kernel clamps what an infinite penalty gives
        factors = np.array([(each.repetition, each.frequency, each.presence) for _, each in rows], np.float32)
    jobs = torch.empty(len(rows), 6, dtype=torch.int32, device=device.place)
    device.upload(np.hstack([places, factors.view(np.int32)]), jobs)
    programs, vocabulary = device.chip.processors, logits.shape[1]
    tallies = device.scratch("token tallies", programs * vocabulary, torch.int32)
    device.launch(
        penalty_kernel, (min(len(rows), programs),), logits, logits.stride(0), positions, tokens, tokens.stride(0),
        jobs, len(rows), tallies, vocabulary, TALLIED=TALLIED,
    )  # fmt: skip
