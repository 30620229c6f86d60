"""SIGUSR2 replaces every process of a cluster, and its clients notice nothing."""

import json
import signal

import psutil
import pytest

from tests.e2e.rolling import assert_restart_goes_unnoticed, processes_of, under_load
from tests.support.clusters import Server, start_cluster, wait_for

LIGHT = {"prefill": 0, "kernels": "reference", "draft": "none", "kv_tokens": 4096}


def restart(cluster, **load):
    return assert_restart_goes_unnoticed(
        [cluster], lambda: cluster.process.send_signal(signal.SIGUSR2), cluster.log, **load
    )


@pytest.mark.long
@pytest.mark.real_model
def test_the_default_cluster():
    with start_cluster("HuggingFaceTB/SmolLM2-135M-Instruct") as cluster:
        restart(cluster, tokens=48)


@pytest.mark.long
def test_several_routers_and_detokenizers_over_tcp(tiny_model):
    with start_cluster(tiny_model, routers=2, detokenizers=3, advertise="lo", kv_tokens=8192) as cluster:
        names = {"router", "router-1", "detokenizer", "detokenizer-1", "detokenizer-2", "prefill-0", "decode-0"}
        assert processes_of(cluster).keys() == names
        assert {router["url"] for router in cluster.get("/cluster")["routers"]} == {cluster.url}
        restart(cluster)
        restart(cluster)


@pytest.mark.long
def test_a_successor_that_cannot_start_stops_the_restart_and_its_predecessor_serves_on(tiny_model, tmp_path):
    (model := tmp_path / "model").symlink_to(tiny_model)
    with start_cluster(model, **LIGHT) as cluster:
        before = processes_of(cluster)
        with under_load([cluster], tokens=20) as seen:
            model.unlink()
            cluster.process.send_signal(signal.SIGUSR2)
            wait_for(lambda: "the rolling restart has stopped: the successor of" in cluster.log(), cluster.log)
        assert not seen.failed and processes_of(cluster) == before
        model.symlink_to(tiny_model)
        restart(cluster, tokens=20)


@pytest.mark.long
def test_a_second_router_joins_by_hand_and_serves_when_the_first_is_gone(tiny_model):
    with start_cluster(tiny_model, **LIGHT) as cluster:
        expected, published = cluster.complete(), cluster.folder / "second.json"
        cluster.start_role("router", port=0, address_file=published, worker_id="second")
        wait_for(published.exists, cluster.log)
        second = Server(json.loads(published.read_text())["url"], cluster.model_name)
        wait_for(second.healthy, cluster.log)
        assert second.url != cluster.url and processes_of(second) == processes_of(cluster)
        psutil.Process(cluster.pid_of("router")).kill()
        assert second.complete() == expected
