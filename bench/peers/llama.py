"""llama.cpp as a peer: its arms, their GGUF files, and the command of `llama-server`."""

import hashlib
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from twostroke.cluster.errors import UserError

SLOT_TOKENS = 2048
CONVERTED = ("F16", "BF16", "Q8_0")  # by the converter itself; the others are quantized from F16
DRAFT_PRECISION, DRAFT_LENGTH = "Q8_0", 3


@dataclass(frozen=True)
class LlamaArm:
    precision: str
    speculation: str = ""  # its --spec-type


_PLAIN = {"llama-f16": "F16", "llama-bf16": "BF16", "llama-q8": "Q8_0", "llama-q4_0": "Q4_0", "llama-q4_k_m": "Q4_K_M"}
_ENDINGS = {"": "", "-draft": "draft-simple", "-ngram": "ngram-mod"}
LLAMA = {name + end: LlamaArm(kind, spec) for name, kind in _PLAIN.items() for end, spec in _ENDINGS.items()}
PRECISIONS = tuple(_PLAIN.values())


def server_command(
    environment: Path, arm: LlamaArm, model: Path, sibling: Path | None, slots: int, work_folder: Path
) -> list[str]:
    gguf, threads = gguf_file(environment, model, arm.precision, work_folder), str(len(os.sched_getaffinity(0)))
    command = [_built(environment, "bin/llama-server"), "--model", str(gguf), "--offline", "--threads", threads]
    # No prompt comes twice, so saving each slot's old one would only cost time.
    command += ["--parallel", str(slots), "--ctx-size", str(slots * SLOT_TOKENS), "--cache-ram", "0"]
    if arm.speculation == "draft-simple":
        if sibling is None:
            raise UserError("the golden table names no smaller model to draft for this one")
        draft = gguf_file(environment, sibling, DRAFT_PRECISION, work_folder)
        command += ["--spec-draft-model", str(draft), "--spec-draft-n-max", str(DRAFT_LENGTH)]
    return command + (["--spec-type", arm.speculation] if arm.speculation else [])


def gguf_file(environment: Path, model_folder: Path, precision: str, work_folder: Path) -> Path:
    """The model converted by llama.cpp's own tools, once."""
    weights = [(str(file), file.stat().st_mtime_ns) for file in sorted(model_folder.glob("*.safetensors"))]
    path = work_folder / f"{hashlib.sha256(repr(weights).encode()).hexdigest()[:16]}-{precision}.gguf"
    if not path.exists():
        work_folder.mkdir(parents=True, exist_ok=True)
        partial = str(path.with_suffix(".partial"))
        if precision in CONVERTED:  # it needs torch and transformers, which our environment has
            converter = [sys.executable, _built(environment, "llama.cpp/convert_hf_to_gguf.py"), str(model_folder)]
            command = [*converter, "--outtype", precision.lower(), "--outfile", partial]
        else:
            source = gguf_file(environment, model_folder, "F16", work_folder)
            command = [_built(environment, "bin/llama-quantize"), str(source), partial, precision]
        converted = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if converted.returncode:
            reason = converted.stderr.strip().rpartition("\n")[2]
            raise UserError(f"converting the model to {precision} failed: {reason}")
        os.replace(partial, path)
    return path


def _built(environment: Path, name: str) -> str:
    if not (environment / name).exists():
        raise UserError(f"{environment} lacks {name}: run scripts/build-llama.sh {environment}")
    return str(environment / name)
