"""Whether a rolling restart finds room for a successor, and what it does without."""

import os
import sys

import pytest

from tests.support.clusters import wait_for
from twostroke.cluster.settings import Settings
from twostroke.deploy.gpus import on_gpus
from twostroke.deploy.supervisor import room
from twostroke.deploy.supervisor.process import RoleSpec
from twostroke.deploy.supervisor.supervisor import Supervisor

IDLE = "--id=2|--id=5"  # GPUs that nothing uses

# A role that writes down when it begins to serve and when it ends.
ROLE = """
import os, signal, time
from twostroke.cluster import status
from twostroke.deploy.supervisor import child

def run(role, settings):
    def note(what):
        with open(settings.model, "a") as diary:
            print(settings.worker_id, what, os.environ.get("CUDA_VISIBLE_DEVICES"), file=diary)

    signal.signal(signal.SIGTERM, lambda *_: (note("ends"), os._exit(0)))
    note("serves")
    status.report("ready")
    while True:
        status.report("heartbeat")
        time.sleep(0.1)

child.main(run)
"""


@pytest.fixture
def gpu_with(monkeypatch, tmp_path):
    def install(free):
        (tmp_path / "nvidia-smi").write_text(
            f"#!/bin/sh\ncase $1 in {IDLE}) echo 990, 1000;; *) echo '{free}, 1000';; esac\n"
        )
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))

    return install


@pytest.mark.parametrize(
    ("free", "fraction", "spare", "gpus"),
    [
        (100, 0.9, [], None),
        (100, 0.9, ["5"], ("5",)),
        (100, 0.9, ["4", "5"], ("5",)),  # another job has the first
        (550, 0.45, [], ("0",)),
        (100, 0.45, [], None),  # two workers share it
        (700, 0.9, [], ("0",)),  # its pool is small
        ("[N/A]", 0.45, [], None),
    ],
)
def test_a_successor_takes_spare_gpus_or_else_what_is_free_of_its_own(gpu_with, free, fraction, spare, gpus):
    gpu_with(free)
    spec = on_gpus(RoleSpec("decode", "decode-0", Settings(gpu_memory_fraction=fraction)), ["0"])
    successor = room.successor_beside(spec, os.getpid(), spare)
    assert (successor and successor.gpus) == gpus


def test_a_worker_across_hosts_gains_nothing_by_spare_gpus_on_its_first(gpu_with):
    gpu_with(100)
    spec = on_gpus(RoleSpec("decode", "decode-0", Settings(tp=2, rank_hosts="other:1")), ["0"])
    assert room.successor_beside(spec, os.getpid(), ["5"]) is None


@pytest.mark.skipif(sys.platform != "linux", reason="counts memory as Linux does")
def test_a_successor_needs_as_much_of_the_host_as_its_predecessor_has(monkeypatch):
    spec = RoleSpec("decode", "decode-0", Settings())
    assert room.successor_beside(spec, os.getpid(), []) == spec
    monkeypatch.setattr(room, "host_memory", lambda swap: 2 * room._private_bytes(None))
    assert room.successor_beside(spec, os.getpid(), []) is None


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [
        ("0125", ["a serves 2", "a ends 0", "b serves 5", "b ends 1"]),
        ("01", ["a ends 0", "a serves 0", "b ends 1", "b serves 1"]),
    ],
)
def test_a_successor_serves_before_its_predecessor_ends_if_there_is_room(
    gpu_with, monkeypatch, tmp_path, gpus, expected
):
    gpu_with(100)
    (tmp_path / "diarist.py").write_text(ROLE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    diary, supervisor = tmp_path / "diary", Supervisor()
    supervisor.gpus = list(gpus)
    try:
        for name, gpu in zip("ab", gpus):
            supervisor.add(on_gpus(RoleSpec("decode", name, Settings(diary), program="diarist"), [gpu]))
        wait_for(lambda: not supervisor.not_ready())
        supervisor.restart_in_turn()
        wait_for(lambda: not supervisor.restarting)
        assert diary.read_text().splitlines()[2:] == expected and not supervisor.restart_failure
    finally:
        supervisor.close()
