"""The shipped job scripts on a real Slurm cluster of three hosts."""

import json
import os
import re
import sys
from pathlib import Path

import pytest

from tests.deploy.examples import sbatch_examples
from tests.e2e.hosts.site import IPV6_SUBNET, run
from tests.e2e.hosts.slurm import start_slurm
from tests.e2e.hosts.streams import FLAGS, assert_kv_crossed, catch_mid_stream, open_chat, read_chat, server_in
from tests.support.checkout import REPOSITORY
from tests.support.clusters import wait_for

pytestmark = [pytest.mark.hosts, pytest.mark.timeout(900)]

SECRET = "a-secret-for-this-test-only"


class Job:
    def __init__(self, slurm, script, *arguments, sbatch=(), env=None):
        self.folder, self.env = slurm.folder, slurm.env
        command = ["sbatch", "--parsable", *sbatch, REPOSITORY / "deploy/slurm" / script, *arguments]
        self.id = run(*command, env=self.env | (env or {}), cwd=self.folder).stdout.strip()
        self.logs = self.folder / f"twostroke-{self.id}-logs"

    def output(self):
        return "".join(path.read_text() for path in self.folder.glob(f"twostroke-*{self.id}.out"))

    def all_logs(self):
        return self.output() + "".join(path.read_text() for path in self.logs.glob("*.log"))

    def field(self, name):
        return re.search(rf"\b{name}=(\S+)", run("scontrol", "show", "job", self.id, env=self.env).stdout)[1]

    def has_ended(self):
        return self.field("JobState") not in ("PENDING", "RUNNING", "COMPLETING")

    def wait_until_ended(self):
        wait_for(self.has_ended, self.all_logs, timeout=400, interval=0.5)
        return self.field("ExitCode")

    def wait_until_serving(self):
        wait_for(lambda: server_in(self.output()) or self.has_ended(), self.all_logs, timeout=400, interval=0.5)
        assert server_in(self.output()), self.all_logs()
        return server_in(self.output())


class Slurm:
    def __init__(self, folder, hosts):
        self.folder, self.hosts = folder, hosts
        self.env = start_slurm(folder, hosts)
        # As in a shell where the environment is active, with the user's usual caches.
        self.env |= {"PATH": f"{Path(sys.executable).parent}:{self.env['PATH']}", "HOME": os.environ["HOME"]}

    def leftovers(self):
        return [line for host in self.hosts for line in host.command_lines() if re.search("twostroke|srun", line)]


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
