import pytest


@pytest.fixture(scope="module")
def client(cluster):
    with cluster.client() as connected:
        yield connected
