"""Packed weights on disk: shared, keyed by what decides them, bounded, and never a reason not to start."""

import gc
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.runners import generate, logits_of, open_runner, some_tokens
from tests.support.tiny_families import edit_tensors
from twostroke.cluster.errors import UserError
from twostroke.engine.loader import model_loader, weight_cache
from twostroke.engine.models.weights import Weights
from twostroke.kernels.cpu import CpuKernels

TOKENS = some_tokens(20)
START = """
import sys
from tests.support.runners import logits_of, open_runner, some_tokens
from twostroke.engine.loader import model_loader, weight_cache
from pathlib import Path
model_loader.SMALLEST_CHECKPOINT, weight_cache.cache_dir = 0, lambda: Path(sys.argv[2])
weight_cache.log.info = lambda *_: print("wrote")
print("ready", flush=True)
input()
print(float(logits_of(open_runner(sys.argv[1]), some_tokens(20)).sum()))
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(weight_cache, "cache_dir", lambda: tmp_path / "cache")
    monkeypatch.setattr(model_loader, "SMALLEST_CHECKPOINT", 0)
    return tmp_path / "cache" / "weights"


@pytest.fixture
def folder(family, tmp_path):
    return shutil.copytree(family("deepseek_v3")[0], tmp_path / "model")


def entries(cache):
    return sorted(cache.glob("*.weights"))


def logits(folder, **settings):
    return logits_of(open_runner(folder, **settings), TOKENS)


def file_behind(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        first, end = (int(address, 16) for address in line.split()[0].split("-"))
        if first <= tensor.data_ptr() < end:
            return line.split()[-1]


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_every_start_maps_one_file_and_a_second_reads_no_matrix(cache, folder, monkeypatch, quantize):
    settings = {"draft": "mtp", "quantize": quantize}
    private = open_runner(folder, weight_cache_gb=0, **settings)
    assert not cache.exists()
    first = open_runner(folder, **settings)
    read, matrix = [], Weights.matrix
    monkeypatch.setattr(Weights, "matrix", lambda *given, **more: read.append(given[1]) or matrix(*given, **more))
    second = open_runner(folder, **settings)
    assert read and not [name for name in read if "_proj" in name]
    for runner in (first, second):
        held = runner.model.layers[1].mlp.experts.down.data, runner.draft.projection.data
        assert {file_behind(tensor) for tensor in held} == set(map(str, entries(cache)))
        assert torch.equal(logits_of(runner, TOKENS), logits_of(private, TOKENS))
        assert generate(runner, TOKENS, 8, drafts=2) == generate(private, TOKENS, 8)


def test_an_edit_that_keeps_the_size_the_time_and_the_fingerprint_is_noticed(cache, folder):
    before, file = logits(folder), folder / "model.safetensors"
    stat = file.stat()
    edit_tensors(folder, lambda tensors: tensors["lm_head.weight"][-1].add_(1))
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert torch.equal(logits(folder), logits(folder, weight_cache_gb=0))
    assert not torch.equal(logits(folder), before)


def test_a_precision_a_processor_and_a_release_each_get_their_own(cache, folder, monkeypatch):
    open_runner(folder)
    open_runner(folder, max_model_len=64, threads=1)
    assert len(entries(cache)) == 1
    open_runner(folder, quantize="int8")
    monkeypatch.setattr(weight_cache, "source_digest", lambda: "another")
    open_runner(folder)
    made = CpuKernels.__init__
    monkeypatch.setattr(
        CpuKernels, "__init__", lambda self, *given: made(self, *given) or setattr(self, "packing", "x")
    )
    open_runner(folder)
    assert len(entries(cache)) == 4


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-5000], lambda data: b"\1" * 9 + data[9:]])
def test_a_damaged_file_is_made_again(cache, folder, damage, caplog):
    expected, (file,) = logits(folder), entries(cache)
    whole = file.read_bytes()
    file.unlink()
    file.write_bytes(damage(whole))
    assert torch.equal(logits(folder), expected)
    assert file.read_bytes() == whole and "is made again" in caplog.text


def test_a_checkpoint_that_is_refused_is_refused_every_time(cache, folder):
    edit_tensors(folder, lambda tensors: tensors.update({"model.layers.0.mlp.extra": torch.ones(1)}))
    for _ in range(2):
        with pytest.raises(UserError, match="has no place for"):
            open_runner(folder)
    assert not entries(cache)


def test_the_unused_file_that_was_mapped_longest_ago_makes_room(cache, folder, tmp_path, caplog):
    def start(name):
        """Its runner, and its file. Earlier runners that nobody holds have let go of theirs."""
        gc.collect()
        runner = open_runner(shutil.copytree(folder, tmp_path / name), weight_cache_gb=bound)
        return runner, Path(file_behind(runner.model.output.matrix.data))

    bound = 1
    in_use = start("a")
    bound = 3.5 * in_use[1].stat().st_size / 1e9
    newer, older = start("b")[1], start("c")[1]
    for age, file in enumerate([in_use[1], older, newer]):
        os.utime(file, (age, age))
    (cache / "killed.partial").write_bytes(b"x")
    fourth = start("d")
    assert set(entries(cache)) == {in_use[1], newer, fourth[1]} and not list(cache.glob("*.partial"))
    fifth = start("e")
    start("f")
    assert set(entries(cache)) == {in_use[1], fourth[1], fifth[1]} and "files in use leave too little" in caplog.text


@pytest.mark.parametrize(
    "cause", ["Not a directory", "more than --weight-cache-gb", "the disk is too full", "No space"]
)
def test_a_server_that_cannot_write_starts_and_says_so(cache, folder, monkeypatch, caplog, cause):
    def full(*_):
        raise OSError(28, "No space left on device")

    if cause == "Not a directory":
        cache.parent.touch()
    if cause == "the disk is too full":
        monkeypatch.setattr(weight_cache, "SPARED_DISK", 2**60)
    if cause == "No space":
        monkeypatch.setattr(os, "posix_fallocate", full)
    bound = 1e-6 if "--" in cause else 1
    assert torch.equal(logits(folder, weight_cache_gb=bound), logits(folder, weight_cache_gb=0))
    assert "holds its own copy" in caplog.text and cause in caplog.text
    assert not entries(cache) and not list(cache.glob("*.partial"))


def test_of_two_first_starts_at_once_one_packs(cache, folder):
    command, pipe = [sys.executable, "-c", START, folder, cache.parent], subprocess.PIPE
    starts = [
        subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=Path(__file__).parents[2]) for _ in "ab"
    ]
    for start in starts:
        assert start.stdout.readline() == "ready\n"
    for start in starts:
        print(file=start.stdin, flush=True)
    printed = [start.communicate()[0].split() for start in starts]
    assert sorted(map(len, printed)) == [1, 2] and len(entries(cache)) == 1
    assert [float(each[-1]) for each in printed] == [float(logits(folder).sum())] * 2
