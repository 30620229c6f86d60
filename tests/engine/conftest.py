import pytest

from tests.support.engines import Engines
from tests.support.tiny import write_head, write_model


@pytest.fixture(scope="session")
def engines(tmp_path_factory):
    folder = tmp_path_factory.mktemp("engine")
    model = write_model(folder / "model")
    heads = {"head": write_head(folder / "head", model), "useless": write_head(folder / "useless", model, useless=True)}
    return Engines(model, heads)
