"""Real clusters over real stores. The oracle is the same cluster under a salt that was never used."""

import itertools
import os
import random
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.support.clients import computed, prompt_of, wait_until_idle
from tests.support.clusters import START_DEADLINE, TWOSTROKE, start_cluster, wait_for
from tests.support.programs import require
from tests.support.tiers import redis_server

SALTS = itertools.count()
SMALL = {"kv_tokens": 1024, "max_model_len": 512, "max_running": 8, "served_model_name": "tiny", "threads": 1}
MODELS = ["tiny", *(pytest.param(name, marks=pytest.mark.long) for name in ("qwen3_5_text", "deepseek_v4"))]


@pytest.fixture(params=MODELS)
def start(request, tiny_model, tiny_head, family):
    model, draft = (tiny_model, tiny_head) if request.param == "tiny" else (family(request.param)[0], "auto")
    return lambda **settings: start_cluster(model, draft=draft, draft_length=2, **SMALL | settings)


def ask(cluster, prompt, salt=None, tokens=24):
    body = {"model": "tiny", "prompt": prompt, "max_tokens": tokens, "seed": 5, "logprobs": 1, "cache_salt": salt}
    reply = cluster.post("/v1/completions", body | {"ignore_eos": True, "return_token_ids": True})
    (choice,) = reply["choices"]
    text = choice["token_ids"], choice["logprobs"]["token_logprobs"]
    return text, reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def tier(cluster, figure, name):
    return cluster.metric(f"twostroke_kv_tier_{figure}", tier=name)


def settle(cluster):
    wait_until_idle(cluster)
    wait_for(lambda: cluster.metric("twostroke_kv_tier_pending_pages") == 0, "all pages to be saved")


class Load:
    """Prompts that together outgrow the pools, asked again and again by three clients, and compared every time."""

    def __init__(self, cluster):
        self.cluster, self.prompts = cluster, [prompt_of(270 + 20 * seed, seed) for seed in range(7)]
        self.expected = [ask(cluster, prompt, f"cold {next(SALTS)}", 8)[0] for prompt in self.prompts]
        self.answers, self.running = 0, True

    def __enter__(self):
        self.pool = ThreadPoolExecutor()
        self.clients = [self.pool.submit(self.client, random.Random(seed)) for seed in range(3)]
        return self

    def __exit__(self, *_):
        self.running = False
        self.pool.shutdown()
        for client in self.clients:
            client.result()

    def client(self, rng):
        while self.running:
            index, salt = rng.randrange(len(self.prompts)), rng.choice([None, None, None, f"new {next(SALTS)}"])
            assert ask(self.cluster, self.prompts[index], salt, 8)[0] == self.expected[index]
            self.answers += 1

    def until_more(self, figure, name):
        """Go on until that metric has grown, and some answers have come after that."""
        before = tier(self.cluster, figure, name)
        self.until(lambda: tier(self.cluster, figure, name) > before, f"more {figure}")
        enough = self.answers + 6
        self.until(lambda: self.answers >= enough, "answers")

    def until(self, condition, what):
        wait_for(lambda: any(client.done() and client.result() for client in self.clients) or condition(), what)


def test_a_server_that_is_frozen_stopped_and_restarted_under_load_changes_no_text(start, tmp_path):
    with redis_server(tmp_path) as server, start(kv_store=server.url, log_level="debug") as cluster:
        with Load(cluster) as load:
            load.until_more("hit_tokens_total", "redis")
            server.process.send_signal(signal.SIGSTOP)
            load.until_more("errors_total", "redis")
            server.process.send_signal(signal.SIGCONT)
            load.until_more("hit_tokens_total", "redis")
            for key in server.client.scan_iter("twostroke:kv:*-0-*"):
                server.client.setrange(key, 40, b"\x55\xaa\x55")
            load.until_more("damaged_total", "redis")
            server.process.terminate()
            server.process.wait()
            load.until_more("errors_total", "redis")
            with redis_server(tmp_path, port=server.port):
                load.until_more("hit_tokens_total", "redis")
        assert cluster.metric("twostroke_readmissions_total", reason="worker_lost") == 0
        shown = cluster.log() + "".join(cluster.request(path)[1] for path in ("/cluster", "/metrics"))
        assert "the redis tier can't be read" in shown and server.password not in shown

        assert [each["tier"] for each in cluster.get("/cluster")["kv_tiers"]] == ["pool", "redis"]
        assert min(tier(cluster, figure, "pool") for figure in ("hit_tokens_total", "evictions_total", "bytes")) > 0
        assert (
            min(tier(cluster, figure, "redis") for figure in ("read_bytes_total", "written_bytes_total", "bytes")) > 0
        )


@pytest.mark.long
@pytest.mark.parametrize("tp", [1, 2])
def test_a_folder_outlives_the_cluster_and_holds_its_answers(start, tmp_path, tp):
    first = prompt_of(300, 0)
    with start(kv_store=tmp_path, tp=tp) as cluster:
        second = first + ask(cluster, first, tokens=100)[0][0] + prompt_of(20, 1)
    with start(kv_store=tmp_path, tp=tp, kv_host_bytes=2**24) as cluster:
        text, cached = ask(cluster, second)
        settle(cluster)
        assert cached == tier(cluster, "hit_tokens_total", "folder") == 384 == 420 - computed(cluster, "prefill")
        assert ask(cluster, second, "cold") == (text, 0)

        settle(cluster)
        assert cluster.post("/reset_prefix_cache", {}) == {"success": True}
        assert ask(cluster, second) == (text, 416) and tier(cluster, "hit_tokens_total", "host") > 0
        assert cluster.post("/reset_prefix_cache?reset_external=true", {}) == {"success": True}
        assert not list(tmp_path.glob("twostroke-kv/*/*"))
        assert ask(cluster, second) == (text, 0)


@pytest.mark.long
def test_workers_that_are_killed_while_they_write_change_no_text(start, tmp_path):
    with start(kv_store=tmp_path, kv_store_bytes=2**23) as cluster, Load(cluster) as load:
        for name in ("prefill-0", "decode-0"):
            load.until_more("written_bytes_total", "folder")
            kill_while_writing(cluster, name, tmp_path / "twostroke-kv")
            load.until_more("hit_tokens_total", "folder")
        assert tier(cluster, "damaged_total", "folder") == 0
    assert sum(path.stat().st_size for path in tmp_path.glob("twostroke-kv/*/*")) <= 2**23


def kill_while_writing(cluster, name, folder):
    """At a moment when it has the writers' lock, and a file is half made. Returns once it has been replaced."""
    pid, inode = cluster.pid_of(name), (folder / "lock").stat().st_ino

    def caught():
        if not (folder / "partial").exists():
            return False
        os.kill(pid, signal.SIGSTOP)
        wait_for(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED, interval=0)
        locked = re.search(rf"WRITE {pid} \S+:{inode} ", Path("/proc/locks").read_text())
        midway = locked and (folder / "partial").exists()
        os.kill(pid, signal.SIGKILL if midway else signal.SIGCONT)
        return midway

    wait_for(caught, "a write", interval=0)
    wait_for(lambda: len({worker["pid"] for worker in cluster.workers()} - {pid}) == 3, timeout=START_DEADLINE)


@pytest.mark.long
def test_a_full_disk_changes_no_text(start, tmp_path):
    mount = f'mount -t tmpfs -o size=1m tmpfs {tmp_path} && exec "$@"'
    command = [require("unshare"), "--map-root-user", "--mount", "sh", "-c", mount, "sh", *TWOSTROKE]
    with start(command=command, kv_store=tmp_path) as cluster, Load(cluster) as load:
        load.until_more("errors_total", "folder")
        load.until_more("written_bytes_total", "folder")
        assert "No space left on device" in cluster.log() and tier(cluster, "damaged_total", "folder") == 0
