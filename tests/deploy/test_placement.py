"""GPUs, addresses and delays: the launcher's decisions that need no process."""

import pytest

from twostroke.cluster.errors import UserError
from twostroke.cluster.settings import Settings
from twostroke.deploy.advertise import resolve_advertise
from twostroke.deploy.gpus import place_workers, usable_gpus
from twostroke.deploy.role import with_addresses, with_rank_hosts, worker_names
from twostroke.deploy.supervisor.supervisor import restart_delay


@pytest.mark.parametrize(
    ("visible", "tp", "decode", "expected"),
    [
        ("4,2", 1, 1, [("4", 0.9), ("2", 0.9)]),
        ("0", 1, 1, [("0", 0.45), ("0", 0.45)]),
        ("GPU-a, GPU-b", 1, 2, [("GPU-a", 0.45), ("GPU-b", 0.9), ("GPU-a", 0.45)]),
        ("0,1,2,3,4", 2, 1, [("0,1", 0.9), ("2,3", 0.9)]),
        ("1,-1,2", 1, 1, [("1", 0.45), ("1", 0.45)]),
        ("", 1, 1, [(None, 0.9), (None, 0.9)]),
    ],
)
def test_gpus_and_their_memory_are_shared_out(monkeypatch, visible, tp, decode, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    settings = Settings(tp=tp)
    specs = place_workers(worker_names(1, decode), settings, usable_gpus(settings))
    assert [(s.environment.get("CUDA_VISIBLE_DEVICES"), s.settings.gpu_memory_fraction) for s in specs] == expected


@pytest.mark.parametrize(
    ("gpus", "flags", "expected"),
    [
        (6, {"prefill_tp": 2, "decode_tp": 4}, [("0,1,2,3", 0.9), ("4,5", 0.9)]),
        (4, {"prefill_tp": 2, "decode_tp": 4}, [("0,1,2,3", 0.45), ("0,1", 0.45)]),
        (3, {"tp": 2, "decode_tp": 1}, [("0", 0.9), ("1,2", 0.9)]),
        (4, {"tp": 4, "rank_hosts": "other:1"}, [("0,1", 0.9), ("2,3", 0.9)]),
    ],
)
def test_each_role_gets_the_gpus_of_its_own_layout(gpus, flags, expected):
    specs = place_workers(worker_names(1, 1), Settings(**flags), list(map(str, range(gpus))))
    assert [(s.environment["CUDA_VISIBLE_DEVICES"], s.settings.gpu_memory_fraction) for s in specs] == expected


@pytest.mark.parametrize(
    ("hosts", "message"),
    [
        ("127.0.0.2:1,127.0.0.3:1", "3 hosts with this one, which cannot share 4 ranks"),
        ("127.0.0.2", "takes HOST:PORT"),
        ("127.0.0.2:1,127.0.0.3:1,127.0.0.2:1", "names a host twice"),
    ],
)
def test_bad_rank_hosts(hosts, message):
    with pytest.raises(UserError, match=message):
        with_rank_hosts(Settings(tp=4, rank_hosts=hosts))


def test_without_the_variable_the_driver_is_asked(monkeypatch, tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: A (UUID: GPU-a)'; echo 'GPU 1: A (UUID: GPU-b)'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert usable_gpus(Settings()) == ["0", "1"]
    assert usable_gpus(Settings(device="cpu")) == []


def test_too_few_gpus(monkeypatch):
    with pytest.raises(UserError, match="--tp 4 needs 4 GPUs for each worker, but 2 are visible"):
        place_workers(worker_names(1, 1), Settings(tp=4), ["0", "1"])
    with pytest.raises(UserError, match="--prefill-tp 4 needs 4 GPUs"):
        place_workers(worker_names(1, 1), Settings(prefill_tp=4), ["0", "1"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    with pytest.raises(UserError, match="--device cuda needs a GPU"):
        usable_gpus(Settings(device="cuda"))


@pytest.mark.parametrize("wanted", ["127.0.0.1", "lo", "127.0.0.0/8", "localhost"])
def test_advertise_takes_an_address_an_interface_a_subnet_or_a_name(wanted):
    assert resolve_advertise(wanted) == "127.0.0.1"


def test_advertise_refuses_an_address_of_another_host():
    with pytest.raises(UserError, match=r"matches no address of this host, which has .*127\.0\.0\.1 \(lo\)"):
        resolve_advertise("2001:db8::1")


@pytest.mark.parametrize(
    ("given", "router"),
    [(None, "tcp://127.0.0.1:8001"), ("localhost:9", "tcp://localhost:9"), ("[::1]:9", "tcp://[::1]:9")],
)
def test_a_role_stays_on_loopback_unless_its_router_does_not(given, router):
    resolved = with_addresses("decode", Settings(router=given))
    assert (resolved.router, resolved.advertise) == (router, None)


@pytest.mark.parametrize("given", ["localhost", "http://localhost:8000", "tcp://::1:9", "localhost:99999"])
def test_a_bad_router_address(given):
    with pytest.raises(UserError, match="--router must be"):
        with_addresses("decode", Settings(router=given))


def test_restarts_back_off_up_to_a_limit():
    assert [restart_delay(n, had_served=False) for n in (1, 2, 3, 4, 8, 10**6)] == [0, 0.5, 1, 2, 30, 30]
    assert restart_delay(10**6, had_served=True) == 2
