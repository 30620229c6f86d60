"""The model's tokenizer exactly as transformers builds it, without importing transformers into the caller.

transformers does more than read tokenizer.json: it converts other formats and rebuilds parts of the pipeline by
tokenizer class. Importing it costs every process seconds and, through torch, hundreds of megabytes. So a child process
loads the tokenizer once and describes it as JSON, and the description is cached under a hash of its sources.
"""

import contextlib
import dataclasses
import fcntl
import hashlib
import json
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from tokenizers import Tokenizer

from twostroke.checkpoint.hub import TEXT_FILES, TOKENIZER_FILES, read_json
from twostroke.cluster.errors import UserError
from twostroke.cluster.files import cache_dir

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class TokenizerSpec:
    pipeline: str  # in the format of tokenizer.json
    special_tokens: dict[str, str]  # bos_token and so on, as chat templates name them
    chat_templates: dict[str, str]  # "default", and "tool_use" for some models

    def build(self) -> Tokenizer:
        tokenizer = Tokenizer.from_str(self.pipeline)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer


def load_tokenizer(folder: Path) -> Tokenizer:
    return load_spec(folder).build()


def load_spec(folder: Path) -> TokenizerSpec:
    cache = cache_dir() / "tokenizers"
    try:
        cache.mkdir(parents=True, exist_ok=True)
        file = (cache / f"{_digest(folder)}.json").open("a+b")
    except OSError:
        return TokenizerSpec(**json.loads(_describe_in_child(folder)))
    with file:
        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX)  # processes that start together convert once
        file.seek(0)
        with contextlib.suppress(ValueError, TypeError):
            return TokenizerSpec(**json.loads(file.read()))
        description = _describe_in_child(folder)
        with contextlib.suppress(OSError):
            file.truncate(0)
            file.write(description)
        return TokenizerSpec(**json.loads(description))


def _digest(folder: Path) -> str:
    model_type = read_json(folder / "config.json").get("model_type")
    digest = hashlib.sha256(f"{FORMAT_VERSION} {version('transformers')} {model_type}".encode())
    for pattern in TEXT_FILES:
        if not pattern.endswith("config.json") or pattern.startswith("tokenizer"):
            for path in sorted(folder.glob(pattern)):
                digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest()[:32]


def _describe_in_child(folder: Path) -> bytes:
    if not any((folder / name).is_file() for name in TOKENIZER_FILES):
        raise UserError(f"{folder} has no tokenizer (tokenizer.json, tokenizer.model or vocab.json)")
    command = [sys.executable, "-P", "-m", "twostroke.text.tokenizer", str(folder)]
    child = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, check=False)
    if child.returncode:
        lines = child.stderr.decode(errors="replace").strip().splitlines() or [f"exit status {child.returncode}"]
        raise UserError(f"cannot load the tokenizer in {folder}: {lines[-1]}")
    return child.stdout


def _describe(folder: str) -> TokenizerSpec:
    sys.modules["torch"] = None  # type: ignore[assignment]  # transformers then loads its text side only
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    templates = tokenizer.chat_template or {}
    return TokenizerSpec(
        pipeline=tokenizer.backend_tokenizer.to_str(),
        special_tokens=dict(tokenizer.special_tokens_map),
        chat_templates=templates if isinstance(templates, dict) else {"default": templates},
    )


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        spec = _describe(sys.argv[1])
    json.dump(dataclasses.asdict(spec), sys.stdout)
