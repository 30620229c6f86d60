"""The shipped cluster.yaml with the real `ray up`, over ssh, on two hosts; and a launch under Ray's autoscalers."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.e2e.hosts.site import ENVIRONMENT, HOME, HOST_NAMES, Host, run
from tests.e2e.hosts.streams import FLAGS, assert_kv_crossed, catch_mid_stream, open_chat, read_chat, server_in
from tests.e2e.rolling import assert_restart_goes_unnoticed
from tests.support.checkout import copy_checkout, make_environment
from tests.support.clusters import TWOSTROKE, Server, wait_for

pytestmark = [pytest.mark.hosts, pytest.mark.timeout(900)]

RAY_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",  # Ray reports even that reports are off
    "RAY_TMPDIR": ENVIRONMENT["TMPDIR"],
    # Room for every worker on one host, whatever this machine has.
    "RAY_OVERRIDE_RESOURCES": '{"CPU":4}',
    "RAY_enable_worker_prestart": "0",
    # Lost peers are given up sooner than in production.
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "4000",
    "RAY_health_check_failure_threshold": "3",
    "RAY_gcs_rpc_server_reconnect_timeout_s": "15",
    "AUTOSCALER_UPDATE_INTERVAL_S": "1",
}
# With no network, twostroke's dependencies come from this environment. pip really builds and installs twostroke.
OFFLINE_PIP = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0", "PIP_CONFIG_FILE": "/dev/null"}
NODE = "~/twostroke/deploy/ray-node.sh"
LIVE_GROUPS = """
import ray; ray.init('auto')
print('groups:', sum(group['state'] != 'REMOVED' for group in ray.util.placement_group_table().values()))
"""


def start_sshd(host, key, kernel_cache):
    variables = ENVIRONMENT | RAY_SETTINGS | OFFLINE_PIP | {"XDG_CACHE_HOME": kernel_cache}
    (host.home / ".bashrc").write_text("".join(f"export {name}='{value}'\n" for name, value in variables.items()))
    # Without this file, Ray asks the clouds' metadata services where it is. `ray up` replaces it on the head.
    (host.home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    environment = make_environment(Path(HOME, ".twostroke/venv"), run=host.run, root=host.root)
    for command, module in (("ray", "ray.scripts.scripts"), ("pip", "pip")):
        script = environment / "bin" / command
        script.write_text(f'#!/bin/sh\nexec "$(dirname "$0")/python" -m {module} "$@"\n')
        script.chmod(0o755)
    options = [f"AuthorizedKeysFile={key}.pub", "StrictModes=no", "UsePAM=no", "PidFile=none", "UseDNS=no"]
    host.run("mkdir", "/run/sshd")
    host.run(shutil.which("sshd", path=ENVIRONMENT["PATH"]), "-f", "/dev/null", "-h", key, *(f"-o{o}" for o in options))


class Laptop:
    """Where the user has a checkout, has filled in cluster.yaml, and runs `ray`."""

    def __init__(self, folder, hosts, model):
        self.checkout, key = copy_checkout(folder / "checkout"), folder / "key"
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
        Path(HOME, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        for host in hosts:
            start_sshd(host, key, Path.home() / ".cache")

        config = self.checkout / "deploy/cluster.yaml"
        text = config.read_text()
        for placeholder, value in {
            "HEAD_ADDRESS": hosts[0].address,
            "WORKER_ADDRESSES": ", ".join(host.address for host in hosts[1:]),
            "SSH_USER": "root",
            "~/.ssh/id_ed25519": key,
            "HuggingFaceTB/SmolLM2-135M-Instruct": model,
            "--decode 1": " ".join(["--decode", "2", *FLAGS]),
        }.items():
            assert text.count(placeholder) == 1
            text = text.replace(placeholder, str(value))
        config.write_text(text)

    def ray(self, command, *arguments):
        """Returns the output. It goes through a file, since ssh's shared connection would hold a pipe open."""
        words = [Path(sysconfig.get_path("scripts"), "ray"), command, "deploy/cluster.yaml", *arguments]
        output = self.checkout.parent / f"ray-{command}.log"
        with open(output, "w") as file:
            streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
            status = subprocess.call(words, cwd=self.checkout, env=ENVIRONMENT | RAY_SETTINGS, **streams)
        assert status == 0, output.read_text()
        return output.read_text()


def leftovers(hosts):
    return [line for host in hosts for line in host.command_lines() if not line.startswith(("sshd", "ssh", "sleep"))]


def test_a_worker_across_two_nodes_routers_on_both_and_a_rolling_restart(site, tiny_model):
    """On a cluster that `ray start` made. A third node joins, and takes over the rank of one that is lost."""
    head, second, third = hosts = [Host(name) for name in HOST_NAMES[:3]]
    env = ENVIRONMENT | RAY_SETTINGS | {"XDG_CACHE_HOME": str(Path.home() / ".cache"), "RAY_AUTH_MODE": "disabled"}
    env |= {"RAY_OVERRIDE_RESOURCES": '{"CPU":1}', "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    output = head.home / "serve.log"

    def start_ray(host, *flags):
        (host.home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")  # see start_sshd
        own = [f"--node-ip-address={host.address}", "--object-store-memory=100000000"]
        start = [sys.executable, "-m", "ray.scripts.scripts", "start", *own, *flags]
        host.run("bash", "-c", '"$@" &>~/ray.log || cat ~/ray.log', "-", *start, env=env)

    try:
        start_ray(head, "--head", "--include-dashboard=false")
        start_ray(second, f"--address={head.address}:6379")
        flags = ["--ray", "auto", "--host", head.address, "--routers", 2, "--worker-wait", 200, *FLAGS]
        flags += ["--prefill", 0, "--tp", 2, "--ranks-per-host", 1, "--threads", 1]
        serve = '("$@" & echo $! >~/pid; wait; echo ended) &>~/serve.log &'
        head.run("bash", "-c", serve, "-", *TWOSTROKE, "serve", tiny_model, *flags, env=env)
        log = lambda: output.read_text() if output.exists() else ""  # noqa: E731
        wait_for(lambda: server_in(log()) or "\nended" in log(), log, 400, 0.5)
        server = server_in(log())
        assert server, log()
        servers = [Server(router["url"], "tiny") for router in server.get("/cluster")["routers"]]
        assert sorted(each.url for each in servers) == [f"http://{host.address}:8000" for host in (head, second)]
        first, other = (head, second) if head.process("decode-0") else (second, head)
        assert other.ranks() == [1] and not first.ranks()
        expected = read_chat(open_chat(server, "Rivers", 300))

        def signal(name):
            head.run("bash", "-c", f"kill -{name} $(<~/pid)")

        assert_restart_goes_unnoticed(servers, lambda: signal("USR2"), log, tokens=20, clients=2)

        start_ray(third, f"--address={head.address}:6379")
        stream = open_chat(server, "Rivers", 300)
        second.power_off()
        assert read_chat(stream) == expected
        assert sorted([head.ranks(), third.ranks()]) == [[], [1]]
        wait_for(lambda: third.process("router-1"), log)
        signal("TERM")
        wait_for(lambda: "\nended" in log(), log)
        wait_for(lambda: not any(host.ranks() for host in hosts))
        assert "Traceback" not in log()
    finally:
        for host in hosts:
            host.power_off()


def test_ray_up_serves_scales_and_outlives_a_host(boot, tmp_path, tiny_model):
    """One story, since `ray up` is slow, and a host is gone at its end."""
    head, other = hosts = boot(2)
    laptop = Laptop(tmp_path, hosts, tiny_model)
    output = laptop.ray("up", "--yes", "--no-config-cache")
    server = server_in(output)
    assert server and server.url == f"http://{head.address}:8000", output

    def log():
        return (head.home / ".twostroke/serve.log").read_text()

    def ready(role):
        return sorted(worker["id"] for worker in server.workers(role, "ready"))

    def on_head(command):
        return head.run("bash", "-c", f". ~/.bashrc; RAY_AUTH_MODE=token {command}", check=False)

    for host in hosts:
        assert list(host.home.glob(".twostroke/venv/lib/*/site-packages/twostroke/deploy/supervisor/child.py"))
    assert [bool(host.process("decode-0")) != bool(host.process("decode-1")) for host in hosts] == [True, True]
    assert "OMP_NUM_THREADS" not in (head.process("decode-0") or head.process("decode-1")).environ()

    # Both decode workers get a prompt, and one of them is not on the prefill worker's host.
    streams = {topic: open_chat(server, topic) for topic in ("Rivers", "Engines")}
    wait_for(lambda: all(worker["requests"] for worker in server.workers("decode")), interval=0.01)
    expected = {topic: read_chat(stream) for topic, stream in streams.items()}
    assert_kv_crossed(server)

    (secret_file,) = (head.root / "run/tmp").glob("twostroke-*/secret")
    secret = secret_file.read_text()
    assert secret not in output + log() and not any(secret in line for host in hosts for line in host.command_lines())

    # A second deployment on the existing cluster asks for what it doesn't have.
    address = f"{head.address}:6379"
    refused = on_head(f"twostroke serve {tiny_model} --ray {address} --device cuda --port 0 --placement-timeout 1")
    assert refused.returncode == 2 and "2 workers need 2 GPUs" in refused.stderr and "has 0" in refused.stderr
    wait_for(lambda: "groups: 0" in on_head(f'python -c "{LIVE_GROUPS}"').stdout, "its demand to go")

    # Scaling while it serves.
    assert "2 prefill and 2 decode" in laptop.ray("exec", "twostroke scale --prefill 2")
    wait_for(lambda: ready("prefill") == ["prefill-0", "prefill-1"], log, timeout=300, interval=0.5)
    assert "1 prefill and 2 decode" in on_head("twostroke scale --prefill 1").stdout
    wait_for(lambda: ready("prefill") == ["prefill-0"] and not any(host.process("prefill-1") for host in hosts), log)

    # The other host is lost in the middle of a stream, and Ray moves its workers to the head.
    name = "decode-0" if other.process("decode-0") else "decode-1"
    streams = catch_mid_stream(server, name, other.process(name))
    other.power_off()
    assert {topic: read_chat(stream) for topic, stream in streams.items()} == expected
    wait_for(lambda: head.process(name) and len(ready("decode")) == 2, log, timeout=300, interval=0.5)
    wait_for(lambda: head.process("prefill-0") and ready("prefill"), log, timeout=300, interval=0.5)

    # The head has CPUs to spare, so each worker's successor gets an actor of its own.
    launcher = (head.home / ".twostroke/serve.pid").read_text()
    assert_restart_goes_unnoticed([server], lambda: on_head(f"kill -USR2 {launcher}"), log, clients=2)
    assert "starting the successor of decode-1" in log() and "where it is" not in log()

    laptop.ray("down", "--yes")
    wait_for(lambda: not leftovers(hosts), lambda: f"{leftovers(hosts)}\n{log()}", interval=0.5)


# Ray's own stand-in for a cloud. It starts each node that the autoscaler asks for as a process on the head's host.
CLOUD_HEAD = "f" * 51 + "00000"
CLOUD = {
    "cluster_name": "cloud",
    "provider": {
        "type": "external",
        "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
        **dict.fromkeys(["use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check"], True),
    },
    "head_node_type": "ray.head.default",
    "available_node_types": {
        "ray.head.default": {"node_config": {}, "resources": {"CPU": 0}, "max_workers": 0},
        "small": {"node_config": {}, "resources": {"CPU": 1, "object_store_memory": 10**8}, "max_workers": 4},
    },
    "max_workers": 4,
    "idle_timeout_minutes": 60,
    "auth": {},
    "docker": {},
    "file_mounts": {},
    "cluster_synced_files": [],
    **{f"{kind}_commands": [] for kind in ("initialization", "setup", "head_setup", "worker_setup")},
    **{f"{kind}_start_ray_commands": [] for kind in ("head", "worker")},
}


@pytest.fixture
def lone_host(site):
    host = Host(HOST_NAMES[-1])
    yield host
    host.power_off()


@pytest.mark.parametrize("second_autoscaler", [False, True])
def test_a_launch_has_the_autoscaler_start_the_nodes_that_it_lacks(lone_host, tiny_model, second_autoscaler):
    host, output = lone_host, lone_host.home / "serve.log"
    (host.home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")  # see start_sshd
    (host.home / "cloud.yaml").write_text(json.dumps(CLOUD))
    env = ENVIRONMENT | RAY_SETTINGS | {"XDG_CACHE_HOME": str(Path.home() / ".cache")}
    env |= {"RAY_FAKE_CLUSTER": "1", "RAY_AUTH_MODE": "disabled", "RAY_OVERRIDE_RESOURCES": "{}"}
    env |= {"PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    if second_autoscaler:
        env |= {"RAY_enable_autoscaler_v2": "1", "RAY_CLOUD_INSTANCE_ID": CLOUD_HEAD}
    head = ["--head", "--num-cpus=0", "--object-store-memory=100000000", "--include-dashboard=false"]
    ray = [sys.executable, "-m", "ray.scripts.scripts"]
    start = [*ray, "start", *head, f"--autoscaling-config={HOME}/cloud.yaml"]
    host.run("bash", "-c", '"$@" &>~/ray.log', "-", *start, env=env, check=False)

    def logs():
        monitor = host.root.glob("run/tmp/ray/session_2*/logs/monitor.*")
        return "\n".join(path.read_text()[-5000:] for path in [*host.home.glob("*.log"), *monitor])

    flags = ["--ray", "auto", "--host", "0.0.0.0", "--advertise", host.address, "--placement-timeout", 150, *FLAGS]
    serve = '("$@"; echo ended) &>~/serve.log &'
    host.run("bash", "-c", serve, "-", *TWOSTROKE, "serve", tiny_model, *flags, env=env)
    wait_for(lambda: output.exists() and (server_in(text := output.read_text()) or "\nended" in text), logs, 400, 0.5)
    server = server_in(output.read_text())
    assert server and "2 workers need 2 CPUs" in output.read_text(), logs()
    assert read_chat(open_chat(server, "Rivers", tokens=50))
    census = host.run(sys.executable, "-c", LIVE_GROUPS + "print('nodes:', len(ray.nodes()))", env=env).stdout
    assert "groups: 0" in census and "nodes: 3" in census, logs()
