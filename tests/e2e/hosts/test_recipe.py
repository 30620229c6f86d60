"""The shipped DeepSeek-V4-Pro recipe through the real sbatch, with only its model and its sizes scaled down."""

import json
import os
import random
import shutil
from pathlib import Path

import pytest
import yaml

from tests.e2e.hosts.slurm import Job, Slurm
from tests.support.checkout import REPOSITORY
from tests.support.clusters import wait_for
from tests.support.recipes import read_recipe, write_tiny_v4

pytestmark = [pytest.mark.hosts, pytest.mark.timeout(1800)]

RANKS, STREAMS = 4, 8  # of the recipe for one here
GOLDEN_LENGTH = {6: 3.77, 3: 3.01}
RESUMED_TOKENS = 128  # a second turn shares some 180 tokens with the first, and V4 resumes only at multiples of 128
KEPT = REPOSITORY / "build/recipe"


def miniature(model):
    """A host takes one rank, so each worker of TP8 spans two. CPU kernels hold a byte of KV as int8, not as FP8."""
    recipe = read_recipe("deepseek-v4-pro.yaml")
    recipe |= {"model": str(model), "ranks_per_host": 1, "threads": 1, "kv_dtype": "int8", "prompts_per_stream": 1}
    recipe |= {"max_model_len": 512, "kv_tokens": 16384, "kv_store_bytes": "256MB"}
    recipe["bench"] |= {"scale": "1/64", "time_scale": 0}
    for arm in recipe["arms"]:
        arm |= {key: arm[key] // RANKS for key in ("prefill_tp", "decode_tp")}
        arm["concurrency"] = [max(streams // STREAMS, 1) for streams in arm["concurrency"]]
        arm["max_running"] = max(arm["max_running"] // STREAMS, 2)
        if "accuracy" in arm:
            arm["accuracy_max_tokens"] = 8
    return recipe


def write_inputs(folder):
    """Conversations of two turns in AgentX's format, a block of which becomes one word, and questions in GSM8K's."""
    rng = random.Random(0)
    (folder / "traces").mkdir()
    for number in range(8):
        lengths = [blocks := rng.randint(28, 36), blocks + rng.randint(4, 12)]
        turns = [{"t": 9 * t, "in": 64 * n, "out": 6400, "hash_ids": list(range(n))} for t, n in enumerate(lengths)]
        (folder / f"traces/{number}.json").write_text(json.dumps({"requests": turns}))
    questions = [{"question": f"What is {n} + {n}?", "answer": f"#### {2 * n}"} for n in range(8)]
    (folder / "gsm8k.jsonl").write_text("\n".join(map(json.dumps, questions)))


def test_the_recipe_runs_in_miniature(boot, tmp_path):
    slurm = Slurm(tmp_path, boot(4))
    recipe = miniature(write_tiny_v4(tmp_path / "DeepSeek-V4-tiny"))
    write_inputs(tmp_path)
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    job = Job(slurm, "sweep.sbatch", "recipe.yaml", "--out", "results", sbatch=["--nodes=4", "--cpus-per-task=4"])

    def a_worker_spans_hosts():
        assert not job.has_ended(), job.all_logs()
        return any(host.ranks() == [1] and host.process("decode-0-ranks-1") for host in slurm.hosts)

    wait_for(a_worker_spans_hosts, job.all_logs, timeout=900, interval=1)
    status = job.wait_until_ended(timeout=1500)
    shutil.rmtree(KEPT, ignore_errors=True)
    shutil.copytree(tmp_path / "results", KEPT)
    print(f"\n{job.output()}\nThe results are kept in {KEPT}")
    assert status == "0:0", job.all_logs()

    results = [json.loads(path.read_text()) for path in KEPT.glob("*.json")]
    points = [result for result in results if "accuracy" not in result]
    assert len(points) == sum(len(arm["concurrency"]) for arm in recipe["arms"]) >= 5
    assert (KEPT / "pareto.png").read_bytes().startswith(b"\x89PNG")
    for point in points:
        golden = GOLDEN_LENGTH[int(point["settings"]["draft_length"])]
        assert point["acceptance"] == "synthetic" and point["completed"] and not point["failed"]
        assert point["spec_decode_acceptance_length"] == pytest.approx(golden, rel=0.03), point["arm"]
        draft = point["draft"]
        assert draft["kind"] == "dspark" and draft["stored_precision"] and draft["running_precision"]
        assert point["total_cached_tokens"] == RESUMED_TOKENS * point["completed"] // 2, point["arm"]
    print(f"The draft is stored as {draft['stored_precision']}, and runs as {draft['running_precision']}")
    (checked,) = (result for result in results if "accuracy" in result)
    assert checked["acceptance"] == "real" and checked["completed"] == 8
    assert any(files for _, _, files in os.walk(Path(tmp_path, recipe["kv_store"])))
    wait_for(lambda: not slurm.leftovers(), slurm.leftovers)
