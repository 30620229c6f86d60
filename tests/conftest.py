"""Fixtures for every area. They import lazily, so that the kernel and engine tests need no server packages."""

import os

import pytest

os.environ.setdefault("TRITON_INTERPRET", "1")  # before anything imports triton, as transformers may


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.tiny import write_model

    folder = tmp_path_factory.mktemp("tiny-model")
    write_model(folder)
    return folder


@pytest.fixture(scope="session")
def tiny_head(tmp_path_factory, tiny_model):
    """An MTP head whose guesses `tiny_model` accepts some of the time."""
    from tests.tiny import write_head

    folder = tmp_path_factory.mktemp("tiny-head")
    write_head(folder, tiny_model)
    return folder


@pytest.fixture(scope="session")
def cluster(tiny_model, tiny_head):
    """One prefill and one decode worker, drafts on. Every test shares it: kill nothing in it."""
    from tests.clusters import start_cluster

    with start_cluster(tiny_model, draft=tiny_head, draft_length=3, served_model_name="tiny") as running:
        yield running
