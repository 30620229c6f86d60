"""Which launches are refused for their memory, on hosts of any size."""

import json
import shlex
import subprocess
from dataclasses import replace

import psutil
import pytest

from tests.support.tiny_families import write_family
from twostroke.cluster.memory import host_memory
from twostroke.cluster.settings import Settings
from twostroke.deploy import fit
from twostroke.deploy.fit import Host, check_fit, refusal
from twostroke.engine.loader import weight_cache
from twostroke.engine.loader.inspection import packed_bytes
from twostroke.engine.loader.runner_loader import load_runner
from twostroke.engine.models.weight_loader import WeightLoader

GB = 10**9
# Llama-3.1-8B has 8.03 billion weights, of which 0.53 are its embedding: 15.0 GB without it.
LLAMA_8B = {
    "model_type": "llama", "torch_dtype": "bfloat16", "hidden_size": 4096, "intermediate_size": 14336,
    "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256,
    "max_position_embeddings": 8192, "architectures": ["LlamaForCausalLM"],
}  # fmt: skip


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    (folder / "config.json").write_text(json.dumps(LLAMA_8B))
    return Settings(folder, draft="none")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(weight_cache, "cache_dir", lambda: tmp_path)
    return tmp_path


def cures(message):
    return message.partition("It would fit with ")[2].split("; or ")


def test_workers_on_a_cpu_share_one_copy(llama):
    assert refusal(llama, 4, Host(16 * GB)) is None
    message = refusal(replace(llama, weight_cache_gb=0), 2, Host(24 * GB))
    assert "with 15.0 GB of weights, which 2 workers hold a copy of, it needs at least 30.3 GB" in message
    assert cures(message) == ["--prefill 0", "--weight-cache-gb 19", "--quantize int8"]


@pytest.mark.parametrize(
    ("host", "flags", "expected"),
    [
        (Host(12 * GB), {}, ["--quantize int8", "--quantize int4"]),
        (Host(8 * GB), {}, ["--quantize int4"]),
        (Host(8 * GB), {"load_format": "dummy"}, ["--prefill 0 --quantize int4"]),
        (Host(GB, gpus=1, gpu_memory=24 * GB), {}, ["--prefill 0", "--quantize fp8", "--quantize int4"]),
        (Host(GB, gpus=8, gpu_memory=6 * GB), {}, ["--tp 4", "--tp 8", "--tp 2 --quantize fp8"]),
    ],
)
def test_the_flags_that_a_refusal_offers_make_it_fit(llama, host, flags, expected):
    settings = replace(llama, **flags)
    assert cures(refusal(settings, 2, host)) == expected
    for cure in expected:
        words = shlex.split(cure)
        cured = replace(settings, **{flag[2:]: value for flag, value in zip(words[::2], words[1::2], strict=True)})
        assert refusal(cured, cured.prefill + cured.decode, host) is None


def test_each_role_counts_in_its_own_layout(llama):
    gpus = Host(GB, gpus=8, gpu_memory=6 * GB)
    assert refusal(replace(llama, prefill_tp=4, decode_tp=4), 2, gpus) is None
    assert "at least 7.5 GB on a GPU" in refusal(replace(llama, prefill_tp=2, decode_tp=4), 2, gpus)
    assert "at least 5.6 GB on a GPU" in refusal(replace(llama, prefill_tp=4, decode_tp=8), 2, gpus)  # they share four
    assert "2 workers hold a copy of" in refusal(replace(llama, decode_tp=2), 2, Host(24 * GB))
    assert refusal(replace(llama, tp=2, rank_hosts="other:1"), 1, Host(8 * GB)) is None


def test_a_config_that_says_float32_counts_only_where_it_is_sure_to_hold(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B | {"torch_dtype": "float32"}))
    assert refusal(Settings(tmp_path, draft="none"), 1, Host(20 * GB)) is None
    assert "with 30.0 GB" in refusal(Settings(tmp_path, draft="none", load_format="dummy"), 1, Host(20 * GB))


def test_weights_that_are_packed_already_may_be_paged_in(llama, cache):
    (cache / "weights").mkdir()
    with (cache / "weights/earlier.weights").open("wb") as file:
        file.truncate(16 * GB)  # sparse
        assert refusal(llama, 2, Host(12 * GB)) is None
        file.truncate(GB)
        assert refusal(llama, 2, Host(12 * GB))
        file.truncate(0)


def test_a_draft_counts(llama):
    message = refusal(replace(llama, draft=llama.model), 2, Host(20 * GB))
    assert "with 30.0 GB of weights" in message and cures(message)[0] == "--draft lookup"


@pytest.mark.long
@pytest.mark.parametrize("quantize", [None, "int4"])
def test_no_more_is_counted_than_a_worker_packs(tmp_path, monkeypatch, quantize):
    settings = Settings(
        write_family(tmp_path, "qwen3_moe"), quantize=quantize, draft="none", device="cpu", kv_tokens=64
    )
    counted, packed, pack = sum(packed_bytes(settings, on_gpu=False)), [], WeightLoader.pack
    monkeypatch.setattr(
        WeightLoader, "pack", lambda load, *a, **k: (packed.append(load.packed), pack(load, *a, **k))[1]
    )
    load_runner(settings)
    assert 0 < counted <= sum(matrix.nbytes for matrix in packed[0].values())


def test_a_launch_with_room_to_spare_starts_no_dry_run(llama, monkeypatch):
    started = []
    monkeypatch.setattr(
        subprocess, "run", lambda command, **_: started.append(command) or subprocess.CompletedProcess(command, 0)
    )
    for memory, runs in ((20 * GB, 0), (15 * GB, 1)):
        monkeypatch.setattr(fit, "host_memory", lambda memory=memory: memory)
        check_fit(replace(llama, device="cpu", load_format="dummy"), workers=1, gpus=0)
        assert len(started) == runs


@pytest.mark.parametrize(
    ("groups", "files", "limit"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": 2**28, "a/b/memory.swap.max": 0}, 2**28),
        ("0::/", {"memory.max": 2**28, "memory.swap.max": 2**27}, 2**28 + 2**27),
        ("0::/", {"memory.max": 2**28, "memory.swap.max": "max"}, 2**28 + GB),
        (
            "4:memory:/docker/hidden\n1:cpu:/",
            {"memory/memory.limit_in_bytes": 2**28, "memory/memory.memsw.limit_in_bytes": 2**29},
            2**29,
        ),
        ("0::/", {}, psutil.virtual_memory().total + GB),
    ],
)
def test_a_container_has_its_limit(tmp_path, monkeypatch, groups, files, limit):
    monkeypatch.setattr(psutil, "swap_memory", lambda usual=psutil.swap_memory(): usual._replace(total=GB))
    for name, text in (
        {f"sys/fs/cgroup/{name}": x for name, x in files.items()} | {"proc/self/cgroup": groups}
    ).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert host_memory(root=tmp_path) == limit
