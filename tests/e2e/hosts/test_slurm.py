"""The shipped job scripts on a real Slurm cluster of three hosts."""

import json
import os
import re

import pytest

from tests.deploy.examples import sbatch_examples
from tests.e2e.hosts.site import IPV6_SUBNET, run
from tests.e2e.hosts.slurm import Job, Slurm
from tests.e2e.hosts.streams import FLAGS, assert_kv_crossed, catch_mid_stream, open_chat, read_chat
from tests.e2e.rolling import assert_restart_goes_unnoticed
from tests.support.clusters import Server, is_running, wait_for

pytestmark = [pytest.mark.hosts, pytest.mark.timeout(900)]

SECRET = "a-secret-for-this-test-only"


@pytest.fixture(scope="module")
def slurm(boot, tmp_path_factory):
    return Slurm(tmp_path_factory.mktemp("slurm"), boot(3))


def test_bad_settings_end_the_job_before_anything_starts(slurm, tiny_model):
    jobs = {
        "usage: sbatch": Job(slurm, "serve.sbatch"),
        "model folder /no/such/model does not exist": Job(slurm, "serve.sbatch", "/no/such/model"),
        "submit it with --nodes=4": Job(slurm, "serve.sbatch", tiny_model, "--decode", 3),
    }
    for message, job in jobs.items():
        assert job.wait_until_ended() == "2:0"
        assert message in job.output() and not job.logs.exists()


def test_slurm_reads_each_example_as_more_cpus_than_gpus(slurm):
    for options, script, arguments in sbatch_examples():
        job = Job(slurm, script, *arguments, sbatch=[*options, "--hold", "--partition=gpu"])
        gpus = int(job.field("TresPerNode").rpartition(":")[2])
        assert int(job.field("MinCPUsNode")) >= gpus + 2 and job.field("MinMemoryNode") != "0", options
        run("scancel", job.id, env=slurm.env)


def test_a_role_that_cannot_start_ends_the_job(slurm, tiny_model):
    job = Job(slurm, "serve.sbatch", tiny_model, "--draft", "/no/such/draft")
    assert job.wait_until_ended() == "2:0"
    assert "ask sbatch for --cpus-per-task" in job.output()
    assert re.search(r"twostroke: .*/no/such/draft", job.output())
    wait_for(lambda: not slurm.leftovers(), slurm.leftovers)


def test_a_sweep_runs_as_a_job(slurm, tiny_model):
    sweep = {
        "version": 1,
        "model": str(tiny_model),
        "draft": "none",
        "kv_tokens": 4096,
        "bench": {"workload": "random", "num_prompts": 2, "input_len": 100, "output_len": 8},
        "arms": [{"name": "two-nodes", "slurm": True, "concurrency": [2]}],
    }
    (slurm.folder / "sweep.yaml").write_text(json.dumps(sweep))
    job = Job(slurm, "sweep.sbatch", "sweep.yaml", "--out", "swept", sbatch=["--nodes=2"])
    assert job.wait_until_ended() == "0:0", job.all_logs()
    results = [json.loads(path.read_text()) for path in (slurm.folder / "swept").rglob("*.json")]
    assert [result["completed"] for result in results if "completed" in result] == [2]
    wait_for(lambda: not slurm.leftovers(), slurm.leftovers)


def test_routers_on_several_nodes_and_a_rolling_restart(slurm, tiny_model):
    """The job has a node to spare, so each worker's successor starts on another node than its predecessor's."""
    first, second, third = slurm.hosts
    job = Job(slurm, "serve.sbatch", tiny_model, "--routers", 2, *FLAGS, sbatch=["--nodes=3"])
    server = job.wait_until_serving()
    servers = [Server(router["url"], "tiny") for router in server.get("/cluster")["routers"]]
    assert sorted(each.url.rpartition(":")[0] for each in servers) == [
        f"http://{host.address}" for host in (first, second)
    ]
    assert second.process("detokenizer-1") and "share stored responses only through a Redis server" in job.output()

    assert_restart_goes_unnoticed(servers, lambda: job.signal("USR2"), job.output)
    assert third.process("prefill-0-0") and first.process("decode-0-0") and not second.process("decode-0-0")

    # scancel drains the routers of other nodes too.
    stream = open_chat(next(each for each in servers if each.url != server.url), "Rivers")
    run("scancel", job.id, env=slurm.env)
    assert read_chat(stream)
    job.wait_until_ended()
    wait_for(lambda: not slurm.leftovers(), slurm.leftovers)


def test_a_worker_across_two_nodes_is_restarted_and_replaced_as_one(slurm, tiny_model):
    first, second, third = slurm.hosts
    flags = ["--prefill", 0, "--tp", 2, "--ranks-per-host", 1, "--threads", 1, *FLAGS]
    refused = Job(slurm, "serve.sbatch", tiny_model, *flags, sbatch=["--nodes=1"])
    assert refused.wait_until_ended() == "2:0" and "need 2 nodes, at 2 for a decode worker" in refused.output()

    job = Job(slurm, "serve.sbatch", tiny_model, *flags, sbatch=["--nodes=3"])
    server = job.wait_until_serving()
    assert first.process("decode-0-0") and second.ranks() == [1] and not first.ranks()
    expected = read_chat(open_chat(server, "Rivers", 300))
    assert_restart_goes_unnoticed([server], lambda: job.signal("USR2"), job.output, tokens=20, clients=2)

    # The other node's task ends in the middle of a stream, and the spare node takes over its rank.
    stream, worker = open_chat(server, "Rivers", 300), first.process("decode-0-0")
    second.process("decode-0-ranks-1").parent().kill()
    assert read_chat(stream) == expected and not is_running(worker)
    assert third.ranks() == [1] and not second.ranks()
    run("scancel", job.id, env=slurm.env)
    job.wait_until_ended()
    wait_for(lambda: not slurm.leftovers(), slurm.leftovers)


def test_serving_on_shared_nodes_through_failures(slurm, tiny_model):
    """One story, since each start is slow, and a host is gone at its end."""
    first, second, third = slurm.hosts
    job = Job(slurm, "serve.sbatch", tiny_model, "--prefill", 1, "--decode", 2, *FLAGS, sbatch=["--nodes=3"])
    network = ["--advertise", IPV6_SUBNET, "--port-range", "29000-29019"]
    neighbour = Job(
        slurm,
        "serve.sbatch",
        tiny_model,
        *FLAGS,
        *network,
        sbatch=["--nodelist=host1,host2"],
        env={"TWOSTROKE_SECRET": SECRET},
    )
    server, over_ipv6 = job.wait_until_serving(), neighbour.wait_until_serving()
    assert server.url.startswith(f"http://{first.address}:") and over_ipv6.url.startswith(f"http://[{first.ipv6}]:")

    # Prefill is on the first host and decode on the others, so KV crosses.
    expected = {topic: read_chat(open_chat(server, topic)) for topic in ("Rivers", "Engines")}
    assert_kv_crossed(server)
    before = second.bytes_received()
    assert read_chat(open_chat(over_ipv6, "Rivers")) == expected["Rivers"]
    assert_kv_crossed(over_ipv6)
    assert second.bytes_received() - before >= over_ipv6.metric("twostroke_kv_transfer_bytes_total")

    (detokenizer,) = over_ipv6.workers("detokenizer")
    ports = [port for pid, port in first.listening_ports() if pid == detokenizer["pid"]]
    assert ports and all(29000 <= port <= 29019 for port in ports)
    assert re.search(r"--router '?tcp://\[fd77::1\]:290[01]\d", neighbour.output())
    assert not any(SECRET in line for host in slurm.hosts for line in host.command_lines())

    # scancel drains.
    stream = open_chat(over_ipv6, "Engines")
    run("scancel", neighbour.id, env=slurm.env)
    assert read_chat(stream) == expected["Engines"]
    neighbour.wait_until_ended()
    assert SECRET not in neighbour.all_logs()

    # A dead worker is restarted.
    dead = second.process("decode-0-0")
    dead.kill()
    wait_for(lambda: "restarting it" in job.all_logs())
    wait_for(lambda: job.all_logs().count("decode-0-0 is ready") == 2, job.all_logs, interval=0.5)
    assert {"router.log", "prefill-0-0.log", "decode-0-0.log", "decode-1-0.log"} <= set(os.listdir(job.logs))

    # A host is lost in the middle of a stream.
    streams = catch_mid_stream(server, "decode-1-0", third.process("decode-1-0"))
    third.power_off()
    assert {topic: read_chat(stream) for topic, stream in streams.items()} == expected

    # Slurm's warning of the time limit drains too.
    stream = open_chat(server, "Rivers")
    run("scancel", "--batch", "--signal=TERM", job.id, env=slurm.env)
    assert read_chat(stream) == expected["Rivers"]
    wait_for(lambda: "launcher INFO stopped" in job.output(), job.all_logs)
    wait_for(lambda: not slurm.leftovers(), slurm.leftovers)
