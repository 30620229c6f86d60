"""Each newer family in the formats that it is published in, with the matrices quantized that are so there.

`test_published_layouts.py` holds each format to its library. Here a family cuts, joins and reorders such matrices.
"""

import contextlib

import pytest
from torch.testing import assert_close

from tests.support.published import PUBLISHED, write_published
from tests.support.runners import generate, logits_of, open_runner, oracle_logits, some_tokens
from tests.support.tiny_families import load_oracle

TOKENS = some_tokens(70)


@pytest.fixture(scope="module", params=PUBLISHED)
def published(request, tmp_path_factory):
    return write_published(tmp_path_factory.mktemp("published"), request.param)


def assert_gives_the_plain_logits(runner, plain, tokens=TOKENS):
    assert_close(logits_of(runner, tokens), oracle_logits(load_oracle(plain), tokens), atol=2e-4, rtol=0)


def test_logits_match_transformers_and_the_draft_loads(published):
    quantized, plain = published
    runner = open_runner(quantized, "auto", kernels="reference")
    assert_gives_the_plain_logits(runner, plain)
    if runner.draft_block:
        assert generate(runner, TOKENS, 6, drafts=3) == generate(runner, TOKENS, 6)


@pytest.mark.long
def test_the_cpu_kernels_keep_it_small(published):
    quantized, plain = published
    runner = open_runner(quantized, "auto", activations="float32", kv_dtype="float32")
    assert_gives_the_plain_logits(runner, plain)
    assert runner.model.matrix_bytes < 0.75 * open_runner(plain).model.matrix_bytes


@pytest.mark.long
def test_on_two_ranks(published):
    with contextlib.closing(open_runner(published[0], "auto", kernels="reference", tp=2)) as runner:
        assert_gives_the_plain_logits(runner, published[1])


@pytest.mark.long
def test_on_the_triton_kernels(published):
    assert_gives_the_plain_logits(open_runner(published[0], kernels="gpu"), published[1], TOKENS[:20])
