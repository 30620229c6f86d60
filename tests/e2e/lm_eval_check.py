"""Checks that lm-evaluation-harness gets the same log-likelihoods from twostroke as from transformers.

`make test-lm-eval` runs it: python -m tests.e2e.lm_eval_check HARNESS_PYTHON [MODEL]
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.clusters import start_cluster
from twostroke.checkpoint.hub import resolve

TOLERANCE = 0.01  # nats, in the sum over a continuation
# Model-written.
QUESTIONS = [
    ("The capital of France is", ["Paris", "a kind of cheese", "Tokyo"]),
    ("Water freezes at zero degrees", ["Celsius", "north", "of separation"]),
    ("def add(a, b):\n    return a", ["+ b", "- 17 * c", "lambda"]),
    ("One, two, three,", ["four, five", "twelve,\n\n13", "天気🦜"]),
    ("The opposite of hot is", ["cold", "naïve", "a long and winding road that leads to nowhere at all"]),
    ("A week has seven days, and " * 30 + "a week has seven", ["days", "legs", "moons."]),
]


def write_task(folder):
    rows = (json.dumps({"question": question, "choices": choices}) for question, choices in QUESTIONS)
    (folder / "questions.jsonl").write_text("\n".join(rows))
    task = {
        "task": "local_questions",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "questions.jsonl")}, "cache_dir": str(folder / "cache")},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "task.yaml").write_text(json.dumps(task))


def evaluate(python, folder, backend, arguments):
    """Returns (log-likelihood, whether it is the greedy continuation) for every choice."""
    command = [python, "-m", "lm_eval", "--model", backend, "--model_args", arguments, "--batch_size", "4"]
    command += ["--tasks", "local_questions", "--include_path", folder, "--device", "cpu"]
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
    subprocess.run([*command, "--log_samples", "--output_path", folder / backend], cwd=folder, env=offline, check=True)
    [samples] = (folder / backend).rglob("samples_*.jsonl")
    rows = sorted(map(json.loads, samples.read_bytes().splitlines()), key=lambda row: row["doc_id"])
    return [(float(value), str(greedy)) for row in rows for value, greedy in row["filtered_resps"]]


def main(python, model="HuggingFaceTB/SmolLM2-135M-Instruct"):
    python, checkpoint = Path(python).absolute(), resolve(model)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_task(folder)
        expected = evaluate(python, folder, "hf", f"pretrained={checkpoint},dtype=float32")
        with start_cluster(model, activations="float32", kv_dtype="float32") as cluster:
            arguments = f"model={model},tokenizer={checkpoint},base_url={cluster.url}/v1/completions"
            served = evaluate(python, folder, "local-completions", arguments)
    worst = max(abs(ours[0] - theirs[0]) for ours, theirs in zip(served, expected, strict=True))
    print(f"{len(served)} log-likelihoods; the largest difference from transformers is {worst:.5f}")
    assert worst < TOLERANCE
    assert [greedy for _, greedy in served] == [greedy for _, greedy in expected]


if __name__ == "__main__":
    main(*sys.argv[1:])
