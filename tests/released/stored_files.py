"""The files in stored/, and the commands that wrote them there. stored/README.md says how."""

import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path

from tests.support.clusters import TWOSTROKE

STORED = Path(__file__).with_name("stored")
MODIFIED_NS = 1_700_000_000 * 10**9

TRAIN = "draft train model --max-tokens 12 --batch-tokens 256 --threads 1"
TRAIN_HEAD = f"{TRAIN} --prompts prompts.txt --epochs 16 --learning-rate 0.02 --draft-vocab-size 200"
BENCH = "--no-chat --workload prompts.txt --num-prompts 8 --max-concurrency 1 --output-len 40 --ignore-eos --warmup 0"


def copy_stored(target):
    """A sweep's results are named by the times of its inputs, which git does not keep."""
    shutil.copytree(STORED, target, dirs_exist_ok=True)
    for path in target.rglob("*"):
        os.utime(path, ns=(MODIFIED_NS, MODIFIED_NS))
    return target


def twostroke(folder, arguments):
    """What the command printed. It must succeed."""
    done = subprocess.run([*TWOSTROKE, *shlex.split(arguments)], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def read_json(path):
    return json.loads(path.read_text())
