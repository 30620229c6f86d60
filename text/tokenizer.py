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

from twostroke.checkpoint.config import Checkpoint
from twostroke.checkpoint.folder import TOKENIZER_FILES, TOKENIZER_SOURCES, is_lfs_pointer, read_config, unreadable
from twostroke.cluster.errors import UserError
from twostroke.cluster.files import cache_dir
from twostroke.text.tiktoken_vocabulary import load_tiktoken

FORMAT_VERSION = 2
# Harmony's and Gemma 4's tokens that end an answer, or hand over to a tool. Not every config lists both.
_TURN_ENDS = (("<|return|>", "<|call|>"), ("<turn|>", "<|tool_response>"))


@dataclasses.dataclass(frozen=True)
class TokenizerSpec:
    pipeline: str  # in the format of tokenizer.json
    special_tokens: dict[str, str]  # bos_token and so on, as chat templates name them
    chat_templates: dict[str, str]  # "default", and "tool_use" for some models
    eos_token_id: int | None = None

    def build(self) -> Tokenizer:
        tokenizer = Tokenizer.from_str(self.pipeline)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    def turn_end_ids(self) -> list[int]:
        """Reads only the pipeline's added tokens: its vocabulary can take a second."""
        key = '"added_tokens":'
        added, _ = json.JSONDecoder().raw_decode(self.pipeline, self.pipeline.index(key) + len(key))
        ids = {token["content"]: token["id"] for token in added}
        return [ids[end] for ends in _TURN_ENDS if ids.keys() >= set(ends) for end in ends]


def load_tokenizer(folder: Path) -> Tokenizer:
    return load_spec(folder).build()


def eos_token_ids(checkpoint: Checkpoint) -> tuple[int, ...]:
    """Every id that ends an answer. A fine-tune may name the token that ends a turn only in its tokenizer's config."""
    spec = load_spec(checkpoint.folder)
    ids = dict.fromkeys([*checkpoint.eos_token_ids, spec.eos_token_id, *spec.turn_end_ids()])
    return tuple(token for token in ids if token is not None and token < checkpoint.vocab_size)


def load_spec(folder: Path) -> TokenizerSpec:
    cache = cache_dir() / "tokenizers"
    try:
        cache.mkdir(parents=True, exist_ok=True)
        file = (cache / f"{_digest(folder)}.json").open("a+b", buffering=0)
    except OSError:
        return TokenizerSpec(**json.loads(_describe_in_child(folder)))
    with file:
        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX)  # processes that start together convert once
        file.seek(0)
        checksum, _, description = file.read().partition(b"\n")
        if checksum != _checksum(description):
            description = _describe_in_child(folder)
            with contextlib.suppress(OSError):
                file.truncate(0)
                file.write(_checksum(description) + b"\n" + description)
        return TokenizerSpec(**json.loads(description))


def _checksum(description: bytes) -> bytes:
    return hashlib.sha256(description).hexdigest().encode()


def _digest(folder: Path) -> str:
    config = read_config(folder / "config.json")
    choosing = [config.get(key) for key in ("model_type", "model_name", "tokenizer_class")]  # these pick the class
    digest = hashlib.sha256(f"{FORMAT_VERSION} {version('transformers')} {version('tokenizers')} {choosing}".encode())
    for pattern in TOKENIZER_SOURCES:
        for path in sorted(folder.glob(pattern)):
            digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest()[:32]


def _describe_in_child(folder: Path) -> bytes:
    found = [folder / name for name in TOKENIZER_FILES if (folder / name).is_file()]
    if not found:
        names = ", ".join(TOKENIZER_FILES)
        raise UserError(f"{folder} has no tokenizer (one of {names}); a fine-tune needs that of its base model")
    if is_lfs_pointer(found[0]):
        raise unreadable(found[0], "")
    command = [sys.executable, "-P", "-m", "twostroke.text.tokenizer", str(folder)]
    child = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, check=False)
    if child.returncode:
        lines = child.stderr.decode(errors="replace").strip().splitlines() or [f"exit status {child.returncode}"]
        raise UserError(f"cannot load the tokenizer in {folder}: {lines[-1]}")
    return child.stdout


def _describe(folder: str) -> TokenizerSpec:
    # transformers then loads its text side only, and never hands over to Mistral's library, which has no pipeline.
    sys.modules["torch"] = sys.modules["mistral_common"] = None  # type: ignore[assignment]
    from transformers import AutoTokenizer

    tokenizer = load_tiktoken(Path(folder)) or AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    templates = tokenizer.chat_template or {}
    return TokenizerSpec(
        pipeline=tokenizer.backend_tokenizer.to_str(),
        special_tokens=dict(tokenizer.special_tokens_map),
        chat_templates=templates if isinstance(templates, dict) else {"default": templates},
        eos_token_id=tokenizer.eos_token_id,
    )


if __name__ == "__main__":
    try:
        with contextlib.redirect_stdout(sys.stderr):
            spec = _describe(sys.argv[1])
    except Exception as error:  # of any type, and often of several lines
        reason = " ".join(str(error).split())[:300]
        if "trust_remote_code" in str(error):
            reason = "it needs the model's own Python code, which is never run; add a tokenizer.json"
        sys.exit(f"\n{reason}" if isinstance(error, UserError | ValueError) else f"\n{type(error).__name__}: {reason}")
    json.dump(dataclasses.asdict(spec), sys.stdout)
