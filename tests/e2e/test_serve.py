"""`twostroke serve` as a user meets it: what it prints, how it fails, and what it leaves behind."""

import json
import os
import re
import signal
import socket
import subprocess
from functools import partial

import psutil
import pytest

from tests.e2e.rolling import assert_restart_goes_unnoticed
from tests.support.clusters import is_running, run_cli, start_cluster, wait_for

LIGHT = {"prefill": 0, "kernels": "reference", "draft": "none", "kv_tokens": 4096}
API_KEY, SECRET = "key-of-this-test", "secret-of-this-test-only"


def assert_one_line(result, message):
    errors = [line for line in result.stderr.splitlines() if " INFO " not in line]
    assert result.returncode == 2 and len(errors) == 1 and message in errors[0], result.stderr


def assert_all_end(processes):
    wait_for(lambda: not any(map(is_running, processes)), "every child to end", timeout=30)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--draft-length 1-4:2", "no range covers 5 or more"),
        ("--config /no/such.yaml", "cannot read /no/such.yaml"),
        ("--max-model-len 99999", "above the model's context"),
        ("--draft /no/such/draft", "/no/such/draft"),
        ("--acceptance 4.5 --draft-length 3 --draft lookup", "outside 1..4"),
        ("--acceptance golden --golden-model deepseek-v4-pro-0813 --draft-length 12", "Cells that exist"),
    ],
)
def test_a_bad_setting_is_one_line_before_any_process_starts(tiny_model, flags, message):
    result = run_cli("serve", tiny_model, "--port", 0, *flags.split())
    assert_one_line(result, message)
    assert "starting" not in result.stderr


def test_a_wrong_model_is_one_line():
    assert_one_line(run_cli("serve"), "no model")
    assert_one_line(run_cli("serve", "./no-such-model", "--port", 0), "./no-such-model does not exist")
    assert_one_line(run_cli("serve", "no/such-model", "--port", 0, env={"HF_HUB_OFFLINE": "1"}), "no/such-model")


def test_a_taken_port_is_one_line(tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert_one_line(run_cli("serve", tiny_model, "--port", port), f"port {port} on 127.0.0.1 is already in use")


def test_a_taken_router_address_is_one_line(tiny_model, cluster):
    assert_one_line(run_cli("serve", tiny_model, "--port", 0, "--router", cluster.router), "Address already in use")


def test_a_role_that_refuses_its_settings_ends_the_launch(tiny_model):
    result = run_cli("serve", tiny_model, "--port", 0, "--prefill", 0, "--chat-template", "/no/such.jinja")
    assert_one_line(result, "router cannot start")
    assert "/no/such.jinja" in result.stderr


def test_a_role_that_crashes_at_every_start_ends_the_launch(tiny_model, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os, sys\nif sys.orig_argv[-1] == 'decode-0':\n    os._exit(7)\n")
    search_path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    result = run_cli("serve", tiny_model, "--port", 0, "--prefill", 0, env={"PYTHONPATH": search_path})
    assert result.returncode == 2 and "decode-0 exited with status 7 while starting, 3 times" in result.stderr
    assert "restarting it in 0.5 s" in result.stderr


def test_the_printed_curl_line_works(cluster):
    (line,) = re.findall(r"^curl .*", cluster.log(), re.MULTILINE)
    reply = subprocess.run(line, shell=True, capture_output=True, env=os.environ | {"no_proxy": "*"}, check=True)
    assert json.loads(reply.stdout)["choices"][0]["message"]["role"] == "assistant"
    assert "SYNTHETIC" not in cluster.log()


def test_a_start_tells_the_phases_and_then_what_is_served(cluster):
    before, banner = cluster.log().split("\nServing ")
    assert re.search(r"launcher INFO .*decode-0.*: (starting|loading|compiling|warming up).* \(\d+ s\)", before)
    facts, (worker,) = dict(re.findall(r"(?m)^  (\S+(?: cache)?) +(.*)", banner)), cluster.workers("decode")
    assert facts["Precision"] == "float32 weights" and facts["Draft"].startswith("mtp in bfloat16, length 3, from ")
    assert facts["Context"] == f"{cluster.get('/v1/models')['data'][0]['max_model_len']:,} tokens"
    assert worker["kv_pages_total"] and facts["KV cache"].startswith(f"{16 * worker['kv_pages_total']:,} tokens in ")
    assert re.fullmatch(r"[\d.]+ [MG]B of this host's [\d.]+ [GT]B", facts["Memory"])


def test_only_workers_load_torch_and_every_socket_is_local(cluster):
    for process in (psutil.Process(cluster.process.pid), *cluster.children()):
        has_torch = any("libtorch" in mapping.path for mapping in process.memory_maps())
        assert has_torch == process.cmdline()[-1].startswith(("prefill", "decode"))
        listening = [entry.laddr.ip for entry in process.net_connections() if entry.status == psutil.CONN_LISTEN]
        assert set(listening) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_sigkill_leaves_nothing_while_loading_or_serving_and_a_restart_works(tiny_model, tiny_head, tmp_path):
    long_folder = tmp_path / ("x" * 150)
    long_folder.mkdir()
    synthetic = {"draft": tiny_head, "draft_length": 3, "acceptance": "golden", "golden_model": "deepseek-v4-pro-0813"}
    with start_cluster(tiny_model, wait=False, **LIGHT) as loading:
        wait_for(lambda: loading.address_file.exists() and loading.pid_of("decode-0"))
        port, children = json.loads(loading.address_file.read_text())["url"].rpartition(":")[2], loading.children()
        loading.process.kill()
        assert_all_end(children)

    with start_cluster(tiny_model, port=port, env={"TMPDIR": str(long_folder)}, **LIGHT | synthetic) as serving:
        assert serving.complete() and "SYNTHETIC ACCEPTANCE" in serving.log()
        children = serving.children()
        os.kill(serving.pid_of("decode-0"), signal.SIGSTOP)
        serving.process.kill()
        assert_all_end(children)
    socket.create_server(("127.0.0.1", int(port))).close()


class TestSupervision:
    """One deployment beside the shared one, with its sockets on TCP. The last test ends it."""

    @pytest.fixture(scope="class")
    @staticmethod
    def supervised(tiny_model):
        secrets = {"TWOSTROKE_API_KEY": API_KEY, "TWOSTROKE_SECRET": SECRET}
        with start_cluster(tiny_model, env=secrets, advertise="lo", heartbeat_timeout=3, **LIGHT) as running:
            running.usual_text = running.complete()
            yield running

    def test_secrets_show_in_no_process_list_or_log(self, supervised):
        shown = supervised.log() + "".join(f"{child.cmdline()}{child.environ()}" for child in supervised.children())
        assert API_KEY not in shown and SECRET not in shown

    def test_a_dead_router_returns_on_its_ports_and_workers_rejoin(self, supervised):
        router, worker = psutil.Process(supervised.pid_of("router")), supervised.pid_of("decode-0")
        router.kill()
        assert_all_end([router])
        wait_for(supervised.healthy)
        assert supervised.complete() == supervised.usual_text and supervised.pid_of("decode-0") == worker

    @pytest.mark.parametrize("name", ["detokenizer", "decode-0"])
    def test_a_frozen_role_is_unhealthy_until_it_is_replaced(self, supervised, name):
        frozen = psutil.Process(supervised.pid_of(name))
        frozen.suspend()
        wait_for(lambda: not supervised.healthy(), "/health to fail")
        wait_for(supervised.healthy)
        assert not is_running(frozen) and f"{name} (pid {frozen.pid}) has been frozen" in supervised.log()
        assert supervised.complete() == supervised.usual_text

    def test_a_rolling_restart_goes_unnoticed(self, supervised):
        restart = partial(supervised.process.send_signal, signal.SIGUSR2)
        assert_restart_goes_unnoticed([supervised], restart, supervised.log, tokens=16, clients=2)
        assert supervised.complete() == supervised.usual_text

    def test_ctrl_c_drains_and_leaves_nothing(self, supervised):
        children = supervised.children()
        request = {"model": supervised.model_name, "prompt": "Go", "max_tokens": 200, "stream": True}
        stream = supervised.client().completions.create(**request, extra_body={"ignore_eos": True})
        next(stream)
        supervised.process.send_signal(signal.SIGINT)
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert supervised.process.wait(60) == 0
        assert not any(map(is_running, children)) and not supervised.address_file.exists()
        assert "Traceback" not in supervised.log()
