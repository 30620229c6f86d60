import functools

import pytest


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """family(name) gives the folder of that family's tiny checkpoint, and transformers' model of it."""
    from tests.tiny_families import load_oracle, write_family

    @functools.cache
    def made(name):
        folder = write_family(tmp_path_factory.mktemp(name), name)
        return folder, load_oracle(folder)

    return made


@pytest.fixture(scope="session", autouse=True)
def one_torch_thread():
    """On tiny models, and beside a cluster's processes, more threads only wait for each other."""
    import torch

    torch.set_num_threads(1)
