"""Copies between host, device and link; and offsets that do not fit 32 bits."""

import mmap
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.gpu.pairs import ON_GPU, Pair, ints, make_kernels, ragged, rope_table
from twostroke.cluster.pages import PAGE_TOKENS
from twostroke.kernels.interface import Heads, Matrix, MLAHeads, Norm

FAR = 2**31 + 2**20  # elements


@pytest.fixture
def half():
    return Pair(make_kernels(torch.float16))


def vast(pair, *shape, dtype=torch.float16):
    """Zeros. On a CPU they are address space alone, but for the pages that get touched."""
    if ON_GPU:
        return torch.zeros(shape, dtype=dtype, device=pair.device)
    memory = mmap.mmap(-1, int(np.prod(shape)) * dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def spread(pair, values, dtype=torch.float16):
    """The rows so far apart that the last begins past 2 ** 31 elements, with a stride that still fits 32 bits."""
    return vast(pair, len(values), FAR // (len(values) - 1), dtype=dtype)[:, : values.shape[1]].copy_(values)


def assert_close(actual, expected):
    torch.testing.assert_close(actual.float().cpu(), expected, rtol=5e-3, atol=5e-3)


def test_a_caller_may_reuse_its_values_at_once(one_pair):
    kernels, values, results = one_pair.gpu, np.zeros(100_000, np.int32), []
    out = kernels.zeros(len(values), dtype=torch.int32)
    if ON_GPU:
        torch.cuda._sleep(10**8)  # so that every copy below is still queued when its source changes
    for step in range(20):
        values[:] = step
        kernels.upload(values, out)
        kernels.poke([7, 2], [-step, 2**31 - 1], out)
        results.append(kernels.download(out[:8]))
    assert [result().tolist() for result in results] == [[i, i, 2**31 - 1, i, i, i, i, -i] for i in range(20)]


def test_pages_pack_as_plain_indexing_does(pair):
    kernels = pair.gpu
    caches = [kernels.cache(9, 3, 88), kernels.mla_cache(9, 24, 6), kernels.cache(9, 1, 2)]
    for cache in caches:
        cache.copy_(pair.random(*cache.shape))
    packed = kernels.pack_pages(caches, [7, 1, 4])
    assert torch.equal(packed, pair.reference.pack_pages(caches, [7, 1, 4]))
    assert kernels.pack_pages(caches, []).shape == (0, packed.shape[1])

    expected = [cache.clone() for cache in caches]
    pair.reference.unpack_pages(packed, expected, [2, 8, 7])
    unaligned = torch.cat([packed[0, :3], packed.flatten()])[3:].view(packed.shape)
    kernels.unpack_pages(unaligned, caches, [2, 8, 7])
    assert all(map(torch.equal, caches, expected))


def far_away(pair, rows, cache):
    """The same rows and cache, with every page past 2 ** 31 elements."""
    near = pair.cache_from(cache)
    shift = FAR // near[0].numel()
    far = vast(pair, shift + len(near), *near.shape[1:])
    far[shift:] = near
    state = replace(rows.state, pages=rows.state.pages + shift)
    return pair.move(replace(rows, state=state, slot_mapping=rows.slot_mapping + shift * PAGE_TOKENS)), far, shift


@pytest.mark.parametrize("runs", [[(70, 1)], [(0, 70), (20, 2)]], ids=["split", "whole"])
def test_pages_past_2_to_the_31(half, runs):
    heads, (rows, pages) = Heads(2, 1, 16, 0.25, rope_table(100, 16)), ragged(runs)
    qkv, cache, expected = half.random(len(rows), 64), half.random(pages, 2, 16, 1, 16), torch.empty(len(rows), 32)
    far_rows, far, shift = far_away(half, rows, cache)
    actual_qkv, actual = half.framed(qkv), half.poisoned(*expected.shape)
    half.gpu.rope_write(actual_qkv, far_rows, half.move(heads), far)
    half.gpu.attention(actual_qkv, far_rows, half.move(heads), far, actual)
    half.reference.rope_write(qkv, rows, heads, cache)
    half.reference.attention(qkv, rows, heads, cache, expected)
    half.check_attention(actual, expected)

    half.gpu.unpack_pages(half.gpu.pack_pages([far], [shift + 1]), [far], [shift + 2])
    assert far[shift + 1].any() and torch.equal(far[shift + 1], far[shift + 2])


def test_latent_pages_past_2_to_the_31(half):
    heads, (rows, pages) = MLAHeads(2, 16, 8, 0.25, rope_table(50, 8), Norm(torch.ones(16), 1e-6)), ragged([(30, 3)])
    kv, rotary, absorbed = half.random(3, 24), half.random(3, 16), half.random(3, 32)
    cache, expected = half.random(pages, 16, 24), torch.empty(3, 32)
    far_rows, far, _ = far_away(half, rows, cache)
    actual_rotary, actual = half.framed(rotary), half.poisoned(3, 32)
    half.gpu.mla_write(half.framed(kv), actual_rotary, far_rows, half.move(heads), far)
    half.gpu.mla_attention(half.framed(absorbed), actual_rotary, far_rows, half.move(heads), far, actual)
    half.reference.mla_write(kv, rotary, rows, heads, cache)
    half.reference.mla_attention(absorbed, rotary, rows, heads, cache, expected)
    half.check_attention(actual, expected)


def test_rows_past_2_to_the_31(half):
    x, weight, norm = half.random(3, 32), half.random(32, 32, scale=0.2), Norm(torch.ones(32), 1e-5)
    far, out = spread(half, x), spread(half, torch.zeros(3, 32))
    half.gpu.gather(far, half.move(ints([2, 0, 1])), out)
    assert_close(out, x[[2, 0, 1]])
    half.gpu.norm(far, half.move(norm), out)
    assert_close(out, torch.nn.functional.rms_norm(x, (32,), eps=1e-5))
    half.gpu.linear(far, half.gpu.matrix(weight), out)
    assert_close(out, x @ weight.T)


def test_logits_past_2_to_the_31(half):
    logits, chosen = torch.randn(3, 50), half.move(ints([0, 0, 0]))
    rows = half.move(ragged([(0, 3)])[0])
    half.gpu.sample(spread(half, logits, torch.float32), rows, half.move(ints([0, 1, 2])), chosen)
    assert chosen.tolist() == logits.argmax(1).tolist()


def test_experts_past_2_to_the_31(half):
    weights, x, out = half.random(3, 16 * 32, scale=0.2), half.random(2, 32), half.poisoned(2, 16)
    stack = Matrix(spread(half, weights).view(3, 16, 32), 16, 32)
    half.gpu.grouped_linear(half.framed(x), stack, half.move(ints([[2], [2]])), out)
    half.check(out, x @ weights[2].view(16, 32).T)
