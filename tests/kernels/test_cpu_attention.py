from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from tests.kernels.batches import make_rows, make_slots
from twostroke.kernels.cpu import CpuKernels
from twostroke.kernels.interface import Heads, MLAHeads, Norm
from twostroke.kernels.reference import ReferenceKernels

WIDTH = 1120
KV_TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.int8: 3e-2}  # on outputs of about 0.4


def make_heads(queries, kv, size, rotated=None, normed=False, **rest):
    torch.manual_seed(0)
    angles = torch.rand(WIDTH, (rotated or size) // 2) * 6
    norms = [Norm(torch.rand(size) + 0.5, 1e-6) if normed else None for _ in range(2)]
    return Heads(queries, kv, size, size**-0.5, torch.cat([angles.cos(), angles.sin()], dim=1), *norms, **rest)


def make_inputs(heads, lengths):
    return [torch.randn(length, (heads.queries + 2 * heads.kv) * heads.size) for length in lengths]


def attend(kernels, heads, inputs, steps, see_whole_run=False, stale=None):
    """Feed each slot's inputs in steps of (slot, first position, rows); gives each slot's outputs."""
    state = make_slots(len(inputs), WIDTH)
    cache = kernels.cache(state.pages.numel() + 1, heads.kv, heads.size)
    if stale is not None:
        everything = make_rows(kernels, state, [(slot, 0, WIDTH) for slot in range(len(inputs))])
        kernels.rope_write(torch.full((len(everything), inputs[0].shape[1]), stale), everything, heads, cache)
    outputs = [[] for _ in inputs]
    for runs in steps:
        rows = make_rows(kernels, state, runs)
        if see_whole_run:
            ends = [first + count - 1 for _, first, count in runs for _ in range(count)]
            rows = replace(rows, horizons=torch.tensor(ends, dtype=torch.int32))
        qkv = torch.cat([inputs[slot][first : first + count] for slot, first, count in runs])
        out = torch.empty(len(rows), heads.queries * heads.size)
        kernels.rope_write(qkv, rows, heads, cache)
        kernels.attention(qkv, rows, heads, cache, out)
        for (slot, _, _), part in zip(runs, out.split([count for _, _, count in runs]), strict=True):
            outputs[slot].append(part)
    return torch.cat([torch.cat(parts) for parts in outputs])


SHAPES = {
    "grouped": {"queries": 9, "kv": 3, "size": 64},
    "odd size, partly rotated": {"queries": 2, "kv": 2, "size": 40, "rotated": 12, "normed": True},
    "group taller than a tile": {"queries": 14, "kv": 1, "size": 16, "first_key": 1},
    "window": {"queries": 4, "kv": 2, "size": 32, "window": 21},
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("kv_dtype", KV_TOLERANCES, ids=str)
@pytest.mark.parametrize("see_whole_run", [False, True])
def test_matches_the_reference(shape, kv_dtype, see_whole_run):
    heads = make_heads(**SHAPES[shape])
    inputs = make_inputs(heads, [71, 17, 2])
    steps = [[(0, 0, 37), (2, 0, 1), (1, 0, 16)], [(1, 16, 1), (0, 37, 34), (2, 1, 1)]]
    ours = attend(CpuKernels(kv_dtype=kv_dtype), heads, inputs, steps, see_whole_run)
    expected = attend(ReferenceKernels(), heads, inputs, steps, see_whole_run)
    torch.testing.assert_close(ours, expected, atol=KV_TOLERANCES[kv_dtype], rtol=0)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("kv_dtype", KV_TOLERANCES, ids=str)
def test_bits_depend_on_neither_chunks_nor_threads(shape, kv_dtype):
    heads = make_heads(**SHAPES[shape])
    inputs = make_inputs(heads, [1100])
    whole = attend(CpuKernels(kv_dtype=kv_dtype, threads=1), heads, inputs, [[(0, 0, 1100)]])
    edges = [0, 1, 2, 17, 48, 1023, 1024, 1025, 1030, 1093, 1100]
    steps = [[(0, first, end - first)] for first, end in pairwise(edges)]
    assert torch.equal(attend(CpuKernels(kv_dtype=kv_dtype, threads=3), heads, inputs, steps), whole)


@pytest.mark.parametrize("stale", [float("nan"), float("inf"), 1e30])
@pytest.mark.parametrize("kv_dtype", KV_TOLERANCES, ids=str)
def test_what_another_request_left_in_a_page_changes_nothing(stale, kv_dtype):
    kernels, heads = CpuKernels(kv_dtype=kv_dtype), make_heads(**SHAPES["grouped"])
    inputs, steps = make_inputs(heads, [21]), [[(0, 0, 21)]]
    assert torch.equal(attend(kernels, heads, inputs, steps, stale=stale), attend(kernels, heads, inputs, steps))


@pytest.mark.parametrize("first_key", [0, 1])
def test_mla_at_deepseek_s_sizes(first_key):
    torch.manual_seed(0)
    queries, rank, rotated, runs = 17, 512, 64, [(1, 0, 53), (0, 0, 1)]
    angles = torch.rand(64, rotated // 2) * 6
    rope = torch.cat([angles.cos(), angles.sin()], dim=1)
    heads = MLAHeads(queries, rank, rotated, 0.07, rope, Norm(torch.rand(rank) + 0.5, 1e-6), first_key)
    kv, rotary, absorbed = (torch.randn(54, width) for width in (rank + rotated, queries * rotated, queries * rank))
    found = []
    for kernels in (CpuKernels(threads=2), ReferenceKernels()):
        rows, cache = make_rows(kernels, make_slots(2, 64), runs), kernels.mla_cache(9, rank, rotated)
        turned, out = rotary.clone(), torch.empty_like(absorbed)
        kernels.mla_write(kv.clone(), turned, rows, heads, cache)
        kernels.mla_attention(absorbed, turned, rows, heads, cache, out)
        found.append(out)
    torch.testing.assert_close(*found, atol=1e-4, rtol=0)
    assert found[0][-1].any() == (first_key == 0)
