"""The part of a fingerprint that every process can compute, with or without weights."""

import hashlib
from pathlib import Path
from typing import Any

from twostroke.checkpoint.config import Checkpoint
from twostroke.checkpoint.folder import TOKENIZER_FILES, read_config
from twostroke.cluster.messages import Fingerprint


def text_fingerprint(checkpoint: Checkpoint) -> Fingerprint:
    config = checkpoint.config
    shape = (
        f"{config.get('model_type')} of {config.get('num_hidden_layers')} layers, "
        f"width {config.get('hidden_size')} and {config.get('vocab_size')} tokens"
    )
    required = {"model": shape}
    for name in TOKENIZER_FILES:
        if (checkpoint.folder / name).is_file():
            required[name] = hashlib.sha256((checkpoint.folder / name).read_bytes()).hexdigest()[:12]
            break
    return Fingerprint(required)


def same_vocabulary(first: Path, second: Path) -> bool:
    """Whether the ids of two models mean the same, but for added tokens. True also if they share no file that tells."""
    for name in TOKENIZER_FILES:
        if (first / name).is_file() and (second / name).is_file():
            if (first / name).read_bytes() == (second / name).read_bytes():
                return True
            if name == "tokenizer.json":
                models: list[Any] = [read_config(folder / name).get("model") for folder in (first, second)]
                return all(isinstance(each, dict) for each in models) and models[0].get("vocab") == models[1].get(
                    "vocab"
                )
            return name.endswith(".json") and read_config(first / name) == read_config(second / name)
    return True
