"""These tests run on Triton's interpreter or, with TRITON_INTERPRET=0, on a GPU."""

import gc
import os

os.environ.setdefault("TRITON_INTERPRET", "1")

import numpy as np
import pytest
import torch

from tests.gpu.bfloat16 import teach_interpreter
from tests.gpu.pairs import EMULATED, ON_GPU, Pair, make_kernels
from tests.support.tiny import write_head, write_model

PRECISIONS = ["bfloat16"] if EMULATED else ["float32", "bfloat16" if ON_GPU else "float16"]
# On a GPU, time may run out: what says most about the whole comes first, and what needs no GPU last.
FIRST = ("test_engine", "test_cluster", "test_link", "test_attention", "test_rows", "test_tokens", "test_quantized")
LAST = ("test_bench", "test_steps")


def pytest_configure():
    if EMULATED:
        teach_interpreter()


def pytest_collection_modifyitems(items):
    if ON_GPU:
        ranks = {name: rank for rank, name in enumerate([*FIRST, None, *LAST])}
        items.sort(key=lambda item: ranks.get(item.path.stem, ranks[None]))


@pytest.fixture(autouse=True)
def memory_released():
    """Several tests share the GPU."""
    yield
    if ON_GPU and torch.cuda.memory_reserved() > 2**30:
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=PRECISIONS)
def pair(request):
    return Pair(make_kernels(getattr(torch, request.param)))


@pytest.fixture
def one_pair():
    """For cases where the precision changes nothing of interest."""
    return Pair(make_kernels(torch.bfloat16 if ON_GPU or EMULATED else torch.float32))


@pytest.fixture
def even_gemms(monkeypatch):
    """The interpreter's tl.dot is numpy's BLAS, which unlike a GPU's rounds a row by its place in the tile."""
    if not ON_GPU:
        monkeypatch.setattr(np, "matmul", lambda a, b, dtype: np.einsum("ik,kj->ij", a.astype(dtype), b.astype(dtype)))


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """A tiny model, and a head whose drafts it accepts some of the time."""
    model = write_model(tmp_path_factory.mktemp("model"))
    return str(model), str(write_head(tmp_path_factory.mktemp("head"), model))
