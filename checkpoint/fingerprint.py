"""The part of a fingerprint that every process can compute, with or without weights."""

import hashlib

from twostroke.checkpoint.config import Checkpoint
from twostroke.checkpoint.folder import TOKENIZER_FILES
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
