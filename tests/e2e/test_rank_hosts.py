"""A worker whose ranks span hosts, started by hand. Here 127.0.0.2 is the other host; `hosts/` has real ones."""

import re

import psutil
import pytest

from tests.support.clusters import is_running, run_cli, start_cluster, wait_for
from tests.support.tiny_families import write_family

LIGHT = {"prefill": 0, "kernels": "reference", "draft": "none", "kv_tokens": 4096, "heartbeat_timeout": 3}
SECRET = {"TWOSTROKE_SECRET": "secret-of-this-test-only"}


def start_rank_host(cluster, **changes):
    seen = len(re.findall(r"--rank-hosts (\S+)\n", cluster.log()))
    process = cluster.start_role("ranks", advertise="127.0.0.2", port=0, **changes)
    addresses = wait_for(lambda: re.findall(r"--rank-hosts (\S+)\n", cluster.log())[seen:], cluster.log)
    return psutil.Process(process.pid), addresses[0]


def ranks_of(*parents):
    children = (child for parent in parents for child in psutil.Process(parent.pid).children())
    return {int(child.cmdline()[-2]): child for child in children if "rank_main" in " ".join(child.cmdline())}


@pytest.fixture(scope="module")
def lone(tiny_model):
    with start_cluster(tiny_model, env=SECRET, **LIGHT) as running:
        yield running


@pytest.mark.parametrize(
    ("tp", "fault"),
    [
        (2, "a rank is killed"),
        pytest.param(4, "a rank is frozen", marks=pytest.mark.long),
        pytest.param(2, "the rank host is frozen", marks=pytest.mark.long),
        pytest.param(4, "the worker is killed", marks=pytest.mark.long),
    ],
)
def test_ranks_on_two_hosts_give_one_rank_s_text_and_end_together(tiny_model, tp, fault):
    with start_cluster(tiny_model, env=SECRET, **LIGHT) as cluster:
        expected = cluster.complete()
        host, address = start_rank_host(cluster)
        worker = cluster.start_role("decode", tp=tp, rank_hosts=address, worker_id="wide")
        wait_for(lambda: len(cluster.workers("decode", "ready")) == 2 or worker.poll(), cluster.log, timeout=300)
        assert sorted(ranks_of(host)) == list(range(tp // 2, tp)), cluster.log()
        ranks = ranks_of(worker, host)
        listening = {entry.laddr.ip for entry in ranks[tp - 1].net_connections() if entry.status == "LISTEN"}
        assert listening == {"127.0.0.2"}

        def wide_has_computed():
            assert cluster.complete() == expected
            return any(each["id"] == "wide" and each["prompt_tokens_computed"] for each in cluster.workers())

        psutil.Process(cluster.pid_of("decode-0")).terminate()
        wait_for(wide_has_computed)

        victim = host if "host" in fault else psutil.Process(worker.pid) if "worker" in fault else ranks[tp - 1]
        victim.kill() if "killed" in fault else victim.suspend()
        assert worker.wait(60) != 0
        host.resume()
        wait_for(lambda: not any(map(is_running, ranks.values())), "every rank to end")
        assert is_running(host) and cluster.complete() == expected


@pytest.mark.long
def test_a_host_with_other_files_arithmetic_or_secret_is_refused(lone, tiny_model, tmp_path):
    def refusal(address, env):
        flags = ["--router", lone.router, "--tp", 2, "--rank-hosts", address, "--draft", "none"]
        result = run_cli("decode", tiny_model, *flags, env=env)
        assert result.returncode
        return result.stderr

    _, address = start_rank_host(lone)
    plain = SECRET | {"NUMBA_CPU_NAME": "generic"}  # which has no instruction for int8 inputs
    assert re.search(r"differ in their arithmetic \(cpu/\S+/int8 inputs, against cpu/\S+\)", refusal(address, plain))

    lone.model = str(write_family(tmp_path, "qwen3"))
    _, address = start_rank_host(lone)
    assert f"rank 1 at tcp://{address} and the first rank differ in their config and weights" in refusal(
        address, SECRET
    )
    assert "has it the same cluster secret?" in refusal(address, {"TWOSTROKE_SECRET": "not-the-secret-of-this-test"})
