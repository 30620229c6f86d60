"""These tests run on Triton's interpreter or, with TRITON_INTERPRET=0, on a GPU."""

import os

os.environ.setdefault("TRITON_INTERPRET", "1")

import numpy as np
import pytest
import torch

from tests.gpu.pairs import ON_GPU, Pair, make_kernels
from tests.support.tiny import write_head, write_model

# The interpreter's bfloat16 arithmetic is wrong, so there float16 stands for it.
PRECISIONS = ["float32", "bfloat16" if ON_GPU else "float16"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=PRECISIONS)
def pair(request):
    return Pair(make_kernels(getattr(torch, request.param)))


@pytest.fixture
def one_pair():
    """For cases where the precision changes nothing of interest."""
    return Pair(make_kernels(torch.bfloat16 if ON_GPU else torch.float32))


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
