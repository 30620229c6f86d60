import pytest

from tests.support.clusters import START_DEADLINE, start_cluster, wait_for


@pytest.fixture(scope="package")
def spare_cluster(tiny_model, tiny_head):
    with start_cluster(
        tiny_model,
        draft=tiny_head,
        prefill=2,
        decode=2,
        heartbeat_timeout=2,
        prefix_cache_tokens=4096,
        log_level="debug",
    ) as running:
        yield running


@pytest.fixture
def wide(spare_cluster):
    """Two prefill and two decode workers, which a test may kill."""

    def whole():
        return spare_cluster.healthy() and len(spare_cluster.workers(state="ready")) == 5

    wait_for(whole, "the workers to be back", START_DEADLINE, 0.2)
    return spare_cluster
