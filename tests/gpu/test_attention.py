"""Rope, the KV write and attention against the reference, on ragged batches over shuffled pages."""

from dataclasses import replace

import pytest
import torch

from tests.gpu.pairs import ON_GPU, Pair, assert_rows_close, ints, make_kernels, ragged, rope_table
from twostroke.kernels.gpu import attention, work_list
from twostroke.kernels.interface import Heads, MLAHeads, Norm


def make_heads(queries, kv, size, rotated=None, **options):
    return Heads(queries, kv, size, size**-0.5, rope_table(2200, rotated or size), **options)


@pytest.mark.parametrize(
    ("queries", "kv", "size", "rotated", "norms"),
    [(4, 2, 16, 16, ""), (9, 3, 24, 12, "query key"), (1, 1, 80, 80, "key"), (8, 2, 128, 128, "query")],
)
def test_rope_write(pair, queries, kv, size, rotated, norms):
    norms = {f"{name}_norm": Norm(1 + 0.2 * torch.randn(size), 1e-6) for name in norms.split()}
    heads = make_heads(queries, kv, size, rotated, **norms)
    rows, pages = ragged([(0, 3), (1100, 1), (14, 5)], padding_rows=2)
    rows.slot_mapping[1] = -1
    qkv, cache = pair.random(len(rows), (queries + 2 * kv) * size), pair.random(pages, 2, 16, kv, size)
    actual, actual_cache = pair.framed(qkv), pair.cache_from(cache)
    pair.reference.rope_write(qkv, rows, heads, cache)
    pair.gpu.rope_write(actual, pair.move(rows), pair.move(heads), actual_cache)
    pair.check(actual, qkv)
    pair.check(actual_cache, pair.cache_from(cache).float().cpu())


def attention_case(pair, heads, runs, **padding):
    rows, pages = ragged(runs, **padding)
    qkv = pair.random(len(rows), (heads.queries + 2 * heads.kv) * heads.size)
    cache = pair.random_kv(pages, 2, 16, heads.kv, heads.size)
    expected, real = torch.empty(len(rows), heads.queries * heads.size), int(rows.starts[-1])
    pair.reference.attention(qkv, rows, heads, cache, expected)
    expected[real:] = 0
    actual = pair.poisoned(*expected.shape)
    actual[real:] = 0
    cache[0] = torch.nan  # no row has this page
    pair.gpu.attention(pair.framed(qkv), pair.move(rows), pair.move(heads), pair.cache_from(cache), actual)
    pair.check_attention(actual, expected)


CASES = {
    "one stream, split": (make_heads(4, 1, 16), [(1500, 1)], {}),
    "verification": (make_heads(6, 2, 24), [(0, 1), (63, 2), (190, 4), (15, 3)], {"padding_requests": 2}),
    "long drafts": (make_heads(7, 1, 16), [(120, 9), (3, 1)], {"padding_rows": 6}),
    "prompts beside decoding": (make_heads(3, 1, 40), [(70, 1), (0, 90), (33, 45)], {"padding_rows": 3}),
    "window": (make_heads(2, 1, 16, window=37), [(0, 50), (300, 2), (100, 70)], {}),
    "edges": (make_heads(2, 1, 16, window=150), [(62, 2), (212, 3), (63, 1)], {}),  # of blocks that need no mask
    "first key masked": (make_heads(2, 2, 8, first_key=1), [(0, 1), (0, 4)], {}),
    "first key masked, split": (make_heads(1, 1, 16, first_key=1), [(0, 2)], {}),
    "block that sees ahead": (make_heads(2, 1, 16), [(60, 3), (5, 3)], {"ahead": 4}),
    "group wider than a tile": (make_heads(130, 1, 16), [(20, 2)], {}),
}


@pytest.mark.parametrize("name", CASES)
def test_attention(pair, name):
    heads, runs, padding = CASES[name]
    attention_case(pair, heads, runs, **padding)


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("last_page", [1, 16])
def test_the_bfloat16_tolerance_lies_between_rounding_and_a_dropped_page(size, last_page):
    """The interpreter has no bfloat16, so this rounds where the kernel does: inputs, softmax shares and outputs."""

    def attend(count, rounded):
        scores = queries @ keys[:, :count].mT * size**-0.5
        shares = (scores - scores.amax(2, keepdim=True)).exp()
        return rounded(rounded(shares) @ values[:, :count] / shares.sum(2, keepdim=True)).view(1, -1)

    def to_bfloat16(tensor):
        return tensor.bfloat16().float()

    count = 2000 + last_page
    queries, keys, values = (to_bfloat16(torch.randn(8, rows, size)) for rows in (4, count, count))
    expected = attend(count, torch.clone)
    assert_rows_close(attend(count, to_bfloat16), expected, torch.bfloat16)
    with pytest.raises(AssertionError, match="not close"):
        assert_rows_close(attend(2000, to_bfloat16), expected, torch.bfloat16)


@pytest.mark.parametrize(("processors", "runs"), [(8, [(400, 40)]), (20, [(2150, 1)]), (4, [(300, 20), (500, 2)])])
def test_many_splits(one_pair, processors, runs):
    one_pair.gpu.gpu.chip = replace(one_pair.gpu.gpu.chip, processors=processors)
    attention_case(one_pair, make_heads(*((2, 1) if len(runs) == 1 else (4, 2)), 16), runs)


def test_more_than_1024_new_tokens_in_one_request(one_pair):
    attention_case(one_pair, make_heads(1, 1, 16), [(3, 1), (19, 1061)])


def test_more_requests_than_one_search_covers(one_pair, monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(work_list, "LISTED", 4)
    attention_case(one_pair, make_heads(2, 1, 16), [(i % 40, 1 + i % 3) for i in range(600 if ON_GPU else 10)])


@pytest.mark.gpu
@pytest.mark.skipif(not ON_GPU, reason="too large for the interpreter")
@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("runs", [[(2000, 1)], [(300, 4)] * 64, [(900, 8)] * 3, [(100, 1100), (50, 1)]])
def test_attention_at_a_real_size(one_pair, size, runs):
    attention_case(one_pair, make_heads(32, 8, size), runs)


def test_reproducible_attention_gives_a_row_the_same_bits_in_any_chunk(one_pair, even_gemms, monkeypatch):
    if not ON_GPU:  # so that splits come round again, and the batch takes two launches
        for name, value in {"SEGMENT": 128, "SPLITS": 2, "SUMS": 2 * 16 * 2 * 30}.items():
            monkeypatch.setattr(attention, f"REPRODUCIBLE_{name}", value)
    pair = Pair(make_kernels(one_pair.dtype, reproducible=True))
    heads = make_heads(32, 8, 128) if ON_GPU else make_heads(2, 1, 16)
    rows, pages = ragged([(2030 if ON_GPU else 240, 45), (7, 2)])
    width = heads.queries * heads.size
    qkv, cache = pair.framed(pair.random(47, width)), pair.cache_from(pair.random(pages, 2, 16, heads.kv, heads.size))
    together = pair.poisoned(47, width)
    pair.gpu.attention(qkv, pair.move(rows), pair.move(heads), cache, together)
    for first, count in [(3, 1), (28, 4), (46, 1)]:
        part = slice(first, first + count)
        picked = {name: getattr(rows, name)[part] for name in ("slots", "positions", "horizons")}
        alone, apart = replace(rows, starts=ints([0, count]), longest=count, **picked), pair.poisoned(count, width)
        pair.gpu.attention(qkv[part], pair.move(alone), pair.move(heads), cache, apart)
        assert torch.equal(apart, together[part])
    attention_case(pair, replace(heads, window=0 if ON_GPU else 150), [(420, 33), (7, 2)])


MLA = [(3, 24, 8, [(0, 1), (150, 3), (9, 50)]), (5, 32, 16, [(1100, 1)])]
REAL_MLA = [(128, 512, 64, [(500, 1)]), (16, 512, 64, [(0, 100), (700, 3)])]


@pytest.mark.parametrize(("queries", "rank", "rotated", "runs"), MLA + (REAL_MLA if ON_GPU else []))
def test_mla_write_and_attention(pair, queries, rank, rotated, runs):
    norm = Norm(1 + 0.2 * torch.randn(rank), 1e-6)
    heads = MLAHeads(queries, rank, rotated, rank**-0.5, rope_table(1200, rotated), norm, first_key=1)
    rows, pages = ragged(runs)
    kv, rotary = pair.random(len(rows), rank + rotated), pair.random(len(rows), queries * rotated)
    cache, absorbed = pair.random_kv(pages, 16, rank + rotated), pair.random(len(rows), queries * rank)
    actual_rotary, actual_cache, actual = pair.framed(rotary), pair.cache_from(cache), pair.poisoned(*absorbed.shape)
    moved, expected = (pair.move(rows), pair.move(heads), actual_cache), torch.empty_like(absorbed)

    pair.gpu.mla_write(pair.framed(kv), actual_rotary, *moved)
    pair.reference.mla_write(kv, rotary, rows, heads, cache)
    pair.check(actual_rotary, rotary)
    pair.check(actual_cache, pair.cache_from(cache).float().cpu())
    pair.gpu.mla_attention(pair.framed(absorbed), actual_rotary, *moved, actual)
    pair.reference.mla_attention(absorbed, rotary, rows, heads, cache, expected)
    pair.check_attention(actual, expected)
